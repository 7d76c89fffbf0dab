//! The launches of attention with the widest heads, and of sparse attention.

use super::attention::attention_args;
use super::launcher::{ATTENTION_THREADS, Grid, Launcher};
use crate::cuda::arguments::{WIDEST_TILED_HEAD, view};
use crate::cuda::kernels::name_in;
use crate::{AttentionOperands, ChooseBlocks, Matrix, Result};

/// The rows that a block owns: `WARP_ROWS` in `tiles.cuh`.
const OWN_ROWS: usize = 16;

/// Whether it is for the kernels of `team_attention.cuh`.
pub(super) fn is_for_teams(attention: &AttentionOperands) -> bool {
    attention.chosen.is_some() || attention.head_dim > WIDEST_TILED_HEAD
}

fn kernel(forward: &AttentionOperands, name: &str) -> String {
    let width = if forward.head_dim > WIDEST_TILED_HEAD { 512 } else { 256 };
    name_in(forward.q.dtype, &format!("team_{width}_{name}"))
}

/// See `KeyWalk` in `teams.cuh`.
fn by_queries(AttentionOperands { q, k, head_dim, chosen, .. }: &AttentionOperands) -> Grid {
    let threads = ATTENTION_THREADS;
    match chosen {
        Some(_) => {
            let down = k.cols / head_dim * (q.cols / k.cols).div_ceil(OWN_ROWS);
            Grid { across: q.rows, down, threads }
        }
        None => Grid { across: q.rows.div_ceil(OWN_ROWS), down: q.cols / head_dim, threads },
    }
}

impl Launcher<'_> {
    pub(super) fn team_attention(&self, forward: AttentionOperands) -> Result<()> {
        let args = attention_args(forward, &[])?;
        self.launch(&kernel(&forward, "attention"), by_queries(&forward), &[&args])
    }

    pub(super) fn team_attention_backward(
        &self,
        forward: AttentionOperands,
        d_out: Matrix,
        dq: Matrix,
        dk: Matrix,
        dv: Matrix,
        delta: Matrix,
    ) -> Result<()> {
        let args = attention_args(forward, &[d_out, dq, dk, dv])?;
        self.launch(
            &kernel(&forward, "dq"),
            by_queries(&forward),
            &[&args, &view(d_out), &view(dq), &view(delta)],
        )?;
        let by_keys = Grid {
            across: dk.rows.div_ceil(OWN_ROWS),
            down: dk.cols / forward.head_dim,
            threads: ATTENTION_THREADS,
        };
        let names: &[&str] =
            if forward.head_dim > WIDEST_TILED_HEAD { &["dk", "dv"] } else { &["dkv"] };
        names.iter().try_for_each(|name| {
            self.launch(
                &kernel(&forward, name),
                by_keys,
                &[&args, &view(d_out), &view(dk), &view(dv), &view(delta)],
            )
        })
    }

    pub(super) fn choose_blocks(&self, choice: ChooseBlocks) -> Result<()> {
        let ChooseBlocks { chosen, scores, first_position, count } = choice;
        let heads = choice.heads();
        self.by_warps("choose_blocks", chosen, &[&view(scores), &heads, &first_position, &count])
    }
}

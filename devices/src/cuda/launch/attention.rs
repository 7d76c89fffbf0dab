//! The launches of attention.

use super::launcher::{
    ATTENTION_THREADS, BLOCK_ROWS, ELEMENTWISE_THREADS, Grid, Launcher, is_aligned,
};
use crate::cuda::arguments::{
    Argument, AttentionArgs, CHUNK, HEAD_SIZES, Parts, View, takes_heads, tile_width, view,
};
use crate::cuda::cublas::WORKSPACE_BYTES;
use crate::cuda::kernels::name_in;
use crate::{AttentionOperands, Error, Matrix, Result};

/// Attention counts tokens in 32 bits, and adds a window to them.
const MOST_KEYS: usize = 1 << 29;

/// Refuses what the kernels cannot take, among the operands and more matrices of `heads`.
pub(super) fn attention_args(
    forward: AttentionOperands,
    heads: &[Matrix],
) -> Result<AttentionArgs> {
    let AttentionOperands { out, lse, q, k, v, bounds, head_dim, scale, window, chosen } = forward;
    let are_aligned = [out, q, k, v].iter().chain(heads).all(is_aligned);
    if !are_aligned || !takes_heads(head_dim) {
        return Err(Error::Fault(format!(
            "attention on CUDA needs heads in {HEAD_SIZES}, on 16-byte borders: {forward:?}"
        )));
    }
    if k.rows > MOST_KEYS {
        return Err(Error::Fault(format!("attention on CUDA cannot take {} keys", k.rows)));
    }
    Ok(AttentionArgs {
        out: view(out),
        q: view(q),
        k: view(k),
        v: view(v),
        lse: view(lse),
        bounds: view(bounds),
        chosen: chosen.map_or(View::NULL, view),
        tokens: q.rows as i32,
        past: (k.rows - q.rows) as i32,
        window: window.map_or(k.rows, |window| window.min(k.rows)) as i32,
        group_heads: (q.cols / k.cols) as i32,
        scale,
        head_dim: head_dim as i32,
    })
}

impl Launcher<'_> {
    pub(super) fn cached_attention(&self, operands: AttentionOperands) -> Result<()> {
        const WARP: usize = 32;
        let AttentionOperands { out, lse, q, k, v, bounds, head_dim, scale, window, .. } = operands;
        let group = q.cols / k.cols;
        let lanes = head_dim.div_ceil(CHUNK).next_power_of_two().min(WARP);
        let window = window.map_or(k.rows, |window| window.min(k.rows));
        let [out, lse, queries, keys, values, bounds] = [out, lse, q, k, v, bounds].map(view);
        self.launch(
            &name_in(q.dtype, "cached_attention"),
            Grid { across: q.rows, down: q.cols / head_dim, threads: ELEMENTWISE_THREADS },
            &[
                &out, &lse, &queries, &keys, &values, &bounds, &k.rows, &head_dim, &group, &lanes,
                &window, &scale,
            ],
        )
    }

    /// Launches `across` blocks for each tile of tokens, of a kernel that takes `forward`, then
    /// matrices of `heads`, then `others`.
    pub(super) fn attention(
        &self,
        name: &str,
        forward: AttentionOperands,
        across: usize,
        heads: &[Matrix],
        others: &[&dyn Argument],
    ) -> Result<()> {
        let args = attention_args(forward, heads)?;
        let q = forward.q;
        let width = tile_width(forward.head_dim);
        let views: Vec<_> = heads.iter().copied().map(view).collect();
        let mut arguments: Vec<&dyn Argument> = vec![&args];
        arguments.extend(views.iter().map(|view| view as &dyn Argument));
        arguments.extend(others);
        let grid = Grid { across, down: q.rows.div_ceil(BLOCK_ROWS), threads: ATTENTION_THREADS };
        self.launch(&name_in(q.dtype, &format!("{name}_{width}")), grid, &arguments)
    }

    /// Writes `dk` and `dv`. A key head's query heads are split over as many blocks as the workspace
    /// has room for: 512 in all with heads of 128, and 1,024 with heads of 64.
    pub(super) fn key_value_gradients(
        &self,
        forward: AttentionOperands,
        d_out: Matrix,
        dk: Matrix,
        dv: Matrix,
        delta: Matrix,
    ) -> Result<()> {
        const HALF: usize = WORKSPACE_BYTES / 2;
        let group_heads = (forward.q.cols / forward.k.cols).max(1);
        // The blocks of a few tokens end too soon to be worth more launches.
        let tiles = dk.rows.div_ceil(BLOCK_ROWS);
        let most = (HALF / Parts::bytes_each(dk).max(1)).min(tiles).max(1);
        // More parts than these would not shorten the longest.
        let count = group_heads.div_ceil(group_heads.div_ceil(most));
        let dk_parts = Parts::new(self.workspace().slice(0..HALF), count, dk);
        let dv_parts = Parts::new(self.workspace().slice(HALF..2 * HALF), count, dv);
        // The sums of the widest heads take so many registers that each has a kernel of its own.
        let kernels: &[&str] = match tile_width(forward.head_dim) {
            256 => &["attention_dkv_keys", "attention_dkv_values"],
            _ => &["attention_dkv"],
        };
        for kernel in kernels {
            self.attention(
                kernel,
                forward,
                dk.cols / forward.head_dim * count,
                &[d_out, dk, dv],
                &[&view(delta), &dk_parts, &dv_parts],
            )?;
        }
        if count == 1 {
            return Ok(());
        }
        self.round_parts(dk, dk_parts)?;
        self.round_parts(dv, dv_parts)
    }
}

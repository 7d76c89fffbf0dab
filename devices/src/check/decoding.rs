//! The cases of a decoding step.

use super::cases::{HEAD_DIMS, PackedRows, attention_operands};
use super::scene::{Case, RowLayout, Scene};
use crate::{AttentionOperands, DType, Op, Sums, Write};

/// Out of order, with a text of one token, and one that takes a card's block several turns.
const TEXTS: [[usize; 2]; 3] = [[12, 83], [90, 91], [2, 11]];

pub(super) fn all() -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    let head_dims = HEAD_DIMS.into_iter().chain([20, 96]);
    for (head_dim, window) in head_dims.zip([None, Some(37)].into_iter().cycle()) {
        cases.push(Box::new(move |scene| vec![cached_attention(scene, head_dim, window)]));
    }
    for (rows, inner) in [(1, 131), (13, 64)] {
        cases.push(Box::new(move |scene| vec![few_rows(scene, rows, inner)]));
    }
    cases
}

fn cached_attention(scene: &mut Scene, head_dim: usize, window: Option<usize>) -> Op {
    const CACHED: usize = 92;
    scene.layout = RowLayout::Padded;
    let rows = PackedRows { lengths: &[CACHED], window, heads: 4, kv_heads: 2 };
    let operands = attention_operands(scene, rows, head_dim, CACHED - TEXTS.len());
    let bounds = scene.table((TEXTS.len(), 2), DType::U32, |row, col| TEXTS[row][col] as f32);
    scene.output(operands.out);
    scene.output(operands.lse);
    Op::CachedAttention(AttentionOperands { bounds, ..operands })
}

fn few_rows(scene: &mut Scene, rows: usize, inner: usize) -> Op {
    const OUTPUTS: usize = 39;
    scene.layout = RowLayout::Dense;
    let a = scene.random(rows, inner, 1.0).into();
    let b = scene.random(OUTPUTS, inner, 1.0).t();
    let out = scene.random(rows, OUTPUTS, 1.0);
    Op::MatMul { out: scene.output(out), a, b, scale: 0.3, write: Write::Add, sums: Sums::FewRows }
}

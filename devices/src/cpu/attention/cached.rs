//! Attention for the newest token of each of several texts: a task for each text and key head.

use rayon::prelude::*;

use super::AttentionProblem;
use crate::AttentionOperands;
use crate::Write::Set;
use crate::cpu::matmul::{Factor, MatMul, NativeBf16};
use crate::cpu::simd::{self, vectorized};
use crate::cpu::view::MatrixView;

pub fn cached(native: Option<NativeBf16>, operands: AttentionOperands) {
    let AttentionProblem { out, lse, q, k, v, dim, group, window, scale, .. } =
        AttentionProblem::new(native, operands);
    let bounds = MatrixView::from(operands.bounds);
    let kv_heads = k.cols / dim;
    (0..q.rows * kv_heads).into_par_iter().for_each_init(Vec::new, |weights, task| {
        let token = task / kv_heads;
        let kv_head = task % kv_heads;
        let end = bounds.index(token, 1);
        let seen = bounds.index(token, 0).max(end.saturating_sub(window))..end;
        let keys = seen.len();
        let heads = kv_head * group..(kv_head + 1) * group;
        let by_head = |of: MatrixView<'static>| {
            of.part(token..token + 1, heads.start * dim..heads.end * dim).folded(dim)
        };
        let own = |of: MatrixView<'static>| {
            Factor::from(of.part(seen.clone(), kv_head * dim..(kv_head + 1) * dim))
        };
        weights.resize(group * keys, 0.0);
        let scores = MatrixView::tile(weights, group, keys, keys);
        MatMul { out: scores, a: by_head(q).into(), b: own(k).t(), scale, write: Set }
            .by_dots(native, 1);
        vectorized(
            #[inline(always)]
            || {
                for (head, scores) in heads.clone().zip(weights.chunks_exact_mut(keys)) {
                    let peak = simd::max(scores);
                    let total = simd::exp_and_sum(scores, peak);
                    simd::scale(scores, total.recip());
                    lse.store(head, token, &[peak + total.ln()], Set);
                }
            },
        );
        let a = MatrixView::of_values(weights, group, keys, keys).into();
        MatMul { out: by_head(out), a, b: own(v), scale: 1.0, write: Set }.on_this_thread();
    });
}

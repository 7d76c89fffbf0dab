//! The operations of a mixture of experts, in which each token has one expert.

use super::block::{Builder, LayerShape};
use crate::{
    DType, ExpertActivation, ExpertGlu, GroupedMatMul, Matrix, Op, RowGroups, SortChoices, Stack,
    TopK, Write,
};

/// Qwen3-235B's router.
const ROUTED: usize = 128;
const CHOICE: TopK = TopK { count: 8, is_normalized: true };
/// The experts that are multiplied.
const EXPERTS: usize = 16;

impl Builder<'_> {
    /// `x` and `out` are as wide as the model.
    pub(super) fn experts(&mut self, x: Matrix, out: Matrix) {
        let tokens = self.shape.tokens;
        let [logits, weights, d_weights] = [(); 3].map(|()| self.matrix(tokens, ROUTED));
        self.moves(Op::Route { weights, logits, choice: CHOICE }, &[weights, logits]);
        let backward = Op::RouteBackward { logits, d_weights, choice: CHOICE };
        self.moves(backward, &[logits, logits, d_weights]);
        let gate = self.matrix(tokens, 1);
        self.moves(Op::RowGate { out, gate, x }, &[out, x]);
        self.moves(Op::RowGateBackward { gate, x, dy: out }, &[out, out, x]);

        let sort = self.sorted();
        let SortChoices { weights, pairs, slots, offsets, .. } = sort;
        self.moves(Op::SortChoices(sort), &[weights, pairs, slots]);
        self.moves(Op::Collect { out, x, slots, first: 0 }, &[out, out, x]);
        let half = x.col_range(0..x.cols / 2);
        let glu = ExpertGlu {
            gate_up: out,
            activation: ExpertActivation::Silu,
            weights,
            scale: 1.0,
            pairs,
        };
        let d_weights = d_weights.col_range(0..EXPERTS);
        self.moves(Op::ExpertGlu { out: half, glu }, &[half, out]);
        self.moves(Op::ExpertGluBackward { glu, dy: half, d_weights }, &[out, out, half]);
        self.grouped_matmuls(x, RowGroups { offsets, first: 0, rows: tokens });
    }

    /// The tables hold what the sort will write, so the later operations do not depend on it.
    fn sorted(&mut self) -> SortChoices {
        let tokens = self.shape.tokens;
        let start = |expert: usize| expert * tokens / EXPERTS;
        let expert_of = |token: usize| (token * EXPERTS + EXPERTS - 1) / tokens;
        let one_hot = |token| (0..EXPERTS).map(move |expert| f32::from(expert == expert_of(token)));
        let pairs = (0..tokens).flat_map(|token| [token as f32, expert_of(token) as f32]);
        let dtype = self.precision.dtype();
        SortChoices {
            weights: self.given(tokens, EXPERTS, dtype, (0..tokens).flat_map(one_hot).collect()),
            pairs: self.given(tokens, 2, DType::U32, pairs.collect()),
            slots: self.given(tokens, 1, DType::U32, (0..tokens).map(|row| row as f32).collect()),
            offsets: self.given(
                1,
                EXPERTS + 1,
                DType::U32,
                (0..=EXPERTS).map(|at| start(at) as f32).collect(),
            ),
            picks: self.allocator.matrix(tokens, 1, DType::U32),
        }
    }

    fn grouped_matmuls(&mut self, x: Matrix, groups: RowGroups) {
        let LayerShape { tokens, hidden, .. } = self.shape;
        let inner = hidden / 4;
        let y = self.matrix(tokens, inner);
        let weights = self.matrix(EXPERTS * inner, hidden);
        let gradients = self.typed(EXPERTS * inner, hidden, DType::F32);
        let sums = self.typed(EXPERTS, hidden, DType::F32);
        let flops = 2.0 * (tokens * inner * hidden) as f64;
        let scale = 1.0 / 64.0;
        let op = Op::GroupedMatMul(GroupedMatMul {
            out: y,
            a: x,
            b: Stack::cut(weights, EXPERTS),
            is_b_transposed: true,
            bias: None,
            scale,
            write: Write::Set,
            groups,
            sums: crate::Sums::F32,
        });
        self.case(op.name(), op, &[x, y, weights], flops);
        let op =
            Op::GroupedGradient { out: Stack::cut(gradients, EXPERTS), a: y, b: x, scale, groups };
        self.case(op.name(), op, &[x, y, gradients, gradients], flops);
        self.moves(Op::GroupedSumRows { out: Stack::cut(sums, EXPERTS), x, groups }, &[x]);
    }
}

//! The operations of a Gated DeltaNet layer, with two value heads to a key head as in Qwen3.5.

use super::block::{Builder, HEAD_DIM, LayerShape};
use crate::{
    CONV_TAPS, DELTA_CHUNK, DeltaHeadSizes, DeltaRuleGradients, DeltaRuleOperands, Matrix, Op,
};

impl Builder<'_> {
    pub(super) fn delta_net(&mut self, bounds: Matrix) {
        let LayerShape { tokens, hidden, .. } = self.shape;
        let [x, out] = [(); 2].map(|()| self.matrix(tokens, hidden));
        let weight = self.matrix(hidden, CONV_TAPS);
        self.moves(Op::CausalConv { out, x, weight, bounds, dilation: 1 }, &[out, x]);
        let backward =
            Op::CausalConvBackward { x, dy: out, weight, bounds, dilation: 1, d_weight: None };
        self.moves(backward, &[x, x, out]);
        self.delta_rule(bounds, out, x);
    }

    fn delta_rule(&mut self, bounds: Matrix, out: Matrix, v: Matrix) {
        let LayerShape { tokens, hidden, .. } = self.shape;
        let dtype = out.dtype;
        let heads = hidden / HEAD_DIM;
        let key_width = heads.div_ceil(2) * HEAD_DIM;
        // Longer keys than these would make the state overflow.
        let key = (0..HEAD_DIM as u64 + 1).map(|at| crate::random::signed(1, at) / 8.0);
        let k = self.given(tokens, key_width, dtype, key.collect());
        let [q, dq, dk] = [(); 3].map(|()| self.matrix(tokens, key_width));
        let [updates, d_out, dv] = [(); 3].map(|()| self.matrix(tokens, hidden));
        let [a, b, d_a_log] = [(); 3].map(|()| self.matrix(tokens, heads));
        let state_rows = DeltaRuleOperands::state_slots(tokens) * hidden;
        let [states, d_states] = [(); 2].map(|()| self.matrix(state_rows, HEAD_DIM));
        let forward = DeltaRuleOperands {
            out,
            q,
            k,
            v,
            a,
            b,
            a_log: self.matrix(1, heads),
            dt_bias: self.matrix(1, heads),
            inverses: self.matrix(tokens, heads * DELTA_CHUNK),
            updates,
            states,
            carried: None,
            bounds,
            scale: 1.0,
        };
        let shares = self.matrix(tokens, 2 * (hidden - key_width));
        let gradients = DeltaRuleGradients { d_out, dq, dk, dv, d_a_log, d_states, shares };
        let sizes = DeltaHeadSizes { key_dim: HEAD_DIM, value_dim: HEAD_DIM };
        let count = (tokens * heads) as f64;
        let op = Op::DeltaRule(forward);
        self.case(op.name(), op, &[out, q, k, v], count * sizes.forward_flops());
        let op = Op::DeltaRuleBackward { forward, gradients };
        self.case(op.name(), op, &[q, k, v, d_out, dq, dk, dv], count * sizes.backward_flops());
    }
}

//! The check that every back end makes before it trusts an operation's operands.

use crate::fp8::{MULTIPLE, PEAKS, RUN, RUN_BYTES};
use crate::int8::{DEEPEST, GROUP, Int8MatMul, Int8Rows};
use crate::{
    AttentionOperands, CONV_TAPS, ChooseBlocks, DELTA_CHUNK, DType, DeltaRuleOperands, Error,
    ExpertGlu, GateActivation, GroupedMatMul, KEY_BLOCK, Matrix, MemoryOwner, Op, Packing,
    Quantized, Region, Result, RowGroups, Scaled, SoftmaxTile, SortChoices, Stack, StreamRole,
    Sums,
};

impl Region {
    /// Refuses another device's memory.
    pub(crate) fn check(self, owner: MemoryOwner) -> Result<()> {
        if self.owner == owner {
            return Ok(());
        }
        Err(Error::Fault("a copy names the memory of another device".into()))
    }
}

impl Op {
    /// Refuses operands of the wrong shape, type or device, and a stream of the wrong role.
    pub(crate) fn check(&self, owner: MemoryOwner, role: StreamRole) -> Result<()> {
        if role == StreamRole::Copy && !matches!(self, Self::Narrow { .. }) {
            return Err(Error::Fault(format!("a copy stream cannot run {}", self.name())));
        }
        let is = |m: Matrix, rows: usize, cols: usize, dtype: DType| {
            m.owner == owner && (m.rows, m.cols, m.dtype) == (rows, cols, dtype)
        };
        let like = |m: Matrix, other: Matrix| is(m, other.rows, other.cols, other.dtype);
        let float = |m: Matrix| {
            m.owner == owner && matches!(m.dtype, DType::F32 | DType::Bf16 | DType::F16)
        };
        let divides = |part: usize, whole: usize| part > 0 && whole.is_multiple_of(part);
        let norm = |x: Matrix, weight: Matrix| {
            float(x) && is(weight, 1, weight.cols, x.dtype) && divides(weight.cols, x.cols)
        };
        let picks = |few: Matrix, all: Matrix, rows: Matrix| {
            float(few)
                && is(all, all.rows, few.cols, few.dtype)
                && is(rows, few.rows, 1, DType::U32)
        };
        let attention = |a: AttentionOperands| {
            float(a.q)
                && divides(a.head_dim, a.k.cols)
                && divides(a.k.cols, a.q.cols)
                && is(a.k, a.k.rows.max(a.q.rows), a.k.cols, a.q.dtype)
                && like(a.v, a.k)
                && like(a.out, a.q)
                && is(a.lse, a.q.cols / a.head_dim, a.q.rows, DType::F32)
                && is(a.bounds, a.q.rows, 2, DType::U32)
                && a.window != Some(0)
                && a.chosen.is_none_or(|it| {
                    let words = a.k.rows.div_ceil(ChooseBlocks::KEYS_IN_WORD);
                    a.window.is_none() && is(it, a.q.rows, it.cols.max(words), DType::U32)
                })
        };
        let delta_rule = |rule: DeltaRuleOperands| {
            let DeltaRuleOperands { q, v, a, states, .. } = rule;
            let slots = DeltaRuleOperands::state_slots(q.rows);
            float(q)
                && is(a, q.rows, a.cols, q.dtype)
                && is(v, q.rows, v.cols, q.dtype)
                && q.cols > 0
                && v.cols > 0
                && divides(a.cols, v.cols)
                && divides(states.cols, q.cols)
                && divides(q.cols / states.cols, a.cols)
                && like(rule.k, q)
                && like(rule.b, a)
                && [rule.out, rule.updates].into_iter().all(|it| like(it, v))
                && [rule.a_log, rule.dt_bias].into_iter().all(|it| is(it, 1, a.cols, q.dtype))
                && is(rule.inverses, q.rows, a.cols * DELTA_CHUNK, q.dtype)
                && is(states, slots * v.cols, states.cols, q.dtype)
                && rule.carried.is_none_or(|it| is(it, v.cols, states.cols, DType::F32))
                && is(rule.bounds, q.rows, 2, DType::U32)
        };
        let convolved = |out: Matrix, x: Matrix, weight: Matrix, bounds: Matrix| {
            float(out)
                && is(x, x.rows.max(out.rows), out.cols, out.dtype)
                && is(weight, out.cols, CONV_TAPS, out.dtype)
                && weight.stride == CONV_TAPS
                && is(bounds, out.rows, 2, DType::U32)
        };
        let softmax_tile = |SoftmaxTile { logits, labels, running, .. }| {
            float(logits)
                && logits.cols > 0
                && is(labels, logits.rows, 1, DType::U32)
                && is(running, logits.rows, SoftmaxTile::FIGURES, DType::F32)
        };
        let sunk = |out: Matrix, lse: Matrix, sinks: Matrix| {
            float(out)
                && is(sinks, 1, sinks.cols, out.dtype)
                && divides(sinks.cols, out.cols)
                && is(lse, sinks.cols, out.rows, DType::F32)
        };
        let expert_glu = |ExpertGlu { gate_up, weights, pairs, .. }, half: Matrix| {
            float(half)
                && is(gate_up, half.rows, 2 * half.cols, half.dtype)
                && is(weights, weights.rows, weights.cols, half.dtype)
                && is(pairs, half.rows, 2, DType::U32)
        };
        // Whether a stack has a matrix of this shape for each group.
        let each_is = |stack: Stack, groups: Option<RowGroups>, rows, cols, dtype| {
            is(stack.first, rows, cols, dtype) && stack.count == groups.map_or(1, RowGroups::count)
        };
        let has_offsets = |groups: RowGroups| {
            is(groups.offsets, 1, groups.count() + 1, DType::U32)
                && groups.rows <= i32::MAX as usize
        };
        let covers = |groups: Option<RowGroups>, matrix: Matrix| {
            groups.is_none_or(|groups| has_offsets(groups) && groups.rows == matrix.rows)
        };
        let aligned = |m: Matrix| {
            m.address.is_multiple_of(16)
                && (m.rows < 2 || (m.stride * m.dtype.size()).is_multiple_of(16))
        };
        let all_aligned = |stack: Stack| {
            aligned(stack.first) && (stack.step * stack.first.dtype.size()).is_multiple_of(16)
        };
        let packs = |runs: Stack, packing: Packing, weights: usize, groups: Option<RowGroups>| {
            is(runs.first, weights.div_ceil(RUN), packing.run_bytes(), DType::E4M3)
                && runs.first.stride == packing.run_bytes()
                && all_aligned(runs)
                && groups.is_none_or(|groups| has_offsets(groups) && groups.count() == runs.count)
        };
        let int8 = |codes: Stack, rows: usize, cols: usize| {
            is(codes.first, rows, cols, DType::I8)
                && cols > 0
                && divides(GROUP, cols)
                && all_aligned(codes)
        };
        let scaled = |Scaled { codes, scale }| {
            codes.owner == owner
                && codes.dtype.fp8().is_some()
                && codes.cols > 0
                && codes.cols.is_multiple_of(MULTIPLE)
                && is(scale, 1, 1, DType::F32)
                && aligned(codes)
                && aligned(scale)
        };
        let quantized = |out: Quantized| {
            let (rows, cols) = out.shape();
            let scale = out.scale;
            let form = |form: Option<Matrix>, rows, cols| {
                form.is_none_or(|codes| {
                    out.dtype().is_some_and(|dtype| is(codes, rows, cols, dtype))
                        && scaled(Scaled { codes, scale })
                })
            };
            rows > 0
                && cols > 0
                && cols.is_multiple_of(MULTIPLE)
                && form(out.plain, rows, cols)
                && form(out.transposed, cols, rows.next_multiple_of(MULTIPLE))
        };
        let notes = |peaks: Matrix, x: Matrix| {
            x.dtype == DType::Bf16
                && (1..=PEAKS).contains(&peaks.cols)
                && is(peaks, 1, peaks.cols, DType::F32)
        };
        let fits = match *self {
            Self::Zero { out } => float(out),
            Self::Copy { out, x } => float(out) && like(x, out),
            Self::Narrow { out, x } => {
                is(out, x.rows, x.cols, DType::Bf16) && is(x, x.rows, x.cols, DType::F32)
            }
            Self::MatMul { out, a, b, sums, .. } => {
                let (m, k) = a.shape();
                let (inner, n) = b.shape();
                let a = a.stored();
                let b = b.stored();
                float(a)
                    && float(b)
                    && (k, a.dtype) == (inner, b.dtype)
                    && k > 0
                    && (is(out, m, n, a.dtype) || is(out, m, n, DType::F32))
                    && (sums != Sums::F16 || out.dtype == DType::F16)
            }
            Self::LoraBackward(lora) => {
                lora.matmuls().iter().all(|matmul| matmul.check(owner, role).is_ok())
                    && like(lora.d_low, lora.low)
                    && lora.d_b.dtype == DType::F32
            }
            Self::Quantize { out, x, peaks } => {
                Self::Encode { out, x, peaks }.check(owner, role).is_ok() && peaks.cols == PEAKS
            }
            Self::Encode { out, x, peaks } => {
                quantized(out) && is(x, out.rows, out.shape().1, DType::Bf16) && notes(peaks, x)
            }
            Self::Unpack { out, runs, peaks } => {
                let (rows, cols) = out.shape();
                quantized(out)
                    && is(peaks, 1, PEAKS, DType::F32)
                    && out.dtype() == Some(DType::E4M3)
                    && rows.is_multiple_of(MULTIPLE)
                    && is(runs, (rows * cols).div_ceil(RUN), RUN_BYTES, DType::E4M3)
                    && runs.stride == RUN_BYTES
                    && aligned(runs)
            }
            Self::ScaledMatMul { out, a, b, .. } => {
                let m = a.codes.rows;
                let n = b.codes.rows;
                scaled(a)
                    && scaled(b)
                    && is(b.codes, n, a.codes.cols, DType::E4M3)
                    && (is(out, m, n, DType::Bf16) || is(out, m, n, DType::F32))
                    && n.is_multiple_of(MULTIPLE)
                    && aligned(out)
            }
            Self::Int8Rows(Int8Rows { codes, scales, x, column_scales, groups }) => {
                is(x, x.rows, x.cols, DType::Bf16)
                    && int8(codes.into(), x.rows, x.cols)
                    && is(scales, 1, x.rows, DType::F32)
                    && column_scales.is_none_or(|it| {
                        each_is(it, groups, 1, x.cols, DType::F32) && all_aligned(it)
                    })
                    && covers(groups, x)
            }
            Self::Int8Columns { codes, scales, x } => {
                is(x, x.rows, x.cols, DType::Bf16)
                    && divides(GROUP, x.cols)
                    && int8(codes.into(), x.cols, x.rows.next_multiple_of(GROUP))
                    && is(scales, 1, x.cols, DType::F32)
            }
            Self::Int8Weights(weights) => {
                let rows = weights.rows();
                let cols = weights.cols();
                let count = weights.runs.count;
                cols > 0
                    && divides(GROUP, rows)
                    && divides(GROUP, cols)
                    && weights.plain.is_none_or(|it| int8(it, rows, cols) && it.count == count)
                    && weights.transposed.is_none_or(|it| int8(it, cols, rows) && it.count == count)
                    && is(weights.scales.first, 1, rows, DType::F32)
                    && weights.scales.count == count
                    && packs(weights.runs, Packing::Int8, rows * cols, weights.groups)
            }
            Self::Int8MatMul(Int8MatMul {
                out, a, a_scales, b, b_scales, bias, groups, ..
            }) => {
                [DType::Bf16, DType::F32].into_iter().any(|dtype| is(out, a.rows, out.cols, dtype))
                    && divides(GROUP, out.cols)
                    && a.cols <= DEEPEST
                    && int8(a.into(), a.rows, a.cols)
                    && is(a_scales, 1, a.rows, DType::F32)
                    && each_is(b, groups, out.cols, a.cols, DType::I8)
                    && all_aligned(b)
                    && b_scales.is_none_or(|it| {
                        each_is(it, groups, 1, out.cols, DType::F32) && all_aligned(it)
                    })
                    && bias.is_none_or(|it| each_is(it, groups, 1, out.cols, DType::Bf16))
                    && covers(groups, out)
            }
            Self::Scale { out, x, .. } => float(x) && like(out, x),
            Self::AddBias { x, bias } => float(x) && is(bias, 1, x.cols, x.dtype),
            Self::RmsNorm { out, x, weight, peaks, .. } => {
                norm(x, weight) && like(out, x) && peaks.is_none_or(|peaks| notes(peaks, x))
            }
            Self::RmsNormBackward { dx, dy, x, weight, .. } => {
                norm(x, weight) && like(dx, x) && like(dy, x)
            }
            Self::RmsNormWeightGradient { out, dy, x, inverses, .. } => {
                float(x)
                    && like(dy, x)
                    && is(out, 1, out.cols, DType::F32)
                    && divides(out.cols, x.cols)
                    && is(inverses, x.rows, x.cols / out.cols, DType::F32)
            }
            Self::SumRows { out, x } => float(x) && is(out, 1, x.cols, DType::F32),
            Self::Rope { x, angles, head_dim, .. } => {
                float(x)
                    && is(angles, x.rows, angles.cols, DType::F32)
                    && divides(2, angles.cols)
                    && angles.cols <= head_dim
                    && divides(head_dim, x.cols)
            }
            Self::Attention(forward) => attention(forward),
            Self::AttentionBackward { forward, d_out, dq, dk, dv, delta } => {
                attention(forward)
                    && forward.k.rows == forward.q.rows
                    && like(d_out, forward.q)
                    && like(dq, forward.q)
                    && like(dk, forward.k)
                    && like(dv, forward.k)
                    && like(delta, forward.lse)
            }
            Self::ChooseBlocks(choice @ ChooseBlocks { chosen, scores, first_position, count }) => {
                let keys = first_position + chosen.rows;
                let words = keys.div_ceil(ChooseBlocks::KEYS_IN_WORD);
                is(chosen, chosen.rows, chosen.cols.max(words), DType::U32)
                    && is(scores, chosen.rows * choice.heads().max(1), keys / KEY_BLOCK, DType::F32)
                    && count > 0
                    && keys <= i32::MAX as usize
            }
            Self::Groups(op) => op.fits(owner),
            Self::Curve { out: other, x, .. } | Self::CurveBackward { x, dy: other, .. } => {
                float(x) && like(other, x)
            }
            Self::DeltaRule(forward) => delta_rule(forward),
            Self::DeltaRuleBackward { forward, gradients } => {
                let DeltaRuleOperands { q, v, a, states, .. } = forward;
                delta_rule(forward)
                    && forward.carried.is_none()
                    && [gradients.d_out, gradients.dv].into_iter().all(|it| like(it, v))
                    && [gradients.dq, gradients.dk].into_iter().all(|it| like(it, q))
                    && like(gradients.d_a_log, a)
                    && like(gradients.d_states, states)
                    && is(
                        gradients.shares,
                        q.rows,
                        2 * (forward.group_heads() - 1) * q.cols,
                        q.dtype,
                    )
            }
            Self::CausalConv { out, x, weight, bounds, .. } => convolved(out, x, weight, bounds),
            Self::CausalConvBackward { x, dy, weight, bounds, d_weight, .. } => {
                convolved(dy, x, weight, bounds)
                    && like(dy, x)
                    && d_weight.is_none_or(|it| {
                        is(it, x.cols, CONV_TAPS, DType::F32) && it.stride == CONV_TAPS
                    })
            }
            Self::CopyHeads { out, x, head_dim, out_step, x_step } => {
                float(x)
                    && (1..=out_step.min(x_step).min(x.cols)).contains(&head_dim)
                    && divides(x_step, x.cols - head_dim)
                    && is(
                        out,
                        x.rows,
                        x.cols.div_ceil(x_step).saturating_sub(1) * out_step + head_dim,
                        x.dtype,
                    )
            }
            Self::RowGate { out: other, gate, x }
            | Self::RowGateBackward { gate, x, dy: other } => {
                float(x) && like(other, x) && is(gate, x.rows, 1, x.dtype)
            }
            Self::SoftmaxTile { tile, losses } => {
                softmax_tile(tile)
                    && losses.is_none_or(|it| is(it, tile.logits.rows, 2, DType::F32))
            }
            Self::SoftmaxTileBackward { tile, weights, .. } => {
                softmax_tile(tile) && is(weights, tile.logits.rows, 1, DType::F32)
            }
            Self::Glu { out: other, gate, up, activation, peaks }
            | Self::GluBackward { gate, up, dy: other, activation, peaks } => {
                float(gate)
                    && (peaks.is_none() || activation != GateActivation::Sigmoid)
                    && like(up, gate)
                    && like(other, gate)
                    && peaks.is_none_or(|peaks| notes(peaks, gate))
            }
            Self::Dequantize { out: Stack { first: out, count, .. }, runs, packing, groups } => {
                let weights = out.rows * out.cols;
                float(out)
                    && (out.stride, count) == (out.cols, runs.count)
                    && packing != Packing::Int8
                    && (packing == Packing::Fp8Run || weights.is_multiple_of(packing.group()))
                    && packs(runs, packing, weights, groups)
            }
            Self::CachedAttention(operands) => attention(operands) && operands.chosen.is_none(),
            Self::Sink { out, lse, sinks } => sunk(out, lse, sinks),
            Self::SinkBackward { d_sinks, d_out, out, lse, sinks } => {
                sunk(out, lse, sinks) && like(d_out, out) && is(d_sinks, 1, sinks.cols, DType::F32)
            }
            Self::Route { weights: other, logits, choice }
            | Self::RouteBackward { logits, d_weights: other, choice } => {
                float(logits) && like(other, logits) && (1..=logits.cols).contains(&choice.count)
            }
            Self::SortChoices(SortChoices { weights, pairs, slots, offsets, picks }) => {
                float(weights)
                    && weights.cols > 0
                    && is(slots, weights.rows, slots.cols, DType::U32)
                    && like(picks, slots)
                    && is(pairs, slots.rows * slots.cols, 2, DType::U32)
                    && pairs.rows <= i32::MAX as usize
                    && is(offsets, 1, weights.cols + 1, DType::U32)
            }
            Self::GroupedMatMul(GroupedMatMul {
                out, a, b, is_b_transposed, bias, groups, ..
            }) => {
                let (rows, cols) =
                    if is_b_transposed { (out.cols, a.cols) } else { (a.cols, out.cols) };
                float(a)
                    && a.cols > 0
                    && is(out, a.rows, out.cols, a.dtype)
                    && each_is(b, Some(groups), rows, cols, a.dtype)
                    && bias.is_none_or(|it| each_is(it, Some(groups), 1, out.cols, a.dtype))
                    && covers(Some(groups), a)
            }
            Self::GroupedGradient { out, a, b, groups, .. } => {
                float(a)
                    && is(b, a.rows, b.cols, a.dtype)
                    && each_is(out, Some(groups), a.cols, b.cols, DType::F32)
                    && covers(Some(groups), a)
            }
            Self::GroupedSumRows { out, x, groups } => {
                float(x)
                    && each_is(out, Some(groups), 1, x.cols, DType::F32)
                    && covers(Some(groups), x)
            }
            Self::ExpertGlu { out, glu } => expert_glu(glu, out),
            Self::ExpertGluBackward { glu, dy, d_weights } => {
                expert_glu(glu, dy) && like(d_weights, glu.weights)
            }
            Self::Collect { out, x, slots, .. } => {
                float(out)
                    && is(x, x.rows, out.cols, out.dtype)
                    && is(slots, out.rows, slots.cols, DType::U32)
            }
            Self::Gather { out, x, rows } => picks(out, x, rows),
            Self::Scatter { out, x, rows } => picks(x, out, rows),
            Self::CrossEntropy { logits, labels, weights, losses, .. } => {
                float(logits)
                    && is(weights, logits.rows, 1, DType::F32)
                    && is(labels, logits.rows, 1, DType::U32)
                    && is(losses, logits.rows, 2, DType::F32)
            }
            Self::Dropout { out, x, probability, .. } => {
                float(out) && like(x, out) && (0.0..1.0).contains(&probability)
            }
        };
        if fits {
            return Ok(());
        }
        Err(Error::Fault(format!("the operands of {} do not fit together: {self:?}", self.name())))
    }
}

//! What a CPU stream does with its work.

use std::sync::{Arc, Mutex};

use super::convolution::Convolution;
use super::link::Link;
use super::matmul::{Deferred, MatMul, NativeBf16};
use super::view::MatrixView;
use super::{
    attention, column_groups, columns, delta_rule, experts, gates, int8, quantize, routing,
    rowwise, softmax_tiles,
};
use crate::threaded::Performer;
use crate::{HostMemory, MemoryOwner, Op, Region, Result, StreamRole, Sums};

pub(super) struct OnCpu {
    pub shared: Arc<CpuShared>,
    pub role: StreamRole,
}

impl Performer for OnCpu {
    fn upload(&self, to: Region, from: &[u8]) -> Result<()> {
        // SAFETY: the region is this device's, and events keep other streams off it.
        let to = unsafe { std::slice::from_raw_parts_mut(to.address as _, to.bytes) };
        self.shared.up.copy(to, from);
        Ok(())
    }

    fn download(&self, to: &mut [u8], from: Region) -> Result<()> {
        // SAFETY: the region is this device's, and events keep writers off it.
        let from = unsafe { std::slice::from_raw_parts(from.address as _, from.bytes) };
        self.shared.down.copy(to, from);
        Ok(())
    }

    fn run(&self, ops: &mut (dyn Iterator<Item = Op> + Send)) -> Result<()> {
        let kernels = self.shared.kernels;
        match self.role {
            // The compute stream may hold the pool for a whole pass.
            StreamRole::Copy => run_all(ops, kernels),
            // Staying in the pool between operations keeps its threads from going to sleep.
            StreamRole::Compute => self.shared.pool.install(|| run_all(ops, kernels)),
        }
        Ok(())
    }

    #[cfg(feature = "burn")]
    fn call(&self, code: crate::TensorCode) -> Result<()> {
        self.shared.pool.install(|| code(&*self.shared))
    }
}

fn run_all(ops: &mut dyn Iterator<Item = Op>, kernels: MatmulKernels) {
    let mut deferred = Deferred::new(kernels.bf16);
    for op in ops {
        if !matches!(op, Op::MatMul { .. }) {
            deferred.flush();
        }
        run(op, kernels, &mut deferred);
    }
    deferred.flush();
}

/// Runs an operation that has passed [`Op::check`] for a live CPU device.
fn run(op: Op, kernels: MatmulKernels, deferred: &mut Deferred) {
    let native = kernels.bf16;
    match op {
        Op::MatMul { out, a, b, scale, write, sums } => {
            let matmul = MatMul { out: out.into(), a: a.into(), b: b.into(), scale, write };
            if sums == Sums::FewRows && matmul.is_of_dots() {
                deferred.flush();
                matmul.by_dots(native, rayon::current_num_threads());
            } else {
                deferred.push(matmul);
            }
        }
        Op::LoraBackward(lora) => run_all(&mut lora.matmuls().into_iter(), kernels),
        Op::Quantize { out, x, peaks: _ } | Op::Encode { out, x, peaks: _ } => {
            quantize::quantize(out, x.into())
        }
        Op::Unpack { out, runs, peaks: _ } => quantize::unpack(out, runs.into()),
        Op::ScaledMatMul { out, a, b, write } => {
            let scale = MatrixView::from(a.scale).get(0, 0) * MatrixView::from(b.scale).get(0, 0);
            let a = MatrixView::from(a.codes).into();
            MatMul { out: out.into(), a, b: b.codes.t().into(), scale, write }.parallel(native);
        }
        Op::Int8Rows(operands) => int8::rows(operands),
        Op::Int8Columns { codes, scales, x } => {
            int8::columns(codes.into(), scales.into(), x.into())
        }
        Op::Int8Weights(operands) => int8::weights(operands),
        Op::Int8MatMul(operands) => int8::matmul(kernels.int8, operands),
        Op::Attention(forward) => match forward.chosen {
            Some(chosen) => attention::sparse::forward(forward, chosen.into()),
            None => attention::forward(native, forward),
        },
        Op::CachedAttention(operands) => attention::cached(native, operands),
        Op::AttentionBackward { forward, d_out, dq, dk, dv, delta: _ } => {
            let [d_out, dq, dk, dv] = [d_out, dq, dk, dv].map(Into::into);
            match forward.chosen {
                Some(chosen) => {
                    attention::sparse::backward(forward, chosen.into(), d_out, dq, dk, dv)
                }
                None => attention::backward(native, forward, d_out, dq, dk, dv),
            }
        }
        Op::ChooseBlocks(choice) => attention::choice::choose_blocks(choice),
        Op::Groups(op) => column_groups::run(op),
        Op::Curve { out, x, curve } => gates::curve(out.into(), x.into(), curve),
        Op::CurveBackward { x, dy, curve } => gates::curve_backward(x.into(), dy.into(), curve),
        Op::Zero { out } => rowwise::zero(out.into()),
        Op::Copy { out, x } => rowwise::copy(out.into(), x.into()),
        Op::Narrow { out, x } => rowwise::narrow(out.into(), x.into()),
        Op::AddBias { x, bias } => rowwise::add_bias(x.into(), bias.into()),
        Op::RmsNorm { out, x, weight, offset, epsilon, peaks: _ } => {
            rowwise::rms_norm(out.into(), x.into(), weight.into(), offset, epsilon);
        }
        Op::RmsNormBackward { dx, dy, x, weight, offset, epsilon, write } => {
            let [dx, dy, x, weight] = [dx, dy, x, weight].map(Into::into);
            rowwise::rms_norm_backward(dx, dy, x, weight, offset, epsilon, write);
        }
        Op::RmsNormWeightGradient { out, dy, x, inverses, epsilon } => {
            rowwise::inverse_rms_of_groups(inverses.into(), x.into(), epsilon);
            columns::rms_norm_weight_gradient(out.into(), dy.into(), x.into(), inverses.into());
        }
        Op::SumRows { out, x } => columns::sum_rows(out.into(), x.into()),
        Op::Rope { x, angles, head_dim, turn } => {
            rowwise::rope(x.into(), angles.into(), head_dim, turn)
        }
        Op::Scale { out, x, factor, write } => rowwise::scale(out.into(), x.into(), factor, write),
        Op::DeltaRule(forward) => delta_rule::forward(&forward),
        Op::DeltaRuleBackward { forward, gradients } => delta_rule::backward(&forward, &gradients),
        Op::CausalConv { out, x, weight, bounds, dilation } => {
            Convolution::new(weight.into(), bounds.into(), dilation).forward(out.into(), x.into());
        }
        Op::CausalConvBackward { x, dy, weight, bounds, dilation, d_weight } => {
            let convolution = Convolution::new(weight.into(), bounds.into(), dilation);
            convolution.backward(x.into(), dy.into(), d_weight.map(Into::into));
        }
        Op::CopyHeads { out, x, head_dim, out_step, x_step } => {
            rowwise::copy_heads(out.into(), x.into(), head_dim, out_step, x_step);
        }
        Op::RowGate { out, gate, x } => gates::row_gate(out.into(), gate.into(), x.into()),
        Op::RowGateBackward { gate, x, dy } => {
            gates::row_gate_backward(gate.into(), x.into(), dy.into())
        }
        Op::Glu { out, gate, up, activation, peaks: _ } => {
            gates::glu(out.into(), gate.into(), up.into(), activation)
        }
        Op::GluBackward { gate, up, dy, activation, peaks: _ } => {
            gates::glu_backward(gate.into(), up.into(), dy.into(), activation);
        }
        Op::SoftmaxTile { tile, losses } => softmax_tiles::forward(tile, losses.map(Into::into)),
        Op::SoftmaxTileBackward { tile, weights, scale } => {
            softmax_tiles::backward(tile, weights.into(), scale)
        }
        Op::Dequantize { out, runs, packing, groups } => {
            quantize::dequantize(out, runs, packing, groups)
        }
        Op::Sink { out, lse, sinks } => {
            attention::sinks::sink(out.into(), lse.into(), sinks.into())
        }
        Op::SinkBackward { d_sinks, d_out, out, lse, sinks } => {
            attention::sinks::sink_backward(
                d_sinks.into(),
                d_out.into(),
                out.into(),
                lse.into(),
                sinks.into(),
            );
        }
        Op::Route { weights, logits, choice } => {
            routing::route(weights.into(), logits.into(), choice)
        }
        Op::RouteBackward { logits, d_weights, choice } => {
            routing::route_backward(logits.into(), d_weights.into(), choice);
        }
        Op::SortChoices(sort) => experts::sort_choices(sort),
        Op::GroupedMatMul(matmul) => experts::grouped_matmul(native, matmul),
        Op::GroupedGradient { out, a, b, scale, groups } => {
            experts::grouped_gradient(native, out, (a, b), scale, groups);
        }
        Op::GroupedSumRows { out, x, groups } => experts::grouped_sum_rows(out, x, groups),
        Op::ExpertGlu { out, glu } => experts::glu(out.into(), glu),
        Op::ExpertGluBackward { glu, dy, d_weights } => {
            experts::glu_backward(glu, dy.into(), d_weights.into());
        }
        Op::Collect { out, x, slots, first } => {
            routing::collect(out.into(), x.into(), slots.into(), first)
        }
        Op::Gather { out, x, rows } => rowwise::gather(out.into(), x.into(), rows.into()),
        Op::Scatter { out, x, rows } => rowwise::scatter(out.into(), x.into(), rows.into()),
        Op::CrossEntropy { logits, labels, weights, losses, scale, cap } => {
            rowwise::cross_entropy(
                logits.into(),
                labels.into(),
                weights.into(),
                losses.into(),
                scale,
                cap,
            );
        }
        Op::Dropout { out, x, probability, key, first_row, write } => {
            rowwise::dropout(out.into(), x.into(), probability, key, first_row, write);
        }
    }
}

/// The instructions that a worker's matmuls run on.
#[derive(Clone, Copy)]
pub(super) struct MatmulKernels {
    pub bf16: Option<NativeBf16>,
    pub int8: int8::Int8Instructions,
}

/// What a device's streams keep alive.
pub(super) struct CpuShared {
    pub(super) owner: MemoryOwner,
    pub(super) pool: rayon::ThreadPool,
    pub(super) kernels: MatmulKernels,
    pub(super) allocations: Mutex<Vec<HostMemory>>,
    pub(super) up: Link,
    pub(super) down: Link,
}

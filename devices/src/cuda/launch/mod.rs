//! Turns each operation into a matmul or into kernel launches.
//!
//! The arguments here follow the `KERNEL` lines of `devices/kernels` one for one. Every size and
//! flag that is passed by itself has 64 bits.

mod attention;
mod column_groups;
mod delta_rule;
mod experts;
mod int8;
mod launcher;
mod lora;
mod split;
mod teams;

use std::ffi::c_void;
use std::ptr;

use super::api;
use super::arguments::{
    Argument, Groups, QuantizedArgs, RowGroupsArgs, StackArgs, View, WARP, divisor, shape, view,
};
use super::kernels::name_in;
use super::multiplier::Multiplier;
use crate::fp8::PEAKS;
use crate::{DType, Error, Matrix, Op, Quantized, Result, Rotation, SoftmaxTile, Write};
use experts::ExpertGluArgs;
pub(crate) use launcher::Launcher;
use launcher::{ELEMENTWISE_THREADS, Grid};

/// Heads that a thread turns: `ROPE_HEADS` in `elementwise.cuh`.
const ROPE_HEADS: usize = 4;
/// Codes along each side of a block's tile: `SIDE` in `code_tiles.cuh`.
const CODE_TILE: usize = 128;
const NORM_THREADS: usize = 128;
const LOSS_THREADS: usize = 512;
const CODE_THREADS: usize = 256;

impl Launcher<'_> {
    /// # Safety
    /// `op` has passed `Op::check` for this device, and the stream is a live one of this device.
    pub unsafe fn run(&mut self, op: Op) -> Result<()> {
        let dtype = arithmetic_type(&op)?;
        let real = |name| name_in(dtype, name);
        let adds = |write| u64::from(write == Write::Add);
        match op {
            Op::MatMul { out, a, b, scale, write, sums } => {
                // SAFETY: the caller has checked the operands, and `arithmetic_type` their type.
                unsafe { self.multiplier().multiply(out, (a, b), scale, write, sums) }
            }
            // SAFETY: the caller has checked the operands.
            Op::ScaledMatMul { out, a, b, write } => unsafe {
                self.multiplier().multiply_scaled(out, (a, b), write)
            },
            Op::LoraBackward(lora) if lora::takes_one_pass(lora) => self.lora_backward(lora),
            Op::LoraBackward(lora) => {
                // SAFETY: the check of the whole is that of both matmuls.
                lora.matmuls().into_iter().try_for_each(|matmul| unsafe { self.run(matmul) })
            }
            Op::Quantize { out, x, peaks } => {
                let blocks = x.rows.min(PEAKS);
                self.find_peaks(
                    "value_peaks",
                    blocks,
                    &[&view(peaks), &view(x), &x.rows, &x.cols],
                )?;
                self.encode(quantize_kernel(out), out, x, peaks.col_range(0..blocks))
            }
            Op::Encode { out, x, peaks } => self.encode(quantize_kernel(out), out, x, peaks),
            Op::Unpack { out, runs, peaks } => {
                let blocks = runs.rows.div_ceil(CODE_THREADS).min(PEAKS);
                self.find_peaks("run_peaks", blocks, &[&view(peaks), &view(runs), &runs.rows])?;
                self.encode("unpack", out, runs, peaks.col_range(0..blocks))
            }
            Op::Int8Rows(operands) => self.int8_rows(operands),
            Op::Int8Columns { codes, scales, x } => self.int8_columns(codes, scales, x),
            Op::Int8Weights(operands) => self.int8_weights(operands),
            Op::Int8MatMul(operands) => self.int8_matmul(operands),
            Op::Zero { out } => self.elementwise("zero", bits(out), &[]),
            Op::Copy { out, x } => self.elementwise("copy", bits(out), &[&view(bits(x))]),
            Op::Narrow { out, x } => self.elementwise("narrow", out, &[&view(x)]),
            Op::Gather { out, x, rows } => {
                self.elementwise("gather", bits(out), &[&view(bits(x)), &view(rows), &x.rows])
            }
            Op::Scatter { out, x, rows } => {
                self.elementwise("scatter", bits(x), &[&view(bits(out)), &view(rows), &out.rows])
            }
            Op::AddBias { x, bias } => self.elementwise(&real("add_bias"), x, &[&view(bias)]),
            Op::DeltaRule(forward) => self.delta_rule(&forward),
            Op::DeltaRuleBackward { forward, gradients } => {
                self.delta_rule_backward(&forward, gradients)
            }
            Op::CausalConv { out, x, weight, bounds, dilation } => self.elementwise(
                &real("causal_conv"),
                out,
                &[&view(x), &view(weight), &view(bounds), &dilation, &(x.rows - out.rows)],
            ),
            Op::CausalConvBackward { x, dy, weight, bounds, dilation, d_weight } => {
                self.elementwise(
                    &real("causal_conv_slopes"),
                    dy,
                    &[&view(x), &view(weight), &view(bounds), &dilation],
                )?;
                if let Some(d_weight) = d_weight {
                    let cols = d_weight.rows * d_weight.cols;
                    self.sum_columns(
                        &real("causal_conv_weight_gradient"),
                        Matrix { rows: 1, cols, stride: cols, ..d_weight },
                        x.rows,
                        &[&view(dy), &view(x), &view(bounds), &dilation, &x.rows],
                    )?;
                }
                self.elementwise(
                    &real("causal_conv_backward"),
                    x,
                    &[&view(dy), &view(weight), &view(bounds), &dilation],
                )
            }
            Op::CopyHeads { out, x, head_dim, out_step, x_step } => {
                let heads = x.cols.div_ceil(x_step);
                let rows = x.rows * heads;
                self.launch(
                    "copy_heads",
                    Grid::chunks(rows, head_dim),
                    &[
                        &view(out),
                        &view(x),
                        &out_step,
                        &x_step,
                        &divisor(heads),
                        &shape(rows, head_dim),
                    ],
                )
            }
            Op::RowGate { out, gate, x } => {
                self.elementwise(&real("row_gate"), out, &[&view(gate), &view(x)])
            }
            Op::RowGateBackward { gate, x, dy } => {
                self.by_warps(&real("row_gate_backward"), dy, &[&view(gate), &view(x)])
            }
            Op::SoftmaxTile {
                tile: SoftmaxTile { logits, first, labels, running, cap },
                losses,
            } => self.launch(
                &real("softmax_tile"),
                Grid { across: logits.rows, down: 1, threads: LOSS_THREADS },
                &[
                    &view(logits),
                    &view(labels),
                    &view(running),
                    &losses.map_or(View::NULL, view),
                    &cap.unwrap_or(0.0),
                    &first,
                    &logits.cols,
                ],
            ),
            Op::SoftmaxTileBackward { tile, weights, scale } => self.elementwise(
                &real("softmax_tile_backward"),
                tile.logits,
                &[
                    &view(tile.labels),
                    &view(tile.running),
                    &view(weights),
                    &scale,
                    &tile.cap.unwrap_or(0.0),
                    &tile.first,
                ],
            ),
            Op::Glu { out, gate, up, peaks, .. } => self.producer(
                &real(op.name()),
                Grid::chunks(out.rows, out.cols),
                &[&view(out), &view(gate), &view(up), &shape(out.rows, out.cols)],
                peaks,
            ),
            Op::GluBackward { gate, up, dy, peaks, .. } => self.producer(
                &real(op.name()),
                Grid::chunks(gate.rows, gate.cols),
                &[&view(gate), &view(up), &view(dy), &shape(gate.rows, gate.cols)],
                peaks,
            ),
            Op::Dequantize { out, runs, packing, groups } => {
                let weights = out.first.rows * out.first.cols;
                self.launch(
                    &real("dequantize"),
                    Grid { down: out.count, ..Grid::chunks(1, weights) },
                    &[
                        &StackArgs::from(out),
                        &StackArgs::from(runs),
                        &RowGroupsArgs::new(groups, 0),
                        &(packing as u64),
                        &packing.table(),
                        &shape(1, weights),
                    ],
                )
            }
            Op::Route { weights: other, logits, choice }
            | Op::RouteBackward { logits, d_weights: other, choice } => self.by_warps(
                &real(op.name()),
                logits,
                &[&view(other), &choice.count, &u64::from(choice.is_normalized)],
            ),
            Op::SortChoices(sort) => self.sort_choices(sort),
            Op::GroupedMatMul(matmul) => self.grouped_matmul(matmul),
            Op::GroupedGradient { out, a, b, scale, groups } => {
                self.grouped_gradient(out, (a, b), scale, groups)
            }
            Op::GroupedSumRows { out, x, groups } => self.grouped_sum_rows(out, x, groups),
            Op::ExpertGlu { out, glu } => {
                self.elementwise(&real("expert_glu"), out, &[&ExpertGluArgs::from(glu)])
            }
            Op::ExpertGluBackward { glu, dy, d_weights } => self.by_warps(
                &real("expert_glu_backward"),
                dy,
                &[&ExpertGluArgs::from(glu), &view(d_weights)],
            ),
            Op::Collect { out, x, slots, first } => self.elementwise(
                &real("collect"),
                out,
                &[&view(x), &view(slots), &slots.cols, &first, &x.rows],
            ),
            Op::CachedAttention(operands) => self.cached_attention(operands),
            Op::Sink { out, lse, sinks } => {
                let heads = divisor(sinks.cols);
                let width = out.cols / sinks.cols;
                self.launch(
                    &real("sink"),
                    Grid::covering(out.rows * sinks.cols, ELEMENTWISE_THREADS),
                    &[&view(out), &view(lse), &view(sinks), &heads, &out.rows, &width],
                )
            }
            Op::SinkBackward { d_sinks, d_out, out, lse, sinks } => {
                let heads = sinks.cols;
                let rows = out.rows;
                let width = out.cols / sinks.cols;
                self.launch(
                    &real("sink_backward"),
                    Grid { across: heads, down: 1, threads: ELEMENTWISE_THREADS },
                    &[
                        &view(d_sinks),
                        &view(d_out),
                        &view(out),
                        &view(lse),
                        &view(sinks),
                        &rows,
                        &width,
                    ],
                )
            }
            Op::Dropout { out, x, probability, key, first_row, write } => self.elementwise(
                &real("dropout"),
                out,
                &[&view(x), &probability, &key, &first_row, &adds(write)],
            ),
            Op::RmsNorm { out, x, weight, offset, epsilon, peaks } => {
                let groups = Groups::of(x, weight.cols);
                self.producer(
                    &real("rms_norm"),
                    Grid::covering(groups.threads(), NORM_THREADS),
                    &[&view(x), &view(weight), &view(out), &offset, &epsilon, &groups],
                    peaks,
                )
            }
            Op::RmsNormBackward { dx, dy, x, weight, offset, epsilon, write } => self.norm(
                &real("rms_norm_backward"),
                x,
                weight.cols,
                &[&view(weight), &view(dx), &view(dy), &offset, &epsilon, &adds(write)],
            ),
            Op::RmsNormWeightGradient { out, dy, x, inverses, epsilon } => {
                self.norm(&real("inverse_rms"), x, out.cols, &[&view(inverses), &epsilon])?;
                self.sum_columns(
                    &real("rms_norm_weight_gradient"),
                    out,
                    inverses.rows * inverses.cols,
                    &[&view(dy), &view(x), &view(inverses), &x.rows, &divisor(inverses.cols)],
                )
            }
            Op::SumRows { out, x } => {
                self.sum_columns(&real("sum_rows"), out, x.rows, &[&view(x), &x.rows])
            }
            Op::Scale { out, x, factor, write } => {
                self.elementwise(&real("scale"), out, &[&view(x), &factor, &adds(write)])
            }
            Op::Rope { x, angles, head_dim, turn } => {
                let heads = x.cols / head_dim;
                let half = angles.cols / 2;
                let sign: f32 = if turn == Rotation::Forward { 1.0 } else { -1.0 };
                let turns = heads.div_ceil(ROPE_HEADS);
                let rows = x.rows * turns;
                self.launch(
                    &real("rope"),
                    Grid::chunks(rows, half),
                    &[
                        &view(x),
                        &view(angles),
                        &sign,
                        &heads,
                        &head_dim,
                        &divisor(turns),
                        &shape(rows, half),
                    ],
                )
            }
            Op::CrossEntropy { logits, labels, weights, losses, scale, cap } => self.launch(
                &real("cross_entropy"),
                Grid { across: logits.rows, down: 1, threads: LOSS_THREADS },
                &[
                    &view(logits),
                    &view(labels),
                    &view(weights),
                    &view(losses),
                    &scale,
                    &cap.unwrap_or(0.0),
                    &logits.cols,
                ],
            ),
            Op::Groups(op) => self.column_groups(op),
            Op::Curve { out: written, x: read, curve }
            | Op::CurveBackward { x: written, dy: read, curve } => {
                self.elementwise(&real(op.name()), written, &[&view(read), &curve])
            }
            Op::ChooseBlocks(choice) => self.choose_blocks(choice),
            Op::Attention(forward) if teams::is_for_teams(&forward) => self.team_attention(forward),
            Op::AttentionBackward { forward, d_out, dq, dk, dv, delta }
                if teams::is_for_teams(&forward) =>
            {
                self.team_attention_backward(forward, d_out, dq, dk, dv, delta)
            }
            Op::Attention(forward) => {
                self.attention("attention", forward, forward.lse.rows, &[], &[])
            }
            Op::AttentionBackward { forward, d_out, dq, dk, dv, delta } => {
                let heads = forward.lse.rows;
                self.attention("attention_dq", forward, heads, &[d_out, dq], &[&view(delta)])?;
                self.key_value_gradients(forward, d_out, dk, dv, delta)
            }
        }
    }

    fn multiplier(&mut self) -> &mut Multiplier {
        self.multiplier.as_mut().expect("only a compute stream is given matmuls")
    }

    /// Launches the first half of making 8-bit factors, on a card that can do the second.
    fn find_peaks(&self, name: &str, blocks: usize, arguments: &[&dyn Argument]) -> Result<()> {
        self.device.fp8.as_ref().map_err(Error::clone)?;
        self.launch(name, Grid { across: blocks, down: 1, threads: CODE_THREADS }, arguments)
    }

    /// Launches a block for each tile of `out`, to fill it from `source` under the highest of `peaks`.
    fn encode(&self, name: &str, out: Quantized, source: Matrix, peaks: Matrix) -> Result<()> {
        self.device.fp8.as_ref().map_err(Error::clone)?;
        let (rows, cols) = out.shape();
        let [across, down] = [cols, rows].map(|size| size.div_ceil(CODE_TILE));
        self.launch(
            name,
            Grid { across, down, threads: CODE_THREADS },
            &[&QuantizedArgs::from(out), &view(source), &view(peaks), &peaks.cols],
        )
    }

    /// Launches a kernel that takes `over`, then `others`, then the shape of `over`.
    fn elementwise(&self, name: &str, over: Matrix, others: &[&dyn Argument]) -> Result<()> {
        let arguments = [&[&view(over) as &dyn Argument], others, &[&shape(over.rows, over.cols)]];
        self.launch(name, Grid::chunks(over.rows, over.cols), &arguments.concat())
    }

    /// Launches a warp for each row of `over`, of a kernel that takes it, `others`, its rows and columns.
    fn by_warps(&self, name: &str, over: Matrix, others: &[&dyn Argument]) -> Result<()> {
        let arguments = [&[&view(over) as &dyn Argument], others, &[&over.rows, &over.cols]];
        self.launch(
            name,
            Grid::covering(over.rows * WARP, ELEMENTWISE_THREADS),
            &arguments.concat(),
        )
    }

    /// Launches a kernel that takes `x`, then `others`, then how groups are laid out.
    fn norm(&self, name: &str, x: Matrix, width: usize, others: &[&dyn Argument]) -> Result<()> {
        let groups = Groups::of(x, width);
        let arguments = [&[&view(x) as &dyn Argument], others, &[&groups]];
        self.launch(name, Grid::covering(groups.threads(), NORM_THREADS), &arguments.concat())
    }

    /// Launches a kernel or, given `peaks`, its twin in `with_peaks.cuh`.
    fn producer(
        &self,
        name: &str,
        grid: Grid,
        arguments: &[&dyn Argument],
        peaks: Option<Matrix>,
    ) -> Result<()> {
        let Some(peaks) = peaks.filter(|_| grid.across > 0) else {
            return self.launch(name, grid, arguments);
        };
        self.launch(
            &format!("{name}_with_peaks"),
            Grid { across: peaks.cols, ..grid },
            &[arguments, &[&view(peaks), &grid.across]].concat(),
        )
    }

    fn launch(&self, name: &str, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        let kernel = self.device.module.kernel(name)?;
        let Grid { across, down, threads } = grid;
        if across == 0 || down == 0 {
            return Ok(());
        }
        if across > i32::MAX as usize || down > u16::MAX as usize {
            return Err(Error::Fault(format!("{name} cannot run {across} × {down} blocks")));
        }
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|&argument| ptr::from_ref(argument).cast_mut().cast()).collect();
        // SAFETY: the arguments are the kernel's, and the driver copies them before it returns. The
        // kernel stays inside the views, which the caller of `run` has checked.
        let launch = || unsafe {
            api::cuLaunchKernel(
                kernel.function,
                across as u32,
                down as u32,
                1,
                threads as u32,
                1,
                1,
                kernel.dynamic_shared_bytes,
                self.stream,
                pointers.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        let context = &self.device.context;
        context.enter(launch).map_err(|cause| context.fault(&format!("launch {name}"), cause))
    }
}

fn quantize_kernel(out: Quantized) -> &'static str {
    if out.dtype() == Some(DType::E4M3) { "quantize_e4m3" } else { "quantize_e5m2" }
}

/// The same bytes as a bf16 matrix, for the kernels that only move them.
fn bits(matrix: Matrix) -> Matrix {
    let times = matrix.dtype.size() / DType::Bf16.size();
    Matrix {
        cols: matrix.cols * times,
        stride: matrix.stride * times,
        dtype: DType::Bf16,
        ..matrix
    }
}

/// The type that `op` computes on. Refuses f32, for which there are no kernels.
fn arithmetic_type(op: &Op) -> Result<DType> {
    let operand = match *op {
        Op::Zero { out }
        | Op::Copy { out, .. }
        | Op::Gather { out, .. }
        | Op::Scatter { out, .. } => bits(out),
        Op::MatMul { a, .. } => a.stored(),
        Op::LoraBackward(lora) => lora.dy,
        Op::Groups(op) => op.widest(),
        Op::ChooseBlocks(choice) => choice.chosen,
        Op::Quantize { x, .. } | Op::Encode { x, .. } | Op::Unpack { runs: x, .. } => x,
        Op::ScaledMatMul { a, .. } => a.codes,
        Op::Int8Rows(operands) => operands.x,
        Op::Int8Weights(operands) => operands.runs.first,
        Op::Int8MatMul(operands) => operands.a,
        Op::Dequantize { out, .. } => out.first,
        Op::SortChoices(sort) => sort.weights,
        Op::GroupedMatMul(matmul) => matmul.a,
        Op::Attention(forward)
        | Op::CachedAttention(forward)
        | Op::AttentionBackward { forward, .. } => forward.q,
        Op::DeltaRule(forward) | Op::DeltaRuleBackward { forward, .. } => forward.q,
        Op::SoftmaxTile { tile, .. } | Op::SoftmaxTileBackward { tile, .. } => tile.logits,
        Op::AddBias { x, .. }
        | Op::RmsNorm { x, .. }
        | Op::RmsNormBackward { x, .. }
        | Op::RmsNormWeightGradient { x, .. }
        | Op::SumRows { x, .. }
        | Op::Rope { x, .. }
        | Op::Scale { x, .. }
        | Op::Dropout { x, .. }
        | Op::Narrow { out: x, .. }
        | Op::CausalConv { x, .. }
        | Op::CausalConvBackward { x, .. }
        | Op::CopyHeads { x, .. }
        | Op::Curve { x, .. }
        | Op::CurveBackward { x, .. }
        | Op::RowGate { x, .. }
        | Op::RowGateBackward { x, .. }
        | Op::Glu { gate: x, .. }
        | Op::GluBackward { gate: x, .. }
        | Op::Int8Columns { x, .. }
        | Op::Sink { out: x, .. }
        | Op::SinkBackward { out: x, .. }
        | Op::ExpertGlu { out: x, .. }
        | Op::ExpertGluBackward { dy: x, .. }
        | Op::Route { logits: x, .. }
        | Op::RouteBackward { logits: x, .. }
        | Op::GroupedGradient { a: x, .. }
        | Op::GroupedSumRows { x, .. }
        | Op::Collect { x, .. }
        | Op::CrossEntropy { logits: x, .. } => x,
    };
    if operand.dtype == DType::F32 {
        return Err(Error::Fault(format!("{} on CUDA takes bf16 or f16, not f32", op.name())));
    }
    Ok(operand.dtype)
}

//! DoRA: `y = m / ‖V‖ · (x·Vᵀ)`, where `V = W + scale · B·A`, and each row has its own norm and magnitude `m`.
//! As in PEFT, no gradient passes through the norms.

use std::ops::Range;

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{GateCurve, GateFunction, GroupOp, Matrix, Op, Sums};

use super::lora;
use super::low_rank::{LowRank, LowRankBuffers, OneAdapter};
use crate::error::Result;
use crate::pass::{Destination, Ops, Workspace};
use crate::tensors::{Place, Tensors};

/// The most values of `V` that exist at once.
const BLOCK_VALUES: usize = 1 << 23;
const INVERSE_ROOT: GateCurve =
    GateCurve { function: GateFunction::InverseRoot, inner: 1.0, outer: 1.0 };

/// What DoRA adds to the adapters of a [`LowRank`].
pub(crate) struct Dora {
    /// `[1, its outputs]` for each adapter.
    magnitudes: Vec<Place>,
    /// The columns of the output that have no adapter.
    plain: Vec<Range<usize>>,
    outputs: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct DoraBuffers {
    /// `[tokens, outputs]`: `x·Vᵀ`.
    unscaled: Matrix,
    d_unscaled: Matrix,
    /// `[1, outputs]`: `1 / ‖V‖`, and `m` times that.
    inverses: Matrix,
    gains: Matrix,
    /// Some rows of `V`.
    block: Matrix,
}

impl DoraBuffers {
    pub fn part(self, rows: Range<usize>) -> Self {
        let unscaled = self.unscaled.row_range(rows.clone());
        Self { unscaled, d_unscaled: self.d_unscaled.row_range(rows), ..self }
    }
}

/// All that one pass works on.
#[derive(Clone, Copy)]
pub(crate) struct DoraPass<'a> {
    pub dora: &'a Dora,
    pub buffers: DoraBuffers,
    pub low_rank: &'a LowRank,
    pub low_buffers: LowRankBuffers,
    /// `W`, in the model's type.
    pub weight: Matrix,
}

impl Dora {
    /// Adds each adapter's magnitudes to `trained`.
    pub fn new(trained: &mut Tensors, low_rank: &LowRank, outputs: usize) -> Self {
        let mut magnitudes = Vec::new();
        let mut plain = Vec::new();
        let mut covered = 0;
        for OneAdapter { module, outputs, .. } in &low_rank.adapters {
            let name = lora::magnitude_name(module).into();
            magnitudes.push(trained.vectors([(name, outputs.len())], None));
            plain.push(covered..outputs.start);
            covered = outputs.end;
        }
        plain.push(covered..outputs);
        plain.retain(|columns| !columns.is_empty());
        Self { magnitudes, plain, outputs }
    }

    pub fn buffers(&self, workspace: &mut Workspace, inputs: usize) -> DoraBuffers {
        let dtype = workspace.dtype;
        let widest = self.magnitudes.iter().map(|it| it.cols).max().unwrap_or(0);
        let rows = widest.min(BLOCK_VALUES.div_ceil(inputs));
        DoraBuffers {
            unscaled: workspace.saved(self.outputs),
            d_unscaled: workspace.scratch(self.outputs),
            inverses: workspace.saved.matrix(1, self.outputs, dtype),
            gains: workspace.saved.matrix(1, self.outputs, dtype),
            block: workspace.scratch.matrix(rows, inputs, dtype),
        }
    }
}

impl DoraPass<'_> {
    /// Writes `y`, if that is wanted, and what the backward pass reads.
    pub fn forward(self, ops: &mut Ops, mut y: Option<Destination>, x: Matrix) -> Result<()> {
        let Self { dora, buffers, low_rank, low_buffers, weight } = self;
        let DoraBuffers { unscaled, gains, .. } = buffers;
        ops.matmul(unscaled, Set, 1.0, x, weight.t())?;
        if low_rank.drops(ops) {
            // What is dropped out goes through `W` alone, and is not scaled.
            y.map_or(Ok(()), |y| ops.put(y, unscaled))?;
            y = y.map(|y| Destination::add(y.matrix));
            for adapter @ OneAdapter { outputs, .. } in &low_rank.adapters {
                let kept = low_rank.masked(ops, Some(adapter), low_buffers, x)?;
                let own = unscaled.col_range(outputs.clone());
                ops.matmul(own, Set, 1.0, kept, weight.row_range(outputs.clone()).t())?;
                y.map_or(Ok(()), |y| subtract(ops, y.matrix.col_range(outputs.clone()), own))?;
            }
        } else if let Some(y) = y {
            self.pass_plain_columns(ops, y, unscaled)?;
        }
        low_rank.forward(ops, low_buffers, Destination::add(unscaled), x)?;
        for (adapter, &magnitudes) in low_rank.adapters.iter().zip(&dora.magnitudes) {
            self.find_gains(ops, adapter, magnitudes)?;
            let Some(Destination { matrix, write }) = y else { continue };
            let own = |matrix: Matrix| matrix.col_range(adapter.outputs.clone());
            multiply(ops, Destination { matrix: own(matrix), write }, own(unscaled), own(gains))?;
        }
        Ok(())
    }

    /// Adds to the gradients of every A, B and magnitude, and writes `dx` if that is wanted.
    pub fn backward(
        self,
        ops: &mut Ops,
        dx: Option<Destination>,
        dy: Matrix,
        x: Matrix,
    ) -> Result<()> {
        let Self { dora, buffers, low_rank, low_buffers, weight } = self;
        let DoraBuffers { unscaled, d_unscaled, inverses, gains, .. } = buffers;
        for (adapter, &magnitudes) in low_rank.adapters.iter().zip(&dora.magnitudes) {
            let own = |matrix: Matrix| matrix.col_range(adapter.outputs.clone());
            let spare = Destination::set(own(d_unscaled));
            multiply(ops, spare, own(unscaled), own(inverses))?;
            multiply(ops, spare, spare.matrix, own(dy))?;
            ops.run(Op::SumRows { out: ops.gradient(magnitudes)?, x: spare.matrix })?;
            multiply(ops, spare, own(dy), own(gains))?;
        }
        low_rank.backward(ops, low_buffers, dx, d_unscaled, x)?;
        let Some(Destination { matrix: dx, .. }) = dx else { return Ok(()) };
        if !low_rank.drops(ops) {
            self.pass_plain_columns(ops, Destination::set(d_unscaled), dy)?;
            return ops.matmul(dx, Add, 1.0, d_unscaled, weight);
        }
        ops.matmul(dx, Add, 1.0, dy, weight)?;
        for adapter @ OneAdapter { outputs, .. } in &low_rank.adapters {
            let d_kept = d_unscaled.col_range(outputs.clone());
            subtract(ops, d_kept, dy.col_range(outputs.clone()))?;
            let rows = weight.row_range(outputs.clone());
            low_rank.back_through_mask(
                ops,
                adapter,
                low_buffers,
                Destination::add(dx),
                d_kept,
                rows,
            )?;
        }
        Ok(())
    }

    fn pass_plain_columns(self, ops: &mut Ops, out: Destination, x: Matrix) -> Result<()> {
        self.dora.plain.iter().try_for_each(|columns| {
            let matrix = out.matrix.col_range(columns.clone());
            ops.put(Destination { matrix, ..out }, x.col_range(columns.clone()))
        })
    }

    /// Fills an adapter's columns of `inverses` and `gains`.
    fn find_gains(self, ops: &mut Ops, adapter: &OneAdapter, magnitudes: Place) -> Result<()> {
        let OneAdapter { b, outputs, ranks, .. } = adapter;
        let DoraBuffers { inverses, gains, block, .. } = self.buffers;
        let squares = gains.reshaped(1).row_range(outputs.clone());
        let weight = self.weight.row_range(outputs.clone());
        let a = ops.weight(self.low_rank.a).row_range(ranks.clone());
        for first in (0..outputs.len()).step_by(block.rows()) {
            let rows = first..outputs.len().min(first + block.rows());
            let v = block.row_range(0..rows.len());
            ops.run(Op::Copy { out: v, x: weight.row_range(rows.clone()) })?;
            // Not through `ops`, which would take the rows for a decoding step's few tokens.
            let update = Op::MatMul {
                out: v,
                a: ops.weight(*b).row_range(rows.clone()).into(),
                b: a.into(),
                scale: self.low_rank.scale,
                write: Add,
                sums: Sums::F32,
            };
            ops.stream.run(update)?;
            ops.run(Op::Groups(GroupOp::Dots { out: squares.row_range(rows), a: v, b: v }))?;
        }
        let inverses = inverses.col_range(outputs.clone());
        let gains = gains.col_range(outputs.clone());
        ops.run(Op::Curve { out: inverses, x: gains, curve: INVERSE_ROOT })?;
        multiply(ops, Destination::set(gains), inverses, ops.weight(magnitudes))
    }
}

/// Element by element. One row of `factors` may serve all.
fn multiply(ops: &mut Ops, out: Destination, x: Matrix, factors: Matrix) -> Result<()> {
    ops.run(Op::Groups(GroupOp::Multiply { out: out.matrix, x, factors, write: out.write }))
}

fn subtract(ops: &mut Ops, out: Matrix, x: Matrix) -> Result<()> {
    ops.run(Op::Scale { out, x, factor: -1.0, write: Add })
}

/// The norm of one row, on the host.
pub(crate) fn norm(row: &[f32]) -> f32 {
    row.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt() as f32
}

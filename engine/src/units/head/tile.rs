//! Some rows of the LM head. Going forward, each tile takes its logits into the running softmax, and
//! the last writes the losses. Going back, each adds its part to the gradient of the normed rows.
//!
//! Its logits are saved like any unit's values, so they are computed twice only where the plan has no
//! room to keep them.

use std::ops::Range;

use rpipe_devices::{DType, Matrix, Op, SoftmaxTile};

use super::weight::HeadWeight;
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Goal, Ops, TILE, Workspace, tiles};
use crate::units::build::Build;
use crate::units::decoding::Decoding;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;

pub(super) struct HeadTile {
    weights: UnitWeights,
    weight: HeadWeight,
    /// Its tokens of the vocabulary.
    ids: Range<usize>,
    is_last: bool,
    dtype: DType,
}

struct HeadTileBuffers {
    /// `[loss tokens, hidden]`.
    normed: Matrix,
    /// Those of up to [`TILE`] loss tokens. Only the last such run's stay saved.
    logits: Matrix,
    /// The softmax's final figures, which the last tile starts the way back with.
    totals: Matrix,
}

impl HeadTile {
    pub fn new(build: &Build, ids: Range<usize>) -> Self {
        let Build { arch, method, precision, .. } = *build;
        let mut weights = UnitWeights::new(method);
        let buffer = weights.buffer(method.tables().head);
        let place = buffer.rows_of(arch.names.head, arch.vocabulary, arch.hidden, ids.clone());
        let weight = HeadWeight::new(build, &mut weights.trained, place, ids.start);
        Self { weights, weight, is_last: ids.end == arch.vocabulary, ids, dtype: precision.dtype() }
    }

    fn buffers(&self, workspace: &mut Workspace) -> HeadTileBuffers {
        let Workspace { loss_tokens, dtype, tiling, .. } = *workspace;
        let totals = if self.is_last { loss_tokens } else { 0 };
        HeadTileBuffers {
            normed: workspace.saved.matrix(loss_tokens, self.weight.place.cols, dtype),
            logits: self.weight.logits(workspace.saved, loss_tokens.min(TILE), dtype, tiling),
            totals: workspace.saved.matrix(totals, SoftmaxTile::FIGURES, DType::F32),
        }
    }

    /// The operands of some loss tokens.
    fn softmax(&self, ops: &Ops, b: &HeadTileBuffers, rows: &Range<usize>) -> SoftmaxTile {
        SoftmaxTile {
            logits: b.logits.row_range(0..rows.len()),
            first: self.ids.start,
            labels: ops.batch.labels.row_range(rows.clone()),
            running: ops.carry[Carried::Softmax].row_range(rows.clone()),
            cap: self.weight.cap(ops),
        }
    }

    fn figures(&self) -> Crossing {
        Crossing::new(
            Carried::Softmax,
            SoftmaxTile::FIGURES * DType::F32.size() / self.dtype.size(),
        )
    }
}

/// Weights that follow from the losses reach earlier stages in place of a figure that has served its turn.
fn carried_weights(ops: &Ops) -> Matrix {
    ops.carry[Carried::Softmax].col_range(SoftmaxTile::FIGURES - 1..SoftmaxTile::FIGURES)
}

impl Unit for HeadTile {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, row_length: f64, _: f64) -> Flops {
        let flops = self.weight.flops();
        flops.repeating(flops.forward, 1.0 - TILE as f64 / row_length)
    }

    fn takes(&self) -> Vec<Crossing> {
        Vec::from_iter((self.ids.start > 0).then(|| self.figures()))
    }

    fn gives(&self) -> Vec<Crossing> {
        Vec::from_iter((self.ids.start == 0).then(|| self.figures()))
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        let count = workspace.loss_tokens;
        let goal = ops.goal;
        for rows in tiles(count, TILE).filter(|rows| goal != Goal::Saved || rows.end == count) {
            let tile = self.softmax(ops, &b, &rows);
            self.weight.forward(ops, workspace.tiling, tile.logits, x.row_range(rows.clone()))?;
            if goal != Goal::Saved {
                let losses = self.is_last.then(|| ops.losses()).transpose()?;
                ops.run(Op::SoftmaxTile { tile, losses: losses.map(|all| all.row_range(rows)) })?;
            }
        }
        if goal == Goal::Output {
            return Ok(());
        }
        if let Some(reweigh) = ops.reweigh.filter(|_| self.is_last) {
            reweigh(ops.stream)?;
            let out = carried_weights(ops).row_range(0..count);
            ops.run(Op::Copy { out, x: ops.batch.weights })?;
        }
        ops.run(Op::Copy { out: b.normed, x: x.row_range(0..count) })?;
        ops.run(Op::Copy {
            out: b.totals,
            x: ops.carry[Carried::Softmax].row_range(0..b.totals.rows()),
        })
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        let Workspace { loss_tokens, tiling, .. } = *workspace;
        if self.is_last {
            ops.run(Op::Zero { out: dx })?;
            ops.run(Op::Copy {
                out: ops.carry[Carried::Softmax].row_range(0..loss_tokens),
                x: b.totals,
            })?;
        }
        let weights = if ops.reweigh.is_some() { carried_weights(ops) } else { ops.batch.weights };
        for rows in tiles(loss_tokens, TILE).rev() {
            let tile = self.softmax(ops, &b, &rows);
            let own = |matrix: Matrix| matrix.row_range(rows.clone());
            if rows.end < loss_tokens {
                self.weight.forward(ops, tiling, tile.logits, own(b.normed))?;
            }
            ops.run(Op::SoftmaxTileBackward {
                tile,
                weights: own(weights),
                scale: ops.loss_weight,
            })?;
            self.weight.backward(
                ops,
                tiling,
                Destination::add(own(dx)),
                tile.logits,
                own(b.normed),
            )?;
        }
        Ok(())
    }

    fn decode(
        &self,
        ops: &mut Ops,
        workspace: &mut Workspace,
        x: Matrix,
        decoding: Decoding,
    ) -> Result<()> {
        self.weight.forward(ops, workspace.tiling, decoding.logits.col_range(self.ids.clone()), x)
    }
}

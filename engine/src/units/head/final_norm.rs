//! The final norm, on loss tokens only. As a unit before the head's tiles, it leaves them in the first
//! rows of the residual stream, and finds their gradient there.

use rpipe_devices::{Matrix, Op, Region};

use crate::arch::Architecture;
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::units::build::Build;
use crate::units::decoding::Decoding;
use crate::units::norm::Norm;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;

/// The norm, wherever its weight is.
pub(super) struct LossNorm {
    /// A mix of gated streams takes its place.
    norm: Option<Norm>,
    hidden: usize,
}

#[derive(Clone, Copy)]
pub(super) struct LossNormBuffers {
    /// `[loss tokens, hidden]`.
    picked: Matrix,
    /// Likewise. The backward pass writes the gradient of `picked` here.
    pub spare: Matrix,
    norm: Region,
}

pub(super) struct FinalNorm {
    weights: UnitWeights,
    norm: LossNorm,
}

impl LossNorm {
    pub fn new(weights: &mut UnitWeights, arch: &Architecture) -> Self {
        let norm = || Norm::new(weights, arch, arch.names.final_norm, arch.hidden);
        Self { norm: arch.streams.is_none().then(norm), hidden: arch.hidden }
    }

    /// The norm alone, on every row of `x`.
    pub fn apply(&self, ops: &mut Ops, out: Matrix, x: Matrix) -> Result<()> {
        match &self.norm {
            Some(norm) => norm.forward(ops, out, x),
            None => ops.run(Op::Copy { out, x }),
        }
    }

    pub fn buffers(&self, workspace: &mut Workspace) -> LossNormBuffers {
        let workspace = &mut workspace.tile(workspace.loss_tokens);
        LossNormBuffers {
            picked: workspace.saved(self.hidden),
            spare: workspace.scratch(self.hidden),
            norm: workspace.norm_scratch(1),
        }
    }

    pub fn forward(
        &self,
        ops: &mut Ops,
        b: LossNormBuffers,
        normed: Matrix,
        x: Matrix,
    ) -> Result<()> {
        ops.run(Op::Gather { out: b.picked, x, rows: ops.batch.loss_rows })?;
        self.apply(ops, normed, b.picked)
    }

    pub fn backward(
        &self,
        ops: &mut Ops,
        b: LossNormBuffers,
        dx: Matrix,
        d_normed: Matrix,
    ) -> Result<()> {
        match &self.norm {
            Some(norm) => norm.backward(ops, b.norm, Destination::set(b.spare), d_normed, b.picked),
            None => ops.run(Op::Copy { out: b.spare, x: d_normed }),
        }?;
        ops.run(Op::Zero { out: dx })?;
        ops.run(Op::Scatter { out: dx, x: b.spare, rows: ops.batch.loss_rows })
    }
}

impl FinalNorm {
    pub fn new(build: &Build) -> Self {
        let mut weights = UnitWeights::new(build.method);
        Self { norm: LossNorm::new(&mut weights, build.arch), weights }
    }
}

impl Unit for FinalNorm {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        let forward = 4.0 * self.norm.hidden as f64;
        Flops { forward, backward: 2.0 * forward, ..Flops::default() }
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.norm.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        self.norm.forward(
            ops,
            self.norm.buffers(workspace),
            x.row_range(0..workspace.loss_tokens),
            x,
        )
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        self.norm.backward(
            ops,
            self.norm.buffers(workspace),
            dx,
            dx.row_range(0..workspace.loss_tokens),
        )
    }

    fn decode(
        &self,
        ops: &mut Ops,
        workspace: &mut Workspace,
        x: Matrix,
        _: Decoding,
    ) -> Result<()> {
        let spare = self.norm.buffers(workspace).spare;
        ops.run(Op::Copy { out: spare, x })?;
        self.norm.apply(ops, x, spare)
    }
}

//! The final norm, the whole LM head and the loss in one unit, for a few loss tokens at a time.

use std::ops::Range;

use rpipe_devices::{Matrix, Op, Tiling};

use super::final_norm::{LossNorm, LossNormBuffers};
use super::weight::HeadWeight;
use crate::adapters::low_rank::{LowRank, LowRankBuffers};
use crate::error::Result;
use crate::pass::{Destination, Flops, Goal, Ops, Workspace};
use crate::units::build::Build;
use crate::units::decoding::Decoding;
use crate::units::modules::Modules;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;

pub(super) struct LmHead {
    weights: UnitWeights,
    norm: LossNorm,
    weight: HeadWeight,
    adapter: Option<LowRank>,
}

struct HeadBuffers {
    /// Going forward, its spare matrix has the normed rows.
    norm: LossNormBuffers,
    /// `[loss tokens, hidden]`.
    d_normed: Matrix,
    /// `[tokens at once, vocabulary]`.
    logits: Matrix,
    adapter: Option<LowRankBuffers>,
    tiling: Tiling,
}

impl LmHead {
    pub fn new(build: &Build) -> Self {
        let Build { arch, method, .. } = *build;
        let scale = arch.head.scale;
        let mut weights = UnitWeights::new(method);
        let norm = LossNorm::new(&mut weights, arch);
        let module = [(arch.names.head_module().into(), arch.vocabulary)];
        let mut modules = Modules::named(build, &module, arch.hidden, false);
        let adapter = weights.adapt(method.lora(), &mut modules).map(|it| it.times(scale));
        let place = weights.buffer(method.tables().head).stack(modules.weights, arch.hidden);
        let weight = HeadWeight::new(build, &mut weights.trained, place, 0);
        Self { weights, norm, weight, adapter }
    }

    /// The most loss tokens whose logits exist at once.
    fn tokens_at_once(&self, tiling: Tiling) -> usize {
        if self.weight.place.trained { tiling.trained_tokens } else { tiling.frozen_tokens }
    }

    fn buffers(&self, workspace: &mut Workspace) -> HeadBuffers {
        let Workspace { loss_tokens, dtype, tiling, .. } = *workspace;
        let at_once = loss_tokens.min(self.tokens_at_once(tiling));
        HeadBuffers {
            norm: self.norm.buffers(workspace),
            d_normed: workspace.saved.matrix(loss_tokens, self.weight.place.cols, dtype),
            logits: self.weight.logits(workspace.scratch, at_once, dtype, tiling),
            adapter: self.adapter.as_ref().map(|it| it.buffers(&mut workspace.tile(at_once))),
            tiling,
        }
    }

    /// The adapter at the pass's temperature, with buffers for so many rows.
    fn adapter(
        &self,
        ops: &Ops,
        b: &HeadBuffers,
        rows: usize,
    ) -> Option<(LowRank, LowRankBuffers)> {
        let adapter = self.adapter.clone().map(|it| it.times(ops.logit_factor));
        adapter.zip(b.adapter.map(|it| it.part(0..rows, 0)))
    }

    /// Writes the losses, a few tokens at a time. If it `goes_back`, it also takes their gradient back
    /// through the head while the logits are at hand.
    fn score(&self, ops: &mut Ops, b: &HeadBuffers, goes_back: bool) -> Result<()> {
        let normed = b.norm.spare;
        let count = normed.rows();
        let turns = count.div_ceil(self.tokens_at_once(b.tiling));
        for turn in 0..turns {
            let rows = count * turn / turns..count * (turn + 1) / turns;
            let own = |matrix: Matrix| matrix.row_range(rows.clone());
            let logits = b.logits.row_range(0..rows.len());
            self.logits(ops, b, logits, own(normed))?;
            ops.run(Op::CrossEntropy {
                logits,
                labels: own(ops.batch.labels),
                weights: own(ops.batch.weights),
                losses: own(ops.losses()?),
                scale: ops.loss_weight,
                cap: self.weight.cap(ops),
            })?;
            if goes_back {
                self.logits_backward(ops, b, rows)?;
            }
        }
        Ok(())
    }

    fn logits(&self, ops: &mut Ops, b: &HeadBuffers, logits: Matrix, normed: Matrix) -> Result<()> {
        self.weight.forward(ops, b.tiling, logits, normed)?;
        let Some((adapter, buffers)) = self.adapter(ops, b, normed.rows()) else { return Ok(()) };
        adapter.forward(ops, buffers, Destination::add(logits), normed)
    }

    /// Takes the gradient of some logits back to their `rows` of `d_normed`.
    fn logits_backward(&self, ops: &mut Ops, b: &HeadBuffers, rows: Range<usize>) -> Result<()> {
        let d_logits = b.logits.row_range(0..rows.len());
        let normed = b.norm.spare.row_range(rows.clone());
        let d_normed = b.d_normed.row_range(rows);
        self.weight.backward(ops, b.tiling, Destination::set(d_normed), d_logits, normed)?;
        let Some((adapter, buffers)) = self.adapter(ops, b, normed.rows()) else { return Ok(()) };
        adapter.backward(ops, buffers, Some(Destination::add(d_normed)), d_logits, normed)
    }
}

impl Unit for LmHead {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        let adapter = self.adapter.as_ref().map(|it| it.flops(true)).unwrap_or_default();
        self.weight.flops() + Flops { output: 0.0, ..adapter }
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        self.norm.forward(ops, b.norm, b.norm.spare, x)?;
        if let Some(reweigh) = ops.reweigh {
            self.score(ops, &b, false)?;
            reweigh(ops.stream)?;
        }
        self.score(ops, &b, ops.goal != Goal::Output)
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        self.norm.backward(ops, b.norm, dx, b.d_normed)
    }

    fn decode(
        &self,
        ops: &mut Ops,
        workspace: &mut Workspace,
        x: Matrix,
        decoding: Decoding,
    ) -> Result<()> {
        let b = self.buffers(workspace);
        self.norm.apply(ops, b.norm.spare, x)?;
        self.logits(ops, &b, decoding.logits, b.norm.spare)
    }
}

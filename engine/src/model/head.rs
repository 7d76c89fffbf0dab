//! The last norm, the head and the loss, on target tokens only and a chunk at a time.

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{Matrix, Op, Region};

use super::norm::Norm;
use crate::tensors::Place;
use crate::unit::{Decoding, Flops, Goal, Ops, Room, Unit, UnitWeights};
use crate::{Method, ModelConfig, Result};

/// Targets whose logits exist at once: enough that reading the head's weights is a small cost.
const CHUNK: usize = 512;

pub(super) struct Head {
    weights: UnitWeights,
    norm: Norm,
    /// `[vocabulary, hidden]`.
    weight: Place,
}

/// All `[targets, hidden]`, but for the last two.
struct Buffers {
    picked: Matrix,
    d_normed: Matrix,
    /// The normed rows going forward, and the picked rows' gradient going back.
    spare: Matrix,
    logits: Matrix,
    norm: Region,
}

impl Head {
    pub fn new(config: &ModelConfig, method: &Method) -> Self {
        let (mut weights, table) =
            (UnitWeights::new(method), (super::HEAD.into(), config.vocabulary));
        Self {
            norm: Norm::new(&mut weights, config, "model.norm", config.hidden),
            weight: weights.home(method.tables().head).stack([table], config.hidden),
            weights,
        }
    }

    fn buffers(&self, room: &mut Room) -> Buffers {
        let (targets, hidden, dtype) = (room.targets, self.weight.cols, room.dtype);
        Buffers {
            picked: room.saved.matrix(targets, hidden, dtype),
            d_normed: room.saved.matrix(targets, hidden, dtype),
            spare: room.scratch.matrix(targets, hidden, dtype),
            logits: room.scratch.matrix(targets.min(CHUNK), self.weight.rows, dtype),
            norm: room.norm_scratch(1),
        }
    }
}

impl Unit for Head {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        let forward = self.weight.flops();
        let backward = if self.weight.trained { 2.0 * forward } else { forward };
        Flops { forward, backward, ..Flops::default() }
    }

    fn reserve(&self, room: &mut Room) {
        self.buffers(room);
    }

    /// Also takes each chunk's gradient back through the head, while its logits are at hand.
    fn forward(&self, ops: &mut Ops, room: &mut Room, x: Matrix) -> Result<()> {
        let (b, weight, targets) = (self.buffers(room), ops.weight(self.weight), room.targets);
        ops.run(Op::Gather { out: b.picked, x, rows: ops.batch.target_rows })?;
        self.norm.forward(ops, b.spare, b.picked)?;
        let chunks = targets.div_ceil(CHUNK);
        for chunk in 0..chunks {
            let rows = targets * chunk / chunks..targets * (chunk + 1) / chunks;
            let logits = b.logits.row_range(0..rows.len());
            let [normed, d_normed, labels, weights, losses] =
                [b.spare, b.d_normed, ops.batch.labels, ops.batch.weights, ops.losses()?]
                    .map(|m| m.row_range(rows.clone()));
            ops.product(logits, Set, 1.0, normed, weight.t())?;
            ops.run(Op::CrossEntropy {
                logits,
                labels,
                weights,
                losses,
                scale: ops.target_weight,
            })?;
            if ops.goal == Goal::Output {
                continue;
            }
            ops.product(d_normed, Set, 1.0, logits, weight)?;
            if self.weight.trained {
                ops.product(ops.gradient(self.weight)?, Add, 1.0, logits.t(), normed)?;
            }
        }
        Ok(())
    }

    fn backward(&self, ops: &mut Ops, room: &mut Room, dx: Matrix) -> Result<()> {
        let b = self.buffers(room);
        self.norm.backward(ops, b.norm, b.spare, Set, b.d_normed, b.picked)?;
        ops.run(Op::Zero { out: dx })?;
        ops.run(Op::Scatter { out: dx, x: b.spare, rows: ops.batch.target_rows })
    }

    fn decode(&self, ops: &mut Ops, room: &mut Room, x: Matrix, text: Decoding) -> Result<()> {
        let normed = self.buffers(room).spare;
        self.norm.forward(ops, normed, x)?;
        ops.product(text.logits, Set, 1.0, normed, ops.weight(self.weight).t())
    }
}

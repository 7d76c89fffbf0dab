//! LoRA's forward and backward passes: `y += scale · dropout(x)·Aᵀ·Bᵀ`, for projections that share `x`.

use std::ops::Range;

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{LoraBackward, Matrix, Op, random};

use super::lora::Lora;
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::tensors::{Name, Place, Tensors};

/// The adapters on some projections of one input.
#[derive(Clone)]
pub(crate) struct LowRank {
    /// `[adapters · rank, inputs]`: every adapter's A, stacked.
    pub a: Place,
    pub adapters: Vec<OneAdapter>,
    pub scale: f32,
    dropout: f32,
}

#[derive(Clone)]
pub(crate) struct OneAdapter {
    /// `[its outputs, rank]`.
    pub b: Place,
    /// Its columns of the output.
    pub outputs: Range<usize>,
    /// Its rows of `a`.
    pub ranks: Range<usize>,
    pub module: String,
}

/// A module that gets an adapter.
pub(crate) struct AdapterSpec {
    pub module: String,
    /// Its columns of the output.
    pub outputs: Range<usize>,
    pub rank: usize,
    pub a: Name,
    pub b: Name,
}

#[derive(Clone, Copy)]
pub(crate) struct LowRankBuffers {
    /// `[tokens, adapters · rank]`: the input times each A.
    low: Matrix,
    d_low: Matrix,
    /// `[tokens, inputs]`, with dropout.
    dropped: Matrix,
    /// Which of the micro-batch's tokens has the first row, for dropout.
    first_token: usize,
}

impl LowRankBuffers {
    /// Some of its rows, of which the first is that token's.
    pub fn part(self, rows: Range<usize>, first_token: usize) -> Self {
        Self {
            low: self.low.row_range(rows.clone()),
            d_low: self.d_low.row_range(rows.clone()),
            dropped: self.dropped.row_range(rows),
            first_token,
        }
    }
}

impl LowRank {
    /// Adds every B to `trained`, and then every A. There is none for no `specs`.
    pub fn new(
        trained: &mut Tensors,
        lora: &Lora,
        specs: Vec<AdapterSpec>,
        inputs: usize,
    ) -> Option<Self> {
        let mut adapters = Vec::<OneAdapter>::new();
        let mut all_a = Vec::new();
        for AdapterSpec { module, outputs, rank, a, b } in specs {
            let first = adapters.last().map_or(0, |before| before.ranks.end);
            let b = trained.stack([(b, outputs.len())], rank);
            adapters.push(OneAdapter { b, outputs, ranks: first..first + rank, module });
            all_a.push((a, rank));
        }
        (!adapters.is_empty()).then(|| Self {
            a: trained.stack(all_a, inputs),
            adapters,
            scale: lora.scale(),
            dropout: lora.dropout as f32,
        })
    }

    /// The same, with its output multiplied by `factor`.
    pub fn times(self, factor: f32) -> Self {
        Self { scale: self.scale * factor, ..self }
    }

    /// The B of its first adapter, which for an expert is the only one.
    pub fn first_b(&self) -> Place {
        self.adapters[0].b
    }

    /// How many columns of the output it adds to.
    pub fn outputs(&self) -> usize {
        self.adapters.iter().map(|adapter| adapter.outputs.len()).sum()
    }

    /// For one token. Only [`LowRank::project`] is no part of the output's.
    pub fn flops(&self, needs_input_grad: bool) -> Flops {
        let of_a = self.a.flops();
        let of_b: f64 = self.adapters.iter().map(|adapter| adapter.b.flops()).sum();
        let d_input = if needs_input_grad { of_a } else { 0.0 };
        Flops {
            forward: of_a + of_b,
            backward: 2.0 * of_b + of_a + d_input,
            output: of_b,
            ..Flops::default()
        }
    }

    pub fn buffers(&self, workspace: &mut Workspace) -> LowRankBuffers {
        LowRankBuffers {
            low: workspace.saved(self.a.rows),
            d_low: workspace.scratch(self.a.rows),
            dropped: workspace.scratch(if self.dropout > 0.0 { self.a.cols } else { 0 }),
            first_token: 0,
        }
    }

    /// `low = dropout(x)·Aᵀ`, which is all of the forward pass that the backward pass reads.
    pub fn project(&self, ops: &mut Ops, buffers: LowRankBuffers, x: Matrix) -> Result<()> {
        for (ranks, masked) in self.inputs_of_a() {
            let x = self.masked(ops, masked, buffers, x)?;
            let a = ops.weight(self.a).row_range(ranks.clone());
            ops.matmul(buffers.low.col_range(ranks), Set, 1.0, x, a.t())?;
        }
        Ok(())
    }

    /// Writes only the columns of `y` that have an adapter.
    pub fn forward(
        &self,
        ops: &mut Ops,
        buffers: LowRankBuffers,
        y: Destination,
        x: Matrix,
    ) -> Result<()> {
        self.project(ops, buffers, x)?;
        for OneAdapter { b, outputs, ranks, .. } in &self.adapters {
            let low = buffers.low.col_range(ranks.clone());
            let out = y.matrix.col_range(outputs.clone());
            ops.matmul(out, y.write, self.scale, low, ops.weight(*b).t())?;
        }
        Ok(())
    }

    /// Adds to the gradients of every A and B, and writes its share of `dx` if that is wanted.
    pub fn backward(
        &self,
        ops: &mut Ops,
        buffers: LowRankBuffers,
        mut dx: Option<Destination>,
        dy: Matrix,
        x: Matrix,
    ) -> Result<()> {
        for OneAdapter { b, outputs, ranks, .. } in &self.adapters {
            ops.run(Op::LoraBackward(LoraBackward {
                d_b: ops.gradient(*b)?,
                d_low: buffers.d_low.col_range(ranks.clone()),
                dy: dy.col_range(outputs.clone()),
                low: buffers.low.col_range(ranks.clone()),
                b: ops.weight(*b),
                scale: self.scale,
            }))?;
        }
        for (ranks, masked) in self.inputs_of_a() {
            let d_low = buffers.d_low.col_range(ranks.clone());
            let x = self.masked(ops, masked, buffers, x)?;
            let d_a = ops.gradient(self.a)?.row_range(ranks.clone());
            ops.matmul(d_a, Add, 1.0, d_low.t(), x)?;
            let Some(dx) = &mut dx else { continue };
            let a = ops.weight(self.a).row_range(ranks);
            if let Some(adapter) = masked {
                self.back_through_mask(ops, adapter, buffers, *dx, d_low, a)?;
            } else {
                ops.matmul(dx.matrix, dx.write, 1.0, d_low, a)?;
            }
            dx.write = Add;
        }
        Ok(())
    }

    /// Whether this pass drops inputs out.
    pub fn drops(&self, ops: &Ops) -> bool {
        self.dropout > 0.0 && ops.random_key.is_some()
    }

    /// `dx (+)= dropout(dy · weight)`, with the adapter's mask.
    pub fn back_through_mask(
        &self,
        ops: &mut Ops,
        adapter: &OneAdapter,
        buffers: LowRankBuffers,
        dx: Destination,
        dy: Matrix,
        weight: Matrix,
    ) -> Result<()> {
        ops.matmul(buffers.dropped, Set, 1.0, dy, weight)?;
        self.drop_out(ops, adapter, buffers, dx, buffers.dropped)
    }

    /// The rows of `a` that share an input, and the adapter whose mask applies to it: all at
    /// once without dropout, and otherwise each adapter alone, as in PEFT.
    fn inputs_of_a(&self) -> Vec<(Range<usize>, Option<&OneAdapter>)> {
        if self.dropout == 0.0 {
            return vec![(0..self.a.rows, None)];
        }
        self.adapters.iter().map(|adapter| (adapter.ranks.clone(), Some(adapter))).collect()
    }

    /// `x` as an adapter sees it.
    pub fn masked(
        &self,
        ops: &mut Ops,
        by: Option<&OneAdapter>,
        buffers: LowRankBuffers,
        x: Matrix,
    ) -> Result<Matrix> {
        let Some(adapter) = by.filter(|_| ops.random_key.is_some()) else { return Ok(x) };
        self.drop_out(ops, adapter, buffers, Destination::set(buffers.dropped), x)?;
        Ok(buffers.dropped)
    }

    fn drop_out(
        &self,
        ops: &mut Ops,
        adapter: &OneAdapter,
        buffers: LowRankBuffers,
        Destination { matrix: out, write }: Destination,
        x: Matrix,
    ) -> Result<()> {
        let key = random::named(ops.random_key.unwrap_or_default(), &adapter.module);
        let first_row = (ops.micro.first_token + buffers.first_token) as u64;
        ops.run(Op::Dropout { out, x, probability: self.dropout, key, first_row, write })
    }
}

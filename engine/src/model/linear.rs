//! Projections of one input, run as one product, and their low-rank adapters.

use std::ops::Range;

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{Matrix, Op, Precision, Region, Write, random};

use super::projection::Projection;
use crate::tensors::Place;
use crate::unit::{Flops, Ops, Room, UnitWeights};
use crate::{Method, Result, lora};

pub(super) struct Linear {
    /// Every projection's weight, stacked.
    weight: Projection,
    bias: Option<Place>,
    /// `[adapters · rank, inputs]`: every adapter's A, stacked.
    down: Place,
    adapters: Vec<LowRank>,
    scale: f32,
    dropout: f32,
}

struct LowRank {
    /// `[its outputs, rank]`: B.
    up: Place,
    /// Its columns of the output.
    outputs: Range<usize>,
    /// Its rows of `down`.
    ranks: Range<usize>,
    module: String,
}

#[derive(Clone, Copy)]
pub(super) struct LinearBuffers {
    /// `[tokens, adapters · rank]`: the input times each A.
    low: Matrix,
    d_low: Matrix,
    /// `[tokens, inputs]`, with dropout.
    spare: Matrix,
    factors: Region,
}

/// Some projections of one input.
pub(super) struct Modules<'a> {
    /// Each one's name, and its number of outputs.
    pub outputs: &'a [(String, usize)],
    pub inputs: usize,
    pub has_bias: bool,
}

impl Modules<'_> {
    fn tensors(&self, kind: &str) -> impl Iterator<Item = (String, usize)> {
        self.outputs.iter().map(move |(name, size)| (format!("{name}.{kind}"), *size))
    }
}

impl Linear {
    /// All of a unit's, after its norms: whatever has 16 bits must come before what is packed.
    pub fn all<const N: usize>(
        weights: &mut UnitWeights,
        method: &Method,
        precision: Precision,
        all: [Modules; N],
    ) -> [Self; N] {
        let biased =
            all.map(|it| (it.has_bias.then(|| weights.base().row(it.tensors("bias"))), it));
        biased.map(|(bias, modules)| Self::new(weights, method, precision, &modules, bias))
    }

    fn new(
        weights: &mut UnitWeights,
        method: &Method,
        precision: Precision,
        modules: &Modules,
        bias: Option<Place>,
    ) -> Self {
        let (mut adapters, mut downs, mut end) = (Vec::new(), Vec::new(), 0);
        for (module, size) in modules.outputs {
            end += size;
            if let Some(lora) = method.lora().filter(|lora| lora.targets.include(module)) {
                let [a, b] = lora::tensor_names(module);
                let ranks = downs.len() * lora.rank..(downs.len() + 1) * lora.rank;
                let up = weights.trained.stack([(b, *size)], lora.rank);
                adapters.push(LowRank {
                    up,
                    outputs: end - size..end,
                    ranks,
                    module: module.clone(),
                });
                downs.push((a, lora.rank));
            }
        }
        Self {
            down: method
                .lora()
                .map_or(Place::default(), |_| weights.trained.stack(downs, modules.inputs)),
            weight: Projection(match precision {
                Precision::Fp8 => weights.base().pack(modules.tensors("weight"), modules.inputs),
                _ => weights.base().stack(modules.tensors("weight"), modules.inputs),
            }),
            bias,
            adapters,
            scale: method.lora().map_or(0.0, |lora| lora.alpha / lora.rank as f64) as f32,
            dropout: method.lora().map_or(0.0, |lora| lora.dropout) as f32,
        }
    }

    pub fn inputs(&self) -> usize {
        self.weight.0.cols
    }

    pub fn outputs(&self) -> usize {
        self.weight.0.rows
    }

    /// Whether any of its weights has a gradient, for which the backward pass reads the input.
    pub fn is_trained(&self) -> bool {
        self.weight.0.trained || self.is_adapted()
    }

    pub fn is_adapted(&self) -> bool {
        !self.adapters.is_empty()
    }

    /// For one token. Only [`Linear::save`] is no part of the output's.
    pub fn flops(&self, with_dx: bool, fast: f64) -> Flops {
        let (weight, down) = (fast * self.weight.0.flops(), self.down.flops());
        let ups: f64 = self.adapters.iter().map(|adapter| adapter.up.flops()).sum();
        let own = match self.weight.0 {
            Place { trained: false, .. } => 0.0,
            place if place.is_packed() => weight,
            place => place.flops(),
        };
        let dx = if with_dx { weight + down } else { 0.0 };
        let (forward, backward) = (weight + down + ups, own + 2.0 * ups + down + dx);
        Flops { forward, backward, output: weight + ups, ..Flops::default() }
    }

    /// A unit's projections run one after another, so they share the room for their factors.
    pub fn buffers<const N: usize>(all: [&Self; N], room: &mut Room) -> [LinearBuffers; N] {
        let bytes = all.iter().map(|linear| linear.weight.scratch_bytes(room.tokens)).max();
        let factors = room.scratch.region(bytes.unwrap_or(0));
        all.map(|linear| {
            let has_masks = linear.is_adapted() && linear.dropout > 0.0;
            LinearBuffers {
                low: room.saved(linear.down.rows),
                d_low: room.scratch(linear.down.rows),
                spare: room.scratch(if has_masks { linear.inputs() } else { 0 }),
                factors,
            }
        })
    }

    /// `y (+)= x·Wᵀ + bias + scale · dropout(x)·Aᵀ·Bᵀ`.
    pub fn forward(
        &self,
        ops: &mut Ops,
        b: LinearBuffers,
        y: Matrix,
        write: Write,
        x: Matrix,
    ) -> Result<()> {
        // The adapters' thin products are bound by memory, and the large one is not. So they go
        // first, and it is the one that reads what is there.
        let adapted: usize = self.adapters.iter().map(|adapter| adapter.outputs.len()).sum();
        let thin_first = adapted == self.outputs();
        if !thin_first {
            self.weight.forward(ops, b.factors, y, write, x)?;
        }
        self.save(ops, b, x)?;
        for LowRank { up, outputs, ranks, .. } in &self.adapters {
            let (y, low) = (y.col_range(outputs.clone()), b.low.col_range(ranks.clone()));
            ops.product(
                y,
                if thin_first { write } else { Add },
                self.scale,
                low,
                ops.weight(*up).t(),
            )?;
        }
        if thin_first {
            self.weight.forward(ops, b.factors, y, Add, x)?;
        }
        self.bias.map_or(Ok(()), |bias| ops.run(Op::AddBias { x: y, bias: ops.weight(bias) }))
    }

    /// The part of the forward pass that the backward pass reads.
    pub fn save(&self, ops: &mut Ops, b: LinearBuffers, x: Matrix) -> Result<()> {
        for (ranks, masked) in self.inputs_of_a() {
            let x = self.masked(ops, masked, b.spare, x)?;
            let down = ops.weight(self.down).row_range(ranks.clone());
            ops.product(b.low.col_range(ranks), Set, 1.0, x, down.t())?;
        }
        Ok(())
    }

    /// Sets `dx` if that is wanted, and adds to the gradients of what is trained.
    pub fn backward(
        &self,
        ops: &mut Ops,
        b: LinearBuffers,
        dx: Option<Matrix>,
        dy: Matrix,
        x: Matrix,
    ) -> Result<()> {
        for LowRank { up, outputs, ranks, .. } in &self.adapters {
            let (dy, low) = (dy.col_range(outputs.clone()), b.low.col_range(ranks.clone()));
            ops.product(ops.gradient(*up)?, Add, self.scale, dy.t(), low)?;
            ops.product(b.d_low.col_range(ranks.clone()), Set, self.scale, dy, ops.weight(*up))?;
        }
        if let Some(bias) = self.bias.filter(|bias| bias.trained) {
            ops.run(Op::SumRows { out: ops.gradient(bias)?, x: dy })?;
        }
        let mut write = Set;
        for (ranks, masked) in self.inputs_of_a() {
            let d_low = b.d_low.col_range(ranks.clone());
            let x = self.masked(ops, masked, b.spare, x)?;
            ops.product(ops.gradient(self.down)?.row_range(ranks.clone()), Add, 1.0, d_low.t(), x)?;
            let Some(dx) = dx else { continue };
            let down = ops.weight(self.down).row_range(ranks);
            if let Some(adapter) = masked {
                ops.product(b.spare, Set, 1.0, d_low, down)?;
                self.drop_out(ops, adapter, dx, write, b.spare)?;
            } else {
                ops.product(dx, write, 1.0, d_low, down)?;
            }
            write = Add;
        }
        self.weight.backward(ops, b.factors, dx.map(|dx| (dx, write)), dy, x)
    }

    /// The rows of `down` that share an input, and the adapter whose mask applies to it: all at
    /// once without dropout, and otherwise each adapter alone, as in PEFT.
    fn inputs_of_a(&self) -> Vec<(Range<usize>, Option<&LowRank>)> {
        if self.dropout == 0.0 && self.is_adapted() {
            return vec![(0..self.down.rows, None)];
        }
        self.adapters.iter().map(|adapter| (adapter.ranks.clone(), Some(adapter))).collect()
    }

    fn masked(
        &self,
        ops: &mut Ops,
        by: Option<&LowRank>,
        spare: Matrix,
        x: Matrix,
    ) -> Result<Matrix> {
        let by = by.filter(|_| ops.random_key.is_some());
        by.map_or(Ok(x), |adapter| self.drop_out(ops, adapter, spare, Set, x).map(|()| spare))
    }

    fn drop_out(
        &self,
        ops: &mut Ops,
        adapter: &LowRank,
        out: Matrix,
        write: Write,
        x: Matrix,
    ) -> Result<()> {
        let key = random::named(ops.random_key.unwrap_or_default(), &adapter.module);
        let first_row = ops.micro.first_token as u64;
        ops.run(Op::Dropout { out, x, probability: self.dropout, key, first_row, write })
    }
}

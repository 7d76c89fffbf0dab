//! One projection of each of a group of experts, with any bias and any adapter. Each matmul serves all
//! of the experts, so the count of operations does not grow with them.

use std::ops::Range;

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{GroupedMatMul, Matrix, Op, Region, RowGroups, Stack, Sums};

use super::int8;
use super::linear::Linear;
use super::matrices::Matrices;
use super::unit::MemoryTraffic;
use super::unpacked::{self, Side};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::tensors::{Form, Place};

pub(crate) struct GroupedLinear {
    /// The first expert's, which stands for all.
    pub any: Linear,
    weights: Vec<Place>,
    /// These three are empty where there are none.
    biases: Vec<Place>,
    lora_a: Vec<Place>,
    lora_b: Vec<Place>,
}

#[derive(Clone, Copy)]
pub(crate) struct GroupedBuffers {
    /// Scratch for weights that are unpacked, and for 8-bit factors.
    factors: Region,
    /// How many experts' weights that has room for.
    at_once: usize,
    /// `[rows, rank]`: the input times A.
    low: Matrix,
    d_low: Matrix,
}

impl GroupedBuffers {
    pub fn part(self, rows: Range<usize>) -> Self {
        Self { low: self.low.row_range(rows.clone()), d_low: self.d_low.row_range(rows), ..self }
    }
}

/// A tile's rows, as one pass through a [`GroupedLinear`] has them.
pub(crate) struct GroupedPass<'a> {
    linear: &'a GroupedLinear,
    buffers: GroupedBuffers,
    groups: RowGroups,
}

impl GroupedLinear {
    pub fn new(mut experts: Vec<Linear>) -> Self {
        let adapters = || experts.iter().filter_map(|expert| expert.adapter.as_ref());
        Self {
            weights: experts.iter().map(|expert| expert.projection.place).collect(),
            biases: experts.iter().filter_map(|expert| expert.bias).collect(),
            lora_a: adapters().map(|adapter| adapter.a).collect(),
            lora_b: adapters().map(|adapter| adapter.first_b()).collect(),
            any: experts.swap_remove(0),
        }
    }

    /// For one row. Only INT8 factors are faster than others, and they make no weight's gradient.
    pub fn flops(&self, needs_input_grad: bool, fast: f64) -> Flops {
        let place = self.weights[0];
        let fast = if place.form == Form::Int8 { fast } else { 1.0 };
        let flops = self.any.flops(needs_input_grad, fast);
        let slower = if place.trained { (1.0 - fast) * place.flops() } else { 0.0 };
        Flops { backward: flops.backward + slower, ..flops }
    }

    /// For one row, that of an adapter's thin matmuls and of rounding to INT8.
    pub fn traffic(&self) -> MemoryTraffic {
        let inputs = self.any.inputs() as f64;
        let outputs = self.any.outputs() as f64;
        let adapted = f64::from(self.any.is_adapted());
        let rounded = 1.5 * f64::from(self.weights[0].form == Form::Int8);
        MemoryTraffic {
            forward: adapted * (inputs + outputs) + rounded * inputs,
            backward: adapted * 2.0 * (inputs + outputs) + rounded * outputs,
        }
    }

    /// Both projections run one after another, so they share the room for their factors.
    pub fn buffers(both: [&Self; 2], workspace: &mut Workspace) -> [GroupedBuffers; 2] {
        let Workspace { tokens, dtype, tiling, .. } = *workspace;
        let at_once = |linear: &Self| {
            let each = linear.weights[0].unpacked_bytes(dtype).max(1);
            (tiling.unpacked_bytes / each).clamp(1, linear.weights.len())
        };
        let bytes = both.map(|linear| match linear.weights[0] {
            place @ Place { form: Form::Int8, .. } => {
                int8::product_bytes(place, at_once(linear), tokens)
            }
            place => at_once(linear) * place.unpacked_bytes(dtype),
        });
        let factors = workspace.scratch.region(bytes.into_iter().max().unwrap_or(0));
        both.map(|linear| {
            let rank = linear.lora_a.first().map_or(0, |a| a.rows);
            let low = workspace.saved(rank);
            GroupedBuffers {
                factors,
                at_once: at_once(linear),
                low,
                d_low: workspace.scratch(rank),
            }
        })
    }

    pub fn on(&self, buffers: GroupedBuffers, groups: RowGroups) -> GroupedPass<'_> {
        GroupedPass { linear: self, buffers, groups }
    }
}

impl GroupedPass<'_> {
    fn matrices<'p>(&self, places: &'p [Place]) -> Matrices<'p> {
        Matrices { places, groups: Some(self.groups) }
    }

    fn weights(&self, ops: &Ops, places: &[Place]) -> Stack {
        self.matrices(places).stack(|place| ops.weight(place))
    }

    fn gradients(&self, ops: &Ops, places: &[Place]) -> Result<Stack> {
        let last = places.len() - 1;
        Ok(Stack::between(ops.gradient(places[0])?, ops.gradient(places[last])?, places.len()))
    }

    /// LoRA's `alpha / rank`, if it has an adapter.
    fn lora_scale(&self) -> Option<f32> {
        self.linear.any.adapter.as_ref().map(|adapter| adapter.scale)
    }

    /// `out (+)= a·b`, on the plain `side` with the transposes of `b`.
    fn matmul(&self, out: Destination, a: Matrix, b: Stack, side: Side) -> GroupedMatMul {
        GroupedMatMul {
            out: out.matrix,
            a,
            b,
            is_b_transposed: side == Side::Plain,
            bias: None,
            scale: 1.0,
            write: out.write,
            groups: self.groups,
            sums: Sums::F32,
        }
    }

    /// `out (+)= x·Wᵀ + bias` going forward, and `x·W` going back.
    fn base(&self, ops: &mut Ops, out: Destination, x: Matrix, is_forward: bool) -> Result<()> {
        let GroupedLinear { any, weights, biases, .. } = self.linear;
        let side =
            if is_forward == any.projection.is_transposed { Side::Transposed } else { Side::Plain };
        let form = weights[0].form;
        let is_ready = form == Form::Plain || ops.unpacked.is_some();
        let at_once = if is_ready { weights.len() } else { self.buffers.at_once };
        let mut biases = biases.chunks(at_once).filter(|_| is_forward);
        for batch in self.matrices(weights).batches(at_once) {
            let bias = biases.next().map(|places| self.weights(ops, places));
            if form == Form::Int8 {
                int8::multiply(ops, self.buffers.factors, (batch, side), out, x, bias)?;
                continue;
            }
            let b = unpacked::widened(ops, batch, self.buffers.factors)?;
            let groups = batch.groups.unwrap_or(self.groups);
            ops.run(Op::GroupedMatMul(GroupedMatMul {
                bias,
                groups,
                ..self.matmul(out, x, b, side)
            }))?;
        }
        Ok(())
    }

    /// The part of the forward pass that the backward pass reads.
    pub fn save(&self, ops: &mut Ops, x: Matrix) -> Result<()> {
        if self.lora_scale().is_none() {
            return Ok(());
        }
        let a = self.weights(ops, &self.linear.lora_a);
        ops.run(Op::GroupedMatMul(self.matmul(
            Destination::set(self.buffers.low),
            x,
            a,
            Side::Plain,
        )))
    }

    /// `y = x·Wᵀ + bias`, and the adapter's output.
    pub fn forward(&self, ops: &mut Ops, y: Matrix, x: Matrix) -> Result<()> {
        let mut y = Destination::set(y);
        if let Some(scale) = self.lora_scale() {
            self.save(ops, x)?;
            let b = self.weights(ops, &self.linear.lora_b);
            let matmul = self.matmul(y, self.buffers.low, b, Side::Plain);
            ops.run(Op::GroupedMatMul(GroupedMatMul { scale, ..matmul }))?;
            y.write = Add;
        }
        self.base(ops, y, x, true)
    }

    /// Writes `dx` if that is wanted, and adds to the gradients of what is trained.
    pub fn backward(&self, ops: &mut Ops, dx: Option<Matrix>, dy: Matrix, x: Matrix) -> Result<()> {
        let GroupedLinear { any, weights, biases, lora_a, lora_b } = self.linear;
        let GroupedBuffers { low, d_low, .. } = self.buffers;
        let groups = self.groups;
        let mut write = Set;
        if let Some(scale) = self.lora_scale() {
            let out = self.gradients(ops, lora_b)?;
            ops.run(Op::GroupedGradient { out, a: dy, b: low, scale, groups })?;
            let b = self.weights(ops, lora_b);
            let matmul = self.matmul(Destination::set(d_low), dy, b, Side::Transposed);
            ops.run(Op::GroupedMatMul(GroupedMatMul { scale, ..matmul }))?;
            let out = self.gradients(ops, lora_a)?;
            ops.run(Op::GroupedGradient { out, a: d_low, b: x, scale: 1.0, groups })?;
            if let Some(dx) = dx.map(Destination::set) {
                let a = self.weights(ops, lora_a);
                ops.run(Op::GroupedMatMul(self.matmul(dx, d_low, a, Side::Transposed)))?;
            }
            write = Add;
        }
        if weights[0].trained {
            let out = self.gradients(ops, weights)?;
            let (a, b) = if any.projection.is_transposed { (x, dy) } else { (dy, x) };
            ops.run(Op::GroupedGradient { out, a, b, scale: 1.0, groups })?;
        }
        if biases.first().is_some_and(|bias| bias.trained) {
            ops.run(Op::GroupedSumRows { out: self.gradients(ops, biases)?, x: dy, groups })?;
        }
        let Some(matrix) = dx else { return Ok(()) };
        self.base(ops, Destination { matrix, write }, dy, false)
    }
}

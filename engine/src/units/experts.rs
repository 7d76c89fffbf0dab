//! A group of a layer's experts: `x += Σ weight · down(glu(gate_up(normed)))` over those that a token
//! chose. The choices are sorted by expert, and taken a tile at a time.

use std::ops::Range;

use rpipe_devices::Write::Add;
use rpipe_devices::{ExpertActivation, ExpertGlu, Matrix, Op, SortChoices};

use super::build::Build;
use super::grouped_linear::{GroupedBuffers, GroupedLinear};
use super::linear::Linear;
use super::mixture::MixtureTensors;
use super::residual::Position;
use super::router::routed;
use super::sorting::{self, ChoiceTile};
use super::unit::{MemoryTraffic, Unit};
use super::weights::UnitWeights;
use crate::arch::Mixture;
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Flops, Goal, Ops, TILE, Workspace};
use crate::tensors::Place;

pub(crate) struct Experts {
    weights: UnitWeights,
    gate_up: GroupedLinear,
    down: GroupedLinear,
    /// `[experts, hidden]`. `down` is given the weighed input, so its bias is weighed apart.
    down_bias: Option<Place>,
    /// Which of the layer's experts it has, and how many those are.
    group: Range<usize>,
    all: usize,
    /// How many of those a token chooses.
    chosen: usize,
    activation: ExpertActivation,
    /// Whether their output is summed in the carry, rather than in the residual stream.
    sums_apart: bool,
    /// What their output is multiplied by, before it is added.
    scale: f32,
    /// That of the layer's first group, as the groups' gradients do not pass through each other.
    needs_input_grad: bool,
}

struct ExpertBuffers {
    /// The saved input.
    normed: Matrix,
    sort: SortChoices,
    tile: TileBuffers,
}

/// Those with a row for each choice of a tile. Only the first tile's are saved.
#[derive(Clone, Copy)]
struct TileBuffers {
    /// The backward pass turns it into its gradient.
    gate_up: Matrix,
    picked: Matrix,
    /// The output; going back, its gradient, and then that of `picked`.
    result: Matrix,
    /// The input of `down`; going back, then its gradient.
    weighed: Matrix,
    gate_up_linear: GroupedBuffers,
    down_linear: GroupedBuffers,
}

impl TileBuffers {
    fn of(self, tile: &ChoiceTile) -> Self {
        let rows = 0..tile.rows.len();
        let own = |matrix: Matrix| matrix.row_range(rows.clone());
        Self {
            gate_up: own(self.gate_up),
            picked: own(self.picked),
            result: own(self.result),
            weighed: own(self.weighed),
            gate_up_linear: self.gate_up_linear.part(rows.clone()),
            down_linear: self.down_linear.part(rows.clone()),
        }
    }
}

fn gather(ops: &mut Ops, tile: &ChoiceTile, out: Matrix, x: Matrix) -> Result<()> {
    ops.run(Op::Gather { out, x, rows: tile.pairs().col_range(0..1) })
}

/// Adds each row of `x` to its token's.
fn collect(ops: &mut Ops, tile: &ChoiceTile, out: Matrix, x: Matrix) -> Result<()> {
    ops.run(Op::Collect { out, x, slots: tile.sort.slots, first: tile.rows.start })
}

impl Experts {
    pub fn new(build: &Build, position: Position, mixture: &Mixture, group: Range<usize>) -> Self {
        let mut weights = UnitWeights::new(build.method);
        weights.are_experts = true;
        let tensors = MixtureTensors { build, mixture, layer: position.prefix };
        let biases = tensors.down_biases(group.clone());
        let down_bias =
            (!biases.is_empty()).then(|| weights.base().vectors(biases, Some(build.arch.hidden)));
        let mut linears =
            Linear::all(&mut weights, build, tensors.experts(group.clone())).into_iter();
        let (gate_up, down) = std::iter::from_fn(|| linears.next().zip(linears.next())).unzip();
        Self {
            weights,
            gate_up: GroupedLinear::new(gate_up),
            down: GroupedLinear::new(down),
            down_bias,
            group,
            all: mixture.experts,
            chosen: mixture.choice.count,
            activation: mixture.activation,
            sums_apart: mixture.beside.is_some(),
            scale: position.layer.residual_scale,
            needs_input_grad: position.needs_input_grad,
        }
    }

    /// Whether anything reads the gradient of `down`'s input.
    fn needs_inner_grad(&self) -> bool {
        self.needs_input_grad || self.gate_up.any.is_trained()
    }

    fn own_sum(&self) -> Option<Crossing> {
        self.sums_apart.then(|| Crossing::new(Carried::ExpertOutput, self.down.any.outputs()))
    }

    /// What they add to, or its gradient.
    fn sum(&self, ops: &Ops, residual: Matrix) -> Matrix {
        if self.sums_apart { ops.carry[Carried::ExpertOutput] } else { residual }
    }

    /// How many of a token's choices are in this group, on average.
    fn share(&self) -> f64 {
        (self.chosen * self.group.len()) as f64 / self.all as f64
    }

    /// The most choices in a tile. Narrow experts have more, as their matmuls need rows.
    fn largest_tile(&self) -> usize {
        let down = &self.down.any;
        TILE * (2 * down.outputs() / down.inputs()).clamp(1, 4)
    }

    /// A tile has room for all the choices that the group could get, unless those are very many.
    fn buffers(&self, workspace: &mut Workspace) -> ExpertBuffers {
        let hidden = self.down.any.outputs();
        let inner = self.down.any.inputs();
        let normed = workspace.saved(hidden);
        let sort = sorting::tables(workspace, self.group.len(), self.chosen);
        let workspace = &mut workspace.tile(sort.pairs.rows().min(self.largest_tile()));
        let [gate_up_linear, down_linear] =
            GroupedLinear::buffers([&self.gate_up, &self.down], workspace);
        let tile = TileBuffers {
            gate_up: workspace.saved(2 * inner),
            picked: workspace.scratch(hidden),
            result: workspace.scratch(hidden),
            weighed: workspace.scratch(inner),
            gate_up_linear,
            down_linear,
        };
        ExpertBuffers { normed, sort, tile }
    }

    fn glu(&self, tile: &ChoiceTile, b: TileBuffers) -> ExpertGlu {
        ExpertGlu {
            gate_up: b.gate_up,
            activation: self.activation,
            weights: tile.sort.weights,
            scale: self.scale,
            pairs: tile.pairs(),
        }
    }

    /// Makes what the backward pass reads, and adds to `x` if there is one.
    fn forward_tile(
        &self,
        ops: &mut Ops,
        tile: &ChoiceTile,
        b: TileBuffers,
        normed: Matrix,
        x: Option<Matrix>,
    ) -> Result<()> {
        gather(ops, tile, b.picked, normed)?;
        self.gate_up.on(b.gate_up_linear, tile.groups()).forward(ops, b.gate_up, b.picked)?;
        ops.run(Op::ExpertGlu { out: b.weighed, glu: self.glu(tile, b) })?;
        let down = self.down.on(b.down_linear, tile.groups());
        let Some(x) = x else { return down.save(ops, b.weighed) };
        down.forward(ops, b.result, b.weighed)?;
        collect(ops, tile, x, b.result)
    }

    fn backward_tile(
        &self,
        ops: &mut Ops,
        tile: &ChoiceTile,
        buffers: &ExpertBuffers,
        dx: Matrix,
        d_weights: Matrix,
    ) -> Result<()> {
        let b = buffers.tile.of(tile);
        let glu = self.glu(tile, b);
        if !tile.is_first() {
            self.forward_tile(ops, tile, b, buffers.normed, None)?;
        } else {
            if self.down.any.is_trained() {
                ops.run(Op::ExpertGlu { out: b.weighed, glu })?;
            }
            if self.gate_up.any.is_trained() {
                gather(ops, tile, b.picked, buffers.normed)?;
            }
        }
        gather(ops, tile, b.result, dx)?;
        let d_weighed = self.needs_inner_grad().then_some(b.weighed);
        self.down.on(b.down_linear, tile.groups()).backward(ops, d_weighed, b.result, b.weighed)?;
        let Some(dy) = d_weighed else { return Ok(()) };
        ops.run(Op::ExpertGluBackward { glu, dy, d_weights })?;
        let d_picked = self.needs_input_grad.then_some(b.result);
        self.gate_up
            .on(b.gate_up_linear, tile.groups())
            .backward(ops, d_picked, b.gate_up, b.picked)?;
        let Some(d_picked) = d_picked else { return Ok(()) };
        collect(ops, tile, ops.carry[Carried::ExpertInput], d_picked)
    }
}

impl Unit for Experts {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, row_length: f64, fast: f64) -> Flops {
        let share = self.share();
        let again = 1.0 - self.largest_tile() as f64 / (row_length * share);
        let gate_up = Flops { output: 0.0, ..self.gate_up.flops(self.needs_input_grad, fast) };
        let down = self.down.flops(self.needs_inner_grad(), fast);
        let one = (gate_up + down).repeating(gate_up.forward, again);
        Flops {
            forward: share * one.forward,
            backward: share * one.backward,
            output: share * one.output,
            attention_output: 0.0,
            repeated: share * one.repeated,
        }
    }

    /// Its rows are narrow, so they are read and written nearly as long as they are multiplied.
    fn traffic(&self) -> MemoryTraffic {
        let hidden = self.down.any.outputs() as f64;
        let inner = self.down.any.inputs() as f64;
        // Gathering and collecting, and the activation.
        let own = MemoryTraffic {
            forward: 3.0 * hidden + 3.0 * inner,
            backward: 5.0 * hidden + 8.0 * inner,
        };
        let all = [own, self.gate_up.traffic(), self.down.traffic()];
        let sum =
            |pass: fn(&MemoryTraffic) -> f64| self.share() * all.iter().map(pass).sum::<f64>();
        MemoryTraffic { forward: sum(|it| it.forward), backward: sum(|it| it.backward) }
    }

    fn most_tokens_at_once(&self) -> Option<usize> {
        Some(self.largest_tile() / self.chosen.min(self.group.len()))
    }

    fn takes(&self) -> Vec<Crossing> {
        let mut taken = routed(self.gate_up.any.inputs(), self.all);
        taken.extend(self.own_sum().filter(|_| self.group.start > 0));
        taken
    }

    fn gives(&self) -> Vec<Crossing> {
        Vec::from_iter(self.own_sum().filter(|_| self.group.start == 0))
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let ExpertBuffers { normed, sort, tile: b } = self.buffers(workspace);
        let input = ops.carry[Carried::ExpertInput];
        let weights = ops.carry[Carried::RoutingWeights].col_range(self.group.clone());
        let x = (ops.goal != Goal::Saved).then(|| self.sum(ops, x));
        if let Some(out) = x.filter(|_| self.sums_apart && self.group.start == 0) {
            ops.run(Op::Zero { out })?;
        }
        ops.run(Op::Copy { out: sort.weights, x: weights })?;
        ops.run(Op::SortChoices(sort))?;
        ops.save(normed, input)?;
        ChoiceTile::all(sort, b.gate_up.rows())
            .filter(|tile| x.is_some() || tile.is_first())
            .try_for_each(|tile| self.forward_tile(ops, &tile, b.of(&tile), input, x))?;
        let Some((x, bias)) = x.zip(self.down_bias) else { return Ok(()) };
        ops.matmul(x, Add, self.scale, sort.weights, ops.weight(bias))
    }

    /// `dx` stays as it is. The carry's gradient starts with the layer's last group.
    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        if !self.needs_inner_grad() && !self.down.any.is_trained() {
            return Ok(());
        }
        let buffers = self.buffers(workspace);
        let dx = self.sum(ops, dx);
        let d_carry = ops.carry;
        if self.group.end == self.all {
            ops.run(Op::Zero { out: d_carry[Carried::ExpertInput] })?;
            ops.run(Op::Zero { out: d_carry[Carried::RoutingWeights] })?;
        }
        let d_weights = d_carry[Carried::RoutingWeights].col_range(self.group.clone());
        ChoiceTile::all(buffers.sort, buffers.tile.gate_up.rows())
            .rev()
            .try_for_each(|tile| self.backward_tile(ops, &tile, &buffers, dx, d_weights))?;
        let Some(bias) = self.down_bias.filter(|_| self.needs_input_grad) else { return Ok(()) };
        if bias.trained {
            ops.matmul(ops.gradient(bias)?, Add, self.scale, buffers.sort.weights.t(), dx)?;
        }
        ops.matmul(d_weights, Add, self.scale, dx, ops.weight(bias).t())
    }
}

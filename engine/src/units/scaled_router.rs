//! A router with a norm of its own, and a factor for each expert: it hands the experts their normed input,
//! and the weights `scales · route(gate(norm(x) / √hidden))`.

use rpipe_devices::Write::Set;
use rpipe_devices::{GroupOp, Matrix, Op, Region, TopK};

use super::build::Build;
use super::linear::{Linear, LinearBuffers};
use super::mixture::MixtureTensors;
use super::norm::Norm;
use super::residual::Position;
use super::router::routed;
use super::unit::Unit;
use super::weights::UnitWeights;
use crate::arch::Mixture;
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::tensors::Place;

pub(crate) struct ScaledRouter {
    weights: UnitWeights,
    expert_norm: Norm,
    norm: Norm,
    scales: Place,
    gate: Linear,
    choice: TopK,
    needs_input_grad: bool,
}

struct ScaledRouterBuffers {
    input: Matrix,
    normed: Matrix,
    d_normed: Matrix,
    /// The gate's output, or its gradient.
    projected: Matrix,
    /// The backward pass turns them into their gradient.
    logits: Matrix,
    /// The weights before their scales.
    chosen: Matrix,
    gate: LinearBuffers,
    norm: Region,
}

fn multiply(ops: &mut Ops, out: Matrix, x: Matrix, factors: Matrix) -> Result<()> {
    ops.run(Op::Groups(GroupOp::Multiply { out, x, factors, write: Set }))
}

impl ScaledRouter {
    pub fn new(build: &Build, position: Position, mixture: &Mixture) -> Self {
        let Build { arch, method, .. } = *build;
        let names = &arch.names.beside;
        let named = |name| format!("{}.{name}", position.prefix);
        let mut weights = UnitWeights::new(method);
        let expert_norm =
            Norm::new(&mut weights, arch, &named(names.expert_norms.before), arch.hidden);
        let norm = Norm::of_tensor(&mut weights, arch, &named(names.router_scale), arch.hidden);
        let scales = weights.base().any(&named(names.expert_scales), &[mixture.experts]);
        let modules = MixtureTensors { build, mixture, layer: position.prefix }.router();
        let [gate] = Linear::array(&mut weights, build, [modules]);
        let needs_input_grad = position.needs_input_grad;
        Self { weights, expert_norm, norm, scales, gate, choice: mixture.choice, needs_input_grad }
    }

    fn buffers(&self, workspace: &mut Workspace) -> ScaledRouterBuffers {
        let hidden = self.gate.inputs();
        let experts = self.gate.outputs();
        let [gate] = Linear::buffers([&self.gate], workspace);
        ScaledRouterBuffers {
            input: workspace.saved(hidden),
            normed: workspace.scratch(hidden),
            d_normed: workspace.scratch(hidden),
            projected: workspace.scratch(experts),
            logits: workspace.saved(experts),
            chosen: workspace.saved(experts),
            gate,
            norm: workspace.norm_scratch(1),
        }
    }

    /// Divides by `√hidden`. The gate is linear, so that can wait for its far narrower output.
    fn divide(&self, ops: &mut Ops, out: Matrix, x: Matrix) -> Result<()> {
        let factor = (self.gate.inputs() as f32).sqrt().recip();
        ops.run(Op::Scale { out, x, factor, write: Set })
    }
}

impl Unit for ScaledRouter {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        Flops { output: 0.0, ..self.gate.flops(self.needs_input_grad, 1.0) }
    }

    fn gives(&self) -> Vec<Crossing> {
        routed(self.gate.inputs(), self.gate.outputs())
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        ops.save(b.input, x)?;
        self.expert_norm.forward(ops, ops.carry[Carried::ExpertInput], x)?;
        self.norm.forward(ops, b.normed, x)?;
        self.gate.forward(ops, b.gate, Destination::set(b.projected), b.normed)?;
        self.divide(ops, b.logits, b.projected)?;
        ops.run(Op::Route { weights: b.chosen, logits: b.logits, choice: self.choice })?;
        multiply(ops, ops.carry[Carried::RoutingWeights], b.chosen, ops.weight(self.scales))
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        if !self.needs_input_grad && !self.gate.is_trained() {
            return Ok(());
        }
        let b = self.buffers(workspace);
        let d_weights = ops.carry[Carried::RoutingWeights];
        if self.scales.trained {
            multiply(ops, b.chosen, b.chosen, d_weights)?;
            ops.run(Op::SumRows { out: ops.gradient(self.scales)?, x: b.chosen })?;
        }
        multiply(ops, d_weights, d_weights, ops.weight(self.scales))?;
        ops.run(Op::RouteBackward { logits: b.logits, d_weights, choice: self.choice })?;
        self.divide(ops, b.projected, b.logits)?;
        if self.gate.is_trained() {
            self.norm.forward(ops, b.normed, b.input)?;
        }
        let d_normed = self.needs_input_grad.then_some(Destination::set(b.d_normed));
        self.gate.backward(ops, b.gate, d_normed, b.projected, b.normed)?;
        if !self.needs_input_grad {
            return Ok(());
        }
        let dx = Destination::add(dx);
        self.norm.backward(ops, b.norm, dx, b.d_normed, b.input)?;
        self.expert_norm.backward(ops, b.norm, dx, ops.carry[Carried::ExpertInput], b.input)
    }
}

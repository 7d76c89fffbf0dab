//! A mixture's router: it chooses each token's experts, and hands them its input and their weights.
//! It also runs any shared expert.

use rpipe_devices::{Matrix, Op, TopK};

use super::activation::Activation;
use super::build::Build;
use super::linear::{Linear, LinearBuffers};
use super::mixture::MixtureTensors;
use super::residual::{Connection, Position, Residual, Sublayer};
use super::shared_expert::{SharedExpert, SharedExpertBuffers};
use super::weights::UnitWeights;
use crate::arch::{Layer, Mixture};
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};

pub(crate) struct Router {
    gate: Linear,
    choice: TopK,
    shared: Option<SharedExpert>,
}

#[derive(Clone, Copy)]
pub(crate) struct RouterBuffers {
    /// The backward pass turns them into their gradient.
    logits: Matrix,
    gate: LinearBuffers,
    shared: Option<SharedExpertBuffers>,
}

/// What a router hands to its experts.
pub(super) fn routed(hidden: usize, experts: usize) -> Vec<Crossing> {
    vec![
        Crossing::new(Carried::ExpertInput, hidden),
        Crossing::new(Carried::RoutingWeights, experts),
    ]
}

impl Router {
    pub fn unit(build: &Build, position: Position, mixture: &Mixture) -> Residual<Self> {
        let Build { arch, method, .. } = *build;
        let mut weights = UnitWeights::new(method);
        // The experts scale their own outputs, and no family with a shared expert scales any.
        let layer = &Layer { residual_scale: 1.0, ..position.layer.clone() };
        let position = Position { layer, ..position };
        let connection =
            Connection::new(&mut weights, arch, position, arch.names.feed_forward_norms);
        let mut modules = vec![MixtureTensors { build, mixture, layer: position.prefix }.router()];
        modules.extend(
            mixture
                .shared
                .into_iter()
                .flat_map(|mlp| SharedExpert::modules(build, position.prefix, mlp)),
        );
        let mut linears = Linear::all(&mut weights, build, modules).into_iter();
        let gate = linears.next().expect("one is made of each");
        let shared = mixture.shared.and_then(|mlp| SharedExpert::new(mlp, linears));
        connection.around(Self { gate, choice: mixture.choice, shared }, weights)
    }
}

impl Sublayer for Router {
    type Buffers = RouterBuffers;

    const HANDS_ON_INPUT: bool = true;

    fn first_linear(&self) -> &Linear {
        &self.gate
    }

    fn reads_input(&self) -> bool {
        self.gate.is_trained() || self.shared.as_ref().is_some_and(SharedExpert::reads_input)
    }

    fn flops(&self, needs_input_grad: bool, _: f64, fast: f64) -> Flops {
        let shared = self.shared.as_ref().map(|shared| shared.flops(needs_input_grad, fast));
        Flops { output: 0.0, ..self.gate.flops(needs_input_grad, 1.0) } + shared.unwrap_or_default()
    }

    fn buffers(&self, workspace: &mut Workspace) -> RouterBuffers {
        let [gate] = Linear::buffers([&self.gate], workspace);
        let shared = self.shared.as_ref().map(|shared| shared.buffers(workspace));
        RouterBuffers { logits: workspace.saved(self.gate.outputs()), gate, shared }
    }

    fn gives(&self) -> Vec<Crossing> {
        routed(self.gate.inputs(), self.gate.outputs())
    }

    fn forward(
        &self,
        ops: &mut Ops,
        b: RouterBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        if let Some((shared, buffers)) = self.shared.as_ref().zip(b.shared) {
            shared.forward(ops, buffers, output, input)?;
        }
        self.gate.forward(ops, b.gate, Destination::set(b.logits), input)?;
        ops.run(Op::Route {
            weights: ops.carry[Carried::RoutingWeights],
            logits: b.logits,
            choice: self.choice,
        })
    }

    fn backward(
        &self,
        ops: &mut Ops,
        b: RouterBuffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        if let Some((shared, buffers)) = self.shared.as_ref().zip(b.shared) {
            shared.backward(ops, buffers, d_input.map(|it| it.matrix), d_output, input)?;
        }
        if d_input.is_none() && !self.gate.is_trained() {
            return Ok(());
        }
        ops.run(Op::RouteBackward {
            logits: b.logits,
            d_weights: ops.carry[Carried::RoutingWeights],
            choice: self.choice,
        })?;
        self.gate.backward(ops, b.gate, d_input, b.logits, input)
    }
}

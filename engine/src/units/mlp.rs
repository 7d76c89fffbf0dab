//! A gated MLP: `down(activation(gate(x)) · up(x))`.

use std::ops::Range;

use rpipe_devices::{GateActivation, Matrix, Op};

use super::activation::Activation;
use super::build::Build;
use super::linear::{Linear, LinearBuffers};
use super::modules::{Modules, fused_parts};
use super::residual::{Connection, Position, Residual, Sublayer};
use super::weights::UnitWeights;
use crate::arch::Mlp;
use crate::arch::names::MlpNames;
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, TILE, Workspace};

/// The two projections of an MLP, dense or an expert.
pub(crate) struct GatedMlp {
    pub gate_up: Linear,
    pub down: Linear,
    pub activation: GateActivation,
}

/// The two halves of `gate_up`'s output.
pub(crate) struct GateUp {
    pub gate: Matrix,
    pub up: Matrix,
}

/// What is cheap to compute again is scratch, not saved.
#[derive(Clone, Copy)]
pub(crate) struct MlpBuffers {
    /// `[tokens, 2 · inner]`. The backward pass turns it into its gradient.
    gate_up: Matrix,
    /// The same matrix, once it holds that.
    d_gate_up: Activation,
    inner: Activation,
    d_inner: Matrix,
    gate_up_linear: LinearBuffers,
    down_linear: LinearBuffers,
}

impl GateUp {
    pub fn split(gate_up: Matrix) -> Self {
        let inner = gate_up.cols() / 2;
        Self { gate: gate_up.col_range(0..inner), up: gate_up.col_range(inner..2 * inner) }
    }
}

impl GatedMlp {
    pub fn unit(build: &Build, position: Position, mlp: Mlp) -> Residual<Self> {
        let Build { arch, method, .. } = *build;
        let mut weights = UnitWeights::new(method);
        let connection =
            Connection::new(&mut weights, arch, position, arch.names.feed_forward_norms);
        connection.around(Self::new(&mut weights, build, position.prefix, mlp), weights)
    }

    /// That of the layer of this `prefix`.
    pub fn new(weights: &mut UnitWeights, build: &Build, prefix: &str, mlp: Mlp) -> Self {
        let modules = Self::modules(build, prefix, build.arch.names.mlp, mlp);
        let [gate_up, down] = Linear::array(weights, build, modules);
        Self { gate_up, down, activation: mlp.activation }
    }

    /// Those of `gate_up` and of `down`, in the layer of this `prefix`.
    pub fn modules(build: &Build, prefix: &str, names: MlpNames, mlp: Mlp) -> [Modules; 2] {
        let Mlp { inner, has_biases, .. } = mlp;
        let hidden = build.arch.hidden;
        let gate_up = fused_parts(prefix, names.gate_up, &[inner, inner]);
        let down = fused_parts(prefix, &[names.down], &[hidden]);
        [
            Modules::named(build, &gate_up, hidden, has_biases),
            Modules::named(build, &down, inner, has_biases),
        ]
    }

    /// Fills `inner` from `gate_up`.
    fn activate(&self, b: MlpBuffers) -> Op {
        let GateUp { gate, up } = GateUp::split(b.gate_up);
        Op::Glu { out: b.inner.values, gate, up, activation: self.activation, peaks: b.inner.peaks }
    }

    /// Whether anything reads the gradient of `down`'s input.
    pub fn needs_inner_grad(&self, needs_input_grad: bool) -> bool {
        needs_input_grad || self.gate_up.is_trained()
    }

    /// For one token, where the backward pass computes `gate_up` again for the share `again` of the tokens.
    pub fn token_flops(&self, needs_input_grad: bool, fast: f64, again: f64) -> Flops {
        let gate_up = Flops { output: 0.0, ..self.gate_up.flops(needs_input_grad, fast) };
        let down = self.down.flops(self.needs_inner_grad(needs_input_grad), fast);
        (gate_up + down).repeating(gate_up.forward, again)
    }
}

impl Sublayer for GatedMlp {
    type Buffers = MlpBuffers;

    const TILE: usize = TILE;

    fn first_linear(&self) -> &Linear {
        &self.gate_up
    }

    fn flops(&self, needs_input_grad: bool, row_length: f64, fast: f64) -> Flops {
        self.token_flops(needs_input_grad, fast, 1.0 - TILE as f64 / row_length)
    }

    fn buffers(&self, workspace: &mut Workspace) -> MlpBuffers {
        let inner = self.down.inputs();
        let [gate_up_linear, down_linear] = Linear::buffers([&self.gate_up, &self.down], workspace);
        let gate_up = workspace.saved(2 * inner);
        MlpBuffers {
            gate_up,
            d_gate_up: self.gate_up.activation(gate_up, workspace),
            inner: self.down.activation(workspace.scratch(inner), workspace),
            d_inner: workspace.scratch(inner),
            gate_up_linear,
            down_linear,
        }
    }

    fn for_tile(b: MlpBuffers, tokens: &Range<usize>) -> MlpBuffers {
        let count = tokens.len();
        MlpBuffers {
            gate_up: b.gate_up.row_range(0..count),
            d_gate_up: b.d_gate_up.first_rows(count),
            inner: b.inner.first_rows(count),
            d_inner: b.d_inner.row_range(0..count),
            gate_up_linear: b.gate_up_linear.part(0..count, tokens.start),
            down_linear: b.down_linear.part(0..count, tokens.start),
        }
    }

    fn forward(
        &self,
        ops: &mut Ops,
        b: MlpBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        self.gate_up.forward(ops, b.gate_up_linear, Destination::set(b.gate_up), input)?;
        if output.is_some() || self.down.is_adapted() {
            ops.run(self.activate(b))?;
        }
        self.down.forward_or_save(ops, b.down_linear, output, b.inner)
    }

    fn backward(
        &self,
        ops: &mut Ops,
        b: MlpBuffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        if self.down.is_trained() {
            ops.run(self.activate(b))?;
        }
        let needs_inner_grad = self.needs_inner_grad(d_input.is_some());
        let d_inner = needs_inner_grad.then_some(Destination::set(b.d_inner));
        self.down.backward(ops, b.down_linear, d_inner, d_output, b.inner)?;
        if !needs_inner_grad {
            return Ok(());
        }
        let GateUp { gate, up } = GateUp::split(b.gate_up);
        ops.run(Op::GluBackward {
            gate,
            up,
            dy: b.d_inner,
            activation: self.activation,
            peaks: b.d_gate_up.peaks,
        })?;
        self.gate_up.backward(ops, b.gate_up_linear, d_input, b.d_gate_up, input)
    }
}

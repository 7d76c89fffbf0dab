//! An expert that every token takes: `x += sigmoid(gate(normed)) · mlp(normed)`.

use rpipe_devices::{Matrix, Op};

use super::activation::Activation;
use super::build::Build;
use super::linear::{Linear, LinearBuffers};
use super::mlp::{GatedMlp, MlpBuffers};
use super::modules::Modules;
use super::residual::Sublayer;
use crate::arch::Mlp;
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};

pub(crate) struct SharedExpert {
    mlp: GatedMlp,
    gate: Linear,
}

#[derive(Clone, Copy)]
pub(crate) struct SharedExpertBuffers {
    mlp: MlpBuffers,
    gate: LinearBuffers,
    /// `[tokens, 1]`. The backward pass turns them into their gradient.
    logits: Matrix,
    ungated: Matrix,
    /// The output; going back, the gradient of `ungated`.
    gated: Matrix,
}

impl SharedExpert {
    pub fn modules(build: &Build, prefix: &str, mlp: Mlp) -> [Modules; 3] {
        let names = &build.arch.names.experts;
        let [gate_up, down] = GatedMlp::modules(build, prefix, names.shared, mlp);
        let gate = [(format!("{prefix}.{}", names.shared_gate), 1)];
        [gate_up, down, Modules::named(build, &gate, build.arch.hidden, false).never_packed()]
    }

    /// From what has been made of [`SharedExpert::modules`].
    pub fn new(mlp: Mlp, mut linears: impl Iterator<Item = Linear>) -> Option<Self> {
        let mlp = GatedMlp {
            gate_up: linears.next()?,
            down: linears.next()?,
            activation: mlp.activation,
        };
        Some(Self { mlp, gate: linears.next()? })
    }

    pub fn reads_input(&self) -> bool {
        self.mlp.reads_input() || self.gate.is_trained()
    }

    /// The gate's gradient reads the output, so that is computed for every goal.
    pub fn flops(&self, needs_input_grad: bool, fast: f64) -> Flops {
        let all = self.mlp.token_flops(needs_input_grad, fast, 0.0)
            + self.gate.flops(needs_input_grad, 1.0);
        Flops { output: 0.0, ..all }
    }

    pub fn buffers(&self, workspace: &mut Workspace) -> SharedExpertBuffers {
        let hidden = self.gate.inputs();
        let [gate] = Linear::buffers([&self.gate], workspace);
        SharedExpertBuffers {
            mlp: self.mlp.buffers(workspace),
            gate,
            logits: workspace.saved(1),
            ungated: workspace.saved(hidden),
            gated: workspace.scratch(hidden),
        }
    }

    pub fn forward(
        &self,
        ops: &mut Ops,
        b: SharedExpertBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        self.gate.forward(ops, b.gate, Destination::set(b.logits), input)?;
        self.mlp.forward(ops, b.mlp, Some(Destination::set(b.ungated)), input)?;
        let Some(output) = output else { return Ok(()) };
        ops.run(Op::RowGate { out: b.gated, gate: b.logits, x: b.ungated })?;
        ops.put(output, b.gated)
    }

    /// Adds to any `d_input`.
    pub fn backward(
        &self,
        ops: &mut Ops,
        b: SharedExpertBuffers,
        d_input: Option<Matrix>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        let d_input = d_input.map(Destination::add);
        ops.run(Op::Copy { out: b.gated, x: d_output })?;
        ops.run(Op::RowGateBackward { gate: b.logits, x: b.ungated, dy: b.gated })?;
        self.mlp.backward(ops, b.mlp, d_input, b.gated, input)?;
        self.gate.backward(ops, b.gate, d_input, b.logits, input)
    }
}

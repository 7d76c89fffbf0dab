//! Per-layer embeddings. The host looks up a row for each token, with a part for each layer. One unit adds
//! a projection of the embedding to it, and each layer ends with a sublayer that gates its part.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use rpipe_devices::GateActivation::GeluTanh;
use rpipe_devices::Write::Set;
use rpipe_devices::{Matrix, Op, Region};

use super::activation::Activation;
use super::build::Build;
use super::linear::{Linear, LinearBuffers};
use super::norm::Norm;
use super::residual::{Connection, Position, Residual, Sublayer};
use super::unit::Unit;
use super::weights::UnitWeights;
use crate::arch::names::{NormNames, weight_of};
use crate::arch::{Layer, Norms};
use crate::border::{Carried, Crossing, TokenTable};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};

/// `rows += norm(projection(x) / √hidden)`, for each layer's part.
pub(crate) struct PerLayerInputs {
    weights: UnitWeights,
    table: TokenTable,
    projection: Linear,
    norm: Norm,
    layers: usize,
    needs_input_grad: bool,
}

struct PerLayerInputBuffers {
    input: Matrix,
    projected: Matrix,
    /// That, normed; going back, its gradient.
    spare: Matrix,
    linear: LinearBuffers,
    norm: Region,
}

/// `output(gelu(gate(x)) · part / √2)`.
pub(crate) struct PerLayerGate {
    gate: Linear,
    output: Linear,
    /// Its layer's part of the rows, and the width of all.
    columns: Range<usize>,
    all: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct PerLayerGateBuffers {
    /// The backward pass turns both into their gradients.
    gate: Matrix,
    part: Matrix,
    gated: Matrix,
    d_gated: Matrix,
    gate_linear: LinearBuffers,
    output_linear: LinearBuffers,
}

impl PerLayerInputs {
    pub fn new(build: &Build, width: usize, needs_input_grad: bool) -> Self {
        let Build { arch, method, .. } = *build;
        let names = &arch.names.per_layer;
        let named = |name| arch.names.in_decoder(name);
        let layers = arch.layers.len();
        let mut weights = UnitWeights::new(method);
        let norm = Norm::new(&mut weights, arch, &named(names.projection_norm), width)
            .after_dividing_by((arch.hidden as f32).sqrt());
        let module = named(names.model_projection);
        let projection = Linear::plain(&mut weights, build, module, arch.hidden, layers * width);
        let settings = arch.embedding.times_root_of(width);
        let table = TokenTable { name: weight_of(&named(names.table)), settings };
        Self { weights, table, projection, norm, layers, needs_input_grad }
    }

    fn buffers(&self, workspace: &mut Workspace) -> PerLayerInputBuffers {
        let [linear] = Linear::buffers([&self.projection], workspace);
        PerLayerInputBuffers {
            input: workspace.saved(self.projection.inputs()),
            projected: workspace.saved(self.projection.outputs()),
            spare: workspace.scratch(self.projection.outputs()),
            linear,
            norm: workspace.norm_scratch(self.layers),
        }
    }
}

impl Unit for PerLayerInputs {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        Flops { output: 0.0, ..self.projection.flops(self.needs_input_grad, 1.0) }
    }

    fn takes(&self) -> Vec<Crossing> {
        let rows = Crossing::new(Carried::TableRows, self.projection.outputs());
        vec![Crossing { table: Some(self.table.clone()), ..rows }]
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        ops.save(b.input, x)?;
        self.projection.forward(ops, b.linear, Destination::set(b.projected), x)?;
        self.norm.forward(ops, b.spare, b.projected)?;
        ops.put(Destination::add(ops.carry[Carried::TableRows]), b.spare)
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        if !self.needs_input_grad && !self.projection.is_trained() {
            return Ok(());
        }
        let b = self.buffers(workspace);
        let d_rows = ops.carry[Carried::TableRows];
        self.norm.backward(ops, b.norm, Destination::set(b.spare), d_rows, b.projected)?;
        let dx = self.needs_input_grad.then_some(Destination::add(dx));
        self.projection.backward(ops, b.linear, dx, b.spare, b.input)
    }
}

impl PerLayerGate {
    /// That of the layer of this `index`.
    pub fn unit(build: &Build, position: Position, index: usize, width: usize) -> Residual<Self> {
        let Build { arch, method, .. } = *build;
        let names = &arch.names.per_layer;
        let named = |name| format!("{}.{name}", position.prefix);
        let layer = &Layer { norms: Norms::After, ..position.layer.clone() };
        let norms = NormNames { after: names.output_norm, ..arch.names.feed_forward_norms };
        let mut weights = UnitWeights::new(method);
        let connection = Connection::new(&mut weights, arch, Position { layer, ..position }, norms);
        let gate = Linear::plain(&mut weights, build, named(names.gate), arch.hidden, width);
        let output = Linear::plain(&mut weights, build, named(names.output), width, arch.hidden);
        let columns = index * width..(index + 1) * width;
        connection.around(Self { gate, output, columns, all: arch.layers.len() * width }, weights)
    }

    /// Its part of the rows, or of their gradient.
    fn part(&self, ops: &Ops) -> Matrix {
        ops.carry[Carried::TableRows].col_range(self.columns.clone())
    }

    fn activate(b: PerLayerGateBuffers) -> Op {
        Op::Glu { out: b.gated, gate: b.gate, up: b.part, activation: GeluTanh, peaks: None }
    }
}

impl Sublayer for PerLayerGate {
    type Buffers = PerLayerGateBuffers;

    fn first_linear(&self) -> &Linear {
        &self.gate
    }

    fn flops(&self, needs_input_grad: bool, _: f64, _: f64) -> Flops {
        let gate = Flops { output: 0.0, ..self.gate.flops(needs_input_grad, 1.0) };
        gate + self.output.flops(needs_input_grad || self.gate.is_trained(), 1.0)
    }

    fn takes(&self) -> Vec<Crossing> {
        vec![Crossing::new(Carried::TableRows, self.all)]
    }

    fn buffers(&self, workspace: &mut Workspace) -> PerLayerGateBuffers {
        let width = self.columns.len();
        let [gate_linear, output_linear] = Linear::buffers([&self.gate, &self.output], workspace);
        PerLayerGateBuffers {
            gate: workspace.saved(width),
            part: workspace.saved(width),
            gated: workspace.scratch(width),
            d_gated: workspace.scratch(width),
            gate_linear,
            output_linear,
        }
    }

    fn forward(
        &self,
        ops: &mut Ops,
        b: PerLayerGateBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        self.gate.forward(ops, b.gate_linear, Destination::set(b.gate), input)?;
        ops.run(Op::Scale { out: b.part, x: self.part(ops), factor: FRAC_1_SQRT_2, write: Set })?;
        ops.run(Self::activate(b))?;
        self.output.forward_or_save(ops, b.output_linear, output, b.gated)
    }

    fn backward(
        &self,
        ops: &mut Ops,
        b: PerLayerGateBuffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        let PerLayerGateBuffers { gate, part, d_gated, .. } = b;
        ops.run(Self::activate(b))?;
        self.output.backward(
            ops,
            b.output_linear,
            Some(Destination::set(d_gated)),
            d_output,
            b.gated,
        )?;
        ops.run(Op::GluBackward {
            gate,
            up: part,
            dy: d_gated,
            activation: GeluTanh,
            peaks: None,
        })?;
        ops.run(Op::Scale { out: self.part(ops), x: part, factor: FRAC_1_SQRT_2, write: Set })?;
        self.gate.backward(ops, b.gate_linear, d_input, gate, input)
    }
}

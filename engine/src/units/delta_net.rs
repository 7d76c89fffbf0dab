//! Gated DeltaNet: `output(norm(delta_rule(q, k, v)) · activation(z))`. Queries, keys and values come from one
//! matmul through a short causal convolution, and the queries and keys are scaled to length 1.

use rpipe_devices::{
    BumpAllocator, DELTA_CHUNK, DType, DeltaHeadSizes, DeltaRuleGradients, DeltaRuleOperands,
    Matrix, Op, Region,
};

use super::activation::Activation;
use super::build::Build;
use super::convolution::{ConvHistory, ShortConv};
use super::decoding::Decoding;
use super::linear::{Linear, LinearBuffers};
use super::modules::Modules;
use super::norm::{Norm, WeightlessNorm};
use super::residual::{Connection, Position, Residual, Sublayer};
use super::weights::UnitWeights;
use crate::arch::DeltaNet;
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::tensors::Place;

pub(crate) struct GatedDeltaNet {
    shape: DeltaNet,
    qkv_z: Linear,
    /// The rule's `b`, and then its `a`.
    gates: Linear,
    convolution: ShortConv,
    a_log: Place,
    dt_bias: Place,
    norm: Norm,
    output: Linear,
}

/// What is cheap to compute again is scratch, not saved.
#[derive(Clone, Copy)]
pub(crate) struct DeltaNetBuffers {
    /// The outputs of `qkv_z` and of `gates`. The backward pass turns both into their gradients.
    projected: Matrix,
    gates: Matrix,
    convolved: Matrix,
    /// Its gradient; while text is generated, its input with the earlier tokens in front.
    conv_spare: Matrix,
    /// The queries and keys at length 1.
    unit_qk: Matrix,
    d_unit_qk: Matrix,
    /// The weight of the norm that makes those.
    zeros: Matrix,
    /// The rule's output, and what it saves.
    recalled: Matrix,
    inverses: Matrix,
    updates: Matrix,
    states: Matrix,
    /// The backward pass turns it into its gradient.
    normed: Matrix,
    /// The input of `output`; later, the gradient of `recalled`.
    gated: Matrix,
    d_gated: Matrix,
    d_a_log: Matrix,
    d_states: Matrix,
    shares: Matrix,
    qkv_z_linear: LinearBuffers,
    gates_linear: LinearBuffers,
    output_linear: LinearBuffers,
    norm: Region,
}

/// What it keeps of a text's earlier tokens.
struct Recurrent {
    state: Matrix,
    history: Matrix,
}

/// The first and the second half of the columns.
fn halves(matrix: Matrix) -> (Matrix, Matrix) {
    let half = matrix.cols() / 2;
    (matrix.col_range(0..half), matrix.col_range(half..2 * half))
}

impl GatedDeltaNet {
    pub fn unit(build: &Build, position: Position, shape: DeltaNet) -> Residual<Self> {
        let Build { arch, method, .. } = *build;
        let names = &arch.names.delta_net;
        let named = |name| format!("{}.{name}", position.prefix);
        let heads = shape.value_heads;
        let mut weights = UnitWeights::new(method);
        let connection = Connection::new(&mut weights, arch, position, arch.names.mixer_norms);
        let norm =
            Norm::new(&mut weights, arch, &named(names.norm), shape.sizes.value_dim).uncentred();
        let convolution =
            ShortConv::new(&mut weights, &named(names.convolution), shape.conv_width(), 1);
        let a_log = weights.base().any(&named(names.a_log), &[heads]);
        let dt_bias = weights.base().any(&named(names.dt_bias), &[heads]);
        let qkv_z = [(named(names.qkv), shape.conv_width()), (named(names.z), shape.value_width())];
        let gates = [(named(names.b), heads), (named(names.a), heads)];
        let output = [(named(names.output), arch.hidden)];
        let modules = [
            Modules::named(build, &qkv_z, arch.hidden, false),
            Modules::named(build, &gates, arch.hidden, false).never_packed(),
            Modules::named(build, &output, shape.value_width(), false),
        ];
        let [qkv_z, gates, output] = Linear::array(&mut weights, build, modules);
        connection.around(
            Self { shape, qkv_z, gates, convolution, a_log, dt_bias, norm, output },
            weights,
        )
    }

    fn qkv(&self, b: DeltaNetBuffers) -> Matrix {
        b.projected.col_range(0..self.shape.conv_width())
    }

    fn z(&self, b: DeltaNetBuffers) -> Matrix {
        b.projected.col_range(self.shape.conv_width()..b.projected.cols())
    }

    fn qk_of(&self, qkv: Matrix) -> Matrix {
        qkv.col_range(0..2 * self.shape.key_width())
    }

    fn v_of(&self, qkv: Matrix) -> Matrix {
        qkv.col_range(2 * self.shape.key_width()..qkv.cols())
    }

    /// `1 / √key_dim`.
    fn inverse_root(&self) -> f32 {
        (self.shape.sizes.key_dim as f32).sqrt().recip()
    }

    /// The norm that gives each head length 1.
    fn unit_length(&self) -> WeightlessNorm {
        let epsilon = DeltaNet::LENGTH_EPSILON / self.shape.sizes.key_dim as f32;
        WeightlessNorm { factor: self.inverse_root(), epsilon }
    }

    fn project(&self, ops: &mut Ops, b: DeltaNetBuffers, input: Activation) -> Result<()> {
        self.qkv_z.forward(ops, b.qkv_z_linear, Destination::set(b.projected), input)?;
        self.gates.forward(ops, b.gates_linear, Destination::set(b.gates), input)
    }

    /// Fills `convolved` and `unit_qk`, and gives the rule's operands.
    fn convolve(&self, ops: &mut Ops, b: DeltaNetBuffers) -> Result<DeltaRuleOperands> {
        self.convolution.forward(ops, b.convolved, self.qkv(b))?;
        self.rule(ops, b)
    }

    /// The same, given `convolved`.
    fn rule(&self, ops: &mut Ops, b: DeltaNetBuffers) -> Result<DeltaRuleOperands> {
        self.unit_length().forward(ops, b.zeros, b.unit_qk, self.qk_of(b.convolved))?;
        let (q, k) = halves(b.unit_qk);
        let (beta_gate, decay_gate) = halves(b.gates);
        Ok(DeltaRuleOperands {
            out: b.recalled,
            q,
            k,
            v: self.v_of(b.convolved),
            a: decay_gate,
            b: beta_gate,
            a_log: ops.weight(self.a_log),
            dt_bias: ops.weight(self.dt_bias),
            inverses: b.inverses,
            updates: b.updates,
            states: b.states,
            carried: None,
            bounds: ops.batch.bounds,
            scale: self.inverse_root(),
        })
    }

    /// Fills `normed` and `gated` from `recalled`.
    fn gate(&self, ops: &mut Ops, b: DeltaNetBuffers) -> Result<()> {
        self.norm.forward(ops, b.normed, b.recalled)?;
        ops.run(Op::Glu {
            out: b.gated,
            gate: self.z(b),
            up: b.normed,
            activation: self.shape.activation,
            peaks: None,
        })
    }

    /// From the gradient of the rule's output, which is in `gated`, to those of both projections.
    fn mix_backward(&self, ops: &mut Ops, b: DeltaNetBuffers) -> Result<()> {
        let forward = self.convolve(ops, b)?;
        let d_convolved = b.conv_spare.row_range(0..b.convolved.rows());
        let (dq, dk) = halves(b.d_unit_qk);
        let gradients = DeltaRuleGradients {
            d_out: b.gated,
            dq,
            dk,
            dv: self.v_of(d_convolved),
            d_a_log: b.d_a_log,
            d_states: b.d_states,
            shares: b.shares,
        };
        ops.run(Op::DeltaRuleBackward { forward, gradients })?;
        if self.a_log.trained {
            ops.run(Op::SumRows { out: ops.gradient(self.a_log)?, x: b.d_a_log })?;
            ops.run(Op::SumRows { out: ops.gradient(self.dt_bias)?, x: forward.a })?;
        }
        let d_qk = Destination::set(self.qk_of(d_convolved));
        self.unit_length().backward(ops, b.zeros, d_qk, b.d_unit_qk, self.qk_of(b.convolved))?;
        self.convolution.backward(ops, self.qkv(b), d_convolved)
    }

    fn recurrent(&self, allocator: &mut BumpAllocator, dtype: DType) -> Recurrent {
        Recurrent {
            state: allocator.matrix(self.shape.value_width(), self.shape.sizes.key_dim, DType::F32),
            history: allocator.matrix(self.convolution.history(), self.shape.conv_width(), dtype),
        }
    }
}

impl Sublayer for GatedDeltaNet {
    type Buffers = DeltaNetBuffers;

    fn first_linear(&self) -> &Linear {
        &self.qkv_z
    }

    fn reads_input(&self) -> bool {
        self.qkv_z.is_trained() || self.gates.is_trained()
    }

    fn flops(&self, needs_input_grad: bool, _: f64, fast: f64) -> Flops {
        let sizes = self.shape.sizes;
        let heads = self.shape.value_heads as f64;
        let needs_inner_grad = needs_input_grad || self.reads_input();
        let backward = if needs_inner_grad { heads * sizes.backward_flops() } else { 0.0 };
        let rule = Flops { forward: heads * sizes.forward_flops(), backward, ..Flops::default() };
        let inputs =
            self.qkv_z.flops(needs_input_grad, fast) + self.gates.flops(needs_input_grad, 1.0);
        Flops { output: 0.0, ..inputs } + rule + self.output.flops(needs_inner_grad, fast)
    }

    fn buffers(&self, workspace: &mut Workspace) -> DeltaNetBuffers {
        let Workspace { tokens, dtype, .. } = *workspace;
        let DeltaNet { key_heads, value_heads, sizes: DeltaHeadSizes { key_dim, .. }, .. } =
            self.shape;
        let values = self.shape.value_width();
        let qk = 2 * self.shape.key_width();
        let state_rows = DeltaRuleOperands::state_slots(tokens) * values;
        let [qkv_z_linear, gates_linear, output_linear] =
            Linear::buffers([&self.qkv_z, &self.gates, &self.output], workspace);
        DeltaNetBuffers {
            projected: workspace.saved(self.qkv_z.outputs()),
            gates: workspace.saved(self.gates.outputs()),
            convolved: workspace.scratch(qk + values),
            conv_spare: workspace.scratch.matrix(
                self.convolution.history() + tokens,
                qk + values,
                dtype,
            ),
            unit_qk: workspace.scratch(qk),
            d_unit_qk: workspace.scratch(qk),
            zeros: workspace.scratch.matrix(1, key_dim, dtype),
            recalled: workspace.saved(values),
            inverses: workspace.saved(value_heads * DELTA_CHUNK),
            updates: workspace.saved(values),
            states: workspace.saved.matrix(state_rows, key_dim, dtype),
            normed: workspace.scratch(values),
            gated: workspace.scratch(values),
            d_gated: workspace.scratch(values),
            d_a_log: workspace.scratch(value_heads),
            d_states: workspace.scratch.matrix(state_rows, key_dim, dtype),
            shares: workspace.scratch(2 * (value_heads - key_heads) * key_dim),
            qkv_z_linear,
            gates_linear,
            output_linear,
            norm: workspace.norm_scratch(value_heads),
        }
    }

    fn forward(
        &self,
        ops: &mut Ops,
        b: DeltaNetBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        self.project(ops, b, input)?;
        let rule = self.convolve(ops, b)?;
        ops.run(Op::DeltaRule(rule))?;
        self.gate(ops, b)?;
        self.output.forward_or_save(ops, b.output_linear, output, b.gated)
    }

    fn backward(
        &self,
        ops: &mut Ops,
        b: DeltaNetBuffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        let needs_inner_grad = d_input.is_some() || self.reads_input();
        self.gate(ops, b)?;
        let d_gated = needs_inner_grad.then_some(Destination::set(b.d_gated));
        self.output.backward(ops, b.output_linear, d_gated, d_output, b.gated)?;
        if !needs_inner_grad {
            return Ok(());
        }
        ops.run(Op::GluBackward {
            gate: self.z(b),
            up: b.normed,
            dy: b.d_gated,
            activation: self.shape.activation,
            peaks: None,
        })?;
        self.norm.backward(ops, b.norm, Destination::set(b.gated), b.normed, b.recalled)?;
        self.mix_backward(ops, b)?;
        self.qkv_z.backward(ops, b.qkv_z_linear, d_input, b.projected, input)?;
        let more = d_input.map(|it| Destination::add(it.matrix));
        self.gates.backward(ops, b.gates_linear, more, b.gates, input)
    }

    fn state_bytes(&self, dtype: DType, _: usize) -> usize {
        BumpAllocator::measure(|allocator| self.recurrent(allocator, dtype))
    }

    fn decode(
        &self,
        ops: &mut Ops,
        b: DeltaNetBuffers,
        output: Option<Destination>,
        input: Activation,
        decoding: Decoding,
    ) -> Result<()> {
        let kept = |state| self.recurrent(&mut BumpAllocator::new(state), b.projected.dtype());
        self.project(ops, b, input)?;
        for text in decoding.texts() {
            let earlier = ConvHistory { history: kept(text.state).history, window: b.conv_spare };
            self.convolution.decode(ops, b.convolved, self.qkv(b), &text, earlier)?;
        }
        decoding.clear_padding(ops, b.convolved)?;
        let rule = self.rule(ops, b)?;
        for text in decoding.texts() {
            let state = kept(text.state).state;
            if text.is_new() {
                ops.run(Op::Zero { out: state })?;
            }
            ops.run(Op::DeltaRule(rule.continuing(text.rows, state)))?;
        }
        decoding.clear_padding(ops, b.recalled)?;
        self.gate(ops, b)?;
        self.output.forward_or_save(ops, b.output_linear, output, b.gated)
    }
}

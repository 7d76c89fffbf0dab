//! A layer's second half: `x += down(silu(gate(norm(x))) · up(norm(x)))`.

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{Matrix, Op, Precision, Region};

use super::linear::{Linear, LinearBuffers, Modules};
use super::norm::Norm;
use crate::unit::{Below, Flops, Goal, Ops, Room, Unit, UnitWeights};
use crate::{Method, ModelConfig, Result};

pub(super) struct Mlp {
    weights: UnitWeights,
    norm: Norm,
    gate_up: Linear,
    down: Linear,
    below: Below,
}

/// What is cheap to compute again is scratch, not saved.
struct Buffers {
    input: Matrix,
    /// `[tokens, 2 · inner]`, and its two halves. The backward pass turns it into its gradient.
    gate_up: Matrix,
    gate: Matrix,
    up: Matrix,
    normed: Matrix,
    d_normed: Matrix,
    inner: Matrix,
    d_inner: Matrix,
    first: LinearBuffers,
    second: LinearBuffers,
    norm: Region,
}

impl Mlp {
    pub fn new(
        config: &ModelConfig,
        method: &Method,
        precision: Precision,
        layer: &str,
        below: Below,
    ) -> Self {
        let ModelConfig { hidden, inner, mlp_bias: has_bias, .. } = *config;
        let module = |name, outputs| (format!("{layer}.mlp.{name}"), outputs);
        let mut weights = UnitWeights::new(method);
        let norm =
            Norm::new(&mut weights, config, &format!("{layer}.post_attention_layernorm"), hidden);
        let (gate_up, down) =
            ([module("gate_proj", inner), module("up_proj", inner)], [module("down_proj", hidden)]);
        let modules = [
            Modules { outputs: &gate_up, inputs: hidden, has_bias },
            Modules { outputs: &down, inputs: inner, has_bias },
        ];
        let [gate_up, down] = Linear::all(&mut weights, method, precision, modules);
        Self { weights, norm, gate_up, down, below }
    }

    /// Whether anything reads the gradient of `down`'s input, and of `gate_up`'s.
    fn wanted(&self) -> [bool; 2] {
        let input = self.below == Below::Trained;
        [input || self.gate_up.is_trained(), input]
    }

    fn buffers(&self, room: &mut Room) -> Buffers {
        let (hidden, inner) = (self.down.outputs(), self.down.inputs());
        let gate_up = room.saved(2 * inner);
        let [first, second] = Linear::buffers([&self.gate_up, &self.down], room);
        Buffers {
            input: room.saved(hidden),
            gate_up,
            gate: gate_up.col_range(0..inner),
            up: gate_up.col_range(inner..2 * inner),
            normed: room.scratch(hidden),
            d_normed: room.scratch(hidden),
            inner: room.scratch(inner),
            d_inner: room.scratch(inner),
            first,
            second,
            norm: room.norm_scratch(1),
        }
    }
}

impl Unit for Mlp {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, fast: f64) -> Flops {
        let [inner, input] = self.wanted();
        let (first, second) = (self.gate_up.flops(input, fast), self.down.flops(inner, fast));
        Flops {
            forward: first.forward + second.forward,
            backward: first.backward + second.backward,
            ..second
        }
    }

    fn reserve(&self, room: &mut Room) {
        self.buffers(room);
    }

    fn forward(&self, ops: &mut Ops, room: &mut Room, x: Matrix) -> Result<()> {
        let b = self.buffers(room);
        if ops.goal != Goal::Output {
            ops.run(Op::Copy { out: b.input, x })?;
        }
        self.norm.forward(ops, b.normed, x)?;
        self.gate_up.forward(ops, b.first, b.gate_up, Set, b.normed)?;
        if ops.goal != Goal::Saved || self.down.is_adapted() {
            ops.run(Op::SwiGlu { out: b.inner, gate: b.gate, up: b.up })?;
        }
        match ops.goal {
            Goal::Saved => self.down.save(ops, b.second, b.inner),
            _ => self.down.forward(ops, b.second, x, Add, b.inner),
        }
    }

    fn backward(&self, ops: &mut Ops, room: &mut Room, dx: Matrix) -> Result<()> {
        let (b, [inner, input]) = (self.buffers(room), self.wanted());
        if self.down.is_trained() {
            ops.run(Op::SwiGlu { out: b.inner, gate: b.gate, up: b.up })?;
        }
        self.down.backward(ops, b.second, inner.then_some(b.d_inner), dx, b.inner)?;
        if !inner {
            return Ok(());
        }
        ops.run(Op::SwiGluBackward { gate: b.gate, up: b.up, dy: b.d_inner })?;
        if self.gate_up.is_trained() {
            self.norm.forward(ops, b.normed, b.input)?;
        }
        self.gate_up.backward(ops, b.first, input.then_some(b.d_normed), b.gate_up, b.normed)?;
        if input { self.norm.backward(ops, b.norm, dx, Add, b.d_normed, b.input) } else { Ok(()) }
    }
}

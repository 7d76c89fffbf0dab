//! The mix of the streams that a sublayer or the head reads. With `n` streams, normed to `N`, it is the mean
//! of `sigmoid(up(silu(down(N) / n))) · N`, and the gates of the sublayer's output are `2 · sigmoid(inject(N) / n)`.

use rpipe_devices::{GateCurve, GateFunction, GroupOp, Matrix, Op, Region};

use super::inflow::{Inflow, InflowBuffers, StreamEntry};
use crate::arch::GatedStreams;
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Goal, Ops, Workspace};
use crate::units::build::Build;
use crate::units::linear::{Linear, LinearBuffers};
use crate::units::norm::Norm;
use crate::units::unit::{MemoryTraffic, Unit};
use crate::units::weights::UnitWeights;

pub(crate) struct StreamMix {
    weights: UnitWeights,
    entry: StreamEntry,
    norm: Norm,
    down: Linear,
    up: Linear,
    /// The head has none, as the streams end before it.
    inject: Option<Linear>,
    needs_input_grad: bool,
}

struct StreamMixBuffers {
    inflow: InflowBuffers,
    streams: Matrix,
    normed: Matrix,
    d_normed: Matrix,
    /// The outputs of `down`, `up` and `inject`. The backward pass turns them into their gradients.
    low: Matrix,
    mix_logits: Matrix,
    gate_logits: Matrix,
    /// The input of `up`.
    activated: Matrix,
    d_activated: Matrix,
    down: LinearBuffers,
    up: LinearBuffers,
    inject: Option<LinearBuffers>,
    norm: Region,
}

impl StreamMix {
    /// One for the head.
    pub fn new(
        build: &Build,
        module: &str,
        shape: GatedStreams,
        inflow: Inflow,
        needs_input_grad: bool,
    ) -> Self {
        let Build { arch, method, .. } = *build;
        let names = &arch.names.streams;
        let named = |name| format!("{module}.{name}");
        let entry = StreamEntry { inflow, count: shape.count, hidden: arch.hidden };
        let mut weights = UnitWeights::new(method);
        let norm = Norm::of_streams(&mut weights, arch, &named(names.norm), shape.count);
        let down = Linear::plain(&mut weights, build, named(names.down), entry.width(), shape.rank);
        let up = Linear::plain(&mut weights, build, named(names.up), shape.rank, entry.width());
        Self { weights, entry, norm, down, up, inject: None, needs_input_grad }
    }

    /// The same for a sublayer.
    pub fn with_gates(mut self, build: &Build, module: &str) -> Self {
        let module = format!("{module}.{}", build.arch.names.streams.inject);
        let entry = self.entry;
        self.inject =
            Some(Linear::plain(&mut self.weights, build, module, entry.width(), entry.count));
        self
    }

    fn linears(&self) -> impl Iterator<Item = &Linear> {
        [&self.down, &self.up].into_iter().chain(&self.inject)
    }

    fn curve(&self, function: GateFunction, outer: f32) -> GateCurve {
        GateCurve { function, inner: (self.entry.count as f32).recip(), outer }
    }

    fn low_curve(&self) -> GateCurve {
        self.curve(GateFunction::Silu, 1.0)
    }

    fn gate_curve(&self) -> GateCurve {
        self.curve(GateFunction::Sigmoid, 2.0)
    }

    fn buffers(&self, workspace: &mut Workspace) -> StreamMixBuffers {
        let width = self.entry.width();
        let rank = self.down.outputs();
        let [down, up] = Linear::buffers([&self.down, &self.up], workspace);
        StreamMixBuffers {
            inflow: self.entry.buffers(workspace),
            streams: workspace.saved(width),
            normed: workspace.scratch(width),
            d_normed: workspace.scratch(width),
            low: workspace.saved(rank),
            mix_logits: workspace.saved(width),
            gate_logits: workspace.saved(self.entry.count),
            activated: workspace.scratch(rank),
            d_activated: workspace.scratch(rank),
            down,
            up,
            inject: self.inject.as_ref().map(|it| Linear::buffers([it], workspace)[0]),
            norm: workspace.norm_scratch(1),
        }
    }
}

impl Unit for StreamMix {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        let each = self.linears().map(|linear| linear.flops(true, 1.0));
        Flops { output: 0.0, ..each.fold(Flops::default(), |sum, flops| sum + flops) }
    }

    /// Its matmuls are narrow, and every other operation reads all of the streams.
    fn traffic(&self) -> MemoryTraffic {
        let width = self.entry.width() as f64;
        MemoryTraffic { forward: 11.0 * width, backward: 17.0 * width }
    }

    fn takes(&self) -> Vec<Crossing> {
        self.entry.takes()
    }

    fn gives(&self) -> Vec<Crossing> {
        let gates = self.inject.as_ref().map(|_| self.entry.gate_crossing());
        self.entry.gives().into_iter().chain(gates).collect()
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let b = self.buffers(workspace);
        let streams = self.entry.forward(ops, b.inflow, x)?;
        ops.save(b.streams, streams)?;
        self.norm.forward(ops, b.normed, streams)?;
        self.down.forward(ops, b.down, Destination::set(b.low), b.normed)?;
        ops.run(Op::Curve { out: b.activated, x: b.low, curve: self.low_curve() })?;
        self.up.forward(ops, b.up, Destination::set(b.mix_logits), b.activated)?;
        if let Some((inject, buffers)) = self.inject.as_ref().zip(b.inject) {
            inject.forward(ops, buffers, Destination::set(b.gate_logits), b.normed)?;
            let out = self.entry.gates(ops);
            ops.run(Op::Curve { out, x: b.gate_logits, curve: self.gate_curve() })?;
        }
        if ops.goal == Goal::Saved {
            return Ok(());
        }
        ops.run(Op::Groups(GroupOp::GatedMean { out: x, x: b.normed, gates: b.mix_logits }))
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        if !self.needs_input_grad && !self.linears().any(Linear::is_trained) {
            return Ok(());
        }
        let b = self.buffers(workspace);
        let d_normed = Some(Destination::add(b.d_normed));
        self.norm.forward(ops, b.normed, b.streams)?;
        ops.run(Op::Groups(GroupOp::GatedMeanBackward {
            dx: b.d_normed,
            x: b.normed,
            gates: b.mix_logits,
            dy: dx,
        }))?;
        ops.run(Op::Curve { out: b.activated, x: b.low, curve: self.low_curve() })?;
        self.up.backward(
            ops,
            b.up,
            Some(Destination::set(b.d_activated)),
            b.mix_logits,
            b.activated,
        )?;
        ops.run(Op::CurveBackward { x: b.low, dy: b.d_activated, curve: self.low_curve() })?;
        self.down.backward(ops, b.down, d_normed, b.low, b.normed)?;
        let mut d_streams = Destination::set(ops.carry[Carried::Streams]);
        if let Some((inject, buffers)) = self.inject.as_ref().zip(b.inject) {
            let dy = self.entry.gates(ops);
            ops.run(Op::CurveBackward { x: b.gate_logits, dy, curve: self.gate_curve() })?;
            inject.backward(ops, buffers, d_normed, b.gate_logits, b.normed)?;
            d_streams = Destination::add(d_streams.matrix);
        }
        if !self.needs_input_grad {
            return Ok(());
        }
        self.norm.backward(ops, b.norm, d_streams, b.d_normed, b.streams)?;
        self.entry.backward(ops, b.inflow, dx)
    }
}

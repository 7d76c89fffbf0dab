//! Adds a token's n-gram embedding `e` to the streams `X`. Each stream gets `v + conv(norm(v))`, where `v` is
//! `value(e)` under a gate that is made of `norm(key(e)) · norm(X)`.

use std::ops::Range;

use rpipe_devices::Write::Set;
use rpipe_devices::{DType, GateCurve, GateFunction, GroupOp, Matrix, Op, Region};

use super::inflow::{Inflow, InflowBuffers, StreamEntry};
use crate::arch::GatedStreams;
use crate::arch::ngrams::Ngrams;
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::units::build::Build;
use crate::units::convolution::{ConvHistory, ShortConv};
use crate::units::decoding::Decoding;
use crate::units::linear::{Linear, LinearBuffers};
use crate::units::modules::Modules;
use crate::units::norm::Norm;
use crate::units::unit::{MemoryTraffic, Unit};
use crate::units::weights::UnitWeights;

pub(crate) struct NgramEmbedding {
    weights: UnitWeights,
    entry: StreamEntry,
    /// A key for each stream, and then one value.
    key_value: Linear,
    key_norm: Norm,
    query_norm: Norm,
    convolution_norm: Norm,
    convolution: ShortConv,
    /// Its layer's part of the rows that the host looks up.
    columns: Range<usize>,
    needs_input_grad: bool,
}

struct NgramBuffers {
    inflow: InflowBuffers,
    rows: Matrix,
    streams: Matrix,
    projected: Matrix,
    d_projected: Matrix,
    /// Normed. The backward pass turns each into the gradient of the other.
    keys: Matrix,
    queries: Matrix,
    /// The backward pass turns them into their gradient.
    scores: Matrix,
    gates: Matrix,
    d_gates: Matrix,
    gated: Matrix,
    /// The convolution's input, with room for earlier tokens in front.
    window: Matrix,
    /// Its output; going back, the gradient of that, and then that of `gated`.
    spare: Matrix,
    linear: LinearBuffers,
    norm: Region,
}

impl NgramEmbedding {
    /// That of the layer of this `index`.
    pub fn new(
        build: &Build,
        index: usize,
        (shape, ngrams): (GatedStreams, Ngrams),
        inflow: Inflow,
        needs_input_grad: bool,
    ) -> Self {
        let Build { arch, method, .. } = *build;
        let names = &arch.names.ngrams;
        let named = |name| format!("{}.{name}", arch.names.layer(index));
        let entry = StreamEntry { inflow, count: shape.count, hidden: arch.hidden };
        let mut weights = UnitWeights::new(method);
        let mut norm = |name| Norm::of_streams(&mut weights, arch, &named(name), shape.count);
        let key_norm = norm(names.key_norm);
        let query_norm = norm(names.query_norm);
        let convolution_norm = norm(names.convolution_norm);
        let convolution =
            ShortConv::new(&mut weights, &named(names.convolution), entry.width(), ngrams.size);
        let outputs = [(named(names.key), entry.width()), (named(names.value), arch.hidden)];
        let modules = Modules::named(build, &outputs, ngrams.width, false).never_packed();
        let [key_value] = Linear::array(&mut weights, build, [modules]);
        let earlier = arch.layers[..index].iter().filter(|layer| layer.has_ngrams).count();
        Self {
            weights,
            entry,
            key_value,
            key_norm,
            query_norm,
            convolution_norm,
            convolution,
            columns: earlier * ngrams.width..(earlier + 1) * ngrams.width,
            needs_input_grad,
        }
    }

    fn buffers(&self, workspace: &mut Workspace) -> NgramBuffers {
        let Workspace { tokens, dtype, .. } = *workspace;
        let width = self.entry.width();
        let count = self.entry.count;
        let [linear] = Linear::buffers([&self.key_value], workspace);
        NgramBuffers {
            inflow: self.entry.buffers(workspace),
            rows: workspace.saved(self.columns.len()),
            streams: workspace.saved(width),
            projected: workspace.saved(self.key_value.outputs()),
            d_projected: workspace.scratch(self.key_value.outputs()),
            keys: workspace.scratch(width),
            queries: workspace.scratch(width),
            scores: workspace.scratch(count),
            gates: workspace.scratch(count),
            d_gates: workspace.scratch(count),
            gated: workspace.scratch(width),
            window: workspace.scratch.matrix(self.convolution.history() + tokens, width, dtype),
            spare: workspace.scratch(width),
            linear,
            norm: workspace.norm_scratch(1),
        }
    }

    fn keys_of(&self, projected: Matrix) -> Matrix {
        projected.col_range(0..self.entry.width())
    }

    fn value_of(&self, projected: Matrix) -> Matrix {
        projected.col_range(self.entry.width()..projected.cols())
    }

    fn curve(&self) -> GateCurve {
        let inner = (self.entry.hidden as f32).sqrt().recip();
        GateCurve { function: GateFunction::SigmoidOfRoot, inner, outer: 1.0 }
    }

    /// From `projected` to the convolution's input, which it gives.
    fn gate(&self, ops: &mut Ops, b: &NgramBuffers, streams: Matrix) -> Result<Matrix> {
        self.key_norm.forward(ops, b.keys, self.keys_of(b.projected))?;
        self.query_norm.forward(ops, b.queries, streams)?;
        ops.run(Op::Groups(GroupOp::Dots { out: b.scores, a: b.keys, b: b.queries }))?;
        ops.run(Op::Curve { out: b.gates, x: b.scores, curve: self.curve() })?;
        let x = self.value_of(b.projected);
        ops.run(Op::Groups(GroupOp::Multiply { out: b.gated, x, factors: b.gates, write: Set }))?;
        let normed = b.window.row_range(self.convolution.history()..b.window.rows());
        self.convolution_norm.forward(ops, normed, b.gated).map(|()| normed)
    }

    /// The forward pass, which may be for texts that are being generated.
    fn add(
        &self,
        ops: &mut Ops,
        b: &NgramBuffers,
        x: Matrix,
        decoding: Option<Decoding>,
    ) -> Result<()> {
        let streams = self.entry.forward(ops, b.inflow, x)?;
        let rows = ops.carry[Carried::TableRows].col_range(self.columns.clone());
        ops.save(b.streams, streams)?;
        ops.save(b.rows, rows)?;
        self.key_value.forward(ops, b.linear, Destination::set(b.projected), rows)?;
        let input = self.gate(ops, b, streams)?;
        match decoding {
            None => self.convolution.forward(ops, b.spare, input)?,
            Some(decoding) => self.convolve_texts(ops, b, input, decoding)?,
        }
        ops.put(Destination::add(b.spare), b.gated)?;
        ops.put(Destination::add(streams), b.spare)
    }

    /// Into `spare`. `input` is in `window`, so it moves to where the keys were.
    fn convolve_texts(
        &self,
        ops: &mut Ops,
        b: &NgramBuffers,
        input: Matrix,
        decoding: Decoding,
    ) -> Result<()> {
        ops.run(Op::Copy { out: b.keys, x: input })?;
        for text in decoding.texts() {
            let history =
                text.state.matrix(self.convolution.history(), input.cols(), input.dtype());
            let earlier = ConvHistory { history, window: b.window };
            self.convolution.decode(ops, b.spare, b.keys, &text, earlier)?;
        }
        decoding.clear_padding(ops, b.spare)
    }
}

impl Unit for NgramEmbedding {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        Flops { output: 0.0, ..self.key_value.flops(false, 1.0) }
    }

    fn traffic(&self) -> MemoryTraffic {
        let width = self.entry.width() as f64;
        MemoryTraffic { forward: 21.0 * width, backward: 36.0 * width }
    }

    fn takes(&self) -> Vec<Crossing> {
        let mut taken = self.entry.takes();
        taken.push(Crossing::new(Carried::TableRows, self.columns.end));
        taken
    }

    fn gives(&self) -> Vec<Crossing> {
        self.entry.gives()
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        self.add(ops, &self.buffers(workspace), x, None)
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        if !self.needs_input_grad && !self.key_value.is_trained() {
            return Ok(());
        }
        let b = &self.buffers(workspace);
        let d_streams = ops.carry[Carried::Streams];
        let normed = self.gate(ops, b, b.streams)?;
        ops.run(Op::Copy { out: b.spare, x: d_streams })?;
        self.convolution.backward(ops, normed, b.spare)?;
        ops.run(Op::Copy { out: b.spare, x: d_streams })?;
        self.convolution_norm.backward(ops, b.norm, Destination::add(b.spare), normed, b.gated)?;

        let d_value = self.value_of(b.d_projected);
        ops.run(Op::Groups(GroupOp::Sum { out: d_value, x: b.spare, factors: Some(b.gates) }))?;
        let value = self.value_of(b.projected);
        ops.run(Op::Groups(GroupOp::Dots { out: b.d_gates, a: b.spare, b: value }))?;
        ops.run(Op::CurveBackward { x: b.scores, dy: b.d_gates, curve: self.curve() })?;
        for x in [b.keys, b.queries] {
            ops.run(Op::Groups(GroupOp::Multiply { out: x, x, factors: b.scores, write: Set }))?;
        }
        let d_keys = Destination::set(self.keys_of(b.d_projected));
        self.key_norm.backward(ops, b.norm, d_keys, b.queries, self.keys_of(b.projected))?;
        self.key_value.backward(ops, b.linear, None, b.d_projected, b.rows)?;
        if !self.needs_input_grad {
            return Ok(());
        }
        self.query_norm.backward(ops, b.norm, Destination::add(d_streams), b.keys, b.streams)?;
        self.entry.backward(ops, b.inflow, dx)
    }

    fn state_bytes(&self, dtype: DType, _: usize) -> usize {
        self.convolution.history() * self.entry.width() * dtype.size()
    }

    fn decode(
        &self,
        ops: &mut Ops,
        workspace: &mut Workspace,
        x: Matrix,
        decoding: Decoding,
    ) -> Result<()> {
        self.add(ops, &self.buffers(workspace), x, Some(decoding))
    }
}

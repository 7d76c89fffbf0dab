//! Self-attention: `output(attend(rope(q), rope(k), v))`, with q, k and v from one matmul.

use std::ops::Range;

use rpipe_devices::{AttentionOperands, DType, Matrix, Op, Region, Rotation, Write};

use super::activation::Activation;
use super::attention_gate::AttentionGate;
use super::build::Build;
use super::decoding::Decoding;
use super::indexer::{Indexer, IndexerBuffers};
use super::linear::{Linear, LinearBuffers};
use super::modules::{Modules, fused_parts};
use super::norm::{Norm, WeightlessNorm};
use super::residual::{Connection, Position, Residual, Sublayer};
use super::shared_kv::SharedKv;
use super::weights::UnitWeights;
use crate::arch::{Attention, AttentionValues, QkNorm};
use crate::border::Crossing;
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::tensors::Place;

pub(crate) struct SelfAttention {
    qkv: Linear,
    /// The norms of the queries and of the keys, with the columns that they apply to.
    qk_norms: Vec<(Norm, Range<usize>)>,
    /// That of the values, with the columns of the projection that it reads.
    value_norm: Option<(WeightlessNorm, Range<usize>)>,
    shared: Option<SharedKv>,
    indexer: Option<Indexer>,
    /// A score for each head, beside those of the keys.
    sinks: Option<Place>,
    output: Linear,
    columns: Qkv<Range<usize>>,
    /// How many of those, from the first on, it projects itself, and how many are normed or rotated.
    projected: usize,
    prepared: usize,
    /// Its columns of the micro-batch's angles, if it has RoPE.
    angles: Option<Range<usize>>,
    /// Those of the queries, if they have a RoPE of their own.
    query_angles: Option<Range<usize>>,
    head_dim: usize,
    scale: f32,
    window: Option<usize>,
    has_gate: bool,
}

#[derive(Clone)]
struct Qkv<T> {
    q: T,
    k: T,
    v: T,
}

#[derive(Clone, Copy)]
pub(crate) struct AttentionBuffers {
    qkv: Matrix,
    d_qkv: Matrix,
    /// Queries, keys and any normed values, as attention sees them. Without norms, it is within `qkv`.
    rotated: Matrix,
    d_rotated: Matrix,
    /// With `lse`, the saved attention output.
    attended: Matrix,
    d_attended: Matrix,
    lse: Matrix,
    delta: Matrix,
    qkv_linear: LinearBuffers,
    output_linear: LinearBuffers,
    norm: Region,
    /// The weight of the values' norm.
    zeros: Matrix,
    gate: Option<AttentionGate>,
    indexer: Option<IndexerBuffers>,
}

impl SelfAttention {
    pub fn unit(build: &Build, position: Position, attention: &Attention) -> Residual<Self> {
        let Build { arch, method, .. } = *build;
        let Attention { head_dim, scale, window, has_gate, .. } = *attention;
        let names = &arch.names.attention;
        let named = |name| format!("{}.{name}", position.prefix);
        let wide = attention.query_width();
        let narrow = attention.kv_width();
        let columns =
            Qkv { q: 0..wide, k: wide..wide + narrow, v: wide + narrow..wide + 2 * narrow };

        let mut weights = UnitWeights::new(method);
        let mut widths = attention.projected_widths();
        let mut qk_norms = Vec::new();
        let normed = [(names.q_norm, &columns.q), (names.k_norm, &columns.k)];
        for (name, columns) in normed.into_iter().take(widths.len()) {
            let size = match attention.qk_norm {
                QkNorm::None => continue,
                QkNorm::EachHead => head_dim,
                QkNorm::WholeProjection => columns.len(),
            };
            qk_norms.push((Norm::new(&mut weights, arch, &named(name), size), columns.clone()));
        }
        let connection = Connection::new(&mut weights, arch, position, arch.names.mixer_norms);
        let sinks = [(named(names.sinks).into(), attention.heads)];
        let sinks = attention.has_sinks.then(|| weights.base().vectors(sinks, None));
        let angles = attention.rope.as_ref().map(|rope| build.ropes.columns(rope));
        let indexer = (attention.indexer.zip(angles.clone())).map(|(shape, angles)| {
            Indexer::new(&mut weights, build, position.prefix, shape, angles)
        });
        let value_source = match attention.values {
            AttentionValues::Projected => None,
            AttentionValues::Normed => Some(columns.v.clone()),
            AttentionValues::NormedKeys => Some(columns.k.clone()),
        };
        let prepared = if value_source.is_some() { columns.v.end } else { columns.k.end };
        let weightless = WeightlessNorm { factor: 1.0, epsilon: arch.norm_epsilon };
        let value_norm = value_source.filter(|_| !attention.reuses_kv()).map(|it| (weightless, it));
        if has_gate {
            widths[0] *= 2;
        }
        let qkv = fused_parts(position.prefix, names.qkv, &widths);
        let output = [(named(names.output), arch.hidden)];
        let modules = [
            Modules::named(build, &qkv, arch.hidden, attention.has_qkv_bias),
            Modules::named(build, &output, wide, attention.has_output_bias),
        ];
        let [qkv, output] = Linear::array(&mut weights, build, modules);
        let query_rope = attention.rope.as_ref().and_then(|rope| rope.of_queries());
        let query_angles = query_rope.map(|rope| build.ropes.columns(rope));
        connection.around(
            Self {
                qkv,
                qk_norms,
                value_norm,
                shared: SharedKv::of(attention),
                indexer,
                sinks,
                output,
                columns,
                projected: attention.qkv_width(),
                prepared,
                angles,
                query_angles,
                head_dim,
                scale,
                window,
                has_gate,
            },
            weights,
        )
    }

    /// Fills `qkv` and `rotated`.
    fn project(&self, ops: &mut Ops, b: AttentionBuffers, input: Activation) -> Result<()> {
        let projected = b.gate.map_or(b.qkv, |gate| gate.projected);
        self.qkv.forward(ops, b.qkv_linear, Destination::set(projected), input)?;
        b.gate.map_or(Ok(()), |gate| gate.split(ops, b.qkv))?;
        for (norm, cols) in &self.qk_norms {
            norm.forward(ops, b.rotated.col_range(cols.clone()), b.qkv.col_range(cols.clone()))?;
        }
        if let Some((norm, cols)) = self.value_norm.clone() {
            norm.forward(ops, b.zeros, self.split(b.rotated, b.qkv).v, b.qkv.col_range(cols))?;
        }
        self.rotate(ops, b.rotated, Rotation::Forward)?;
        self.shared.map_or(Ok(()), |shared| shared.forward(ops, b.rotated))
    }

    /// From `d_rotated` to `d_qkv`.
    fn project_backward(&self, ops: &mut Ops, b: AttentionBuffers) -> Result<()> {
        self.shared.map_or(Ok(()), |shared| shared.backward(ops, b.d_rotated))?;
        self.rotate(ops, b.d_rotated, Rotation::Back)?;
        for (norm, cols) in &self.qk_norms {
            let own = |matrix: Matrix| matrix.col_range(cols.clone());
            norm.backward(
                ops,
                b.norm,
                Destination::set(own(b.d_qkv)),
                own(b.d_rotated),
                own(b.qkv),
            )?;
        }
        let Some((norm, cols)) = self.value_norm.clone() else { return Ok(()) };
        let write = if cols == self.columns.k { Write::Add } else { Write::Set };
        let dx = Destination { matrix: b.d_qkv.col_range(cols.clone()), write };
        norm.backward(ops, b.zeros, dx, self.split(b.d_rotated, b.d_qkv).v, b.qkv.col_range(cols))
    }

    /// Rotates the queries, and the keys if they are its own.
    fn rotate(&self, ops: &mut Ops, x: Matrix, turn: Rotation) -> Result<()> {
        let Some(columns) = self.angles.clone() else { return Ok(()) };
        let x = x.col_range(0..self.columns.k.end.min(self.projected));
        let mut rope = |x, columns| {
            let angles = ops.batch.angles.col_range(columns);
            ops.run(Op::Rope { x, angles, head_dim: self.head_dim, turn })
        };
        let Some(of_queries) = self.query_angles.clone() else { return rope(x, columns) };
        rope(x.col_range(self.columns.q.clone()), of_queries)?;
        rope(x.col_range(self.columns.k.clone()), columns)
    }

    fn attend(&self, ops: &mut Ops, operands: AttentionOperands) -> Result<()> {
        ops.run(Op::Attention(operands))?;
        self.sink(ops, operands)
    }

    /// For one token of each text, whose key and value join the `cache` first.
    fn attend_in_cache(
        &self,
        ops: &mut Ops,
        newest: AttentionOperands,
        cache: Matrix,
    ) -> Result<()> {
        let (k, v) = keys_and_values(cache);
        let rows = ops.batch.cache_rows.col_range(2..3);
        ops.run(Op::Scatter { out: k, x: newest.k, rows })?;
        ops.run(Op::Scatter { out: v, x: newest.v, rows })?;
        let bounds = ops.batch.cache_rows.col_range(0..2);
        ops.run(Op::CachedAttention(AttentionOperands { k, v, bounds, ..newest }))
    }

    fn sink(&self, ops: &mut Ops, operands: AttentionOperands) -> Result<()> {
        let Some(sinks) = self.sinks else { return Ok(()) };
        ops.run(Op::Sink { out: operands.out, lse: operands.lse, sinks: ops.weight(sinks) })
    }

    /// The input of the output projection.
    fn gated(&self, ops: &mut Ops, b: AttentionBuffers) -> Result<Matrix> {
        let Some(gate) = b.gate else { return Ok(b.attended) };
        gate.forward(ops, b.attended).map(|()| gate.gated)
    }

    /// Queries and keys from `rotated`, and values from there too if they are normed.
    fn split(&self, rotated: Matrix, qkv: Matrix) -> Qkv<Matrix> {
        let Qkv { q, k, v } = self.columns.clone();
        let values = if self.prepared == v.end { rotated } else { qkv };
        Qkv { q: rotated.col_range(q), k: rotated.col_range(k), v: values.col_range(v) }
    }

    fn operands(&self, ops: &Ops, b: AttentionBuffers) -> AttentionOperands {
        let Qkv { q, k, v } = self.split(b.rotated, b.qkv);
        let Self { head_dim, scale, window, .. } = *self;
        AttentionOperands {
            out: b.attended,
            lse: b.lse,
            q,
            k,
            v,
            bounds: ops.batch.bounds,
            head_dim,
            scale,
            window,
            chosen: self.indexer(b).and_then(|(indexer, buffers)| indexer.chosen(ops, buffers)),
        }
    }

    fn indexer(&self, b: AttentionBuffers) -> Option<(&Indexer, IndexerBuffers)> {
        self.indexer.as_ref().zip(b.indexer)
    }
}

impl Sublayer for SelfAttention {
    type Buffers = AttentionBuffers;

    fn first_linear(&self) -> &Linear {
        &self.qkv
    }

    fn flops(&self, needs_input_grad: bool, row_length: f64, fast: f64) -> Flops {
        let seen = match &self.indexer {
            Some(indexer) => indexer.keys_seen(row_length),
            None => (row_length / 2.0).min(self.window.unwrap_or(usize::MAX) as f64),
        };
        let choosing = self.indexer.as_ref().map_or(0.0, |indexer| indexer.flops(row_length));
        let matmul = 2.0 * seen * self.output.inputs() as f64;
        let needs_qkv_grad = needs_input_grad || self.qkv.is_trained();
        let backward_matmul = if needs_qkv_grad { matmul } else { 0.0 };
        // Going back, a GPU finds the scores again in each of two passes, and both take their gradient.
        let attention = Flops {
            forward: 2.0 * matmul + choosing,
            backward: 7.0 * backward_matmul,
            output: 0.0,
            attention_output: 2.0 * matmul + choosing,
            repeated: 3.0 * backward_matmul,
        };
        let qkv = Flops { output: 0.0, ..self.qkv.flops(needs_input_grad, fast) };
        qkv + attention + self.output.flops(needs_qkv_grad, fast)
    }

    fn buffers(&self, workspace: &mut Workspace) -> AttentionBuffers {
        let wide = self.columns.q.len();
        let heads = wide / self.head_dim;
        let qk = 0..self.prepared;
        let qkv = workspace.saved(self.projected);
        let d_qkv = workspace.scratch(self.projected);
        let has_norms = !self.qk_norms.is_empty();
        let [qkv_linear, output_linear] = Linear::buffers([&self.qkv, &self.output], workspace);
        AttentionBuffers {
            qkv,
            d_qkv,
            rotated: if has_norms { workspace.saved(qk.len()) } else { qkv.col_range(qk.clone()) },
            d_rotated: if has_norms { workspace.scratch(qk.len()) } else { d_qkv.col_range(qk) },
            attended: workspace.attention_output(workspace.tokens, wide, workspace.dtype),
            d_attended: workspace.scratch(wide),
            lse: workspace.attention_output(heads, workspace.tokens, DType::F32),
            delta: workspace.scratch.matrix(heads, workspace.tokens, DType::F32),
            qkv_linear,
            output_linear,
            norm: workspace.norm_scratch(if has_norms { heads } else { 0 }),
            zeros: workspace.scratch.matrix(
                self.value_norm.iter().len(),
                self.head_dim,
                workspace.dtype,
            ),
            indexer: self.indexer.as_ref().map(|indexer| indexer.buffers(workspace)),
            gate: self
                .has_gate
                .then(|| AttentionGate::new(workspace, self.qkv.outputs(), wide, self.head_dim)),
        }
    }

    fn forward(
        &self,
        ops: &mut Ops,
        b: AttentionBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        self.project(ops, b, input)?;
        if !ops.has_attention_output {
            self.indexer(b).map_or(Ok(()), |(indexer, own)| indexer.forward(ops, own, input))?;
            self.attend(ops, self.operands(ops, b))?;
        }
        let gated = self.gated(ops, b)?;
        self.output.forward_or_save(ops, b.output_linear, output, gated)
    }

    fn backward(
        &self,
        ops: &mut Ops,
        b: AttentionBuffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        let needs_qkv_grad = d_input.is_some() || self.qkv.is_trained();
        let gated = if self.output.is_trained() { self.gated(ops, b)? } else { b.attended };
        let d_gated = Destination::set(b.gate.map_or(b.d_attended, |gate| gate.d_gated));
        self.output.backward(
            ops,
            b.output_linear,
            needs_qkv_grad.then_some(d_gated),
            d_output,
            gated,
        )?;
        if !needs_qkv_grad {
            return Ok(());
        }
        b.gate.map_or(Ok(()), |gate| gate.backward(ops, b.d_attended, b.attended))?;
        let forward = self.operands(ops, b);
        let Qkv { q: dq, k: dk, v: dv } = self.split(b.d_rotated, b.d_qkv);
        ops.run(Op::AttentionBackward {
            forward,
            d_out: b.d_attended,
            dq,
            dk,
            dv,
            delta: b.delta,
        })?;
        if let Some(sinks) = self.sinks.filter(|sinks| sinks.trained) {
            ops.run(Op::SinkBackward {
                d_sinks: ops.gradient(sinks)?,
                d_out: b.d_attended,
                out: b.attended,
                lse: b.lse,
                sinks: ops.weight(sinks),
            })?;
        }
        self.project_backward(ops, b)?;
        b.gate.map_or(Ok(()), |gate| gate.join(ops, b.d_qkv))?;
        let d_projected = b.gate.map_or(b.d_qkv, |gate| gate.projected);
        self.qkv.backward(ops, b.qkv_linear, d_input, d_projected, input)
    }

    fn takes(&self) -> Vec<Crossing> {
        Vec::from_iter(self.shared.and_then(SharedKv::taken))
    }

    fn gives(&self) -> Vec<Crossing> {
        Vec::from_iter(self.shared.and_then(SharedKv::given))
    }

    fn state_bytes(&self, dtype: DType, capacity: usize) -> usize {
        self.indexer.as_ref().map_or(0, |indexer| indexer.state_bytes(dtype, capacity))
    }

    fn cache_width(&self) -> usize {
        self.columns.k.len() + self.columns.v.len()
    }

    fn decode(
        &self,
        ops: &mut Ops,
        b: AttentionBuffers,
        output: Option<Destination>,
        input: Activation,
        decoding: Decoding,
    ) -> Result<()> {
        self.project(ops, b, input)?;
        let newest = AttentionOperands { chosen: None, ..self.operands(ops, b) };
        let is_step = decoding.batch.is_step;
        if is_step {
            self.attend_in_cache(ops, newest, decoding.caches.kv)?;
        }
        let indexer = self.indexer(b).filter(|(indexer, _)| indexer.may_be_needed(decoding));
        indexer.map_or(Ok(()), |(indexer, own)| indexer.project_queries(ops, own, input))?;
        for text in decoding.texts() {
            let (k, v) = keys_and_values(text.cache);
            for (all, new) in [(k, newest.k), (v, newest.v)].into_iter().filter(|_| !is_step) {
                ops.run(Op::Copy { out: all.row_range(text.newest()), x: text.of(new) })?;
            }
            let chosen = indexer.map_or(Ok(None), |(it, own)| it.decode(ops, own, &text))?;
            if !is_step || chosen.is_some() {
                let [out, q, bounds] = [newest.out, newest.q, newest.bounds].map(|it| text.of(it));
                let lse = newest.lse.col_range(text.rows);
                ops.run(Op::Attention(AttentionOperands {
                    out,
                    lse,
                    q,
                    k,
                    v,
                    bounds,
                    chosen,
                    ..newest
                }))?;
            }
        }
        self.sink(ops, newest)?;
        let gated = self.gated(ops, b)?;
        self.output.forward_or_save(ops, b.output_linear, output, gated)
    }
}

/// The two halves of a KV cache.
fn keys_and_values(cache: Matrix) -> (Matrix, Matrix) {
    let half = cache.cols() / 2;
    (cache.col_range(0..half), cache.col_range(half..2 * half))
}

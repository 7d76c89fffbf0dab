//! Projections of one input, run as one matmul, with any bias and any adapter.

use std::collections::BTreeMap;
use std::ops::Range;

use rpipe_devices::{Matrix, Op, Region};

use super::activation::Activation;
use super::build::Build;
use super::modules::Modules;
use super::projection::Projection;
use super::weights::UnitWeights;
use crate::adapters::dora::{Dora, DoraBuffers, DoraPass};
use crate::adapters::low_rank::{LowRank, LowRankBuffers};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};
use crate::tensors::{Form, Place};

pub(crate) struct Linear {
    /// Every projection's weight, stacked.
    pub projection: Projection,
    pub bias: Option<Place>,
    pub adapter: Option<LowRank>,
    dora: Option<Dora>,
}

#[derive(Clone, Copy)]
pub(crate) struct LinearBuffers {
    /// Scratch for weights that are unpacked, and for 8-bit factors.
    factors: Region,
    adapter: Option<LowRankBuffers>,
    dora: Option<DoraBuffers>,
}

impl LinearBuffers {
    /// Some of its rows, of which the first is that token's.
    pub fn part(self, rows: Range<usize>, first_token: usize) -> Self {
        let dora = self.dora.map(|it| it.part(rows.clone()));
        Self { adapter: self.adapter.map(|it| it.part(rows, first_token)), dora, ..self }
    }
}

impl Linear {
    /// All of a unit's, after its norms: whatever has 16 bits must come before what is packed.
    pub fn all(weights: &mut UnitWeights, build: &Build, mut all: Vec<Modules>) -> Vec<Self> {
        let mut bias = |it: &mut Modules| {
            (!it.biases.is_empty()).then(|| weights.base().vectors(it.biases.drain(..), None))
        };
        let biases = Vec::from_iter(all.iter_mut().map(&mut bias));
        let mut order = Vec::from_iter(all.into_iter().zip(biases).enumerate());
        order.sort_by_key(|(_, (modules, _))| modules.form != Form::Plain);
        let made = order
            .into_iter()
            .map(|(at, (modules, bias))| (at, Self::new(weights, build, modules, bias)));
        BTreeMap::from_iter(made).into_values().collect()
    }

    /// The same, of a known number.
    pub fn array<const N: usize>(
        weights: &mut UnitWeights,
        build: &Build,
        all: [Modules; N],
    ) -> [Self; N] {
        let mut all = Self::all(weights, build, all.into()).into_iter();
        std::array::from_fn(|_| all.next().expect("one is made of each"))
    }

    /// One module with no bias, which is never packed. It must come before the unit's others.
    pub fn plain(
        weights: &mut UnitWeights,
        build: &Build,
        module: String,
        inputs: usize,
        outputs: usize,
    ) -> Self {
        let modules = Modules::named(build, &[(module, outputs)], inputs, false);
        Self::new(weights, build, modules.never_packed(), None)
    }

    fn new(
        weights: &mut UnitWeights,
        build: &Build,
        mut modules: Modules,
        bias: Option<Place>,
    ) -> Self {
        let adapter = weights.adapt(build.method.lora(), &mut modules);
        let Modules { weights: parts, inputs, form, is_transposed, .. } = modules;
        let projection = Projection::new(weights.base(), parts, inputs, form, is_transposed);
        let is_dora = build.method.lora().is_some_and(|lora| lora.use_dora);
        let dora = (adapter.as_ref().filter(|_| is_dora))
            .map(|adapter| Dora::new(&mut weights.trained, adapter, projection.outputs()));
        Self { projection, bias, adapter, dora }
    }

    pub fn inputs(&self) -> usize {
        self.projection.inputs()
    }

    pub fn outputs(&self) -> usize {
        self.projection.outputs()
    }

    /// Whether any of its weights has a gradient, for which the backward pass reads the input.
    pub fn is_trained(&self) -> bool {
        self.projection.place.trained || self.is_adapted()
    }

    pub fn is_adapted(&self) -> bool {
        self.adapter.is_some()
    }

    /// For one token. Only [`Linear::save`] is no part of the output's.
    pub fn flops(&self, needs_input_grad: bool, fast: f64) -> Flops {
        let place = self.projection.place;
        let matmul = fast * place.flops();
        let d_weight = match place {
            Place { trained: false, .. } => 0.0,
            Place { form: Form::Fp8 | Form::Int8, .. } => matmul,
            _ => place.flops(),
        };
        let d_input = if needs_input_grad { matmul } else { 0.0 };
        let own = Flops {
            forward: matmul,
            backward: d_weight + d_input,
            output: matmul,
            ..Flops::default()
        };
        let all =
            own + self.adapter.as_ref().map(|it| it.flops(needs_input_grad)).unwrap_or_default();
        // DoRA's backward pass reads the output before it is scaled.
        if self.dora.is_some() { Flops { output: 0.0, ..all } } else { all }
    }

    /// A unit's projections run one after another, so they share the room for their factors.
    pub fn buffers<const N: usize>(
        all: [&Self; N],
        workspace: &mut Workspace,
    ) -> [LinearBuffers; N] {
        let bytes =
            all.map(|linear| linear.projection.scratch_bytes(workspace.tokens, workspace.dtype));
        let factors = workspace.scratch.region(bytes.into_iter().max().unwrap_or(0));
        all.map(|linear| LinearBuffers {
            factors,
            adapter: linear.adapter.as_ref().map(|it| it.buffers(workspace)),
            dora: linear.dora.as_ref().map(|it| it.buffers(workspace, linear.inputs())),
        })
    }

    /// Its input or its output's gradient, with peaks if it will round that to 8 bits.
    pub fn activation(&self, values: Matrix, workspace: &mut Workspace) -> Activation {
        match self.projection.place.form {
            Form::Fp8 => Activation::with_peaks(values, workspace),
            _ => values.into(),
        }
    }

    /// Under DoRA, what takes the place of the projection's and the adapter's own passes.
    fn dora(&self, ops: &mut Ops, all: LinearBuffers) -> Result<Option<DoraPass<'_>>> {
        let (Some(dora), Some(buffers), Some(low_rank), Some(low_buffers)) =
            (&self.dora, all.dora, &self.adapter, all.adapter)
        else {
            return Ok(None);
        };
        let weight = self.projection.widened(ops, all.factors)?;
        Ok(Some(DoraPass { dora, buffers, low_rank, low_buffers, weight }))
    }

    /// `y (+)= x·Wᵀ + bias`, and the adapter's output.
    pub fn forward(
        &self,
        ops: &mut Ops,
        buffers: LinearBuffers,
        y: Destination,
        x: impl Into<Activation>,
    ) -> Result<()> {
        let x = x.into();
        let more = Destination::add(y.matrix);
        match self.adapter.as_ref().zip(buffers.adapter) {
            _ if let Some(dora) = self.dora(ops, buffers)? => {
                dora.forward(ops, Some(y), x.values)?
            }
            None => self.projection.forward(ops, buffers.factors, y, x)?,
            // The LoRA matmuls are bound by memory, and the base matmul is not. So where they cover the
            // output they write it, and the base matmul accumulates into it.
            Some((adapter, low_rank)) if adapter.outputs() == self.outputs() => {
                adapter.forward(ops, low_rank, y, x.values)?;
                self.projection.forward(ops, buffers.factors, more, x)?;
            }
            Some((adapter, low_rank)) => {
                self.projection.forward(ops, buffers.factors, y, x)?;
                adapter.forward(ops, low_rank, more, x.values)?;
            }
        }
        let Some(bias) = self.bias else { return Ok(()) };
        ops.run(Op::AddBias { x: y.matrix, bias: ops.weight(bias) })
    }

    /// [`Linear::forward`] if there is a `y`, and otherwise [`Linear::save`].
    pub fn forward_or_save(
        &self,
        ops: &mut Ops,
        buffers: LinearBuffers,
        y: Option<Destination>,
        x: impl Into<Activation>,
    ) -> Result<()> {
        match y {
            Some(y) => self.forward(ops, buffers, y, x),
            None => self.save(ops, buffers, x.into().values),
        }
    }

    /// The part of the forward pass that the backward pass reads.
    pub fn save(&self, ops: &mut Ops, buffers: LinearBuffers, x: Matrix) -> Result<()> {
        if let Some(dora) = self.dora(ops, buffers)? {
            return dora.forward(ops, None, x);
        }
        let Some((adapter, low_rank)) = self.adapter.as_ref().zip(buffers.adapter) else {
            return Ok(());
        };
        adapter.project(ops, low_rank, x)
    }

    /// Writes `dx` if that is wanted, and adds to the gradients of what is trained.
    pub fn backward(
        &self,
        ops: &mut Ops,
        buffers: LinearBuffers,
        mut dx: Option<Destination>,
        dy: impl Into<Activation>,
        x: impl Into<Activation>,
    ) -> Result<()> {
        let dy = dy.into();
        let x = x.into();
        if let Some(dora) = self.dora(ops, buffers)? {
            return dora.backward(ops, dx, dy.values, x.values);
        }
        if let Some((adapter, low_rank)) = self.adapter.as_ref().zip(buffers.adapter) {
            adapter.backward(ops, low_rank, dx, dy.values, x.values)?;
            dx = dx.map(|dx| Destination::add(dx.matrix));
        }
        if let Some(bias) = self.bias.filter(|bias| bias.trained) {
            ops.run(Op::SumRows { out: ops.gradient(bias)?, x: dy.values })?;
        }
        self.projection.backward(ops, buffers.factors, dx, dy, x)
    }
}

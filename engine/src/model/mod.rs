//! A decoder as a chain of units: each layer's attention, then its MLP or its router and its groups of
//! experts, and last the head.

mod attention;
mod config;
mod experts;
mod files;
mod head;
mod linear;
mod mixture;
mod mlp;
mod norm;
mod projection;
mod quantization;
mod rope;
mod router;
mod sorting;
mod targets;

use std::ops::Range;

use rpipe_devices::{DType, Device, HostArena, HostBuffer, Needs, Packing, Precision, fp8};
use rpipe_schedules::{Clipping, Kind};

use crate::tensors::{Form, Tensor, Tensors};
use crate::unit::{Below, Flops, Unit, UnitWeights};
use crate::{Error, Lora, Method, Result, StepShape, Tables};
pub use config::ModelConfig;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

pub(crate) fn is_table(tensor: &str) -> bool {
    [HEAD, EMBEDDING].contains(&tensor)
}

/// A model's structure, with its adapter's. It holds no weights.
pub struct Model {
    config: ModelConfig,
    method: Method,
    precision: Precision,
    /// How rpipe itself quantises the frozen projections, if it does.
    quantize: Option<Packing>,
    pub(crate) units: Vec<Box<dyn Unit>>,
    /// For each unit.
    pub(crate) roles: Vec<Role>,
    /// The embedding, unless it is a trained head.
    own_embedding: UnitWeights,
}

/// What a unit is, and of which layer.
#[derive(Clone, Debug)]
pub(crate) enum Role {
    Attention(usize),
    Mlp(usize),
    Router(usize),
    Experts(usize, Range<usize>),
    Head,
}

/// All that units are made from.
#[derive(Clone, Copy)]
struct Build<'a> {
    config: &'a ModelConfig,
    method: &'a Method,
    precision: Precision,
    quantize: Option<Packing>,
}

impl Build<'_> {
    /// That of the weights of some modules, which are stacked.
    fn form(&self, modules: impl IntoIterator<Item = impl AsRef<str>>) -> Form {
        if self.precision == Precision::Fp8 {
            return Form::Factor;
        }
        let published = self.config.published.as_ref().filter(|_| self.method.lora().is_some());
        let published =
            published.filter(|it| modules.into_iter().all(|module| it.covers(module.as_ref())));
        self.quantize.or(published.map(|it| it.packing)).map_or(Form::Plain, Form::Quantized)
    }
}

impl Model {
    /// In f32. Refuses a target that matches no projection.
    pub fn new(config: ModelConfig, method: Method) -> Result<Self> {
        let model = Self::assemble(config, method, Precision::F32, None);
        model.check_targets().and_then(|()| model.check_groups()).map(|()| model)
    }

    /// With nothing trained, to be run as it is.
    pub(crate) fn frozen_whole(config: ModelConfig) -> Result<Self> {
        let model = Self::assemble(config, Method::Lora(Lora::empty()), Precision::F32, None);
        model.check_groups().map(|()| model)
    }

    /// The same with its frozen projections quantised. It must have an adapter.
    pub fn quantized(self, packing: Packing) -> Result<Self> {
        match &self.config.published {
            Some(published) if published.packing == packing => Ok(self),
            Some(published) => Err(Error::setup(
                format!(
                    "model.quantize is {packing}, and the checkpoint is already in {}",
                    published.packing
                ),
                "remove model.quantize: the checkpoint's weights stay packed as they are",
            )),
            None => {
                let model = Self::assemble(self.config, self.method, self.precision, Some(packing));
                model.check_groups().map(|()| model)
            }
        }
    }

    /// The same in another precision, unless its widths do not suit that.
    pub fn in_precision(self, precision: Precision) -> Result<Self> {
        let ModelConfig { hidden, inner, heads, kv_heads, head_dim, ref mixture, .. } = self.config;
        let narrow = mixture.as_ref().map_or(inner, |mixture| mixture.inner);
        let widths = [hidden, inner, narrow, heads * head_dim, (heads + 2 * kv_heads) * head_dim];
        let problem = match widths.into_iter().find(|width| !width.is_multiple_of(fp8::MULTIPLE)) {
            _ if precision != Precision::Fp8 => None,
            _ if self.quantize.is_some() => Some("fp8 products pack the weights in their own way, so they cannot go with model.quantize".into()),
            _ if self.packing() == Some(Packing::Nf4) => Some("fp8 products would unpack the checkpoint's nf4 weights to twice their size".into()),
            _ if mixture.as_ref().is_some_and(|it| it.clamp().is_some()) => Some("fp8 products are not supported for gpt-oss".into()),
            width => width.map(|width| format!("the model has a projection {width} wide, and fp8 needs multiples of {}", fp8::MULTIPLE)),
        };
        match problem {
            Some(problem) => Err(Error::setup(problem, "set train.precision = \"bf16\"")),
            None if precision == self.precision => Ok(self),
            None => Ok(Self::assemble(self.config, self.method, precision, self.quantize)),
        }
    }

    /// Another architecture, trained in the same way.
    pub(crate) fn with_config(&self, mut config: ModelConfig) -> Self {
        config.published = None;
        Self::assemble(config, self.method.clone(), self.precision, self.packing())
    }

    fn assemble(
        config: ModelConfig,
        method: Method,
        precision: Precision,
        quantize: Option<Packing>,
    ) -> Self {
        let build = &Build { config: &config, method: &method, precision, quantize };
        let mut chain: Vec<(Role, Box<dyn Unit>)> = Vec::new();
        let below = |chain: &[(Role, Box<dyn Unit>)]| {
            let any = chain.iter().any(|(_, unit)| unit.weights().trained.elements > 0);
            if any || method.tables().embedding { Below::Trained } else { Below::Frozen }
        };
        for (at, &window) in config.windows.iter().enumerate() {
            let layer = &format!("model.layers.{at}");
            let attention = attention::Attention::new(build, layer, window, below(&chain));
            chain.push((Role::Attention(at), Box::new(attention)));
            let Some(mixture) = config.mixture.as_ref().filter(|it| it.layers[at]) else {
                chain.push((Role::Mlp(at), Box::new(mlp::Mlp::new(build, layer, below(&chain)))));
                continue;
            };
            let router = router::Router::new(build, mixture, layer, below(&chain));
            chain.push((Role::Router(at), Box::new(router)));
            let below = below(&chain);
            for group in mixture.groups(config.vocabulary) {
                let experts = experts::Experts::new(build, mixture, layer, group.clone(), below);
                chain.push((Role::Experts(at, group), Box::new(experts)));
            }
        }
        chain.push((Role::Head, Box::new(head::Head::new(&config, &method))));
        let mut own_embedding = UnitWeights::new(&method);
        if !shares_table(&config, &method) {
            let home = own_embedding.home(method.tables().embedding);
            home.stack([(EMBEDDING.into(), config.vocabulary)], config.hidden);
        }
        let (roles, units) = chain.into_iter().unzip();
        Self { config, method, precision, quantize, units, roles, own_embedding }
    }

    /// Refuses a quantised tensor that would share a scale with the next.
    fn check_groups(&self) -> Result<()> {
        let Some(packing) = self.packing() else { return Ok(()) };
        let mut packed = self.units.iter().flat_map(|unit| unit.weights().frozen.packed());
        let Some(Tensor { name, shape, .. }) =
            packed.find(|it| it.elements.len() % packing.group() != 0)
        else {
            return Ok(());
        };
        Err(Error::setup(
            format!(
                "{name} is {shape:?}, and {packing} needs multiples of {} weights",
                packing.group()
            ),
            "use the model unquantised: its f32, f16 or bf16 checkpoint, without model.quantize",
        ))
    }

    /// How its frozen projections are quantised, if any is: by its files, or by rpipe.
    pub fn packing(&self) -> Option<Packing> {
        self.units.iter().find_map(|unit| match unit.weights().frozen.form {
            Form::Quantized(packing) => Some(packing),
            _ => None,
        })
    }

    /// How many of its frozen weights are packed.
    pub fn packed_parameters(&self) -> usize {
        let packed = self.units.iter().flat_map(|unit| unit.weights().frozen.packed());
        packed.map(|tensor| tensor.elements.len()).sum()
    }

    /// Whether it is rpipe that quantises them.
    pub fn quantizes(&self) -> bool {
        self.quantize.is_some()
    }

    /// The host's bytes in which one worker sorts up to so many tokens by expert.
    pub fn sorting_bytes(&self, tokens: usize) -> usize {
        let bytes =
            |it: &mixture::Mixture| sorting::host_bytes(tokens, it.experts, it.choice.count);
        self.config.mixture.as_ref().map_or(0, bytes)
    }

    /// Those bytes, pinned for `device` if it will, unless the model is dense.
    pub(crate) fn sorting_room(
        &self,
        device: &dyn Device,
        tokens: usize,
    ) -> Result<Option<HostBuffer>> {
        let bytes = self.sorting_bytes(tokens);
        let pinned = |mut arena: HostArena| {
            // Without the pin, copies are only slower.
            let _ = device.pin(arena.memory());
            arena.take(bytes)
        };
        (bytes > 0).then(|| HostArena::new(bytes).map(pinned)).transpose()
    }

    /// How many times as many tokens a micro-batch has as one of its experts gets.
    pub(crate) fn sparsity(&self) -> f64 {
        self.config.mixture.as_ref().map_or(1.0, |it| it.experts as f64 / it.choice.count as f64)
    }

    /// Its architecture.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Its adapter's shape, unless every weight is trained.
    pub fn lora(&self) -> Option<&Lora> {
        self.method.lora()
    }

    /// Whether its head is trained.
    pub fn trains_head(&self) -> bool {
        self.method.tables().head
    }

    /// Whether its embedding is its trained head.
    pub(crate) fn shares_table(&self) -> bool {
        shares_table(&self.config, &self.method)
    }

    /// Its number formats.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The type of its activations, and of the weights that are not packed.
    pub fn dtype(&self) -> DType {
        self.precision.dtype()
    }

    /// Whether its gradients have so little range that the loss must be scaled.
    pub(crate) fn scales_loss(&self) -> bool {
        self.precision == Precision::F16
    }

    /// When its updates can start, if the user asks for `wanted`. Under loss scaling any gradient may
    /// overflow, and the step must then change nothing.
    pub(crate) fn clipping(&self, wanted: Clipping) -> Clipping {
        if self.scales_loss() { Clipping::Global } else { wanted }
    }

    /// What a device must be able to do, to run it.
    pub fn needs(&self) -> Needs {
        Needs { precision: self.precision, head_dim: self.config.head_dim }
    }

    /// The arithmetic that rows of these lengths need, with so many targets. What is recomputed does
    /// not count.
    pub(crate) fn flops(&self, rows: &[usize], targets: usize) -> f64 {
        let (tokens, row_length) = (rows.iter().sum::<usize>(), StepShape::mean_length(rows));
        let each = self.units.iter().enumerate().map(|(index, unit)| {
            let Flops { forward, backward, repeated, .. } = unit.flops(row_length, 1.0);
            let count = if index + 1 == self.units.len() { targets } else { tokens };
            count as f64 * (forward + backward - repeated)
        });
        each.sum()
    }

    /// Some units, in a user's terms.
    pub(crate) fn describe(&self, units: &Range<usize>) -> String {
        let name = |unit: usize| match &self.roles[unit] {
            Role::Attention(layer) => format!("layer {layer}'s attention"),
            Role::Mlp(layer) => format!("layer {layer}'s MLP"),
            Role::Router(layer) => format!("layer {layer}'s router"),
            Role::Experts(layer, group) => format!("layer {layer}'s experts from {}", group.start),
            Role::Head => "the head".into(),
        };
        match units.len() {
            1 => name(units.start),
            _ => format!("{} to {}", name(units.start), name(units.end - 1)),
        }
    }

    /// The bytes of the frozen weights that the host holds.
    pub fn frozen_bytes(&self) -> usize {
        (0..=self.units.len())
            .map(|unit| self.tensors(Kind::Frozen, unit).bytes(self.dtype()))
            .sum()
    }

    /// How many frozen weights the host holds, the embedding's included.
    pub fn frozen_parameters(&self) -> usize {
        self.frozen().map(|tensor| tensor.elements.len()).sum()
    }

    /// How many weights are trained.
    pub fn trained_parameters(&self) -> usize {
        self.trained().map(|tensor| tensor.elements.len()).sum()
    }

    /// The type that a trained tensor is saved in, unless a checkpoint had it in another.
    pub(crate) fn usual_saved_type(&self) -> safetensors::Dtype {
        self.lora().map_or(self.config.stored_type, |_| safetensors::Dtype::F32)
    }

    /// A unit's buffer of one kind. An embedding of its own counts as a unit after the last.
    pub(crate) fn tensors(&self, kind: Kind, unit: usize) -> &Tensors {
        let weights = self.units.get(unit).map_or(&self.own_embedding, |unit| unit.weights());
        match kind {
            Kind::Frozen => &weights.frozen,
            Kind::Trained => &weights.trained,
        }
    }

    fn frozen(&self) -> impl Iterator<Item = &Tensor> {
        (0..=self.units.len()).flat_map(|unit| &self.tensors(Kind::Frozen, unit).list)
    }

    fn trained(&self) -> impl Iterator<Item = &Tensor> {
        (0..=self.units.len()).flat_map(|unit| &self.tensors(Kind::Trained, unit).list)
    }

    /// Where the embedding starts among its owner's weights.
    pub(crate) fn embedding_start(&self) -> usize {
        let name = if self.shares_table() { HEAD } else { EMBEDDING };
        self.trained().find(|tensor| tensor.name == name).map_or(0, |table| table.elements.start)
    }
}

fn shares_table(config: &ModelConfig, method: &Method) -> bool {
    config.tied_head && method.tables() == Tables { embedding: true, head: true, tied: true }
}

fn last_part(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

//! A dense decoder as a chain of units: each layer's two halves, then the head.

mod attention;
mod config;
mod files;
mod head;
mod linear;
mod mlp;
mod norm;
mod projection;
mod rope;

use std::collections::BTreeSet;
use std::ops::Range;

use rpipe_devices::{DType, Needs, Precision, fp8};
use rpipe_schedules::{Clipping, Kind};

use crate::tensors::{Tensor, Tensors};
use crate::unit::{Below, Flops, Unit, UnitWeights};
use crate::{Error, Lora, Method, Result, StepShape, Tables, Targets, lora};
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
    pub(crate) units: Vec<Box<dyn Unit>>,
    /// The embedding, unless it is a trained head.
    own_embedding: UnitWeights,
}

impl Model {
    /// In f32. Refuses a target that matches no projection.
    pub fn new(config: ModelConfig, method: Method) -> Result<Self> {
        Self::assemble(config, method, Precision::F32).checked()
    }

    /// The same in another precision, unless its widths do not suit that.
    pub fn in_precision(self, precision: Precision) -> Result<Self> {
        let ModelConfig { hidden, inner, heads, kv_heads, head_dim, .. } = self.config;
        let widths = [hidden, inner, heads * head_dim, (heads + 2 * kv_heads) * head_dim];
        match widths.into_iter().find(|width| !width.is_multiple_of(fp8::MULTIPLE)) {
            Some(width) if precision == Precision::Fp8 => Err(Error::setup(
                format!(
                    "the model has a projection {width} wide, and fp8 needs multiples of {}",
                    fp8::MULTIPLE
                ),
                "set train.precision = \"bf16\"",
            )),
            _ => Ok(Self::assemble(self.config, self.method, precision)),
        }
    }

    /// Another architecture, trained in the same way.
    pub(crate) fn with_config(&self, config: ModelConfig) -> Self {
        Self::assemble(config, self.method.clone(), self.precision)
    }

    fn assemble(config: ModelConfig, method: Method, precision: Precision) -> Self {
        let mut units: Vec<Box<dyn Unit>> = Vec::new();
        let below = |units: &[Box<dyn Unit>]| {
            let is_trained = |unit: &dyn Unit| unit.weights().trained.elements > 0;
            let any = method.tables().embedding || units.iter().any(|it| is_trained(it.as_ref()));
            if any { Below::Trained } else { Below::Frozen }
        };
        for (layer, &window) in config.windows.iter().enumerate() {
            let prefix = format!("model.layers.{layer}");
            units.push(Box::new(attention::Attention::new(
                &config,
                &method,
                precision,
                &prefix,
                window,
                below(&units),
            )));
            units.push(Box::new(mlp::Mlp::new(
                &config,
                &method,
                precision,
                &prefix,
                below(&units),
            )));
        }
        units.push(Box::new(head::Head::new(&config, &method)));
        let mut own_embedding = UnitWeights::new(&method);
        if !shares_table(&config, &method) {
            let home = own_embedding.home(method.tables().embedding);
            home.stack([(EMBEDDING.into(), config.vocabulary)], config.hidden);
        }
        Self { config, method, precision, units, own_embedding }
    }

    fn checked(self) -> Result<Self> {
        let Some(Lora { targets: Targets::Named(names), .. }) = self.lora() else {
            return Ok(self);
        };
        let matches = |name: &&String| self.projections().any(|m| lora::ends_with(m, name));
        let problem = match names.iter().find(|name| !matches(name)) {
            Some(name) => format!("the LoRA target {name:?} matches no projection of the model"),
            None if names.is_empty() => "the list of LoRA targets is empty".into(),
            None => return Ok(self),
        };
        let known = Vec::from_iter(self.projections().map(last_part).collect::<BTreeSet<_>>());
        Err(Error::setup(problem, format!("choose lora.targets from {}", known.join(", "))))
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
        let name = |unit: usize| match unit % 2 {
            _ if unit + 1 == self.units.len() => "the head".into(),
            0 => format!("layer {}'s attention", unit / 2),
            _ => format!("layer {}'s MLP", unit / 2),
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

    /// The adapted modules as PEFT lists them: by their last names where every layer has them.
    pub fn target_names(&self) -> Vec<String> {
        let (adapted, plain): (Vec<_>, Vec<_>) = self
            .projections()
            .partition(|module| self.lora().is_some_and(|lora| lora.targets.include(module)));
        let partial: BTreeSet<_> = plain.into_iter().map(last_part).collect();
        let shortest = |module| Some(last_part(module)).filter(|last| !partial.contains(last));
        let names: BTreeSet<_> = adapted.into_iter().map(|m| shortest(m).unwrap_or(m)).collect();
        names.into_iter().map(String::from).collect()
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

    /// The modules that can take an adapter.
    fn projections(&self) -> impl Iterator<Item = &str> {
        let matrices = self.frozen().filter(|t| t.shape.len() == 2 && !is_table(&t.name));
        matrices.filter_map(|tensor| tensor.name.strip_suffix(".weight"))
    }
}

fn shares_table(config: &ModelConfig, method: &Method) -> bool {
    config.tied_head && method.tables() == Tables { embedding: true, head: true, tied: true }
}

fn last_part(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

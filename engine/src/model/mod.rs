//! A dense decoder as a chain of units: each layer's two halves, then the head.

mod attention;
mod config;
mod head;
mod linear;
mod mlp;
mod norm;
mod rope;

use std::collections::BTreeSet;

use rpipe_devices::{DType, Needs};
use rpipe_schedules::Kind;

use crate::tensors::{Tensor, Tensors};
use crate::unit::{Unit, UnitWeights};
use crate::{Adapter, Error, Lora, Method, Result, Targets, Weights, lora};
pub use config::ModelConfig;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// A model's structure, with its adapter's. It holds no weights.
pub struct Model {
    config: ModelConfig,
    method: Method,
    pub(crate) units: Vec<Box<dyn Unit>>,
    /// The embedding, unless it is a trained head.
    own_embedding: UnitWeights,
}

impl Model {
    /// Refuses a target that matches no projection.
    pub fn new(config: ModelConfig, method: Method) -> Result<Self> {
        Self::assemble(config, method).checked()
    }

    /// Another architecture, trained in the same way.
    pub(crate) fn with_config(&self, config: ModelConfig) -> Self {
        Self::assemble(config, self.method.clone())
    }

    fn assemble(config: ModelConfig, method: Method) -> Self {
        let mut units: Vec<Box<dyn Unit>> = Vec::new();
        for (layer, &window) in config.windows.iter().enumerate() {
            let prefix = format!("model.layers.{layer}");
            units.push(Box::new(attention::Attention::new(&config, &method, &prefix, window)));
            units.push(Box::new(mlp::Mlp::new(&config, &method, &prefix)));
        }
        units.push(Box::new(head::Head::new(&config, &method)));
        let mut own_embedding = UnitWeights::new(&method);
        if method.lora().is_some() || !config.tied_head {
            own_embedding.base().stack([(EMBEDDING.into(), config.vocabulary)], config.hidden);
        }
        Self { config, method, units, own_embedding }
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

    /// What a device must be able to do, to run it in `dtype`.
    pub fn needs(&self, dtype: DType) -> Needs {
        let precision = if dtype == DType::F32 {
            rpipe_devices::Precision::F32
        } else {
            rpipe_devices::Precision::Bf16
        };
        Needs { precision, head_dim: self.config.head_dim }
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
        let name = if self.config.tied_head { HEAD } else { EMBEDDING };
        self.trained().find(|tensor| tensor.name == name).map_or(0, |table| table.elements.start)
    }

    /// The modules that can take an adapter.
    fn projections(&self) -> impl Iterator<Item = &str> {
        let is_table = |tensor: &Tensor| [HEAD, EMBEDDING].contains(&&*tensor.name);
        let matrices = self.frozen().filter(move |t| t.shape.len() == 2 && !is_table(t));
        matrices.filter_map(|tensor| tensor.name.strip_suffix(".weight"))
    }

    /// The name under which `weights` has a tensor: a tied head is the embedding, unless the
    /// checkpoint stores it all the same.
    fn stored_name<'a>(&self, tensor: &'a Tensor, weights: &Weights) -> &'a str {
        let stored = || matches!(weights, Weights::Checkpoint(c) if c.names().any(|n| n == HEAD));
        if tensor.name == HEAD && self.config.tied_head && !stored() {
            EMBEDDING
        } else {
            &tensor.name
        }
    }

    /// Refuses weights, or an adapter to start from, that do not fit the model.
    pub fn check(&self, weights: &Weights, start: Option<&Adapter>) -> Result<()> {
        if let Weights::Checkpoint(checkpoint) = weights {
            let shape = vec![self.config.vocabulary, self.config.hidden];
            let embedding = Tensor { name: EMBEDDING.into(), shape, elements: 0..0 };
            let base = self.frozen().chain(self.trained().filter(|_| self.lora().is_none()));
            let own = base.filter(|t| self.stored_name(t, weights) != EMBEDDING);
            // Older Llama checkpoints store the RoPE frequencies, which follow from the config.
            let spare = |name: &str| name.ends_with("rotary_emb.inv_freq");
            let help =
                "check that config.json belongs to these weights, and that no shard is missing";
            checkpoint.check(own.chain([&embedding]), spare, help)?;
        }
        let help = "set lora.from to a plain LoRA adapter that was trained on this model";
        start.map_or(Ok(()), |adapter| adapter.tensors.check(self.trained(), |_| false, help))
    }
}

fn last_part(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

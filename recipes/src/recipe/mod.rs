//! The recipe as checked types. `settings` gathers the raw keys, `keys` refuses the wrong ones,
//! `resolve` checks their values, and `write` turns the result back into TOML. `resume` holds it
//! against the recipe that a run began with.

mod keys;
mod resolve;
mod resume;
mod settings;
mod values;
mod write;

use std::path::{Path, PathBuf};

pub use values::*;

use crate::Result;

/// One fine-tuning job. Every path in it is absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// The model to start from.
    pub model: Model,
    /// The rows to train on.
    pub data: Data,
    /// The adapter.
    pub lora: Lora,
    /// The optimizer and the length of the run.
    pub train: Train,
    /// Where it runs.
    pub hardware: Hardware,
    /// Where the results go.
    pub output: Output,
}

impl Recipe {
    /// Reads a recipe file, with overrides of the form `section.key=value` applied in order.
    ///
    /// Paths in the file are relative to the file, and paths in overrides to the working folder.
    pub fn load(path: impl AsRef<Path>, overrides: &[String]) -> Result<Self> {
        resolve::recipe(&settings::Settings::read(path.as_ref(), overrides)?)
    }

    /// A recipe of these keys alone, each applied as an override is.
    pub fn of(values: &[(String, toml::Value)]) -> Result<Self> {
        resolve::recipe(&settings::Settings::of(values, "recipe")?)
    }

    /// The recipe with every default filled in. It loads back to the same job from any folder.
    pub fn to_toml(&self) -> String {
        write::recipe(self)
    }
}

/// The `[train]` and `[hardware]` sections that these keys make, where there is no recipe.
pub fn engine_sections(values: &[(String, toml::Value)]) -> Result<(Train, Hardware)> {
    let settings = settings::Settings::of(values, "settings")?;
    Ok((resolve::train(&settings)?, resolve::hardware(&settings)?))
}

/// The `[model]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// A local folder or a hub name.
    pub path: ModelPath,
    /// The hub branch, tag or commit.
    pub revision: String,
    /// The template that turns chats into text.
    pub chat_template: ChatTemplate,
    /// Extra variables for the template.
    pub template_args: toml::Table,
    /// The day that the template sees as today. It is part of the recipe so that a rerun keeps it.
    pub template_date: Option<jiff::civil::Date>,
    /// The token that ends a turn or a text, in place of the tokenizer's EOS.
    pub eos_token: Option<String>,
    /// What the frozen projections are packed in.
    pub quantize: Quantize,
    /// Where the frozen weights come from.
    pub weights: Weights,
}

impl Model {
    /// The template's date, or its default.
    pub fn template_date(&self) -> jiff::civil::Date {
        self.template_date.unwrap_or_else(|| jiff::ZonedDateTime::now().date())
    }
}

/// The `[data]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// The training rows.
    pub train: DataSource,
    /// The held-out rows: `eval` or `eval_share`.
    pub eval: Option<Eval>,
    /// The fields of a row that the user has named, by what they hold.
    pub columns: std::collections::BTreeMap<Column, String>,
    /// The system prompt of chats that have none.
    pub system: Option<String>,
    /// The most tokens in one example.
    pub max_length: usize,
    /// What becomes of a longer row.
    pub too_long: TooLong,
    /// Which tokens are targets.
    pub train_on: TrainOn,
    /// Whether each epoch has an order of its own, rather than the files'.
    pub shuffle: bool,
}

/// The `[lora]` section.
///
/// An adapter named by `from` brings its own rank, alpha, targets and whole modules, so those
/// fields hold only what the user wrote. The methods of the same names give the values for a new
/// adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// The inner size of each pair of matrices.
    pub rank: Option<usize>,
    /// The update is scaled by `alpha / rank`.
    pub alpha: Option<f64>,
    /// The share of the adapter's inputs that is zeroed in training.
    pub dropout: f64,
    /// The linear layers that get an adapter.
    pub targets: Option<Targets>,
    /// The modules that are trained whole: `embed_tokens`, `lm_head` or both, in that order.
    pub train_modules: Vec<String>,
    /// The folder of a PEFT adapter to continue.
    pub from: Option<PathBuf>,
}

impl Lora {
    /// The rank, or its default.
    pub fn rank(&self) -> usize {
        self.rank.unwrap_or(16)
    }

    /// Alpha, or its default.
    pub fn alpha(&self) -> f64 {
        self.alpha.unwrap_or(32.0)
    }

    /// The targets, or their default.
    pub fn targets(&self) -> Targets {
        self.targets.clone().unwrap_or(Targets::AllLinear)
    }
}

/// The `[train]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Train {
    /// What is trained.
    pub method: Method,
    /// `epochs` or `steps`.
    pub length: Length,
    /// Examples per optimizer step, over all workers.
    pub batch_size: usize,
    /// The peak of the curve; see [`Train::learning_rate_at`].
    pub learning_rate: f64,
    /// The curve after warm-up.
    pub lr_schedule: LrSchedule,
    /// `warmup_ratio` or `warmup_steps`.
    pub warmup: Warmup,
    /// AdamW's decoupled decay.
    pub weight_decay: f64,
    /// AdamW's decay rates for the first and second moments.
    pub betas: [f64; 2],
    /// AdamW's guard against division by zero.
    pub epsilon: f64,
    /// The cap on the global gradient norm. `None`, written as 0, turns clipping off.
    pub max_grad_norm: Option<f64>,
    /// Which weights a step's gradient is taken on.
    pub update: Update,
    /// The type that the devices compute in.
    pub precision: Precision,
    /// How the optimizer keeps its moments.
    pub optimizer_state: OptimizerState,
    /// The steps between evaluations, if not an epoch. Set only with held-out data.
    pub eval_every: Option<u64>,
    /// The seed of every random draw.
    pub seed: u64,
}

/// The `[hardware]` section. `None` leaves a value to the planner.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    /// The workers.
    pub devices: Devices,
    /// The cap on each worker's memory.
    pub vram: Option<ByteSize>,
    /// The cap on the rest of the process's resident memory.
    pub ram: Option<ByteSize>,
    /// The folder for what RAM cannot hold.
    pub offload_dir: Option<PathBuf>,
    /// When state goes to disk.
    pub placement: Placement,
    /// The most tokens in a micro-batch; a longer row goes alone.
    pub micro_batch_tokens: Option<usize>,
    /// Micro-batches per round.
    pub round_size: Option<usize>,
}

/// The `[output]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The run's folder.
    pub dir: PathBuf,
    /// How often a checkpoint is saved.
    pub save_every: SaveEvery,
    /// How many of the newest checkpoints stay.
    pub keep_checkpoints: usize,
}

//! What is trained: which projections get a low-rank adapter, and of what size.

use rpipe_devices::random;

use crate::arch::Architecture;
use crate::families::names::{
    DOWN, EMBEDDING_MODULE, GATE_UP, HEAD_MODULE, IN_EXPERTS, ends_with, holds_experts,
    is_adapted_only_by_name, is_router, unfused_names,
};
use crate::tensors::Tensor;

/// What is trained.
#[derive(Clone, Debug)]
pub enum Method {
    /// An adapter, on frozen weights.
    Lora(Lora),
    /// Every weight.
    Full,
    /// Nothing: the model is only run.
    Frozen,
}

impl Method {
    /// The adapter's shape, if there is one.
    pub fn lora(&self) -> Option<&Lora> {
        match self {
            Self::Lora(lora) => Some(lora),
            Self::Full | Self::Frozen => None,
        }
    }

    /// The tokens whose rows an adapter trains.
    pub(crate) fn token_rows(&self) -> Option<&TokenRows> {
        self.lora()?.token_rows.as_ref()
    }

    pub(crate) fn is_full(&self) -> bool {
        matches!(self, Self::Full)
    }

    /// The tables that are trained.
    pub(crate) fn tables(&self) -> Tables {
        match self {
            Self::Lora(lora) => lora.tables,
            Self::Full => Tables { embedding: true, head: true, tied: true },
            Self::Frozen => Tables::default(),
        }
    }
}

/// The shape of a LoRA adapter.
#[derive(Clone, Debug)]
pub struct Lora {
    /// The inner size of each pair of matrices.
    pub rank: usize,
    /// The adapter's output is scaled by `alpha / rank`.
    pub alpha: f64,
    /// Whether it is scaled by `alpha / √rank` instead.
    pub use_rslora: bool,
    /// Whether each adapted row is normalised, and has a trained magnitude.
    pub use_dora: bool,
    /// The tokens whose rows are trained beside it.
    pub token_rows: Option<TokenRows>,
    /// The share of an adapter's inputs that is dropped in training.
    pub dropout: f64,
    /// Where it applies.
    pub targets: TargetModules,
    /// What is trained whole beside it.
    pub tables: Tables,
    /// Whether the experts' gate and up, which share an adapter, have twice the rank and the alpha.
    pub doubles_fused: bool,
}

impl Lora {
    /// Of this rank and alpha on every projection, and with nothing else.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self {
            rank,
            alpha,
            use_rslora: false,
            use_dora: false,
            token_rows: None,
            dropout: 0.0,
            targets: TargetModules::AllLinear,
            tables: Tables::default(),
            doubles_fused: false,
        }
    }

    /// What its output is multiplied by.
    pub(crate) fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.use_rslora { rank.sqrt() } else { rank }) as f32
    }

    pub(crate) fn rank_of(&self, module: &str) -> usize {
        if self.doubles_fused && ends_with(module, GATE_UP) { 2 * self.rank } else { self.rank }
    }
}

/// Some tokens' rows, which replace those of the frozen tables: PEFT's `trainable_token_indices`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenRows {
    /// In the order of the rows.
    pub ids: Vec<u32>,
    /// Whether an LM head that is not tied has such rows too. A tied one shares the embedding's.
    pub of_head: bool,
}

impl TokenRows {
    /// The name of the rows that replace those of `table`, if any do.
    pub(crate) fn tensor_of(&self, arch: &Architecture, table: &str) -> Option<String> {
        let table = match table {
            _ if !arch.names.is_table(table) => return None,
            _ if table == arch.names.embedding || arch.head.is_tied => arch.names.embedding,
            _ => self.of_head.then_some(table)?,
        };
        Some(format!("{PREFIX}{}{SUFFIX_ROWS}", table.trim_end_matches(".weight")))
    }
}

/// Which of the two `[vocabulary, hidden]` tables an adapter holds whole: PEFT's `modules_to_save`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tables {
    /// `embed_tokens`.
    pub embedding: bool,
    /// `lm_head`.
    pub head: bool,
    /// Whether the two stay one tensor, if it holds both and the model ties them.
    pub tied: bool,
}

impl Tables {
    const MODULES: [&str; 2] = [EMBEDDING_MODULE, HEAD_MODULE];

    /// Those with these modules' names.
    pub fn named(modules: &[String]) -> Self {
        let [embedding, head] = Self::MODULES.map(|name| modules.iter().any(|it| it == name));
        Self { embedding, head, tied: true }
    }

    /// These and `more`. Tables that have been trained apart stay apart.
    pub fn and(self, more: Self) -> Self {
        let tied = if self.embedding || self.head { self.tied } else { more.tied };
        Self { embedding: self.embedding || more.embedding, head: self.head || more.head, tied }
    }

    /// Their modules' names.
    pub fn modules(self) -> Vec<&'static str> {
        let held = Self::MODULES.into_iter().zip([self.embedding, self.head]);
        held.filter_map(|(name, is_held)| is_held.then_some(name)).collect()
    }
}

/// The modules that get an adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetModules {
    /// Every projection but the head, the routers and the indexers.
    AllLinear,
    /// Those whose names end with one of these, at a dot, as in PEFT.
    Named(Vec<String>),
}

impl TargetModules {
    pub(crate) fn include(&self, module: &str) -> bool {
        let Self::Named(names) = self else { return !is_adapted_only_by_name(module) };
        let is_named = |module: &str| names.iter().any(|name| ends_with(module, name));
        is_named(module)
            || unfused_names(module).is_some_and(|both| both.iter().all(|half| is_named(half)))
    }
}

/// Whether PEFT adapts it as a bare parameter, rather than as a module.
pub(crate) fn is_parameter(module: &str) -> bool {
    is_router(module) || module.contains(IN_EXPERTS)
}

/// The module in which PEFT keeps the adapter of the [`GATE_UP`] of `experts`. That of [`DOWN`] is in
/// `experts` itself, and wraps the other.
pub(crate) fn gate_up_holder(experts: &str, is_down_adapted: bool) -> String {
    if is_down_adapted { format!("{experts}.base_layer") } else { experts.into() }
}

/// The reverse: what the adapter in `holder` is on. `parameters` is PEFT's `target_parameters`.
pub(crate) fn held_by(holder: &str, parameters: &TargetModules) -> String {
    match holder.strip_suffix(".base_layer") {
        Some(experts) => format!("{experts}.{GATE_UP}"),
        None if !holds_experts(holder) => holder.into(),
        None => Some(format!("{holder}.{DOWN}"))
            .filter(|down| parameters.include(down))
            .unwrap_or_else(|| format!("{holder}.{GATE_UP}")),
    }
}

const PREFIX: &str = "base_model.model.";
const SUFFIX_A: &str = ".lora_A.weight";
const SUFFIX_B: &str = ".lora_B.weight";
const SUFFIX_MAGNITUDE: &str = ".lora_magnitude_vector";
/// Despite the name, PEFT keeps the rows themselves in it.
const SUFFIX_ROWS: &str = ".token_adapter.trainable_tokens_delta";

/// The names of an adapter's two matrices.
pub(crate) struct LoraNames {
    pub a: String,
    pub b: String,
}

/// PEFT's names for a module's A and B.
pub(crate) fn tensor_names(module: &str) -> LoraNames {
    LoraNames { a: format!("{PREFIX}{module}{SUFFIX_A}"), b: format!("{PREFIX}{module}{SUFFIX_B}") }
}

/// PEFT's name for DoRA's magnitudes of a module.
pub(crate) fn magnitude_name(module: &str) -> String {
    format!("{PREFIX}{module}{SUFFIX_MAGNITUDE}")
}

/// PEFT's name for a tensor of the base model that an adapter holds whole.
pub(crate) fn whole_name(tensor: &str) -> String {
    format!("{PREFIX}{tensor}")
}

/// The reverse of [`whole_name`]. A tensor that only an adapter has keeps its name.
pub(crate) fn own_name(tensor: &str) -> &str {
    tensor.strip_prefix(PREFIX).filter(|_| AdapterTensor::of(tensor).is_none()).unwrap_or(tensor)
}

/// The name of one of an adapter's tensors within the base model, whether it is whole, an A or a B.
pub(crate) fn without_prefix(tensor: &str) -> Option<&str> {
    tensor.strip_prefix(PREFIX)
}

/// The module that a tensor of this name adapts.
pub(crate) fn module_of(tensor: &str) -> Option<&str> {
    match AdapterTensor::of(tensor)? {
        AdapterTensor::Factor(module) | AdapterTensor::Magnitude(module) => Some(module),
        AdapterTensor::TokenRows(_) => None,
    }
}

/// A tensor that only an adapter has, with its module.
#[derive(Clone, Copy)]
pub(crate) enum AdapterTensor<'a> {
    /// An A or a B.
    Factor(&'a str),
    Magnitude(&'a str),
    TokenRows(&'a str),
}

impl<'a> AdapterTensor<'a> {
    pub fn of(tensor: &'a str) -> Option<Self> {
        let module = |suffix| tensor.strip_prefix(PREFIX)?.strip_suffix(suffix);
        (module(SUFFIX_A).or(module(SUFFIX_B)).map(Self::Factor))
            .or(module(SUFFIX_MAGNITUDE).map(Self::Magnitude))
            .or(module(SUFFIX_ROWS).map(Self::TokenRows))
    }
}

/// PEFT's start: A is uniform within `1 / √inputs`, and B is zero, so the model is unchanged.
/// `values` are those from element `start` on.
pub(crate) fn initialize(tensor: &Tensor, seed: u64, start: usize, values: &mut [f32]) {
    if !tensor.name.ends_with(SUFFIX_A) {
        return values.fill(0.0);
    }
    let key = random::named(seed, &tensor.name);
    let bound = (tensor.shape[1] as f32).sqrt().recip();
    for (position, value) in (start as u64..).zip(values) {
        *value = bound * random::signed(key, position);
    }
}

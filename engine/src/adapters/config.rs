//! What PEFT makes of an `adapter_config.json`, and which of its variants rpipe has the maths for.

use std::collections::BTreeSet;

use regex::Regex;
use serde_json::{Value, json};

use super::lora::TokenRows;
use crate::families::names::{EMBEDDING_MODULE, GATE_UP_PATTERN, HEAD_MODULE, ends_with};

pub(super) const TOKEN_INDICES: &str = "trainable_token_indices";

/// PEFT's keys for the rank and the alpha of some modules.
pub(super) const PATTERNS: [&str; 2] = ["rank_pattern", "alpha_pattern"];

/// The keys of PEFT 0.22 that select other maths. Like PEFT, rpipe passes over a key that it does not know.
const VARIANTS: [&str; 12] = [
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "megatron_config",
    "velora_config",
    "monteclora_config",
    "arrow_config",
    "kasa_config",
];

pub(super) struct PeftConfig<'a>(pub &'a Value);

impl PeftConfig<'_> {
    /// Whether the experts' gate and up have twice the rank and the alpha.
    pub fn doubles_fused(&self) -> bool {
        PATTERNS.into_iter().zip(["r", "lora_alpha"]).all(|(pattern, key)| {
            self.0[pattern].as_object().is_some_and(|keys| keys.len() == 1)
                && self.0[pattern][GATE_UP_PATTERN].as_f64()
                    == self.0[key].as_f64().map(|it| 2.0 * it)
        })
    }

    /// The first setting that rpipe has no maths for.
    pub fn other_maths(&self) -> Option<(&String, &Value)> {
        let is_off =
            |value: &Value| [json!(null), json!(false), json!({}), json!([])].contains(value);
        self.0.as_object()?.iter().find(|(key, value)| match key.as_str() {
            _ if is_off(value) => false,
            "peft_type" => *value != "LORA",
            "task_type" => *value != "CAUSAL_LM",
            "bias" => !["none", "all", "lora_only"].iter().any(|kind| *value == kind),
            // The other ways to start also change the frozen weights.
            "init_lora_weights" => {
                *value != true && !["gaussian", "eva", "orthogonal"].iter().any(|way| *value == way)
            }
            // A doubled rank and alpha would have a scale of their own.
            "use_rslora" => *value != true || self.doubles_fused(),
            "use_dora" => *value != true,
            TOKEN_INDICES => self.token_rows().is_none(),
            key if PATTERNS.contains(&key) => {
                let usual = self.0[if key == PATTERNS[0] { "r" } else { "lora_alpha" }].as_f64();
                let is_usual = value
                    .as_object()
                    .is_some_and(|all| all.values().all(|it| it.as_f64() == usual));
                !is_usual && !self.doubles_fused()
            }
            key => VARIANTS.contains(&key),
        })
    }

    /// A test of whether PEFT gives a module an adapter. It passes over the tensors of any other.
    pub fn module_test(&self) -> impl Fn(&str) -> bool {
        let targets = Names::of(&self.0["target_modules"]);
        let excluded = Names::of(&self.0["exclude_modules"]);
        let layers: Vec<u64> = match &self.0["layers_to_transform"] {
            Value::Array(layers) => layers.iter().filter_map(Value::as_u64).collect(),
            one => one.as_u64().into_iter().collect(),
        };
        move |module| {
            let layer = module.split('.').find_map(|part| part.parse().ok());
            let is_in_layers = layers.is_empty() || layer.is_some_and(|it| layers.contains(&it));
            let is_named_whole =
                matches!(&targets, Names::List(names) if names.iter().any(|it| it == module));
            let is_target = targets.include(module) != Some(false);
            excluded.include(module) != Some(true) && (is_named_whole || is_target && is_in_layers)
        }
    }

    /// The tokens with rows of their own, if they are the embedding's, and the same for any LM head.
    pub fn token_rows(&self) -> Option<TokenRows> {
        let ids = |list: &Value| serde_json::from_value::<Vec<u32>>(list.clone()).ok();
        let rows = match &self.0[TOKEN_INDICES] {
            Value::Object(tables) => {
                let (_, list) =
                    tables.iter().find(|(name, _)| ends_with(name, EMBEDDING_MODULE))?;
                let of_head = tables.get(HEAD_MODULE) == Some(list);
                let ids = ids(list).filter(|_| tables.len() == 1 + usize::from(of_head))?;
                TokenRows { ids, of_head }
            }
            list => TokenRows { ids: ids(list)?, of_head: false },
        };
        let distinct = BTreeSet::from_iter(&rows.ids).len();
        (distinct > 0 && distinct == rows.ids.len()).then_some(rows)
    }

    /// The modules that it says are saved whole.
    pub fn modules_to_save(&self) -> impl Iterator<Item = &str> {
        self.0["modules_to_save"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }
}

/// Some modules, in either of PEFT's ways to name them.
enum Names {
    List(Vec<String>),
    Pattern(Regex),
    /// PEFT's defaults, or a pattern that only Python reads. The tensors then tell the modules.
    Unknown,
}

impl Names {
    fn of(value: &Value) -> Self {
        match value {
            Value::String(pattern) if pattern != "all-linear" => {
                Regex::new(&format!("^(?:{pattern})$")).map_or(Self::Unknown, Self::Pattern)
            }
            _ => serde_json::from_value(value.clone()).map_or(Self::Unknown, Self::List),
        }
    }

    fn include(&self, module: &str) -> Option<bool> {
        match self {
            Self::List(names) => Some(names.iter().any(|name| ends_with(module, name))),
            Self::Pattern(pattern) => Some(pattern.is_match(module)),
            Self::Unknown => None,
        }
    }
}

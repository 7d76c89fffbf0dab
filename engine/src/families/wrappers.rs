//! Multimodal models. Each wraps a text model, which is trained; its other tensors are carried along.

use serde_json::Value;

use super::config::{Config, Family};
use super::names::{OLD, TEXT_ONLY, WRAPPED};
use super::{gemma3, gemma4, qwen_vl, qwen3_5, qwen4};
use crate::arch::names::TensorNames;
use crate::error::Result;

pub(super) const WRAPPERS: &[Wrapper] = &[
    Wrapper {
        model_type: "gemma3",
        text: TextFamily::Always(gemma3::architecture),
        keys: WrapperKeys::Nested { is_tied: true },
        carried: &["vision_tower", "multi_modal_projector"],
    },
    Wrapper {
        model_type: "gemma4",
        text: TextFamily::Always(gemma4::architecture),
        keys: WrapperKeys::Nested { is_tied: true },
        carried: gemma4::CARRIED,
    },
    Wrapper {
        model_type: "gemma4_unified",
        text: TextFamily::Always(gemma4::unified),
        keys: WrapperKeys::Nested { is_tied: true },
        carried: gemma4::CARRIED,
    },
    Wrapper {
        model_type: "mistral3",
        text: TextFamily::Named { default: "mistral" },
        keys: WrapperKeys::Nested { is_tied: true },
        carried: &["vision_tower", "multi_modal_projector"],
    },
    Wrapper {
        model_type: "qwen2_5_vl",
        text: TextFamily::Always(qwen_vl::qwen2_5),
        keys: WrapperKeys::NestedOrFlat,
        carried: &["visual"],
    },
    Wrapper {
        model_type: "qwen3_5",
        text: TextFamily::Always(qwen3_5::dense),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: qwen3_5::CARRIED,
    },
    Wrapper {
        model_type: "qwen3_5_moe",
        text: TextFamily::Always(qwen3_5::mixture),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: qwen3_5::CARRIED,
    },
    Wrapper {
        model_type: "qwen3_vl",
        text: TextFamily::Always(qwen_vl::qwen3),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: &["visual"],
    },
    Wrapper {
        model_type: "qwen3_vl_moe",
        text: TextFamily::Always(qwen_vl::qwen3_moe),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: &["visual"],
    },
    Wrapper {
        model_type: "qwen4",
        text: TextFamily::Always(qwen4::dense),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: qwen3_5::CARRIED,
    },
    Wrapper {
        model_type: "qwen4_exp",
        text: TextFamily::Always(qwen4::experimental),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: qwen3_5::CARRIED,
    },
    Wrapper {
        model_type: "qwen4_moe",
        text: TextFamily::Always(qwen4::mixture),
        keys: WrapperKeys::Nested { is_tied: false },
        carried: qwen3_5::CARRIED,
    },
];

const TEXT_CONFIG: &str = "text_config";
const TIED: &str = "tie_word_embeddings";
/// The keys that transformers takes from the top level, if they are there.
const OUTER_KEYS: [&str; 5] =
    ["model_type", "dtype", "torch_dtype", "quantization_config", "transformers_version"];

pub(super) struct Wrapper {
    pub model_type: &'static str,
    pub text: TextFamily,
    keys: WrapperKeys,
    /// See [`TensorNames::carried`].
    carried: &'static [&'static str],
}

pub(super) enum TextFamily {
    /// Whatever `text_config` calls itself.
    Always(Family),
    /// That of the `model_type` in `text_config`.
    Named { default: &'static str },
}

/// Where a wrapper's config has the text model's keys.
enum WrapperKeys {
    /// In `text_config`, but for `tie_word_embeddings`. `is_tied` is that key's default.
    Nested { is_tied: bool },
    /// At the top level, if there is no `text_config`. Either level may tie the LM head.
    NestedOrFlat,
}

impl Wrapper {
    /// The `model_type` that `text_config` gives itself.
    pub fn text_type(config: Config) -> Result<Option<String>> {
        config.inside(TEXT_CONFIG).get("model_type")
    }

    /// The config that its text model would have alone, under the wrapper's `model_type`.
    pub fn text_config(&self, config: Config) -> Result<Value> {
        let mut text = match (config.get(TEXT_CONFIG)?, &self.keys) {
            (Some(nested), _) => Value::Object(nested),
            (None, WrapperKeys::NestedOrFlat) => config.json.clone(),
            (None, _) => return Err(config.invalid(format!("{TEXT_CONFIG} is missing"))),
        };
        for key in OUTER_KEYS.into_iter().filter(|key| !config.json[key].is_null()) {
            text[key] = config.json[key].clone();
        }
        text[TIED] = Value::Bool(match self.keys {
            WrapperKeys::Nested { is_tied } if config.json.get(TIED).is_none() => is_tied,
            WrapperKeys::Nested { .. } => config.flag(TIED)?,
            WrapperKeys::NestedOrFlat => config.flag(TIED)? || text[TIED] == true,
        });
        Ok(text)
    }

    /// The names that the multimodal class has for those of its text model.
    pub fn names(&self, text: TensorNames) -> TensorNames {
        TensorNames {
            embedding: "model.language_model.embed_tokens.weight",
            layers: "model.language_model.layers",
            final_norm: "model.language_model.norm",
            prefixes: &[WRAPPED, TEXT_ONLY, OLD],
            carried: self.carried,
            ..text
        }
    }
}

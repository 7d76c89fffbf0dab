//! Model families: each reads its `config.json` into an [`Architecture`], and names its tensors.
//!
//! A family has no maths, and nothing outside this folder knows a family or a tensor by name.
//! `docs/models.md` shows how to add one.

mod common;
mod config;
mod gemma3;
mod gemma4;
pub mod gguf;
mod gpt_oss;
mod granite;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
pub mod names;
mod olmo;
mod phi3;
mod quantization;
mod qwen;
mod qwen3_5;
mod qwen4;
mod qwen_vl;
mod rope;
mod smollm3;
#[cfg(test)]
mod tests;
mod wrappers;

use std::path::Path;

use serde_json::Value;

use self::config::{Config, Family};
use self::wrappers::{TextFamily, WRAPPERS, Wrapper};
use crate::arch::Architecture;
use crate::error::{Result, read_json};

const FILE: &str = "config.json";

/// By `model_type`.
const FAMILIES: &[(&str, Family)] = &[
    ("gemma3_text", gemma3::architecture),
    ("gemma4_text", gemma4::architecture),
    ("gemma4_unified_text", gemma4::unified),
    ("gpt_oss", gpt_oss::architecture),
    ("granite", granite::dense),
    ("granitemoe", granite::mixture),
    ("llama", llama::architecture),
    ("ministral3", ministral3::architecture),
    ("mistral", mistral::architecture),
    ("mixtral", mixtral::architecture),
    ("olmo2", olmo::olmo2),
    ("olmo3", olmo::olmo3),
    ("phi3", phi3::architecture),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_5_moe_text", qwen3_5::mixture),
    ("qwen3_5_text", qwen3_5::dense),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen4_exp_text", qwen4::experimental),
    ("qwen4_moe_text", qwen4::mixture),
    ("qwen4_text", qwen4::dense),
    ("smollm3", smollm3::architecture),
];

impl Architecture {
    /// Reads the `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        Self::parse(&Self::as_written(folder)?, &folder.join(FILE))
    }

    /// The same file, unchecked.
    pub fn as_written(folder: &Path) -> Result<Value> {
        let help = "set model.path to a Hugging Face model's folder, or to its name on the hub";
        read_json(&folder.join(FILE), help)
    }

    /// `path` is for messages.
    pub fn parse(json: &Value, path: &Path) -> Result<Self> {
        let config = Config { json, path };
        let name: String = config.required("model_type", Config::get)?;
        match WRAPPERS.iter().find(|wrapper| wrapper.model_type == name) {
            Some(wrapper) => wrapped(wrapper, config),
            None => with_quantization(family(&name, config)?(config)?, config),
        }
    }
}

fn family(model_type: &str, config: Config) -> Result<Family> {
    if let Some((_, family)) = FAMILIES.iter().find(|(own, _)| *own == model_type) {
        return Ok(*family);
    }
    let families = FAMILIES.iter().map(|(name, _)| *name);
    let known = Vec::from_iter(families.chain(WRAPPERS.iter().map(|it| it.model_type))).join(", ");
    let help = format!("use a model such as Llama or Qwen, whose model_type is one of {known}");
    Err(config.refuse(format!("{model_type:?} models are not supported"), &help))
}

/// The text model of a multimodal one.
fn wrapped(wrapper: &Wrapper, config: Config) -> Result<Architecture> {
    let text = Config { json: &wrapper.text_config(config)?, ..config };
    let family = match wrapper.text {
        TextFamily::Always(family) => family,
        TextFamily::Named { default } => {
            family(Wrapper::text_type(config)?.as_deref().unwrap_or(default), config)?
        }
    };
    let alone = family(text)?;
    let names = wrapper.names(alone.names);
    with_quantization(Architecture { names, is_multimodal: true, ..alone }, text)
}

fn with_quantization(architecture: Architecture, config: Config) -> Result<Architecture> {
    let published = quantization::published(config, &architecture.names)?;
    Ok(Architecture { published, ..architecture })
}

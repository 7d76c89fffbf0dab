//! `rpipe.json`: what saved weights say of their own training, wherever their folder is taken.
//!
//! It goes with results that are shared, so it holds no path.

use std::fs;
use std::path::Path;

use rpipe_engine::RECORD;
use rpipe_recipes::{ChatTemplate, Quantize, Recipe, SavedFile};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::history::Evaluated;

const FILE: &str = "rpipe.json";

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Provenance {
    /// Null if it is not known.
    pub fingerprint: Value,
    pub chat: Option<ChatFormat>,
    /// `model.quantize`, unless that was `"none"`.
    pub quantize: Option<String>,
    /// `data.split_seed`, so that a later run holds out the rows that this one did.
    pub split_seed: Option<u64>,
    /// The CRC-32 of the card as rpipe wrote it, which tells whether the user has edited it.
    pub card: Option<u32>,
    /// How many results the run's folder had before this one.
    pub generation: u64,
    /// The step of a result that is a run's best, and not its last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    /// The weight of each reward that was an app's function.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reward_functions: Vec<f64>,
    /// The evaluation of the result itself, where that is not quite the model that the run evaluated.
    pub as_saved: Option<Evaluated>,
}

/// How rows were turned into text, beside the template itself.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ChatFormat {
    /// Whether `model.chat_template` was `"none"`.
    pub is_plain: bool,
    pub template_args: toml::Table,
    pub eos_token: Option<String>,
    pub system: Option<String>,
}

impl Provenance {
    pub fn new(recipe: &Recipe, fingerprint: Value) -> Self {
        let Recipe { model, data, .. } = recipe;
        let chat = ChatFormat {
            is_plain: model.chat_template == ChatTemplate::None,
            template_args: model.template_args.clone(),
            eos_token: model.eos_token.clone(),
            system: data.system.clone(),
        };
        let quantize = (model.quantize != Quantize::None).then(|| model.quantize.to_string());
        let split_seed = Some(data.split_seed());
        Self { fingerprint, chat: Some(chat), quantize, split_seed, ..Self::default() }
    }

    /// Weights from other tools have none. A checkpoint has at least the fingerprint in its record.
    pub fn read(folder: &Path) -> Self {
        let parse = |name| serde_json::from_slice(&fs::read(folder.join(name)).ok()?).ok();
        parse(FILE).or_else(|| parse(RECORD)).unwrap_or_default()
    }

    pub fn file(&self) -> SavedFile {
        SavedFile { name: FILE.into(), contents: format!("{:#}\n", json!(self)).into() }
    }
}

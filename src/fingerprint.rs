//! What a checkpoint knows its model and its data by. It holds no paths, so files may move.

use rpipe_engine::{ModelConfig, Resume, Weights};
use rpipe_recipes::{Counts, Dataset};
use serde_json::{Map, Value, json};

use crate::Job;
use crate::error::{Error, Result};

/// Keys of a model's config that say only what wrote it.
const IDLE: [&str; 2] = ["transformers_version", "_name_or_path"];

/// Each field is text, but for the config. Checkpoints store them, so none may change.
pub(crate) fn of(job: &Job, weights: &Weights) -> Result<Value> {
    let mut config =
        ModelConfig::as_written(job.folder.path())?.as_object().cloned().unwrap_or_default();
    config.retain(|key, _| !IDLE.contains(&key.as_str()));
    let data = data(&job.dataset);
    let weights = match weights {
        Weights::Checkpoint(files) => format!("digest {:032x}", files.digest()?),
        Weights::Random(_) => "random".into(),
        Weights::Given(_) => "given".into(),
    };
    let adapter = match &job.start {
        Some(start) => format!("alpha {}, digest {:032x}", start.alpha, start.digest()?),
        None => "none".into(),
    };
    Ok(json!({ "config": config, "weights": weights, "adapter": adapter, "data": data }))
}

pub(crate) fn data(dataset: &Dataset) -> String {
    let (Counts { examples, tokens, target_tokens, .. }, digest) =
        (dataset.counts(), dataset.digest());
    format!("{examples} examples, {tokens} tokens, {target_tokens} targets, digest {digest:032x}")
}

/// Refuses a checkpoint of another model, or of other data.
pub(crate) fn check(resume: &Resume, now: &Value) -> Result<()> {
    let (was, mut changes) = (resume.fingerprint(), Vec::new());
    let mut compare = |what: &str, was: &Value, now: &Value| {
        let shown =
            |value: &Value| if value.is_null() { "not set".into() } else { value.to_string() };
        changes.extend(
            (was != now).then(|| format!("{what} was {} and is now {}", shown(was), shown(now))),
        );
    };
    let configs = [was, now].map(|it| it["config"].as_object().cloned().unwrap_or_default());
    for key in std::collections::BTreeSet::from_iter(configs.iter().flat_map(Map::keys)) {
        let what = format!("{} in config.json", key.escape_debug());
        compare(&what, &was["config"][key], &now["config"][key]);
    }
    compare("the mark of the model's weights", &was["weights"], &now["weights"]);
    compare("the adapter in lora.from", &was["adapter"], &now["adapter"]);
    compare("the tokenised data", &was["data"], &now["data"]);
    if changes.is_empty() {
        return Ok(());
    }
    Err(Error::setup(
        format!(
            "the job differs from that of {}: {}",
            resume.folder().display(),
            changes.join("; ")
        ),
        "put back the model, tokenizer, template and data that the run began with; to start again, \
         pass --overwrite or set another output.dir",
    ))
}

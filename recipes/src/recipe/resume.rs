//! Going on with a run: what its recipe takes over from the one it began with, and what may differ.

use std::collections::HashMap;
use std::path::Path;

use toml::{Table, Value};

use super::rewards::Reward;
use super::sections::{self, KnownKey, Recipe};
use super::values::Precision::{Auto, Bf16, F32};
use super::values::{ModelPath, Objective, Overlap};
use crate::error::excerpt;
use crate::{Error, Result};

/// The cure for a recipe that differs from that of the run to be resumed.
pub const UNDO_THE_CHANGE: &str =
    "undo the change to resume; to start again, pass --overwrite or set another output.dir";

impl Recipe {
    /// As [`Recipe::load`], for the recipe that a run saved.
    ///
    /// One with no `data.split_seed` was saved before that key and two others existed. It gets the
    /// values that it ran with.
    pub fn load_saved(file: &Path, overrides: &[String]) -> Result<Self> {
        let mut recipe = Self::load(file, overrides)?;
        let Self { model, data, lora, train, .. } = &mut recipe;
        model.written_args.retain(|name| overrides.iter().any(|it| it.contains(name.as_str())));
        if data.split_seed.is_none() {
            data.split_seed = Some(train.seed);
            data.eval_overlap = data.eval_overlap.or(data.eval.as_ref().map(|_| Overlap::Keep));
            lora.inherit = lora.inherit.or(lora.from.as_ref().map(|_| false));
        }
        Ok(recipe)
    }

    /// The recipe in `file`, which a run saved, unless this one would train in another way.
    ///
    /// What this one leaves open and that run settled is taken over: the template's date, commits
    /// on the hub, the rows' length, the split, the saved type, and what it inherited from an adapter.
    pub fn take_over(&mut self, file: &Path) -> Result<Self> {
        // The model need not be where it was.
        let mut moved = vec![format!("model.path={}", Value::from(self.model.path.to_string()))];
        if matches!(self.model.path, ModelPath::Folder(_)) {
            moved.push("model.revision=main".into());
        }
        let earlier = Self::load_saved(file, &moved)?;
        let mut now = self.clone();
        now.model.template_date = now.model.template_date.or(earlier.model.template_date);
        if now.model.revision == "main" {
            now.model.revision.clone_from(&earlier.model.revision);
        }
        let mut earlier_data = earlier.data.clone();
        let commits = Vec::from_iter(earlier_data.hub_revisions());
        for (name, revision) in now.data.hub_revisions().filter(|(_, it)| *it == "main") {
            if let Some((_, commit)) = commits.iter().find(|(other, _)| *other == name) {
                revision.clone_from(commit);
            }
        }
        now.data.max_length = now.data.max_length.or(earlier.data.max_length);
        now.data.split_seed = now.data.split_seed.or(earlier.data.split_seed);
        now.data.eval_overlap = now.data.eval_overlap.or(earlier.data.eval_overlap);
        now.output.dtype = now.output.dtype.or(earlier.output.dtype);
        now.lora.inherit = now.lora.inherit.or(earlier.lora.inherit);
        if now.lora.from.is_some() && now.model.add_tokens.is_empty() {
            now.model.add_tokens.clone_from(&earlier.model.add_tokens);
        }
        if now.lora.inherits() {
            now.model.eos_token = now.model.eos_token.or(earlier.model.eos_token.clone());
            now.data.system = now.data.system.or(earlier.data.system.clone());
            for (name, value) in &earlier.model.template_args {
                now.model.template_args.entry(name).or_insert(value.clone());
            }
        }
        let changes = changes(&earlier, &now);
        if !changes.is_empty() {
            return Err(Error::new(
                format!("the recipe differs from {}: {}", file.display(), changes.join("; ")),
                UNDO_THE_CHANGE,
            ));
        }
        *self = now;
        Ok(earlier)
    }
}

fn changes(earlier: &Recipe, now: &Recipe) -> Vec<String> {
    let keeps_precision =
        matches!(earlier.train.precision, F32 | Bf16) && now.train.precision == Auto;
    let is_free = |key: &KnownKey| {
        key.may_change_on_resume || keeps_precision && key.full() == "train.precision"
    };
    let before = HashMap::from_iter(sections::write(earlier));
    let after = HashMap::from_iter(sections::write(now));
    let change = |key: KnownKey| {
        let value = |all: &HashMap<_, Table>| all.get(key.section)?.get(key.name).cloned();
        let in_words = |value: Option<Value>| value.map_or("not set".into(), excerpt);
        let was = value(&before);
        let is = value(&after);
        (was != is)
            .then(|| format!("{} was {} and is now {}", key.full(), in_words(was), in_words(is)))
    };
    let [was, is] =
        [earlier, now].map(|it| Vec::from_iter(it.rewards.iter().map(Reward::lasting_keys)));
    let has_other_rewards = now.train.objective == Objective::Grpo && was != is;
    let of_rewards = has_other_rewards.then(|| "the [[rewards]] are others".into());
    KnownKey::all().filter(|key| !is_free(key)).filter_map(change).chain(of_rewards).collect()
}

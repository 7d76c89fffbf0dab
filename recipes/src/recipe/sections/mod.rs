//! A file for each section: its checked type, its defaults, and the one table that states its keys.

mod data;
mod hardware;
mod lora;
mod model;
mod objectives;
mod output;
mod train;

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::key::{JobKind, Key, Rival};
use super::rewards::{self, Reward};
use super::values::{Method, Objective, SaveEvery};
use crate::Result;
use crate::toml_file::Choice;
use crate::toml_file::Setting;

pub use data::DataSection;
pub use hardware::HardwareSection;
pub use lora::LoraSection;
pub use model::ModelSection;
pub use objectives::{DpoSection, GrpoSection, KtoSection};
pub use output::OutputSection;
pub use train::TrainSection;

/// One fine-tuning job. Every path in it is absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// The model to start from.
    pub model: ModelSection,
    /// The rows to train on.
    pub data: DataSection,
    /// The adapter.
    pub lora: LoraSection,
    /// The optimizer and the length of the run.
    pub train: TrainSection,
    /// The settings of DPO,
    pub dpo: DpoSection,
    /// of KTO,
    pub kto: KtoSection,
    /// and of GRPO.
    pub grpo: GrpoSection,
    /// What answers are scored by, in GRPO and in `eval --generate`.
    pub rewards: Vec<Reward>,
    /// Where it runs.
    pub hardware: HardwareSection,
    /// Where the results go.
    pub output: OutputSection,
}

/// In the order of a saved recipe.
const SECTIONS: [&dyn AnySection; 9] = [
    &SectionTable {
        name: "model",
        keys: model::KEYS,
        of: |it| &it.model,
        of_mut: |it| &mut it.model,
    },
    &SectionTable { name: "data", keys: data::KEYS, of: |it| &it.data, of_mut: |it| &mut it.data },
    &SectionTable { name: "lora", keys: lora::KEYS, of: |it| &it.lora, of_mut: |it| &mut it.lora },
    &SectionTable {
        name: "train",
        keys: train::KEYS,
        of: |it| &it.train,
        of_mut: |it| &mut it.train,
    },
    &SectionTable {
        name: "dpo",
        keys: objectives::DPO_KEYS,
        of: |it| &it.dpo,
        of_mut: |it| &mut it.dpo,
    },
    &SectionTable {
        name: "kto",
        keys: objectives::KTO_KEYS,
        of: |it| &it.kto,
        of_mut: |it| &mut it.kto,
    },
    &SectionTable {
        name: "grpo",
        keys: objectives::GRPO_KEYS,
        of: |it| &it.grpo,
        of_mut: |it| &mut it.grpo,
    },
    &SectionTable {
        name: "hardware",
        keys: hardware::KEYS,
        of: |it| &it.hardware,
        of_mut: |it| &mut it.hardware,
    },
    &SectionTable {
        name: "output",
        keys: output::KEYS,
        of: |it| &it.output,
        of_mut: |it| &mut it.output,
    },
];

/// The user's settings, by their full keys.
pub(super) type ByKey = BTreeMap<String, Setting>;

/// What a [`Key`] says besides how it is read and written.
pub(super) struct KnownKey {
    pub section: &'static str,
    pub name: &'static str,
    pub other_names: &'static [&'static str],
    pub if_missing: Option<&'static str>,
    /// The full key of its rival.
    pub rival: Option<String>,
    pub is_table: bool,
    pub may_change_on_resume: bool,
}

impl KnownKey {
    pub fn all() -> impl Iterator<Item = Self> {
        SECTIONS.into_iter().flat_map(AnySection::keys)
    }

    pub fn find(full: &str) -> Option<Self> {
        Self::all().find(|key| key.full() == full)
    }

    /// As in `train.steps`.
    pub fn full(&self) -> String {
        format!("{}.{}", self.section, self.name)
    }
}

pub(super) fn names() -> [&'static str; 9] {
    SECTIONS.map(AnySection::name)
}

/// Raw settings to checked types. The run goes to `default_dir` unless they name another.
pub(super) fn read(settings: &ByKey, default_dir: PathBuf) -> Result<Recipe> {
    let mut recipe = Recipe {
        model: ModelSection::default(),
        data: DataSection::default(),
        lora: LoraSection::default(),
        train: TrainSection::default(),
        dpo: DpoSection::default(),
        kto: KtoSection::default(),
        grpo: GrpoSection::default(),
        rewards: settings.get(rewards::KEY).map(Reward::list).transpose()?.unwrap_or_default(),
        hardware: HardwareSection::default(),
        output: OutputSection::new(default_dir),
    };
    for section in SECTIONS {
        section.read(&mut recipe, settings)?;
    }
    for section in SECTIONS {
        section.check(&recipe, settings)?;
    }
    Ok(recipe)
}

/// Each section of a saved recipe, by name.
pub(super) fn write(recipe: &Recipe) -> impl Iterator<Item = (&'static str, toml::Table)> {
    let applies = |name: &str| match Objective::from_word(name) {
        Some(objective) => objective == recipe.train.objective,
        None => name != "lora" || recipe.train.method == Method::Lora,
    };
    let sections = SECTIONS.into_iter().filter(move |section| applies(section.name()));
    sections.map(|section| (section.name(), section.write(recipe)))
}

/// A section's keys, and its place in a recipe.
struct SectionTable<S: 'static> {
    name: &'static str,
    keys: &'static [Key<S>],
    of: fn(&Recipe) -> &S,
    of_mut: fn(&mut Recipe) -> &mut S,
}

/// A [`SectionTable`] of any type.
trait AnySection {
    fn name(&self) -> &'static str;
    fn keys(&self) -> Vec<KnownKey>;
    fn read(&self, recipe: &mut Recipe, settings: &ByKey) -> Result<()>;
    fn check(&self, recipe: &Recipe, settings: &ByKey) -> Result<()>;
    fn write(&self, recipe: &Recipe) -> toml::Table;
}

impl<S> SectionTable<S> {
    fn full(&self, name: &str) -> String {
        format!("{}.{name}", self.name)
    }

    /// The keys that the user has set.
    fn given<'a>(&self, settings: &'a ByKey) -> impl Iterator<Item = (&Key<S>, &'a Setting)> {
        self.keys.iter().filter_map(|key| Some((key, settings.get(&self.full(key.name))?)))
    }
}

impl<S> AnySection for SectionTable<S> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn keys(&self) -> Vec<KnownKey> {
        let known = |key: &Key<S>| KnownKey {
            section: self.name,
            name: key.name,
            other_names: key.other_names,
            if_missing: key.if_missing,
            rival: key.rival.map(|rival| self.full(rival.name())),
            is_table: key.is_table,
            may_change_on_resume: key.may_change_on_resume,
        };
        self.keys.iter().map(known).collect()
    }

    fn read(&self, recipe: &mut Recipe, settings: &ByKey) -> Result<()> {
        for (key, setting) in self.given(settings) {
            if let Some(Rival::ConflictsWith(rival)) = key.rival
                && settings.contains_key(&self.full(rival))
            {
                let fault = format!("conflicts with {}", self.full(rival));
                return Err(setting.error(&fault, "remove one of the two"));
            }
            (key.read)((self.of_mut)(recipe), setting)?;
        }
        Ok(())
    }

    fn check(&self, recipe: &Recipe, settings: &ByKey) -> Result<()> {
        let job = JobKind {
            method: recipe.train.method,
            objective: recipe.train.objective,
            length: recipe.train.length,
            has_held_out_rows: recipe.data.eval.is_some(),
            keeps_checkpoints: recipe.output.save_every != SaveEvery::Never,
        };
        let section = (self.of)(recipe);
        self.given(settings).try_for_each(|(key, setting)| (key.check)(section, setting, &job))
    }

    fn write(&self, recipe: &Recipe) -> toml::Table {
        let section = (self.of)(recipe);
        self.keys.iter().filter_map(|key| Some((key.name.into(), (key.write)(section)?))).collect()
    }
}

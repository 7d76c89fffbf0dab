//! A recipe from its file, and back.

use std::path::{Path, PathBuf};

use super::sections::{self, HardwareSection, KnownKey, Recipe, TrainSection};
use super::settings::RawSettings;
use super::sources::Origin;
use super::values::{ChatTemplate, ModelPath};
use crate::Result;

impl Recipe {
    /// Reads a recipe file, with overrides of the form `section.key=value` applied in order.
    ///
    /// Paths in the file are relative to the file, and paths in overrides to the working folder.
    pub fn load(path: impl AsRef<Path>, overrides: &[String]) -> Result<Self> {
        whole_recipe(&RawSettings::read(path.as_ref(), overrides)?)
    }

    /// A recipe of these keys alone, each applied as an override is.
    pub fn of(values: &[(String, toml::Value)]) -> Result<Self> {
        whole_recipe(&RawSettings::of(values, "recipe")?)
    }

    /// The recipe with every default filled in. It loads back to the same job from any folder.
    pub fn to_toml(&self) -> String {
        let rewards = self.rewards.iter().map(|reward| ("[rewards]", reward.to_toml()));
        let sections = sections::write(self).chain(rewards).map(|(name, table)| {
            let lines = table.iter().map(|(key, value)| format!("{key} = {value}\n"));
            format!("[{name}]\n{}", lines.collect::<String>())
        });
        sections.collect::<Vec<_>>().join("\n")
    }

    /// A path that [`Recipe::to_toml`] cannot spell, as it is not UTF-8.
    pub fn unwritable_path(&self) -> Option<&Path> {
        let mut paths = vec![&self.output.dir];
        paths.extend(&self.lora.from);
        paths.extend(&self.hardware.offload_dir);
        if let ModelPath::Folder(folder) = &self.model.path {
            paths.push(folder);
        }
        if let ChatTemplate::File(file) = &self.model.chat_template {
            paths.push(file);
        }
        for source in self.data.sources() {
            if let Origin::Path(path) = &source.origin {
                paths.push(path);
            }
        }
        paths.into_iter().map(PathBuf::as_path).find(|path| path.to_str().is_none())
    }
}

/// The `[train]` and `[hardware]` sections that these keys make, where there is no recipe.
pub fn engine_sections(
    values: &[(String, toml::Value)],
) -> Result<(TrainSection, HardwareSection)> {
    let recipe = read(&RawSettings::of(values, "settings")?)?;
    Ok((recipe.train, recipe.hardware))
}

fn whole_recipe(settings: &RawSettings) -> Result<Recipe> {
    for key in KnownKey::all() {
        if let Some(help) = key.if_missing {
            settings.require(&key.full(), help)?;
        }
    }
    read(settings)
}

fn read(settings: &RawSettings) -> Result<Recipe> {
    let name = settings.file.file_stem().unwrap_or_default();
    sections::read(&settings.by_key, settings.working_folder.join("runs").join(name))
}

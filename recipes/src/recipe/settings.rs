//! Raw settings from the file and from `--set`, each with the place it came from.

use std::path::{Path, PathBuf};

use toml::Value;

use super::rewards;
use super::sections::{self, ByKey, KnownKey};
use super::{unknown, yaml};
use crate::error::excerpt;
use crate::toml_file::{Section, Setting, TableEntry, closest, join};
use crate::{Error, Result};

/// Every key that the user set, all of them known.
pub(super) struct RawSettings {
    pub file: PathBuf,
    pub working_folder: PathBuf,
    pub by_key: ByKey,
}

impl RawSettings {
    pub fn read(file: &Path, overrides: &[String]) -> Result<Self> {
        let mut settings = Self::empty(file)?;
        settings.add_file()?;
        for assignment in overrides {
            settings.add_override(assignment)?;
        }
        settings.checked()
    }

    /// `name` stands for the file in messages.
    pub fn of(values: &[(String, Value)], name: &str) -> Result<Self> {
        let mut settings = Self::empty(Path::new(name))?;
        for (key, value) in values {
            settings.replace(key, value.clone(), None, name.into());
        }
        settings.checked()
    }

    fn empty(file: &Path) -> Result<Self> {
        let working_folder = std::env::current_dir().map_err(|cause| {
            Error::new(format!("the working folder is gone: {cause}"), "change to another folder")
                .caused_by(&cause)
        })?;
        Ok(Self { file: file.to_owned(), working_folder, by_key: ByKey::new() })
    }

    fn checked(self) -> Result<Self> {
        for setting in self.by_key.values() {
            unknown::check(&setting.key).map_err(|error| error.at(&setting.place))?;
        }
        Ok(self)
    }

    fn add_file(&mut self) -> Result<()> {
        let top = Section::read(&self.file, "give the path of a recipe file, written in TOML")
            .map_err(|error| yaml::refusal(&self.file).unwrap_or(error))?;
        let mut base = join(&self.working_folder, &self.file);
        base.pop();
        let mut add = |setting: Setting| {
            self.by_key.insert(setting.key.clone(), Setting { base: base.clone(), ..setting });
        };
        for TableEntry { name, setting, sections: tables } in top.entries {
            if !setting.value.is_table() {
                add(setting);
                continue;
            }
            if name == rewards::KEY {
                let help = "start each reward with [[rewards]], in double brackets";
                return Err(
                    Error::new("[rewards] is not a list of sections", help).at(setting.place)
                );
            }
            if !sections::names().contains(&name.as_str()) {
                let near = sections::names().into_iter().find(|ours| name.starts_with(ours));
                let help = match near.or_else(|| closest(&name, &sections::names())) {
                    Some(right) => format!("did you mean [{right}]?"),
                    None => unknown::sections_help(),
                };
                let error = Error::new(format!("unknown section [{}]", excerpt(name)), help);
                return Err(error.at(setting.place));
            }
            for entry in tables.into_iter().flat_map(|section| section.entries) {
                add(entry.setting);
            }
        }
        Ok(())
    }

    fn add_override(&mut self, assignment: &str) -> Result<()> {
        let place = format!("--set {}", excerpt(assignment));
        let Some((key, typed)) = assignment.split_once('=') else {
            let help = "write --set section.key=value, such as --set train.steps=10";
            return Err(Error::new("there is no value", help).at(place));
        };
        let typed = typed.trim();
        // As text, Python's `False` would be true in a template.
        let is_flag = key.trim().starts_with("model.template_args.")
            && ["true", "false"].iter().any(|flag| typed.eq_ignore_ascii_case(flag));
        let spelt = if is_flag { typed.to_lowercase() } else { typed.into() };
        let value = spelt.parse().unwrap_or_else(|_| Value::from(typed));
        let typed = (value.as_str().is_none_or(|text| text == typed)).then(|| typed.to_string());
        self.replace(key.trim(), value, typed, place);
        Ok(())
    }

    fn replace(
        &mut self,
        mut key: &str,
        mut value: Value,
        mut typed: Option<String>,
        place: String,
    ) {
        // `data.columns.prompt=question` changes one entry of a table and keeps the others.
        if let Some((table_key, entry)) = key.rsplit_once('.')
            && KnownKey::find(table_key).is_some_and(|known| known.is_table)
        {
            let old = self.by_key.get(table_key).and_then(|old| old.value.as_table());
            let mut table = old.cloned().unwrap_or_default();
            table.insert(entry.to_string(), value);
            key = table_key;
            value = Value::Table(table);
            typed = None;
        }
        for known in KnownKey::all() {
            let pair = known.rival.clone().map(|rival| [rival, known.full()]);
            if let Some(pair) = pair.filter(|pair| pair.iter().any(|one| one == key)) {
                self.by_key.retain(|set, _| !pair.contains(set));
            }
        }
        let key = key.to_string();
        let base = self.working_folder.clone();
        self.by_key.insert(key.clone(), Setting { key, value, place, base, typed });
    }

    pub fn require(&self, key: &str, help: &str) -> Result<()> {
        if self.by_key.contains_key(key) {
            return Ok(());
        }
        Err(Error::new(format!("{key} is missing"), help).at(self.file.display()).about(key))
    }
}

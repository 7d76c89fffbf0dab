//! Reading the keys of a `config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::arch::Architecture;
use crate::error::{Error, Result};

/// What reads the configs of one `model_type`.
pub(super) type Family = fn(Config) -> Result<Architecture>;

/// A JSON object whose errors name the file and the key.
#[derive(Clone, Copy)]
pub(super) struct Config<'a> {
    pub json: &'a Value,
    pub path: &'a Path,
}

impl<'a> Config<'a> {
    pub fn refuse(self, problem: impl std::fmt::Display, help: &str) -> Error {
        Error::setup(format!("{}: {problem}", self.path.display()), help)
    }

    pub fn invalid(self, problem: impl std::fmt::Display) -> Error {
        self.refuse(problem, "mend the file, or download it again")
    }

    pub fn unsupported(self, what: impl std::fmt::Display) -> Error {
        self.refuse(
            format!("{what} is not supported"),
            "use a model with its family's usual layers, such as Llama's",
        )
    }

    /// Its keys, over those of `defaults`.
    pub fn over(self, mut defaults: Value) -> Value {
        for (key, value) in self.json.as_object().into_iter().flatten() {
            defaults[key] = value.clone();
        }
        defaults
    }

    pub fn inside(self, key: &str) -> Self {
        Self { json: &self.json[key], ..self }
    }

    /// A layer's keys in `per_layer_config`, if the config has that. Only the `allowed` ones may be there.
    pub fn of_layer(self, layer: usize, allowed: &[&str]) -> Result<Option<Map<String, Value>>> {
        if self.json.get("per_layer_config").is_none() {
            return Ok(None);
        }
        let all: BTreeMap<String, Map<_, _>> = self.get("per_layer_config")?.unwrap_or_default();
        let own = all.into_iter().find(|(number, _)| number.parse() == Ok(layer));
        let own = own.map(|(_, keys)| keys).unwrap_or_default();
        match own.keys().find(|key| !allowed.contains(&key.as_str())) {
            Some(key) => Err(self.unsupported(format!("{key} in per_layer_config"))),
            None => Ok(Some(own)),
        }
    }

    /// `None` if the key is absent or null.
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.json[key].clone())
            .map_err(|cause| self.invalid(format!("{key}: {cause}")))
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(value) if value <= 0.0 => Err(self.invalid(format!("{key} must be above 0"))),
            value => Ok(value),
        }
    }

    /// Bounded, so that no product of sizes overflows.
    pub fn size(self, key: &str) -> Result<Option<usize>> {
        match self.get::<usize>(key)? {
            Some(size) if !(1..=1 << 24).contains(&size) => {
                Err(self.invalid(format!("{key} cannot be {size}")))
            }
            size => Ok(size),
        }
    }

    /// As in transformers, `default` stands for an absent key, but not for a null one.
    pub fn size_or(self, key: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.json.get(key).is_some() { self.size(key) } else { Ok(default) }
    }

    pub fn required<T>(self, key: &str, read: fn(Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.invalid(format!("{key} is missing")))
    }

    pub fn flag(self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }
}

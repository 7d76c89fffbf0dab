//! A recipe from a path or from a dict of sections.

use std::path::PathBuf;

use pyo3::prelude::*;
use rpipe::Recipe;
use serde_json::{Map, Value};

use crate::values::{PyValue, from_python, python_error, setup_error};

/// The recipe in `source`, with the values that `set` has for keys such as `train.steps`.
pub fn read(source: &PyValue, set: Option<&PyValue>) -> PyResult<Recipe> {
    let set = settings(set)?;
    if let Ok(file) = source.extract::<PathBuf>() {
        let overrides = overrides(&set)?;
        return Recipe::load(file, &Vec::from_iter(overrides.iter().map(String::as_str)))
            .map_err(python_error);
    }
    let mut builder = Recipe::builder();
    for (section, value) in from_python::<Map<String, Value>>(source, "the recipe")? {
        builder = match value {
            Value::Object(keys) => keys
                .iter()
                .fold(builder, |it, (key, value)| it.set(&format!("{section}.{key}"), value)),
            other => builder.set(&section, other),
        };
    }
    set.iter().fold(builder, |it, (key, value)| it.set(key, value)).build().map_err(python_error)
}

pub fn settings(set: Option<&PyValue>) -> PyResult<Map<String, Value>> {
    set.map_or(Ok(Map::new()), |set| from_python(set, "set"))
}

/// Each as `--set` takes it.
pub fn overrides(set: &Map<String, Value>) -> PyResult<Vec<String>> {
    let assignment = |(key, value): (&String, &Value)| match toml::Value::try_from(value) {
        Ok(value) => Ok(format!("{key}={value}")),
        Err(cause) => Err(setup_error(
            format!("{key} cannot be {value}: {cause}"),
            "leave out a key that has no value",
        )),
    };
    set.iter().map(assignment).collect()
}

/// A recipe's `output.dir`.
#[pyfunction]
pub fn output_dir(recipe: &PyValue, set: &PyValue) -> PyResult<PathBuf> {
    Ok(read(recipe, Some(set))?.output_dir().into())
}

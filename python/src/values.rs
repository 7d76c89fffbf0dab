//! Values and errors, between Rust and Python. Values go by way of JSON, so they have the command's fields.

use pyo3::prelude::*;
use rpipe::ErrorKind;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

pyo3::import_exception!(rpipe._errors, SetupError);
pyo3::import_exception!(rpipe._errors, RunError);
pyo3::import_exception!(rpipe._errors, RpipeWarning);

/// Any Python object.
pub type PyValue<'py> = Bound<'py, PyAny>;

pub fn to_python<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<PyValue<'py>> {
    py.import("json")?.call_method1("loads", (json!(value).to_string(),))
}

/// `what` names the value in an error.
pub fn from_python<T: DeserializeOwned>(value: &PyValue, what: &str) -> PyResult<T> {
    let text = value.py().import("rpipe._rows")?.call_method1("to_json", (value, what))?;
    let parsed = serde_json::from_str(text.extract()?).and_then(serde_json::from_value);
    parsed.map_err(|cause| {
        setup_error(format!("cannot use {what}: {cause}"), "see help(rpipe) for its form")
    })
}

pub fn setup_error(problem: String, help: &'static str) -> PyErr {
    SetupError::new_err((problem, help))
}

pub fn python_error(error: rpipe::Error) -> PyErr {
    let parts = (error.to_string(), error.help().map(String::from));
    match error.kind() {
        ErrorKind::Setup => SetupError::new_err(parts),
        _ => RunError::new_err(parts),
    }
}

//! `rpipe._native`: the public Rust API, with Python's values, errors and signals. The GIL is released
//! while rpipe works.

#[path = "../../src/bin/rpipe/main.rs"]
#[expect(dead_code, reason = "Python has the main function")]
mod command;
mod commands;
mod listener;
mod recipe;
mod trainer;
mod values;

use std::ffi::OsString;
use std::process::ExitCode;

use pyo3::prelude::*;

/// Runs a command line of `rpipe`, and gives its exit status.
#[pyfunction]
fn execute(py: Python, line: Vec<OsString>) -> Option<u8> {
    let code = py.detach(|| command::execute(line));
    (0..=u8::MAX).find(|status| ExitCode::from(*status) == code)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::commands::{evaluate, export, finetune, generate, merge, plan};
    #[pymodule_export]
    use super::execute;
    #[pymodule_export]
    use super::recipe::output_dir;
    #[pymodule_export]
    use super::trainer::{Job, StepHandle, Trainer};
}

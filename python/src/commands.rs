//! The calls that match the commands. Their options are dicts with the fields of the Rust ones.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use rpipe::{
    Completion, EarlierRun, EvaluateOptions, ExportOptions, GenerateOptions, Generator,
    MergeOptions, Outcome, Plan, Run,
};
use serde_json::{Value, json};

use crate::listener::Listener;
use crate::recipe;
use crate::values::{PyValue, from_python, setup_error, to_python};

/// A function from a step's answers, each with its `row`, to their scores; and its weight.
#[derive(FromPyObject)]
pub struct WeightedReward {
    score: Py<PyAny>,
    weight: f64,
}

/// Gives the result's folder.
#[pyfunction]
pub fn finetune(
    recipe: &PyValue,
    set: &PyValue,
    resume: bool,
    overwrite: bool,
    rewards: Vec<WeightedReward>,
    on_event: Py<PyAny>,
) -> PyResult<Option<PathBuf>> {
    let py = recipe.py();
    let earlier = match (resume, overwrite) {
        (true, true) => {
            return Err(setup_error(
                "resume cannot go with overwrite".into(),
                "pass one of the two",
            ));
        }
        (true, false) => EarlierRun::Resume,
        (false, true) => EarlierRun::Replace,
        (false, false) => EarlierRun::Refuse,
    };
    let mut run = Run::new(&recipe::read(recipe, Some(set))?, earlier);
    let listener = Arc::new(Listener::new(Some(on_event)).stopping(run.stop_handle()));
    for WeightedReward { score, weight } in rewards {
        let listener = Arc::clone(&listener);
        run = run.with_reward(weight, move |all: &[Completion]| {
            let all =
                Vec::from_iter(all.iter().map(|it| json!({ "answer": it.answer, "row": it.row })));
            let scores = listener
                .exception
                .call(|py| score.bind(py).call1((to_python(py, &all)?,))?.extract());
            scores.ok_or_else(|| "it raised an exception".into())
        });
    }
    Ok(match listener.detach(py, || run.train(|event| listener.hear(event)))? {
        Outcome::Finished { result, .. } => Some(result),
        _ => None,
    })
}

#[pyfunction]
pub fn plan<'py>(
    recipe: &PyValue<'py>,
    set: &PyValue,
    machine: Option<&str>,
    ram: Option<&str>,
) -> PyResult<PyValue<'py>> {
    let py = recipe.py();
    let recipe = &recipe::read(recipe, Some(set))?;
    if machine.is_none() && ram.is_some() {
        return Err(setup_error(
            "ram is that of a described machine".into(),
            "pass machine too, or set hardware.ram",
        ));
    }
    let listener = Listener::default();
    let plan = listener.detach(py, || {
        let observer = |event: rpipe::Event| listener.hear(event);
        match (machine, ram) {
            (Some(machine), Some(ram)) => {
                Plan::for_machine_with_ram(recipe, machine, ram, observer)
            }
            (Some(machine), None) => Plan::for_machine(recipe, machine, observer),
            (None, _) => Plan::new(recipe, observer),
        }
    })?;
    to_python(py, &plan)
}

#[pyfunction]
pub fn evaluate<'py>(
    path: PathBuf,
    set: &PyValue,
    generate: bool,
    options: &PyValue<'py>,
    on_event: Py<PyAny>,
) -> PyResult<PyValue<'py>> {
    let py = options.py();
    let mut options: EvaluateOptions = from_python(options, "the options")?;
    options.overrides = recipe::overrides(&recipe::settings(Some(set))?)?;
    let listener = Listener::new(Some(on_event));
    let figures = listener.detach(py, || {
        let observer = |event: rpipe::Event| listener.hear(event);
        match generate {
            true => rpipe::evaluate_answers(path, &options, observer).map(|it| json!(it)),
            false => rpipe::evaluate(path, &options, observer).map(|it| json!(it)),
        }
    })?;
    to_python(py, &figures)
}

/// Each prompt is a user's turn, a list of messages, or a row.
#[pyfunction]
pub fn generate<'py>(
    model: PathBuf,
    prompts: &PyValue<'py>,
    options: &PyValue,
    on_event: Py<PyAny>,
) -> PyResult<PyValue<'py>> {
    let py = prompts.py();
    let options: GenerateOptions = from_python(options, "the options")?;
    let prompts: Vec<Value> = from_python(prompts, "the prompts")?;
    let listener = Listener::new(Some(on_event));
    let answers = listener.detach(py, || {
        let mut generator = Generator::new(model, &options, |event| listener.hear(event))?;
        let prompt = |given: &Value| match given {
            Value::String(text) => generator.prompt(text),
            Value::Array(messages) => generator.prompt_of_row(&json!({ "messages": messages })),
            row => generator.prompt_of_row(row),
        };
        let prompts = prompts.iter().map(prompt).collect::<Result<Vec<_>, _>>()?;
        let answers = generator.answer_all(&prompts, |event| listener.hear(event))?;
        answers.inspect(|_| listener.check_signals()).collect::<Result<Vec<_>, _>>()
    })?;
    to_python(py, &answers)
}

#[pyfunction]
pub fn merge(run: PathBuf, out: PathBuf, options: &PyValue, on_event: Py<PyAny>) -> PyResult<()> {
    let py = options.py();
    let options: MergeOptions = from_python(options, "the options")?;
    let listener = Listener::new(Some(on_event)).stopping(options.stop.clone());
    listener.detach(py, || rpipe::merge(run, out, &options, |event| listener.hear(event)))
}

#[pyfunction]
pub fn export(
    model: PathBuf,
    out: PathBuf,
    options: &PyValue,
    on_event: Py<PyAny>,
) -> PyResult<PathBuf> {
    let py = options.py();
    let options: ExportOptions = from_python(options, "the options")?;
    let listener = Listener::new(Some(on_event)).stopping(options.stop.clone());
    listener.detach(py, || rpipe::export(model, out, &options, |event| listener.hear(event)))
}

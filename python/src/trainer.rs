//! `Job`, `Trainer` and `StepHandle`, for a loop of the user's own. `_native.pyi` describes their calls.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rpipe::{Example, Loss, LossPart, SampleOptions};
use serde::{Deserialize, Serialize};

use crate::listener::{FirstException, Listener};
use crate::recipe;
use crate::values::{PyValue, from_python, python_error, setup_error, to_python};

/// transformers' label for a token that is outside the loss.
const IGNORED: i64 = -100;

/// An example as transformers has it.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct TokenRow {
    input_ids: Vec<u32>,
    labels: Vec<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weights: Option<Vec<f32>>,
}

fn examples(rows: &PyValue) -> PyResult<Vec<Example<'static>>> {
    let label = |label: i64| match label {
        IGNORED => Ok(None),
        id => id
            .try_into()
            .map(Some)
            .map_err(|_| setup_error(format!("{id} is no label"), "give a token's id, or -100")),
    };
    let example = |TokenRow { input_ids, labels, weights }| {
        let example =
            Example::owned(input_ids, labels.into_iter().map(label).collect::<PyResult<_>>()?);
        Ok(weights.into_iter().fold(example, Example::with_weights))
    };
    from_python::<Vec<TokenRow>>(rows, "the examples")?.into_iter().map(example).collect()
}

fn rows<'py, 'a>(
    py: Python<'py>,
    examples: impl IntoIterator<Item = Example<'a>>,
) -> PyResult<PyValue<'py>> {
    let row = |example: Example| TokenRow {
        input_ids: example.input_ids().into(),
        labels: example.labels().iter().map(|label| label.map_or(IGNORED, i64::from)).collect(),
        weights: example.weights().map(Into::into),
    };
    to_python(py, &Vec::from_iter(examples.into_iter().map(row)))
}

/// A recipe made ready: the model found, the data tokenised, and the work fitted to the machine.
#[pyclass(frozen, module = "rpipe")]
pub struct Job(rpipe::Job);

#[pymethods]
impl Job {
    #[new]
    #[pyo3(signature = (recipe, *, set = None, on_event = None))]
    fn new(recipe: &PyValue, set: Option<&PyValue>, on_event: Option<Py<PyAny>>) -> PyResult<Self> {
        let py = recipe.py();
        let recipe = recipe::read(recipe, set)?;
        let listener = Listener::new(on_event);
        listener.detach(py, || rpipe::Job::prepare(&recipe, |event| listener.hear(event))).map(Self)
    }

    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn batch<'py>(&self, py: Python<'py>, step: u64) -> PyResult<PyValue<'py>> {
        rows(py, self.0.batch(step))
    }

    fn held_out<'py>(&self, py: Python<'py>) -> PyResult<PyValue<'py>> {
        rows(py, self.0.held_out())
    }

    fn learning_rate(&self, step: u64) -> f64 {
        self.0.learning_rate(step)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// A job's weights, workers and optimizer.
#[pyclass(frozen, module = "rpipe")]
pub struct Trainer {
    /// There is none once it is closed.
    trainer: Mutex<Option<rpipe::Trainer>>,
    /// That of a loss function, which runs on a worker's thread.
    exception: Arc<FirstException>,
}

/// Waits without the GIL, which a worker may need for a loss function.
fn wait<T: Send>(
    py: Python,
    exception: &FirstException,
    work: impl FnOnce() -> PyResult<T> + Send,
) -> PyResult<T> {
    let ended = py.detach(work);
    exception.raise().and(ended)
}

impl Trainer {
    fn of(trainer: rpipe::Trainer) -> Self {
        Self { trainer: Mutex::new(Some(trainer)), exception: Arc::default() }
    }

    fn with<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut rpipe::Trainer) -> Result<T, rpipe::Error> + Send,
    ) -> PyResult<T> {
        wait(py, &self.exception, || {
            match &mut *self.trainer.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(trainer) => call(trainer).map_err(python_error),
                None => Err(setup_error("the trainer is closed".into(), "make another")),
            }
        })
    }

    fn handle(&self, handle: rpipe::StepHandle) -> StepHandle {
        StepHandle { handle, exception: Arc::clone(&self.exception) }
    }
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (job, *, on_event = None))]
    fn new(py: Python, job: &Job, on_event: Option<Py<PyAny>>) -> PyResult<Self> {
        let listener = Listener::new(on_event);
        listener
            .detach(py, || rpipe::Trainer::new(&job.0, |event| listener.hear(event)))
            .map(Self::of)
    }

    #[staticmethod]
    #[pyo3(signature = (recipe, folder, *, set = None, on_event = None))]
    fn resume(
        recipe: &PyValue,
        folder: PathBuf,
        set: Option<&PyValue>,
        on_event: Option<Py<PyAny>>,
    ) -> PyResult<(Job, Self)> {
        let py = recipe.py();
        let recipe = recipe::read(recipe, set)?;
        let listener = Listener::new(on_event);
        let (job, trainer) = listener
            .detach(py, || rpipe::Trainer::resume(&recipe, folder, |event| listener.hear(event)))?;
        Ok((Job(job), Self::of(trainer)))
    }

    fn forward_backward(&self, examples: &PyValue, learning_rate: f64) -> PyResult<StepHandle> {
        let batch = self::examples(examples)?;
        Ok(self.handle(self.with(examples.py(), |it| it.forward_backward(&batch, learning_rate))?))
    }

    #[pyo3(signature = (examples, learning_rate, loss, *, group_size = 1))]
    fn forward_backward_with(
        &self,
        examples: &PyValue,
        learning_rate: f64,
        loss: Py<PyAny>,
        group_size: usize,
    ) -> PyResult<StepHandle> {
        let batch = self::examples(examples)?;
        let loss =
            PythonLoss { function: loss, group_size, exception: Arc::clone(&self.exception) };
        Ok(self.handle(
            self.with(examples.py(), |it| it.forward_backward_with(&batch, learning_rate, loss))?,
        ))
    }

    fn step(&self, py: Python) -> PyResult<()> {
        self.with(py, rpipe::Trainer::step)
    }

    fn steps_done(&self, py: Python) -> PyResult<u64> {
        self.with(py, |it| Ok(it.steps_done()))
    }

    fn evaluate<'py>(&self, examples: &PyValue<'py>) -> PyResult<PyValue<'py>> {
        let batch = self::examples(examples)?;
        to_python(examples.py(), &self.with(examples.py(), |it| it.evaluate(&batch))?)
    }

    fn log_probs(&self, examples: &PyValue) -> PyResult<Vec<Vec<f32>>> {
        let batch = self::examples(examples)?;
        self.with(examples.py(), |it| it.log_probs(&batch))
    }

    fn reference_log_probs(&self, examples: &PyValue) -> PyResult<Vec<Vec<f32>>> {
        let batch = self::examples(examples)?;
        self.with(examples.py(), |it| it.reference_log_probs(&batch))
    }

    #[pyo3(signature = (prompts, **options))]
    fn generate<'py>(
        &self,
        py: Python<'py>,
        prompts: Vec<Vec<u32>>,
        options: Option<&Bound<PyDict>>,
    ) -> PyResult<PyValue<'py>> {
        let options =
            options.map_or(Ok(SampleOptions::default()), |it| from_python(it, "the options"))?;
        to_python(py, &self.with(py, |it| it.generate(&prompts, options))?)
    }

    fn set_temperature(&self, py: Python, temperature: f64) -> PyResult<()> {
        self.with(py, |it| it.set_temperature(temperature))
    }

    fn save(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.with(py, |it| it.save(folder))
    }

    fn checkpoint(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.with(py, |it| it.checkpoint(folder))
    }

    #[pyo3(signature = (on_event = None))]
    fn poll_events(&self, py: Python, on_event: Option<Py<PyAny>>) -> PyResult<()> {
        let listener = Listener::new(on_event);
        listener.detach(py, || {
            let mut trainer = self.trainer.lock().unwrap_or_else(PoisonError::into_inner);
            trainer.iter_mut().for_each(|it| it.poll_events(|event| listener.hear(event)));
            Ok(())
        })
    }

    fn trace<'py>(&self, py: Python<'py>) -> PyResult<PyValue<'py>> {
        to_python(py, &self.with(py, rpipe::Trainer::trace)?)
    }

    fn close(&self, py: Python) {
        py.detach(|| drop(self.trainer.lock().unwrap_or_else(PoisonError::into_inner).take()));
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

/// A step that may still be running.
#[pyclass(frozen, module = "rpipe")]
pub struct StepHandle {
    handle: rpipe::StepHandle,
    exception: Arc<FirstException>,
}

#[pymethods]
impl StepHandle {
    fn loss(&self, py: Python) -> PyResult<f64> {
        wait(py, &self.exception, || self.handle.loss().map_err(python_error))
    }

    fn report<'py>(&self, py: Python<'py>) -> PyResult<PyValue<'py>> {
        to_python(py, &wait(py, &self.exception, || self.handle.report().map_err(python_error))?)
    }
}

struct PythonLoss {
    function: Py<PyAny>,
    group_size: usize,
    exception: Arc<FirstException>,
}

impl Loss for PythonLoss {
    fn group_size(&self) -> usize {
        self.group_size
    }

    /// After an exception there are no derivatives, which fails the step.
    fn of(&self, group: usize, log_probs: &[&[f32]]) -> LossPart {
        let part = self
            .exception
            .call(|py| self.function.bind(py).call1((group, log_probs.to_vec()))?.extract());
        let (value, derivatives) = part.unwrap_or_default();
        LossPart { value, derivatives }
    }
}

//! What a process that has lost a GPU hands to the next one, and which GPUs that one goes on with.
//!
//! After such a fault the driver promises nothing until the process ends. Every card may then fail
//! to answer, so often only the next process can tell which one is gone.

use std::fmt;
use std::str::FromStr;

use rpipe_devices::check;
use rpipe_devices::cuda::{self, Cuda};
use rpipe_recipes::DeviceName;

use super::outcome::RESUME;
use crate::error::{Error, Restart, Result};
use crate::event::{Event, Tell};
use crate::job::Job;
use crate::recipe::Recipe;

const CHECK_THE_CARD: &str =
    "see `nvidia-smi` and `dmesg`, and check the card's power and its slot";

/// What a failure did to a run's workers.
pub(super) struct WorkerLoss {
    /// The indices of those that still answer.
    pub answering: Vec<usize>,
    /// The step of the newest checkpoint, or 0.
    pub saved_step: u64,
}

/// Names for the workers that mean the same in another process. Ask while they work.
pub(super) fn lasting_names(workers: &[DeviceName]) -> Result<Vec<String>> {
    let name = |worker: &DeviceName| match *worker {
        DeviceName::Cuda(ordinal) => Ok(cuda::usable_gpu(ordinal)?.uuid),
        other => Ok(other.to_string()),
    };
    workers.iter().map(name).collect()
}

impl Restart {
    /// `wanted` is the recipe as it was given, and `workers` are the job's [`lasting_names`].
    pub(super) fn new(wanted: &Recipe, job: &Job, workers: Vec<String>, loss: &WorkerLoss) -> Self {
        let mut recipe = job.recipe().0.clone();
        // The budgets are to be planned again.
        recipe.hardware = wanted.0.hardware.clone();
        let workers = match &loss.answering[..] {
            [] => workers,
            answering => answering.iter().map(|&at| workers[at].clone()).collect(),
        };
        let written_path = recipe.model.written_path.clone();
        Self { recipe: recipe.to_toml(), written_path, workers, saved_step: loss.saved_step }
    }

    /// The error that ends this process. It offers the restart, unless that would only repeat the
    /// `previous` one.
    pub(super) fn offer(self, cause: Error, previous: Option<&Self>) -> Error {
        let is_stuck = previous
            .is_some_and(|it| it.workers == self.workers && it.saved_step == self.saved_step);
        if is_stuck {
            let error = cause.after("a GPU failed again, with no step saved since the restart");
            return error.and_then_try(CHECK_THE_CARD).and_then_try(RESUME);
        }
        cause
            .after("a GPU was lost, so the run can go on only in a new process")
            .and_then_try(CHECK_THE_CARD)
            .and_then_try("resume the run in a new process")
            .with_restart(self)
    }

    pub(super) fn recipe(&self) -> Result<Recipe> {
        let sections: toml::Table = self.recipe.parse().map_err(garbled)?;
        let mut values = Vec::new();
        for (name, section) in sections {
            match section {
                toml::Value::Table(keys) => {
                    values.extend(keys.into_iter().map(|(key, it)| (format!("{name}.{key}"), it)))
                }
                rewards => values.push((name, rewards)),
            }
        }
        let mut recipe = rpipe_recipes::Recipe::of(&values)?;
        recipe.model.written_path.clone_from(&self.written_path);
        Ok(Recipe(recipe))
    }

    /// The workers that work in this process, under the names that they have here.
    pub(super) fn survivors(&self, tell: Tell) -> Result<Vec<DeviceName>> {
        let mut survivors = Vec::new();
        let mut causes = Vec::new();
        for worker in &self.workers {
            match worker.parse().or_else(|_| working_card(worker)) {
                Ok(name) => survivors.push(name),
                Err(cause) => causes.push(format!("{worker} is lost: {cause}")),
            }
        }
        causes.dedup();
        if survivors.is_empty() {
            let error = Error::failure(format!("no GPU is left: {}", causes.join("; ")));
            return Err(error.and_then_try(CHECK_THE_CARD).and_then_try(RESUME));
        }
        let names = Vec::from_iter(survivors.iter().map(DeviceName::to_string)).join(", ");
        causes.push(format!("the run goes on with {names}"));
        tell(Event::Warning { problem: &causes.join("; "), help: CHECK_THE_CARD });
        Ok(survivors)
    }
}

fn working_card(uuid: &str) -> Result<DeviceName> {
    let gpu = cuda::gpus()?.into_iter().find(|gpu| gpu.uuid == uuid);
    let gpu = gpu.ok_or_else(|| Error::failure("the driver no longer finds it".into()))?;
    check::answers(&Cuda::open(gpu.ordinal)?)?;
    Ok(DeviceName::Cuda(gpu.ordinal))
}

fn garbled(cause: impl fmt::Display) -> Error {
    Error::setup(
        format!("this is not the text of a run's restart: {cause}"),
        "pass on that text unchanged, or resume the run from its recipe",
    )
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Restart {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(garbled)
    }
}

//! From a recipe to a job. All that can be refused without the weights is refused here.

use std::path::Path;
use std::sync::Arc;

use rpipe_engine::Weights;
use rpipe_recipes::{Dataset, TrainSection};

use super::disk_costs;
use super::environment;
use super::job::{Request, ResolvedJob, resolve};
use super::machine::TargetMachine;
use super::source::ModelUse;
use super::workers::{self, Workers};
use crate::error::Result;
use crate::event::Event;
use crate::job::Job;
use crate::recipe::Recipe;
use crate::saved::disk_space::{self, Need};
use crate::saved::fingerprint::Inputs;

impl Job {
    /// Fetches the model's small files, reads the data, opens the devices and plans the run. The
    /// machine is timed for a few seconds, unless that has been done in the last day.
    pub fn prepare(recipe: &Recipe, mut observer: impl FnMut(Event)) -> Result<Self> {
        Self::prepare_after(&recipe.0, None, &mut observer)
    }

    /// The same, for a run that began with the `earlier` recipe. What was planned for it stays.
    pub(crate) fn prepare_after(
        recipe: &rpipe_recipes::Recipe,
        earlier: Option<&rpipe_recipes::Recipe>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let mut job = Self::build(recipe, ModelUse::Training, earlier, None, observer)?;
        warn_of_endless_warmup(&job.recipe().0.train, job.steps(), observer);
        disk_costs::warn_of_wear(&job.estimate, observer);
        if environment::calibration_is_on()? {
            let devices = workers::open(&job.devices)?;
            job.matrix_rate = Some(job.estimate.plan.time_matmuls(&devices)?);
        }
        Ok(job)
    }

    /// A job that will take no step. Its data is read, unless a `dataset` is at hand.
    pub(crate) fn for_evaluation(
        recipe: &rpipe_recipes::Recipe,
        dataset: Option<Arc<Dataset>>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        Self::build(recipe, ModelUse::Evaluation, None, dataset, observer)
    }

    /// The same, which will also answer its held-out prompts with up to so many tokens.
    pub(crate) fn for_answering(
        recipe: &rpipe_recipes::Recipe,
        max_tokens: usize,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        Self::build(recipe, ModelUse::Answering(max_tokens), None, None, observer)
    }

    fn build(
        recipe: &rpipe_recipes::Recipe,
        purpose: ModelUse,
        earlier: Option<&rpipe_recipes::Recipe>,
        dataset: Option<Arc<Dataset>>,
        mut observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let workers = Workers::find(&recipe.hardware.devices, &mut observer)?;
        let devices = workers.names.clone();
        let request = Request { recipe, target: &TargetMachine::Here(workers), purpose, earlier };
        let ResolvedJob { folder, base, start, rows, estimate } =
            resolve(request, dataset, observer)?;
        Ok(Self { folder, base, devices, dataset: rows, start, estimate, matrix_rate: None })
    }

    /// What it starts from, if its model has these `weights`.
    pub(crate) fn inputs<'a>(&'a self, weights: &'a Weights) -> Inputs<'a> {
        Inputs {
            model_folder: self.folder.path(),
            weights,
            adapter: self.start.as_ref(),
            dataset: self.recipe().needs_rows().is_ok().then_some(&self.dataset),
        }
    }

    /// Refuses a folder whose disk could not hold what [`crate::Trainer::save`] will write, beside
    /// the job's scratch file. Ask before the trainer is made; the folder need not exist.
    pub fn check_room(&self, folder: impl AsRef<Path>) -> Result<()> {
        let what = "the result".into();
        let bytes = self.estimate.saved_bytes();
        let help = "free some space there, or set output.dir to a folder on another disk";
        let result = Need { what, folder: folder.as_ref(), bytes, freed: 0 };
        disk_space::check(&[result], self.estimate.scratch(), help)
    }
}

/// The first step's rate is zero, so a warm-up as long as the run leaves little or nothing learnt.
fn warn_of_endless_warmup(train: &TrainSection, steps: u64, observer: &mut dyn FnMut(Event)) {
    if train.warmup_steps(steps) < steps {
        return;
    }
    let problem = if steps == 1 {
        "the run's one step is warm-up, at a learning rate of 0, so it will learn nothing"
    } else {
        "every step is warm-up, so train.learning_rate is never reached"
    };
    let help =
        "set train.warmup_steps = 0, or take more steps: more epochs, or a smaller batch_size";
    observer(Event::Warning { problem, help });
}

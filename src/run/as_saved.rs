//! The result's own held-out loss, where the run has evaluated something slightly different.

use std::path::Path;
use std::sync::Arc;

use rpipe_engine::DType;
use rpipe_recipes::{ModelPath, Precision, Quantize, SavedFile, Weights};

use crate::error::Result;
use crate::event::{Event, StopHandle, Tell};
use crate::job::Job;
use crate::objectives::choice;
use crate::objectives::objective::Compared;
use crate::objectives::standalone::held_out_reference;
use crate::recipe::Recipe;
use crate::report::card::{FolderKind, Gap, ModelCard};
use crate::results::Evaluation;
use crate::rewards::Rewards;
use crate::saved::history::{History, read_history};
use crate::saved::provenance::Provenance;
use crate::train::trainer::{self, Trainer};

/// How the result differs from what the job's evaluations ran on. A whole model is in `saved_type`.
pub(super) fn gap(job: &Job, saved_type: DType) -> Option<Gap> {
    let recipe = job.recipe();
    let model = &job.estimate.plan.model;
    if recipe.trains_adapter() {
        return Gap::of_adapter(&recipe.0, model);
    }
    let is_rounded = saved_type != DType::F32 && saved_type != model.dtype();
    Gap::of_precision(&recipe.0).or(is_rounded.then_some(Gap::Rounded))
}

/// It tells of the steps in the `run`'s history that led to the result.
pub(super) fn card(
    job: &Job,
    run: &Path,
    history: &History,
    result: &Provenance,
    gap: Option<Gap>,
) -> SavedFile {
    let mut until_best = result.best_step.map(|step| read_history(run, step).unwrap_or_default());
    until_best.iter_mut().for_each(|it| it.as_saved = result.as_saved);
    let history = until_best.as_ref().unwrap_or(history);
    let recipe = job.recipe();
    let kind = if recipe.trains_adapter() { FolderKind::Adapter } else { FolderKind::Model };
    let is_multimodal = job.estimate.plan.model.architecture().is_multimodal;
    ModelCard { kind, model: &recipe.0.model, recipe: Some(&recipe.0), history, gap, is_multimodal }
        .file()
}

/// Loads `result` as a user would, and evaluates it. The job's own trainer must be gone, as this takes
/// the `wanted` recipe's budgets. There is no figure if the run is asked to stop meanwhile.
pub(super) fn evaluate(
    job: &Job,
    wanted: &Recipe,
    result: &Path,
    rewards: &mut Rewards,
    stop: &StopHandle,
    tell: Tell,
) -> Result<Option<Evaluation>> {
    let mut recipe = job.recipe().0.clone();
    recipe.hardware = wanted.0.hardware.clone();
    recipe.hardware.devices = job.recipe().0.hardware.devices.clone();
    recipe.model.quantize = Quantize::None;
    recipe.lora.inherit = Some(false);
    if Gap::of_precision(&recipe).is_some() {
        recipe.train.precision = Precision::Bf16;
    }
    let start = recipe.clone();
    if job.recipe().trains_adapter() {
        recipe.lora.from = Some(result.into());
    } else {
        recipe.model.path = ModelPath::Folder(result.into());
        recipe.model.weights = Weights::Checkpoint;
    }
    // The run has given its warnings.
    let quiet = &mut |_: Event| {};
    let rows = Some(Arc::clone(&job.dataset));
    let job = &Job::for_evaluation(&recipe, rows, quiet)?;
    let mut objective = choice::of(job, rewards);
    let reference = &held_out_reference(job, objective.as_ref(), || Ok(start), quiet)?;
    let weights = trainer::fetch_weights(&job.recipe().0, &job.folder, quiet)?;
    let trainer = &mut Trainer::load(job, &weights, None, quiet)?;
    let go_on = &mut |progress: Event| stop.tell_and_check(tell, progress);
    objective.evaluate(Compared { trainer, reference }, go_on)
}

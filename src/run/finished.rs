//! Whether a run that has taken all its steps is a success, now or when it is asked again.

use std::path::PathBuf;

use rpipe_engine::BEYOND_F16;
use rpipe_recipes::Loader;
use rpipe_recipes::Precision;

use super::folder::RunFolder;
use super::outcome::Outcome;
use crate::error::{Error, Result};
use crate::event::{Event, Tell};
use crate::recipe::Recipe;
use crate::resolve::data;
use crate::resolve::source::ModelSource;
use crate::saved::checkpoints::Checkpoints;
use crate::saved::find::Saved;
use crate::saved::fingerprint::{self, Inputs};
use crate::saved::history::History;
use crate::train::trainer;

/// A held-out loss that rises by this share of its start is worth a warning.
const FAR_WORSE: f64 = 0.1;

/// Why a run's last weights are no result.
pub(super) struct NoResult {
    problem: &'static str,
    cure: &'static str,
}

impl NoResult {
    pub fn error(&self, weights: &str) -> Error {
        Error::failure(format!("{}; {weights}", self.problem)).and_then_try(self.cure)
    }
}

pub(super) fn fault(recipe: &Recipe, history: &History) -> Option<NoResult> {
    let problem = if history.has_diverged() {
        "the last step's loss is not finite, so the run has probably diverged"
    } else if history.ends_not_finite() {
        "the last held-out loss is not finite, so the run has probably diverged"
    } else if history.skipped > 0 && history.skipped == history.steps() {
        "every step was skipped, so the run has learnt nothing"
    } else {
        return None;
    };
    let in_f16 = recipe.0.train.precision == Precision::F16;
    Some(NoResult { problem, cure: if in_f16 { BEYOND_F16 } else { "lower train.learning_rate" } })
}

pub(super) fn warn_if_worse(history: &History, step: u64, checkpoints: &Checkpoints, tell: Tell) {
    let Some(last) = history.evaluations.iter().rfind(|it| it.step <= step) else { return };
    let first = history.evaluations.iter().find(|it| it.target_tokens == last.target_tokens);
    let (Some(start), Some(end)) = (first.and_then(|it| it.loss), last.loss) else { return };
    if end - start <= FAR_WORSE * start.abs() {
        return;
    }
    // GRPO's held-out loss is its reward, negated.
    let (change, sign) =
        if last.reward.is_some() { ("reward fell", -1.0) } else { ("loss rose", 1.0) };
    let kept = checkpoints.steps();
    let best =
        history.best_of(|it| it.target_tokens == last.target_tokens && kept.contains(&it.step));
    let cure = "train again with a lower train.learning_rate or fewer epochs";
    let help = match best.and_then(|best| Some((best.step, best.loss?))).filter(|it| it.1 < start) {
        Some((step, loss)) => {
            let place = checkpoints.place(step);
            format!(
                "use the best checkpoint, {}, which has {:.4}; or {cure}",
                place.display(),
                sign * loss
            )
        }
        None => format!("no checkpoint is better than the model that the run began with; {cure}"),
    };
    let [start, end] = [start, end].map(|loss| sign * loss + 0.0);
    let problem = &format!(
        "the held-out {change} from {start:.4} to {end:.4}, so the result is worse than its start"
    );
    tell(Event::Warning { problem, help: &help });
}

/// For a `result` that an earlier process saved. It must be whole, and of this model and its data.
/// `recipe` has taken over from the run's.
pub(super) fn look_again(
    recipe: &Recipe,
    folder: &mut RunFolder,
    result: PathBuf,
    observer: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    let shown = result.display();
    let files = folder.manifest().files.iter().map(|file| folder.path().join(file));
    let mut weights = files.filter(|file| file.extension().is_some_and(|it| it == "safetensors"));
    if let Some(lost) = weights.find(|file| !file.exists()) {
        return Err(Error::setup(
            format!("the run has finished, but {} is gone", lost.display()),
            format!("put it back, or move {shown} away to make it again from the last checkpoint"),
        ));
    }
    let source = ModelSource::open(&recipe.0, observer)?;
    let dataset = &data::load(&Loader::from_env(), &source, observer)?;
    let given = fingerprint::data(dataset);
    if let Some(trained_on) = folder.manifest().data.as_ref().filter(|it| **it != given) {
        return Err(Error::setup(
            format!("{shown} was trained on other data: {trained_on}, where now there are {given}"),
            "to train on the new data, pass --overwrite or set another output.dir",
        ));
    }
    let saved = Saved::at(&result);
    let was = &saved.provenance.fingerprint;
    if !was.is_null() {
        let inputs = Inputs {
            model_folder: source.folder.path(),
            weights: &trainer::fetch_weights(&source.recipe, &source.folder, observer)?,
            adapter: source.start.as_ref(),
            dataset: Some(dataset),
        };
        inputs.check(was, &result, observer)?;
    }
    // What a kill has left only takes up room.
    let _ = folder.tidy();
    match fault(recipe, &saved.history()) {
        Some(fault) => Err(fault.error(&format!("do not use {shown}"))),
        None => Ok(Outcome::Finished { result }),
    }
}

//! Whether a run that has taken all its steps is a success, now or when it is asked again.

use std::path::PathBuf;

use rpipe_engine::BEYOND_F16;
use rpipe_recipes::Precision;

use super::Outcome;
use super::folder::RunFolder;
use crate::error::{Error, Result};
use crate::report::history::History;
use crate::subject::Subject;
use crate::{Event, Recipe, data, fingerprint};

pub(super) fn verdict(recipe: &Recipe, history: &History, result: PathBuf) -> Result<Outcome> {
    let in_f16 = recipe.0.train.precision == Precision::F16;
    let (shown, cure) =
        (result.display(), if in_f16 { BEYOND_F16 } else { "lower train.learning_rate" });
    let problem = if history.has_diverged() {
        format!(
            "the last step's loss is not finite, so the result in {shown} has probably diverged"
        )
    } else if history.skipped > 0 && history.skipped == history.steps() {
        format!("every step was skipped, so the result in {shown} has learnt nothing")
    } else {
        return Ok(Outcome::Finished { result });
    };
    Err(Error::failure(format!("{problem}; {cure}")))
}

/// For a `result` that an earlier process saved. It must be whole, and of this recipe and its data.
pub(super) fn look_again(
    recipe: &Recipe,
    folder: &RunFolder,
    result: PathBuf,
    observer: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    let (mut now, shown) = (recipe.0.clone(), result.display());
    now.take_over(&folder.recipe_file())?;
    let (files, trained_on) = super::result_record(recipe.output_dir());
    let is_weights = |file: &&PathBuf| file.extension().is_some_and(|it| it == "safetensors");
    if let Some(lost) = files.iter().filter(is_weights).find(|file| !file.exists()) {
        return Err(Error::setup(
            format!("the run has finished, but {} is gone", lost.display()),
            format!("put it back, or move {shown} away to make it again from the last checkpoint"),
        ));
    }
    let Subject { folder: model, limits, .. } = Subject::open(&mut now, observer)?;
    let given = fingerprint::data(&data::load(&now, model.path(), limits, observer)?);
    if let Some(trained_on) = trained_on.filter(|trained_on| *trained_on != given) {
        return Err(Error::setup(
            format!("{shown} was trained on other data: {trained_on}, where now there are {given}"),
            "to train on the new data, pass --overwrite or set another output.dir",
        ));
    }
    verdict(recipe, &super::history(recipe.output_dir(), u64::MAX).unwrap_or_default(), result)
}

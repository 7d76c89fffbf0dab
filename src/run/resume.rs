//! Where `--resume` takes a run up: at a checkpoint, at its start, or not at all.

use std::path::PathBuf;

use rpipe_engine::Resume;
use rpipe_recipes::{Recipe, SavedType, UNDO_THE_CHANGE};

use super::folder::RunFolder;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::Job;
use crate::saved::history::History;
use crate::saved::names::RECIPE;
use crate::saved::provenance::Provenance;

pub(super) enum FoundRun {
    /// The run has this result, and the recipe asks for no more.
    Finished(PathBuf),
    Unfinished(Box<Resumption>),
}

#[derive(Default)]
pub(super) struct Resumption {
    pub checkpoint: Option<Resume>,
    /// The recipe that the run had.
    pub earlier: Option<Recipe>,
    /// The result of a finished run that is to go on.
    extends: Option<PathBuf>,
    /// Whether the folder has a result, which this run's will replace.
    is_replacing: bool,
}

/// Also gives the recipe with what the run has settled. One that would train in another way is refused.
pub(super) fn find(
    given: &Recipe,
    folder: &RunFolder,
    observer: &mut dyn FnMut(Event),
) -> Result<(Recipe, FoundRun)> {
    let mut recipe = given.clone();
    let extends = folder.result();
    let mut earlier = None;
    if let Some(result) = &extends {
        let was = earlier.insert(recipe.take_over(&folder.recipe_file())?);
        let end = |it: &Recipe| (it.train.length, it.train.early_stopping, saved_type(it));
        if end(was) == end(&recipe) {
            return Ok((recipe, FoundRun::Finished(result.clone())));
        }
    }
    let is_replacing = !folder.manifest().results(folder.path()).is_empty();
    let checkpoint = folder.checkpoints.newest_sound(observer)?;
    match &checkpoint {
        _ if extends.is_some() => {}
        Some(checkpoint) => earlier = Some(recipe.take_over(&checkpoint.folder().join(RECIPE))?),
        None if !folder.checkpoints.steps().is_empty() => {
            earlier = Some(recipe.take_over(&folder.recipe_file())?);
            observer(Event::Warning {
                problem: "no checkpoint is sound, so the run starts again from step 1",
                help: "to go on from one, stop the run, mend it, and give it its name back",
            });
        }
        // The run was begun to replace a result, and no other has leave to.
        None if is_replacing => earlier = Some(recipe.take_over(&folder.recipe_file())?),
        // No step is kept, so another recipe may start afresh.
        None => earlier = recipe.take_over(&folder.recipe_file()).ok(),
    }
    let resumption = Resumption { checkpoint, earlier, extends, is_replacing };
    Ok((recipe, FoundRun::Unfinished(Box::new(resumption))))
}

fn saved_type(recipe: &Recipe) -> SavedType {
    recipe.output.dtype.unwrap_or(SavedType::Source)
}

impl Resumption {
    /// Refuses reward functions of other `weights` than those that the checkpoint was trained with.
    pub fn check_rewards(&self, weights: &[f64]) -> Result<()> {
        let saved =
            self.checkpoint.as_ref().map(|it| Provenance::read(it.folder()).reward_functions);
        let Some(was) = saved.filter(|was| was != weights) else { return Ok(()) };
        Err(Error::setup(
            format!(
                "the run had reward functions with the weights {was:?}, and now has {weights:?}"
            ),
            "resume it from the program that started it, with the same functions",
        ))
    }

    /// More steps do not extend a run that has stopped early.
    pub fn warn_if_stalled(&self, job: &Job, history: &History, observer: &mut dyn FnMut(Event)) {
        if self.extends.is_some() && history.has_stalled(job.recipe().0.train.early_stopping) {
            observer(Event::Warning {
                problem: "the run has stopped early, so it takes no more steps",
                help: "to go on, raise or remove train.early_stopping",
            });
        }
    }

    /// Refuses a `job` that is shorter than the run was, or that has nothing to extend it from.
    pub fn check_length(&self, job: &Job, observer: &mut dyn FnMut(Event)) -> Result<()> {
        let is_binding = self.checkpoint.is_some() || self.is_replacing;
        let Some(earlier) = self.earlier.as_ref().filter(|_| is_binding) else { return Ok(()) };
        let was = earlier.train.total_steps(job.dataset.counts().examples);
        if job.steps() < was {
            return Err(Error::setup(
                format!(
                    "the run's length was {was} steps and is now {}, but it can only grow",
                    job.steps()
                ),
                UNDO_THE_CHANGE,
            ));
        }
        let Some(result) = &self.extends else { return Ok(()) };
        let key = if job.recipe().trains_adapter() { "lora.from" } else { "model.path" };
        let anew = format!(
            "to go on from its result with a new optimizer, set {key} to {} and output.dir to a new folder",
            result.display()
        );
        match self.checkpoint.as_ref().map(Resume::step) {
            None => {
                return Err(Error::setup(
                    "the run has finished, and kept no checkpoint to go on from",
                    anew,
                ));
            }
            Some(step) if step < was && earlier.train.early_stopping.is_none() => {
                observer(Event::Warning {
                    problem: &format!(
                        "the run kept no checkpoint of its end, so steps {} to {was} are taken again",
                        step + 1
                    ),
                    help: &anew,
                })
            }
            Some(_) => {}
        }
        Ok(())
    }
}

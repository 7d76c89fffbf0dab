//! The reference scores of a job's held-out rows, outside a run.

use std::sync::Arc;

use rpipe_recipes::Recipe;

use super::objective::TrainingObjective;
use super::reference::{ReferenceScores, RowBatch};
use crate::error::Result;
use crate::event::Event;
use crate::job::Job;
use crate::train::trainer::{self, Trainer};

/// Loads the model that the `start` recipe begins with, if the objective compares with it, and drops it again.
pub(crate) fn held_out_reference(
    job: &Job,
    objective: &dyn TrainingObjective,
    start: impl FnOnce() -> Result<Recipe>,
    observer: &mut dyn FnMut(Event),
) -> Result<ReferenceScores> {
    let mut scores = ReferenceScores::default();
    let sequences = |batch| objective.compared(batch);
    let batches = scores.lacking(RowBatch::held_out(job).collect(), sequences);
    if !batches.is_empty() {
        let start = &Job::for_evaluation(&start()?, Some(Arc::clone(&job.dataset)), observer)?;
        let weights = trainer::fetch_weights(&start.recipe().0, &start.folder, observer)?;
        scores.fill(
            &mut Trainer::load(start, &weights, None, observer)?,
            &batches,
            sequences,
            observer,
        )?;
    }
    Ok(scores)
}

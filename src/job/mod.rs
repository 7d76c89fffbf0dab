//! A recipe made ready to run.

pub mod estimate;

use std::fmt;
use std::sync::Arc;

use rpipe_engine::{Adapter, Base};
use rpipe_recipes::hub::ModelFolder;
use rpipe_recipes::{Dataset, DeviceName, Objective, Prompter};

use self::estimate::Estimate;
use crate::error::Result;
use crate::example::Example;
use crate::recipe::Recipe;

/// A model, its data, its workers, and the plan that fits them together.
///
/// Its `Display` is a few lines for people, whose wording may change.
pub struct Job {
    pub(crate) folder: ModelFolder,
    pub(crate) base: Base,
    pub(crate) devices: Vec<DeviceName>,
    pub(crate) dataset: Arc<Dataset>,
    pub(crate) start: Option<Adapter>,
    pub(crate) estimate: Estimate,
    pub(crate) matrix_rate: Option<f64>,
}

impl Job {
    /// The recipe, with what was chosen and planned filled in.
    pub fn recipe(&self) -> &Recipe {
        &self.estimate.recipe
    }

    /// The floating-point operations a second that its workers together reached in large
    /// matmuls of its precision. There is none if calibration is off.
    ///
    /// A step's [`crate::StepReport::flops`], over its seconds and over this, is the share of that
    /// rate at which it trained.
    pub fn matrix_rate(&self) -> Option<f64> {
        self.matrix_rate
    }

    /// How many steps the recipe asks for.
    pub fn steps(&self) -> u64 {
        self.dataset.steps()
    }

    /// The examples of `step`, counted from 1. There are none if `data.train` is `"app"`.
    ///
    /// In DPO, each chosen answer is followed by the rejected one. In GRPO they are prompts, with no labels.
    pub fn batch(&self, step: u64) -> Vec<Example<'_>> {
        let examples = self.recipe().needs_rows().map(|()| self.dataset.batch(step));
        examples.into_iter().flatten().flat_map(Example::all_of).collect()
    }

    /// The examples of `data.eval` or `data.eval_share`, for [`crate::Trainer::evaluate`].
    pub fn held_out(&self) -> impl ExactSizeIterator<Item = Example<'_>> {
        let each = if self.recipe().0.train.objective == Objective::Dpo { 2 } else { 1 };
        let example = move |at: usize| {
            Example::all_of(self.dataset.held_out_example(at / each)).swap_remove(at % each)
        };
        (0..each * self.dataset.held_out().len()).map(example)
    }

    /// The tokenizer and the template that it trains with.
    pub(crate) fn prompter(&self) -> Result<Prompter> {
        Ok(Prompter::open(&self.recipe().0.model, self.folder.path(), self.folder.path())?)
    }

    /// The learning rate of `step`, counted from 1.
    pub fn learning_rate(&self, step: u64) -> f64 {
        self.recipe().0.train.learning_rate_at(step, self.steps())
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.estimate.fmt(f)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Job").field("recipe", self.recipe()).finish_non_exhaustive()
    }
}

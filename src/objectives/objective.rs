//! What a run asks of an objective.

use std::ops::ControlFlow;

use super::reference::{ReferenceScores, RowBatch};
use crate::error::Result;
use crate::event::{Event, StopHandle};
use crate::example::Example;
use crate::results::{Evaluation, StepReport};
use crate::train::trainer::{StepHandle, Trainer};

/// It is told an evaluation's progress, and may break that off.
pub(crate) type GoOn<'a> = &'a mut dyn FnMut(Event) -> ControlFlow<()>;

pub(crate) trait TrainingObjective {
    /// The sequences of one batch whose reference scores it needs.
    fn compared(&self, _: RowBatch) -> Vec<Example<'static>> {
        Vec::new()
    }

    /// Whether a step needs the update before it to begin, so that nothing is gained by beginning early.
    fn waits_for_updates(&self) -> bool {
        false
    }

    /// Starts the passes of a step, counted from 1, unless it is asked to stop first.
    fn begin(&mut self, model: Compared, step: u64, stop: &StopHandle)
    -> Result<Option<BegunStep>>;

    /// On the held-out rows, unless it is broken off.
    fn evaluate(&mut self, model: Compared, go_on: GoOn) -> Result<Option<Evaluation>>;
}

/// The weights that are trained, and the scores of those that they began as.
pub(crate) struct Compared<'a> {
    pub trainer: &'a mut Trainer,
    pub reference: &'a ReferenceScores,
}

/// A step that may still be running.
pub(crate) struct BegunStep {
    pub handle: StepHandle,
    /// Adds the objective's own figures, once the step has ended.
    pub amend: Box<dyn Fn(&mut StepReport)>,
}

impl BegunStep {
    pub fn report(&self) -> Result<StepReport> {
        let mut report = self.handle.report()?;
        (self.amend)(&mut report);
        Ok(report)
    }
}

pub(super) fn total(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}

pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) =
        values.into_iter().fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// Of [`Trainer::log_probs`], those that a [`Loss`](crate::Loss) is given.
pub(super) fn loss_token_log_probs(examples: &[Example], all: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
    let own = |(example, all): (&Example, Vec<f32>)| {
        example.targets().zip(all).filter_map(|(is_target, it)| is_target.then_some(it)).collect()
    };
    examples.iter().zip(all).map(own).collect()
}

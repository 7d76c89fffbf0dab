//! Supervised fine-tuning: the mean cross-entropy of the loss tokens.

use super::objective::{BegunStep, Compared, GoOn, TrainingObjective};
use crate::error::Result;
use crate::event::StopHandle;
use crate::job::Job;
use crate::results::Evaluation;

pub(super) struct Sft<'a> {
    pub job: &'a Job,
}

impl TrainingObjective for Sft<'_> {
    fn begin(&mut self, model: Compared, step: u64, _: &StopHandle) -> Result<Option<BegunStep>> {
        let handle =
            model.trainer.forward_backward(&self.job.batch(step), self.job.learning_rate(step))?;
        Ok(Some(BegunStep { handle, amend: Box::new(|_| {}) }))
    }

    fn evaluate(&mut self, model: Compared, go_on: GoOn) -> Result<Option<Evaluation>> {
        Ok(Evaluation::of(self.job.held_out(), model.trainer, go_on)?.continue_value())
    }
}

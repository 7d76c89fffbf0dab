//! Forward passes alone: how well a trainer's weights predict some rows.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use rpipe_engine::{Score, StepHandle};

use super::trainer::Trainer;
use crate::error::Result;
use crate::event::Event;
use crate::example::Example;
use crate::results::{Evaluation, RewardFigures};

/// Batches that are queued behind the one that is waited for, so the workers never run dry.
const AHEAD: usize = 1;

/// Starts a batch's forward passes on one version of the weights.
type StartForward =
    fn(&mut rpipe_engine::Trainer, &[rpipe_engine::Example]) -> rpipe_engine::Result<StepHandle>;

impl Trainer {
    /// How well the weights, with every committed update, predict any number of examples.
    ///
    /// It changes nothing, and applies no dropout. A step that has begun must be committed first.
    pub fn evaluate(&mut self, examples: &[Example]) -> Result<Evaluation> {
        let rows = self.with_targets(examples)?.into_iter();
        let Continue(evaluation) = Evaluation::of::<Infallible>(rows, self, |_| Continue(()))?;
        Ok(evaluation)
    }

    /// For each example and each of its tokens, the natural logarithm of the label's probability
    /// given the tokens before. It is 0 for the first token and where there is no label, so an
    /// example's sum is that of its loss tokens.
    ///
    /// Weights play no part. Otherwise it is as [`Trainer::evaluate`].
    pub fn log_probs(&mut self, examples: &[Example]) -> Result<Vec<Vec<f32>>> {
        self.log_probs_by(rpipe_engine::Trainer::evaluate, examples)
    }

    /// The same on the weights that the run began with, which a job keeps if its `grpo.beta` is above 0.
    pub fn reference_log_probs(&mut self, examples: &[Example]) -> Result<Vec<Vec<f32>>> {
        self.log_probs_by(rpipe_engine::Trainer::evaluate_reference, examples)
    }

    fn log_probs_by(&mut self, start: StartForward, examples: &[Example]) -> Result<Vec<Vec<f32>>> {
        let rows = self.with_targets(examples)?.into_iter();
        let mut all = Vec::new();
        let keep = |batch: StepHandle| batch.log_probs().map(|more| all.extend(more));
        let Continue(()) = self.forward::<Infallible>(start, rows, |_| Continue(()), keep)?;
        let mut all = all.into_iter();
        let mut next = |is_target: bool| is_target.then(|| all.next()).flatten().unwrap_or(0.0);
        Ok(examples.iter().map(|example| example.targets().map(&mut next).collect()).collect())
    }

    /// Checks them all before any runs, and leaves out those that could make a batch with no loss token.
    fn with_targets<'a, 'e>(&self, examples: &'a [Example<'e>]) -> Result<Vec<&'a Example<'e>>> {
        self.engine.check(&Vec::from_iter(examples.iter().map(Example::for_engine)))?;
        Ok(examples.iter().filter(|example| example.targets().any(|it| it)).collect())
    }

    /// Runs `rows` in batches, and gives those to `take` in order.
    fn forward<'e, B>(
        &mut self,
        start: StartForward,
        mut rows: impl ExactSizeIterator<Item: Borrow<Example<'e>>>,
        mut go_on: impl FnMut(Event) -> ControlFlow<B>,
        mut take: impl FnMut(StepHandle) -> rpipe_engine::Result<()>,
    ) -> Result<ControlFlow<B>> {
        let total = rows.len();
        let size = self.batch_size;
        let mut running = VecDeque::new();
        for begun in (0..total).step_by(size) {
            let done = begun - running.len() * size;
            if let Break(why) = go_on(Event::Evaluating { done, total }) {
                return Ok(Break(why));
            }
            let batch = Vec::from_iter(rows.by_ref().take(size));
            let batch = Vec::from_iter(batch.iter().map(|row| row.borrow().for_engine()));
            running.push_back(start(&mut self.engine, &batch)?);
            let ended = running.len().saturating_sub(AHEAD);
            running.drain(..ended).try_for_each(&mut take)?;
        }
        running.into_iter().try_for_each(take)?;
        Ok(Continue(()))
    }
}

impl Evaluation {
    /// `go_on` is told the progress before each batch. It may break the evaluation off.
    pub(crate) fn of<'e, B>(
        rows: impl ExactSizeIterator<Item: Borrow<Example<'e>>>,
        trainer: &mut Trainer,
        go_on: impl FnMut(Event) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B, Self>> {
        let began = Instant::now();
        let mut score = Score::default();
        if let Break(why) =
            trainer.forward(rpipe_engine::Trainer::evaluate, rows, go_on, |batch| {
                batch.add_to(&mut score)
            })?
        {
            return Ok(Break(why));
        }
        Ok(Continue(Self {
            loss: score.loss / score.loss_tokens as f64,
            accuracy: score.hits as f64 / score.loss_tokens as f64,
            target_tokens: score.loss_tokens,
            seconds: began.elapsed().as_secs_f64(),
            rewards: RewardFigures::default(),
        }))
    }
}

//! One step's data and results, shared by the caller and the executor's threads.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rpipe_schedules::{Owner, Purpose};

use super::lanes::Signal;
use super::log::Log;
use super::loss::{CustomLoss, Reweighed};
use crate::batch::MicroBatch;
use crate::error::{Error, Result};
use crate::planning::caches::CacheMap;

/// A step, or a batch of an evaluation.
pub(crate) struct Step {
    /// From 0, over the whole run.
    pub index: u64,
    pub purpose: Purpose,
    pub micros: Vec<MicroBatch>,
    pub loss_tokens: usize,
    pub learning_rate: f64,
    totals: Mutex<Totals>,
    /// The last task of the update on each lane, once that is planned.
    pub updated: OnceLock<Vec<Signal>>,
    /// Whether its update has begun to change the run's state.
    pub is_updating: AtomicBool,
    /// Only if the step is traced or timed.
    pub log: Option<Log>,
    /// What the logits are multiplied by.
    pub logit_factor: f32,
    /// What takes the place of the mean cross-entropy.
    pub custom_loss: Option<CustomLoss>,
    /// Only in a step of decoding.
    pub caches: Option<Arc<CacheMap>>,
}

pub(crate) struct Totals {
    pub loss: f64,
    /// How many loss tokens were the likeliest token.
    pub hits: usize,
    /// For each micro-batch, the log-probability of each loss token, and its part of any custom loss.
    log_probs: Vec<Vec<f32>>,
    custom_losses: Vec<f64>,
    /// For each owner, the sum of the squares of its gradient.
    pub squares: BTreeMap<Owner, f64>,
    /// What each loss token's loss was multiplied by, if it was. It is set before the norm is read.
    pub loss_scale: Option<f32>,
}

impl Step {
    pub fn new(index: u64, purpose: Purpose, micros: Vec<MicroBatch>) -> Self {
        let log_probs = vec![Vec::new(); micros.len()];
        let totals = Totals {
            loss: 0.0,
            hits: 0,
            log_probs,
            custom_losses: vec![0.0; micros.len()],
            squares: BTreeMap::new(),
            loss_scale: None,
        };
        Self {
            index,
            purpose,
            loss_tokens: micros.iter().map(MicroBatch::loss_tokens).sum(),
            micros,
            learning_rate: 0.0,
            totals: Mutex::new(totals),
            updated: OnceLock::new(),
            is_updating: AtomicBool::new(false),
            log: None,
            logit_factor: 1.0,
            custom_loss: None,
            caches: None,
        }
    }

    /// Takes in a micro-batch's loss and hit for each loss token.
    pub fn tally(&self, micro: usize, losses: &[[f32; 2]]) {
        let weighed = losses.iter().zip(&self.micros[micro].weights);
        let mut totals = self.totals();
        totals.loss += match self.custom_loss {
            Some(_) => totals.custom_losses[micro] * self.loss_tokens as f64,
            None => weighed.map(|([loss, _], weight)| f64::from(*loss) * f64::from(*weight)).sum(),
        };
        totals.hits += losses.iter().filter(|[_, hit]| *hit == 1.0).count();
        if self.purpose != Purpose::Training || self.custom_loss.is_some() {
            totals.log_probs[micro] = log_probs_of(losses);
        }
    }

    /// The weights that give a micro-batch's mean cross-entropy the gradient of `loss`.
    pub fn reweigh(
        &self,
        loss: &CustomLoss,
        micro: usize,
        losses: &[[f32; 2]],
    ) -> Result<Vec<f32>> {
        let Reweighed { loss, weights } = loss.of(&self.micros[micro], &log_probs_of(losses))?;
        self.totals().custom_losses[micro] = loss;
        Ok(weights.into_iter().map(|weight| weight * self.loss_tokens as f32).collect())
    }

    /// Waits for the update, which must have been committed.
    pub fn finished(&self) -> Result<()> {
        let early = || Error::setup("the step has no update yet", "call `step` before `report`");
        self.updated.get().ok_or_else(early)?.iter().try_for_each(Signal::finished)
    }

    /// How many times too large the sums of gradients are.
    pub fn gain(&self) -> f64 {
        self.totals().loss_scale.map_or(1.0, |scale| f64::from(scale) * self.loss_tokens as f64)
    }

    /// The sum of the squares of one owner's gradient, so far.
    pub fn squares(&self, owner: Owner) -> f64 {
        self.totals().squares.get(&owner).copied().unwrap_or(0.0)
    }

    /// The norm of the mean loss's gradient.
    pub fn norm(&self) -> f64 {
        let squares = self.totals().squares.values().fold(0.0, |sum, own| sum + own);
        squares.sqrt() / self.gain()
    }

    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn log_probs_of(losses: &[[f32; 2]]) -> Vec<f32> {
    losses.iter().map(|[loss, _]| -loss).collect()
}

/// A step that may still be running. Reading it does not hold later steps back.
pub struct StepHandle {
    pub(crate) step: Arc<Step>,
    /// The last task that adds to the loss.
    pub(crate) tallied: Vec<Signal>,
    pub(crate) flops: f64,
}

/// What a step came to.
#[derive(Clone, Copy, Debug)]
pub struct StepReport {
    /// The mean cross-entropy of its loss tokens.
    pub loss: f64,
    /// The norm of its gradient, before clipping. If that is not finite, the update was skipped.
    pub grad_norm: f64,
    /// In f16, what each loss token's loss was multiplied by.
    pub loss_scale: Option<f64>,
    /// The arithmetic that it needed, without what was recomputed.
    pub flops: f64,
    /// The learning rate that it was given.
    pub learning_rate: f64,
    /// How many tokens it had.
    pub tokens: usize,
    /// How many of those were loss tokens.
    pub target_tokens: usize,
}

/// How well the model predicts some loss tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Score {
    /// The sum of their cross-entropies.
    pub loss: f64,
    /// How many were the likeliest token.
    pub hits: usize,
    /// How many there are.
    pub loss_tokens: usize,
}

impl StepHandle {
    /// Waits for the loss, and adds its loss tokens to `score`.
    pub fn add_to(&self, score: &mut Score) -> Result<()> {
        self.loss()?;
        let totals = self.step.totals();
        score.loss += totals.loss;
        score.hits += totals.hits;
        score.loss_tokens += self.step.loss_tokens;
        Ok(())
    }

    /// Waits for an evaluation or a custom loss, and gives the log-probability of each of its loss tokens, in order.
    pub fn log_probs(&self) -> Result<Vec<f32>> {
        self.loss()?;
        Ok(self.step.totals().log_probs.concat())
    }

    /// Waits for the loss alone.
    pub fn loss(&self) -> Result<f64> {
        self.tallied.iter().try_for_each(Signal::finished)?;
        Ok(self.step.totals().loss / self.step.loss_tokens as f64)
    }

    /// Waits for the whole step, which [`crate::Trainer::step`] must have committed.
    pub fn report(&self) -> Result<StepReport> {
        self.step.finished()?;
        let loss = self.loss()?;
        let step = &self.step;
        let loss_scale = step.totals().loss_scale.map(f64::from);
        Ok(StepReport {
            loss,
            grad_norm: step.norm(),
            loss_scale,
            flops: self.flops,
            learning_rate: step.learning_rate,
            tokens: step.micros.iter().map(MicroBatch::tokens).sum(),
            target_tokens: step.loss_tokens,
        })
    }
}

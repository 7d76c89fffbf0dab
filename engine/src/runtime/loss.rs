//! A loss that the caller computes from log-probabilities, between a micro-batch's two passes.

use std::sync::Arc;

use crate::batch::MicroBatch;
use crate::error::{Error, Result};

/// One group's part of a step's loss.
#[derive(Clone, Debug)]
pub struct GroupLoss {
    /// The step's loss is the sum of these.
    pub value: f64,
    /// Its derivative by the log-probability of each loss token, example by example.
    pub derivatives: Vec<Vec<f32>>,
}

/// From a group's number in its step, and the log-probability of each loss token of each of its examples.
pub type LossOfGroup = dyn Fn(usize, &[&[f32]]) -> GroupLoss + Send + Sync;

/// A loss over runs of consecutive examples.
#[derive(Clone)]
pub struct CustomLoss {
    /// The examples in each run.
    pub group_size: usize,
    /// It is called on a worker's thread.
    pub function: Arc<LossOfGroup>,
}

/// What a micro-batch's groups come to.
pub(crate) struct Reweighed {
    pub loss: f64,
    /// For each loss token, the weight of its cross-entropy, in a sum that has the loss's gradient.
    pub weights: Vec<f32>,
}

impl CustomLoss {
    pub(crate) fn of(&self, micro: &MicroBatch, mut log_probs: &[f32]) -> Result<Reweighed> {
        let own = |count| log_probs.split_off(..count).expect("each loss token has one");
        let rows = Vec::from_iter(micro.loss_tokens_by_row().map(own));
        let mut all = Reweighed { loss: 0.0, weights: Vec::new() };
        for (number, group) in
            (micro.first_example / self.group_size..).zip(rows.chunks(self.group_size))
        {
            let GroupLoss { value, derivatives } = (self.function)(number, group);
            if !derivatives.iter().map(Vec::len).eq(group.iter().map(|row| row.len())) {
                return Err(Error::Fault(format!(
                    "group {number} lacks a derivative for each token"
                )));
            }
            all.loss += value;
            all.weights.extend(derivatives.iter().flatten().map(|derivative| -derivative));
        }
        Ok(all)
    }
}

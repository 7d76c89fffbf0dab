//! Training on any function of log-probabilities.

use std::sync::Arc;

use rpipe_engine::{CustomLoss, GroupLoss};

use super::trainer::{StepHandle, Trainer};
use crate::error::{Error, Result};
use crate::example::Example;

/// A loss for [`Trainer::forward_backward_with`]: a sum over groups of consecutive examples.
pub trait Loss: Send + Sync + 'static {
    /// The examples in each group, such as 2 for pairs. A group stays in one micro-batch.
    fn group_size(&self) -> usize {
        1
    }

    /// The part of the group with this number, from the log-probability of each loss token of each of its
    /// examples. A worker waits while this runs.
    fn of(&self, group: usize, log_probs: &[&[f32]]) -> LossPart;
}

/// One group's part of a [`Loss`].
#[derive(Clone, Debug, PartialEq)]
pub struct LossPart {
    /// The step's loss is the sum of these.
    pub value: f64,
    /// Its derivative by each of the log-probabilities, in their shape.
    pub derivatives: Vec<Vec<f32>>,
}

impl Trainer {
    /// As [`Trainer::forward_backward`], with another `loss`. It takes no further forward pass, but for the
    /// LM head's. The examples' weights play no part.
    pub fn forward_backward_with(
        &mut self,
        examples: &[Example],
        learning_rate: f64,
        loss: impl Loss,
    ) -> Result<StepHandle> {
        let examples = Vec::from_iter(examples.iter().map(Example::for_engine));
        let group_size = loss.group_size();
        let function = Arc::new(move |group: usize, log_probs: &[&[f32]]| {
            let LossPart { value, derivatives } = loss.of(group, log_probs);
            GroupLoss { value, derivatives }
        });
        let loss = CustomLoss { group_size, function };
        Ok(StepHandle(self.engine.forward_backward_with(&examples, learning_rate, loss)?))
    }

    /// From now on, losses and log-probabilities are those of the logits over `temperature`, which is at
    /// first 1. Generation has a temperature of its own.
    pub fn set_temperature(&mut self, temperature: f64) -> Result<()> {
        if !(1e-3..=1e3).contains(&temperature) {
            let problem = format!("the temperature is {temperature}");
            return Err(Error::setup(problem, "give one from 0.001 to 1000"));
        }
        self.engine.set_temperature(temperature as f32);
        Ok(())
    }
}

//! The length of a run, and the learning rate at each of its steps.

use std::f64::consts::PI;

use crate::{Length, LrSchedule, TrainSection, Warmup};

impl TrainSection {
    /// The number of optimizer steps in a run over this many examples.
    pub fn total_steps(&self, examples: usize) -> u64 {
        match self.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => {
                (epochs * examples.div_ceil(self.batch_size.max(1)) as f64).ceil() as u64
            }
        }
    }

    /// The number of steps over which the rate climbs from zero.
    pub fn warmup_steps(&self, total_steps: u64) -> u64 {
        match self.warmup {
            Warmup::Steps(steps) => steps,
            Warmup::Ratio(ratio) => (total_steps as f64 * ratio).ceil() as u64,
        }
    }

    /// The rate for the update of `step`, counted from 1.
    ///
    /// transformers' Trainer advances its curve after each update, so a step takes the curve's value
    /// at the number of steps before it. With any warm-up, the first step's rate is zero.
    pub fn learning_rate_at(&self, step: u64, total_steps: u64) -> f64 {
        let done = step.saturating_sub(1);
        let warmup = self.warmup_steps(total_steps);
        if done < warmup {
            return self.learning_rate * (done as f64 / warmup as f64);
        }
        let decay = total_steps.saturating_sub(warmup).max(1) as f64;
        let factor = match self.lr_schedule {
            LrSchedule::Constant => 1.0,
            LrSchedule::Linear => total_steps.saturating_sub(done) as f64 / decay,
            LrSchedule::Cosine => 0.5 * (1.0 + (PI * ((done - warmup) as f64 / decay)).cos()),
        };
        self.learning_rate * (self.min_lr_ratio + (1.0 - self.min_lr_ratio) * factor)
    }
}

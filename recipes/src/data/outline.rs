//! What planning needs to know of a run's data: how many steps, and how long their rows are.

use std::path::Path;

use super::estimate::IfMissing;
use super::order::Order;
use super::{Counts, Dataset, Limits, beyond_context, random};
use crate::chat::Sources;
use crate::{DataSource, Recipe, Result, Warning};

const SAMPLES: u64 = 16;

/// The shape of a run, without its tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct Outline {
    /// The number of steps in the run.
    pub steps: u64,
    /// The row lengths of up to 16 steps, spread through the run, as data may be sorted by length.
    pub samples: Vec<Vec<usize>>,
    /// What became of the rows.
    pub counts: Counts,
    /// What became of the held-out rows; all zero if there are none.
    pub held_out: Counts,
    /// Tokens over all steps of the run.
    pub run_tokens: f64,
}

impl Outline {
    /// The outline and the warnings of the recipe's [`Dataset`].
    ///
    /// A row that needs a tokenizer or a chat template that `model_folder` lacks gets a length
    /// estimated from its text, and one warning says so. Random rows are not generated.
    pub fn of(
        recipe: &Recipe,
        model_folder: &Path,
        limits: Limits,
    ) -> Result<(Self, Vec<Warning>)> {
        if recipe.data.train == DataSource::Random && recipe.data.eval.is_none() {
            // These rows need no template, but training would refuse one that it cannot read.
            Sources::find(&recipe.model, model_folder)?;
            let counts = random::counts(recipe, limits)?;
            let outline =
                Self::new(&Order::new(recipe, counts.examples), counts, |_| counts.longest);
            return Ok((outline, Vec::from_iter(beyond_context(recipe, limits, counts))));
        }
        let dataset = Dataset::load_with(recipe, model_folder, limits, IfMissing::Estimate)?;
        Ok((dataset.outline(), dataset.warnings))
    }

    /// `length` gives the tokens of the example at an index.
    pub(super) fn new(order: &Order, counts: Counts, length: impl Fn(usize) -> usize) -> Self {
        let lengths = |step| order.batch(step).map(&length);
        let (steps, per_epoch) = (order.steps, order.steps_per_epoch());
        // A whole epoch has every example once, so only the steps after the last one are added up.
        let (epochs, rest) = (steps / per_epoch, steps % per_epoch);
        let rest_tokens = if counts.tokens == counts.examples * counts.longest {
            // Rows of one length. Only an epoch's last step can be short, and it is not among these.
            rest as usize * lengths(1).sum::<usize>()
        } else {
            (steps - rest + 1..=steps).flat_map(lengths).sum()
        };
        Self {
            steps,
            samples: sample_steps(steps).map(|step| lengths(step).collect()).collect(),
            counts,
            held_out: Counts::default(),
            run_tokens: epochs as f64 * counts.tokens as f64 + rest_tokens as f64,
        }
    }
}

/// One step from each of up to `SAMPLES` equal stretches of the run.
fn sample_steps(steps: u64) -> impl Iterator<Item = u64> {
    let (steps, count) = (u128::from(steps), u128::from(SAMPLES.min(steps)));
    // Each takes another place in its stretch, so as not to fall in with the epochs.
    (0..count).map(move |at| (1 + (at * steps + at * (steps - count) / count) / count) as u64)
}

//! The sequences that an objective's steps put through the model, as the planner needs them.

use rpipe_engine::{Rollouts, StepShape};
use rpipe_recipes::{DataSource, Objective, Outline, Recipe};

use super::source::ModelUse;

/// How a job's examples turn into sequences.
#[derive(Clone, Copy)]
pub(super) struct StepMaker<'a> {
    pub recipe: &'a Recipe,
    pub outline: &'a Outline,
    pub purpose: ModelUse,
    /// The model's.
    pub context: usize,
}

impl StepMaker<'_> {
    /// The most tokens in an answer, if the job generates any.
    pub fn answer_tokens(self) -> Option<usize> {
        match self.purpose {
            ModelUse::Answering(tokens) => Some(tokens),
            _ => (self.recipe.train.objective == Objective::Grpo)
                .then_some(self.recipe.grpo.max_tokens),
        }
    }

    /// For examples of up to `longest` tokens. Every answer is taken to be as long as it may be.
    pub fn shape(self, longest: usize) -> StepShape {
        let Self { recipe: Recipe { data, train, grpo, .. }, outline, .. } = self;
        let is_app = data.train == DataSource::App;
        let limit = if is_app { data.piece_length() } else { data.row_limit(self.context) };
        let answered =
            |prompt: usize| prompt.saturating_add(self.answer_tokens().unwrap_or(0)).min(limit);
        let counts = outline.counts;
        let mut shape = StepShape {
            steps: outline.samples.clone(),
            loss_token_share: counts.target_tokens as f64 / counts.tokens as f64,
            longest_row: longest,
            about_longest_row: None,
            rollouts: None,
        };
        let mut texts = outline.held_out.examples;
        match train.objective {
            Objective::Sft | Objective::Dpo => {}
            // One row's prompt is scored with another's answer.
            Objective::Kto => shape.longest_row = limit.min(2 * longest),
            Objective::Grpo => {
                let group =
                    |&prompt: &usize| std::iter::repeat_n(answered(prompt), grpo.generations);
                shape.steps = outline
                    .samples
                    .iter()
                    .map(|step| step.iter().flat_map(group).collect())
                    .collect();
                let mean = counts.tokens / counts.examples;
                shape.loss_token_share =
                    if is_app { 1.0 } else { 1.0 - mean as f64 / answered(mean) as f64 };
                shape.longest_row = answered(longest);
                texts = train.batch_size * grpo.generations;
            }
        }
        let keeps_reference = matches!(self.purpose, ModelUse::Training) && grpo.beta > 0.0;
        let length = answered(counts.longest.max(outline.held_out.longest));
        let rollouts = self.answer_tokens().map(|_| Rollouts { texts, length, keeps_reference });
        // A whole text may be read again, in the buffers of a micro-batch.
        shape.longest_row = shape.longest_row.max(rollouts.map_or(0, |_| answered(longest)));
        StepShape { rollouts, ..shape }
    }
}

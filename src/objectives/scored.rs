//! Answers from a trainer's weights, with their rewards.

use std::ops::ControlFlow::Continue;
use std::time::Instant;

use rpipe_recipes::Question;

use super::objective::{GoOn, mean};
use crate::error::Result;
use crate::event::Event;
use crate::job::Job;
use crate::results::answers::Answer;
use crate::results::{Evaluation, RewardFigures};
use crate::rewards::{Completion, Rewards, Scores};
use crate::train::generation::SampleOptions;
use crate::train::trainer::Trainer;

/// Some answers, and what they have earned.
pub(crate) struct ScoredAnswers {
    pub answers: Vec<Answer>,
    pub scores: Scores,
}

impl ScoredAnswers {
    /// Answers each question so many `times`, unless `go_on` breaks that off.
    pub fn generate(
        trainer: &mut Trainer,
        rewards: &mut Rewards,
        (questions, times): (&[Question], usize),
        options: SampleOptions,
        go_on: GoOn,
    ) -> Result<Option<Self>> {
        let asked = Vec::from_iter(questions.iter().flat_map(|it| std::iter::repeat_n(it, times)));
        let prompts = Vec::from_iter(asked.iter().map(|it| &it.ids));
        let progress = |done| go_on(Event::Evaluating { done, total: prompts.len() });
        let Continue(answers) = trainer.generate_while(&prompts, options, progress)? else {
            return Ok(None);
        };
        let completions =
            asked.iter().zip(&answers).map(|(it, answer)| Completion { answer, row: &it.row });
        Ok(Some(Self { scores: rewards.score(&Vec::from_iter(completions))?, answers }))
    }

    /// The likeliest answer to each of a job's held-out prompts.
    pub fn of_held_out(
        job: &Job,
        trainer: &mut Trainer,
        rewards: &mut Rewards,
        max_tokens: usize,
        go_on: GoOn,
    ) -> Result<Option<Self>> {
        let questions = Vec::from_iter(job.dataset.held_out().filter_map(|it| it.detail.question));
        let options = SampleOptions { max_tokens, ..SampleOptions::default() };
        Self::generate(trainer, rewards, (&questions, 1), options, go_on)
    }

    pub fn figures(&self) -> RewardFigures {
        RewardFigures {
            reward: mean(self.scores.totals.iter().copied()),
            reward_std: Some(deviation(&self.scores.totals)),
            completion_tokens: mean(self.answers.iter().map(|it| it.answer_ids.len() as f64)),
            ..RewardFigures::default()
        }
    }

    /// As the evaluation of a GRPO run.
    pub fn evaluation(&self, began: Instant) -> Evaluation {
        let figures = self.figures();
        let tokens = self.answers.iter().map(|it| it.prompt_ids.len()).sum();
        Evaluation::of_objective(0.0 - figures.reward.unwrap_or(f64::NAN), tokens, figures, began)
    }
}

/// Of a sample, so over one less than their number.
pub(super) fn deviation(values: &[f64]) -> f64 {
    let centre = mean(values.iter().copied()).unwrap_or(0.0);
    let squares: f64 = values.iter().map(|value| (value - centre).powi(2)).sum();
    (squares / (values.len().max(2) - 1) as f64).sqrt()
}

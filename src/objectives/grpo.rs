//! Group relative policy optimisation (arXiv 2402.03300), with TRL's default loss. The model answers each
//! prompt several times, and moves towards the answers that earn more than their group's mean.

use std::ops::ControlFlow::{Break, Continue};
use std::time::Instant;

use rpipe_devices::random;

use super::objective::{BegunStep, Compared, GoOn, TrainingObjective, loss_token_log_probs, mean};
use super::scored::{ScoredAnswers, deviation};
use crate::error::Result;
use crate::event::{Event, StopHandle};
use crate::example::Example;
use crate::job::Job;
use crate::results::answers::Answer;
use crate::results::{Evaluation, RewardFigures, StepReport};
use crate::rewards::Rewards;
use crate::train::generation::SampleOptions;
use crate::train::loss::{Loss, LossPart};
use crate::train::trainer::Trainer;

/// What keeps an advantage finite where a group's rewards hardly differ.
const SPREAD_FLOOR: f64 = 1e-4;

pub(super) struct Grpo<'a> {
    pub job: &'a Job,
    pub rewards: &'a mut Rewards,
}

fn are_equal(group: &[f64]) -> bool {
    group.iter().all(|reward| *reward == group[0])
}

fn advantages(group: &[f64]) -> Vec<f64> {
    let centre = mean(group.iter().copied()).filter(|_| !are_equal(group)).unwrap_or(group[0]);
    let spread = deviation(group) + SPREAD_FLOOR;
    group.iter().map(|reward| (reward - centre) / spread).collect()
}

fn example(answer: &Answer) -> Example<'static> {
    let ids = [&answer.prompt_ids[..], &answer.answer_ids].concat();
    let labels =
        answer.prompt_ids.iter().map(|_| None).chain(answer.answer_ids.iter().copied().map(Some));
    Example::owned(ids, labels.collect())
}

/// The loss with its KL term, which alone depends on the log-probabilities.
struct PenalisedLoss {
    advantages: Vec<f64>,
    /// For each answer's tokens.
    reference: Vec<Vec<f32>>,
    beta: f64,
    tokens: f64,
}

impl Loss for PenalisedLoss {
    fn of(&self, row: usize, log_probs: &[&[f32]]) -> LossPart {
        let advantage = self.advantages[row];
        let gaps =
            || self.reference[row].iter().zip(log_probs[0]).map(|(it, own)| f64::from(it - own));
        let value: f64 = gaps().map(|gap| self.beta * (gap.exp_m1() - gap) - advantage).sum();
        // The KL is weighted by the importance ratio, which is 1 but has a gradient.
        let derivatives = gaps().map(|gap| (-(advantage + self.beta * gap) / self.tokens) as f32);
        LossPart { value: value / self.tokens, derivatives: vec![derivatives.collect()] }
    }
}

impl Grpo<'_> {
    fn train(
        &self,
        trainer: &mut Trainer,
        scored: &ScoredAnswers,
        learning_rate: f64,
    ) -> Result<BegunStep> {
        let settings = self.job.recipe().0.grpo;
        let groups = || scored.scores.totals.chunks(settings.generations);
        let advantages = Vec::from_iter(groups().flat_map(advantages));
        let rewards = RewardFigures {
            equal_groups: mean(groups().map(|it| f64::from(are_equal(it)))),
            ..scored.figures()
        };
        let answers = || scored.answers.iter().zip(advantages.iter().copied());
        let length = |answer: &Answer| answer.answer_ids.len() as f64;
        let tokens: f64 = scored.answers.iter().map(length).sum();
        trainer.set_temperature(settings.temperature)?;
        if settings.beta > 0.0 {
            let examples = Vec::from_iter(scored.answers.iter().map(example));
            let reference =
                loss_token_log_probs(&examples, trainer.reference_log_probs(&examples)?);
            let loss = PenalisedLoss { advantages, reference, beta: settings.beta, tokens };
            let handle = trainer.forward_backward_with(&examples, learning_rate, loss)?;
            return Ok(BegunStep {
                handle,
                amend: Box::new(move |report| report.rewards = rewards),
            });
        }

        // An answer with no advantage has no gradient, but its tokens count in the mean.
        let kept = || answers().filter(|(_, advantage)| *advantage != 0.0);
        let kept_tokens: f64 = kept().map(|(answer, _)| length(answer)).sum();
        let weighted = |(answer, advantage): (&Answer, f64)| {
            let example = example(answer);
            let weights =
                vec![(advantage * kept_tokens / tokens) as f32; example.input_ids().len()];
            example.with_weights(weights)
        };
        let mut examples = Vec::from_iter(kept().map(weighted));
        if examples.is_empty() {
            // AdamW still takes its step, on its momentum.
            examples
                .push(Example::owned(vec![0; 2], vec![None, Some(0)]).with_weights(vec![0.0; 2]));
        }
        let loss = 0.0
            - answers().map(|(answer, advantage)| advantage * length(answer)).sum::<f64>() / tokens;
        let all_tokens =
            scored.answers.iter().map(|it| it.prompt_ids.len() + it.answer_ids.len()).sum();
        let amend = Box::new(move |report: &mut StepReport| {
            // The passes' own loss shows only whether they have overflowed.
            let loss = if report.loss.is_finite() { loss } else { report.loss };
            *report = StepReport {
                loss,
                tokens: all_tokens,
                target_tokens: kept_tokens as usize,
                rewards,
                ..*report
            };
        });
        Ok(BegunStep { handle: trainer.forward_backward(&examples, learning_rate)?, amend })
    }
}

impl TrainingObjective for Grpo<'_> {
    fn waits_for_updates(&self) -> bool {
        true
    }

    fn begin(
        &mut self,
        model: Compared,
        step: u64,
        stop: &StopHandle,
    ) -> Result<Option<BegunStep>> {
        let rpipe_recipes::Recipe { train, grpo, .. } = &self.job.recipe().0;
        let questions = Vec::from_iter(
            self.job.dataset.batch(step).into_iter().filter_map(|it| it.detail.question),
        );
        let seed = random::bits(random::named(train.seed, "grpo"), step);
        let options =
            SampleOptions { max_tokens: grpo.max_tokens, temperature: grpo.temperature, seed };
        let go_on = &mut |_: Event| if stop.is_asked() { Break(()) } else { Continue(()) };
        let scored = ScoredAnswers::generate(
            model.trainer,
            self.rewards,
            (&questions, grpo.generations),
            options,
            go_on,
        )?;
        scored
            .map(|scored| self.train(model.trainer, &scored, self.job.learning_rate(step)))
            .transpose()
    }

    fn evaluate(&mut self, model: Compared, go_on: GoOn) -> Result<Option<Evaluation>> {
        let began = Instant::now();
        let max_tokens = self.job.recipe().0.grpo.max_tokens;
        let scored =
            ScoredAnswers::of_held_out(self.job, model.trainer, self.rewards, max_tokens, go_on)?;
        Ok(scored.map(|scored| scored.evaluation(began)))
    }
}

//! Kahneman-Tversky optimisation (arXiv 2402.01306): each answer is good or bad by itself, and is measured
//! against an estimate of the KL divergence from the reference.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rpipe_recipes::KtoSection;

use super::objective::{BegunStep, Compared, GoOn, TrainingObjective, mean, sigmoid, total};
use super::reference::RowBatch;
use crate::error::Result;
use crate::event::{Event, StopHandle};
use crate::example::Example;
use crate::job::Job;
use crate::results::{Evaluation, RewardFigures};
use crate::train::loss::{Loss, LossPart};

pub(super) struct Kto<'a> {
    job: &'a Job,
    /// For each example, the one before it in its batch of the first epoch. It keeps that partner, so
    /// the reference is scored once.
    partners: Vec<usize>,
}

/// The mean loss of a batch's answers.
struct VerdictLoss {
    settings: KtoSection,
    reference: Vec<f64>,
    is_desirable: Vec<bool>,
    kl: f64,
    /// Each answer's, once it is known.
    outcomes: Arc<[OnceLock<AnswerOutcome>]>,
}

#[derive(Clone, Copy)]
struct AnswerOutcome {
    is_desirable: bool,
    reward: f64,
    is_right: bool,
}

impl Loss for VerdictLoss {
    fn of(&self, row: usize, log_probs: &[&[f32]]) -> LossPart {
        let KtoSection { beta, desirable_weight, undesirable_weight } = self.settings;
        let is_desirable = self.is_desirable[row];
        let (sign, weight) =
            if is_desirable { (1.0, desirable_weight) } else { (-1.0, undesirable_weight) };
        let ratio = total(log_probs[0]) - self.reference[row];
        let gain = sign * (ratio - self.kl);
        self.outcomes[row].get_or_init(|| AnswerOutcome {
            is_desirable,
            reward: beta * ratio,
            is_right: gain > 0.0,
        });
        let utility = sigmoid(beta * gain);
        let share = weight / self.outcomes.len() as f64;
        let derivative = -share * sign * beta * utility * (1.0 - utility);
        LossPart {
            value: share * (1.0 - utility),
            derivatives: vec![vec![derivative as f32; log_probs[0].len()]],
        }
    }
}

fn figures(outcomes: &[OnceLock<AnswerOutcome>]) -> RewardFigures {
    let outcomes = || outcomes.iter().filter_map(OnceLock::get);
    let reward =
        |wanted| mean(outcomes().filter(|it| it.is_desirable == wanted).map(|it| it.reward));
    RewardFigures {
        reward_margin: reward(true).zip(reward(false)).map(|(good, bad)| good - bad),
        reward_accuracy: mean(outcomes().map(|it| f64::from(it.is_right))),
        ..RewardFigures::default()
    }
}

impl<'a> Kto<'a> {
    pub fn new(job: &'a Job) -> Self {
        let mut partners = vec![0; job.dataset.counts().examples];
        for batch in (1..=job.dataset.steps_per_epoch()).map(|step| job.dataset.batch_indices(step))
        {
            let before = batch.iter().cycle().skip(batch.len() - 1);
            batch.iter().zip(before).for_each(|(&index, &partner)| partners[index] = partner);
        }
        Self { job, partners }
    }

    /// Each prompt of a batch with its partner's answer.
    fn mismatched(&self, batch: RowBatch) -> Vec<Example<'static>> {
        let dataset = &self.job.dataset;
        let rows = batch.examples(self.job);
        let partners = match batch {
            RowBatch::Step(step) => dataset
                .batch_indices(step)
                .into_iter()
                .map(|it| dataset.example(self.partners[it]))
                .collect(),
            RowBatch::HeldOut(_) => {
                Vec::from_iter(rows.iter().cycle().skip(rows.len() - 1).take(rows.len()).cloned())
            }
        };
        let limit =
            self.job.recipe().0.data.row_limit(self.job.estimate.plan.model.architecture().context);
        let answer_at =
            |row: &rpipe_recipes::Example| row.labels.iter().take_while(|it| it.is_none()).count();
        let join = |(own, other): (&rpipe_recipes::Example, &rpipe_recipes::Example)| {
            let prompt = own.input_ids[..answer_at(own)].iter().map(|&id| (id, None));
            let answer = other
                .input_ids
                .iter()
                .copied()
                .zip(other.labels.iter().copied())
                .skip(answer_at(other));
            let (ids, labels) = prompt.chain(answer).take(limit).unzip();
            Example::owned(ids, labels)
        };
        rows.iter().zip(&partners).map(join).collect()
    }

    /// A batch's examples, and their loss. The KL's estimate takes a forward pass.
    fn prepare(
        &self,
        model: &mut Compared,
        batch: RowBatch,
    ) -> Result<(Vec<Example<'static>>, VerdictLoss)> {
        let mismatched = self.mismatched(batch);
        let scores =
            model.trainer.log_probs(&mismatched)?.into_iter().zip(model.reference.of(&mismatched)?);
        let kl =
            mean(scores.map(|(own, reference)| total(&own) - reference)).unwrap_or(0.0).max(0.0);
        let rows = batch.examples(self.job);
        let is_desirable =
            Vec::from_iter(rows.iter().map(|row| row.detail.is_desirable == Some(true)));
        let examples = Vec::from_iter(rows.into_iter().flat_map(Example::all_of));
        let loss = VerdictLoss {
            settings: self.job.recipe().0.kto,
            reference: model.reference.of(&examples)?,
            outcomes: vec![OnceLock::new(); examples.len()].into(),
            is_desirable,
            kl,
        };
        Ok((examples, loss))
    }
}

impl TrainingObjective for Kto<'_> {
    fn compared(&self, batch: RowBatch) -> Vec<Example<'static>> {
        batch
            .examples(self.job)
            .into_iter()
            .flat_map(Example::all_of)
            .chain(self.mismatched(batch))
            .collect()
    }

    fn waits_for_updates(&self) -> bool {
        true
    }

    fn begin(
        &mut self,
        mut model: Compared,
        step: u64,
        _: &StopHandle,
    ) -> Result<Option<BegunStep>> {
        let (examples, loss) = self.prepare(&mut model, RowBatch::Step(step))?;
        let outcomes = Arc::clone(&loss.outcomes);
        let handle =
            model.trainer.forward_backward_with(&examples, self.job.learning_rate(step), loss)?;
        Ok(Some(BegunStep {
            handle,
            amend: Box::new(move |report| report.rewards = figures(&outcomes)),
        }))
    }

    fn evaluate(&mut self, mut model: Compared, go_on: GoOn) -> Result<Option<Evaluation>> {
        let began = Instant::now();
        let total = self.job.dataset.held_out().len();
        let mut outcomes = Vec::new();
        let mut sum = 0.0;
        for batch in RowBatch::held_out(self.job) {
            if go_on(Event::Evaluating { done: outcomes.len(), total }).is_break() {
                return Ok(None);
            }
            let (examples, loss) = self.prepare(&mut model, batch)?;
            for (row, log_probs) in model.trainer.log_probs(&examples)?.iter().enumerate() {
                sum += loss.of(row, &[log_probs]).value * examples.len() as f64;
            }
            outcomes.extend_from_slice(&loss.outcomes);
        }
        let tokens = self.job.estimate.outline.held_out.target_tokens;
        Ok(Some(Evaluation::of_objective(sum / total as f64, tokens, figures(&outcomes), began)))
    }
}

//! Direct preference optimisation (arXiv 2305.18290): a function of how much more the model has come to
//! favour a pair's chosen answer than its rejected one.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rpipe_recipes::{DpoLoss, DpoSection};

use super::objective::{
    BegunStep, Compared, GoOn, TrainingObjective, loss_token_log_probs, mean, sigmoid, total,
};
use super::reference::RowBatch;
use crate::error::Result;
use crate::event::{Event, StopHandle};
use crate::example::Example;
use crate::job::Job;
use crate::results::{Evaluation, RewardFigures};
use crate::train::loss::{Loss, LossPart};

pub(super) struct Dpo<'a> {
    pub job: &'a Job,
}

/// The mean loss of a batch's pairs.
struct PairLoss {
    settings: DpoSection,
    /// The chosen's and the rejected's, pair after pair.
    reference: Vec<f64>,
    /// Each pair's, once it is known.
    margins: Arc<[OnceLock<f64>]>,
}

impl Loss for PairLoss {
    fn group_size(&self) -> usize {
        2
    }

    fn of(&self, pair: usize, log_probs: &[&[f32]]) -> LossPart {
        let DpoSection { beta, loss } = self.settings;
        let [chosen, rejected] =
            [0, 1].map(|side| total(log_probs[side]) - self.reference[2 * pair + side]);
        self.margins[pair].get_or_init(|| beta * (chosen - rejected));
        // IPO compares the means over the tokens, and the others the sums.
        let [of_chosen, of_rejected] =
            [0, 1].map(
                |side| if loss == DpoLoss::Ipo { 1.0 / log_probs[side].len() as f64 } else { 1.0 },
            );
        let gap = of_chosen * chosen - of_rejected * rejected;
        let (value, slope) = match loss {
            DpoLoss::Sigmoid => (softplus(-beta * gap), -beta * sigmoid(-beta * gap)),
            DpoLoss::Hinge if beta * gap >= 1.0 => (0.0, 0.0),
            DpoLoss::Hinge => (1.0 - beta * gap, -beta),
            DpoLoss::Ipo => ((gap - 0.5 / beta).powi(2), 2.0 * (gap - 0.5 / beta)),
        };
        let pairs = self.margins.len() as f64;
        let sides = log_probs.iter().zip([of_chosen, -of_rejected]);
        let derivatives =
            sides.map(|(tokens, share)| vec![(share * slope / pairs) as f32; tokens.len()]);
        LossPart { value: value / pairs, derivatives: derivatives.collect() }
    }
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn figures(margins: &[OnceLock<f64>]) -> RewardFigures {
    let margins = || margins.iter().filter_map(OnceLock::get).copied();
    RewardFigures {
        reward_margin: mean(margins()),
        reward_accuracy: mean(margins().map(|margin| f64::from(margin > 0.0))),
        ..RewardFigures::default()
    }
}

impl Dpo<'_> {
    fn loss(&self, model: &Compared, examples: &[Example]) -> Result<PairLoss> {
        let margins = vec![OnceLock::new(); examples.len() / 2].into();
        Ok(PairLoss {
            settings: self.job.recipe().0.dpo,
            reference: model.reference.of(examples)?,
            margins,
        })
    }
}

impl TrainingObjective for Dpo<'_> {
    fn compared(&self, batch: RowBatch) -> Vec<Example<'static>> {
        batch.examples(self.job).into_iter().flat_map(Example::all_of).collect()
    }

    fn begin(&mut self, model: Compared, step: u64, _: &StopHandle) -> Result<Option<BegunStep>> {
        let examples = self.compared(RowBatch::Step(step));
        let loss = self.loss(&model, &examples)?;
        let margins = Arc::clone(&loss.margins);
        let handle =
            model.trainer.forward_backward_with(&examples, self.job.learning_rate(step), loss)?;
        Ok(Some(BegunStep {
            handle,
            amend: Box::new(move |report| report.rewards = figures(&margins)),
        }))
    }

    fn evaluate(&mut self, model: Compared, go_on: GoOn) -> Result<Option<Evaluation>> {
        let began = Instant::now();
        let total = self.job.dataset.held_out().len();
        let mut margins = Vec::new();
        let mut sum = 0.0;
        for batch in RowBatch::held_out(self.job) {
            if go_on(Event::Evaluating { done: margins.len(), total }).is_break() {
                return Ok(None);
            }
            let examples = self.compared(batch);
            let loss = self.loss(&model, &examples)?;
            let log_probs = loss_token_log_probs(&examples, model.trainer.log_probs(&examples)?);
            for (number, pair) in log_probs.chunks(2).enumerate() {
                sum += loss.of(number, &[&pair[0], &pair[1]]).value * loss.margins.len() as f64;
            }
            margins.extend_from_slice(&loss.margins);
        }
        let tokens = self.job.estimate.outline.held_out.target_tokens;
        Ok(Some(Evaluation::of_objective(sum / total as f64, tokens, figures(&margins), began)))
    }
}

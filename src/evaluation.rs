//! How well a trainer's weights predict a job's held-out rows.

use std::collections::VecDeque;
use std::fmt;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use rpipe_engine::Score;
use serde_json::{Map, Value};

use crate::error::Result;
use crate::{Event, Example, Job, Trainer};

/// Batches that are queued behind the one that is waited for, so the workers never run dry.
const AHEAD: usize = 1;

/// How well a model predicts the targets of some rows.
///
/// Its `Display` is a line for people, whose wording may change.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over all the targets.
    pub loss: f64,
    /// The share of the targets that were the likeliest token, from 0 to 1.
    pub accuracy: f64,
    /// How many targets there were.
    pub target_tokens: usize,
    /// How long it took.
    pub seconds: f64,
}

impl Evaluation {
    /// `go_on` is told the progress before each batch. It may break the evaluation off.
    pub(crate) fn of<B>(
        job: &Job,
        trainer: &mut Trainer,
        mut go_on: impl FnMut(Event) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B, Self>> {
        let (began, size) = (Instant::now(), job.recipe().0.train.batch_size);
        let mut rows = job.dataset.held_out().map(Example::from_data);
        let (total, mut score, mut running) = (rows.len(), Score::default(), VecDeque::new());
        for begun in (0..total).step_by(size) {
            let done = begun - running.len() * size;
            if let Break(why) = go_on(Event::Evaluating { done, total }) {
                return Ok(Break(why));
            }
            let batch = Vec::from_iter(rows.by_ref().take(size));
            let batch = Vec::from_iter(batch.iter().map(Example::for_engine));
            running.push_back(trainer.engine.evaluate(&batch)?);
            let ended = running.len().saturating_sub(AHEAD);
            running.drain(..ended).try_for_each(|batch| batch.add_to(&mut score))?;
        }
        running.iter().try_for_each(|batch| batch.add_to(&mut score))?;
        Ok(Continue(Self {
            loss: score.loss / score.targets as f64,
            accuracy: score.hits as f64 / score.targets as f64,
            target_tokens: score.targets,
            seconds: began.elapsed().as_secs_f64(),
        }))
    }

    /// The exponential of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }

    /// What `rpipe eval --json` prints.
    pub fn to_json(&self) -> String {
        Value::Object(self.fields()).to_string()
    }

    /// As `metrics.jsonl` has them. A figure that is not finite is null.
    pub(crate) fn fields(&self) -> Map<String, Value> {
        let fields = [
            ("eval_loss", self.loss.into()),
            ("eval_perplexity", self.perplexity().into()),
            ("eval_accuracy", self.accuracy.into()),
            ("eval_target_tokens", self.target_tokens.into()),
            ("eval_seconds", self.seconds.into()),
        ];
        fields.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (loss, perplexity, accuracy) = (self.loss, self.perplexity(), 100.0 * self.accuracy);
        write!(
            f,
            "held-out loss {loss:.4}, perplexity {perplexity:.2}, accuracy {accuracy:.1}% of {} targets",
            self.target_tokens
        )
    }
}

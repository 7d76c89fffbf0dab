//! Curves and totals from the lines of `metrics.jsonl`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::names::METRICS;
use super::series::{Point, Series};
use crate::results::Evaluation;
use crate::results::answers::Answer;

/// What is known of a run so far. It grows with the evaluations alone.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) loss: Series,
    pub(crate) grad_norm: Series,
    pub(crate) learning_rate: Series,
    pub(crate) loss_scale: Series,
    pub(crate) tokens_per_second: Series,
    pub(crate) reward: Series,
    pub(crate) reward_margin: Series,
    pub(crate) reward_accuracy: Series,
    pub(crate) completion_tokens: Series,
    pub(crate) equal_groups: Series,
    /// How many steps had a group whose rewards differed.
    steps_with_signal: u64,
    pub(crate) tokens: u64,
    /// Of the steps.
    pub(crate) seconds: f64,
    /// Of the evaluations.
    eval_seconds: f64,
    /// How many steps' updates were left out.
    pub skipped: u64,
    pub evaluations: Vec<Evaluated>,
    /// Of the result itself, where that is not quite the model of the last of those.
    pub as_saved: Option<Evaluated>,
    pub samples: Vec<SampleAnswers>,
}

/// A held-out prompt, as the model is given it, with its answers before and after training.
pub(crate) struct SampleAnswers {
    pub prompt: String,
    pub before: Answer,
    pub after: Answer,
}

/// A figure that was not finite is `None`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Evaluated {
    pub step: u64,
    pub loss: Option<f64>,
    pub perplexity: Option<f64>,
    pub accuracy: Option<f64>,
    /// It tells one set of held-out rows from another, as a resumed run may change them.
    pub target_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_accuracy: Option<f64>,
}

impl Evaluated {
    pub fn new(step: u64, evaluation: &Evaluation) -> Self {
        Self::of_line(step, &Value::Object(evaluation.fields()))
    }

    fn of_line(step: u64, line: &Value) -> Self {
        Self {
            step,
            loss: line["eval_loss"].as_f64(),
            perplexity: line["eval_perplexity"].as_f64(),
            accuracy: line["eval_accuracy"].as_f64(),
            target_tokens: line["eval_target_tokens"].as_u64(),
            reward: line["eval_reward"].as_f64(),
            reward_margin: line["eval_reward_margin"].as_f64(),
            reward_accuracy: line["eval_reward_accuracy"].as_f64(),
        }
    }
}

impl History {
    pub fn add(&mut self, line: &Value) {
        let Some(step) = line["step"].as_u64() else { return };
        if line.get("eval_loss").is_some() {
            self.evaluations.push(Evaluated::of_line(step, line));
        }
        for (key, series) in [
            ("loss", &mut self.loss),
            ("grad_norm", &mut self.grad_norm),
            ("learning_rate", &mut self.learning_rate),
            ("loss_scale", &mut self.loss_scale),
            ("reward", &mut self.reward),
            ("reward_margin", &mut self.reward_margin),
            ("reward_accuracy", &mut self.reward_accuracy),
            ("completion_tokens", &mut self.completion_tokens),
            ("equal_groups", &mut self.equal_groups),
        ] {
            line.get(key).inspect(|figure| series.add(Point { step, figure: figure.as_f64() }));
        }
        if let Some(tokens) = line["tokens"].as_u64() {
            self.tokens = self.tokens.saturating_add(tokens);
            self.tokens_per_second.add(Point { step, figure: tokens_per_second(line) });
        }
        self.seconds += line["seconds"].as_f64().unwrap_or(0.0);
        self.eval_seconds += line["eval_seconds"].as_f64().unwrap_or(0.0);
        self.steps_with_signal +=
            u64::from(line["equal_groups"].as_f64().is_some_and(|it| it < 1.0));
        self.skipped += u64::from(line["skipped"] == true);
    }

    /// Of the steps and the evaluations together.
    pub fn all_seconds(&self) -> f64 {
        self.seconds + self.eval_seconds
    }

    /// The last step that it has, or 0.
    pub fn steps(&self) -> u64 {
        self.loss.last.map_or(0, |last| last.step)
    }

    /// Whether it is of GRPO, and no group's rewards have ever differed.
    pub fn has_no_signal(&self) -> bool {
        self.equal_groups.last.is_some() && self.steps_with_signal == 0
    }

    /// Whether the last step's loss was not finite.
    pub fn has_diverged(&self) -> bool {
        self.loss.last.is_some_and(|last| last.figure.is_none())
    }

    /// Whether the last step was evaluated, and its held-out loss was not finite.
    pub fn ends_not_finite(&self) -> bool {
        self.evaluations.last().is_some_and(|it| it.step == self.steps() && it.loss.is_none())
    }

    /// The best evaluation on the latest held-out rows.
    pub fn best(&self) -> Option<Evaluated> {
        let latest = self.evaluations.last()?.target_tokens;
        self.best_of(|it| it.target_tokens == latest)
    }

    /// The same of those after a step, which alone can be a result.
    pub fn best_trained(&self, wanted: impl Fn(u64) -> bool) -> Option<Evaluated> {
        let latest = self.evaluations.last()?.target_tokens;
        self.best_of(|it| it.target_tokens == latest && it.step > 0 && wanted(it.step))
    }

    /// Whether so many evaluations have come since the best of those.
    pub fn has_stalled(&self, patience: Option<u64>) -> bool {
        let best = self.best_trained(|_| true).map_or(u64::MAX, |best| best.step);
        let since = self.evaluations.iter().filter(|it| it.step > best).count() as u64;
        patience.is_some_and(|patience| since >= patience)
    }

    /// The first with the lowest loss, of those that are `wanted`.
    pub fn best_of(&self, wanted: impl Fn(&Evaluated) -> bool) -> Option<Evaluated> {
        let wanted = self.evaluations.iter().filter(|it| wanted(it));
        let finite = wanted.filter_map(|it| Some((it.loss?, *it)));
        finite.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
    }

    pub(crate) fn held_out(&self, figure: impl Fn(&Evaluated) -> Option<f64>) -> Series {
        self.evaluations.iter().map(|it| Point { step: it.step, figure: figure(it) }).collect()
    }
}

impl FromIterator<Value> for History {
    fn from_iter<I: IntoIterator<Item = Value>>(lines: I) -> Self {
        let mut history = Self::default();
        lines.into_iter().for_each(|line| history.add(&line));
        history
    }
}

pub(crate) fn tokens_per_second(line: &Value) -> Option<f64> {
    Some(line["tokens"].as_f64()? / line["seconds"].as_f64()?).filter(|rate| rate.is_finite())
}

/// What the metrics of the `run` say of its first `done` steps.
pub(crate) fn read_history(run: &Path, done: u64) -> io::Result<History> {
    read_metrics(run, done)?.map(|read| Ok(read?.0)).collect()
}

/// The lines of the first `done` steps, each with its bytes.
pub(crate) fn read_metrics(
    run: &Path,
    done: u64,
) -> io::Result<impl Iterator<Item = io::Result<(Value, u64)>>> {
    let mut reader = BufReader::new(File::open(run.join(METRICS))?);
    let mut next = move || {
        let mut text = Vec::new();
        reader.read_until(b'\n', &mut text)?;
        // What a power failure tears lies after the last checkpoint.
        let line: Value = serde_json::from_slice(&text).unwrap_or_default();
        let is_later = line["step"].as_u64().map_or(text.contains(&0), |step| step > done);
        Ok((done > 0 && !is_later && text.ends_with(b"\n")).then_some((line, text.len() as u64)))
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

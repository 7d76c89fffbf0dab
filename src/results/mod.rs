//! What steps and evaluations come to, and where their time went.

pub mod answers;

use std::fmt;
use std::time::Instant;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

/// When each task of a run's first steps ran.
///
/// Its `Display` is one line for people, whose wording may change.
#[derive(Clone)]
pub struct Trace(pub(crate) rpipe_engine::Trace);

impl Trace {
    /// A timeline that Perfetto opens, with a row for each stream, the disk and the optimizer.
    pub fn to_json(&self) -> String {
        self.0.to_json()
    }
}

/// With the fields of [`Trace::to_json`].
impl Serialize for Trace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({ "traceEvents": self.0.events() }).serialize(serializer)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Trace").finish_non_exhaustive()
    }
}

/// What a step came to.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The objective's loss. In supervised training, the mean over its loss tokens, each times any weight
    /// that it has.
    pub loss: f64,
    /// The norm of its gradient, before clipping.
    pub grad_norm: f64,
    /// The learning rate that it was given.
    pub learning_rate: f64,
    /// How many tokens it had.
    pub tokens: usize,
    /// How many of those were loss tokens.
    pub target_tokens: usize,
    /// Whether its update was left out, because the gradient was not finite.
    pub skipped: bool,
    /// In f16, what each loss token's loss was multiplied by. An overflow halves it for later steps.
    pub loss_scale: Option<f64>,
    /// The floating-point operations that the model needed for it. What was recomputed does not
    /// count. See [`Job::matrix_rate`](crate::Job::matrix_rate).
    pub flops: f64,
    /// What another objective than supervised training measures.
    #[serde(flatten)]
    pub rewards: RewardFigures,
}

/// The figures of DPO, KTO and GRPO. Each has some of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RewardFigures {
    /// In DPO and KTO, by how much `beta` times the log-ratio to the reference is higher for good answers
    /// than for bad ones. A KTO batch of only one kind has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_margin: Option<f64>,
    /// In DPO the share of pairs with a margin above 0, and in KTO of answers on their side of the KL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_accuracy: Option<f64>,
    /// The mean reward of generated answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
    /// Their standard deviation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_std: Option<f64>,
    /// Their mean number of tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_tokens: Option<f64>,
    /// In GRPO, the share of prompts whose answers all had the same reward, and so taught nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub equal_groups: Option<f64>,
}

impl RewardFigures {
    /// Those that it has, with a `prefix` to their names.
    pub(crate) fn fields(&self, prefix: &str) -> Map<String, Value> {
        let all = json!(self).as_object().cloned().unwrap_or_default();
        all.into_iter().map(|(name, figure)| (format!("{prefix}{name}"), figure)).collect()
    }
}

/// A few words for people, after a comma; or nothing.
impl fmt::Display for RewardFigures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.reward.map_or(Ok(()), |it| write!(f, ", reward {it:.3}"))?;
        self.completion_tokens.map_or(Ok(()), |it| write!(f, ", {it:.0} tokens an answer"))?;
        self.reward_margin.map_or(Ok(()), |it| write!(f, ", reward margin {it:.3}"))?;
        self.reward_accuracy.map_or(Ok(()), |it| write!(f, ", reward accuracy {:.1}%", 100.0 * it))
    }
}

/// How well a model predicts the loss tokens of some rows.
///
/// Its `Display` is a line for people, whose wording may change.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over all the loss tokens, each times any weight that it has. In DPO and KTO it
    /// is the objective's loss, and in GRPO the mean reward, negated.
    pub loss: f64,
    /// The share of the loss tokens that were the likeliest token, from 0 to 1. Only supervised training
    /// has it; otherwise it is NaN.
    pub accuracy: f64,
    /// How many loss tokens there were; in GRPO, how many tokens of prompts.
    pub target_tokens: usize,
    /// How long it took.
    pub seconds: f64,
    /// What another objective than supervised training measures.
    pub rewards: RewardFigures,
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let loss = self.loss;
        if self.rewards.reward.is_some() {
            return write!(f, "held-out answers{}", self.rewards.to_string().replacen(',', ":", 1));
        }
        if !self.is_supervised() {
            return write!(f, "held-out loss {loss:.4}{}", self.rewards);
        }
        let perplexity = self.perplexity();
        let accuracy = 100.0 * self.accuracy;
        write!(
            f,
            "held-out loss {loss:.4}, perplexity {perplexity:.2}, accuracy {accuracy:.1}% of {} tokens",
            self.target_tokens
        )
    }
}

impl Evaluation {
    /// Of another objective than supervised training.
    pub(crate) fn of_objective(
        loss: f64,
        target_tokens: usize,
        rewards: RewardFigures,
        began: Instant,
    ) -> Self {
        Self {
            loss,
            accuracy: f64::NAN,
            target_tokens,
            seconds: began.elapsed().as_secs_f64(),
            rewards,
        }
    }

    fn is_supervised(&self) -> bool {
        self.rewards == RewardFigures::default()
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
        let applies = |key: &str| {
            self.is_supervised() || !["eval_perplexity", "eval_accuracy"].contains(&key)
        };
        let fields = fields.into_iter().filter(|(key, _)| applies(key));
        fields.map(|(key, value)| (key.into(), value)).chain(self.rewards.fields("eval_")).collect()
    }
}

/// With the fields of [`Evaluation::to_json`].
impl Serialize for Evaluation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.fields().serialize(serializer)
    }
}

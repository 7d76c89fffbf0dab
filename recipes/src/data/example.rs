//! A tokenised row, its limits, and the counts of many.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What the model can take, from its config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Every token id must be below this.
    pub vocab_size: usize,
    /// The number of positions that the model was trained on.
    pub context_length: usize,
}

/// One of a batch's examples: a sequence with at least one loss token, unless its `detail` says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    /// The tokens.
    pub input_ids: Vec<u32>,
    /// As long as `input_ids`, and unshifted: position `i` is trained to predict `labels[i + 1]`.
    pub labels: Vec<Option<u32>>,
    /// What an objective needs besides.
    pub detail: Detail,
}

/// In supervised training there is none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detail {
    /// In DPO the tokens are two sequences, the chosen and the rejected, and this is where the second starts.
    pub rejected_at: Option<usize>,
    /// In KTO, whether the answer is a good one.
    pub is_desirable: Option<bool>,
    /// In GRPO the tokens are a prompt. Otherwise a row has this only if the loader was asked to keep it.
    pub question: Option<Question>,
}

/// A row as something to answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// The prompt's tokens, with the template's.
    pub ids: Vec<u32>,
    /// The row's fields, with the `prompt` as text or as messages, and any answer as `expected`.
    pub row: Map<String, Value>,
}

impl Question {
    /// The field of [`Question::row`] with the row's own answer.
    pub const EXPECTED: &str = "expected";
}

impl Example {
    /// With no detail.
    pub fn new(input_ids: Vec<u32>, labels: Vec<Option<u32>>) -> Self {
        Self { input_ids, labels, detail: Detail::default() }
    }

    /// The chosen and the rejected of a pair, or else itself.
    pub fn sequences(mut self) -> Vec<Self> {
        let Some(at) = self.detail.rejected_at.take() else { return vec![self] };
        let rejected = Self::new(self.input_ids.split_off(at), self.labels.split_off(at));
        vec![self, rejected]
    }

    /// The positions of its last run of loss tokens.
    pub fn last_answer(&self) -> Range<usize> {
        let end = self.labels.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.labels[..end].iter().rposition(Option::is_none).map_or(0, |last| last + 1)..end
    }

    /// The number of loss tokens after the shift, which never reaches the first label.
    pub fn target_tokens(&self) -> usize {
        self.labels.iter().skip(1).flatten().count()
    }
}

/// What became of the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Rows read. Each piece of a text file is one.
    pub rows: usize,
    /// Examples made of them.
    pub examples: usize,
    /// Tokens in all examples.
    pub tokens: usize,
    /// Loss tokens in all examples.
    pub target_tokens: usize,
    /// Tokens in the longest example.
    pub longest: usize,
    /// Rows that were kept without their end.
    pub truncated: usize,
    /// Documents that were cut into several examples.
    pub split: usize,
    /// Rows left out for their length, under `too_long = "drop"`.
    pub dropped_too_long: usize,
    /// Rows left out because they had no loss token, at least within `max_length`.
    pub dropped_no_target: usize,
}

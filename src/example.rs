//! One row of training data, borrowed from an app or read from a job's tokens.

use std::borrow::Cow;

/// One row of training data.
#[derive(Clone, Debug, PartialEq)]
pub struct Example<'a> {
    input_ids: Cow<'a, [u32]>,
    labels: Cow<'a, [Option<u32>]>,
    weights: Option<Cow<'a, [f32]>>,
}

impl<'a> Example<'a> {
    /// As in transformers, there is a label for each token, unshifted; `None` is outside the loss.
    pub fn new(input_ids: &'a [u32], labels: &'a [Option<u32>]) -> Self {
        Self { input_ids: input_ids.into(), labels: labels.into(), weights: None }
    }

    /// As [`Example::new`], for a row that keeps its own tokens.
    pub fn owned(input_ids: Vec<u32>, labels: Vec<Option<u32>>) -> Self {
        Self { input_ids: input_ids.into(), labels: labels.into(), weights: None }
    }

    /// Multiplies each loss token's loss by a weight, which is otherwise 1. There is one for each token,
    /// as there is a label.
    ///
    /// A weight may be zero or negative. The batch's loss is still divided by its number of loss tokens,
    /// and not by the sum of their weights.
    #[must_use]
    pub fn with_weights(self, weights: impl Into<Cow<'a, [f32]>>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// Its weights, if it was given any.
    pub fn weights(&self) -> Option<&[f32]> {
        self.weights.as_deref()
    }

    /// Its tokens.
    pub fn input_ids(&self) -> &[u32] {
        &self.input_ids
    }

    /// Its labels.
    pub fn labels(&self) -> &[Option<u32>] {
        &self.labels
    }

    /// For each token, whether it is a loss token. Nothing predicts the first.
    pub(crate) fn targets(&self) -> impl Iterator<Item = bool> {
        self.labels.iter().enumerate().map(|(at, label)| at > 0 && label.is_some())
    }

    /// A pair gives two.
    pub(crate) fn all_of(example: rpipe_recipes::Example) -> Vec<Self> {
        example.sequences().into_iter().map(|it| Self::owned(it.input_ids, it.labels)).collect()
    }

    pub(crate) fn for_engine(&self) -> rpipe_engine::Example<'_> {
        rpipe_engine::Example {
            input_ids: &self.input_ids,
            labels: &self.labels,
            weights: self.weights(),
        }
    }
}

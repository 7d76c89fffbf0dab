//! One row of training data, borrowed from an app or read from a job's tokens.

use std::borrow::Cow;

/// One row of training data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example<'a> {
    input_ids: Cow<'a, [u32]>,
    labels: Cow<'a, [Option<u32>]>,
}

impl<'a> Example<'a> {
    /// As in transformers, there is a label for each token, unshifted; `None` is no target.
    pub fn new(input_ids: &'a [u32], labels: &'a [Option<u32>]) -> Self {
        Self { input_ids: input_ids.into(), labels: labels.into() }
    }

    /// As [`Example::new`], for a row that keeps its own tokens.
    pub fn owned(input_ids: Vec<u32>, labels: Vec<Option<u32>>) -> Self {
        Self { input_ids: input_ids.into(), labels: labels.into() }
    }

    /// Its tokens.
    pub fn input_ids(&self) -> &[u32] {
        &self.input_ids
    }

    /// Its labels.
    pub fn labels(&self) -> &[Option<u32>] {
        &self.labels
    }

    pub(crate) fn from_data(example: rpipe_recipes::Example) -> Self {
        Self::owned(example.input_ids, example.labels)
    }

    pub(crate) fn for_engine(&self) -> rpipe_engine::Example<'_> {
        rpipe_engine::Example { input_ids: &self.input_ids, labels: &self.labels }
    }
}

//! What a reward is given.

use serde_json::{Map, Value};

use crate::results::answers::Answer;

/// An answer to be scored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Completion<'a> {
    /// What the model wrote.
    pub answer: &'a Answer,
    /// The fields of its row, with the `prompt` as text or as messages, and any answer as `expected`.
    pub row: &'a Map<String, Value>,
}

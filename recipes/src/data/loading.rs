//! How data is loaded, and how far that has come.

use super::TokenCache;
use crate::hub::{Hub, Progress};

/// Where data comes from and is kept, and how it is read.
#[derive(Clone)]
pub struct Loader {
    /// For data that has been tokenised before.
    pub cache: TokenCache,
    /// For sources on the hub.
    pub hub: Hub,
    /// Whether its error tells of all bad rows, and not just of the first.
    pub reads_past_bad_rows: bool,
    /// Whether each row's first example also has its [`Question`](super::Question).
    pub keeps_questions: bool,
}

/// How far a [`Loader`] is.
#[derive(Clone, Copy, Debug)]
pub enum Loading<'a> {
    /// This many rows are tokenised.
    Rows(usize),
    /// It waits for a file.
    Hub(Progress<'a>),
}

//! What may be odd about a row.

use crate::chat::Omission;

/// Something about a row that the user should hear of. The reasons to drop one come first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Note {
    TargetsCutOff,
    TooLong,
    Skipped,
    SameAnswers,
    NoTarget,
    Truncated,
    Split,
    Lost(Omission),
    LostField(String),
    EmptyHalf,
    ControlToken,
    NoEndOfTurn,
    NoField(String),
    Unread(String),
    Unapplied(String),
    MarkedContext,
    LabelsReplaced,
    Title,
    QuotedRows,
    StrayQuotes,
    Estimated(Missing),
}

/// What a model's folder lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Missing {
    Tokenizer,
    Template,
}

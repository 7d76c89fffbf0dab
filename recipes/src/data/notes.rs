//! Counts what happened to rows, and puts it in words.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Counts;
use super::estimate::{BYTES_PER_TOKEN, Missing};
use super::file::Place;
use crate::chat::Loss;
use crate::{Column, Data, Error, Warning};

/// How many rows a warning names.
const PLACES_SHOWN: usize = 3;

/// Something about a row that the user should hear of. The reasons to drop one come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Note {
    TargetsCutOff,
    TooLong,
    NoTarget,
    Truncated,
    Split,
    Lost(Loss),
    EmptyHalf,
    ControlToken,
    NoEndOfTurn,
    NoColumn(Column),
    Unused(&'static str),
    Estimated(Missing),
}

impl Note {
    /// What happened, and the cure; `None` for what is only counted.
    fn words(self, data: &Data) -> Option<(String, &'static str)> {
        let limit = format!("data.max_length = {}", data.max_length);
        let longer = "raise data.max_length";
        let left_out = |what| format!("the chat template leaves out {what}");
        let estimated = |lack| {
            format!(
                "lengths are estimated at {BYTES_PER_TOKEN} bytes a token, with every token a \
                 target, as the model's folder has no {lack}"
            )
        };
        Some(match self {
            Self::Split => return None,
            Self::TargetsCutOff => (format!("dropped, with no target within {limit}"), longer),
            Self::TooLong => (format!("dropped, as longer than {limit}"), longer),
            Self::NoTarget => (
                "dropped, with no target to train on".into(),
                "a row needs an assistant turn, some text, or a label after its first token",
            ),
            Self::Truncated => (
                format!("truncated to {limit}"),
                "a cut answer does not teach the model to stop: raise data.max_length, or set \
                 data.too_long = \"drop\"",
            ),
            Self::Lost(Loss::System) => (
                left_out("the system prompt"),
                "put it at the start of the first user turn, or set model.chat_template",
            ),
            Self::Lost(Loss::Message) => (
                left_out("the text of a message"),
                "use only the roles that the template knows, or set model.chat_template",
            ),
            Self::Lost(Loss::Reasoning) => (
                left_out("the reasoning of a turn"),
                "most templates keep only the last turn's, if any; to train each turn apart, give \
                 it a row of its own with the earlier messages as prompt and itself as completion",
            ),
            Self::Lost(Loss::Tools) => (
                left_out("tools or tool calls"),
                "a call that is left out is trained as an empty answer: use a model whose template \
                 knows tools, or set model.chat_template",
            ),
            Self::EmptyHalf => (
                "the prompt or the completion is empty, and is trained on so".into(),
                "fill it in, or remove the row",
            ),
            Self::ControlToken => (
                "a message spells a control token, which the model will read as the real one"
                    .into(),
                "remove it from the text; the template adds the tokens that frame a turn",
            ),
            Self::NoEndOfTurn => (
                "the chat template ends a turn with no control token, so the model may not learn \
                 to stop"
                    .into(),
                "set model.eos_token to the token that ends a turn, or model.chat_template to one \
                 that writes eos_token after an assistant turn",
            ),
            Self::NoColumn(column) => (
                format!("no field \"{}\" for the {column}", data.columns.get(&column)?),
                "check its spelling in data.columns",
            ),
            Self::Unused(field) => (
                format!("the field \"{field}\" is left out"),
                "if the model should see it, name it as input in data.columns, or move it into a \
                 message; reasoning goes in the assistant's, as reasoning_content",
            ),
            Self::Estimated(Missing::Tokenizer) => (
                estimated("tokenizer.json"),
                "for exact lengths, and before training, add the model's tokenizer files",
            ),
            Self::Estimated(Missing::Template) => (
                estimated("chat template"),
                "for exact lengths, and before training, set model.chat_template to a Jinja file",
            ),
        })
    }
}

/// A file's index in its list, and the place in it as a message puts it.
type Spot = (usize, String);

#[derive(Default)]
pub(super) struct Tally {
    pub rows: usize,
    /// For each note, how many rows have it and where the first few are.
    notes: BTreeMap<Note, (usize, Vec<Spot>)>,
}

impl Tally {
    pub fn add_row(&mut self, mut notes: Vec<Note>, file: usize, place: Place) {
        self.rows += 1;
        notes.sort_unstable();
        notes.dedup();
        for note in notes {
            let (count, spots) = self.notes.entry(note).or_default();
            *count += 1;
            if spots.len() < PLACES_SHOWN {
                spots.push((file, place.to_string()));
            }
        }
    }

    pub fn has_estimates(&self) -> bool {
        self.notes.keys().any(|note| matches!(note, Note::Estimated(_)))
    }

    pub fn report(&self, data: &Data) -> Report {
        let count = |note| self.notes.get(&note).map_or(0, |(count, _)| *count);
        let counts = Counts {
            rows: self.rows,
            truncated: count(Note::Truncated),
            split: count(Note::Split),
            dropped_too_long: count(Note::TooLong),
            dropped_no_target: count(Note::NoTarget) + count(Note::TargetsCutOff),
            ..Counts::default()
        };
        let findings = self.notes.iter().filter_map(|(note, (rows, spots))| {
            let (what, help) = note.words(data)?;
            let (drops, rows, spots) = (*note <= Note::NoTarget, *rows, spots.clone());
            Some(Finding { what, help: help.into(), drops, rows, spots })
        });
        Report { counts, findings: findings.collect() }
    }
}

/// A tally in words, as the cache keeps it. It does not name the files, which may have moved.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    counts: Counts,
    findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
struct Finding {
    what: String,
    help: String,
    drops: bool,
    rows: usize,
    spots: Vec<Spot>,
}

impl Report {
    /// The counts of rows; those of examples and tokens are zero.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn warnings(&self, files: &[PathBuf]) -> Vec<Warning> {
        let warning = |Finding { what, help, rows, spots, .. }: &Finding| {
            let named =
                |(file, place): &Spot| Some(format!("{}{place}", files.get(*file)?.display()));
            let places = Vec::from_iter(spots.iter().filter_map(named)).join(", ");
            let more = if *rows > spots.len() { ", ..." } else { "" };
            Warning::new(
                format!("{rows} of {} rows: {what} ({places}{more})", self.counts.rows),
                help,
            )
        };
        self.findings.iter().map(warning).collect()
    }

    /// The error for files whose every row was dropped. `key` is the one that lists them.
    pub fn nothing_left(&self, files: &[PathBuf], key: &str) -> Error {
        let mut reasons = self.warnings(files);
        reasons.truncate(self.findings.iter().filter(|finding| finding.drops).count());
        let help = reasons.first().map_or(format!("add rows to {key}"), |first| first.help.clone());
        let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        Error::new(format!("no row is left of {key}{reasons}"), help)
    }
}

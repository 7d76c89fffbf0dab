//! Counts what happened to rows, and puts it in words.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Counts;
use super::estimate::BYTES_PER_TOKEN;
use super::file::RowPosition;
use super::note::Missing;
use super::note::Note;
use crate::chat::Omission;
use crate::error::excerpt;
use crate::{Error, Warning};

/// How many rows a warning names.
const PLACES_SHOWN: usize = 3;
/// Rows may have fields of ever new names.
const MOST_UNREAD: usize = 30;

impl Note {
    /// What happened, and the cure; `None` for what is only counted.
    fn words(&self, limit: &str) -> Option<(String, &'static str)> {
        let longer = "raise data.max_length if that is below the model's context, or split the row";
        let left_out = |what: &str| format!("the chat template leaves out {what}");
        let estimated = |lack| {
            format!(
                "lengths are estimated at {BYTES_PER_TOKEN} bytes a token, with every token a \
                 target, as the model's folder has no {lack}"
            )
        };
        Some(match self {
            Self::Split => return None,
            Self::TargetsCutOff => (format!("dropped, with no loss token within {limit}"), longer),
            Self::TooLong => (format!("dropped, as longer than {limit}"), longer),
            Self::Skipped => (
                "dropped, as marked not to be trained on".into(),
                "to train on them, list that field under ignore in data.columns",
            ),
            Self::SameAnswers => (
                "dropped, as its two answers are the same".into(),
                "a pair teaches only where its answers differ; if they do so late, raise data.max_length",
            ),
            Self::NoTarget => (
                "dropped, with no loss token to train on".into(),
                "a row needs an assistant turn, some text, or a label after its first token",
            ),
            Self::Truncated => (
                format!("truncated to {limit}"),
                "a cut answer does not teach the model to stop: set data.too_long = \"drop\", or raise \
                 data.max_length, if that is below the model's context",
            ),
            Self::Lost(Omission::System) => (
                left_out("the system prompt"),
                "put it at the start of the first user turn, or set model.chat_template",
            ),
            Self::Lost(Omission::Message) => (
                left_out("the text of a message"),
                "use only the roles that the template knows, or set model.chat_template",
            ),
            Self::Lost(Omission::Reasoning) => (
                left_out("the reasoning of a turn"),
                "set model.chat_template to one that has a place for it, such as \"chatml\", or turn \
                 its thinking on in model.template_args",
            ),
            Self::Lost(Omission::Opening) => (
                "the chat template ends each prompt with <think>, and a turn with no reasoning is \
                 trained after other tokens"
                    .into(),
                "give the turn reasoning, or turn thinking off here and in use, as with \
                 model.template_args = { enable_thinking = false }, or set model.chat_template to another",
            ),
            Self::LostField(field) => (
                left_out(&format!("a message's \"{}\"", excerpt(field))),
                "move its text into the content, or into reasoning_content",
            ),
            Self::Lost(Omission::Tools) => (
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
            Self::NoField(field) => {
                (format!("no field \"{}\"", excerpt(field)), "check its spelling in data.columns")
            }
            Self::Unread(field) => (
                format!("the field \"{}\" is left out", excerpt(field)),
                "if the model should see it, name it in data.columns: as input, reasoning or \
                 completion, or as system where a row has no such turn; if not, list it there under ignore",
            ),
            Self::Unapplied(field) => (
                format!("the field \"{}\" is neither 0 nor 1, and has no effect", excerpt(field)),
                "to weigh rows, give them a source with a repeat; or list the field under ignore in data.columns",
            ),
            Self::MarkedContext => (
                "a turn that is not an answer is marked to be trained on, and is not".into(),
                "to train on every turn that is not marked otherwise, set data.train_on = \"all\"",
            ),
            Self::LabelsReplaced => (
                "the row's own labels and masks have no effect, as data.train_on is \"all\"".into(),
                "remove data.train_on, to follow them",
            ),
            Self::Title => (
                "lines above the table's header are left out, as titles".into(),
                "if they are rows, move the header to the first line",
            ),
            Self::QuotedRows => (
                "a cell in quotes has lines that look like rows, and is read as one cell".into(),
                "if they are rows, put each cell that has a quote in quotes, and write that quote twice",
            ),
            Self::StrayQuotes => (
                "two quotes have whole rows between them, and are read as part of their cells"
                    .into(),
                "if they enclose one cell, put the header's names in quotes too",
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
pub(super) type Spot = (usize, String);

pub(super) fn named((file, place): &Spot, files: &[String]) -> Option<String> {
    Some(format!("{}{place}", files.get(*file)?))
}

#[derive(Default)]
pub(super) struct Tally {
    pub rows: usize,
    /// How many sound records they came from.
    pub records: usize,
    /// For each note, how many rows have it and where the first few are.
    notes: BTreeMap<Note, (usize, Vec<Spot>)>,
}

impl Tally {
    pub fn add_row(&mut self, mut notes: Vec<Note>, file: usize, place: RowPosition) {
        self.rows += 1;
        notes.sort_unstable();
        notes.dedup();
        for mut note in notes {
            if let Note::Unread(_) | Note::LostField(_) = note
                && self.notes.len() >= MOST_UNREAD
                && !self.notes.contains_key(&note)
            {
                note = Note::Unread("...".into());
            }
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

    /// `limit` says how long a row may be.
    pub fn report(&self, limit: &str) -> DataReport {
        let count = |note| self.notes.get(&note).map_or(0, |(count, _)| *count);
        let counts = Counts {
            rows: self.rows,
            truncated: count(Note::Truncated),
            split: count(Note::Split),
            dropped_too_long: count(Note::TooLong),
            dropped_no_target: count(Note::NoTarget)
                + count(Note::Skipped)
                + count(Note::SameAnswers)
                + count(Note::TargetsCutOff),
            ..Counts::default()
        };
        let findings = self.notes.iter().filter_map(|(note, (rows, spots))| {
            let (what, help) = note.words(limit)?;
            let drops = *note <= Note::NoTarget;
            let rows = *rows;
            let spots = spots.clone();
            Some(Finding { what, help: help.into(), drops, rows, spots })
        });
        DataReport { counts, findings: findings.collect() }
    }
}

/// A tally in words, as the cache keeps it. It does not name the files, which may have moved.
#[derive(Serialize, Deserialize)]
pub(super) struct DataReport {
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

impl DataReport {
    /// The counts of rows; those of examples and tokens are zero.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn warnings(&self, files: &[String]) -> Vec<Warning> {
        let warning = |Finding { what, help, rows, spots, .. }: &Finding| {
            let places =
                Vec::from_iter(spots.iter().filter_map(|spot| named(spot, files))).join(", ");
            let more = if *rows > spots.len() { ", ..." } else { "" };
            Warning::new(
                format!("{rows} of {} rows: {what} ({places}{more})", self.counts.rows),
                help,
            )
        };
        self.findings.iter().map(warning).collect()
    }

    /// The error for files whose every row was dropped. `key` is the one that lists them.
    pub fn nothing_left(&self, files: &[String], key: &str) -> Error {
        let mut reasons = self.warnings(files);
        reasons.truncate(self.findings.iter().filter(|finding| finding.drops).count());
        let help = reasons.first().map_or(format!("add rows to {key}"), |first| first.help.clone());
        let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        Error::new(format!("no row is left of {key}{reasons}"), help)
    }
}

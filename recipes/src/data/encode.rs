//! One row to its examples: tokens, loss tokens and length.

use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::estimate;
use super::estimate::IfMissing;
use super::fields::Fields;
use super::file::{self, Body};
use super::note::Missing;
use super::note::Note;
use super::pieces::Cutter;
use super::questions::QuestionReader;
use super::row::{Row, Tokens, preference};
use super::{Example, Limits, remarks};
use crate::chat::{Chat, PromptFormat, Rendered, Sources, TurnFormat};
use crate::tokenizer::{Encoded, Tokenizer};
use crate::{Columns, Error, Objective, Recipe, Result, TooLong, TrainOn};

/// A row may take this many times its bytes while it is tokenised.
const ROW_GROWTH: u64 = 32;

/// What one row gave.
#[derive(Default)]
pub(super) struct EncodedRow {
    pub examples: Vec<Example>,
    pub notes: Vec<Note>,
    /// The control tokens that end its trained turns.
    pub end_of_turn: Vec<(u32, String)>,
    /// In place of examples: the tokens of a part of a text file, and whether it is the last.
    pub passage: Option<(Vec<u32>, bool)>,
}

/// An example before the limit on its length.
pub(super) struct Uncut {
    pub example: Example,
    /// False if it was not worth tokenising to its end.
    is_whole: bool,
}

impl From<Example> for Uncut {
    fn from(example: Example) -> Self {
        Self { example, is_whole: true }
    }
}

pub(super) struct Encoder<'a> {
    pub recipe: &'a Recipe,
    folder: &'a Path,
    pub templates: Option<&'a Sources>,
    limits: Limits,
    pub keeps_questions: bool,
    /// What the folder lacks, if the rows that need it are to be estimated.
    pub missing: Option<Missing>,
    // Loaded by the first row that needs them, as rows of ids must work with no tokenizer.
    tokenizer: OnceLock<Result<Tokenizer>>,
    default_format: OnceLock<Result<TurnFormat>>,
    tool_format: OnceLock<Result<TurnFormat>>,
    prompt_format: OnceLock<Result<PromptFormat>>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        recipe: &'a Recipe,
        folder: &'a Path,
        templates: Option<&'a Sources>,
        limits: Limits,
        if_missing: IfMissing,
        keeps_questions: bool,
    ) -> Self {
        let missing = match if_missing {
            IfMissing::Refuse => None,
            IfMissing::Estimate => Missing::find(folder, templates),
        };
        let (tokenizer, default_format, tool_format, prompt_format) = Default::default();
        Self {
            recipe,
            folder,
            templates,
            limits,
            keeps_questions,
            missing,
            tokenizer,
            default_format,
            tool_format,
            prompt_format,
        }
    }

    /// Whether an error is the tokenizer's or the template's, and no row's.
    pub fn is_own_fault(&self, error: &Error) -> bool {
        let formats = [&self.default_format, &self.tool_format].map(|f| f.get()?.as_ref().err());
        let tokenizer = self.tokenizer.get().and_then(|loaded| loaded.as_ref().err());
        let prompting = self.prompt_format.get().and_then(|format| format.as_ref().err());
        [tokenizer, prompting].contains(&Some(error)) || formats.contains(&Some(error))
    }

    pub fn most_tokens(&self) -> usize {
        self.recipe.data.row_limit(self.limits.context_length)
    }

    pub fn limit_in_words(&self) -> String {
        match self.recipe.data.max_length {
            Some(length) => format!("data.max_length = {length}"),
            None => format!("the {} tokens that the model's context allows", self.most_tokens()),
        }
    }

    /// `bytes` are about the body's, and `notes` are its file's. `record` encodes a row that has fields.
    pub fn encode(
        &self,
        body: Body,
        bytes: usize,
        notes: Vec<Note>,
        record: impl FnOnce(&Map<String, Value>, &mut EncodedRow) -> Result<()>,
    ) -> Result<EncodedRow> {
        if let Some(cap) =
            self.recipe.hardware.ram.filter(|cap| bytes as u64 > (cap.0 / ROW_GROWTH).max(1 << 20))
        {
            return Err(Error::limit(
                format!(
                    "the row has {} MiB, too much to tokenise under hardware.ram = \"{cap}\"",
                    bytes >> 20
                ),
                format!("split the row, or raise hardware.ram to {ROW_GROWTH} times its size"),
            ));
        }
        let mut outcome = EncodedRow { notes, ..EncodedRow::default() };
        match body {
            Body::Json(row) => record(&file::parse(&row)?, &mut outcome)?,
            Body::Fields(fields) => record(&fields, &mut outcome)?,
            Body::Bad(error) => return Err(error),
            Body::Passage(_)
                if self.recipe.train.objective != Objective::Sft || self.keeps_questions =>
            {
                return Err(Error::new(
                    "the file is plain text, and has no prompts",
                    "give rows, as in JSON lines",
                ));
            }
            Body::Passage(passage) => {
                let missing = self.missing.filter(|missing| *missing == Missing::Tokenizer);
                outcome.notes.extend(missing.map(Note::Estimated));
                let tokens = match missing {
                    Some(_) => estimate::text(&passage.text).input_ids,
                    None => self.document(&passage, &mut outcome)?,
                };
                outcome.passage = Some((tokens, passage.is_last));
            }
        }
        Ok(outcome)
    }

    /// For supervised training.
    pub fn supervised(
        &self,
        record: &Map<String, Value>,
        columns: &Columns,
        outcome: &mut EncodedRow,
    ) -> Result<()> {
        let fields = Fields::new(record, columns);
        outcome.notes.extend(fields.lacking().map(|name| Note::NoField(name.clone())));
        preference::refuse(&fields)?;
        let row = Row::read(&fields, self.recipe, self.templates, &mut outcome.notes)?;
        let missing = self.missing.filter(|missing| missing.hinders(&row, &self.recipe.model));
        if let Row::Text(text) = row {
            outcome.notes.extend(missing.map(Note::Estimated));
            return self.pieces(text, missing, outcome);
        }
        for example in self.uncut(row, outcome)? {
            self.fit(example, outcome).map_err(|error| match missing {
                Some(_) => error.at("by an estimate from its text"),
                None => error,
            })?;
        }
        // An end may have been cut off, or dropped with its row.
        outcome.end_of_turn.sort_unstable();
        outcome.end_of_turn.dedup();
        let is_kept = |id| outcome.examples.iter().any(|kept| kept.labels.contains(&Some(id)));
        outcome.end_of_turn.retain(|(id, _)| is_kept(*id));
        Ok(())
    }

    /// The examples of a row that is no document.
    pub fn uncut(&self, row: Row, outcome: &mut EncodedRow) -> Result<Vec<Uncut>> {
        let missing = self.missing.filter(|missing| missing.hinders(&row, &self.recipe.model));
        outcome.notes.extend(missing.map(Note::Estimated));
        outcome.notes.extend(remarks::of_row(&row, self.recipe.data.train_on));
        Ok(match (row, self.templates) {
            (Row::Skipped, _) => {
                outcome.notes.push(Note::Skipped);
                Vec::new()
            }
            (Row::Text(_), _) => {
                return Err(Error::new(
                    "the row is a document, and has no answer",
                    "give a prompt and a completion, or messages",
                ));
            }
            (Row::Chat(chat) | Row::Pair(chat), _) if missing.is_some() => {
                vec![estimate::chat(&chat).into()]
            }
            (Row::Tokens(all), _) => {
                all.into_iter().map(|it| self.tokens(it).map(Uncut::from)).collect::<Result<_>>()?
            }
            (Row::Chat(chat) | Row::Pair(chat), Some(sources)) => {
                self.chat(&chat, sources, outcome)?
            }
            (Row::Pair(chat), None) => vec![self.joined(&chat, outcome)?],
            (Row::Chat(_), None) => {
                return Err(Error::new(
                    "the row is a chat, and there is no chat template to render it",
                    "set model.chat_template to \"chatml\" or to a Jinja file, or use the model's instruct version",
                ));
            }
        })
    }

    fn pieces(
        &self,
        text: String,
        missing: Option<Missing>,
        outcome: &mut EncodedRow,
    ) -> Result<()> {
        let tokens = match missing {
            _ if text.is_empty() => Vec::new(),
            Some(_) => estimate::text(&text).input_ids,
            None => {
                self.document(&file::Passage { text, is_first: true, is_last: true }, outcome)?
            }
        };
        outcome.examples = Cutter::new(self.recipe.data.piece_length()).cut(tokens, true);
        match outcome.examples.len() {
            0 => outcome.notes.push(Note::NoTarget),
            1 => {}
            _ => outcome.notes.push(Note::Split),
        }
        Ok(())
    }

    pub fn question_reader(&self) -> Result<QuestionReader<'_>> {
        let tokenizer = self.tokenizer()?;
        let new = || PromptFormat::new(self.templates, &self.recipe.model, tokenizer);
        let format = self.prompt_format.get_or_init(new).as_ref().map_err(Error::clone)?;
        Ok(QuestionReader { tokenizer, format, system: self.recipe.data.system.as_deref() })
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        let load = || Tokenizer::for_model(&self.recipe.model, self.folder);
        self.tokenizer.get_or_init(load).as_ref().map_err(Error::clone)
    }

    fn tokens(&self, Tokens { ids, labels, .. }: Tokens) -> Result<Example> {
        let input_ids = ids.iter().map(|&id| self.in_vocabulary(id)).collect::<Result<Vec<_>>>()?;
        let labels = match self.recipe.data.train_on {
            TrainOn::All => input_ids.iter().copied().map(Some).collect(),
            TrainOn::Responses => (labels.into_iter())
                .map(|label| label.map(|id| self.in_vocabulary(id)).transpose())
                .collect::<Result<_>>()
                .map_err(|error| error.at("labels"))?,
        };
        Ok(Example::new(input_ids, labels))
    }

    pub fn in_vocabulary(&self, id: i64) -> Result<u32> {
        let size = self.limits.vocab_size;
        u32::try_from(id).ok().filter(|&id| (id as usize) < size).ok_or_else(|| {
            Error::new(
                format!("token {id} is outside the model's vocabulary of {size}"),
                "use the tokenizer that belongs to this model, with no tokens added to it",
            )
        })
    }

    fn chat(&self, chat: &Chat, sources: &Sources, outcome: &mut EncodedRow) -> Result<Vec<Uncut>> {
        let tokenizer = self.tokenizer()?;
        let (source, format) = match &sources.tool_use {
            Some(source) if chat.tools.is_some() => (source, &self.tool_format),
            _ => (&sources.default, &self.default_format),
        };
        let new = || TurnFormat::new(source, &sources.origin, &self.recipe.model, tokenizer);
        let format = format.get_or_init(new).as_ref().map_err(Error::clone)?;
        let (texts, losses) = format.render(chat, self.recipe.data.train_on)?;
        outcome.notes.extend(losses.into_iter().map(Note::Lost));
        outcome.notes.extend(remarks::of_control_tokens(chat, tokenizer)?);
        outcome.notes.extend(remarks::of_lost_fields(chat, &texts));
        let mut examples = Vec::new();
        for rendered in texts {
            // BOS is the template's business, as in transformers; the tokenizer's would be a second.
            let encoded = tokenizer.encode(&rendered.text, self.most_tokens())?;
            let reached = if encoded.is_cut {
                encoded.spans.last().map_or(0, |it| it.end)
            } else {
                usize::MAX
            };
            for turn in rendered.turns.iter().filter(|turn| !turn.is_empty() && turn.end <= reached)
            {
                let last = encoded.spans.partition_point(|token| token.start < turn.end);
                match encoded.ids[..last].last().and_then(|id| tokenizer.control.get_key_value(id))
                {
                    Some((id, spelling)) => outcome.end_of_turn.push((*id, spelling.clone())),
                    None => outcome.notes.push(Note::NoEndOfTurn),
                }
            }
            examples.push(self.labelled(encoded, &rendered)?);
        }
        Ok(examples)
    }

    /// A prompt and its completion with no template: the two as one text, between BOS and EOS.
    pub fn joined(&self, chat: &Chat, outcome: &mut EncodedRow) -> Result<Uncut> {
        let tokenizer = self.tokenizer()?;
        let eos = self.eos(outcome)?;
        let mut text = String::new();
        let mut completion = 0;
        for message in &chat.messages {
            completion = text.len();
            text += &message.content;
            text += if message.role == "system" { "\n\n" } else { "" };
        }
        outcome.notes.extend(remarks::of_control_tokens(chat, tokenizer)?);
        let mut encoded = tokenizer.encode(&text, self.most_tokens())?;
        if !encoded.ids.starts_with(&tokenizer.prefix) {
            encoded.ids.splice(0..0, tokenizer.prefix.iter().copied());
            encoded.spans.splice(0..0, tokenizer.prefix.iter().map(|_| 0..0));
        }
        if encoded.ids.last() != Some(&eos) {
            encoded.push(eos, text.len()..text.len() + 1);
        }
        let trains_all = self.recipe.data.train_on == TrainOn::All;
        let turns = std::iter::once(completion..usize::MAX).collect();
        self.labelled(encoded, &Rendered { turns, trains_all, ..Rendered::default() })
    }

    /// The tokens of a part of a document, which has one BOS, if the tokenizer uses it, and one EOS.
    fn document(&self, passage: &file::Passage, outcome: &mut EncodedRow) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer()?;
        let eos = self.eos(outcome)?;
        let mut ids = tokenizer.ids(&passage.text, passage.is_first)?;
        if passage.is_first && !ids.starts_with(&tokenizer.prefix) {
            ids.splice(0..0, tokenizer.prefix.iter().copied());
        }
        if passage.is_last && ids.last() != Some(&eos) {
            ids.push(eos);
        }
        ids.iter().try_for_each(|&id| self.in_vocabulary(id.into()).map(drop))?;
        Ok(ids)
    }

    fn eos(&self, outcome: &mut EncodedRow) -> Result<u32> {
        let tokenizer = self.tokenizer()?;
        let eos = tokenizer.eos.ok_or_else(|| {
            Error::new(
                "the model's tokenizer has no EOS token to end the text with",
                "set model.eos_token to one of its tokens",
            )
        })?;
        outcome.end_of_turn.extend(tokenizer.control.get(&eos).map(|end| (eos, end.clone())));
        Ok(eos)
    }

    /// Labels each token that has a byte in a trained turn, and none that is masked.
    fn labelled(&self, encoded: Encoded, rendered: &Rendered) -> Result<Uncut> {
        let control = &self.tokenizer()?.control;
        let mut turns = rendered.turns.iter().peekable();
        let mut masked = rendered.masked.iter().peekable();
        let mut labels = Vec::with_capacity(encoded.ids.len());
        for (&id, token) in encoded.ids.iter().zip(&encoded.spans) {
            self.in_vocabulary(id.into())?;
            let is_past = |range: &&Range<usize>| range.end <= token.start || range.is_empty();
            while turns.next_if(is_past).is_some() || masked.next_if(is_past).is_some() {}
            let in_turn = turns.peek().is_some_and(|turn| {
                // A header's control token can swallow the white space that the answer starts with.
                token.start >= turn.start || token.end > turn.start && !control.contains_key(&id)
            });
            let is_masked = masked.peek().is_some_and(|range| range.start < token.end);
            labels.push(((in_turn || rendered.trains_all) && !is_masked).then_some(id));
        }
        Ok(Uncut { example: Example::new(encoded.ids, labels), is_whole: !encoded.is_cut })
    }

    /// Applies the limit on length, and keeps the example if it still has a loss token.
    pub fn fit(
        &self,
        Uncut { mut example, is_whole }: Uncut,
        outcome: &mut EncodedRow,
    ) -> Result<()> {
        let length = example.input_ids.len();
        let most = self.most_tokens();
        if is_whole && example.target_tokens() == 0 {
            outcome.notes.push(Note::NoTarget);
            return Ok(());
        }
        match self.recipe.data.too_long {
            _ if length <= most => outcome.examples.push(example),
            TooLong::Drop => outcome.notes.push(Note::TooLong),
            TooLong::Error => {
                let over = if is_whole { "" } else { "over " };
                return Err(Error::new(
                    format!(
                        "the row has {over}{length} tokens, more than {}",
                        self.limit_in_words()
                    ),
                    "raise data.max_length, or set data.too_long to \"truncate\" or \"drop\"",
                ));
            }
            TooLong::Truncate => {
                example.input_ids = example.input_ids[..most].to_vec();
                example.labels = example.labels[..most].to_vec();
                if example.target_tokens() == 0 {
                    outcome.notes.push(Note::TargetsCutOff);
                } else {
                    outcome.notes.push(Note::Truncated);
                    outcome.examples.push(example);
                }
            }
        }
        Ok(())
    }
}

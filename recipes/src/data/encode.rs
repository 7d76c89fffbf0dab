//! One row to its examples: tokens, targets and length.

use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::estimate::{self, IfMissing, Missing};
use super::fields::Fields;
use super::file::{self, Body, Passage};
use super::notes::Note;
use super::pieces::Cutter;
use super::row::Row;
use super::{Example, Limits};
use crate::chat::{Chat, Format, Sources};
use crate::tokenizer::{Encoded, Tokenizer};
use crate::{Column, Error, Recipe, Result, TooLong, TrainOn};

/// What one row gave.
#[derive(Default)]
pub(super) struct Outcome {
    pub examples: Vec<Example>,
    pub notes: Vec<Note>,
    /// The control tokens that end its trained turns.
    pub end_of_turn: Vec<(u32, String)>,
    /// In place of examples: the tokens of a part of a text file, and whether it is the last.
    pub passage: Option<(Vec<u32>, bool)>,
}

pub(super) struct Encoder<'a> {
    recipe: &'a Recipe,
    folder: &'a Path,
    templates: Option<&'a Sources>,
    limits: Limits,
    /// What the folder lacks, if the rows that need it are to be estimated.
    missing: Option<Missing>,
    // Loaded by the first row that needs them, as rows of ids must work with no tokenizer.
    tokenizer: OnceLock<Result<Tokenizer>>,
    default_format: OnceLock<Result<Format>>,
    tool_format: OnceLock<Result<Format>>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        recipe: &'a Recipe,
        folder: &'a Path,
        templates: Option<&'a Sources>,
        limits: Limits,
        if_missing: IfMissing,
    ) -> Self {
        let missing = match if_missing {
            IfMissing::Refuse => None,
            IfMissing::Estimate => Missing::find(folder, templates),
        };
        let (tokenizer, default_format, tool_format) = Default::default();
        Self { recipe, folder, templates, limits, missing, tokenizer, default_format, tool_format }
    }

    /// Names the row in an error, unless the fault is the tokenizer's or the template's.
    pub fn blame(&self, error: Error, place: String) -> Error {
        let formats = [&self.default_format, &self.tool_format].map(|f| f.get()?.as_ref().err());
        let tokenizer = self.tokenizer.get().and_then(|loaded| loaded.as_ref().err());
        if tokenizer == Some(&error) || formats.contains(&Some(&error)) {
            error
        } else {
            error.at(place)
        }
    }

    pub fn encode(&self, body: Body) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        match body {
            Body::Json(row) => self.record(&file::parse(&row)?, &mut outcome)?,
            Body::Fields(record) => self.record(&record, &mut outcome)?,
            Body::Passage(passage) => {
                let missing = self.missing.filter(|missing| *missing == Missing::Tokenizer);
                outcome.notes.extend(missing.map(Note::Estimated));
                let example = match missing {
                    Some(_) => estimate::text(&passage.text),
                    None => self.plain(&passage, 0, &mut outcome)?,
                };
                outcome.passage = Some((example.input_ids, passage.is_last));
            }
        }
        Ok(outcome)
    }

    fn record(&self, record: &Map<String, Value>, outcome: &mut Outcome) -> Result<()> {
        let data = &self.recipe.data;
        let fields = Fields::new(record, data);
        for column in [Column::System, Column::Input, Column::Tools] {
            if data.columns.get(&column).is_some_and(|field| fields.find(field).is_none()) {
                outcome.notes.push(Note::NoColumn(column));
            }
        }
        let row = Row::read(&fields)?;
        super::row::refuse_own_template_args(&fields, &self.recipe.model.template_args)?;
        outcome.notes.extend(fields.unused().map(Note::Unused));
        let missing = self.missing.filter(|missing| missing.hinders(&row, &self.recipe.model));
        outcome.notes.extend(missing.map(Note::Estimated));
        if let Row::Pair(chat) = &row
            && chat.messages.iter().rev().take(2).any(|half| half.content.trim().is_empty())
        {
            outcome.notes.push(Note::EmptyHalf);
        }
        if let Row::Chat(chat) = &row
            && chat.messages.iter().any(|turn| turn.trained && turn.is_empty())
        {
            outcome.notes.push(Note::EmptyHalf);
        }
        let mut example = match (row, self.templates) {
            (Row::Text(text), _) => {
                let tokens = match missing {
                    _ if text.is_empty() => Vec::new(),
                    Some(_) => estimate::text(&text).input_ids,
                    None => self.plain(&whole(text), 0, outcome)?.input_ids,
                };
                outcome.examples = Cutter::new(data.max_length).cut(tokens, true);
                match outcome.examples.len() {
                    0 => outcome.notes.push(Note::NoTarget),
                    1 => {}
                    _ => outcome.notes.push(Note::Split),
                }
                return Ok(());
            }
            (Row::Chat(chat) | Row::Pair(chat), _) if missing.is_some() => estimate::chat(&chat),
            (Row::Tokens { ids, labels }, _) => self.tokens(&ids, labels)?,
            (Row::Chat(chat) | Row::Pair(chat), Some(sources)) => {
                self.chat(&chat, sources, outcome)?
            }
            (Row::Pair(chat), None) => self.joined(&chat, outcome)?,
            (Row::Chat(_), None) => {
                return Err(Error::new(
                    "the row is a chat, and there is no chat template to render it",
                    "set model.chat_template to a Jinja file, or use the model's instruct version",
                ));
            }
        };
        if data.train_on == TrainOn::All {
            example.labels = example.input_ids.iter().copied().map(Some).collect();
        }
        self.fit(example, outcome).map_err(|error| match missing {
            Some(_) => error.at("by an estimate from its text"),
            None => error,
        })?;
        // An end may have been cut off, or dropped with its row.
        let is_kept = |id| outcome.examples.iter().any(|kept| kept.labels.contains(&Some(id)));
        outcome.end_of_turn.retain(|(id, _)| is_kept(*id));
        Ok(())
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        let load = || Tokenizer::for_model(&self.recipe.model, self.folder);
        self.tokenizer.get_or_init(load).as_ref().map_err(Error::clone)
    }

    fn tokens(&self, ids: &[i64], labels: Option<Vec<Option<i64>>>) -> Result<Example> {
        let input_ids = ids.iter().map(|&id| self.in_vocabulary(id)).collect::<Result<Vec<_>>>()?;
        let labels = match labels {
            Some(labels) => (labels.into_iter())
                .map(|label| label.map(|id| self.in_vocabulary(id)).transpose())
                .collect::<Result<_>>()
                .map_err(|error| error.at("labels"))?,
            None => input_ids.iter().copied().map(Some).collect(),
        };
        Ok(Example { input_ids, labels })
    }

    fn in_vocabulary(&self, id: i64) -> Result<u32> {
        let size = self.limits.vocab_size;
        u32::try_from(id).ok().filter(|&id| (id as usize) < size).ok_or_else(|| {
            Error::new(
                format!("token {id} is outside the model's vocabulary of {size}"),
                "use the tokenizer that belongs to this model, with no tokens added to it",
            )
        })
    }

    fn chat(&self, chat: &Chat, sources: &Sources, outcome: &mut Outcome) -> Result<Example> {
        let tokenizer = self.tokenizer()?;
        let (source, format) = match &sources.tool_use {
            Some(source) if chat.tools.is_some() => (source, &self.tool_format),
            _ => (&sources.default, &self.default_format),
        };
        let new = || Format::new(source, &sources.origin, &self.recipe.model, tokenizer);
        let rendered = format.get_or_init(new).as_ref().map_err(Error::clone)?.render(chat)?;
        let notes = &mut outcome.notes;
        notes.extend(rendered.losses.into_iter().map(Note::Lost));
        notes.extend(spells_control(chat, tokenizer).then_some(Note::ControlToken));
        // BOS is the template's business, as in transformers; the tokenizer's would be a second.
        let example = self.labelled(tokenizer.encode(&rendered.text)?, &rendered.targets)?;
        for id in example.labels.split(Option::is_none).filter_map(|turn| *turn.last()?) {
            match tokenizer.control.get(&id) {
                Some(spelling) => outcome.end_of_turn.push((id, spelling.clone())),
                None => notes.push(Note::NoEndOfTurn),
            }
        }
        Ok(example)
    }

    /// A prompt and its completion with no template: the two as one text.
    fn joined(&self, chat: &Chat, outcome: &mut Outcome) -> Result<Example> {
        let mut text = String::new();
        let mut completion = 0;
        for message in &chat.messages {
            completion = text.len();
            text += &message.content;
            text += if message.role == "system" { "\n\n" } else { "" };
        }
        outcome.notes.extend(spells_control(chat, self.tokenizer()?).then_some(Note::ControlToken));
        self.plain(&whole(text), completion, outcome)
    }

    /// Text between one BOS, if the tokenizer uses it, and one EOS. Targets start at byte `from`.
    fn plain(&self, passage: &Passage, from: usize, outcome: &mut Outcome) -> Result<Example> {
        let (tokenizer, Passage { text, is_first, is_last }) = (self.tokenizer()?, passage);
        let eos = tokenizer.eos.ok_or_else(|| {
            Error::new(
                "the model's tokenizer has no EOS token to end the text with",
                "set model.eos_token to one of its tokens",
            )
        })?;
        let mut encoded = tokenizer.encode_passage(text, *is_first)?;
        if *is_first && !encoded.ids.starts_with(&tokenizer.prefix) {
            encoded.ids.splice(0..0, tokenizer.prefix.iter().copied());
            encoded.spans.splice(0..0, tokenizer.prefix.iter().map(|_| 0..0));
        }
        outcome.end_of_turn.extend(tokenizer.control.get(&eos).map(|end| (eos, end.clone())));
        if *is_last && encoded.ids.last() != Some(&eos) {
            encoded.ids.push(eos);
            encoded.spans.push(text.len()..text.len() + 1);
        }
        self.labelled(encoded, std::slice::from_ref(&(from..usize::MAX)))
    }

    /// Labels each token that has a byte in one of `targets`, which are in order.
    fn labelled(&self, encoded: Encoded, targets: &[Range<usize>]) -> Result<Example> {
        let control = &self.tokenizer()?.control;
        let mut labels = Vec::with_capacity(encoded.ids.len());
        for (&id, token) in encoded.ids.iter().zip(&encoded.spans) {
            self.in_vocabulary(id.into())?;
            let target = targets.get(targets.partition_point(|target| target.end <= token.start));
            let is_target = target.is_some_and(|target| {
                // A header's control token can swallow the white space that the answer starts with.
                let straddles = token.end > target.start && !control.contains_key(&id);
                !target.is_empty() && (token.start >= target.start || straddles)
            });
            labels.push(is_target.then_some(id));
        }
        Ok(Example { input_ids: encoded.ids, labels })
    }

    /// Applies `max_length`, and keeps the example if it still has a target.
    fn fit(&self, mut example: Example, outcome: &mut Outcome) -> Result<()> {
        let (length, most) = (example.input_ids.len(), self.recipe.data.max_length);
        if example.target_tokens() == 0 {
            outcome.notes.push(Note::NoTarget);
            return Ok(());
        }
        match self.recipe.data.too_long {
            _ if length <= most => outcome.examples.push(example),
            TooLong::Drop => outcome.notes.push(Note::TooLong),
            TooLong::Error => {
                return Err(Error::new(
                    format!("the row has {length} tokens, and data.max_length is {most}"),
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

fn whole(text: String) -> Passage {
    Passage { text, is_first: true, is_last: true }
}

fn spells_control(chat: &Chat, tokenizer: &Tokenizer) -> bool {
    chat.messages.iter().any(|message| {
        let calls = message.tool_calls().map(Value::to_string);
        let texts = [Some(&*message.content), message.reasoning(), calls.as_deref()];
        texts.into_iter().flatten().any(|text| tokenizer.find_control(text).is_some())
    })
}

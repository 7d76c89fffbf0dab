//! A row as something to answer: its prompt's tokens, and what rewards are told of it.

use std::path::Path;

use serde_json::{Map, Value};

use super::Question;
use super::fields::Fields;
use super::file::{self, Body};
use super::row::prompt::PromptRow;
use crate::chat::{Chat, Message, PromptFormat};
use crate::tokenizer::Tokenizer;
use crate::{Column, Columns, Error, Result};

pub(crate) struct QuestionReader<'a> {
    pub tokenizer: &'a Tokenizer,
    pub format: &'a PromptFormat,
    /// For rows with no system prompt of their own.
    pub system: Option<&'a str>,
}

impl QuestionReader<'_> {
    pub fn read(&self, record: &Map<String, Value>, columns: &Columns) -> Result<Question> {
        let fields = Fields::new(record, columns);
        let (ids, prompt, expected) = match PromptRow::read(&fields, self.system)? {
            PromptRow::Tokens(ids) => (ids, Value::Null, None),
            PromptRow::Text(text) => (self.tokenizer.starting_ids(&text)?, text.into(), None),
            PromptRow::Chat { chat, answer } => {
                let ids = self.format.encode(&chat, self.tokenizer)?;
                let given = fields.peek(Column::Prompt).cloned();
                let prompt = given.unwrap_or_else(|| chat.messages.iter().map(as_json).collect());
                (ids, prompt, answer.map(|answer| self.spoken(chat, *answer)).transpose()?)
            }
        };
        if ids.is_empty() {
            return Err(Error::new("the prompt has no tokens", "give it some text"));
        }
        let mut row = record.clone();
        row.shift_remove("completion");
        row.insert("prompt".into(), prompt);
        if let Some(expected) = expected {
            row.entry(Question::EXPECTED).or_insert(expected.into());
        }
        Ok(Question { ids, row })
    }

    /// What a model would write for `answer`, without its end of turn.
    fn spoken(&self, chat: Chat, answer: Message) -> Result<String> {
        if answer.tool_calls().is_none() {
            return Ok(answer.content);
        }
        let text = self.format.answer(chat, answer)?;
        let mut ids = self.tokenizer.ids(text.trim_end(), false)?;
        ids.pop_if(|last| self.tokenizer.control.contains_key(last));
        Ok(self.tokenizer.spell(&ids).unwrap_or(text))
    }
}

fn as_json(message: &Message) -> Value {
    let own = [("role", &message.role), ("content", &message.content)];
    let own = own.map(|(key, text)| (key.to_string(), text.as_str().into()));
    Value::Object(own.into_iter().chain(message.extra.clone()).collect())
}

/// Those of a run's `columns` that a row from elsewhere has.
pub(crate) fn columns_in(record: &Map<String, Value>, columns: &Columns) -> Columns {
    let fields = Fields::new(record, columns);
    let mut found = columns.clone();
    found.named.retain(|_, name| fields.find(name).is_some());
    found
}

/// Gives `read` each row of a data file, and names the row in any error.
pub(crate) fn read_rows<T>(
    path: &Path,
    columns: &Columns,
    mut read: impl FnMut(&Map<String, Value>) -> Result<T>,
) -> Result<Vec<T>> {
    let name = path.display().to_string();
    let mut all = Vec::new();
    for record in file::open(path, &name, columns)? {
        let row = match record.body {
            Ok(Body::Json(row)) => file::parse(&row).and_then(|row| read(&row)),
            Ok(Body::Fields(row)) => read(&row),
            Ok(Body::Passage(_)) => Err(Error::new(
                "the file is plain text, so where each prompt ends is not known",
                r#"write a line like {"prompt": "Hello"} for each, in a .jsonl file"#,
            )),
            Ok(Body::Bad(error)) | Err(error) => Err(error),
        };
        all.push(row.map_err(|error| error.at(format!("{name}{}", record.place)))?);
    }
    if all.is_empty() {
        return Err(Error::new(format!("{name} has no rows"), "add some"));
    }
    Ok(all)
}

//! A row of any shape as a prompt. A last turn of the assistant's is its answer, and is left out.

use super::tokens::{self, Tokens};
use super::turns::{asked, chat, conversation, exchange};
use crate::chat::{Chat, Message};
use crate::data::fields::{Fields, likely_prompt};
use crate::error::excerpt;
use crate::{Column, Error, Result};

pub(in crate::data) enum PromptRow {
    Chat {
        chat: Chat,
        answer: Option<Box<Message>>,
    },
    /// It is continued, with no template.
    Text(String),
    Tokens(Vec<u32>),
}

impl PromptRow {
    pub fn read(fields: &Fields, system: Option<&str>) -> Result<Self> {
        let has = |column| fields.peek(column).is_some();
        let is_named = |column| fields.columns.named.contains_key(&column);
        let names_any = [Column::Prompt, Column::Messages, Column::Text].into_iter().any(is_named);
        if let Some(ids) = fields.filled("input_ids").filter(|_| !names_any) {
            return before_last_answer(tokens::read(ids, fields)?).map(Self::Tokens);
        }
        let takes = |column| is_named(column) || !names_any && has(column);
        let mut messages = if takes(Column::Messages)
            && !(has(Column::Prompt) && has(Column::Chosen))
        {
            conversation(fields)?
        } else if takes(Column::Prompt) {
            if has(Column::Completion) { exchange(fields) } else { asked(fields) }?
        } else if takes(Column::Text) {
            return fields.text(Column::Text).map(Self::Text);
        } else {
            let whole =
                [Column::Chosen, Column::Completion].into_iter().filter_map(|it| fields.peek(it));
            Message::list(
                whole.into_iter().find(|it| it.is_array()).ok_or_else(|| no_prompt(fields))?,
            )?
        };
        let chosen = fields.peek(Column::Chosen).and_then(|chosen| match chosen.as_str() {
            Some(text) => Some(Message::new("assistant", text)),
            None => Message::list(chosen).ok()?.pop(),
        });
        let answer = messages.pop_if(|last| last.is_assistant()).or(chosen);
        Ok(Self::Chat { chat: chat(fields, messages, system)?, answer: answer.map(Box::new) })
    }
}

/// All of the ids, unless their labels mark a prompt.
fn before_last_answer(mut all: Vec<Tokens>) -> Result<Vec<u32>> {
    let unfit = || Error::new("input_ids is not one sequence of tokens", "give each prompt a row");
    let Tokens { ids, labels, .. } = all.pop().filter(|_| all.is_empty()).ok_or_else(unfit)?;
    let end = labels.iter().rposition(Option::is_some).unwrap_or(0);
    let length = labels[..end].iter().rposition(Option::is_none).map_or(ids.len(), |last| last + 1);
    ids[..length].iter().map(|&id| u32::try_from(id).map_err(|_| unfit())).collect()
}

fn no_prompt(fields: &Fields) -> Error {
    let names = fields.names();
    let name = likely_prompt(&names).map_or("the prompt's field", String::as_str);
    Error::new(
        format!(
            "cannot tell the prompt in a row with the fields {}",
            excerpt(format!("{names:?}"))
        ),
        format!("call it prompt or messages, or set data.columns = {{ prompt = {name:?} }}"),
    )
}

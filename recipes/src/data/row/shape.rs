//! Which kind of row a record is.

use serde_json::Value;

use super::turns::{add_reasoning, chat, conversation, exchange};
use super::{Row, tokens, unread};
use crate::chat::Sources;
use crate::data::fields::{Fields, MAIN, unknown_shape};
use crate::data::note::Note;
use crate::error::excerpt;
use crate::json::parsed;
use crate::{Column, Error, Recipe, Result};

impl Row {
    /// `notes` gets what is left out of it.
    pub fn read(
        fields: &Fields,
        recipe: &Recipe,
        templates: Option<&Sources>,
        notes: &mut Vec<Note>,
    ) -> Result<Self> {
        let row = Self::by_shape(fields, recipe.data.system.as_deref())?;
        if let (Self::Chat(_) | Self::Pair(_), Some(templates)) = (&row, templates) {
            refuse_own_template_args(fields, &recipe.model.template_args, templates)?;
        }
        unread::judge(row, fields, notes)
    }

    fn by_shape(fields: &Fields, system: Option<&str>) -> Result<Self> {
        let is_named = |column: &Column| fields.columns.named.contains_key(column);
        let named = MAIN.into_iter().find(is_named);
        if let (None, Some(ids)) = (named, fields.filled("input_ids")) {
            return tokens::read(ids, fields).map(Self::Tokens);
        }
        let has = |column: &Column| fields.peek(*column).is_some();
        let is_filled = |column: &Column| fields.peek(*column).is_some_and(|value| value != "");
        let halves = [Column::Prompt, Column::Completion];
        let is_whole = |column: &Column| !halves.contains(column) || halves.iter().all(has);
        let found = MAIN.into_iter().find(|column| is_filled(column) && is_whole(column));
        let mut messages = match named.or(found).or_else(|| MAIN.into_iter().find(has)) {
            Some(Column::Text) => return fields.text(Column::Text).map(Self::Text),
            Some(Column::Messages) => conversation(fields)?,
            Some(Column::Completion) if has(&Column::Messages) && !has(&Column::Prompt) => {
                conversation(fields)?
            }
            Some(_) => exchange(fields)?,
            None => return Err(unknown_shape(&fields.names(), fields.columns)),
        };
        let is_plain =
            messages.len() == 2 && halves.iter().all(|half| fields.was_read_as_text(*half));
        add_reasoning(fields, &mut messages)?;
        let chat = chat(fields, messages, system)?;
        Ok(if is_plain && chat.tools.is_none() { Self::Pair(chat) } else { Self::Chat(chat) })
    }
}

/// TRL gives each row's template its own variables, and here a job has one set.
fn refuse_own_template_args(
    fields: &Fields,
    shared: &toml::Table,
    templates: &Sources,
) -> Result<()> {
    const FIELD: &str = "chat_template_kwargs";
    let own = fields.filled(FIELD).map(|own| parsed(own, FIELD)).transpose()?;
    let differs = |(key, value): &(&String, &Value)| {
        serde_json::json!(shared.get(*key)) != **value && !value.is_null() && templates.reads(key)
    };
    match own.iter().filter_map(Value::as_object).flatten().find(differs) {
        Some((key, value)) => Err(Error::new(
            format!(
                "its {FIELD} set {} to {}, and the recipe does not",
                excerpt(key),
                excerpt(value)
            ),
            "set the same in model.template_args, which holds for every row, or remove the field",
        )),
        None => Ok(()),
    }
}

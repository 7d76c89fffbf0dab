//! A row's fields as the turns of a chat.

use serde_json::Value;

use super::nulls::{has_padded_objects, listed, without_nulls};
use crate::chat::{self, Chat, Message, tools};
use crate::data::fields::Fields;
use crate::error::excerpt;
use crate::json::parsed;
use crate::{Column, Error, Result};

/// A list of messages, and the completion that answers it, if that is in a field of its own.
pub(super) fn conversation(fields: &Fields) -> Result<Vec<Message>> {
    let mut messages = listed(fields, fields.required(Column::Messages)?)?;
    let is_input_named = fields.columns.named.contains_key(&Column::Input);
    let question = messages.iter_mut().rfind(|message| message.role == "user");
    if let Some(question) = question.filter(|_| is_input_named) {
        question.content.extend(fields.optional_text(Column::Input)?.map(|it| format!("\n\n{it}")));
    }
    let is_open = messages.last().is_some_and(|last| !last.is_assistant());
    let has_answer = fields.peek(Column::Completion).is_some_and(|answer| answer != "");
    if fields.columns.named.contains_key(&Column::Completion) || is_open && has_answer {
        answer(fields, &mut messages)?;
    }
    Ok(messages)
}

/// A prompt and a completion, each a string or a list of messages.
pub(super) fn exchange(fields: &Fields) -> Result<Vec<Message>> {
    // A completion that is a whole chat needs no prompt.
    if fields.peek(Column::Prompt).is_none()
        && !fields.columns.named.contains_key(&Column::Prompt)
        && let Some(chat @ Value::Array(_)) = fields.get(Column::Completion)
        && let messages = listed(fields, chat)?
        && messages.iter().any(|message| message.role == "user")
    {
        return Ok(messages);
    }
    fields.required(Column::Prompt)?;
    fields.required(Column::Completion)?;
    let mut messages = asked(fields)?;
    answer(fields, &mut messages)?;
    Ok(messages)
}

/// A prompt, after any history.
pub(super) fn asked(fields: &Fields) -> Result<Vec<Message>> {
    let prompt = fields.required(Column::Prompt)?;
    refuse_two_prompts(fields)?;
    let mut messages = history(fields)?;
    if holds_messages(prompt) {
        let context = listed(fields, prompt)?.into_iter();
        messages.extend(context.map(|message| Message { trained: false, ..message }));
    } else {
        let parts = [fields.optional_text(Column::Prompt)?, fields.optional_text(Column::Input)?];
        messages
            .push(Message::new("user", Vec::from_iter(parts.into_iter().flatten()).join("\n\n")));
    }
    Ok(messages)
}

fn holds_messages(value: &Value) -> bool {
    value.is_array() || ["role", "from"].iter().any(|key| value.get(key).is_some())
}

/// Adds the completion to the messages that it answers.
fn answer(fields: &Fields, messages: &mut Vec<Message>) -> Result<()> {
    let completion = fields.required(Column::Completion)?;
    if !holds_messages(completion) {
        messages.push(Message::new("assistant", fields.text(Column::Completion)?));
        return Ok(());
    }
    let mut turns = listed(fields, completion)?;
    // Preference sets often have the prompt once alone, and again at the start of each answer.
    let is_same = |a: &Message, b: &Message| a.role == b.role && a.content == b.content;
    let asked = messages.iter().rfind(|message| message.role == "user");
    let question = asked.and_then(|asked| turns.iter().position(|turn| is_same(turn, asked)));
    if let Some(question) = question.filter(|_| !turns[0].is_assistant()) {
        let context = &mut turns[..=question];
        context.iter_mut().for_each(|turn| turn.trained = false);
        messages.retain(|message| !context.iter().any(|turn| is_same(turn, message)));
    }
    messages.extend(turns);
    Ok(())
}

pub(super) fn add_reasoning(fields: &Fields, messages: &mut [Message]) -> Result<()> {
    let Some(reasoning) =
        fields.optional_text(Column::Reasoning)?.filter(|it| !it.trim().is_empty())
    else {
        return Ok(());
    };
    match messages.iter_mut().rfind(|message| message.is_assistant()) {
        Some(turn) if turn.reasoning().is_none() => turn.prepend_reasoning(&reasoning),
        Some(turn) if turn.reasoning().is_some_and(|own| reasoning.contains(own)) => {}
        _ => {
            let problem =
                "the row's reasoning has no answer to go with, or the answer has other reasoning";
            return Err(Error::new(
                problem,
                "correct the row, or take reasoning out of data.columns",
            ));
        }
    }
    Ok(())
}

/// The earlier exchanges that LLaMA-Factory adds to Alpaca's rows. It trains on their answers too.
fn history(fields: &Fields) -> Result<Vec<Message>> {
    let Some(history) = fields.filled("history") else { return Ok(Vec::new()) };
    let pairs: Vec<[String; 2]> =
        serde_json::from_value(parsed(history, "history")?).map_err(|_| {
            Error::new(
                format!("history is not a list of exchanges: {}", excerpt(history)),
                r#"write it like [["a question", "its answer"]], or remove the field"#,
            )
        })?;
    let turns = pairs.into_iter().flat_map(|pair| ["user", "assistant"].into_iter().zip(pair));
    Ok(turns.map(|(role, content)| Message::new(role, content)).collect())
}

pub(super) fn chat(
    fields: &Fields,
    mut messages: Vec<Message>,
    usual_system: Option<&str>,
) -> Result<Chat> {
    if messages.is_empty() {
        return Err(Error::new("the row has no messages", "add some, or remove the row"));
    }
    Message::check_count(messages.len())?;
    if !messages.iter().any(|message| ["system", "developer"].contains(&&*message.role)) {
        let own = match fields.get(Column::System) {
            Some(parts @ (Value::Array(_) | Value::Object(_))) => Some(chat::system_text(parts)?),
            _ => fields.optional_text(Column::System)?,
        };
        let system = own.filter(|it| !it.is_empty()).or(usual_system.map(String::from));
        messages.splice(0..0, system.map(|text| Message::new("system", text)));
    }
    // ShareGPT's tools are bare functions, like OpenAI's older ones.
    let (list, are_bare) = match fields.get(Column::Tools) {
        Some(list) => (Some(list), fields.find("conversations").is_some()),
        None => (fields.filled("functions"), true),
    };
    let items =
        fields.peek(Column::Messages).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let tools = match list {
        Some(list) if has_padded_objects(fields, items) => {
            tools::read(&without_nulls(list), are_bare)?
        }
        Some(list) => tools::read(list, are_bare)?,
        None => None,
    };
    Ok(Chat { messages, tools })
}

/// Beside Alpaca's fields, `prompt` may be the instruction in some other model's template.
fn refuse_two_prompts(fields: &Fields) -> Result<()> {
    let is_open = !fields.columns.named.contains_key(&Column::Prompt);
    let has = |name| fields.has(name);
    if is_open && has("prompt") && has("instruction") && !has("completion") {
        return Err(Error::new(
            "cannot tell whether \"prompt\" or \"instruction\" is the user's turn",
            "name one, like data.columns = { prompt = \"instruction\" }",
        ));
    }
    Ok(())
}

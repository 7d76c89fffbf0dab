//! Tells a record's shape, and reads it into a row.

use serde_json::Value;

use super::fields::{Fields, MAIN, folded, unknown_shape};
use crate::chat::{self, Chat, Message};
use crate::error::excerpt;
use crate::{Column, Error, Result};

const NO_TARGET: i64 = -100;

/// Finding a chat's turns takes time with the square of their number.
const MOST_MESSAGES: usize = 10_000;

pub(super) enum Row {
    /// Ids as the file has them, not yet checked against the vocabulary.
    Tokens {
        ids: Vec<i64>,
        labels: Option<Vec<Option<i64>>>,
    },
    Chat(Chat),
    /// One exchange in plain strings. Unlike a chat, it can do without a template.
    Pair(Chat),
    Text(String),
}

impl Row {
    pub fn read(fields: &Fields) -> Result<Self> {
        refuse_preferences(fields)?;
        let named = MAIN.into_iter().find(|column| fields.data.columns.contains_key(column));
        if let (None, Some(ids)) = (named, fields.filled("input_ids")) {
            return tokens(ids, fields);
        }
        let has = |column: &Column| fields.get(*column).is_some();
        let is_filled = |column: &Column| fields.get(*column).is_some_and(|value| value != "");
        let halves = [Column::Prompt, Column::Completion];
        let is_whole = |column: &Column| !halves.contains(column) || halves.iter().all(has);
        let found = MAIN.into_iter().find(|column| is_filled(column) && is_whole(column));
        match named.or(found).or_else(|| MAIN.into_iter().find(has)) {
            Some(Column::Messages) => {
                chat(fields, Message::list(fields.required(Column::Messages)?)?).map(Self::Chat)
            }
            Some(Column::Text) => {
                if named.is_none() {
                    refuse_text_beside_an_exchange(fields)?;
                }
                fields.text(Column::Text).map(Self::Text)
            }
            Some(_) => exchange(fields),
            None => Err(unknown_shape(&fields.names(), fields.data)),
        }
    }
}

/// A prompt and a completion, each a string or a list of messages.
fn exchange(fields: &Fields) -> Result<Row> {
    let (prompt, completion) =
        (fields.required(Column::Prompt)?, fields.required(Column::Completion)?);
    refuse_two_prompts(fields)?;
    let mut messages = history(fields)?;
    let is_plain = messages.is_empty() && !prompt.is_array() && !completion.is_array();
    if prompt.is_array() {
        let context = Message::list(prompt)?.into_iter();
        messages.extend(context.map(|message| Message { trained: false, ..message }));
    } else {
        let parts = [fields.optional_text(Column::Prompt)?, fields.optional_text(Column::Input)?];
        messages
            .push(Message::new("user", Vec::from_iter(parts.into_iter().flatten()).join("\n\n")));
    }
    if completion.is_array() {
        messages.extend(Message::list(completion)?);
    } else {
        messages.push(Message::new("assistant", fields.text(Column::Completion)?));
    }
    let chat = chat(fields, messages)?;
    Ok(if is_plain && chat.tools.is_none() { Row::Pair(chat) } else { Row::Chat(chat) })
}

/// The earlier exchanges that LLaMA-Factory adds to Alpaca's rows. It trains on their answers too.
fn history(fields: &Fields) -> Result<Vec<Message>> {
    let Some(history) = fields.filled("history") else { return Ok(Vec::new()) };
    let pairs: Vec<[String; 2]> = serde_json::from_value(chat::parsed(history, "history")?)
        .map_err(|_| {
            Error::new(
                format!("history is not a list of exchanges: {}", excerpt(history)),
                r#"write it like [["a question", "its answer"]], or remove the field"#,
            )
        })?;
    let turns = pairs.into_iter().flat_map(|pair| ["user", "assistant"].into_iter().zip(pair));
    Ok(turns.map(|(role, content)| Message::new(role, content)).collect())
}

fn chat(fields: &Fields, mut messages: Vec<Message>) -> Result<Chat> {
    if messages.is_empty() {
        return Err(Error::new("the row has no messages", "add some, or remove the row"));
    }
    if messages.len() > MOST_MESSAGES {
        let problem = format!("the row has more than {MOST_MESSAGES} messages");
        return Err(Error::new(problem, "give each conversation a row of its own"));
    }
    if !messages.iter().any(|message| ["system", "developer"].contains(&&*message.role))
        && let Some(system) = fields.optional_text(Column::System)?.or(fields.data.system.clone())
    {
        messages.insert(0, Message::new("system", system));
    }
    let (tools, functions) = (fields.get(Column::Tools), fields.own("functions"));
    let tools = match fields.own("conversations") {
        // ShareGPT's tools are bare functions.
        Some(_) => chat::tools(None, tools.or(functions))?,
        None => chat::tools(tools, functions)?,
    };
    Ok(Chat { messages, tools })
}

/// Trained as plain chats, these would teach the answers that they mark as bad.
fn refuse_preferences(fields: &Fields) -> Result<()> {
    let is_chosen = fields.data.columns.values().any(|field| folded(field) == "chosen");
    let answers = fields.get(Column::Messages).or(fields.get(Column::Completion)).is_some();
    let label = ["label", "kto_tag"].into_iter().find(|f| answers && fields.filled(f).is_some());
    let pair =
        ["chosen", "rejected"].into_iter().find(|f| !is_chosen && fields.filled(f).is_some());
    match pair.or(label) {
        Some(field) => Err(Error::new(
            format!("this is a preference row (it has \"{field}\"), which rpipe cannot train on"),
            "keep only the good answers, as messages or as prompt and completion, and remove the \
             chosen, rejected and label fields; or set data.columns = { completion = \"chosen\" }",
        )),
        None => Ok(()),
    }
}

/// TRL gives each row's template its own variables, and here a job has one set.
pub(super) fn refuse_own_template_args(fields: &Fields, shared: &toml::Table) -> Result<()> {
    const FIELD: &str = "chat_template_kwargs";
    let own = fields.filled(FIELD).map(|own| chat::parsed(own, FIELD)).transpose()?;
    let mut own = own.iter().filter_map(Value::as_object).flatten();
    match own
        .find(|(key, value)| serde_json::json!(shared.get(*key)) != **value && !value.is_null())
    {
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

/// Beside Alpaca's fields, `prompt` may be the instruction in some other model's template.
fn refuse_two_prompts(fields: &Fields) -> Result<()> {
    let is_open = !fields.data.columns.contains_key(&Column::Prompt);
    let has = |name| fields.filled(name).is_some();
    if is_open && has("prompt") && has("instruction") && !has("completion") {
        return Err(Error::new(
            "cannot tell whether \"prompt\" or \"instruction\" is the user's turn",
            "name one, like data.columns = { prompt = \"instruction\" }",
        ));
    }
    Ok(())
}

/// There, `text` may be a remark, or the whole exchange with its prompt.
fn refuse_text_beside_an_exchange(fields: &Fields) -> Result<()> {
    let parts = ["prompt", "instruction", "question", "completion", "output", "response", "answer"];
    let Some(other) = parts.into_iter().find(|field| fields.filled(field).is_some()) else {
        return Ok(());
    };
    Err(Error::new(
        format!(
            "cannot tell whether to train on \"text\" or on \"{other}\"; the row's fields are {}",
            excerpt(format!("{:?}", fields.names()))
        ),
        "set data.columns = { text = \"text\" }, or name the two halves, like { prompt = \
         \"question\", completion = \"answer\" }",
    ))
}

fn tokens(ids: &Value, fields: &Fields) -> Result<Row> {
    let ids = integers(ids, "input_ids")?;
    let as_long = |value, name| match integers(value, name)? {
        list if list.len() == ids.len() => Ok(list),
        list => Err(Error::new(
            format!("{name} has {} entries, and input_ids has {}", list.len(), ids.len()),
            "give one for each token; labels are unshifted, with -100 for no target",
        )),
    };
    if let Some(mask) = fields.filled("attention_mask")
        && as_long(mask, "attention_mask")?.contains(&0)
    {
        let help = "tokenise without padding: rpipe needs none, and would attend to it";
        return Err(Error::new("the row is padded (its attention_mask has a 0)", help));
    }
    let mut labels = fields.filled("labels").map(|labels| as_long(labels, "labels")).transpose()?;
    // How TRL and transformers mark the responses of a tokenised row.
    for name in ["completion_mask", "assistant_masks"] {
        let Some(mask) = fields.filled(name) else { continue };
        let labels = labels.get_or_insert_with(|| ids.clone());
        for (label, _) in labels.iter_mut().zip(as_long(mask, name)?).filter(|(_, on)| *on == 0) {
            *label = NO_TARGET;
        }
    }
    let labels =
        labels.map(|list| list.into_iter().map(|id| (id != NO_TARGET).then_some(id)).collect());
    Ok(Row::Tokens { ids, labels })
}

fn integers(value: &Value, name: &str) -> Result<Vec<i64>> {
    let list = match value {
        Value::String(cell) => serde_json::from_str(cell).ok(),
        _ => value.as_array().and_then(|items| items.iter().map(Value::as_i64).collect()),
    };
    list.ok_or_else(|| {
        let problem = format!("{name} is not a list of whole numbers: {}", excerpt(value));
        Error::new(problem, "write it like [1, 415, 2]")
    })
}

//! A row's messages and tools, checked and put in the one form that templates read.

use serde_json::{Map, Value, json};

use crate::error::excerpt;
use crate::{Error, Result};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const EXAMPLE: &str = r#"write each message like {"role": "user", "content": "Hello"}"#;

pub(crate) struct Chat {
    pub messages: Vec<Message>,
    pub tools: Option<Value>,
}

#[derive(Clone)]
pub(crate) struct Message {
    pub role: String,
    pub content: String,
    /// Everything else, such as `tool_calls`, for the template to read.
    pub extra: Map<String, Value>,
    /// Whether this is an assistant's turn whose tokens are targets.
    pub trained: bool,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        let trained = role == "assistant";
        Self { role: role.into(), content: content.into(), extra: Map::new(), trained }
    }

    /// Reads a list of messages in OpenAI's form or in ShareGPT's, or a string of JSON that has one.
    pub fn list(value: &Value) -> Result<Vec<Self>> {
        let is_json = value.as_str().is_some_and(|text| text.trim_start().starts_with('['));
        let cell = is_json.then(|| parsed(value, "messages")).transpose()?;
        let Some(items) = cell.as_ref().unwrap_or(value).as_array() else {
            let problem = format!("expected a list of messages, found {}", excerpt(value));
            return Err(Error::new(problem, EXAMPLE));
        };
        let read = |(i, item)| Self::read(item).map_err(|e| e.at(format!("message {}", i + 1)));
        items.iter().enumerate().map(read).collect()
    }

    fn read(value: &Value) -> Result<Self> {
        // Parquet's JSON columns hold each message as a string.
        let object = parsed(value, "a message").unwrap_or_default();
        let mut extra = if let Value::Object(fields) = object { fields } else { Map::new() };
        // Exports spell an absent field as null, which a template would print as "None".
        extra.retain(|_, value| !value.is_null());
        let mut take = |names: [&str; 2]| {
            let keys = names.map(|name| extra.keys().find(|key| key.eq_ignore_ascii_case(name)));
            let key = keys.into_iter().flatten().next()?.clone();
            extra.shift_remove(&key)
        };
        let (role, mut content) = (take(["role", "from"]), take(["content", "value"]));
        let role = role.as_ref().and_then(Value::as_str).map(|role| role.trim().to_lowercase());
        let role = match role.as_deref() {
            Some("human") => "user",
            Some("gpt" | "chatgpt" | "model" | "ai") => "assistant",
            Some("function" | "observation" | "function_response") => "tool",
            // ShareGPT gives a call a turn of its own.
            Some("function_call") => {
                let calls = parsed(&content.take().unwrap_or_default(), "a function_call turn")?;
                let calls = if calls.is_array() { calls } else { json!([calls]) };
                extra.insert("tool_calls".into(), as_functions(&calls, "the call")?.into());
                "assistant"
            }
            Some(role) if ROLES.contains(&role) => role,
            Some(role) => {
                let problem = format!("unknown role \"{}\"", excerpt(role));
                return Err(Error::new(problem, "use system, user, assistant or tool"));
            }
            None => return Err(Error::new(format!("{} has no role", excerpt(value)), EXAMPLE)),
        };
        let calls = match (extra.shift_remove("tool_calls"), extra.shift_remove("function_call")) {
            (Some(calls), _) => tool_calls(calls)?,
            (None, Some(call)) => tool_calls(json!([{ "type": "function", "function": call }]))?,
            (None, None) => Vec::new(),
        };
        if !calls.is_empty() {
            extra.insert("tool_calls".into(), calls.into());
        }
        let in_parts = content.as_mut().and_then(take_thinking_parts);
        let in_field = |key: &&str| extra.get(*key)?.as_str().filter(|text| !text.is_empty());
        let reasoning = REASONING_FIELDS.iter().find_map(in_field).map(String::from).or(in_parts);
        let content = match content {
            Some(content) => content_text(content, role)?,
            None if extra.contains_key("tool_calls") || reasoning.is_some() => "".into(),
            None => return Err(Error::new("it has no content", EXAMPLE)),
        };
        let weighted = match extra.get("weight").map(Value::as_f64) {
            None | Some(Some(1.0)) => true,
            Some(Some(0.0)) => false,
            Some(_) => {
                let help = "use 1 to train on the turn, or 0 to keep it as context";
                return Err(Error::new("its weight is neither 0 nor 1", help));
            }
        };
        // Axolotl's and ms-swift's ways to say the same.
        let is_off =
            ["train", "training", "loss"].iter().any(|key| extra.get(*key) == Some(&json!(false)));
        let trained = weighted && !is_off && role == "assistant";
        let mut message = Self { role: role.into(), content, extra, trained };
        if reasoning.is_some() {
            message.set_reasoning(reasoning);
        }
        Ok(message)
    }

    /// Templates disagree on the field's name, so it is offered under each that is in use.
    pub fn set_reasoning(&mut self, reasoning: Option<String>) {
        for field in REASONING_FIELDS {
            match &reasoning {
                Some(text) => self.extra.insert(field.into(), text.as_str().into()),
                None => self.extra.shift_remove(field),
            };
        }
    }

    pub fn reasoning_field(&self) -> Option<&str> {
        self.extra.get(REASONING_FIELDS[0])?.as_str().filter(|text| !text.is_empty())
    }

    /// Whether it says, thinks and calls nothing.
    pub fn is_empty(&self) -> bool {
        self.content.trim().is_empty()
            && self.tool_calls().is_none()
            && self.reasoning_field().is_none()
    }

    pub fn is_assistant(&self) -> bool {
        self.role == "assistant"
    }

    pub fn tool_calls(&self) -> Option<&Value> {
        self.extra.get("tool_calls")
    }

    /// The assistant's reasoning, from its own field or from `<think>` tags.
    pub fn reasoning(&self) -> Option<&str> {
        let inline = || Some(self.content.split_once("</think>")?.0.trim_start());
        let reasoning = self.reasoning_field().or_else(inline).filter(|_| self.is_assistant())?;
        Some(reasoning.trim_start_matches("<think>").trim())
    }
}

/// Takes the parts like `{"type": "thinking", "thinking": "..."}` out of a list, and joins them.
fn take_thinking_parts(content: &mut Value) -> Option<String> {
    let parts = content.as_array_mut()?.extract_if(.., |part| part["thinking"].is_string());
    let texts = parts.filter_map(|part| part["thinking"].as_str().map(String::from));
    Some(texts.collect::<String>()).filter(|text| !text.is_empty())
}

fn content_text(content: Value, role: &str) -> Result<String> {
    fn part_text(part: &Value) -> Option<&str> {
        part.as_str().or_else(|| part.get("text")?.as_str())
    }
    let parts = content.as_array().and_then(|parts| parts.iter().map(part_text).collect());
    match (content, parts) {
        (Value::String(text), _) | (_, Some(text)) => Ok(text),
        (result, None) if role == "tool" => Ok(super::python::dumps(&result)),
        (other, None) => Err(Error::new(
            format!("its content is not text: {}", excerpt(other)),
            "give a string, or a list of text parts; images and audio cannot be trained on",
        )),
    }
}

/// Templates print arguments with `tojson`, which would quote a JSON string a second time.
fn tool_calls(calls: Value) -> Result<Vec<Value>> {
    let mut calls = objects(&calls, "tool_calls")?;
    for call in &mut calls {
        let pointer =
            if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        if let Some(arguments) = call.pointer_mut(pointer) {
            *arguments = match arguments.take() {
                Value::String(text) if text.trim().is_empty() => json!({}),
                other => parsed(&other, "a tool call's arguments")?,
            };
        }
    }
    Ok(calls)
}

/// A row's `tools`, or its legacy `functions` in the same form. An empty list is no tools.
pub(crate) fn tools(tools: Option<&Value>, functions: Option<&Value>) -> Result<Option<Value>> {
    let tools = match (tools, functions) {
        (Some(tools), _) => objects(tools, "tools")?,
        (None, Some(functions)) => as_functions(functions, "functions")?,
        (None, None) => Vec::new(),
    };
    Ok((!tools.is_empty()).then(|| tools.into()))
}

/// A list of tools or of calls, each wrapped as OpenAI wraps it.
fn as_functions(list: &Value, what: &str) -> Result<Vec<Value>> {
    let wrap = |item: Value| match item.get("function") {
        Some(_) => item,
        None => json!({ "type": "function", "function": item }),
    };
    Ok(objects(list, what)?.into_iter().map(wrap).collect())
}

fn objects(value: &Value, what: &str) -> Result<Vec<Value>> {
    if value == "" {
        return Ok(Vec::new());
    }
    let list = parsed(value, what)?;
    let object = |item| parsed(item, what).ok().filter(Value::is_object);
    list.as_array().and_then(|items| items.iter().map(object).collect()).ok_or_else(|| {
        Error::new(
            format!("{what} is not a list of objects: {}", excerpt(&list)),
            r#"write it like [{"type": "function", "function": {"name": ...}}]"#,
        )
    })
}

/// The value itself, or the JSON that a string holds.
pub(crate) fn parsed(value: &Value, what: &str) -> Result<Value> {
    let Value::String(text) = value else { return Ok(value.clone()) };
    serde_json::from_str(text).map_err(|cause| {
        let help = if text.contains("{'") || text.contains("['") {
            "it looks like Python's repr: write it with json.dumps"
        } else {
            "correct it, or remove the row"
        };
        Error::new(format!("the string in {what} is not JSON: {cause}"), help)
    })
}

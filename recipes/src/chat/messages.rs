//! A row's messages, checked and put in the one form that templates read.

use serde_json::{Map, Value, json};

use super::message::Message;
use super::parts::Content;
use super::{marks, parsed, parts, tools};
use crate::error::excerpt;
use crate::{Error, Result, media};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";
/// What starts Gemma 4's reasoning, and what its prompt ends with to rule reasoning out.
pub(super) const CHANNEL: &str = "<|channel>";
pub(super) const EMPTY_THOUGHT: &str = "<|channel>thought\n<channel|>";
const EXAMPLE: &str = r#"write each message like {"role": "user", "content": "Hello"}"#;
const MOST_MESSAGES: usize = 10_000;

pub(crate) struct Chat {
    pub messages: Vec<Message>,
    pub tools: Option<Value>,
}

impl Message {
    /// Reads a list of messages, one message, or a string of JSON that has a list.
    pub fn list(value: &Value) -> Result<Vec<Self>> {
        let is_json = value.as_str().is_some_and(|text| text.trim_start().starts_with('['));
        let cell = is_json.then(|| parsed(value, "messages")).transpose()?;
        let items = match cell.as_ref().unwrap_or(value) {
            Value::Array(items) => items,
            one @ Value::Object(_) => std::slice::from_ref(one),
            _ => {
                let problem = format!("expected a list of messages, found {}", excerpt(value));
                return Err(Error::new(problem, EXAMPLE));
            }
        };
        Self::check_count(items.len())?;
        let mut messages = Vec::with_capacity(items.len());
        for (number, item) in (1..).zip(items) {
            Self::read(item, &mut messages)
                .map_err(|error| error.at(format!("message {number}")))?;
        }
        Ok(messages)
    }

    pub fn check_count(messages: usize) -> Result<()> {
        if messages > MOST_MESSAGES {
            let problem = format!("the row has more than {MOST_MESSAGES} messages");
            return Err(Error::limit(problem, "give each conversation a row of its own"));
        }
        Ok(())
    }

    /// Adds what `value` holds to `messages`: one message, or several, or calls of the last.
    fn read(value: &Value, messages: &mut Vec<Self>) -> Result<()> {
        // Parquet's JSON columns hold each message as a string.
        let object = parsed(value, "a message").unwrap_or_default();
        let mut extra = if let Value::Object(fields) = object { fields } else { Map::new() };
        // Exports spell an absent field as null, which a template would print as "None".
        extra.retain(|_, value| !value.is_null());
        // Gemini's turns are the user's unless they say otherwise.
        let usual_role = extra.contains_key("parts").then(|| "user".into());
        let role = take(&mut extra, &["role", "from"]).or(usual_role);
        let Some(role) = role.as_ref().and_then(Value::as_str).map(|it| it.trim().to_lowercase())
        else {
            return Err(Error::new(format!("{} has no role", excerpt(value)), EXAMPLE));
        };
        media::check_fields(&extra)?;
        let mut given = take(&mut extra, &["content", "value", "parts"]);
        let mut calls = own_calls(&mut extra)?;
        // ShareGPT and ms-swift give calls a turn of their own.
        let is_call = ["function_call", "tool_call"].contains(&&*role);
        if is_call {
            let list = parsed(&given.take().unwrap_or_default(), &format!("a {role} turn"))?;
            let list = if list.is_array() { list } else { json!([list]) };
            calls.extend(tools::objects(&list, "the call")?.into_iter().map(tools::wrapped));
        }
        let mut message = Self::new(if is_call { "assistant" } else { usual_name(&role)? }, "");
        message.mark = marks::is_trained(&extra)?;
        let is_trained = message.mark != Some(false);
        let mut content = match &given {
            Some(result) if message.role == "tool" && !is_geminis_result(&result[0]) => {
                media::check_result(result)?;
                Content::read(&parts::result_text(result).into(), is_trained)?
            }
            Some(given) => Content::read(given, is_trained)?,
            None => Content::default(),
        };
        content.masks_a_call |= !is_trained && !calls.is_empty();
        calls.append(&mut content.calls);
        tools::parse_arguments(&mut calls)?;
        if let Some(reasoning) = own_reasoning(&extra) {
            content.reasoning = reasoning;
            content.masks_reasoning = !is_trained;
        }
        if given.is_none() && calls.is_empty() && content.reasoning.is_empty() {
            return Err(Error::new("it has no content", EXAMPLE));
        }
        let has_only_results = !content.results.is_empty() && content.text.is_empty();
        messages.append(&mut content.results);
        message.extra = extra;
        message.fill(content, calls)?;
        match messages.last_mut() {
            _ if has_only_results => {}
            // ms-swift's calls go on with the assistant's turn before them.
            Some(last)
                if role == "tool_call"
                    && last.is_assistant()
                    && last.trained == message.trained =>
            {
                last.add_calls(message.extra.shift_remove("tool_calls").unwrap_or_default());
            }
            _ => messages.push(message),
        }
        Ok(())
    }

    fn fill(&mut self, mut content: Content, calls: Vec<Value>) -> Result<()> {
        if let Some(masked) = marks::masked_by_detail(&self.extra, &content.text)? {
            content.trains_a_part = masked.first() != Some(&(0..content.text.len()));
            content.masked = masked;
        }
        let is_all_masked =
            content.masked.first() == Some(&(0..content.text.len())) || content.masks_a_call;
        if content.trains_a_part && self.mark == Some(false) {
            self.mark = Some(true);
        } else if !content.trains_a_part
            && is_all_masked
            && content.masks_a_call != calls.is_empty()
        {
            self.mark = Some(false);
        }
        self.trained &= self.mark != Some(false);
        if self.trained && content.masks_a_call {
            let help = "give the call a turn of its own, with \"weight\": 0";
            return Err(Error::new(
                "it marks a tool call as not to be trained, and other parts as trained",
                help,
            ));
        }
        self.content = content.text;
        self.masked = content.masked;
        self.masks_reasoning = content.masks_reasoning;
        if !content.reasoning.is_empty() {
            self.set_reasoning(Some(content.reasoning));
        }
        self.add_calls(calls.into());
        Ok(())
    }

    fn add_calls(&mut self, calls: Value) {
        let Value::Array(calls) = calls else { return };
        match self.extra.get_mut("tool_calls").and_then(Value::as_array_mut) {
            Some(own) => own.extend(calls),
            None if calls.is_empty() => {}
            None => _ = self.extra.insert("tool_calls".into(), calls.into()),
        }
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

    /// Puts reasoning in front of its content, in tags, where every template keeps it or finds it.
    pub fn prepend_reasoning(&mut self, reasoning: &str) {
        let bare = reasoning.trim().trim_start_matches(THINK).trim_end_matches(END_THINK);
        let block = tagged(bare, "");
        for range in &mut self.masked {
            *range = range.start + block.len()..range.end + block.len();
        }
        self.content.insert_str(0, &block);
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

    /// The assistant's reasoning, from its own field or from `<think>` tags, unless it is blank.
    pub fn reasoning(&self) -> Option<&str> {
        let inline = || Some(self.content.split_once(END_THINK)?.0.trim_start());
        let reasoning = self.reasoning_field().or_else(inline).filter(|_| self.is_assistant())?;
        Some(reasoning.trim_start_matches(THINK).trim()).filter(|text| !text.is_empty())
    }
}

pub(super) fn tagged(thought: &str, answer: &str) -> String {
    format!("{THINK}\n{}\n{END_THINK}\n\n{answer}", thought.trim())
}

fn is_geminis_result(part: &Value) -> bool {
    ["functionResponse", "function_response"].iter().any(|key| part[key].is_object())
}

/// The reasoning in a message's fields, as OpenAI's servers, OpenRouter, LiteLLM or LangChain give it.
fn own_reasoning(fields: &Map<String, Value>) -> Option<String> {
    let blocks = |list: &str, key: &str| {
        let blocks = fields.get(list).and_then(Value::as_array).into_iter().flatten();
        Vec::from_iter(blocks.filter_map(|block| block[key].as_str())).join("\n\n")
    };
    let plain = REASONING_FIELDS.iter().filter_map(|key| fields.get(*key));
    let nested = fields.get("additional_kwargs").map(|more| &more[REASONING_FIELDS[0]]);
    let texts = plain.chain(nested).filter_map(Value::as_str).map(String::from);
    let listed = [blocks("reasoning_details", "text"), blocks("thinking_blocks", "thinking")];
    texts.chain(listed).find(|text| !text.is_empty())
}

/// Removes the first of these fields that there is, in any case.
fn take(fields: &mut Map<String, Value>, names: &[&str]) -> Option<Value> {
    let key = names
        .iter()
        .find_map(|name| fields.keys().find(|key| key.eq_ignore_ascii_case(name)))?
        .clone();
    fields.shift_remove(&key)
}

fn usual_name(role: &str) -> Result<&str> {
    match role {
        "human" => Ok("user"),
        "gpt" | "chatgpt" | "model" | "ai" => Ok("assistant"),
        "function" | "observation" | "function_response" | "tool_response" => Ok("tool"),
        role if ROLES.contains(&role) => Ok(role),
        role => {
            let problem = format!("unknown role \"{}\"", excerpt(role));
            Err(Error::new(problem, "use system, user, assistant or tool"))
        }
    }
}

/// Takes out a message's `tool_calls`, or its older `function_call`.
fn own_calls(fields: &mut Map<String, Value>) -> Result<Vec<Value>> {
    let older = fields.shift_remove("function_call");
    let listed =
        fields.shift_remove("tool_calls").map(|calls| tools::objects(&calls, "tool_calls"));
    let listed = listed.transpose()?.filter(|calls| !calls.is_empty());
    let older =
        || older.map(|call| json!({ "type": "function", "function": call })).into_iter().collect();
    Ok(listed.unwrap_or_else(older))
}

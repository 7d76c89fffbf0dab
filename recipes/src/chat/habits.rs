//! Templates read reasoning and a call's arguments in different forms. Made-up chats show which
//! form a template reads, and a row in another is put into it.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::template::{Ending, Template, variable};
use super::{Message, python};

/// Where a template looks for a turn's reasoning.
#[derive(Clone, Copy, PartialEq)]
enum Reasoning {
    Field,
    /// In the content, between `<think>` tags.
    Inline,
    /// In either place, or in neither.
    AsGiven,
}

pub(super) struct Habits {
    reasoning: Reasoning,
    /// Whether it prints arguments as they are, and so needs them as a string of JSON.
    quoted_arguments: bool,
    /// Whether it writes a turn's calls only if its content is null, rather than empty.
    null_content: bool,
}

impl Habits {
    pub fn of(template: &Template, source: &str) -> Self {
        let (thought, answer) = ("Tt4zx", "Aa2zx");
        let render = |turn: &Message| {
            let chat = [&Message::new("user", "Qq1zx"), turn].map(|m| variable(m, &m.content));
            template.render(&chat, None, Ending::Closed).ok()
        };
        let arguments = json!({ "key": answer });
        let call = calling(Message::new("assistant", ""), arguments.clone());
        // The plainest form in which a call shows, with its arguments as JSON and not as Python's.
        let mut forms = [(false, false), (true, false), (false, true), (true, true)].into_iter();
        let suits = |&(quoted_arguments, null_content): &(bool, bool)| {
            let habits = Self { reasoning: Reasoning::AsGiven, quoted_arguments, null_content };
            let text = render(&habits.suit(std::slice::from_ref(&call))[0]);
            text.is_some_and(|text| text.contains(answer) && !text.contains("{'key'"))
        };
        let (quoted_arguments, null_content) = forms.find(suits).unwrap_or_default();

        let mut in_field = Message::new("assistant", answer);
        in_field.set_reasoning(Some(thought.into()));
        let inline = Message::new("assistant", tagged(thought, answer));
        let shows = |turn: &Message| render(turn).is_some_and(|text| text.contains(thought));
        // Some show only the reasoning that leads to a call.
        let reasoning = if shows(&in_field) || shows(&calling(in_field.clone(), arguments)) {
            let [field, inline] = [&in_field, &inline]
                .map(|turn| render(turn).map(|text| text.replace(char::is_whitespace, "")));
            if field == inline { Reasoning::AsGiven } else { Reasoning::Field }
        } else if source.contains("think>") && shows(&inline) {
            Reasoning::Inline
        } else {
            Reasoning::AsGiven
        };
        Self { reasoning, quoted_arguments, null_content }
    }

    /// The messages in the form that the template reads.
    pub fn suit<'a>(&self, messages: &'a [Message]) -> Cow<'a, [Message]> {
        let mut suited = Cow::Borrowed(messages);
        for (index, message) in messages.iter().enumerate().filter(|(_, m)| m.is_assistant()) {
            match (self.reasoning, message.reasoning_field(), untagged(&message.content)) {
                (Reasoning::Field, None, Some((thought, answer))) => {
                    let turn = &mut suited.to_mut()[index];
                    turn.set_reasoning(Some(thought.into()));
                    turn.content = answer.into();
                }
                (Reasoning::Inline, Some(thought), None) => {
                    let turn = &mut suited.to_mut()[index];
                    turn.set_reasoning(None);
                    turn.content = tagged(thought, &message.content);
                }
                _ => {}
            }
            if self.null_content
                && message.tool_calls().is_some()
                && suited[index].content.is_empty()
            {
                suited.to_mut()[index].extra.insert("content".into(), Value::Null);
            }
            if self.quoted_arguments && message.tool_calls().is_some() {
                let calls = suited.to_mut()[index].extra["tool_calls"].as_array_mut();
                let calls = calls.into_iter().flatten();
                for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
                    *arguments = python::dumps(arguments).into();
                }
            }
        }
        suited
    }
}

/// The turn with a made-up call.
pub(super) fn calling(mut turn: Message, arguments: Value) -> Message {
    let call = json!({ "name": "probe", "arguments": arguments });
    let calls = json!([{ "id": "call00001", "type": "function", "function": call }]);
    turn.extra.insert("tool_calls".into(), calls);
    turn
}

fn tagged(thought: &str, answer: &str) -> String {
    format!("<think>\n{}\n</think>\n\n{answer}", thought.trim())
}

/// The reasoning and the answer of content that starts with a `<think>` block.
fn untagged(content: &str) -> Option<(&str, &str)> {
    let (thought, answer) = content.trim_start().strip_prefix("<think>")?.split_once("</think>")?;
    Some((thought.trim(), answer.trim_start()))
}

//! A chat template in Go's syntax, which is the only one that Ollama reads.
//!
//! Made-up chats are rendered with the model's own template, and cut at their contents. What lies between
//! two contents depends, in nearly all templates, on their roles alone.

pub(crate) mod renderers;
mod typescript;

use serde_json::{Deserializer, Value, json};

use super::{Chat, Message, PromptFormat};

const SYSTEM: &str = "Ss0zx";
const CONTENTS: [&str; 5] = ["Cc1zx", "Cc2zx", "Cc3zx", "Cc4zx", "Cc5zx"];
const FUNCTIONS: [&str; 2] = ["first_zx", "second_zx"];

/// What a template is made from.
pub(crate) struct OllamaTemplate<'a> {
    pub format: &'a PromptFormat,
    /// For chats that have none.
    pub system: Option<&'a str>,
    /// The text of the token that Ollama itself puts first.
    pub start: &'a str,
    /// What goes around a call, for a template that leaves calls to the assistant's text.
    pub call_tags: CallTags,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CallTags {
    pub open: &'static str,
    pub close: &'static str,
}

/// A template, and how far it is the model's.
pub(crate) struct GoTemplate {
    pub text: String,
    /// Whether it gives a chat of several turns just as the model's does.
    pub is_exact: bool,
    /// Whether the model's takes tools, and this one cannot.
    pub lacks_tools: bool,
}

/// The text between two contents, by their roles. The last goes from a user's turn to the answer.
struct TurnTexts {
    user_assistant: String,
    assistant_user: String,
    user_prompt: String,
}

/// The same around calls and their results.
struct CallTexts {
    /// Whether a call follows the prompt for an answer, and not what starts an earlier answer.
    follows_prompt: bool,
    /// Whether a result is written as a JSON string.
    quotes_results: bool,
    /// Up to the first name, from that to its arguments, and from those to the next name, if any is written.
    open: String,
    name_arguments: String,
    call_call: Option<String>,
    call_tool: String,
    /// After a call that Ollama has left in the assistant's text.
    assistant_tool: String,
    tool_tool: String,
    tool_assistant: String,
    tool_prompt: String,
}

impl OllamaTemplate<'_> {
    /// There is none if the model's template does not show a chat's contents in their order.
    pub fn make(&self) -> Option<GoTemplate> {
        let turns = self.turn_texts()?;
        let head = self.heads(false)?;
        let with_tools = self.heads(true).zip(self.call_texts(&turns));
        let TurnTexts { user_assistant, assistant_user, user_prompt } = &turns;

        let mut text = String::from("{{- $last := \"start\" }}{{ $called := \"\" }}\n");
        match &with_tools {
            Some((tools, _)) => {
                text += &format!("{{{{- if .Tools }}}}{tools}{{{{ else }}}}{head}{{{{ end }}}}\n")
            }
            None => text += &format!("{{{{- if .Messages }}}}{head}{{{{ end }}}}\n"),
        }
        let calls = with_tools.as_ref().map(|(_, calls)| calls);
        text += "{{- range .Messages }}\n{{- if eq .Role \"user\" }}";
        text += &after(&[
            ("user", "\n\n"),
            ("assistant", assistant_user),
            ("call", assistant_user),
            ("tool", assistant_user),
        ]);
        text += "{{ .Content }}{{ $last = \"user\" }}\n{{- else if eq .Role \"assistant\" }}";
        let tool_assistant = calls.map_or(user_assistant, |it| &it.tool_assistant);
        let start = |after_user, after_tool| {
            after(&[("start", after_user), ("user", after_user), ("tool", after_tool)])
        };
        let answer = start(user_assistant, tool_assistant) + "{{ .Content }}";
        text += &match calls.filter(|it| it.follows_prompt) {
            // Only the test in `CallTexts::actions` may name the field itself.
            Some(calls) => {
                let before_call = start(user_prompt, &calls.tool_prompt);
                format!(
                    "{{{{ $calls := .ToolCalls }}}}{{{{ if $calls }}}}{before_call}{{{{ else }}}}{answer}{{{{ end }}}}"
                )
            }
            None => answer,
        };
        text += "{{ $last = \"assistant\" }}\n";
        if let Some(calls) = calls {
            text += &calls.actions();
        }
        text += "{{- end }}\n{{- end }}\n{{- if .Messages }}";
        text += &after(&[
            ("user", user_prompt),
            ("tool", calls.map_or(user_prompt, |it| &it.tool_prompt)),
        ]);
        text += "{{ end }}";

        let shows_tools =
            self.render(None, vec![user(0)], true).is_some_and(|it| it.contains(FUNCTIONS[0]));
        Some(GoTemplate {
            text,
            is_exact: self.is_exact(&turns).is_some(),
            lacks_tools: shows_tools && calls.is_none(),
        })
    }

    fn render(&self, system: Option<&str>, turns: Vec<Message>, has_tools: bool) -> Option<String> {
        let system = system.or(self.system).map(|text| Message::new("system", text));
        let tools = has_tools.then(|| json!(FUNCTIONS.map(tool)));
        let text = self
            .format
            .prompt(&Chat { messages: system.into_iter().chain(turns).collect(), tools })
            .ok()?;
        Some(text.strip_prefix(self.start).unwrap_or(&text).into())
    }

    fn turn_texts(&self) -> Option<TurnTexts> {
        let text = self.render(None, conversation(3), false)?;
        let mut rest = Cursor(&text);
        rest.until(CONTENTS[0])?;
        Some(TurnTexts {
            user_assistant: rest.until(CONTENTS[1])?,
            assistant_user: rest.until(CONTENTS[2])?,
            user_prompt: rest.0.into(),
        })
    }

    /// All up to the user's first words, with and without a system prompt, as a template.
    fn heads(&self, has_tools: bool) -> Option<String> {
        let head = |system| {
            let text =
                Cursor(&self.render(system, vec![user(0)], has_tools)?).until(CONTENTS[0])?;
            let with_system = |text: &str| literal(text).replace(SYSTEM, "{{ .System }}");
            if !has_tools {
                return Some(with_system(&text));
            }
            if let Some((before, rest)) = text.rsplit_once(typescript::OPEN)
                && let Some((listed, rest)) = rest.split_once(typescript::CLOSE)
                && listed.contains(FUNCTIONS[0])
            {
                let list = [typescript::OPEN, typescript::TOOLS, typescript::CLOSE].concat();
                return Some(with_system(before) + &list + &with_system(rest));
            }
            let mut rest = Cursor(&text);
            let value = [".", ".Function"]
                .into_iter()
                .find(|it| Cursor(&text).until_json(&defined(0, it)).is_some())?;
            let before = with_system(&rest.until_json(&defined(0, value))?);
            let between = literal(&rest.until_json(&defined(1, value))?);
            let list = format!(
                "{{{{ range $i, $_ := .Tools }}}}{{{{ if $i }}}}{between}{{{{ end }}}}{{{{ json {value} }}}}{{{{ end }}}}"
            );
            Some(format!("{before}{list}{}", with_system(rest.0)))
        };
        let without = head(None)?;
        let with = head(Some(SYSTEM)).unwrap_or_else(|| without.clone() + "{{ .System }}\n\n");
        Some(format!("{{{{ if .System }}}}{with}{{{{ else }}}}{without}{{{{ end }}}}"))
    }

    fn call_texts(&self, turns: &TurnTexts) -> Option<CallTexts> {
        let as_field = |count: usize| {
            let call =
                |at: usize| json!({ "id": call_id(at), "type": "function", "function": call(at) });
            let mut turn = Message::new("assistant", "");
            turn.extra.insert("tool_calls".into(), (0..count).map(call).collect());
            turn
        };
        let as_text = |count: usize| {
            let CallTags { open, close } = self.call_tags;
            let text = |at| {
                format!(
                    r#"{open}{{"name": "{}", "arguments": {}}}{close}"#,
                    FUNCTIONS[at],
                    arguments(at)
                )
            };
            Message::new("assistant", Vec::from_iter((0..count).map(text)).join("\n"))
        };
        self.cut_calls(turns, &as_field).or_else(|| self.cut_calls(turns, &as_text))
    }

    /// `calling` makes the assistant's turn with so many calls.
    fn cut_calls(
        &self,
        turns: &TurnTexts,
        calling: &dyn Fn(usize) -> Message,
    ) -> Option<CallTexts> {
        let render = |count: usize, more: Vec<Message>| {
            let all =
                [user(0), calling(count)].into_iter().chain((0..count).map(result)).chain(more);
            self.render(None, all.collect(), true)
        };
        let after_question = |count: usize, more: Vec<Message>| {
            Some(unquoted(render(count, more)?.split_once(CONTENTS[0])?.1))
        };
        let quotes_results = render(1, Vec::new()).is_some_and(|text| unquoted(&text) != text);
        let one = after_question(1, Vec::new())?;
        let mut rest = Cursor(&one);
        let before_name = rest.until(FUNCTIONS[0])?;
        let follows_prompt = !before_name.starts_with(&turns.user_assistant);
        let start = if follows_prompt { &turns.user_prompt } else { &turns.user_assistant };
        let open = before_name.strip_prefix(start)?.to_owned();
        let name_arguments = rest.until_json(&arguments(0))?;
        let call_tool = rest.until(CONTENTS[1])?;
        let tool_prompt = rest.0.to_owned();

        let answered = after_question(1, vec![Message::new("assistant", CONTENTS[3]), user(4)])?;
        let mut rest = Cursor(&answered);
        rest.until(CONTENTS[1])?;
        let tool_assistant = rest.until(CONTENTS[3])?;

        let plain = vec![user(0), Message::new("assistant", CONTENTS[3]), result(0)];
        let assistant_tool = self.render(None, plain, true).and_then(|text| {
            let text = unquoted(&text);
            let mut rest = Cursor(&text);
            rest.until(CONTENTS[3])?;
            rest.until(CONTENTS[1])
        });

        let of_two = after_question(2, Vec::new()).and_then(|two| {
            let mut rest = Cursor(&two);
            rest.until_json(&arguments(0))?;
            let call_call = rest.until(FUNCTIONS[1])?;
            rest.until(CONTENTS[1])?;
            Some((Some(call_call), rest.until(CONTENTS[2])?))
        });
        // Some templates take one call a turn. Where that is a JSON object, more can follow it.
        let (call_call, tool_tool) = of_two.unwrap_or_else(|| {
            let between_results = after_question(1, vec![result(1)]).and_then(|text| {
                let mut rest = Cursor(&text);
                rest.until(CONTENTS[1])?;
                rest.until(CONTENTS[2])
            });
            let call_call = open.contains('{').then(|| format!("}}\n{open}"));
            (call_call, between_results.unwrap_or_else(|| "\n".into()))
        });
        Some(CallTexts {
            follows_prompt,
            quotes_results,
            open,
            name_arguments,
            call_call,
            assistant_tool: assistant_tool.unwrap_or_else(|| call_tool.clone()),
            call_tool,
            tool_tool,
            tool_assistant,
            tool_prompt,
        })
    }

    /// Whether a longer chat is made of the same pieces.
    fn is_exact(&self, turns: &TurnTexts) -> Option<()> {
        let system =
            Some(SYSTEM).filter(|_| self.render(Some(SYSTEM), vec![user(0)], false).is_some());
        let mut expected =
            Cursor(&self.render(system, vec![user(0)], false)?).until(CONTENTS[0])?;
        let TurnTexts { user_assistant, assistant_user, user_prompt } = turns;
        let between = [user_assistant, assistant_user, user_assistant, assistant_user, user_prompt];
        expected.extend(
            CONTENTS.into_iter().zip(between).flat_map(|(content, text)| [content, text.as_str()]),
        );
        (self.render(system, conversation(CONTENTS.len()), false)? == expected).then_some(())
    }
}

impl CallTexts {
    /// The end of an assistant's turn, and all of a tool's. Ollama takes the first text in the test of
    /// `.ToolCalls` for what starts a call.
    fn actions(&self) -> String {
        let open = literal(&self.open);
        let name_arguments = literal(&self.name_arguments);
        let call_call = self.call_call.as_deref().map_or("{{ break }}".into(), literal);
        let content = if self.quotes_results { "json .Content" } else { ".Content" };
        let before_result = after(&[
            ("call", &self.call_tool),
            ("assistant", &self.assistant_tool),
            ("tool", &self.tool_tool),
        ]);
        // A result may name its function.
        let before_result =
            FUNCTIONS.iter().fold(before_result, |text, name| text.replace(name, "{{ $called }}"));
        format!(
            "{{{{- if .ToolCalls }}}}{open}{{{{ range $i, $_ := .ToolCalls }}}}{{{{ if $i }}}}{call_call}{{{{ end }}}}\
             {{{{ $called = .Function.Name }}}}{{{{ $called }}}}{name_arguments}{{{{ json .Function.Arguments }}}}{{{{ end }}}}{{{{ $last = \"call\" }}}}{{{{ end }}}}\n\
             {{{{- else if eq .Role \"tool\" }}}}{before_result}{{{{ {content} }}}}{{{{ $last = \"tool\" }}}}\n"
        )
    }
}

/// Without any quotes around the tools' results.
fn unquoted(text: &str) -> String {
    CONTENTS[1..3].iter().fold(text.into(), |text, it| text.replace(&format!("\"{it}\""), it))
}

/// The text that has not been cut off yet.
struct Cursor<'a>(&'a str);

impl Cursor<'_> {
    /// The text before a `marker`, which is passed too.
    fn until(&mut self, marker: &str) -> Option<String> {
        let (before, rest) = self.0.split_once(marker)?;
        self.0 = rest;
        Some(before.into())
    }

    /// The same for an object, however JSON or Python spells it.
    fn until_json(&mut self, wanted: &Value) -> Option<String> {
        let text = self.0.replace('\'', "\"");
        let span = text.match_indices('{').find_map(|(start, _)| {
            let mut values = Deserializer::from_str(&text[start..]).into_iter::<Value>();
            (values.next()?.ok()? == *wanted).then(|| start..start + values.byte_offset())
        })?;
        let before = self.0[..span.start].into();
        self.0 = &self.0[span.end..];
        Some(before)
    }
}

/// Actions that write the text for the role of the last turn.
fn after(texts: &[(&str, &str)]) -> String {
    let branches = texts
        .iter()
        .map(|(role, text)| format!("if eq $last \"{role}\" }}}}{}{{{{ ", literal(text)));
    format!("{{{{ {}end }}}}", Vec::from_iter(branches).join("else "))
}

/// Text that a template writes as it is, and that a Modelfile keeps. What either would misread is quoted.
pub(crate) fn literal(text: &str) -> String {
    let mut out = String::new();
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        let is_plain = match c {
            '{' => rest.peek().is_some_and(|next| *next != '{' && is_kept(*next)),
            '"' => !out.ends_with("\"\""),
            _ => is_kept(c),
        };
        if is_plain {
            out.push(c)
        } else {
            out += &format!("{{{{ \"\\U{:08x}\" }}}}", u32::from(c))
        }
    }
    out
}

fn is_kept(c: char) -> bool {
    c.is_ascii_graphic() || c.is_alphanumeric() || c == ' ' || c == '\n'
}

fn user(at: usize) -> Message {
    Message::new("user", CONTENTS[at])
}

fn conversation(turns: usize) -> Vec<Message> {
    (0..turns).map(|at| Message::new(["user", "assistant"][at % 2], CONTENTS[at])).collect()
}

fn tool(name: &str) -> Value {
    let properties = json!({ "key": { "type": "string", "description": "A key" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["key"] });
    json!({ "type": "function", "function": { "name": name, "description": "A tool", "parameters": parameters } })
}

/// A tool, or the part of it that Go's `field` names.
fn defined(at: usize, field: &str) -> Value {
    let mut tool = tool(FUNCTIONS[at]);
    if field == "." { tool } else { tool["function"].take() }
}

fn arguments(at: usize) -> Value {
    json!({ "key": format!("value_{at}") })
}

fn call(at: usize) -> Value {
    json!({ "name": FUNCTIONS[at], "arguments": arguments(at) })
}

fn call_id(at: usize) -> String {
    format!("call0000{at}")
}

fn result(at: usize) -> Message {
    let mut turn = Message::new("tool", CONTENTS[1 + at]);
    turn.extra.insert("tool_call_id".into(), call_id(at).into());
    turn
}

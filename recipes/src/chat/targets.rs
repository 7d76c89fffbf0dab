//! Finds the assistant's turns in a rendered chat.
//!
//! Comparing the text of n turns with that of n + 1 fails for templates that rewrite earlier turns,
//! and searching for a message's words fails when they occur twice. So the chat is rendered a second
//! time with a mark after each message's content, which tells where that content ends. A turn then
//! starts where the template's own prompt for it stops, measured from the mark before it, and runs
//! through the end-of-turn token, which `closers` finds once per template.

use std::ops::Range;

use minijinja::Value;

use super::habits::Habits;
use super::template::{Ending, Template, variable};
use super::{Chat, Message, closers, python};
use crate::tokenizer::Tokenizer;
use crate::{Error, Model, Result};

// Noncharacters: Unicode reserves them for a program's internal use.
const MARK_OPEN: char = '\u{FDD0}';
const MARK_CLOSE: char = '\u{FDD1}';

/// Something in a row that its rendered text lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Loss {
    System,
    Message,
    Reasoning,
    Tools,
}

pub(crate) struct Rendered {
    pub text: String,
    /// The bytes of each trained turn, in order.
    pub targets: Vec<Range<usize>>,
    pub losses: Vec<Loss>,
}

/// A template, and what it puts around an assistant's turn.
pub(crate) struct Format {
    template: Template,
    habits: Habits,
    /// What opens every turn, past or last, with reasoning or without.
    header: String,
    /// The length of the generation prompt, which may go on after the header.
    prompt_len: usize,
    /// The header, for a template that ignores `add_generation_prompt` and so never prompts.
    unprompted: String,
    /// The ways a turn ends. Some templates end the last turn, or a tool call, differently.
    closers: Vec<String>,
}

/// A render with its marks taken out.
#[derive(Default)]
struct Marked {
    text: String,
    /// A message's index and the end of its content, in the order of the text.
    ends: Vec<(usize, usize)>,
}

impl Marked {
    fn parse(render: &str) -> Self {
        let mut pieces = render.split(MARK_OPEN);
        let mut text = pieces.next().unwrap_or_default().to_string();
        let mut ends = Vec::new();
        for piece in pieces {
            match piece.split_once(MARK_CLOSE).and_then(|(n, rest)| Some((n.parse().ok()?, rest))) {
                Some((index, rest)) => {
                    ends.push((index, text.len()));
                    text += rest;
                }
                None => text.extend([MARK_OPEN].into_iter().chain(piece.chars())),
            }
        }
        Self { text, ends }
    }

    fn end_of(&self, index: usize) -> Option<usize> {
        self.ends.iter().rev().find(|end| end.0 == index).map(|end| end.1)
    }
}

/// The message with a mark inside its trailing white space, so that `trim` acts as without it.
fn marked(index: usize, message: &Message) -> Value {
    let (body, space) = message.content.split_at(message.content.trim_end().len());
    variable(message, &format!("{body}{MARK_OPEN}{index}{MARK_CLOSE}{space}"))
}

impl Format {
    pub fn new(source: &str, origin: &str, model: &Model, tokenizer: &Tokenizer) -> Result<Self> {
        let template = Template::new(source, origin, model, tokenizer)?;
        let habits = Habits::of(&template, source);
        let [question, answer, follow_up] = ["Qq1zx", "Aa2zx", "Qq3zx"];
        let chat = [("user", question), ("assistant", answer), ("user", follow_up)]
            .map(|(role, content)| Message::new(role, content));
        // A probe that the template refuses teaches nothing; real rows will show the reason.
        let after = |word: &str, messages: &[Message], ending| {
            let messages: Vec<_> = messages.iter().map(|m| variable(m, &m.content)).collect();
            let text = template.render(&messages, None, ending).unwrap_or_default();
            text.rsplit_once(word).map_or("", |(_, rest)| rest).to_string()
        };
        let before = |word: &str, text: String| text.split(word).next().unwrap_or("").to_string();

        let closed = after(question, &chat[..1], Ending::Closed);
        let prompted = after(question, &chat[..1], Ending::Prompting);
        let past = before(answer, after(question, &chat, Ending::Closed));
        let mut reasoned = chat[..2].to_vec();
        reasoned[1].set_reasoning(Some(answer.into()));
        let reasoned = before(answer, after(question, &reasoned, Ending::Closed));
        let opens = shared_start(&closed, &prompted);
        // A prompt may end in an empty reasoning block, or an open one. The header stops before it.
        let turns = [&past, &reasoned].into_iter().filter(|turn| !turn.is_empty());
        let shared = turns.map(|turn| shared_start(&prompted, turn)).min().unwrap_or(0);
        let (header, unprompted) = match past.strip_prefix(&prompted) {
            Some(rest) if closed == prompted && !rest.trim().is_empty() => {
                // A space before the answer is part of its first token.
                (rest.trim_end_matches(' '), rest.trim_end_matches(' '))
            }
            _ => (prompted.get(opens..shared).unwrap_or(""), ""),
        };

        let closers = closers::find(&template, &habits, tokenizer);
        let (header, unprompted) = (header.to_string(), unprompted.to_string());
        let prompt_len = prompted.len() - opens;
        Ok(Self { template, habits, header, prompt_len, unprompted, closers })
    }

    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        let messages = self.habits.suit(&chat.messages);
        let tools = chat.tools.as_ref().map(python::from_json);
        let render = |messages: &[Value], end| self.template.render(messages, tools.as_ref(), end);
        let plain: Vec<Value> = messages.iter().map(|m| variable(m, &m.content)).collect();
        let text = render(&plain, Ending::Closed)?;

        // A mark must not change the text around it, as it does where a template tests for empty
        // content or for how content ends. If one does, keep only the marks that do not.
        let faithful = |messages: &[Value]| {
            let render = Marked::parse(&render(messages, Ending::Closed).ok()?);
            (render.text == text).then_some(render)
        };
        let mut has_mark: Vec<bool> = (messages.iter())
            .map(|message| !message.is_assistant() || !message.content.trim().is_empty())
            .collect();
        let mut shadow = plain.clone();
        for (index, message) in messages.iter().enumerate().filter(|(i, _)| has_mark[*i]) {
            shadow[index] = marked(index, message);
        }
        let whole = faithful(&shadow).unwrap_or_else(|| {
            let marks = std::mem::replace(&mut shadow, plain.clone());
            let mut whole = Marked { text: text.clone(), ends: Vec::new() };
            for (index, mark) in marks.into_iter().enumerate() {
                shadow[index] = mark;
                match faithful(&shadow) {
                    Some(render) => whole = render,
                    None => (shadow[index], has_mark[index]) = (plain[index].clone(), false),
                }
            }
            whole
        });

        let mut losses = Vec::new();
        let mut targets = Vec::new();
        let mut cursor = 0;
        for (index, message) in messages.iter().enumerate() {
            let dropped = has_mark[index]
                && whole.end_of(index).is_none()
                && !message.content.trim().is_empty();
            if dropped {
                losses.push(if message.role == "system" { Loss::System } else { Loss::Message });
            }
            if !message.is_assistant() || (dropped && message.tool_calls().is_none()) {
                continue;
            }
            let prompt =
                render(&shadow[..index], Ending::Prompting).map(|text| Marked::parse(&text));
            let turn = self
                .start(&whole, prompt.ok(), index, cursor)
                .map(|start| start..self.end(&whole, &messages, index, start))
                .ok_or_else(|| {
                    Error::new(
                        format!("cannot tell where the chat template starts message {}", index + 1),
                        "set model.chat_template to a template that honours add_generation_prompt",
                    )
                })?;
            if message.reasoning().is_some_and(|thought| !text[cursor..turn.end].contains(thought))
            {
                losses.push(Loss::Reasoning);
            }
            if lacks_a_tool(&text[turn.clone()], message.tool_calls()) {
                losses.push(Loss::Tools);
            }
            cursor = turn.end;
            targets.extend(message.trained.then_some(turn));
        }
        if lacks_a_tool(&text, chat.tools.as_ref()) {
            losses.push(Loss::Tools);
        }
        Ok(Rendered { text, targets, losses })
    }

    /// Where turn `index` starts, given the `prompt` for it and the end of the turn before.
    fn start(
        &self,
        whole: &Marked,
        prompt: Option<Marked>,
        index: usize,
        cursor: usize,
    ) -> Option<usize> {
        let by_prompt = prompt.and_then(|prompt| {
            let mut marks = prompt.ends.iter().rev();
            let shared_mark = marks.find_map(|&(i, end)| Some((end, whole.end_of(i)?)));
            let (in_prompt, in_whole) = shared_mark.unwrap_or((0, 0));
            let lead = format!("{}{}", &prompt.text[in_prompt..], self.unprompted);
            let shared = shared_start(&lead, &whole.text[in_whole..]);
            // The prompt may open a reasoning block that the turn lacks, but may differ no earlier.
            let optional = self.prompt_len.saturating_sub(self.header.len());
            (lead.len() - shared <= optional).then_some(in_whole + shared)
        });
        let by_header = || {
            let earlier = whole.ends.iter().filter(|end| end.0 < index).map(|end| end.1);
            let from = earlier.fold(cursor, usize::max);
            match whole.text[from..].find(&self.header) {
                Some(found) if !self.header.is_empty() => Some(from + found + self.header.len()),
                // With no header of its own, a turn follows straight on from the assistant's last.
                _ => (from == cursor && cursor > 0).then_some(cursor),
            }
        };
        by_prompt.filter(|&start| start >= cursor).or_else(by_header)
    }

    /// Where turn `index` ends: after its end-of-turn token, or with its content if it has none.
    fn end(&self, whole: &Marked, messages: &[Message], index: usize, start: usize) -> usize {
        let from = whole.end_of(index).map_or(start, |end| end.max(start));
        let later = whole.ends.iter().filter(|end| end.0 > index && end.1 >= from);
        let limit = later.map(|&(next, end)| {
            let content = messages.get(next).map_or("", |next| next.content.trim());
            whole.text[..end].strip_suffix(content).map_or(end, str::len).max(from)
        });
        let rest = &whole.text[from..limit.min().unwrap_or(whole.text.len())];
        let ends = self.closers.iter().flat_map(|closer| rest.match_indices(closer.as_str()));
        let ends = ends.map(|(at, closer)| at + closer.len());

        let calls = messages[index].tool_calls().is_some();
        let answered = messages.get(index + 1).is_none_or(|next| !next.is_assistant());
        // A turn with calls can have several parts, each with an end of its own.
        let end = if calls && answered { ends.max() } else { ends.min() };
        let content = messages[index].content.trim();
        let unclosed = || match whole.end_of(index) {
            _ if calls && answered => rest.trim_end().len(),
            Some(_) => 0,
            None => rest.find(content).map_or(0, |at| at + content.len()),
        };
        from + end.unwrap_or_else(unclosed)
    }
}

/// The length of the start that two texts share, not counting a tag or word that they part within.
pub(super) fn shared_start(lead: &str, text: &str) -> usize {
    match lead.char_indices().find(|&(at, c)| !text.get(at..).is_some_and(|t| t.starts_with(c))) {
        None => lead.len(),
        Some((at, _)) if at == text.len() => at,
        Some((at, _)) => lead[..at].rfind([' ', '\n', '>', ']', ':']).map_or(0, |end| end + 1),
    }
}

/// Whether the text lacks any of a list of tools, or of calls to them.
fn lacks_a_tool(text: &str, list: Option<&serde_json::Value>) -> bool {
    let items = list.and_then(|list| list.as_array()).into_iter().flatten();
    items.map(|item| item.get("function").unwrap_or(item)).any(|tool| {
        // A call names a tool too, so its first words are looked for, as far as no escape is needed.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == ' ';
        let words = tool["description"].as_str().and_then(|all| all.split(|c| !is_plain(c)).next());
        [tool["name"].as_str(), words].into_iter().flatten().any(|part| !text.contains(part.trim()))
    })
}

//! Finds the assistant's turns in a rendered chat.
//!
//! A turn starts where the template's own prompt for it stops, measured from the marker before it, and
//! runs through the end-of-turn token, which `end_markers` finds once per template.

use std::ops::Range;

use minijinja::Value;

use super::capabilities::Capabilities;
use super::end_markers::shared_start;
use super::marked::{Marked, Shadow, by_message};
use super::messages::{CHANNEL, EMPTY_THOUGHT, THINK};
use super::template::{Ending, Template, variable};
use super::{Message, end_markers};
use crate::tokenizer::Tokenizer;
use crate::{Error, ModelSection, Result};

/// The prompt for a later message is first made from an excerpt of the chat.
const MOST_IN_PROMPT: usize = 8;

/// Something that a rendered chat lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Omission {
    System,
    Message,
    Reasoning,
    Tools,
    /// The start of reasoning that every prompt will end with.
    Opening,
}

/// A rendered chat, and where its messages are.
pub(super) struct RenderedChat {
    pub text: String,
    /// The assistant's, in order.
    pub turns: Vec<AssistantTurn>,
    /// For each message.
    pub content_ends: Vec<Option<usize>>,
    pub losses: Vec<Omission>,
}

pub(super) struct AssistantTurn {
    pub message: usize,
    pub bytes: Range<usize>,
    pub thought_end: Option<usize>,
    /// Whether it has reasoning, which the text lacks.
    pub lacks_reasoning: bool,
    /// Whether its prompt would open reasoning, and the text does not.
    pub lacks_opening: bool,
}

/// A chat's render, with the ends of its messages.
struct WholeRender<'a> {
    marked: &'a Marked,
    content_ends: &'a [Option<usize>],
}

/// A template, and what it puts around an assistant's turn.
pub(crate) struct TurnFormat {
    pub(super) template: Template,
    pub(super) capabilities: Capabilities,
    /// What opens every turn, past or last, with reasoning or without.
    header: String,
    /// The length of the generation prompt, which may go on after the header.
    prompt_len: usize,
    /// Whether that prompt ends inside a reasoning block.
    opens_reasoning: bool,
    /// Whether it ends with an [`EMPTY_THOUGHT`].
    has_empty_thought: bool,
    /// The header, for a template that ignores `add_generation_prompt` and so never prompts.
    unprompted: String,
    /// The ways a turn ends. Some templates end the last turn, or a tool call, differently.
    end_markers: Vec<String>,
}

impl TurnFormat {
    pub fn new(
        source: &str,
        origin: &str,
        model: &ModelSection,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let template = Template::new(source, origin, model, tokenizer)?;
        let capabilities = Capabilities::of(&template, source);
        let question = "Qq1zx";
        let answer = "Aa2zx";
        let follow_up = "Qq3zx";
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

        let end_markers = end_markers::find(&template, &capabilities, tokenizer);
        let header = header.to_string();
        let unprompted = unprompted.to_string();
        let prompt_len = prompted.len() - opens;
        let opens_reasoning = prompted.trim_end().ends_with(THINK);
        Ok(Self {
            template,
            capabilities,
            header,
            prompt_len,
            opens_reasoning,
            has_empty_thought: prompted.ends_with(EMPTY_THOUGHT),
            unprompted,
            end_markers,
        })
    }

    /// Renders messages that suit the template, and finds them in the text.
    pub(super) fn lay_out(
        &self,
        messages: &[Message],
        tools: Option<&Value>,
    ) -> Result<RenderedChat> {
        let render = |messages: &[Value], end| self.template.render(messages, tools, end);
        let plain: Vec<Value> = messages.iter().map(|m| variable(m, &m.content)).collect();
        let text = render(&plain, Ending::Closed)?;
        let shadow = Shadow::new(messages, plain, text, |it| render(it, Ending::Closed).ok());
        let text = &shadow.render.text;
        let content_ends = by_message(&shadow.render.ends, messages.len());
        let thought_ends = by_message(&shadow.render.thoughts, messages.len());
        let whole = WholeRender { marked: &shadow.render, content_ends: &content_ends };

        let mut losses = Vec::new();
        let mut turns = Vec::<AssistantTurn>::new();
        // The furthest end of an earlier message's content.
        let mut furthest = 0;
        for (index, message) in messages.iter().enumerate() {
            let earlier = furthest;
            furthest = furthest.max(content_ends[index].unwrap_or(0));
            let markers = shadow.markers[index];
            let dropped = markers.content
                && content_ends[index].is_none()
                && !message.content.trim().is_empty();
            if dropped {
                losses.push(if message.role == "system" {
                    Omission::System
                } else {
                    Omission::Message
                });
            }
            if !message.is_assistant() || (dropped && message.tool_calls().is_none()) {
                continue;
            }
            let cursor = turns.last().map_or(0, |turn| turn.bytes.end);
            let by_prompt = |before: &[Value]| {
                let prompt = Marked::parse(&render(before, Ending::Prompting).ok()?);
                self.start_by_prompt(&whole, &prompt).filter(|&start| start >= cursor)
            };
            // The whole prompt for each turn would take time with the square of their number.
            let by_excerpt = turns
                .first()
                .zip(turns.last())
                .filter(|_| index > MOST_IN_PROMPT)
                .and_then(|(first, last)| {
                    by_prompt(
                        &[&shadow.messages[..first.message], &shadow.messages[last.message..index]]
                            .concat(),
                    )
                });
            let start = by_excerpt
                .or_else(|| by_prompt(&shadow.messages[..index]))
                .or_else(|| self.start_by_header(text, earlier, cursor))
                .ok_or_else(|| {
                    Error::new(
                        format!("cannot tell where the chat template starts message {}", index + 1),
                        "set model.chat_template to a template that honours add_generation_prompt",
                    )
                })?;
            let bytes = start..self.end(&whole, messages, index, start);
            let lacks = |thought| match markers.reasoning {
                true => thought_ends[index].is_none(),
                false => !text[cursor..bytes.end].contains(thought),
            };
            if lacks_a_tool(&text[bytes.clone()], message.tool_calls()) {
                losses.push(Omission::Tools);
            }
            turns.push(AssistantTurn {
                message: index,
                thought_end: thought_ends[index],
                lacks_reasoning: message.reasoning().is_some_and(lacks),
                lacks_opening: self.opens_reasoning && !opens_as_prompted(text, start),
                bytes,
            });
        }
        Ok(RenderedChat { text: shadow.render.text, turns, content_ends, losses })
    }

    /// Whether the prompt for a turn that follows a user's would end with an empty thought that it lacks.
    pub(super) fn lacks_empty_thought(&self, text: &str, turn: &AssistantTurn) -> bool {
        let (before, own) = text.split_at(turn.bytes.start);
        self.has_empty_thought && before.ends_with(&self.header) && !own.starts_with(CHANNEL)
    }

    /// Where a turn starts, given the `prompt` for it.
    fn start_by_prompt(&self, whole: &WholeRender, prompt: &Marked) -> Option<usize> {
        let mut ends = prompt.ends.iter().rev();
        let shared_marker =
            ends.find_map(|end| Some((end.at, (*whole.content_ends.get(end.message)?)?)));
        let (in_prompt, in_whole) = shared_marker.unwrap_or((0, 0));
        let lead = format!("{}{}", &prompt.text[in_prompt..], self.unprompted);
        let mut shared = shared_start(&lead, &whole.marked.text[in_whole..]);
        // Other control tokens start as that of the thought does.
        let bare = lead.strip_suffix(EMPTY_THOUGHT).map(str::len);
        if let Some(bare) = bare.filter(|bare| shared < bare + CHANNEL.len()) {
            shared = shared.min(bare);
        }
        // The prompt may open a reasoning block that the turn lacks, but may differ no earlier.
        let optional = self.prompt_len.saturating_sub(self.header.len());
        (lead.len() - shared <= optional).then_some(in_whole + shared)
    }

    /// The same, given where the `earlier` messages' content ends, and where the turn before does.
    fn start_by_header(&self, text: &str, earlier: usize, cursor: usize) -> Option<usize> {
        let from = earlier.max(cursor);
        match text[from..].find(&self.header) {
            Some(found) if !self.header.is_empty() => Some(from + found + self.header.len()),
            // With no header of its own, a turn follows straight on from the assistant's last.
            _ => (from == cursor && cursor > 0).then_some(cursor),
        }
    }

    /// Where turn `index` ends: after its end-of-turn token, or with its content if it has none.
    fn end(&self, whole: &WholeRender, messages: &[Message], index: usize, start: usize) -> usize {
        let Marked { text, ends, .. } = whole.marked;
        let from = whole.content_ends[index].map_or(start, |end| end.max(start));
        let next = ends[ends.partition_point(|end| end.at < from)..]
            .iter()
            .find(|end| end.message > index);
        let limit = next.map(|end| {
            let content = messages.get(end.message).map_or("", |next| next.content.trim());
            text[..end.at].strip_suffix(content).map_or(end.at, str::len).max(from)
        });
        let rest = &text[from..limit.unwrap_or(text.len())];
        let ends = self.end_markers.iter().flat_map(|marker| rest.match_indices(marker.as_str()));
        let ends = ends.map(|(at, marker)| at + marker.len());

        let calls = messages[index].tool_calls().is_some();
        let answered = messages.get(index + 1).is_none_or(|next| !next.is_assistant());
        // A turn with calls can have several parts, each with an end of its own.
        let end = if calls && answered { ends.max() } else { ends.min() };
        let content = messages[index].content.trim();
        let unclosed = || match whole.content_ends[index] {
            _ if calls && answered => rest.trim_end().len(),
            Some(_) => 0,
            None => rest.find(content).map_or(0, |at| at + content.len()),
        };
        from + end.unwrap_or_else(unclosed)
    }
}

/// Whether the turn at `start` has the prompt's opening of reasoning. An empty block does not: its
/// two line ends are one token, which the prompt does not end with.
fn opens_as_prompted(text: &str, start: usize) -> bool {
    let (before, turn) = text.split_at(start);
    if before.trim_end().ends_with(THINK) {
        !(before.ends_with('\n') && turn.starts_with('\n'))
    } else {
        turn.trim_start().starts_with(THINK)
    }
}

/// Whether the text lacks any of a list of tools, or of calls to them.
pub(super) fn lacks_a_tool(text: &str, list: Option<&serde_json::Value>) -> bool {
    let items = list.and_then(|list| list.as_array()).into_iter().flatten();
    items.map(|item| item.get("function").unwrap_or(item)).any(|tool| {
        // A call names a tool too, so its first words are looked for, as far as no escape is needed.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == ' ';
        let words = tool["description"].as_str().and_then(|all| all.split(|c| !is_plain(c)).next());
        [tool["name"].as_str(), words].into_iter().flatten().any(|part| !text.contains(part.trim()))
    })
}

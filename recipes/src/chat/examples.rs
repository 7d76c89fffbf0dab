//! A chat as the texts to train on, with each trained turn in one of them, once.
//!
//! That is usually one text. But templates strip reasoning from earlier turns, or from all, while the
//! model writes it in every turn. Such a turn gets a text of its own, which ends with it.

use std::ops::Range;

use minijinja::Value;

use super::messages::{EMPTY_THOUGHT, END_THINK, THINK, tagged};
use super::targets::{AssistantTurn, Omission, RenderedChat, TurnFormat, lacks_a_tool};
use super::template::{Ending, variable};
use super::{Chat, Message, python};
use crate::{Error, Result, TrainOn};

/// The most text that one chat may come to.
const MOST_BYTES: usize = 64 << 20;

/// One text to train on.
#[derive(Default)]
pub(crate) struct Rendered {
    pub text: String,
    /// The bytes of each trained turn, in order.
    pub turns: Vec<Range<usize>>,
    /// Whether the rest is trained too.
    pub trains_all: bool,
    /// The bytes that are not trained in either case, in order.
    pub masked: Vec<Range<usize>>,
}

impl Rendered {
    /// Puts in more of the prompt, before the turn that starts at byte `at`.
    fn insert(&mut self, at: usize, prompt: &str) {
        self.text.insert_str(at, prompt);
        for range in self.turns.iter_mut().chain(&mut self.masked).filter(|it| it.start >= at) {
            *range = range.start + prompt.len()..range.end + prompt.len();
        }
    }
}

/// A chat, as it is given and as its template reads it.
struct Suited<'a> {
    given: &'a [Message],
    messages: &'a [Message],
    tools: Option<&'a Value>,
}

impl TurnFormat {
    /// The chat's texts, in the order of their last turns, and what they lack.
    pub fn render(&self, chat: &Chat, train_on: TrainOn) -> Result<(Vec<Rendered>, Vec<Omission>)> {
        let messages = self.capabilities.suit(&chat.messages);
        let tools = chat.tools.as_ref().map(python::from_json);
        let suited = Suited { given: &chat.messages, messages: &messages, tools: tools.as_ref() };
        let mut whole = self.lay_out(&messages, suited.tools)?;
        refuse_cut_answers(&messages, &whole.text)?;
        let mut losses = std::mem::take(&mut whole.losses);
        losses.extend(lacks_a_tool(&whole.text, chat.tools.as_ref()).then_some(Omission::Tools));

        let is_trained = |turn: &AssistantTurn| messages[turn.message].trained;
        let stripped = whole.turns.iter().filter(|turn| is_trained(turn) && turn.lacks_reasoning);
        let mut waiting = Vec::from_iter(stripped.map(|turn| turn.message));
        let mut is_apart = vec![false; messages.len()];
        let mut texts = Vec::new();
        let mut bytes = 0;
        while let Some(&last) = waiting.last() {
            let Some(layout) = self.ending_with(&suited, last) else {
                losses.push(Omission::Reasoning);
                waiting.pop();
                continue;
            };
            // The calls that lead up to an answer often keep their reasoning too.
            let is_shown = |turn: &AssistantTurn| {
                !turn.lacks_reasoning && waiting.binary_search(&turn.message).is_ok()
            };
            layout
                .turns
                .iter()
                .filter(|turn| is_shown(turn))
                .for_each(|turn| is_apart[turn.message] = true);
            bytes += layout.text.len();
            if bytes > MOST_BYTES {
                return Err(Error::limit(
                    format!(
                        "with a text for each turn's reasoning, the chat is larger than {} MiB",
                        MOST_BYTES >> 20
                    ),
                    "split it into several rows, or remove the reasoning of its earlier turns",
                ));
            }
            texts.push(rendered(layout, suited.given, is_shown, false)?);
            waiting.retain(|&index| !is_apart[index]);
        }
        texts.reverse();

        let stays = |turn: &AssistantTurn| is_trained(turn) && !is_apart[turn.message];
        losses.extend(
            whole
                .turns
                .iter()
                .any(|turn| stays(turn) && turn.lacks_opening)
                .then_some(Omission::Opening),
        );
        let trains_all = train_on == TrainOn::All;
        if trains_all || texts.is_empty() || whole.turns.iter().any(stays) {
            let moved = whole.turns.iter().filter(|turn| is_apart[turn.message]);
            let moved = Vec::from_iter(moved.map(|turn| turn.bytes.clone()));
            let question = messages.iter().rposition(|message| message.role == "user");
            let answer = whole.turns.iter().find(|turn| Some(turn.message) > question);
            let unprompted = answer.filter(|turn| self.lacks_empty_thought(&whole.text, turn));
            let unprompted = unprompted.map(|turn| turn.bytes.start);
            let mut text = rendered(whole, suited.given, stays, trains_all)?;
            text.masked.extend(moved);
            text.masked.sort_by_key(|range| range.start);
            if let Some(start) = unprompted {
                text.insert(start, EMPTY_THOUGHT);
            }
            texts.push(text);
        }
        Ok((texts, losses))
    }

    /// The chat up to turn `last`, with that turn's reasoning, if the template has a place for it.
    fn ending_with(&self, chat: &Suited, last: usize) -> Option<RenderedChat> {
        let shown = || {
            let layout = self.lay_out(&chat.messages[..=last], chat.tools).ok()?;
            let turn = layout.turns.last()?;
            (turn.message == last && !turn.lacks_reasoning).then_some(layout)
        };
        let shown = self.capabilities.can_show(&chat.messages[last]).then(shown).flatten();
        shown.or_else(|| self.spliced(chat, last))
    }

    /// For a template that strips all reasoning: its prompt for the turn, the reasoning in tags, and
    /// then the turn as the template writes it.
    fn spliced(&self, chat: &Suited, last: usize) -> Option<RenderedChat> {
        let thought = chat.messages[last].reasoning().filter(|_| self.capabilities.knows_tags)?;
        let mut bare = chat.messages[..=last].to_vec();
        let before = Vec::from_iter(bare[..last].iter().map(|it| variable(it, &it.content)));
        let mut text = self.template.render(&before, chat.tools, Ending::Prompting).ok()?;
        let prompt_bytes = text.len();
        // The prompt says that there will be no reasoning.
        if text.trim_end().ends_with(END_THINK) {
            return None;
        }
        let block = tagged(thought, "");
        let block = match &text[text.trim_end().len()..] {
            _ if !text.trim_end().ends_with(THINK) => block,
            "" => format!("{thought}{END_THINK}"),
            _ => block[THINK.len()..].trim_start().into(),
        };
        let thought_end =
            prompt_bytes + block.rfind(END_THINK).map_or(0, |at| block[..at].trim_end().len());
        text += &block;

        let answer = &mut bare[last];
        if answer.reasoning_field().is_none() {
            answer.content = answer.content.split_once(END_THINK)?.1.trim_start().into();
        }
        answer.set_reasoning(None);
        let mut layout = self.lay_out(&bare, chat.tools).ok()?;
        let turn = layout.turns.pop().filter(|turn| turn.message == last)?;
        // The template may give the answer an empty block of its own.
        let said = &layout.text[turn.bytes.clone()];
        let opened = said.trim_start().trim_start_matches(THINK).trim_start();
        let start =
            turn.bytes.end - opened.strip_prefix(END_THINK).map_or(said, str::trim_start).len();
        let moved = |at: usize| at.saturating_sub(start) + prompt_bytes + block.len();
        let mut content_ends = vec![None; last];
        content_ends.push(layout.content_ends[last].map(moved));
        text += &layout.text[start..];
        let turn = AssistantTurn {
            bytes: prompt_bytes..moved(turn.bytes.end),
            thought_end: Some(thought_end),
            lacks_reasoning: false,
            ..turn
        };
        Some(RenderedChat { text, turns: vec![turn], content_ends, losses: Vec::new() })
    }
}

/// Templates take `</think>` for the end of reasoning wherever it stands, and drop what is before it.
fn refuse_cut_answers(messages: &[Message], text: &str) -> Result<()> {
    let is_cut = |message: &Message| {
        let answer = match message.reasoning_field() {
            Some(_) => Some(&*message.content),
            None => message.content.split_once(END_THINK).map(|(_, answer)| answer),
        };
        answer.is_some_and(|it| it.contains(END_THINK) && !text.contains(it.trim()))
    };
    let Some(index) = messages.iter().position(|it| it.is_assistant() && is_cut(it)) else {
        return Ok(());
    };
    Err(Error::new(
        format!(
            "message {}: the chat template cuts the answer where it says {END_THINK}",
            index + 1
        ),
        "spell that tag in another way, or set model.chat_template to another",
    ))
}

/// A layout with the turns that `is_trained` picks as its loss tokens, but for what their marks leave out.
fn rendered(
    layout: RenderedChat,
    given: &[Message],
    is_trained: impl Fn(&AssistantTurn) -> bool,
    trains_all: bool,
) -> Result<Rendered> {
    let mut out = Rendered { trains_all, ..Rendered::default() };
    for turn in &layout.turns {
        let message = &given[turn.message];
        if is_trained(turn) {
            out.turns.push(turn.bytes.clone());
            out.masked.extend(masked_content(&layout, turn.message, message, turn.bytes.clone())?);
            if let Some(thought) =
                message.reasoning().filter(|_| message.masks_reasoning && !turn.lacks_reasoning)
            {
                let found = find(&layout.text, turn.bytes.clone(), thought, turn.thought_end);
                out.masked.push(found.ok_or_else(|| cannot_mask(turn.message))?);
            }
        } else if trains_all && message.mark == Some(false) {
            out.masked.push(turn.bytes.clone());
        }
    }
    for (index, message) in
        given.iter().enumerate().filter(|(_, it)| trains_all && !it.is_assistant())
    {
        out.masked.extend(masked_content(&layout, index, message, 0..layout.text.len())?);
    }
    out.masked.sort_by_key(|range| range.start);
    Ok(Rendered { text: layout.text, ..out })
}

/// Where the masked stretches of message `index` are. Templates keep the end of content as it is.
fn masked_content(
    layout: &RenderedChat,
    index: usize,
    message: &Message,
    within: Range<usize>,
) -> Result<Vec<Range<usize>>> {
    let length = message.content.trim_end().len();
    let mut found = Vec::new();
    for range in &message.masked {
        // A space at the end belongs to the next word's token.
        let stretch = message.content[range.clone()].trim_end();
        if stretch.is_empty() {
            continue;
        }
        let end = layout.content_ends[index]
            .and_then(|end| (end + range.start + stretch.len()).checked_sub(length));
        let place = find(&layout.text, within.clone(), stretch.trim_start(), end);
        found.push(place.ok_or_else(|| cannot_mask(index))?);
    }
    Ok(found)
}

/// The place of `stretch`: the one that has the `likely_end`, or else the only one `within` some bytes.
fn find(
    text: &str,
    within: Range<usize>,
    stretch: &str,
    likely_end: Option<usize>,
) -> Option<Range<usize>> {
    let end =
        likely_end.filter(|&end| text.get(..end).is_some_and(|front| front.ends_with(stretch)));
    let only = || {
        let mut places = text[within.clone()].match_indices(stretch);
        places
            .next()
            .filter(|_| places.next().is_none())
            .map(|(at, _)| within.start + at + stretch.len())
    };
    end.or_else(only).map(|end| end - stretch.len()..end)
}

fn cannot_mask(index: usize) -> Error {
    Error::new(
        format!(
            "the chat template rewrites the part of message {} that is marked as not to be trained",
            index + 1
        ),
        "mark the whole message, or set model.chat_template to another",
    )
}

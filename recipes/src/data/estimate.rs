//! Blank examples of about the right length, for planning with a model's config alone.

use std::path::Path;

use super::Example;
use super::note::Missing;
use super::row::Row;
use crate::chat::{Chat, Message, Sources};
use crate::{ChatTemplate, ModelSection, tokenizer};

/// The usual figure for English prose.
pub(super) const BYTES_PER_TOKEN: usize = 4;

/// What becomes of a row that needs something which the model's folder lacks.
#[derive(Clone, Copy)]
pub(super) enum IfMissing {
    Refuse,
    Estimate,
}

impl Missing {
    /// A file that is there but broken is not missing.
    pub fn find(folder: &Path, templates: Option<&Sources>) -> Option<Self> {
        if folder.join(tokenizer::MAIN).try_exists().is_ok_and(|exists| !exists) {
            Some(Self::Tokenizer)
        } else {
            templates.is_none().then_some(Self::Template)
        }
    }

    /// Whether this is all that keeps the row from being encoded.
    pub fn hinders(self, row: &Row, model: &ModelSection) -> bool {
        match row {
            Row::Tokens(_) | Row::Skipped => false,
            // A recipe that turns templates off cannot train on chats, whatever the folder holds.
            Row::Chat(_) => model.chat_template != ChatTemplate::None,
            Row::Pair(_) | Row::Text(_) => self == Self::Tokenizer,
        }
    }
}

pub(super) fn text(text: &str) -> Example {
    blank(text.len())
}

pub(super) fn chat(chat: &Chat) -> Example {
    let json = |value: &serde_json::Value| value.to_string().len();
    let message = |message: &Message| {
        // Reasoning in `<think>` tags is part of the content already.
        let reasoning = message.reasoning_field();
        message.content.len() + reasoning.map_or(0, str::len) + message.tool_calls().map_or(0, json)
    };
    blank(chat.messages.iter().map(message).sum::<usize>() + chat.tools.as_ref().map_or(0, json))
}

fn blank(bytes: usize) -> Example {
    // The shortest text still has a token, and one that ends it.
    let length = bytes.div_ceil(BYTES_PER_TOKEN).max(2);
    Example::new(vec![0; length], vec![Some(0); length])
}

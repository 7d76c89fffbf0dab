//! What a model has written.

use rpipe_engine::NextToken;
use rpipe_recipes::{Detokenizer, Prompter};
use serde::Serialize;

use crate::error::Result;

/// A model's answer to a prompt, with the fields of `rpipe generate --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// It is the model's own, so it may hold control characters.
    pub text: String,
    /// Whether the model ended it, rather than run out of tokens.
    pub complete: bool,
    /// The prompt's tokens, with the template's.
    pub prompt_ids: Vec<u32>,
    /// Its tokens. An end token is among them, though not in the text.
    pub answer_ids: Vec<u32>,
}

/// An answer that is being written.
pub(crate) struct OpenAnswer {
    pub answer: Answer,
    pub is_over: bool,
    detokenizer: Detokenizer,
}

impl OpenAnswer {
    pub fn new(prompter: &Prompter, prompt_ids: Vec<u32>) -> Self {
        let detokenizer = prompter.detokenizer(&prompt_ids);
        Self { answer: Answer { prompt_ids, ..Answer::default() }, is_over: false, detokenizer }
    }

    /// Gives the text that `token` completes.
    pub fn add(&mut self, prompter: &Prompter, token: NextToken) -> Result<String> {
        self.answer.answer_ids.push(token.id);
        self.answer.complete = prompter.ends().contains(&token.id);
        self.is_over = token.is_last;
        let mut piece = String::new();
        if !self.answer.complete {
            piece += &self.detokenizer.push(prompter, token.id)?;
        }
        if self.is_over {
            piece += &self.detokenizer.waiting(prompter)?;
        }
        self.answer.text += &piece;
        Ok(piece)
    }
}

//! Seeded rows of `max_length` tokens, for benchmarks. Each is made when it is asked for.

use super::{Counts, Example, Limits, order};
use crate::{Error, Length, Recipe, Result};

const EPOCH_STEPS: u64 = 10;
// A long benchmark goes round its rows again, so that their digest is quick to take.
const ENOUGH_TOKENS: u64 = 1 << 24;
const MOST_TOKENS: u64 = 1 << 28;

#[derive(Debug)]
pub(super) struct Random {
    rows: usize,
    length: usize,
    vocabulary: u64,
    seed: u64,
}

impl Random {
    pub fn new(recipe: &Recipe, limits: Limits) -> Result<Self> {
        let batch_size = recipe.train.batch_size as u64;
        let length = recipe.data.piece_length();
        let step_tokens = batch_size.saturating_mul(length as u64);
        if !(1..=MOST_TOKENS).contains(&step_tokens) || limits.vocab_size == 0 {
            return Err(Error::new(
                format!(
                    "cannot make {batch_size} random rows of {length} tokens from a vocabulary of {}",
                    limits.vocab_size
                ),
                "lower train.batch_size or data.max_length, and check the model's vocab_size",
            ));
        }
        let steps = match recipe.train.length {
            Length::Steps(steps) => steps,
            Length::Epochs(_) => EPOCH_STEPS,
        };
        let rows = (steps.min(ENOUGH_TOKENS.div_ceil(step_tokens)) * batch_size) as usize;
        Ok(Self { rows, length, vocabulary: limits.vocab_size as u64, seed: recipe.train.seed })
    }

    pub fn counts(&self) -> Counts {
        let Self { rows, length, .. } = *self;
        Counts {
            rows,
            examples: rows,
            tokens: rows * length,
            target_tokens: rows * (length - 1),
            longest: length,
            ..Counts::default()
        }
    }

    pub fn example(&self, row: usize) -> Example {
        let token = |at| (order::draw(&[self.seed, row as u64, at]) % self.vocabulary) as u32;
        let input_ids = Vec::from_iter((0..self.length as u64).map(token));
        let labels = input_ids.iter().copied().map(Some).collect();
        Example::new(input_ids, labels)
    }
}

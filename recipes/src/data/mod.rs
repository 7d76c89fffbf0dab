//! Data to examples, in stages: `sources` lists the files, `file` reads their records into one `stream`,
//! `row` tells each one's shape from its `fields`, `encode` makes examples of it, `intake` puts them in a
//! `store`, and `order` deals them to steps. `read` drives that for one key of the recipe, and `loader` for
//! all. `notes` and `remarks` say what happened on the way, and `faults` what went wrong. A new file format
//! needs only to yield records.
//!
//! A large store goes through `spool` to a file in the `cache`, under its `key`. `pieces` cuts
//! documents, `examples` holds out a share, and `random` makes examples with no file. For planning,
//! `outline` sums a run up by its lengths, and `estimate` stands in for a tokenizer that is not
//! there. `preview` turns examples back into text.
//!
//! `objectives` encodes rows for DPO, KTO and GRPO, `questions` reads a row as something to answer, and
//! `scoring` has the built-in rewards.

mod cache;
mod encode;
mod estimate;
mod example;
mod examples;
mod faults;
mod fields;
mod file;
mod intake;
mod key;
mod loader;
mod loading;
mod note;
mod notes;
mod objectives;
mod order;
mod outline;
mod pieces;
mod preview;
mod questions;
mod random;
mod read;
mod remarks;
mod row;
mod scoring;
mod sources;
mod spool;
mod store;
mod stream;

use std::collections::BTreeMap;

pub use self::cache::TokenCache;
use self::examples::Examples;
use self::order::Order;
pub use self::outline::Outline;
pub use self::preview::Preview;
pub(crate) use self::questions::{QuestionReader, columns_in, read_rows};
pub use self::scoring::RuleScorer;
use crate::{DataSection, SavedFile, Warning};
pub use example::{Counts, Detail, Example, Limits, Question};
pub use loading::{Loader, Loading};

/// A run's examples, and the order in which its steps take them. Each is read when it is asked for.
#[derive(Debug)]
pub struct Dataset {
    train: Examples,
    held_out: Examples,
    end_of_turn: BTreeMap<u32, String>,
    warnings: Vec<Warning>,
    files: Vec<SavedFile>,
    order: Order,
    longest_row: Option<String>,
    commits: Vec<String>,
}

impl Dataset {
    /// Writes into `data` the commit that each of its data sets on the hub stood at.
    pub fn pin(&self, data: &mut DataSection) {
        for ((_, revision), commit) in data.hub_revisions().zip(&self.commits) {
            revision.clone_from(commit);
        }
    }

    /// How many examples to train on have the tokens of an earlier one, apart from a source's repeats.
    pub fn duplicates(&self) -> usize {
        self.train.duplicates()
    }

    /// One of [`Dataset::held_out`]; `index` must be below their number.
    pub fn held_out_example(&self, index: usize) -> Example {
        self.held_out.get(index)
    }

    /// Every example to train on, in file order. There is at least one.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Example> {
        self.train.iter()
    }

    /// One of [`Dataset::examples`]; `index` must be below their number.
    pub fn example(&self, index: usize) -> Example {
        self.train.get(index)
    }

    /// The length of each of [`Dataset::examples`].
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> {
        (0..self.train.counts.examples).map(|index| self.train.length(index))
    }

    /// Every held-out example, in file order. There are none without `data.eval` or `eval_share`.
    pub fn held_out(&self) -> impl ExactSizeIterator<Item = Example> {
        self.held_out.iter()
    }

    /// The 128-bit XXH3 of each example in turn: its length, its tokens, and its labels with
    /// `u32::MAX` for none, all as little-endian `u32`. Checkpoints store it, so it may not change.
    pub fn digest(&self) -> u128 {
        self.train.digest()
    }

    /// What became of the rows.
    pub fn counts(&self) -> Counts {
        self.train.counts
    }

    /// The control tokens that end a trained turn or a text, with their spellings, by id. Rows of
    /// `input_ids` add none.
    pub fn end_of_turn(&self) -> Vec<(u32, String)> {
        self.end_of_turn.clone().into_iter().collect()
    }

    /// One warning for each kind of thing that was dropped, cut or lost.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// The tokenizer's files and the template that was used, to write beside the adapter.
    pub fn tokenizer_files(&self) -> &[SavedFile] {
        &self.files
    }

    /// The number of steps in the run.
    pub fn steps(&self) -> u64 {
        self.order.steps
    }

    /// The number of steps in one pass over the examples.
    pub fn steps_per_epoch(&self) -> u64 {
        self.order.steps_per_epoch()
    }

    /// The indices of [`Dataset::batch`]'s examples.
    pub fn batch_indices(&self, step: u64) -> Vec<usize> {
        self.order.batch(step).collect()
    }

    /// The examples of `step`, counted from 1. An epoch's last step takes what is left.
    pub fn batch(&self, step: u64) -> Vec<Example> {
        self.order.batch(step).map(|index| self.train.get(index)).collect()
    }
}

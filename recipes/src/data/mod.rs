//! Data files to examples, in four stages: `jsonl` reads a file's records, `row` tells each one's
//! shape, `encode` makes examples of it, and `order` deals the examples to steps. `notes` counts
//! what happened on the way. A new file format needs only to yield records.
//!
//! `random` makes examples with no file. For planning, `outline` sums a run up by its lengths, and
//! `estimate` stands in for a tokenizer that is not there.

mod encode;
mod estimate;
mod jsonl;
mod notes;
mod order;
mod outline;
mod random;
mod row;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use self::encode::Encoder;
use self::estimate::IfMissing;
use self::notes::{Note, Tally};
use self::order::Order;
pub use self::outline::Outline;
use crate::chat::Sources;
use crate::{DataSource, Error, Eval, Recipe, Result, SavedFile, Warning, tokenizer};

/// Rows tokenised at a time: enough to keep every core busy without holding a whole file as text.
const CHUNK_ROWS: usize = 2048;

/// What the model can take, from its config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Every token id must be below this.
    pub vocab_size: usize,
    /// The number of positions that the model was trained on.
    pub context_length: usize,
}

/// One sequence to train on. It has at least one target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    /// The tokens.
    pub input_ids: Vec<u32>,
    /// As long as `input_ids`, and unshifted: position `i` is trained to predict `labels[i + 1]`.
    pub labels: Vec<Option<u32>>,
}

impl Example {
    /// The number of targets after the shift, which never reaches the first label.
    pub fn target_tokens(&self) -> usize {
        self.labels.iter().skip(1).flatten().count()
    }
}

/// What became of the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Rows read.
    pub rows: usize,
    /// Examples made of them.
    pub examples: usize,
    /// Tokens in all examples.
    pub tokens: usize,
    /// Targets in all examples.
    pub target_tokens: usize,
    /// Tokens in the longest example.
    pub longest: usize,
    /// Rows that were kept without their end.
    pub truncated: usize,
    /// Documents that were cut into several examples.
    pub split: usize,
    /// Rows left out for their length, under `too_long = "drop"`.
    pub dropped_too_long: usize,
    /// Rows left out because they had no target, at least within `max_length`.
    pub dropped_no_target: usize,
}

/// A run's examples, and the order in which its steps take them.
#[derive(Debug)]
pub struct Dataset {
    examples: Vec<Example>,
    counts: Counts,
    held_out: Vec<Example>,
    held_out_counts: Counts,
    warnings: Vec<Warning>,
    files: Vec<SavedFile>,
    order: Order,
}

impl Dataset {
    /// Reads and tokenises the recipe's data. The tokenizer in `model_folder` is loaded only if a
    /// row needs it.
    pub fn load(recipe: &Recipe, model_folder: impl AsRef<Path>, limits: Limits) -> Result<Self> {
        Self::load_with(recipe, model_folder.as_ref(), limits, IfMissing::Refuse)
    }

    fn load_with(
        recipe: &Recipe,
        folder: &Path,
        limits: Limits,
        if_missing: IfMissing,
    ) -> Result<Self> {
        let templates = Sources::find(&recipe.model, folder)?;
        let encoder = Encoder::new(recipe, folder, templates.as_ref(), limits, if_missing);
        let (mut held_out, mut held_out_counts) = (Vec::new(), Counts::default());
        let (examples, counts, mut warnings) = match &recipe.data.train {
            DataSource::Files(files) => {
                let (mut rows, tally) = read(files, &encoder, recipe)?;
                if let Some(Eval::Share(share)) = recipe.data.eval {
                    let held = hold_out(&mut rows, share, recipe.train.seed)?;
                    held_out = held.concat();
                    held_out_counts =
                        Counts { rows: held.len(), ..count(&held_out, &Tally::default()) };
                }
                let examples = rows.concat();
                let rows = tally.rows - held_out_counts.rows;
                let counts = Counts { rows, ..count(&examples, &tally) };
                (examples, counts, tally.warnings(&recipe.data))
            }
            DataSource::Random => {
                let counts = random::counts(recipe, limits)?;
                (random::examples(recipe, limits, counts.rows), counts, Vec::new())
            }
        };
        if let Some(Eval::Files(files)) = &recipe.data.eval {
            let (rows, tally) = read(files, &encoder, recipe)?;
            held_out = rows.concat();
            held_out_counts = count(&held_out, &tally);
            warnings.extend(tally.warnings(&recipe.data));
        }
        warnings.extend(beyond_context(recipe, limits, counts));
        Ok(Self {
            order: Order::new(recipe, examples.len()),
            files: tokenizer::files_to_save(folder, templates.as_ref())?,
            examples,
            counts,
            held_out,
            held_out_counts,
            warnings,
        })
    }

    /// Every example, in file order. Never empty.
    pub fn examples(&self) -> &[Example] {
        &self.examples
    }

    /// Every held-out example, in file order. There are none without `data.eval` or `eval_share`.
    pub fn held_out(&self) -> impl ExactSizeIterator<Item = Example> {
        self.held_out.iter().cloned()
    }

    /// The 128-bit XXH3 of each example in turn: its length, its tokens, and its labels with
    /// `u32::MAX` for none, all as little-endian `u32`. Checkpoints store it, so it may not change.
    pub fn digest(&self) -> u128 {
        let mut digest = xxhash_rust::xxh3::Xxh3::new();
        for Example { input_ids, labels } in &self.examples {
            let labels = labels.iter().map(|label| label.unwrap_or(u32::MAX));
            let words = [input_ids.len() as u32].into_iter().chain(input_ids.clone()).chain(labels);
            digest.update(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
        digest.digest128()
    }

    /// What became of the rows.
    pub fn counts(&self) -> Counts {
        self.counts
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

    /// The examples of `step`, counted from 1. An epoch's last step takes what is left.
    pub fn batch(&self, step: u64) -> Vec<&Example> {
        self.order.batch(step).map(|index| &self.examples[index]).collect()
    }

    /// The shape of the run, without its tokens.
    pub fn outline(&self) -> Outline {
        let length = |index: usize| self.examples[index].input_ids.len();
        Outline { held_out: self.held_out_counts, ..Outline::new(&self.order, self.counts, length) }
    }
}

/// Takes a share of the rows out.
fn hold_out(rows: &mut Vec<Vec<Example>>, share: f64, seed: u64) -> Result<Vec<Vec<Example>>> {
    if rows.len() < 2 {
        let help = "add rows to data.train, or give the held-out rows in data.eval";
        return Err(Error::new("data.eval_share cannot hold out a part of one row", help));
    }
    let (is_held, mut numbers) = (order::held_out(rows.len(), share, seed), 0..);
    Ok(rows.extract_if(.., |_| numbers.next().is_some_and(&is_held)).collect())
}

/// The examples of each row that has any.
fn read(
    files: &[PathBuf],
    encoder: &Encoder,
    recipe: &Recipe,
) -> Result<(Vec<Vec<Example>>, Tally)> {
    let (mut examples, mut tally) = (Vec::new(), Tally::default());
    for file in files {
        let mut records = jsonl::Records::open(file)?;
        let rows_before = tally.rows;
        loop {
            let chunk: Vec<_> = records.by_ref().take(CHUNK_ROWS).collect::<Result<_>>()?;
            if chunk.is_empty() {
                break;
            }
            // All results are kept, so that the error is the file's first, whatever the threads did.
            let results: Vec<_> = chunk.par_iter().map(|r| encoder.encode(r.parse()?)).collect();
            for (record, result) in chunk.iter().zip(results) {
                let place = || format!("{}:{}", file.display(), record.line);
                let outcome = result.map_err(|error| encoder.blame(error, place()))?;
                tally.add_row(outcome.notes, place);
                examples.extend(Some(outcome.examples).filter(|row| !row.is_empty()));
            }
        }
        if tally.rows == rows_before {
            let help = "write one JSON object on each line, or take the file out of data.train";
            return Err(Error::new(format!("{} has no rows", file.display()), help));
        }
    }
    if examples.is_empty() {
        return Err(tally.nothing_left(&recipe.data));
    }
    Ok((examples, tally))
}

fn count(examples: &[Example], tally: &Tally) -> Counts {
    Counts {
        rows: tally.rows,
        examples: examples.len(),
        tokens: examples.iter().map(|example| example.input_ids.len()).sum(),
        target_tokens: examples.iter().map(Example::target_tokens).sum(),
        longest: examples.iter().map(|example| example.input_ids.len()).max().unwrap_or(0),
        truncated: tally.count(Note::Truncated),
        split: tally.count(Note::Split),
        dropped_too_long: tally.count(Note::TooLong),
        dropped_no_target: tally.count(Note::NoTarget) + tally.count(Note::TargetsCutOff),
    }
}

fn beyond_context(recipe: &Recipe, limits: Limits, counts: Counts) -> Option<Warning> {
    (recipe.data.max_length > limits.context_length).then(|| {
        Warning::new(
            format!(
                "data.max_length is {}, above the model's context of {} tokens; the longest \
                 example has {}",
                recipe.data.max_length, limits.context_length, counts.longest
            ),
            format!("set data.max_length to {} or less", limits.context_length),
        )
    })
}

//! The log-probability of each answer under the model that a run starts from. It is computed once, and
//! checkpoints keep it, so that no second model is held.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rpipe_recipes::SavedFile;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Result};
use crate::event::Event;
use crate::example::Example;
use crate::job::Job;
use crate::train::trainer::Trainer;

/// For each sequence, its 128-bit key and then its score in f64, both little-endian.
const FILE: &str = "reference.bin";
const ENTRY_BYTES: usize = size_of::<u128>() + size_of::<f64>();
/// Batches that are scored in one go, so that the workers seldom run dry.
const AT_ONCE: usize = 4;

/// A batch of a job's examples.
#[derive(Clone, Copy)]
pub(crate) enum RowBatch {
    /// Counted from 1.
    Step(u64),
    /// Counted from 0, in the order of the files.
    HeldOut(usize),
}

impl RowBatch {
    pub fn held_out(job: &Job) -> impl ExactSizeIterator<Item = Self> + use<> {
        let count = job.dataset.held_out().len().div_ceil(job.recipe().0.train.batch_size);
        (0..count).map(Self::HeldOut)
    }

    /// Those, and steps that have every example which the run meets after the `done` ones.
    pub fn all(job: &Job, done: u64) -> Vec<Self> {
        let epoch = job.dataset.steps_per_epoch();
        let steps = if job.steps() > epoch { 1..=epoch } else { done + 1..=job.steps() };
        steps.map(Self::Step).chain(Self::held_out(job)).collect()
    }

    pub fn examples(self, job: &Job) -> Vec<rpipe_recipes::Example> {
        let size = job.recipe().0.train.batch_size;
        match self {
            Self::Step(step) => job.dataset.batch(step),
            Self::HeldOut(batch) => {
                let indices = (batch * size..job.dataset.held_out().len()).take(size);
                indices.map(|index| job.dataset.held_out_example(index)).collect()
            }
        }
    }
}

/// By the hash of a sequence's tokens and labels, so that rows may move and held-out ones change.
#[derive(Default)]
pub(crate) struct ReferenceScores(BTreeMap<u128, f64>);

fn key(example: &Example) -> u128 {
    let mut hash = Xxh3::new();
    for (id, label) in example.input_ids().iter().zip(example.labels()) {
        hash.update(&id.to_le_bytes());
        hash.update(&label.unwrap_or(u32::MAX).to_le_bytes());
    }
    hash.digest128()
}

impl ReferenceScores {
    /// Those of a checkpoint that has been verified. It may have none.
    pub fn read(checkpoint: &Path) -> Self {
        let bytes = fs::read(checkpoint.join(FILE)).unwrap_or_default();
        let entries = bytes.as_chunks::<ENTRY_BYTES>().0.iter().filter_map(|entry| {
            Some((
                u128::from_le_bytes(*entry.first_chunk()?),
                f64::from_le_bytes(*entry.last_chunk()?),
            ))
        });
        Self(entries.collect())
    }

    pub fn file(&self) -> Option<SavedFile> {
        let entries = self
            .0
            .iter()
            .flat_map(|(key, score)| key.to_le_bytes().into_iter().chain(score.to_le_bytes()));
        (!self.0.is_empty()).then(|| SavedFile { name: FILE.into(), contents: entries.collect() })
    }

    /// The sum over each one's loss tokens.
    pub fn of(&self, examples: &[Example]) -> Result<Vec<f64>> {
        let scores = examples.iter().map(|example| self.0.get(&key(example)).copied());
        scores.collect::<Option<_>>().ok_or_else(|| {
            Error::failure("a bug in rpipe left a row with no reference score".into())
        })
    }

    /// Those of `batches` of whose sequences it lacks any.
    pub fn lacking(
        &self,
        batches: Vec<RowBatch>,
        sequences: impl Fn(RowBatch) -> Vec<Example<'static>>,
    ) -> Vec<RowBatch> {
        batches.into_iter().filter(|batch| self.of(&sequences(*batch)).is_err()).collect()
    }

    /// Scores `batches` on the weights of `start`, and keeps what it knew.
    pub fn fill(
        &mut self,
        start: &mut Trainer,
        batches: &[RowBatch],
        sequences: impl Fn(RowBatch) -> Vec<Example<'static>>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<()> {
        for (done, some) in (0..).step_by(AT_ONCE).zip(batches.chunks(AT_ONCE)) {
            observer(Event::ScoringReference { done, total: batches.len() });
            let examples = Vec::from_iter(some.iter().flat_map(|batch| sequences(*batch)));
            for (example, log_probs) in examples.iter().zip(start.log_probs(&examples)?) {
                self.0.entry(key(example)).or_insert(log_probs.into_iter().map(f64::from).sum());
            }
        }
        Ok(())
    }
}

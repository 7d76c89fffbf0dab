//! A list of examples that are not held in memory, and its division by `data.eval_share`.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::intake::Summary;
use super::random::Random;
use super::store::{self, IndexEntry, Store};
use super::{Counts, Example, order};
use crate::{Error, Result};

#[derive(Debug)]
enum ExampleOrigin {
    Stored(Arc<Store>, Vec<IndexEntry>),
    Random(Random),
}

#[derive(Debug)]
pub(super) struct Examples {
    origin: ExampleOrigin,
    pub counts: Counts,
    digest: OnceLock<u128>,
}

/// The two sides of `data.eval_share`.
pub(super) struct DividedExamples {
    pub train: Examples,
    pub held_out: Examples,
}

impl Examples {
    pub fn none() -> Self {
        Self::of(Arc::new(Store::Memory(Vec::new())), Vec::new(), Counts::default())
    }

    pub fn random(random: Random) -> Self {
        Self {
            counts: random.counts(),
            origin: ExampleOrigin::Random(random),
            digest: OnceLock::new(),
        }
    }

    /// `repeats` says how often each source's examples are there.
    pub fn all(store: Store, summary: &Summary, repeats: &[usize]) -> Self {
        let entries = store.entries(summary.examples.iter().sum()).map(|(entry, _)| Some(entry));
        let entries = repeated(entries, summary, repeats);
        let all = Self::of(Arc::new(store), entries, summary.report.counts());
        if repeats.iter().all(|times| *times == 1) {
            all.digest.get_or_init(|| summary.digest);
        }
        all
    }

    /// What is left to train on, and a share of the rows. A row that is held out is so in every repeat.
    pub fn divided(
        store: Store,
        summary: &Summary,
        repeats: &[usize],
        share: f64,
        seed: u64,
    ) -> Result<DividedExamples> {
        let entries = || store.entries(summary.examples.iter().sum());
        let rows = entries().filter(|(_, starts_row)| *starts_row).count();
        if rows < 2 {
            let help = "add rows to data.train, or give the held-out rows in data.eval";
            return Err(Error::new("data.eval_share cannot hold out a part of one row", help));
        }
        let (held_rows, is_held) = order::held_out(rows, share, seed);
        let mut row = 0;
        let mut held = Vec::new();
        let kept = entries().map(|(entry, starts_row)| {
            row += usize::from(starts_row);
            if is_held(row - 1) {
                held.push(entry);
                return None;
            }
            Some(entry)
        });
        let kept = repeated(kept, summary, repeats);
        let store = Arc::new(store);
        let all = summary.report.counts();
        Ok(DividedExamples {
            train: Self::of(Arc::clone(&store), kept, Counts { rows: all.rows - held_rows, ..all }),
            held_out: Self::of(store, held, Counts { rows: held_rows, ..Counts::default() }),
        })
    }

    fn of(store: Arc<Store>, mut entries: Vec<IndexEntry>, rows: Counts) -> Self {
        entries.shrink_to_fit();
        let counts = store::count(&entries, rows);
        Self { origin: ExampleOrigin::Stored(store, entries), counts, digest: OnceLock::new() }
    }

    /// Removes those whose tokens are an example's of `others`, and says how many.
    pub fn leave_out(&mut self, others: &Self) -> usize {
        let ExampleOrigin::Stored(store, entries) = &self.origin else { return 0 };
        let lengths = HashSet::<usize>::from_iter(entries.iter().map(|it| it.length as usize));
        let hashes = Vec::from_iter(self.iter().map(hash));
        let mut unseen = HashSet::<u128>::from_iter(hashes.iter().copied());
        for index in (0..others.counts.examples).filter(|it| lengths.contains(&others.length(*it)))
        {
            unseen.remove(&hash(others.get(index)));
        }
        let kept = entries.iter().zip(&hashes).filter(|(_, hash)| unseen.contains(hash));
        let kept = Vec::from_iter(kept.map(|(entry, _)| *entry));
        let count = entries.len() - kept.len();
        *self = Self::of(Arc::clone(store), kept, self.counts);
        count
    }

    /// How many have the tokens of an earlier one. A source's repeats do not count.
    pub fn duplicates(&self) -> usize {
        let ExampleOrigin::Stored(store, entries) = &self.origin else { return 0 };
        let mut entries = entries.clone();
        entries.sort_unstable();
        entries.dedup();
        let mut hashes = Vec::from_iter(entries.iter().map(|entry| hash(store.example(*entry))));
        hashes.sort_unstable();
        hashes.windows(2).filter(|pair| pair[0] == pair[1]).count()
    }

    pub fn get(&self, index: usize) -> Example {
        match &self.origin {
            ExampleOrigin::Stored(store, entries) => store.example(entries[index]),
            ExampleOrigin::Random(random) => random.example(index),
        }
    }

    pub fn length(&self, index: usize) -> usize {
        match &self.origin {
            ExampleOrigin::Stored(_, entries) => entries[index].length as usize,
            ExampleOrigin::Random(_) => self.counts.longest,
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Example> {
        (0..self.counts.examples).map(|index| self.get(index))
    }

    pub fn digest(&self) -> u128 {
        *self.digest.get_or_init(|| {
            let mut digest = Xxh3::new();
            self.iter().for_each(|example| store::add_to_digest(&mut digest, &example));
            digest.digest128()
        })
    }

    /// At most how much memory they take. It does not depend on what the cache held.
    pub fn resident_bytes(&self) -> usize {
        let ExampleOrigin::Stored(store, entries) = &self.origin else { return 0 };
        // A header of three words, and at most two words a token.
        let has_details =
            entries.first().is_some_and(|it| store.example(*it).detail.question.is_some());
        let stored =
            if has_details { usize::MAX } else { 12 * entries.len() + 8 * self.counts.tokens };
        size_of_val(&entries[..]) + stored.min(store::RESIDENT_BYTES)
    }
}

/// Each source's entries as often as `repeats` says. `entries` has an item for each stored example.
fn repeated(
    mut entries: impl Iterator<Item = Option<IndexEntry>>,
    summary: &Summary,
    repeats: &[usize],
) -> Vec<IndexEntry> {
    let mut all = Vec::new();
    for (&count, &times) in summary.examples.iter().zip(repeats) {
        let start = all.len();
        all.extend(entries.by_ref().take(count).flatten());
        let once = start..all.len();
        (1..times).for_each(|_| all.extend_from_within(once.clone()));
    }
    all
}

fn hash(example: Example) -> u128 {
    xxh3_128(&Vec::from_iter(example.input_ids.into_iter().flat_map(u32::to_le_bytes)))
}

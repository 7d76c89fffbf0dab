//! Examples as one run of little-endian words, in memory or in a mapped file.
//!
//! An example is three words (its length, its number of loss tokens, and flags with the words of its
//! detail) and then its tokens,
//! each with its top bit set if it is its own label. Labels that are other tokens follow in full,
//! and then any detail, as JSON.

use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::Mmap;
use xxhash_rust::xxh3::Xxh3;

use super::{Counts, Detail, Example};

const HEADER_WORDS: usize = 3;
const STARTS_ROW: u32 = 1;
const OWN_LABELS: u32 = 2;
const FLAG_BITS: u32 = 2;
const LABELLED: u32 = 1 << 31;
const NO_LABEL: u32 = u32::MAX;

/// How much of a mapped file may be resident. Pages that were read count against `hardware.ram`.
pub(super) const RESIDENT_BYTES: usize = 8 << 20;
/// A fault may map a whole huge page of the file.
const FAULT_BYTES: usize = 2 << 20;

/// Appends an example. Rows that were cut into several have the flag on the first alone.
pub(super) fn append(out: &mut Vec<u8>, example: &Example, starts_row: bool) {
    let pairs = || example.input_ids.iter().zip(&example.labels);
    let own = pairs().any(|(&id, label)| id >= LABELLED || label.is_some_and(|label| label != id));
    let flags = if own { OWN_LABELS } else { 0 } | if starts_row { STARTS_ROW } else { 0 };
    let mut detail = detail_bytes(&example.detail);
    detail.resize(detail.len().next_multiple_of(4), b' ');
    let flags = flags | ((detail.len() / 4) as u32) << FLAG_BITS;
    let mut put = |word: u32| out.extend(word.to_le_bytes());
    [example.input_ids.len() as u32, example.target_tokens() as u32, flags]
        .into_iter()
        .for_each(&mut put);
    pairs().for_each(|(&id, label)| put(if own || label.is_none() { id } else { id | LABELLED }));
    if own {
        example.labels.iter().for_each(|label| put(label.unwrap_or(NO_LABEL)));
    }
    out.extend(detail);
}

fn detail_bytes(detail: &Detail) -> Vec<u8> {
    if *detail == Detail::default() {
        return Vec::new();
    }
    serde_json::to_vec(detail).expect("its keys are strings")
}

/// Adds an example to a [`Dataset::digest`](super::Dataset::digest).
pub(super) fn add_to_digest(digest: &mut Xxh3, example: &Example) {
    let Example { input_ids, labels, detail } = example;
    let mut bytes = Vec::with_capacity(4 + 8 * input_ids.len());
    bytes.extend((input_ids.len() as u32).to_le_bytes());
    input_ids.iter().for_each(|id| bytes.extend(id.to_le_bytes()));
    labels.iter().for_each(|label| bytes.extend(label.unwrap_or(NO_LABEL).to_le_bytes()));
    // A question that is only kept beside an example has no part in training.
    let question = detail.question.clone().filter(|_| example.target_tokens() == 0);
    bytes.extend(detail_bytes(&Detail { question, ..*detail }));
    digest.update(&bytes);
}

#[derive(Debug)]
pub(super) enum Store {
    Memory(Vec<u8>),
    Mapped {
        map: Mmap,
        /// At most how much of it is resident.
        touched: AtomicUsize,
        /// Where the last reading began.
        latest: AtomicUsize,
    },
}

/// Where an example is, and what can be said of it without its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct IndexEntry {
    offset: usize,
    pub length: u32,
    targets: u32,
}

impl Store {
    pub fn map(file: &std::fs::File) -> std::io::Result<Self> {
        // SAFETY: these files are written once, before they are mapped. They may be replaced or
        // removed, which leaves a map as it is, but they are never changed.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self::Mapped { map, touched: AtomicUsize::new(0), latest: AtomicUsize::new(usize::MAX) })
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::Mapped { map, .. } => map.len(),
        }
    }

    /// Some of its bytes. Those that were given earlier may be dropped from memory to make room.
    pub fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        let (map, touched, latest) = match self {
            Self::Memory(bytes) => return &bytes[offset..][..length],
            Self::Mapped { map, touched, latest } => (map, touched, latest),
        };
        let pages = offset / FAULT_BYTES..=(offset + length) / FAULT_BYTES;
        let seen = latest.swap(*pages.end(), Ordering::Relaxed);
        let fresh = pages.filter(|&page| page != seen).count() * FAULT_BYTES;
        if touched.fetch_add(fresh, Ordering::Relaxed) + fresh > RESIDENT_BYTES {
            touched.store(fresh + FAULT_BYTES, Ordering::Relaxed);
            // SAFETY: the map is shared and read-only, so a dropped page reads back the same.
            #[cfg(unix)]
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
        &map[offset..][..length]
    }

    fn words(&self, offset: usize, count: usize) -> impl Iterator<Item = u32> {
        self.bytes(offset, 4 * count).as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
    }

    fn header(&self, offset: usize) -> [u32; HEADER_WORDS] {
        let mut words = self.words(offset, HEADER_WORDS);
        std::array::from_fn(|_| words.next().unwrap_or_default())
    }

    /// Its first `count` examples, each with whether it starts a row.
    pub fn entries(&self, count: usize) -> impl Iterator<Item = (IndexEntry, bool)> {
        (0..count).scan(0, |offset, _| {
            let [length, targets, flags] = self.header(*offset);
            let entry = IndexEntry { offset: *offset, length, targets };
            let lists = if flags & OWN_LABELS == 0 { 1 } else { 2 };
            *offset += 4 * (HEADER_WORDS + lists * length as usize + (flags >> FLAG_BITS) as usize);
            Some((entry, flags & STARTS_ROW != 0))
        })
    }

    pub fn example(&self, entry: IndexEntry) -> Example {
        let [_, _, flags] = self.header(entry.offset);
        let start = entry.offset + 4 * HEADER_WORDS;
        let length = entry.length as usize;
        let words = self.words(start, length);
        let (input_ids, labels) = if flags & OWN_LABELS == 0 {
            words.map(|word| (word & !LABELLED, word.checked_sub(LABELLED))).unzip()
        } else {
            let labels = self.words(start + 4 * length, length);
            words.zip(labels.map(|word| (word != NO_LABEL).then_some(word))).unzip()
        };
        let lists = if flags & OWN_LABELS == 0 { 1 } else { 2 };
        let detail = match 4 * (flags >> FLAG_BITS) as usize {
            0 => Detail::default(),
            bytes => serde_json::from_slice(self.bytes(start + 4 * lists * length, bytes))
                .expect("it was written so"),
        };
        Example { input_ids, labels, detail }
    }
}

/// `rows` says what became of the rows, and this adds what their examples come to.
pub(super) fn count(entries: &[IndexEntry], rows: Counts) -> Counts {
    Counts {
        examples: entries.len(),
        tokens: entries.iter().map(|entry| entry.length as usize).sum(),
        target_tokens: entries.iter().map(|entry| entry.targets as usize).sum(),
        longest: entries.iter().map(|entry| entry.length as usize).max().unwrap_or(0),
        ..rows
    }
}

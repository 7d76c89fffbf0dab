//! One group's texts, each in a slot of the caches, and the micro-batches that take them a token further.

use super::sampler::Picker;
use crate::arch::rope::AngleTable;
use crate::batch::{Decoded, MicroBatch, TextPiece};
use crate::units::decoding::{CacheShape, PREFILL_CHUNK};

/// A text that is being generated.
pub(super) struct GrowingText<P> {
    pub key: usize,
    pub ids: Vec<u32>,
    /// How many of those the caches have.
    pub read: usize,
    pub picker: P,
}

pub(super) struct TextSlot<P> {
    pub text: Option<GrowingText<P>>,
    /// The whole chunks of the last prompt, which the next need not read again, and that prompt's length.
    chunks: Vec<u32>,
    length: usize,
}

pub(super) struct SlotGroup<P> {
    pub slots: Vec<TextSlot<P>>,
    index: usize,
    shape: CacheShape,
}

/// What one step may ask of a group's workers.
#[derive(Clone, Copy)]
pub(super) struct RoundLimits {
    pub micro_batches: usize,
    /// The tokens of a micro-batch that has several pieces of prompts.
    pub packed_tokens: usize,
}

impl<P> GrowingText<P> {
    /// A text's last token is always read in a step, so that prompts need no logits.
    fn is_prefilled(&self) -> bool {
        self.read + 1 == self.ids.len()
    }
}

impl<P: Picker> TextSlot<P> {
    /// If `reuses_chunks`, the caches of a text's first tokens do not depend on the later ones.
    pub fn admit(&mut self, mut text: GrowingText<P>, reuses_chunks: bool, angles: &AngleTable) {
        let length = text.ids.len();
        let prompt = &text.ids[..length - 1];
        let chunks = &prompt[..prompt.len() / PREFILL_CHUNK * PREFILL_CHUNK];
        if reuses_chunks && !angles.switches(length.min(self.length), length.max(self.length)) {
            let pairs = chunks.chunks(PREFILL_CHUNK).zip(self.chunks.chunks(PREFILL_CHUNK));
            text.read = PREFILL_CHUNK * pairs.take_while(|(new, old)| new == old).count();
        }
        self.chunks = chunks.into();
        self.length = length;
        self.text = Some(text);
    }

    /// Adds a token, with which RoPE may change for the whole text.
    pub fn extend(&mut self, id: u32, angles: &AngleTable) {
        let Some(text) = &mut self.text else { return };
        text.ids.push(id);
        if angles.switches(text.ids.len() - 1, text.ids.len()) {
            text.read = 0;
            self.chunks.clear();
        }
    }

    /// Drops a text that has not ended, and whose chunks may not all have been read.
    pub fn abandon(&mut self) {
        self.chunks.truncate(self.text.take().map_or(usize::MAX, |text| text.read));
    }
}

impl<P> SlotGroup<P> {
    pub fn new(index: usize, shape: CacheShape) -> Self {
        let empty = |_| TextSlot { text: None, chunks: Vec::new(), length: 0 };
        Self { slots: (0..shape.slots).map(empty).collect(), index, shape }
    }

    pub fn count(&self) -> usize {
        self.slots.iter().filter(|slot| slot.text.is_some()).count()
    }

    /// The next pieces of prompts, and then a token of each text that those leave ready, if there is room.
    pub fn next_round(&mut self, limits: RoundLimits) -> Vec<MicroBatch> {
        let group = self.index;
        let prefill = |pieces| Decoded { group, is_step: false, pieces, cache_rows: Vec::new() };
        let mut round = Vec::from_iter(self.prefills(limits).into_iter().map(prefill));
        if round.len() < limits.micro_batches {
            round.extend(self.step());
        }
        round.into_iter().map(MicroBatch::of_texts).collect()
    }

    fn prefills(&mut self, limits: RoundLimits) -> Vec<Vec<TextPiece>> {
        let mut batches = Vec::<Vec<TextPiece>>::new();
        let mut tokens = 0;
        for slot in 0..self.slots.len() {
            let (front, later) = self.slots.split_at_mut(slot + 1);
            let Some(text) = &mut front[slot].text else { continue };
            while !text.is_prefilled() {
                let first = text.read;
                let end = (first + PREFILL_CHUNK).min(text.ids.len() - 1);
                if batches.is_empty() || tokens + end - first > limits.packed_tokens {
                    if batches.len() == limits.micro_batches {
                        return batches;
                    }
                    batches.push(Vec::new());
                    tokens = 0;
                }
                tokens += end - first;
                text.read = end;
                let mut forks = Vec::new();
                for (other, twin) in (slot + 1..).zip(&mut *later).filter(|_| text.is_prefilled()) {
                    if let Some(twin) =
                        twin.text.as_mut().filter(|it| !it.is_prefilled() && it.ids == text.ids)
                    {
                        twin.read = end;
                        forks.push(other);
                    }
                }
                let piece = TextPiece {
                    slot,
                    ids: text.ids[..end].into(),
                    first,
                    length: text.ids.len(),
                    forks,
                };
                batches.last_mut().expect("one has been pushed").push(piece);
            }
        }
        batches
    }

    fn step(&mut self) -> Option<Decoded> {
        let CacheShape { slots, capacity, padding } = self.shape;
        let mut pieces = Vec::new();
        let mut spans = Vec::new();
        for (slot, text) in self.slots.iter_mut().enumerate() {
            let Some(text) = text.text.as_mut().filter(|text| text.is_prefilled()) else {
                continue;
            };
            let length = text.ids.len();
            pieces.push(TextPiece {
                slot,
                ids: text.ids.clone(),
                first: text.read,
                length,
                forks: Vec::new(),
            });
            spans.push(slot * capacity..slot * capacity + length);
            text.read = length;
        }
        spans.extend(
            (slots * capacity..).map(|row| row..row + 1).take(padding.saturating_sub(pieces.len())),
        );
        let cache_rows = spans
            .into_iter()
            .map(|span| [span.start, span.end, span.end - 1].map(|row| row as u32));
        let step =
            Decoded { group: self.index, is_step: true, pieces, cache_rows: cache_rows.collect() };
        Some(step).filter(|step| !step.pieces.is_empty())
    }
}

//! The buffers that tasks touch, on each of the three tiers.

use std::fmt;
use std::ops::Range;

use crate::{Owner, WeightKind};

/// A piece of a unit's weights: what one task moves, sums or updates, and what has one location.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chunk {
    /// Whose it is.
    pub owner: Owner,
    /// Its place among those of its owner.
    pub index: usize,
}

/// A buffer on a worker. Those with a slot number come in pairs, used in turn. Stages slide
/// through the window and the two after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeviceBuffer {
    /// Frozen weights that stay.
    Cache,
    /// The other frozen weights.
    Window,
    /// Trained weights.
    Trained,
    /// Their gradients, in f32.
    Gradients,
    /// A chunk of gradients in the type that they are sent in.
    Narrowed,
    /// A stage's unpacked weights, what its units save, and their scratch.
    Workspace,
    /// For each micro-batch of a round: the kept saved attention outputs, and what the units that are not recomputed
    /// save.
    Held,
    /// The description of a micro-batch.
    Batch(usize),
    /// A stage's input.
    Input(usize),
    /// The gradient of a stage's output.
    OutputGradient(usize),
    /// An activation or its gradient, on its way to the host.
    Output(usize),
    /// A micro-batch's losses.
    Losses(usize),
    /// What decoding keeps of each text's earlier tokens.
    Caches,
    /// The logits of each text's next token.
    Logits,
}

/// A buffer of the host's. A `seat` serves one micro-batch from its embedding to its last backward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the fields are indices, explained by their variants")]
pub enum HostSlot {
    /// Frozen weights.
    Frozen { chunk: Chunk },
    /// Trained weights in the compute type. Delayed updates use two copies in turn.
    Trained { chunk: Chunk, copy: usize },
    /// The same as they began.
    Reference { chunk: Chunk },
    /// Their gradient, summed over a step's rounds.
    Sum { chunk: Chunk, copy: usize },
    /// Their optimizer state.
    State { chunk: Chunk },
    /// The description of a micro-batch.
    Batch { seat: usize },
    /// The input of a backward stage's first unit. Places count those stages from the first unit.
    Kept { seat: usize, place: usize },
    /// An activation or its gradient, between one stage and the next.
    Transit { seat: usize },
    /// A micro-batch's losses.
    Losses { seat: usize },
    /// The logits of one group of texts.
    Logits { group: usize },
    /// A stop on the way between two tiers.
    Staging { ring: Ring, slot: usize },
}

/// Staging slots that are used in turn. The numbers are workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ring {
    /// Weights from the disk.
    Weights(usize),
    /// Gradients from one round.
    Gradients(usize),
    /// Kept activations on their way to the disk.
    Spilled(usize),
    /// The same, on their way back.
    Restored(usize),
    /// Sums, while a round's gradients are added.
    Sums,
    /// Sums, during an update.
    UpdateSums,
    /// Trained weights, during an update.
    UpdateWeights,
    /// Optimizer state, during an update.
    UpdateState,
}

/// Any buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// On the worker with this index.
    Device(usize, DeviceBuffer),
    /// In RAM.
    Host(HostSlot),
    /// In the scratch file, or in the checkpoint's own files.
    Disk(HostSlot),
}

/// Some bytes of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Which buffer.
    pub buffer: Buffer,
    /// Which of its bytes.
    pub bytes: Range<usize>,
}

impl Span {
    /// Whether it is on disk.
    pub fn on_disk(&self) -> bool {
        matches!(self.buffer, Buffer::Disk(_))
    }

    /// Whose weights it has, if it is the host's copy of any.
    pub fn weights(&self) -> Option<(WeightKind, Owner)> {
        let (Buffer::Host(buffer) | Buffer::Disk(buffer)) = self.buffer else { return None };
        match buffer {
            HostSlot::Frozen { chunk } => Some((WeightKind::Frozen, chunk.owner)),
            HostSlot::Trained { chunk, .. } | HostSlot::Reference { chunk } => {
                Some((WeightKind::Trained, chunk.owner))
            }
            _ => None,
        }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }

    pub(crate) fn front(self, bytes: usize) -> Self {
        self.part(0..bytes)
    }

    /// Some of its bytes, counted from its start.
    pub(crate) fn part(&self, bytes: Range<usize>) -> Self {
        let start = self.bytes.start;
        Self { buffer: self.buffer, bytes: start + bytes.start..start + bytes.end }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.buffer {
            Buffer::Device(worker, buffer) => write!(f, "{buffer:?}@{worker}[{:?}]", self.bytes),
            Buffer::Host(buffer) => write!(f, "{buffer:?}[{:?}]", self.bytes),
            Buffer::Disk(buffer) => write!(f, "{buffer:?}@disk[{:?}]", self.bytes),
        }
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.owner {
            Owner::Unit(unit) => write!(f, "unit {unit}, chunk {}", self.index),
            Owner::Embedding => write!(f, "the embedding, chunk {}", self.index),
        }
    }
}

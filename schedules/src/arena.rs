//! What one worker holds.

use std::ops::Range;

use crate::{Costs, DecodingRoom, DeviceBuffer};

/// Buffers of one kind on a worker: one in use, and one being filled or emptied.
pub(crate) const SLOTS: usize = 2;

/// Bytes of the device buffers that do not follow from the micro-batch alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub cache: usize,
    pub window: usize,
    pub trained: usize,
    pub gradients: usize,
    pub narrowed: usize,
    pub workspace: usize,
    pub held: usize,
}

/// A worker's buffers, and the units whose frozen weights stay in its cache.
#[derive(Clone, Debug)]
pub(crate) struct Arena {
    pub sizes: Sizes,
    /// For each unit and for the end, the cached bytes before it.
    cached_before: Vec<usize>,
}

impl Sizes {
    /// A worker that is assigned nothing has no buffers.
    pub fn buffers(self, costs: &Costs) -> impl Iterator<Item = (DeviceBuffer, usize)> {
        let paired = (0..SLOTS).flat_map(move |slot| {
            [
                (DeviceBuffer::Batch(slot), costs.largest.batch),
                (DeviceBuffer::Input(slot), costs.largest.activation),
                (DeviceBuffer::OutputGradient(slot), costs.largest.activation),
                (DeviceBuffer::Output(slot), costs.largest.activation),
                (DeviceBuffer::Losses(slot), costs.largest.losses),
            ]
        });
        let single = [
            (DeviceBuffer::Cache, self.cache),
            (DeviceBuffer::Window, self.window),
            (DeviceBuffer::Trained, self.trained),
            (DeviceBuffer::Gradients, self.gradients),
            (DeviceBuffer::Narrowed, self.narrowed),
            (DeviceBuffer::Workspace, self.workspace),
            (DeviceBuffer::Held, self.held),
        ];
        let DecodingRoom { caches, logits, .. } = costs.decoding;
        let decoding = [(DeviceBuffer::Caches, caches), (DeviceBuffer::Logits, logits)];
        let decoding = decoding.into_iter().filter(move |_| logits > 0);
        single.into_iter().chain(paired).chain(decoding).filter(move |_| self != Self::default())
    }

    pub fn total(self, costs: &Costs) -> usize {
        self.buffers(costs).map(|(_, bytes)| bytes).sum()
    }

    /// The least that serves for both.
    pub fn max(self, other: Self) -> Self {
        Self {
            cache: self.cache.max(other.cache),
            window: self.window.max(other.window),
            trained: self.trained.max(other.trained),
            gradients: self.gradients.max(other.gradients),
            narrowed: self.narrowed.max(other.narrowed),
            workspace: self.workspace.max(other.workspace),
            held: self.held.max(other.held),
        }
    }
}

impl Arena {
    /// Fills `sizes.cache` from the units that the worker `meets`. They are spread evenly, to keep
    /// the link steady.
    pub fn new(costs: &Costs, sizes: Sizes, meets: impl Fn(usize) -> bool) -> Self {
        let units = costs.units.iter().enumerate();
        let met: Vec<_> = units.map(|(at, unit)| if meets(at) { unit.frozen } else { 0 }).collect();
        let mut unseen = met.iter().sum::<usize>();
        let mut cached_before = vec![0];
        let all = unseen as u128;
        let mut cached = 0;
        for bytes in met {
            unseen -= bytes;
            let room = sizes.cache - cached;
            let is_due = cached as u128 * all < (all - unseen as u128) * sizes.cache as u128;
            if bytes <= room && (is_due || unseen + bytes <= room) {
                cached += bytes;
            }
            cached_before.push(cached);
        }
        Self { sizes: Sizes { cache: cached, ..sizes }, cached_before }
    }

    /// Where those of `units` that are cached lie in the cache.
    pub fn cached(&self, units: &Range<usize>) -> Range<usize> {
        self.cached_before[units.start]..self.cached_before[units.end]
    }
}

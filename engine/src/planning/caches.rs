//! The KV caches and recurrent states of generated texts: their bytes, and their places on the workers.

use rpipe_devices::{ALIGN, BumpAllocator, Region, Tiling};
use rpipe_schedules::{DecodingRoom, Layout};

use super::hardware::Hardware;
use super::shape::Rollouts;
use crate::model::Model;
use crate::units::decoding::{CacheShape, STEP_ROWS, UnitCaches};

/// Beside training, caches take at most one part in so many of a worker, unless one text needs more.
const TRAINING_SHARE: u64 = 4;

fn shape(tiling: Tiling, slots: usize, capacity: usize) -> CacheShape {
    CacheShape { slots, capacity, padding: if tiling.sums_follow_shape { STEP_ROWS } else { 0 } }
}

fn allocate(
    allocator: &mut BumpAllocator,
    model: &Model,
    unit: usize,
    shape: CacheShape,
) -> UnitCaches {
    let unit = &model.units[unit];
    let state_bytes = unit.state_bytes(model.dtype(), shape.capacity);
    UnitCaches::allocate(allocator, shape, (unit.cache_width(), model.dtype()), state_bytes)
}

fn bytes(model: &Model, unit: usize, shape: CacheShape) -> usize {
    BumpAllocator::measure(|allocator| allocate(allocator, model, unit, shape))
}

/// For so many texts of `length` tokens on one worker.
pub(super) fn room(model: &Model, tiling: Tiling, slots: usize, length: usize) -> DecodingRoom {
    let shape = shape(tiling, slots, length);
    let logits = slots.max(shape.padding) * model.architecture().vocabulary * size_of::<f32>();
    DecodingRoom {
        caches: (0..model.units.len()).map(|unit| bytes(model, unit, shape)).sum(),
        logits: logits.next_multiple_of(ALIGN),
        keeps_reference: false,
    }
}

/// The most slots, up to those `wanted`, that are accepted; and at least one.
pub(super) fn most_slots(wanted: usize, accepts: impl Fn(usize) -> bool) -> usize {
    let counts = Vec::from_iter(1..=wanted.min(STEP_ROWS));
    counts.partition_point(|&slots| accepts(slots)).max(1)
}

pub(super) fn beside_training(
    model: &Model,
    hardware: &Hardware,
    rollouts: Rollouts,
) -> DecodingRoom {
    let room = |slots| room(model, hardware.workers[0].nominal.tiling, slots, rollouts.length);
    let smallest = hardware.workers.iter().map(|it| it.memory).fold(hardware.vram, u64::min);
    let fits = |slots| room(slots).caches as u64 <= smallest / TRAINING_SHARE;
    let keeps_reference = rollouts.keeps_reference;
    DecodingRoom { keeps_reference, ..room(most_slots(rollouts.texts, fits)) }
}

/// Where each group of texts has each unit's caches, in its worker's buffer.
pub(crate) struct CacheMap {
    pub shape: CacheShape,
    /// By group, and then by unit.
    starts: Vec<Vec<usize>>,
}

impl CacheMap {
    /// With as many slots as `layout` has room for.
    pub fn new(model: &Model, layout: &Layout, tiling: Tiling, length: usize) -> Self {
        let room = layout.costs.decoding;
        let rows = room.logits / (model.architecture().vocabulary * size_of::<f32>());
        let lay_out = |slots| {
            let shape = shape(tiling, slots, length);
            let mut ends = vec![0; layout.workers()];
            let mut starts = vec![Vec::new(); layout.decoding_groups()];
            for (group, starts) in starts.iter_mut().enumerate() {
                for unit in 0..model.units.len() {
                    let end = &mut ends[layout.decoding_worker(group, unit)];
                    starts.push(*end);
                    *end += bytes(model, unit, shape);
                }
            }
            (Self { shape, starts }, ends.iter().all(|&end| end <= room.caches))
        };
        lay_out(most_slots(rows, |slots| lay_out(slots).1)).0
    }

    pub fn groups(&self) -> usize {
        self.starts.len()
    }

    /// `all` is the buffer of the worker that has them.
    pub fn of(&self, model: &Model, group: usize, unit: usize, all: Region) -> UnitCaches {
        let own = all.slice(self.starts[group][unit]..all.bytes());
        allocate(&mut BumpAllocator::new(own), model, unit, self.shape)
    }
}

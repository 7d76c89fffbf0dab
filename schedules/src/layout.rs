//! What is fixed from step to step: the stages, and the size of every buffer.

use std::ops::Range;

use foldhash::HashSet;

use crate::arena::{Arena, Sizes};
use crate::partition::StageRole;
use crate::tiers::{Demand, Shares};
use crate::{
    Buffer, Chunk, Costs, DeviceBuffer, HostSlot, Partition, Pass, PerDirection, Span, UpdateMode,
    WeightKind, Work,
};

/// Stages and buffer sizes that fit the workers. [`crate::Planner`] makes them.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The model.
    pub costs: Costs,
    /// Its stages.
    pub partition: Partition,
    /// The units before the fused stage that are not recomputed: what their forward pass saves
    /// stays on the worker, for a whole round.
    pub held: Range<usize>,
    /// The units just before those. They are recomputed, but their saved attention outputs stay likewise.
    pub keeps_attention: Range<usize>,
    /// Micro-batches in a round.
    pub round_size: usize,
    /// How updates are applied.
    pub update: UpdateMode,
    /// What the planner ranked it by: about a typical step's seconds.
    pub score: f64,
    pub(crate) arenas: Vec<Arena>,
    pub(crate) demand: Demand,
    /// The room for each kept activation of a seat, by its place.
    pub(crate) kept_bytes: Vec<usize>,
    pub(crate) shares: Shares,
    pub(crate) on_disk: HashSet<HostSlot>,
}

impl Layout {
    /// How many workers there are, assigned to or not.
    pub fn workers(&self) -> usize {
        self.arenas.len()
    }

    /// Those that have buffers. The others would not help, and are assigned nothing.
    pub fn used_workers(&self) -> Vec<usize> {
        (0..self.workers()).filter(|&worker| self.device_bytes(worker) > 0).collect()
    }

    /// A worker's buffers, with their bytes.
    pub fn device_buffers(&self, worker: usize) -> impl Iterator<Item = (DeviceBuffer, usize)> {
        self.arenas[worker].sizes.buffers(&self.costs)
    }

    /// All that a worker holds.
    pub fn device_bytes(&self, worker: usize) -> usize {
        self.arenas[worker].sizes.total(&self.costs)
    }

    /// Whether a unit has frozen weights that stay on a worker, once they are there.
    pub fn is_cached(&self, worker: usize, unit: usize) -> bool {
        !self.arenas[worker].cached(&(unit..unit + 1)).is_empty()
    }

    /// Where a worker keeps a chunk of the frozen weights that stay on it.
    pub fn cache_place(&self, worker: usize, chunk: Chunk) -> Span {
        let unit = chunk.owner.unit().expect("the embedding stays on the host");
        let of_unit = self.arenas[worker].cached(&(unit..unit + 1));
        let cache = self.device(worker, DeviceBuffer::Cache);
        cache.part(of_unit).part(self.weights_extent(WeightKind::Frozen, chunk))
    }

    /// Whether a unit's frozen weights are sent to some worker in every round that it meets them.
    pub fn is_streamed(&self, unit: usize) -> bool {
        let partition = &self.partition;
        let turns = (0..partition.turns()).filter(|&turn| partition.turn(turn).0.contains(&unit));
        let mut takers = turns.flat_map(|turn| {
            (0..self.workers()).filter(move |&worker| partition.meets(worker, turn))
        });
        self.costs.units[unit].frozen > 0 && takers.any(|worker| !self.is_cached(worker, unit))
    }

    /// Whether a turn unpacks its packed weights once, rather than for each GEMM.
    pub fn keeps_unpacked(&self) -> bool {
        self.costs.units.iter().any(|unit| unit.unpacked > 0)
    }

    /// Gives each worker room for all frozen weights, whatever its budget, and changes nothing else.
    pub fn make_resident(&mut self) {
        let cache = self.costs.sum(&(0..self.costs.units.len()), |unit| unit.frozen);
        for worker in self.used_workers() {
            let sizes = Sizes { cache, window: 0, ..self.arenas[worker].sizes };
            self.arenas[worker] = Arena::new(&self.costs, sizes, |_| true);
        }
    }

    /// The share of all arithmetic that is assigned to a worker.
    pub fn share_of_work(&self, worker: usize) -> f64 {
        let partition = &self.partition;
        let mut own = 0.0;
        let mut others = 0.0;
        for (round, turn) in (0..partition.lap())
            .flat_map(|round| (0..partition.turns()).map(move |turn| (round, turn)))
        {
            let (units, role) = partition.turn(turn);
            let PerDirection { forward, backward } = self.flops(units);
            let sum = if partition.worker(round, turn) == worker { &mut own } else { &mut others };
            *sum += match role {
                StageRole::Forward => forward,
                StageRole::Fused(_) => (forward + backward) / partition.slices as f64,
                StageRole::Backward if self.held.contains(&units.start) => backward,
                StageRole::Backward => self.recomputed(units) + backward,
            };
        }
        own / (others + own)
    }

    /// The share of its units' forward arithmetic that a pass does, and of their backward.
    pub fn directions(&self, Pass { units, work, .. }: &Pass) -> PerDirection {
        match work {
            Work::Forward { .. } | Work::Hold { .. } | Work::Score { .. } | Work::Decode { .. } => {
                PerDirection { forward: 1.0, backward: 0.0 }
            }
            Work::Recompute { .. } => {
                let whole = self.flops(units).forward.max(f64::MIN_POSITIVE);
                PerDirection { forward: self.recomputed(units) / whole, backward: 0.0 }
            }
            Work::Backward { .. } => PerDirection { forward: 0.0, backward: 1.0 },
            Work::Fused { .. } => PerDirection { forward: 1.0, backward: 1.0 },
        }
    }

    fn flops(&self, units: &Range<usize>) -> PerDirection {
        let each = self.costs.units[units.clone()].iter();
        each.fold(PerDirection::default(), |sum, unit| PerDirection {
            forward: sum.forward + unit.forward_flops,
            backward: sum.backward + unit.backward_flops,
        })
    }

    fn recomputed(&self, units: &Range<usize>) -> f64 {
        let attention_outputs = self.costs.units[self.keeps_attention_of(units)]
            .iter()
            .map(|unit| unit.attention_flops);
        self.flops(units).forward
            - attention_outputs.sum::<f64>()
            - self.costs.units[units.end - 1].output_flops
    }

    /// Those of `units` whose saved attention outputs are kept.
    pub(crate) fn keeps_attention_of(&self, units: &Range<usize>) -> Range<usize> {
        let within = |unit: usize| unit.clamp(self.keeps_attention.start, self.keeps_attention.end);
        within(units.start)..within(units.end)
    }

    /// The bytes of `units`' frozen weights that pass through a worker's window.
    pub(crate) fn streamed(&self, worker: usize, units: &Range<usize>) -> usize {
        self.costs.sum(units, |unit| unit.frozen) - self.arenas[worker].cached(units).len()
    }

    /// If a backward stage recomputes from this unit on, where among a seat's the host keeps its input.
    pub(crate) fn kept_place(&self, unit: usize) -> Option<usize> {
        let backward = &self.partition.backward;
        let stage = backward.binary_search_by(|stage| unit.cmp(&stage.start)).ok()?;
        (unit < self.held.start).then_some(backward.len() - 1 - stage)
    }

    /// All of a worker's buffer.
    pub(crate) fn device(&self, worker: usize, buffer: DeviceBuffer) -> Span {
        let found = self.device_buffers(worker).find(|(name, _)| *name == buffer);
        Span { buffer: Buffer::Device(worker, buffer), bytes: 0..found.map_or(0, |(_, n)| n) }
    }
}

//! Sharing RAM between staging and state, and leaving the rest of the state on disk.
//!
//! Access is cyclic, so a cache that evicts would miss every time. A fixed part stays in RAM.

use std::ops::RangeInclusive;

use crate::{
    Block, Costs, DecodingRoom, DiskBytes, Host, Owner, PerWeightKind, Ring, Spill, Stored,
    TierBytes, WeightKind,
};

/// Chunks are whole multiples of this many blocks.
pub const CHUNK_GRAIN: usize = 16;
/// Staging slots are whole multiples of this many bytes, as direct I/O needs.
pub const SECTOR: usize = 4096;
/// The most blocks in a chunk: long enough to fill a disk's queue, and short enough that an
/// activation does not mind waiting for one.
const LARGEST_CHUNK: usize = 1 << 15;
/// Smaller chunks than this share of the largest unit would make plans too long.
const MOST_CHUNKS_A_UNIT: usize = 64;
/// Nor may the whole model have more, however large that makes them.
const MOST_CHUNKS: usize = 1 << 17;
/// One being filled, one in use, one being emptied, and one to smooth the flow.
const SLOTS: usize = 4;
const MOST_SLOTS: usize = 64;
/// Where RAM is short, staging takes at most one part in this many, if it can.
const STAGING_SHARE: usize = 4;

/// The kinds of state, in the order that they get RAM: by the traffic that a byte there saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StateClass {
    /// Trained weights in the compute type.
    Trained,
    /// Their gradients.
    Sums,
    /// Activations that backward stages start from.
    Kept,
    /// The optimizer's state.
    State,
    /// The units' frozen weights.
    Frozen,
    /// A frozen embedding, of which a step reads only some rows.
    Table,
}

impl StateClass {
    /// Every class, in order.
    pub const ALL: [Self; 6] =
        [Self::Trained, Self::Sums, Self::Kept, Self::State, Self::Frozen, Self::Table];
}

/// What one way of running a model asks of the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub workers: usize,
    /// Versions of the trained weights that are alive at once.
    pub copies: usize,
    /// How many micro-batches are under way at once.
    pub seats: usize,
    /// How many of those are between their forward and their backward stages.
    pub kept_seats: usize,
    /// How many activations of a micro-batch are kept for backward stages.
    pub kept: usize,
    /// The bytes of the first of those, and of all the others.
    pub first_kept_bytes: usize,
    pub other_kept_bytes: usize,
    /// The bytes of weights in the largest stage.
    pub stage: usize,
}

/// The sizes of a model's state, which no partition changes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stock {
    block: Block,
    activation: usize,
    /// The other bytes that each seat needs.
    description: usize,
    decoding: DecodingRoom,
    /// The bytes of the trained weights, and of the units' frozen ones.
    trained_bytes: usize,
    frozen_bytes: usize,
    /// In blocks.
    trained: usize,
    frozen: usize,
    /// How many of those are packed.
    packed: usize,
    table: usize,
    largest_trained: usize,
    largest: usize,
    mean: usize,
}

/// How RAM is shared.
#[derive(Clone, Debug)]
pub(crate) struct Shares {
    /// Blocks in a chunk.
    pub chunk: usize,
    pub rings: Vec<RingSize>,
    /// Room for one chunk in every form, as loading and saving need.
    pub loose: usize,
    /// For each class, the bytes that RAM has room for, and the rest.
    pub classes: [TierBytes; StateClass::ALL.len()],
}

/// The bytes by which rings are longer than they must be.
#[derive(Clone, Copy, Default)]
struct ReadAhead {
    /// Each worker's.
    weights: usize,
    state: usize,
}

/// A ring of staging slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RingSize {
    pub ring: Ring,
    pub slots: usize,
    pub slot_bytes: usize,
}

impl RingSize {
    fn bytes(&self) -> usize {
        self.slots * self.slot_bytes
    }
}

/// The RAM that state passes through.
struct StagingRoom {
    rings: Vec<RingSize>,
    loose: usize,
}

impl StagingRoom {
    fn bytes(&self) -> usize {
        self.rings.iter().map(RingSize::bytes).sum::<usize>() + self.loose
    }
}

/// What a step reads and writes.
pub(crate) struct StepTraffic {
    pub passes: DiskBytes,
    pub update: DiskBytes,
}

impl Stock {
    pub fn of(costs: &Costs) -> Self {
        let units = costs.units.len();
        let blocks = |kind| Owner::all(units).map(move |owner| costs.blocks(kind, owner));
        Self {
            block: costs.block,
            activation: costs.largest.activation,
            description: costs.largest.batch + costs.largest.losses,
            decoding: costs.decoding,
            trained_bytes: Owner::all(units)
                .map(|owner| costs.bytes(WeightKind::Trained, owner))
                .sum(),
            frozen_bytes: costs.sum(&(0..units), |unit| unit.frozen),
            trained: blocks(WeightKind::Trained).sum(),
            frozen: blocks(WeightKind::Frozen).take(units).sum(),
            packed: costs.sum(&(0..units), |unit| unit.packed.frozen),
            table: costs.blocks(WeightKind::Frozen, Owner::Embedding),
            largest_trained: blocks(WeightKind::Trained).max().unwrap_or(0),
            largest: blocks(WeightKind::Trained)
                .chain(blocks(WeightKind::Frozen))
                .max()
                .unwrap_or(0),
            mean: blocks(WeightKind::Trained).chain(blocks(WeightKind::Frozen)).sum::<usize>()
                / (units + 1),
        }
    }

    /// The most that any chunk of gradients takes on its way to the host, if it is narrowed first.
    pub fn narrowed(&self) -> usize {
        let narrower = self.block.sent < self.block.sum;
        let largest_chunk = *self.chunk_sizes().end();
        if narrower { self.largest_trained.min(largest_chunk) * self.block.sent } else { 0 }
    }

    /// The fewest and the most blocks that a chunk may have.
    fn chunk_sizes(&self) -> RangeInclusive<usize> {
        let of_unit = (self.largest / MOST_CHUNKS_A_UNIT).clamp(CHUNK_GRAIN, LARGEST_CHUNK);
        let of_model = (self.trained + self.frozen + self.table) / MOST_CHUNKS;
        let smallest = of_unit.max(of_model).next_power_of_two();
        smallest..=smallest.max(LARGEST_CHUNK)
    }

    /// For a lone worker that only reads weights, some of them from their files.
    pub fn for_reading(&self) -> Shares {
        let chunk = *self.chunk_sizes().end();
        let slot_bytes = (self.largest.min(chunk) * self.block.weights).next_multiple_of(SECTOR);
        let rings = vec![RingSize { ring: Ring::Weights(0), slots: SLOTS, slot_bytes }];
        Shares { chunk, rings, loose: 0, classes: Default::default() }
    }

    /// Shares `host.ram`, or says how much of it is the least that would do.
    pub fn share(&self, demand: Demand, host: Host) -> Result<Shares, usize> {
        let sizes = self.sizes(demand);
        let (smallest, largest) = self.chunk_sizes().into_inner();
        // How many classes are wholly in RAM: as many as can be.
        let wholes = match host.spill {
            Spill::Nothing => sizes.len()..=sizes.len(),
            Spill::Frozen => StateClass::Frozen as usize..=sizes.len(),
            Spill::Overflow => 0..=sizes.len(),
            Spill::Everything => 0..=0,
        };
        let seats = self.seat_bytes(demand);
        let mut least = usize::MAX;
        for whole in wholes.rev() {
            let spilled = |class: StateClass| class as usize >= whole && sizes[class as usize] > 0;
            let held = seats + sizes[..whole].iter().sum::<usize>();
            // Slots that are mostly empty would shorten the read-ahead.
            let mut chunk = match whole < StateClass::Table as usize {
                true => (self.mean / 4).next_power_of_two().clamp(smallest, largest),
                false => largest,
            };
            let staging = |chunk, ahead| {
                let rings = self.rings(demand, chunk, ahead, spilled);
                let Block { weights, sum, state, .. } = self.block;
                let loose = self.largest.min(chunk) * (weights + sum)
                    + self.largest_trained.min(chunk) * state;
                StagingRoom { rings, loose }
            };
            let allowed = host.ram.saturating_sub(held).min(host.ram / STAGING_SHARE);
            while chunk > smallest && staging(chunk, ReadAhead::default()).bytes() > allowed {
                chunk /= 2;
            }
            // What staging may still take goes to reading further ahead.
            let ahead = allowed.saturating_sub(staging(chunk, ReadAhead::default()).bytes())
                / demand.workers;
            let weights = ahead.min(2 * demand.stage);
            // An exact update is on the critical path. RAM that no state may live in lets its first
            // reads start before the step's last gradient, and its last writes trail the next step.
            let has_spare = host.spill == Spill::Everything && demand.copies == 1;
            let state = if has_spare { (ahead - weights).min(2 * demand.stage) } else { 0 };
            let staging = staging(chunk, ReadAhead { weights, state });
            let bytes = staging.bytes();
            least = least.min(held + bytes);
            let Some(spare) = host.ram.checked_sub(held + bytes) else { continue };
            let mut classes = sizes.map(|in_ram| TierBytes { in_ram, on_disk: 0 });
            for (index, class) in classes.iter_mut().enumerate().skip(whole) {
                let gets_spare = index == whole && host.spill != Spill::Everything;
                class.in_ram = if gets_spare { spare.min(sizes[index]) } else { 0 };
                class.on_disk = sizes[index] - class.in_ram;
            }
            return Ok(Shares { chunk, rings: staging.rings, loose: staging.loose, classes });
        }
        Err(least)
    }

    /// The first unit's input comes from the host itself, and stays there.
    fn seat_bytes(&self, demand: Demand) -> usize {
        demand.seats * (self.description + self.activation + demand.first_kept_bytes)
            + demand.workers * self.decoding.logits
    }

    /// The bytes of activations that the host holds, for each byte of weights and their state.
    pub fn activations_share(&self, demand: Demand) -> f64 {
        let sizes = self.sizes(demand);
        let kept = sizes[StateClass::Kept as usize];
        (kept + self.seat_bytes(demand)) as f64 / (sizes.iter().sum::<usize>() - kept).max(1) as f64
    }

    /// Roughly the bytes that it takes from the disk to send every weight once. This share of the
    /// frozen weights is `streamed`. Where converting those takes longer than reading them, they
    /// count for the bytes that could be read meanwhile.
    pub fn weight_reads(
        &self,
        shares: &Shares,
        demand: Demand,
        streamed: f64,
        read_rate: f64,
    ) -> PerWeightKind<f64> {
        let cached = (1.0 - streamed) * self.frozen_bytes as f64;
        let cost = self.block.stored.map_or(1.0, |Stored { bytes, packed, conversion }| {
            let read = ((self.frozen - self.packed) * bytes + self.packed * packed) as f64
                / self.frozen_bytes.max(1) as f64;
            read.max(read_rate / conversion / demand.workers as f64)
        });
        PerWeightKind {
            frozen: (shares.on_disk(StateClass::Frozen) - cached).max(0.0) * cost,
            trained: shares.on_disk(StateClass::Trained) / demand.copies as f64,
        }
    }

    /// Roughly the bytes that a step reads and writes.
    pub fn traffic(
        shares: &Shares,
        demand: Demand,
        rounds: usize,
        micro_batches: usize,
        PerWeightKind { frozen, trained }: PerWeightKind<f64>,
    ) -> StepTraffic {
        let rounds = rounds as f64;
        let sums = shares.on_disk(StateClass::Sums) / demand.copies as f64;
        let kept =
            shares.on_disk(StateClass::Kept) * micro_batches as f64 / demand.kept_seats as f64;
        let state = shares.on_disk(StateClass::State);
        let read = 2.0 * rounds * (trained + frozen) + (rounds - 1.0) * sums + kept;
        StepTraffic {
            passes: DiskBytes { read, written: rounds * sums + kept },
            update: DiskBytes { read: trained + sums + state, written: trained + state },
        }
    }

    fn sizes(&self, demand: Demand) -> [usize; StateClass::ALL.len()] {
        let Demand { copies, kept_seats, other_kept_bytes, .. } = demand;
        StateClass::ALL.map(|class| match class {
            StateClass::Trained => {
                (copies + usize::from(self.decoding.keeps_reference)) * self.trained_bytes
            }
            StateClass::Sums => copies * self.trained * self.block.sum,
            StateClass::Kept => kept_seats * other_kept_bytes,
            StateClass::State => self.trained * self.block.state,
            StateClass::Frozen => self.frozen_bytes,
            StateClass::Table => self.table * self.block.weights,
        })
    }

    /// The rings that are needed if the `spilled` classes are on disk, in whole or in part.
    fn rings(
        &self,
        demand: Demand,
        chunk: usize,
        ahead: ReadAhead,
        spilled: impl Fn(StateClass) -> bool,
    ) -> Vec<RingSize> {
        let Block { weights, sum, sent, state, .. } = self.block;
        let trained = self.largest_trained.min(chunk);
        let mut rings = Vec::new();
        let mut ring = |needed: bool, ring, slots: usize, bytes: usize| {
            if needed && bytes > 0 {
                let bytes = bytes.next_multiple_of(SECTOR);
                let more = match ring {
                    Ring::Weights(_) => ahead.weights / bytes,
                    Ring::UpdateState => ahead.state / bytes,
                    _ => 0,
                };
                rings.push(RingSize { ring, slots: slots + more, slot_bytes: bytes });
            }
        };
        // An adapter's chunks are small, so more of them are on their way at once.
        let gradients = (SLOTS * chunk / trained.max(1)).min(MOST_SLOTS);
        for worker in 0..demand.workers {
            let streamed = spilled(StateClass::Trained) || spilled(StateClass::Frozen);
            ring(streamed, Ring::Weights(worker), SLOTS, self.largest.min(chunk) * weights);
            ring(true, Ring::Gradients(worker), gradients, trained * sent);
            ring(spilled(StateClass::Kept), Ring::Spilled(worker), 2, self.activation);
            ring(spilled(StateClass::Kept), Ring::Restored(worker), 2, self.activation);
        }
        ring(spilled(StateClass::Sums), Ring::Sums, SLOTS, trained * sum);
        ring(spilled(StateClass::Sums), Ring::UpdateSums, SLOTS, trained * sum);
        ring(spilled(StateClass::Trained), Ring::UpdateWeights, SLOTS, trained * weights);
        ring(spilled(StateClass::State), Ring::UpdateState, SLOTS, trained * state);
        rings
    }
}

impl Shares {
    fn on_disk(&self, class: StateClass) -> f64 {
        self.classes[class as usize].on_disk as f64
    }

    /// The bytes of weights that can be read before a worker has room for them.
    pub fn read_ahead(&self) -> usize {
        let ring = self.rings.iter().find(|size| matches!(size.ring, Ring::Weights(_)));
        ring.map_or(0, RingSize::bytes)
    }

    /// The same, with chunks `factor` times as large, and rings of about the same bytes.
    pub fn coarser(&self, factor: usize) -> Self {
        let rings = self.rings.iter().map(|&size| match size.ring {
            Ring::Spilled(_) | Ring::Restored(_) => size,
            _ => RingSize {
                ring: size.ring,
                slots: (size.slots / factor).max(size.slots.min(SLOTS)),
                slot_bytes: size.slot_bytes * factor,
            },
        });
        Self { chunk: self.chunk * factor, rings: rings.collect(), ..*self }
    }
}

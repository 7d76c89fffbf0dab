//! Dispatch: each turn of each round goes to the worker that the partition names.

mod decode;
mod stages;
mod sums;
mod weights;

use std::ops::Range;

use foldhash::{HashMap, HashSet};

pub use self::decode::DecodingRound;
use crate::hazards::Hazards;
use crate::window::Window;
use crate::{
    Action, Assignment, Buffer, Chunk, Clipping, HostSlot, Lane, Layout, Payload, Purpose, Ring,
    Route, Span, StreamKind, Task, TaskGraph, TaskId, WeightKind,
};

/// How long the copies that a stream of weights or gradients has queued would hold its link. With less,
/// the link runs dry whenever a thread wakes late; and an activation waits for all of it.
pub const QUEUED_SECONDS: Range<f64> = 2e-3..3e-3;

/// Whether a stage's weights are fetched while the worker is still busy with the stage before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetch {
    /// They are, in pieces that let activations pass.
    On,
    /// They are, all at once, so activations queue behind them. For measuring what pieces are worth.
    Plain,
    /// They wait for the worker to be idle. For measuring what overlap is worth.
    Off,
}

/// Writes the plans of a run, one after another.
#[derive(Debug)]
pub struct Dispatcher {
    layout: Layout,
    prefetch: Prefetch,
    hazards: Hazards,
    tasks: Vec<Task>,
    step: u64,
    purpose: Purpose,
    micro_batches: usize,
    rounds: usize,
    /// How often each set of slots has been taken from, by its first slot.
    taken: HashMap<Buffer, usize>,
    /// The buffers that stages slide through.
    windows: HashMap<Buffer, Window>,
    /// For each worker, the units that have been sent to its cache.
    cached: Vec<Vec<bool>>,
    /// The turns whose weights decoding has left in a worker's sliding buffer.
    left: HashSet<(Buffer, usize)>,
    /// What the next embeddings wait for, beside their buffers.
    embed_after: Option<TaskId>,
}

/// A micro-batch, and the host buffers that it has for its round.
#[derive(Clone, Copy)]
struct Seated {
    micro: usize,
    seat: usize,
    /// The same for what is kept between its forward and its backward stages.
    kept_seat: usize,
    size: Payload,
}

struct Round {
    /// Counted over the whole run.
    number: usize,
    seated: Vec<Seated>,
}

impl Round {
    fn micros(&self) -> Range<usize> {
        self.seated[0].micro..self.seated[0].micro + self.seated.len()
    }
}

impl Dispatcher {
    /// Starts at step 0, with empty workers.
    pub fn new(layout: Layout, prefetch: Prefetch) -> Self {
        Self {
            cached: vec![vec![false; layout.costs.units.len()]; layout.workers()],
            layout,
            prefetch,
            hazards: Hazards::default(),
            tasks: Vec::new(),
            step: 0,
            purpose: Purpose::Training,
            micro_batches: 0,
            rounds: 0,
            taken: HashMap::default(),
            windows: HashMap::default(),
            left: HashSet::default(),
            embed_after: None,
        }
    }

    /// As later in a run, when every worker has been sent what it caches. For counting and timing
    /// plans only: those that it writes could not run.
    pub fn warm(layout: Layout, prefetch: Prefetch) -> Self {
        let mut dispatcher = Self::new(layout, prefetch);
        dispatcher.cached.iter_mut().for_each(|units| units.fill(true));
        dispatcher
    }

    /// The layout that it follows.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Follows `layout` from the next step on. It must come from [`Layout::rebalanced`].
    pub fn change_to(&mut self, layout: Layout) {
        self.layout = layout;
    }

    /// The forward and backward passes of the next step. [`Dispatcher::update`] must follow.
    pub fn passes(&mut self, micro_batches: &[Payload]) -> TaskGraph {
        self.passes_for(Purpose::Training, micro_batches)
    }

    /// The same, or an evaluation's forward passes, which no update follows.
    pub fn passes_for(&mut self, purpose: Purpose, micro_batches: &[Payload]) -> TaskGraph {
        self.purpose = purpose;
        self.micro_batches = micro_batches.len();
        self.left.clear();
        let table = self.table();
        let rounds = self.seat(micro_batches);
        for abreast in rounds.chunks(self.layout.partition.abreast()) {
            abreast.iter().for_each(|round| self.embed(round, &table));
            for turn in 0..self.layout.partition.turns() {
                abreast.iter().for_each(|round| self.take_turn(round, turn));
                if turn + 1 == self.layout.partition.forward.len() {
                    self.embed_after = self.end_of_forward(&abreast[0], &table);
                }
            }
            if purpose == Purpose::Training {
                for owner in self.layout.costs.trained_table_owners() {
                    abreast.iter().for_each(|round| self.embed_backward(owner, round));
                }
            }
        }
        self.plan()
    }

    /// Every chunk that embeddings are looked up in.
    fn table(&self) -> Vec<Span> {
        self.layout.table_chunks().map(|(kind, chunk)| self.weights(kind, chunk)).collect()
    }

    fn embed(&mut self, round: &Round, table: &[Span]) {
        for &seated in &round.seated {
            let batch = self.batch(seated);
            let output = self.handover(seated, 0);
            let table = table.to_vec();
            self.push(Lane::Feed, Action::Embed { micro: seated.micro, table, batch, output });
        }
    }

    /// The forward pass needs the disk most, so the next round's rows of a `table` on disk are read
    /// during the backward pass. A pipeline may need them sooner than that.
    fn end_of_forward(&self, round: &Round, table: &[Span]) -> Option<TaskId> {
        let partition = &self.layout.partition;
        let waits = self.purpose == Purpose::Training
            && partition.assignment == Assignment::Rounds
            && table.iter().any(Span::on_disk);
        self.last_pass(partition.worker(round.number, 0)).filter(|_| waits)
    }

    fn last_pass(&self, worker: usize) -> Option<TaskId> {
        let next = self.hazards.next(Lane::Worker(worker, StreamKind::Compute));
        next.index.checked_sub(1).map(|index| TaskId { index, ..next })
    }

    fn seat(&mut self, micro_batches: &[Payload]) -> Vec<Round> {
        let demand = self.layout.demand;
        let size = self.layout.round_size;
        let first = self.rounds;
        let round = |(index, payloads): (usize, &[Payload])| {
            let number = first + index;
            let mut seated = Vec::new();
            for (at, &payload) in payloads.iter().enumerate() {
                let [seat, kept_seat] =
                    [demand.seats, demand.kept_seats].map(|n| number * size % n + at);
                seated.push(Seated { micro: index * size + at, seat, kept_seat, size: payload });
            }
            Round { number, seated }
        };
        self.rounds += micro_batches.len().div_ceil(size);
        micro_batches.chunks(size).enumerate().map(round).collect()
    }

    /// The update that ends the step.
    pub fn update(&mut self, clipping: Clipping) -> TaskGraph {
        let owners = self.layout.costs.in_order_of_need();
        match clipping {
            Clipping::Global => {
                self.norm();
                owners.for_each(|owner| self.update_owner(owner));
            }
            Clipping::Off => {
                owners.rev().for_each(|owner| self.update_owner(owner));
                self.norm();
            }
        }
        let plan = self.plan();
        self.step += 1;
        plan
    }

    /// A step reads one copy of the trained weights, and its update then overwrites that copy.
    fn copy(&self) -> usize {
        (self.step % self.layout.update.copies() as u64) as usize
    }

    /// The copy that has every update so far, which the next step will read.
    fn newest(&self) -> usize {
        (self.copy() + 1) % self.layout.update.copies()
    }

    /// The location of the weights that these passes read.
    fn weights(&self, kind: WeightKind, chunk: Chunk) -> Span {
        let copy = if self.purpose == Purpose::Training { self.copy() } else { self.newest() };
        self.layout.location(match kind {
            WeightKind::Frozen => HostSlot::Frozen { chunk },
            WeightKind::Trained if self.purpose == Purpose::Reference => {
                HostSlot::Reference { chunk }
            }
            WeightKind::Trained => HostSlot::Trained { chunk, copy },
        })
    }

    fn batch(&self, Seated { seat, size, .. }: Seated) -> Span {
        self.layout.location(HostSlot::Batch { seat }).front(size.batch)
    }

    /// Where the input of `unit`, or its gradient, waits between two stages.
    fn transit(&self, Seated { seat, size, .. }: Seated, unit: usize) -> Span {
        let bytes = self.layout.costs.borders.crossing(size.activation, unit);
        self.layout.location(HostSlot::Transit { seat }).front(bytes)
    }

    /// The location of the input of `unit`, if a backward stage will start from it.
    fn kept(&self, Seated { seat, kept_seat, size, .. }: Seated, unit: usize) -> Option<Span> {
        let place = self.layout.kept_place(unit).filter(|_| self.purpose == Purpose::Training)?;
        let seat = if place == 0 { seat } else { kept_seat };
        let bytes = self.layout.costs.borders.crossing(size.activation, unit);
        Some(self.layout.location(HostSlot::Kept { seat, place }).front(bytes))
    }

    /// Where the next stage finds the input of `unit`. That never waits for the disk.
    fn handover(&self, seated: Seated, unit: usize) -> Span {
        self.kept(seated, unit).filter(|kept| !kept.on_disk()).unwrap_or(self.transit(seated, unit))
    }

    /// How often `first` and its fellow slots had been taken from before.
    fn take(&mut self, first: Buffer) -> usize {
        let taken = self.taken.entry(first).or_default();
        *taken += 1;
        *taken - 1
    }

    fn staging(&mut self, ring: Ring, bytes: usize) -> Span {
        let taken = self.take(Buffer::Host(HostSlot::Staging { ring, slot: 0 }));
        let slot = taken % self.layout.ring(ring).slots;
        self.layout.location(HostSlot::Staging { ring, slot }).front(bytes)
    }

    /// A place in RAM for what lives at `location`: that itself, or a slot of `ring`.
    fn room(&mut self, location: &Span, ring: Ring) -> Span {
        if location.on_disk() { self.staging(ring, location.bytes.len()) } else { location.clone() }
    }

    /// The same, with its contents.
    fn load(&mut self, location: &Span, ring: Ring, route: Route) -> Span {
        let to = self.room(location, ring);
        if location.on_disk() {
            self.push(Lane::Read(route), Action::Copy { from: location.clone(), to: to.clone() });
        }
        to
    }

    /// Takes what is in a [`Dispatcher::room`] location.
    fn store(&mut self, from: Span, location: Span, route: Route) {
        if location.on_disk() {
            self.push(Lane::Write(route), Action::Copy { from, to: location });
        }
    }

    fn push(&mut self, lane: Lane, action: Action) {
        let mut after = self.hazards.unmet(lane, &action);
        if let Lane::Worker(worker, StreamKind::WeightsUp) | Lane::Read(Route::Weights(worker)) =
            lane
            && self.prefetch == Prefetch::Off
        {
            after.extend(self.last_pass(worker));
        }
        if lane == Lane::Feed {
            after.extend(self.embed_after.take());
        }
        after.iter().for_each(|&earlier| self.hazards.wait(lane, earlier));
        let id = self.hazards.next(lane);
        self.hazards.append(lane, &action);
        self.tasks.push(Task { id, action, after });
    }

    fn plan(&mut self) -> TaskGraph {
        let tasks = std::mem::take(&mut self.tasks);
        TaskGraph {
            step: self.step,
            purpose: self.purpose,
            micro_batches: self.micro_batches,
            tasks,
        }
    }
}

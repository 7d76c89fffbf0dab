//! Each of the host's buffers: its size, and whether it lives in RAM or on disk.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashSet;

use crate::tiers::RingSize;
use crate::{
    Buffer, Chunk, HostSlot, Lane, Layout, Owner, Ring, Route, Span, StateClass, StreamKind,
    TierBytes, WeightKind,
};

impl Layout {
    /// The blocks in a whole chunk.
    pub fn chunk_blocks(&self) -> usize {
        self.shares.chunk
    }

    /// An owner's chunks of one kind.
    pub fn chunks(
        &self,
        kind: WeightKind,
        owner: Owner,
    ) -> impl DoubleEndedIterator<Item = Chunk> + use<> {
        let count = self.costs.blocks(kind, owner).div_ceil(self.shares.chunk);
        (0..count).map(move |index| Chunk { owner, index })
    }

    /// Every chunk of one kind, in the order that a step needs them.
    pub fn all_chunks(&self, kind: WeightKind) -> impl Iterator<Item = Chunk> {
        self.costs.in_order_of_need().flat_map(move |owner| self.chunks(kind, owner))
    }

    /// Every chunk that the host looks rows up in.
    pub(crate) fn table_chunks(&self) -> impl Iterator<Item = (WeightKind, Chunk)> {
        let chunks = |(kind, owner)| self.chunks(kind, owner).map(move |chunk| (kind, chunk));
        self.costs.table_weights().flat_map(chunks)
    }

    /// A chunk's place in its unit, where a block counts for `size`.
    pub fn extent(
        &self,
        kind: WeightKind,
        Chunk { owner, index }: Chunk,
        size: usize,
    ) -> Range<usize> {
        let end = self.costs.blocks(kind, owner).min((index + 1) * self.shares.chunk);
        index * self.shares.chunk * size..end * size
    }

    /// The bytes of its unit's weights that a chunk has.
    pub fn weights_extent(&self, kind: WeightKind, chunk: Chunk) -> Range<usize> {
        let plain = self.costs.plain_blocks(kind, chunk.owner);
        let block = self.costs.block;
        let byte =
            |at: usize| at.min(plain) * block.weights + at.saturating_sub(plain) * block.packed;
        let blocks = self.extent(kind, chunk, 1);
        byte(blocks.start)..byte(blocks.end)
    }

    /// The bytes that a copy from or to the disk moves there.
    pub fn disk_bytes(&self, span: &Span) -> usize {
        match (span.buffer, self.costs.block.stored) {
            (Buffer::Disk(HostSlot::Frozen { chunk }), Some(stored)) => {
                let blocks = self.extent(WeightKind::Frozen, chunk, 1);
                let plain = self
                    .costs
                    .plain_blocks(WeightKind::Frozen, chunk.owner)
                    .clamp(blocks.start, blocks.end);
                (plain - blocks.start) * stored.bytes + (blocks.end - plain) * stored.packed
            }
            _ => span.bytes.len(),
        }
    }

    /// All of a buffer, where it lives.
    pub fn location(&self, buffer: HostSlot) -> Span {
        let block = self.costs.block;
        let largest = self.costs.largest;
        let trained = |chunk, size| self.extent(WeightKind::Trained, chunk, size).len();
        let bytes = match buffer {
            HostSlot::Frozen { chunk } => self.weights_extent(WeightKind::Frozen, chunk).len(),
            HostSlot::Trained { chunk, .. } | HostSlot::Reference { chunk } => {
                self.weights_extent(WeightKind::Trained, chunk).len()
            }
            HostSlot::Sum { chunk, .. } => trained(chunk, block.sum),
            HostSlot::State { chunk } => trained(chunk, block.state),
            HostSlot::Batch { .. } => largest.batch,
            HostSlot::Kept { place, .. } => self.kept_bytes[place],
            HostSlot::Transit { .. } => largest.activation,
            HostSlot::Losses { .. } => largest.losses,
            HostSlot::Logits { .. } => self.costs.decoding.logits,
            HostSlot::Staging { ring, .. } => self.ring(ring).slot_bytes,
        };
        let tier = if self.on_disk.contains(&buffer) { Buffer::Disk } else { Buffer::Host };
        Span { buffer: tier(buffer), bytes: 0..bytes }
    }

    /// Every buffer of the host's, whole.
    pub fn locations(&self) -> Vec<Span> {
        let state = StateClass::ALL.into_iter().flat_map(|class| self.groups(class)).flatten();
        let seats = (0..self.demand.seats).flat_map(|seat| {
            let first = (self.demand.kept > 0).then_some(HostSlot::Kept { seat, place: 0 });
            [HostSlot::Batch { seat }, HostSlot::Losses { seat }, HostSlot::Transit { seat }]
                .into_iter()
                .chain(first)
        });
        let staging = self.shares.rings.iter().flat_map(|&RingSize { ring, slots, .. }| {
            (0..slots).map(move |slot| HostSlot::Staging { ring, slot })
        });
        let logits = (0..self.workers()).map(|group| HostSlot::Logits { group });
        let all = state.chain(seats).chain(staging).chain(logits);
        all.map(|buffer| self.location(buffer)).filter(|span| !span.bytes.is_empty()).collect()
    }

    /// A class's bytes in RAM, and on disk.
    pub fn placed(&self, class: StateClass) -> TierBytes {
        let locations =
            self.groups(class).into_iter().flatten().map(|buffer| self.location(buffer));
        locations.fold(TierBytes::default(), |mut bytes, location| {
            let tier = if location.on_disk() { &mut bytes.on_disk } else { &mut bytes.in_ram };
            *tier += location.bytes.len();
            bytes
        })
    }

    /// All that the host holds in RAM.
    pub fn ram_bytes(&self) -> usize {
        let locations = self.locations().into_iter().filter(|location| !location.on_disk());
        locations.map(|location| location.bytes.len()).sum::<usize>() + self.shares.loose
    }

    /// The lanes that its plans use.
    pub fn lanes(&self) -> BTreeSet<Lane> {
        let streams = (0..self.workers()).flat_map(|w| StreamKind::ALL.map(|s| Lane::Worker(w, s)));
        let disk = self.shares.rings.iter().flat_map(|&RingSize { ring, .. }| match ring {
            Ring::Gradients(_) => vec![],
            Ring::Weights(worker) => vec![Lane::Read(Route::Weights(worker))],
            Ring::Spilled(worker) => vec![Lane::Write(Route::Activations(worker))],
            Ring::Restored(worker) => vec![Lane::Read(Route::Activations(worker))],
            Ring::Sums => vec![Lane::Read(Route::Sums), Lane::Write(Route::Sums)],
            Ring::UpdateSums | Ring::UpdateWeights | Ring::UpdateState => {
                vec![Lane::Read(Route::Updates), Lane::Write(Route::Updates)]
            }
        });
        [Lane::Feed, Lane::Reduce, Lane::Update].into_iter().chain(streams).chain(disk).collect()
    }

    /// How many slots a ring has, and the bytes of each.
    pub(crate) fn ring(&self, ring: Ring) -> RingSize {
        let found = self.shares.rings.iter().find(|size| size.ring == ring);
        found.copied().unwrap_or(RingSize { ring, slots: 0, slot_bytes: 0 })
    }

    /// What each class's share of RAM leaves out. That is spread evenly, to keep the disk steady.
    /// Weights that workers cache are read only once, so they get RAM last.
    pub(crate) fn overflow(&self) -> HashSet<HostSlot> {
        let streamed: Vec<_> =
            (0..self.costs.units.len()).map(|unit| self.is_streamed(unit)).collect();
        let is_cached = |group: &Vec<_>| matches!(group[0], HostSlot::Frozen { chunk } if chunk.owner.unit().is_some_and(|unit| !streamed[unit]));
        let bytes = |group: &Vec<_>| (group.len() * self.location(group[0]).bytes.len()) as u128;
        let mut on_disk = HashSet::default();
        for (class, share) in StateClass::ALL.into_iter().zip(self.shares.classes) {
            if share.on_disk == 0 {
                continue;
            }
            let (last, first): (Vec<_>, Vec<_>) =
                self.groups(class).into_iter().partition(is_cached);
            let mut room = share.in_ram as u128;
            for groups in [first, last] {
                let all = groups.iter().map(bytes).sum::<u128>();
                let mut seen = 0;
                let mut held = 0;
                for group in groups {
                    seen += bytes(&group);
                    if (held + bytes(&group)) * all <= seen * room {
                        held += bytes(&group);
                    } else {
                        on_disk.extend(group);
                    }
                }
                room -= held;
            }
        }
        on_disk
    }

    /// The same layout with chunks so much larger that there are about `most` at most. Its plans move
    /// the same bytes in fewer tasks, so they are quicker to simulate; but it may not fit its budgets.
    pub fn coarsened(&self, most: usize) -> Self {
        let chunks =
            self.all_chunks(WeightKind::Frozen).chain(self.all_chunks(WeightKind::Trained)).count();
        let factor = chunks.div_ceil(most).next_power_of_two();
        let mut coarse = self.clone();
        if factor > 1 {
            coarse.shares = self.shares.coarser(factor);
            coarse.arenas.iter_mut().for_each(|arena| arena.sizes.narrowed *= factor);
            coarse.on_disk.clear();
            coarse.on_disk = coarse.overflow();
        }
        coarse
    }

    /// A class's buffers, in groups of equal ones that share a tier.
    fn groups(&self, class: StateClass) -> Vec<Vec<HostSlot>> {
        let copies = |buffer: fn(Chunk, usize) -> HostSlot, count| {
            let group = |chunk| (0..count).map(|copy| buffer(chunk, copy)).collect();
            self.all_chunks(WeightKind::Trained).map(group).collect()
        };
        let frozen = |is_embedding: bool| {
            let owners = Owner::all(self.costs.units.len())
                .filter(|it| (*it == Owner::Embedding) == is_embedding);
            let chunks = owners.flat_map(|owner| self.chunks(WeightKind::Frozen, owner));
            chunks.map(|chunk| vec![HostSlot::Frozen { chunk }]).collect()
        };
        let versions = self.update.copies();
        match class {
            StateClass::Trained => {
                let group = |chunk| {
                    let keeps_reference = self.costs.decoding.keeps_reference;
                    let reference = keeps_reference.then_some(HostSlot::Reference { chunk });
                    let live = (0..versions).map(|copy| HostSlot::Trained { chunk, copy });
                    live.chain(reference).collect()
                };
                self.all_chunks(WeightKind::Trained).map(group).collect()
            }
            StateClass::Sums => copies(|chunk, copy| HostSlot::Sum { chunk, copy }, versions),
            StateClass::State => copies(|chunk, _| HostSlot::State { chunk }, 1),
            StateClass::Kept => {
                let seats = || 0..self.demand.kept_seats;
                let group = |place| seats().map(|seat| HostSlot::Kept { seat, place }).collect();
                (1..self.demand.kept).map(group).collect()
            }
            StateClass::Frozen => frozen(false),
            StateClass::Table => frozen(true),
        }
    }
}

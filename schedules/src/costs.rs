//! What the planner is told about a model.

use std::ops::{Index, IndexMut, Range};

/// One unit: its arithmetic on a typical micro-batch, and its bytes, aligned, on the largest.
#[derive(Clone, Debug, Default)]
pub struct UnitCost {
    /// Arithmetic of the forward pass.
    pub forward_flops: f64,
    /// Arithmetic of the backward pass, without recompute.
    pub backward_flops: f64,
    /// The part of the forward pass that only makes the output. A recompute that ends here skips it.
    pub output_flops: f64,
    /// The part that only makes the saved attention output. A recompute that has the saved attention output skips it.
    pub attention_flops: f64,
    /// A small part of what is saved that is dear to compute again: attention's output.
    pub attention_output: usize,
    /// How many of the last blocks of each [`WeightKind`] of weights are packed.
    pub packed: PerWeightKind<usize>,
    /// Its packed weights as GEMMs read them, if a turn unpacks them once for all its passes.
    pub unpacked: usize,
    /// The arithmetic that would take as long as that unpacking.
    pub unpacking_flops: f64,
    /// Weights that never change: whole blocks.
    pub frozen: usize,
    /// Weights that are trained, in the compute type: whole blocks.
    pub trained: usize,
    /// Their gradients, in f32.
    pub gradients: usize,
    /// What the forward pass keeps for the backward pass.
    pub saved: usize,
    /// What either pass needs only while it runs.
    pub scratch: usize,
}

/// A chain of units whose last one gives the loss.
#[derive(Clone, Debug)]
pub struct Costs {
    /// In forward order.
    pub units: Vec<UnitCost>,
    /// What the host looks the first unit's input up in.
    pub tables: HostTables,
    /// How much of an activation crosses into each unit.
    pub borders: Borders,
    /// The largest micro-batch.
    pub largest: Payload,
    /// What weights take, in each of their forms.
    pub block: Block,
    /// What generating text takes besides.
    pub decoding: DecodingRoom,
}

/// The buffers of a model that generates text. By default there are none.
#[derive(Clone, Copy, Debug, Default)]
pub struct DecodingRoom {
    /// The bytes of KV caches and recurrent states on each worker.
    pub caches: usize,
    /// The bytes of one step's logits, on each worker and for each on the host.
    pub logits: usize,
    /// Whether the host also keeps the trained weights as they began, to score text against.
    pub keeps_reference: bool,
}

/// The width of each border between units. A border's tensors are the front of an activation, which has
/// room for the widest. By default all are alike.
#[derive(Clone, Debug, Default)]
pub struct Borders {
    widths: Vec<usize>,
    widest: usize,
}

impl Borders {
    /// From the width of each unit's input.
    pub fn new(widths: Vec<usize>) -> Self {
        Self { widest: widths.iter().copied().max().unwrap_or(0), widths }
    }

    /// How many of an activation's `bytes` cross into `unit`, or back out of it as their gradient.
    pub fn crossing(&self, bytes: usize, unit: usize) -> usize {
        self.widths.get(unit).map_or(bytes, |width| (bytes * width).div_ceil(self.widest))
    }
}

/// The bytes of a small, fixed number of weights.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// In the compute type.
    pub weights: usize,
    /// The same, if they are packed.
    pub packed: usize,
    /// Their gradients in f32, as workers and the host sum them.
    pub sum: usize,
    /// Their gradients as they cross the link.
    pub sent: usize,
    /// Their optimizer state.
    pub state: usize,
    /// Frozen ones, as the checkpoint's files have them, if they can be read from there.
    pub stored: Option<Stored>,
}

/// A block of frozen weights in the checkpoint's files.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// Its size there.
    pub bytes: usize,
    /// The same, of one that is packed in memory.
    pub packed: usize,
    /// The bytes a second that a worker's lane can make of them: infinite if they need no converting.
    pub conversion: f64,
}

impl Block {
    /// The bytes that adding a round's gradients to their sum reads and writes.
    pub fn summed(self) -> usize {
        self.sent + 2 * self.sum
    }

    /// The bytes that an update reads and writes.
    pub fn updated(self) -> usize {
        self.sum + 2 * (self.weights + self.state)
    }
}

/// The tables that the host looks each token up in: the embedding, and any that feed later units.
/// Their rows cross into the first unit, and from there as far as [`Borders`] says.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostTables {
    /// The bytes of those that never change.
    pub frozen: usize,
    /// The bytes of those that are trained, and that only the host holds.
    pub trained: usize,
    /// One more, if it is also the LM head.
    pub tied: Option<TiedTable>,
}

/// A table that is among the weights of the last units. If it is trained, both its gradients go to one sum.
#[derive(Clone, Copy, Debug)]
pub struct TiedTable {
    /// Which of their weights it is among.
    pub kind: WeightKind,
    /// How many units have a part of it.
    pub units: usize,
}

/// What travels with one micro-batch. None of the sizes is zero.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    /// Bytes that pass from one unit to the next, at the widest border.
    pub activation: usize,
    /// Bytes that describe the micro-batch to every unit, such as positions and labels.
    pub batch: usize,
    /// Bytes of its losses.
    pub losses: usize,
}

/// Whose weights these are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    /// A unit, by its place in the chain.
    Unit(usize),
    /// The [`HostTables`] that are no unit's weights.
    Embedding,
}

impl Owner {
    /// Each of so many `units`, and then the embedding.
    pub fn all(units: usize) -> impl DoubleEndedIterator<Item = Self> + Clone {
        (0..units).map(Self::Unit).chain([Self::Embedding])
    }

    /// Its place in the chain, if it is a unit.
    pub fn unit(self) -> Option<usize> {
        match self {
            Self::Unit(unit) => Some(unit),
            Self::Embedding => None,
        }
    }
}

/// The two kinds of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum WeightKind {
    Frozen,
    Trained,
}

/// A value for each [`WeightKind`], by which it can be indexed.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerWeightKind<T> {
    /// Of the frozen weights.
    pub frozen: T,
    /// Of the trained ones.
    pub trained: T,
}

impl<T> PerWeightKind<T> {
    /// Asks `value` for the frozen weights, and then for the trained ones.
    pub fn from_fn(mut value: impl FnMut(WeightKind) -> T) -> Self {
        Self { frozen: value(WeightKind::Frozen), trained: value(WeightKind::Trained) }
    }
}

impl<T> Index<WeightKind> for PerWeightKind<T> {
    type Output = T;

    fn index(&self, kind: WeightKind) -> &T {
        match kind {
            WeightKind::Frozen => &self.frozen,
            WeightKind::Trained => &self.trained,
        }
    }
}

impl<T> IndexMut<WeightKind> for PerWeightKind<T> {
    fn index_mut(&mut self, kind: WeightKind) -> &mut T {
        match kind {
            WeightKind::Frozen => &mut self.frozen,
            WeightKind::Trained => &mut self.trained,
        }
    }
}

impl Costs {
    /// The unit that gives the loss.
    pub fn head(&self) -> usize {
        self.units.len() - 1
    }

    /// Whether some `units` reach to the loss.
    pub(crate) fn ends_with_head(&self, units: &Range<usize>) -> bool {
        units.contains(&self.head())
    }

    /// Whose buffers hold the tables.
    pub(crate) fn table_weights(
        &self,
    ) -> impl DoubleEndedIterator<Item = (WeightKind, Owner)> + use<> {
        let HostTables { frozen, trained, tied } = self.tables;
        let kind = tied.map_or(WeightKind::Frozen, |tied| tied.kind);
        let tied = self.tied_units(kind).map(move |unit| (kind, Owner::Unit(unit)));
        let trained = (trained > 0).then_some((WeightKind::Trained, Owner::Embedding));
        let frozen = (frozen > 0).then_some((WeightKind::Frozen, Owner::Embedding));
        tied.chain(trained).chain(frozen)
    }

    /// The units whose weights of this kind are also a table.
    pub fn tied_units(&self, kind: WeightKind) -> Range<usize> {
        let tied = self.tables.tied.filter(|tied| tied.kind == kind);
        self.units.len() - tied.map_or(0, |tied| tied.units)..self.units.len()
    }

    /// Whose buffers hold those that are trained.
    pub(crate) fn trained_table_owners(&self) -> impl Iterator<Item = Owner> + use<> {
        self.table_weights()
            .filter(|(kind, _)| *kind == WeightKind::Trained)
            .map(|(_, owner)| owner)
    }

    /// Whether `owner` is a unit whose trained weights are also a table.
    pub fn is_tied(&self, owner: Owner) -> bool {
        owner.unit().is_some_and(|unit| self.tied_units(WeightKind::Trained).contains(&unit))
    }

    /// How many bytes of one kind an owner has.
    pub(crate) fn bytes(&self, kind: WeightKind, owner: Owner) -> usize {
        match (kind, owner) {
            (WeightKind::Frozen, Owner::Unit(unit)) => self.units[unit].frozen,
            (WeightKind::Trained, Owner::Unit(unit)) => self.units[unit].trained,
            (WeightKind::Frozen, Owner::Embedding) => self.tables.frozen,
            (WeightKind::Trained, Owner::Embedding) => self.tables.trained,
        }
    }

    /// How many blocks those are.
    pub(crate) fn blocks(&self, kind: WeightKind, owner: Owner) -> usize {
        self.plain_blocks(kind, owner) + self.packed_blocks(kind, owner)
    }

    /// How many of them come before the packed ones.
    pub(crate) fn plain_blocks(&self, kind: WeightKind, owner: Owner) -> usize {
        (self.bytes(kind, owner) - self.packed_blocks(kind, owner) * self.block.packed)
            / self.block.weights
    }

    fn packed_blocks(&self, kind: WeightKind, owner: Owner) -> usize {
        owner.unit().map_or(0, |unit| self.units[unit].packed[kind])
    }

    /// Every owner that may have weights, in the order that a step needs them.
    pub(crate) fn in_order_of_need(&self) -> impl DoubleEndedIterator<Item = Owner> + use<> {
        let tied = self.tied_units(WeightKind::Trained);
        let others = (0..tied.start).map(Owner::Unit);
        tied.map(Owner::Unit).chain([Owner::Embedding]).chain(others)
    }

    pub(crate) fn sum(&self, units: &Range<usize>, size: impl Fn(&UnitCost) -> usize) -> usize {
        self.units[units.clone()].iter().map(size).sum()
    }
}

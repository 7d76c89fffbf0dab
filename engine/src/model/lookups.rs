//! The tables that the host looks each token up in: the embedding, and any that a unit asks for.

use std::collections::HashMap;
use std::ops::Range;

use rpipe_devices::DType;
use rpipe_schedules::{Owner, WeightKind};

use crate::adapters::lora::{Method, Tables};
use crate::arch::{Architecture, Embedding};
use crate::border::{ActivationLayout, Crossing, TokenTable};
use crate::tensors::{Piece, Tensor};
use crate::units::build::Build;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;

/// A table with a row for each token of the vocabulary.
pub(crate) struct TableLookup {
    /// The tensor's name in the model's files.
    pub table: String,
    pub width: usize,
    pub settings: Embedding,
    kind: WeightKind,
    /// In the order of their rows. There are several where it is an LM head in tiles.
    pub holders: Vec<RowHolder>,
    /// How many values of each token come before its rows, in an activation.
    column: usize,
    trained_rows: Option<TrainedRows>,
}

/// An adapter's rows for some tokens, which are looked up in place of a frozen table's.
struct TrainedRows {
    holder: RowHolder,
    row_of_id: HashMap<u32, usize>,
}

/// Where one token's row is.
pub(crate) struct RowPlace {
    pub kind: WeightKind,
    pub owner: Owner,
    /// Its elements in that buffer.
    pub elements: Range<usize>,
}

/// A buffer that has some of a table's rows.
pub(crate) struct RowHolder {
    pub owner: Owner,
    /// The table's elements that it has, and where among its own they start.
    elements: Range<usize>,
    start: usize,
}

impl RowHolder {
    fn of(owner: Owner, tensor: &Tensor) -> Self {
        let elements = tensor.skipped..tensor.skipped + tensor.elements.len();
        Self { owner, elements, start: tensor.elements.start }
    }
}

/// The kind of the one tensor that is both the embedding and the LM head, if they are one.
pub(super) fn tied_kind(arch: &Architecture, method: &Method) -> Option<WeightKind> {
    match method.tables() {
        _ if !arch.head.is_tied => None,
        Tables { embedding: true, head: true, tied: true } => Some(WeightKind::Trained),
        _ if method.token_rows().is_some() => None,
        Tables { embedding: false, head: false, .. } => Some(WeightKind::Frozen),
        _ => None,
    }
}

impl TableLookup {
    /// The embedding, and each table that a unit asks for. Those that no unit holds join `host_tables`.
    pub(super) fn all(
        build: &Build,
        units: &[Box<dyn Unit>],
        activation: ActivationLayout,
        host_tables: &mut UnitWeights,
    ) -> Vec<Self> {
        let Build { arch, method, precision, .. } = *build;
        let mut add = |TokenTable { name: table, settings }, width, is_trained| {
            let buffer = host_tables.buffer(is_trained);
            buffer.stack([(table.as_str().into(), arch.vocabulary)], width);
            let tensor = buffer.list.last();
            Self {
                table,
                width,
                settings,
                kind: if is_trained { WeightKind::Trained } else { WeightKind::Frozen },
                holders: Vec::from_iter(tensor.map(|it| RowHolder::of(Owner::Embedding, it))),
                column: 0,
                trained_rows: None,
            }
        };
        let table = String::from(arch.names.embedding);
        let settings = arch.embedding;
        let mut all = vec![match tied_kind(arch, method) {
            Some(kind) => {
                let holders = holders_of(arch.names.head, units);
                Self {
                    table,
                    width: arch.hidden,
                    settings,
                    kind,
                    holders,
                    column: 0,
                    trained_rows: None,
                }
            }
            None => {
                add(TokenTable { name: table, settings }, arch.hidden, method.tables().embedding)
            }
        }];
        for Crossing { tensor, width, table } in units.iter().flat_map(|unit| unit.takes()) {
            let Some(table) = table else { continue };
            let column = activation.start_of(tensor);
            match all.iter().find(|it| it.column == column) {
                Some(other) => {
                    assert_eq!(other.table, table.name, "each table needs its own `Carried`")
                }
                None => all.push(Self { column, ..add(table, width, method.is_full()) }),
            }
        }
        all[0].trained_rows = TrainedRows::of(build, units, host_tables);
        for Self { settings, .. } in all.iter_mut().filter(|it| it.settings.rounds_scale) {
            settings.scale = precision.dtype().rounded(settings.scale);
        }
        all
    }

    /// Whether any of its rows is trained.
    pub fn is_trained(&self) -> bool {
        self.kind == WeightKind::Trained || self.trained_rows.is_some()
    }

    pub fn row(&self, id: u32) -> RowPlace {
        if let Some(TrainedRows { holder, row_of_id }) = &self.trained_rows
            && let Some(row) = row_of_id.get(&id)
        {
            let start = holder.start + row * self.width;
            let elements = start..start + self.width;
            return RowPlace { kind: WeightKind::Trained, owner: holder.owner, elements };
        }
        let first = id as usize * self.width;
        let holder = &self.holders[self.holders.partition_point(|it| it.elements.end <= first)];
        let start = holder.start + first - holder.elements.start;
        RowPlace { kind: self.kind, owner: holder.owner, elements: start..start + self.width }
    }

    /// The rows of `ids` as the model's files have them, one after another.
    pub fn pieces(&self, ids: &[u32]) -> Vec<Piece<'_>> {
        let piece = |(row, &id): (usize, &u32)| {
            let first = id as usize * self.width;
            Piece::of(&self.table, first..first + self.width, row * self.width)
        };
        ids.iter().enumerate().map(piece).collect()
    }

    /// The bytes that its rows have in an activation of so many tokens, or in its gradient.
    pub fn place(&self, tokens: usize, dtype: DType) -> Range<usize> {
        let bytes = |columns| tokens * columns * dtype.size();
        bytes(self.column)..bytes(self.column + self.width)
    }

    /// Turns rows of the table into a unit's input.
    pub fn scale(&self, rows: &mut [u8], dtype: DType) {
        let scale = self.settings.scale;
        if scale != 1.0 {
            let values = Vec::from_iter(dtype.decode(rows).into_iter().map(|value| scale * value));
            dtype.encode(&values, rows);
        }
    }
}

impl TrainedRows {
    /// Those of the embedding. Unless the LM head has them, they join `host_tables`.
    fn of(build: &Build, units: &[Box<dyn Unit>], host_tables: &mut UnitWeights) -> Option<Self> {
        let Build { arch, method, .. } = *build;
        let rows = method.token_rows()?;
        let name = rows.tensor_of(arch, arch.names.embedding)?;
        let holder = holders_of(&name, units).pop().or_else(|| {
            host_tables.trained.stack([(name.into(), rows.ids.len())], arch.hidden);
            Some(RowHolder::of(Owner::Embedding, host_tables.trained.list.last()?))
        })?;
        Some(Self { holder, row_of_id: rows.ids.iter().copied().zip(0..).collect() })
    }
}

fn holders_of(name: &str, units: &[Box<dyn Unit>]) -> Vec<RowHolder> {
    let holder = |(index, unit): (usize, &dyn Unit)| {
        let UnitWeights { frozen, trained, .. } = unit.weights();
        let tensor = frozen.list.iter().chain(&trained.list).find(|tensor| tensor.name == name)?;
        Some(RowHolder::of(Owner::Unit(index), tensor))
    };
    units.iter().map(Box::as_ref).enumerate().filter_map(holder).collect()
}

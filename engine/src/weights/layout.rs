//! How a checkpoint's files differ from the model in memory. Reading undoes that, and saving redoes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use memmap2::Mmap;
use safetensors::Dtype;

use super::carried::CarriedTensor;
use super::encoding::{FP8_SCALES, NF4_STATE, StoredTensor};
use crate::arch::Architecture;
use crate::arch::names::{StoredEnd, TensorNames};
use crate::arch::prefixes::Renaming;
use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct FileLayout {
    /// From the model's names to the files'.
    renaming: Option<Renaming>,
    /// Likewise, for the ends of names.
    ends: Vec<StoredEnd>,
    /// The stacked experts whose matrices are transposed, by the model's names.
    transposed: BTreeSet<String>,
    /// With the hashes of any n-gram tables.
    pub(super) carried: Vec<CarriedTensor>,
    /// Those tables, which a trained model has as they were.
    pub(super) tables: Vec<CarriedTensor>,
}

type StoredTensors = BTreeMap<String, StoredTensor>;

impl FileLayout {
    /// Takes the carried tensors out of `tensors`, and gives the rest the names and shapes of `arch`.
    pub(super) fn undo(
        arch: &Architecture,
        tensors: &mut StoredTensors,
        files: &[(PathBuf, Mmap)],
    ) -> Self {
        let carry = |(name, stored): (String, StoredTensor)| CarriedTensor {
            name,
            path: files[stored.file].0.clone(),
            stored,
        };
        let mut carried = Vec::from_iter(
            tensors.extract_if(.., |name, _| arch.names.is_carried(name)).map(carry),
        );
        let copies = |is_wanted: fn(&TensorNames, &str) -> bool| {
            let wanted = tensors.iter().filter(move |(name, _)| is_wanted(&arch.names, name));
            wanted.map(|(name, stored)| carry((name.clone(), stored.clone())))
        };
        carried.extend(copies(TensorNames::is_of_ngram_hash));
        let tables = copies(TensorNames::is_of_ngram_table).collect();
        let renaming = arch.names.renaming(tensors.keys().map(String::as_str));
        if let Some(renaming) = renaming {
            rename_all(tensors, |name| renaming.apply(name));
        }
        let mut ends = arch.names.stored_ends.to_vec();
        ends.retain(|end| tensors.keys().any(|name| name.ends_with(end.stored)));
        for end in &ends {
            rename_all(tensors, |name| with_end(name, end.stored, end.own));
        }
        let transposed = transpose_experts(arch, tensors);
        Self { renaming: renaming.map(Renaming::reversed), ends, transposed, carried, tables }
    }

    /// What the files call one of the model's tensors.
    pub(super) fn stored_name(&self, name: &str) -> String {
        let name = self.renaming.map_or_else(|| name.into(), |renaming| renaming.apply(name));
        self.ends.iter().fold(name, |name, end| with_end(&name, end.own, end.stored))
    }

    pub(super) fn is_transposed(&self, name: &str) -> bool {
        self.transposed.contains(name)
    }

    /// Refuses to save a whole model, whose config says that nothing is quantised, with a carried tensor that is.
    pub fn check_unquantized(&self, cure: &str) -> Result<()> {
        let is_scale = |name: &&String| name.ends_with(FP8_SCALES) || name.ends_with(NF4_STATE);
        let Some(name) = self.carried.iter().map(|it| &it.name).find(is_scale) else {
            return Ok(());
        };
        let problem = format!(
            "the model is quantised outside its text model too, as {name} shows, and rpipe can only copy such tensors"
        );
        Err(Error::setup(problem, cure))
    }

    /// The same with an n-gram table that is, where it would be copied too.
    pub fn check_tables_unquantized(&self, cure: &str) -> Result<()> {
        match self.tables.iter().find(|it| it.stored.dtype == Dtype::F8_E4M3) {
            Some(CarriedTensor { name, .. }) => Err(Error::setup(
                format!("{name} is quantised, and full fine-tuning can only copy an n-gram table"),
                cure,
            )),
            None => Ok(()),
        }
    }

    /// That of all n-gram tables.
    pub fn table_bytes(&self) -> usize {
        self.tables.iter().map(|table| table.stored.bytes.len()).sum()
    }

    /// The size of each carried tensor.
    pub fn carried_bytes(&self) -> impl Iterator<Item = usize> {
        self.carried.iter().map(|carried| carried.stored.bytes.len())
    }
}

/// `name`, ending in `new` if it ends in `old`.
fn with_end(name: &str, old: &str, new: &str) -> String {
    name.strip_suffix(old).map_or_else(|| name.into(), |front| format!("{front}{new}"))
}

/// A tensor whose new name is taken keeps its old one, and so is later refused as unused.
pub(crate) fn rename_all(tensors: &mut StoredTensors, rename: impl Fn(&str) -> String) {
    for old in Vec::from_iter(tensors.keys().cloned()) {
        let new = rename(&old);
        if !tensors.contains_key(&new)
            && let Some(stored) = tensors.remove(&old)
        {
            tensors.insert(new, stored);
        }
    }
}

/// Marks the stacked experts that are stored transposed, with their scales, and returns their names.
/// As in transformers, the shape tells, so a square matrix is taken as it is.
fn transpose_experts(arch: &Architecture, tensors: &mut StoredTensors) -> BTreeSet<String> {
    let names = &arch.names.experts;
    let mut transposed = BTreeSet::new();
    let Some(mixture) = arch.mixture().filter(|_| names.may_be_stored_transposed) else {
        return transposed;
    };
    let projections = [
        (names.stacked_gate_up, 2 * mixture.inner, arch.hidden),
        (names.stacked_down, arch.hidden, mixture.inner),
    ];
    for layer in 0..arch.layers.len() {
        for (projection, outputs, inputs) in projections {
            let name = format!("{}.{}.{projection}", arch.names.layer(layer), names.stacked);
            let shape = [mixture.experts, inputs, outputs];
            if inputs == outputs || tensors.get(&name).is_none_or(|it| it.shape != shape) {
                continue;
            }
            for name in [&name, &format!("{name}{FP8_SCALES}")] {
                if let Some(stored) = tensors.get_mut(name).filter(|it| it.shape.len() == 3) {
                    stored.shape.swap(1, 2);
                    stored.is_transposed = true;
                }
            }
            transposed.insert(name);
        }
    }
    transposed
}

//! What files call a model's tensors, and whether given files hold just those.

use std::path::Path;

use rpipe_schedules::{Owner, WeightKind};

use super::Model;
use crate::adapters::files::Adapter;
use crate::adapters::lora::{self, AdapterTensor};
use crate::arch::Architecture;
use crate::error::Result;
use crate::families::names::foreign_layout;
use crate::tensors::Tensor;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::ngram_tables::NgramTables;
use crate::weights::source::Weights;

/// The cure for a checkpoint of an app's own layers that does not fit.
pub const RESUME_AS_SAVED: &str = "resume with the layers and the settings that it was saved with";

impl Model {
    /// Each trained tensor with its owner, under every name that it is saved by. A shared table is the
    /// embedding to transformers, and PEFT wants it under both names.
    pub(crate) fn saved_tensors(&self) -> Vec<(Owner, Tensor)> {
        let mut saved = Vec::new();
        for owner in self.owners() {
            for tensor in &self.tensors(WeightKind::Trained, owner).list {
                let names = self.saved_names(&tensor.name);
                saved.extend(
                    names.into_iter().map(|name| (owner, Tensor { name, ..tensor.clone() })),
                );
            }
        }
        saved
    }

    /// The bytes that a result or a checkpoint copies from the model in `folder`, such as its vision
    /// tower's. They count as none while that folder lacks its weights.
    pub fn carried_bytes(&self, folder: &Path) -> u64 {
        let arch = self.architecture.as_ref();
        let carries = self.is_full() && arch.is_some_and(|it| !it.names.carried.is_empty());
        let files = carries.then(|| Checkpoint::open_as(folder, arch).ok()).flatten();
        files.map_or(0, |files| {
            (files.layout.carried_bytes().sum::<usize>() + files.layout.table_bytes()) as u64
        })
    }

    fn saved_names(&self, tensor: &str) -> Vec<String> {
        let Some(names) = self.names().filter(|names| names.is_table(tensor)) else {
            return vec![tensor.into()];
        };
        match (self.lora(), self.shares_table()) {
            (Some(_), true) => [names.head, names.embedding].map(lora::whole_name).into(),
            (Some(_), false) => vec![lora::whole_name(tensor)],
            (None, true) => vec![names.embedding.into()],
            (None, false) => vec![tensor.into()],
        }
    }

    /// Refuses weights, or an adapter to start from, that do not fit the model.
    pub fn check(&self, weights: &Weights, start: Option<&Adapter>) -> Result<()> {
        if let Weights::Checkpoint(checkpoint) = weights {
            self.check_base(checkpoint)?;
            if self.is_full() {
                let cure = "set model.path to the unquantised model, or train an adapter";
                checkpoint.layout.check_unquantized(cure)?;
                checkpoint.layout.check_tables_unquantized(cure)?;
            }
        }
        let Some(start @ Adapter { tensors, .. }) = start else { return Ok(()) };
        let names = &self.architecture().names;
        // A table that the adapter lacks starts as the model's own.
        let is_needed = |name: &str| !names.is_table(lora::own_name(name)) || tensors.holds(name);
        let saved = self.saved_tensors();
        let wanted = saved.iter().map(|(_, tensor)| tensor).filter(|it| is_needed(&it.name));
        let help = "set lora.from to a plain LoRA adapter that was trained on this model";
        let shape = vec![self.architecture().vocabulary, self.architecture().hidden];
        let head = Tensor::alone(&lora::whole_name(names.head), shape);
        tensors.check(wanted.chain(tensors.holds(&head.name).then_some(&head)), |_| false, help)?;
        match weights {
            Weights::Checkpoint(base) => start.check_frozen_head(base, names),
            _ => Ok(()),
        }
    }

    fn check_base(&self, checkpoint: &Checkpoint) -> Result<()> {
        if let Some(refusal) = checkpoint.names().find_map(foreign_layout) {
            return Err(refusal);
        }
        let arch @ Architecture { names, .. } = self.architecture();
        let table = |name| Tensor::alone(name, vec![arch.stored_vocabulary(), arch.hidden]);
        // A tied head is the embedding, unless the checkpoint stores it all the same.
        let has_head = !arch.head.is_tied || checkpoint.holds(names.head);
        let tables = Vec::from_iter(
            has_head.then_some(names.head).into_iter().chain([names.embedding]).map(table),
        );
        let own = (self.frozen().chain(self.trained()))
            .filter(|it| !names.is_table(&it.name) && AdapterTensor::of(&it.name).is_none());
        let spare = |name: &str| arch.is_unread(name) || self.is_of_ngrams(name);
        let help = "check that config.json belongs to these weights, and that no shard is missing";
        checkpoint.check(own.chain(&tables), spare, help)?;
        NgramTables::of_files(arch, checkpoint)?;
        let Some(packing) = self.packing().filter(|_| !self.quantizes()) else { return Ok(()) };
        self.packed().try_for_each(|tensor| checkpoint.check_packed(tensor, packing))
    }

    /// Whether a tensor is of one of its n-gram tables, which are in no buffer.
    fn is_of_ngrams(&self, tensor: &str) -> bool {
        let arch = self.architecture.as_ref().filter(|arch| arch.ngrams.is_some());
        arch.is_some_and(|it| {
            it.names.is_of_ngram_table(tensor) || it.names.is_of_ngram_hash(tensor)
        })
    }

    /// The cure for a checkpoint of something else.
    pub(crate) fn how_to_resume(&self) -> &'static str {
        match self.architecture {
            Some(_) => "resume with the recipe.toml that is in it",
            None => RESUME_AS_SAVED,
        }
    }

    /// Refuses a checkpoint's weights unless they are just those that are trained.
    pub(crate) fn check_trained(&self, files: Checkpoint) -> Result<Checkpoint> {
        let saved = self.saved_tensors();
        let help = self.how_to_resume();
        files.check(
            saved.iter().map(|(_, tensor)| tensor),
            |name| self.is_of_ngrams(name),
            help,
        )?;
        Ok(files)
    }
}

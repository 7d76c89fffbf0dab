//! Giving a model's tensors llama.cpp's names, in the decoder or in one layer.

use std::collections::{BTreeMap, BTreeSet};

use super::target::{GgufTarget, refusal};
use crate::arch::Architecture;
use crate::arch::names::weight_of;
use crate::error::Result;
use crate::gguf::tensor::{GgufTensor, StoredRows};

pub(super) struct TensorMapper<'a> {
    pub arch: &'a Architecture,
    pub target: GgufTarget,
    pub shapes: &'a BTreeMap<String, Vec<usize>>,
    /// The layer that names are within.
    pub layer: Option<usize>,
    pub used: BTreeSet<String>,
    pub tensors: Vec<GgufTensor>,
}

impl TensorMapper<'_> {
    fn own_name(&self, tensor: &str) -> String {
        self.layer
            .map_or_else(|| tensor.into(), |at| format!("{}.{tensor}", self.arch.names.layer(at)))
    }

    /// llama.cpp's whole name for one of its tensors.
    pub fn name(&self, tensor: &str) -> String {
        self.layer.map_or_else(|| tensor.into(), |at| format!("blk.{at}.{tensor}"))
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.shapes.contains_key(&self.own_name(tensor))
    }

    /// A vector has rows of one value.
    pub fn stored(&mut self, tensor: &str) -> Result<StoredRows> {
        let name = self.own_name(tensor);
        let shape =
            self.shapes.get(&name).ok_or_else(|| refusal(self.arch, &format!("no {name}")))?;
        let width = if shape.len() > 1 { shape[shape.len() - 1] } else { 1 };
        let rows = StoredRows { tensor: name.as_str().into(), shape: shape.clone(), width };
        self.used.insert(name);
        Ok(rows)
    }

    /// One of the model's tensors as it is, under the name `theirs`.
    pub fn whole(&mut self, theirs: &str, own: &str) -> Result<GgufTensor> {
        Ok(self.stored(own)?.whole(self.name(theirs)))
    }

    pub fn copy(&mut self, theirs: &str, own: &str) -> Result<()> {
        let tensor = self.whole(theirs, own)?;
        self.tensors.push(tensor);
        Ok(())
    }

    /// A module's weight, and any bias.
    pub fn module(&mut self, theirs: &str, own: &str) -> Result<()> {
        self.parts(own)
            .into_iter()
            .try_for_each(|part| self.copy(&format!("{theirs}.{part}"), &format!("{own}.{part}")))
    }

    /// The last names of a module's tensors.
    pub fn parts(&self, module: &str) -> Vec<&'static str> {
        ["weight"]
            .into_iter()
            .chain(self.has(&format!("{module}.bias")).then_some("bias"))
            .collect()
    }

    /// llama.cpp's norms add nothing to their weights.
    pub fn norm(&mut self, theirs: &str, own: &str) -> Result<()> {
        self.scaled_norm(theirs, own, 1.0)
    }

    pub fn scaled_norm(&mut self, theirs: &str, own: &str, factor: f32) -> Result<()> {
        let offset = self.arch.norm_offset;
        let tensor = self.whole(&weight_of(theirs), &weight_of(own))?;
        self.tensors.push(tensor.mapped(move |weight| factor * (offset + weight)));
        Ok(())
    }
}

//! Reading the model's own weights, in any pieces and as any type, with no converted copy.

use std::collections::BTreeMap;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use rpipe_devices::{DType, random};
use rpipe_offload::{Disk, DiskFile, Extent, Queue};
use safetensors::Dtype;

use crate::checkpoint::Stored;
use crate::model::{EMBEDDING, HEAD};
use crate::{Checkpoint, Result, Weights, lora};

/// Elements that are converted at a time: few enough to stay in cache.
const BATCH: usize = 1 << 12;

/// [`Weights`], open for as long as a run lasts.
pub(crate) struct Source {
    origin: Origin,
    /// Whether the head is to be read from the embedding.
    head_is_embedding: bool,
}

enum Origin {
    Files(Vec<DiskFile>, BTreeMap<String, Stored>),
    Random(u64),
}

/// Some elements of a checked tensor, and the element of the output that they start at.
#[derive(Clone)]
pub(crate) struct Piece<'a> {
    pub name: &'a str,
    pub elements: Range<usize>,
    pub at: usize,
}

impl Source {
    pub fn open(weights: &Weights, tied_head: bool, disk: &Disk) -> Result<Self> {
        match weights {
            Weights::Random(seed) => {
                Ok(Self { origin: Origin::Random(*seed), head_is_embedding: tied_head })
            }
            Weights::Checkpoint(files) => {
                let source = Self::of_files(files, disk)?;
                Ok(Self { head_is_embedding: tied_head && !source.holds(HEAD), ..source })
            }
        }
    }

    /// What an adapter holds whole goes by its name in the model.
    pub fn of_files(checkpoint: &Checkpoint, disk: &Disk) -> Result<Self> {
        let files = checkpoint.files.iter().map(|(path, _)| disk.open(path));
        let tensors = checkpoint.tensors.iter();
        let tensors = tensors.map(|(name, stored)| (lora::own_name(name).into(), stored.clone()));
        let origin = Origin::Files(files.collect::<Result<_>>()?, tensors.collect());
        Ok(Self { origin, head_is_embedding: false })
    }

    /// Whether files hold a tensor.
    pub fn holds(&self, name: &str) -> bool {
        self.stored_type(name).is_some()
    }

    /// The type of a tensor, if files hold it.
    pub fn stored_type(&self, name: &str) -> Option<Dtype> {
        let Origin::Files(_, tensors) = &self.origin else { return None };
        tensors.get(name).map(|stored| stored.dtype)
    }

    pub fn read(
        &self,
        queue: &mut Queue,
        pieces: &[Piece],
        out: &mut [u8],
        dtype: DType,
    ) -> Result<()> {
        let size = dtype.size();
        let names = pieces.iter().map(|piece| match piece.name {
            HEAD if self.head_is_embedding => EMBEDDING,
            name => name,
        });
        let (files, tensors) = match &self.origin {
            Origin::Files(files, tensors) => (files, tensors),
            Origin::Random(seed) => {
                for (name, Piece { elements, at, .. }) in names.zip(pieces) {
                    let out = &mut out[at * size..][..elements.len() * size];
                    draw(*seed, name, elements.start, out, dtype);
                }
                return Ok(());
            }
        };
        let stored: Vec<_> = names.map(|name| &tensors[name]).collect();
        let extents = stored.iter().zip(pieces).map(|(stored, Piece { elements, .. })| {
            let size = stored.dtype.bitsize() / 8;
            let offset = (stored.bytes.start + elements.start * size) as u64;
            Extent { file: &files[stored.file], offset, bytes: elements.len() * size }
        });
        queue.gather(&extents.collect::<Vec<_>>(), |index, offset, bytes| {
            let from = stored[index].dtype;
            let [skipped, count] = [offset, bytes.len()].map(|bytes| bytes * 8 / from.bitsize());
            let out = &mut out[(pieces[index].at + skipped) * size..][..count * size];
            convert(bytes, from, out, dtype);
        })
    }
}

/// Fills `out` from `bytes`, which need not be aligned.
pub(crate) fn convert(bytes: &[u8], from: Dtype, out: &mut [u8], to: DType) {
    if matches!(
        (from, to),
        (Dtype::F32, DType::F32) | (Dtype::BF16, DType::Bf16) | (Dtype::F16, DType::F16)
    ) {
        return out.copy_from_slice(bytes);
    }
    let (mut halves, mut values) = ([0u16; BATCH], [0f32; BATCH]);
    let batches = bytes.chunks(BATCH * from.bitsize() / 8).zip(out.chunks_mut(BATCH * to.size()));
    for (bytes, out) in batches {
        let count = out.len() / to.size();
        let (halves, values) = (&mut halves[..count], &mut values[..count]);
        if from == Dtype::F32 {
            bytemuck::cast_slice_mut(values).copy_from_slice(bytes);
        } else {
            bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
            match from {
                Dtype::F16 => bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(values),
                _ => bytemuck::cast_slice::<_, bf16>(halves).convert_to_f32_slice(values),
            }
        }
        to.encode(values, out);
    }
}

/// Uniform values, with the deviation of 0.02 that these families start from.
fn draw(seed: u64, name: &str, start: usize, out: &mut [u8], dtype: DType) {
    let (key, bound) = (random::named(seed, name), 0.02 * 3f32.sqrt());
    out.par_chunks_mut(BATCH * dtype.size()).enumerate().for_each(|(index, out)| {
        let values = &mut [1.0; BATCH][..out.len() / dtype.size()];
        if !name.ends_with("norm.weight") {
            for (position, value) in ((start + index * BATCH) as u64..).zip(&mut *values) {
                *value = bound * random::signed(key, position);
            }
        }
        dtype.encode(values, out);
    });
}

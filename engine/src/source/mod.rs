//! Reading the model's own weights, in any pieces and as any type, with no converted copy.

mod cache;
mod encoding;
mod given;
mod packed;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use rpipe_devices::{DType, random};
use rpipe_offload::{Disk, DiskFile, Extent, Queue};
use safetensors::Dtype;

use crate::checkpoint::{Stored, locate};
use crate::model::{EMBEDDING, HEAD};
use crate::tensors::Part;
use crate::{Checkpoint, Result, Weights, lora};
pub(crate) use cache::Cache;
pub(crate) use encoding::Encoding;
use encoding::LastMatrix;
pub use given::Given;
#[cfg(feature = "burn")]
pub(crate) use given::Maker;

/// Elements that are converted at a time: few enough to stay in cache.
const BATCH: usize = 1 << 12;
/// Elements that are held at a time, where they cannot go straight to their places: 2 MiB in f32.
const AT_ONCE: usize = 1 << 19;

/// [`Weights`], open for as long as a run lasts.
pub(crate) struct Source {
    origin: Origin,
    /// Whether the head is to be read from the embedding.
    head_is_embedding: bool,
    last: LastMatrix,
}

enum Origin {
    Files(Vec<DiskFile>, BTreeMap<String, Stored>),
    Random(u64),
    Given(Arc<Given>),
}

/// Some elements of a checked tensor, and the element of the output that they start at.
#[derive(Clone)]
pub(crate) struct Piece<'a> {
    pub name: &'a str,
    pub part: Option<&'a Part>,
    pub elements: Range<usize>,
    pub at: usize,
}

impl<'a> Piece<'a> {
    /// Of a tensor that is part of none.
    pub fn of(name: &'a str, elements: Range<usize>, at: usize) -> Self {
        Self { name, part: None, elements, at }
    }
}

/// A piece as files have it: elements of `stored`, or if it is woven, turns in which it has one.
struct Found<'a> {
    stored: &'a Stored,
    woven: Option<&'a Part>,
    elements: Range<usize>,
    at: usize,
}

impl Source {
    pub fn open(weights: &Weights, tied_head: bool, disk: &Disk) -> Result<Self> {
        let origin = match weights {
            Weights::Random(seed) => Origin::Random(*seed),
            Weights::Given(given) => Origin::Given(Arc::clone(given)),
            Weights::Checkpoint(files) => Self::of_files(files, disk)?.origin,
        };
        let source = Self { origin, head_is_embedding: false, last: LastMatrix::default() };
        Ok(Self { head_is_embedding: tied_head && !source.holds(HEAD), ..source })
    }

    /// What an adapter holds whole goes by its name in the model.
    pub fn of_files(checkpoint: &Checkpoint, disk: &Disk) -> Result<Self> {
        let files = checkpoint.files.iter().map(|(path, _)| disk.open(path));
        let tensors = checkpoint.tensors.iter();
        let tensors = tensors.map(|(name, stored)| (lora::own_name(name).into(), stored.clone()));
        let origin = Origin::Files(files.collect::<Result<_>>()?, tensors.collect());
        Ok(Self { origin, head_is_embedding: false, last: LastMatrix::default() })
    }

    /// Whether files hold a tensor.
    pub fn holds(&self, name: &str) -> bool {
        self.stored_type(name).is_some()
    }

    /// Whether they hold a piece's tensor, alone or as a part.
    pub fn has(&self, Piece { name, part, .. }: &Piece) -> bool {
        self.holds(name) || part.is_some_and(|part| self.holds(&part.whole.name))
    }

    /// The type of a tensor, if files hold it.
    pub fn stored_type(&self, name: &str) -> Option<Dtype> {
        let Origin::Files(_, tensors) = &self.origin else { return None };
        tensors.get(name).map(|stored| stored.dtype)
    }

    fn name_of<'a>(&self, piece: &Piece<'a>) -> &'a str {
        if piece.name == HEAD && self.head_is_embedding { EMBEDDING } else { piece.name }
    }

    fn find<'a>(&self, tensors: &'a BTreeMap<String, Stored>, piece: &Piece<'a>) -> Found<'a> {
        let (stored, part) =
            locate(tensors, self.name_of(piece), piece.part).expect("it was checked");
        let woven = part.filter(|part| part.whole.is_woven);
        let first = match part {
            Some(Part { whole, index }) if !whole.is_woven => {
                whole.shape.iter().product::<usize>() / whole.parts * index
            }
            _ => 0,
        };
        Found {
            stored,
            woven,
            elements: first + piece.elements.start..first + piece.elements.end,
            at: piece.at,
        }
    }

    /// Puts the values of `pieces` in `out`.
    pub fn read(
        &self,
        queue: &mut Queue,
        pieces: &[Piece],
        out: &mut [u8],
        dtype: DType,
    ) -> Result<()> {
        let size = dtype.size();
        let (files, tensors) = match &self.origin {
            Origin::Files(files, tensors) => (files, tensors),
            Origin::Given(given) => {
                return pieces.iter().try_for_each(|piece| given.read(piece, out, dtype));
            }
            Origin::Random(seed) => {
                for piece @ Piece { elements, at, .. } in pieces {
                    let out = &mut out[at * size..][..elements.len() * size];
                    draw(*seed, self.name_of(piece), elements.start, out, dtype);
                }
                return Ok(());
            }
        };
        let (mut plain, mut woven) = (Vec::new(), Vec::new());
        for found in pieces.iter().map(|piece| self.find(tensors, piece)) {
            match &found.stored.encoding {
                Some(encoding) => {
                    let out = &mut out[found.at * size..][..found.elements.len() * size];
                    encoding.read(queue, files, &self.last, found.elements, out, dtype)?;
                }
                None if found.woven.is_some() => woven.push(found),
                None => plain.push(found),
            }
        }
        let key = |it: &Found| (std::ptr::from_ref(it.stored), it.elements.start, it.elements.end);
        woven.sort_by_key(key);
        for alike in woven.chunk_by(|a, b| key(a) == key(b)) {
            unweave(queue, files, alike, out, dtype)?;
        }
        read_plain(queue, files, &plain, out, dtype)
    }
}

fn read_plain(
    queue: &mut Queue,
    files: &[DiskFile],
    pieces: &[Found],
    out: &mut [u8],
    dtype: DType,
) -> Result<()> {
    let extents = pieces.iter().map(|Found { stored, elements, .. }| {
        let size = stored.dtype.bitsize() / 8;
        stored.extent(files, elements.start * size..elements.end * size)
    });
    queue.gather(&extents.collect::<Vec<_>>(), |index, offset, bytes| {
        let (from, size) = (pieces[index].stored.dtype, dtype.size());
        let [skipped, count] = [offset, bytes.len()].map(|bytes| bytes * 8 / from.bitsize());
        convert(
            bytes,
            from,
            &mut out[(pieces[index].at + skipped) * size..][..count * size],
            dtype,
        );
    })
}

/// Reads the same turns of one woven tensor once, for all the parts that are wanted.
fn unweave(
    queue: &mut Queue,
    files: &[DiskFile],
    alike: &[Found],
    out: &mut [u8],
    dtype: DType,
) -> Result<()> {
    let (Found { stored, elements: turns, .. }, size) = (&alike[0], dtype.size());
    let parts = alike[0].woven.map_or(1, |part| part.whole.parts);
    let step = AT_ONCE.div_ceil(parts);
    for first in turns.clone().step_by(step) {
        let elements = first * parts..turns.end.min(first + step) * parts;
        let mut all = vec![0f32; elements.len()];
        let whole = Found { stored, woven: None, elements, at: 0 };
        read_plain(queue, files, &[whole], bytemuck::cast_slice_mut(&mut all), DType::F32)?;
        for (at, part) in alike.iter().filter_map(|it| Some((it.at, it.woven?))) {
            let own = Vec::from_iter(all[part.index..].iter().step_by(parts).copied());
            dtype.encode(&own, &mut out[(at + first - turns.start) * size..][..own.len() * size]);
        }
    }
    Ok(())
}

impl Stored {
    /// Some of its bytes.
    fn extent<'a>(&self, files: &'a [DiskFile], bytes: Range<usize>) -> Extent<'a> {
        Extent {
            file: &files[self.file],
            offset: (self.bytes.start + bytes.start) as u64,
            bytes: bytes.len(),
        }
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

//! Tensors that are published quantised: reading their codes and scales.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use rpipe_devices::{DType, Packing};
use rpipe_offload::{DiskFile, DiskQueue, Extent};
use safetensors::Dtype;

use super::convert::{AT_ONCE, convert};
use super::transposed::TransposedMatrix;
use crate::error::Result;
use crate::tensors::Part;

/// The side of an FP8 checkpoint's blocks.
pub(super) const SIDE: usize = 128;

/// How the name of an FP8 tensor's scales goes on from its own.
pub(super) const FP8_SCALES: &str = "_scale_inv";
/// Likewise, that of an NF4 tensor's settings.
pub(super) const NF4_STATE: &str = ".quant_state.bitsandbytes__nf4";

/// A quantised tensor's codes and scales, as they are stored.
pub(crate) struct Encoding {
    pub(super) codes: StoredTensor,
    pub(super) scales: StoredTensor,
    pub(super) kind: EncodingKind,
}

pub(super) enum EncodingKind {
    /// A scale for each square block of each `[rows, cols]`.
    Fp8 { rows: usize, cols: usize },
    /// One scale for all.
    Fp8PerTensor { scale: f32 },
    /// A scale for each `block` of weights.
    Nf4 { block: usize, nested: Option<Nested> },
    /// The codes are those of each `[rows, cols]` transposed.
    Mxfp4 { rows: usize, cols: usize },
}

/// bitsandbytes' double quantisation: a scale is `values[code] · its block's scale + offset`.
pub(super) struct Nested {
    pub(super) values: Vec<f32>,
    pub(super) scales: StoredTensor,
    pub(super) block: usize,
    pub(super) offset: f32,
}

/// The codes and the scales of the transposed matrix that was read last, as any of its rows needs
/// them all.
#[derive(Default)]
pub(super) struct LastMatrix(Mutex<Option<(MatrixKey, CodesAndScales)>>);

#[derive(PartialEq)]
struct MatrixKey {
    file: usize,
    /// Where its tensor starts in the file.
    offset: usize,
    /// Its number in that tensor.
    matrix: usize,
}

struct CodesAndScales {
    codes: Vec<u8>,
    scales: Vec<u8>,
}

impl Encoding {
    pub fn packing(&self) -> Packing {
        match self.kind {
            EncodingKind::Fp8 { .. } | EncodingKind::Fp8PerTensor { .. } => Packing::Fp8,
            EncodingKind::Nf4 { .. } => Packing::Nf4,
            EncodingKind::Mxfp4 { .. } => Packing::Mxfp4,
        }
    }

    /// The tensors that hold its scales.
    pub fn stored_scales(&self) -> impl Iterator<Item = &StoredTensor> {
        let outer = match &self.kind {
            EncodingKind::Nf4 { nested: Some(nested), .. } => Some(&nested.scales),
            _ => None,
        };
        [&self.scales].into_iter().chain(outer)
    }

    /// The scales of some groups of its codes, as a run has them.
    pub(super) fn scales(
        &self,
        queue: &mut DiskQueue,
        files: &[DiskFile],
        groups: Range<usize>,
    ) -> Result<Vec<u8>> {
        let scales: Vec<f32> = match &self.kind {
            EncodingKind::Mxfp4 { .. } => return bytes(queue, files, &self.scales, groups),
            EncodingKind::Fp8PerTensor { scale } => vec![*scale; groups.len()],
            &EncodingKind::Fp8 { rows, cols } => {
                let across = cols / SIDE;
                let band = |group: usize| {
                    let row = group / across;
                    (row / rows * rows.div_ceil(SIDE) + row % rows / SIDE) * across
                };
                let first = band(groups.start);
                let read =
                    floats(queue, files, &self.scales, first..band(groups.end - 1) + across)?;
                groups.map(|group| read[band(group) - first + group % across]).collect()
            }
            EncodingKind::Nf4 { block, nested } => {
                let each = block / Packing::Nf4.group();
                let blocks = groups.start / each..groups.end.div_ceil(each);
                let read = match nested {
                    None => floats(queue, files, &self.scales, blocks.clone())?,
                    Some(Nested { values, scales, block, offset }) => {
                        let first = blocks.start / block;
                        let outer =
                            floats(queue, files, scales, first..blocks.end.div_ceil(*block))?;
                        let codes = bytes(queue, files, &self.scales, blocks.clone())?;
                        let scale = |(at, code): (usize, u8)| {
                            values[usize::from(code)] * outer[at / block - first] + offset
                        };
                        blocks.clone().zip(codes).map(scale).collect()
                    }
                };
                groups.map(|group| read[group / each - blocks.start]).collect()
            }
        };
        Ok(cast_slice(&scales).to_vec())
    }

    /// The codes and the scales of some groups.
    fn groups(
        &self,
        queue: &mut DiskQueue,
        files: &[DiskFile],
        groups: Range<usize>,
    ) -> Result<CodesAndScales> {
        let size = self.packing().code_bytes(self.packing().group());
        let codes = bytes(queue, files, &self.codes, groups.start * size..groups.end * size)?;
        Ok(CodesAndScales { codes, scales: self.scales(queue, files, groups)? })
    }

    /// Fills `out` with the values of some elements.
    pub(super) fn read(
        &self,
        queue: &mut DiskQueue,
        files: &[DiskFile],
        last: &LastMatrix,
        elements: Range<usize>,
        out: &mut [u8],
        dtype: DType,
    ) -> Result<()> {
        let packing = self.packing();
        let mut done = 0;
        while done < elements.len() {
            let start = elements.start + done;
            let rest = start..elements.end.min(start + AT_ONCE);
            let (first, values) = match self.kind {
                EncodingKind::Mxfp4 { rows, cols } => {
                    self.transposed(queue, files, last, rest, (rows, cols))?
                }
                _ => {
                    let groups = rest.start / packing.group()..rest.end.div_ceil(packing.group());
                    let mut values = vec![0.0; groups.len() * packing.group()];
                    let CodesAndScales { codes, scales } =
                        self.groups(queue, files, groups.clone())?;
                    packing.decode(&codes, &scales, &mut values);
                    (groups.start * packing.group(), values)
                }
            };
            let values = &values[start - first..values.len().min(elements.end - first)];
            dtype.encode(values, &mut out[done * dtype.size()..][..values.len() * dtype.size()]);
            done += values.len();
        }
        Ok(())
    }

    /// Whole rows of one expert's matrix that cover the start of `elements`, and where they start.
    fn transposed(
        &self,
        queue: &mut DiskQueue,
        files: &[DiskFile],
        last: &LastMatrix,
        elements: Range<usize>,
        (rows, cols): (usize, usize),
    ) -> Result<(usize, Vec<f32>)> {
        const GROUP: usize = Packing::Mxfp4.group();
        let matrix = elements.start / (rows * cols);
        let down = rows / GROUP;
        let key = MatrixKey { file: self.codes.file, offset: self.codes.bytes.start, matrix };
        let mut last = last.0.lock().unwrap_or_else(PoisonError::into_inner);
        let held = match last.take().filter(|held| held.0 == key) {
            Some(held) => held,
            None => {
                (key, self.groups(queue, files, matrix * cols * down..(matrix + 1) * cols * down)?)
            }
        };
        let (_, CodesAndScales { codes, scales }) = last.insert(held);
        let first = matrix * rows * cols;
        let band = GROUP * cols;
        let bands =
            (elements.start - first) / band..(elements.end - first).div_ceil(band).min(down);
        let mut values = vec![0.0; bands.len() * band];
        let mut column = [0.0; GROUP];
        for (at, values) in bands.clone().zip(values.chunks_mut(band)) {
            for (col, group) in (at..).step_by(down).take(cols).enumerate() {
                Packing::Mxfp4.decode(&codes[group * GROUP / 2..], &scales[group..], &mut column);
                values[col..]
                    .iter_mut()
                    .step_by(cols)
                    .zip(column)
                    .for_each(|(to, value)| *to = value);
            }
        }
        Ok((first + bands.start * band, values))
    }
}

/// Some bytes of a tensor with no encoding, in the order of its shape.
pub(super) fn bytes(
    queue: &mut DiskQueue,
    files: &[DiskFile],
    stored: &StoredTensor,
    range: Range<usize>,
) -> Result<Vec<u8>> {
    if stored.is_transposed {
        let matrix = TransposedMatrix::of(&stored.shape, stored.dtype.bitsize() / 8);
        return matrix.read(queue, |bytes| stored.extent(files, bytes), range);
    }
    let mut all = vec![0; range.len()];
    queue.gather(&[stored.extent(files, range)], |_, at, bytes| {
        all[at..][..bytes.len()].copy_from_slice(bytes)
    })?;
    Ok(all)
}

fn floats(
    queue: &mut DiskQueue,
    files: &[DiskFile],
    stored: &StoredTensor,
    range: Range<usize>,
) -> Result<Vec<f32>> {
    let size = stored.dtype.bitsize() / 8;
    let mut values = vec![0.0; range.len()];
    let read = bytes(queue, files, stored, range.start * size..range.end * size)?;
    convert(&read, stored.dtype, cast_slice_mut(&mut values), DType::F32);
    Ok(values)
}

#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub file: usize,
    pub bytes: Range<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Whether the file has the last two of its three dimensions the other way round.
    pub is_transposed: bool,
    /// If it is quantised. Then `bytes` are its codes, and the type and shape those of its values.
    pub encoding: Option<Arc<Encoding>>,
}

/// Where `tensors` have the one with this name and part, and whether that is as the part.
pub(crate) fn locate<'a, 'p>(
    tensors: &'a BTreeMap<String, StoredTensor>,
    name: &str,
    part: Option<&'p Part>,
) -> Option<(&'a StoredTensor, Option<&'p Part>)> {
    let own = tensors.get(name).map(|stored| (stored, None));
    own.or_else(|| Some((tensors.get(&part?.whole.name)?, part)))
}

impl StoredTensor {
    /// If it is FP8 under one scale, that scale. Each code can then be read alone.
    pub fn only_scale(&self) -> Option<f32> {
        match self.encoding.as_ref()?.kind {
            EncodingKind::Fp8PerTensor { scale } if !self.is_transposed => Some(scale),
            _ => None,
        }
    }

    /// Some of its bytes.
    pub fn extent<'a>(&self, files: &'a [DiskFile], bytes: Range<usize>) -> Extent<'a> {
        Extent {
            file: &files[self.file],
            offset: (self.bytes.start + bytes.start) as u64,
            bytes: bytes.len(),
        }
    }
}

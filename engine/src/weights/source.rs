//! Reading the model's own weights, in any pieces and as any type, with no converted copy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rpipe_devices::fp8::RUN;
use rpipe_devices::{DType, Packing};
use rpipe_offload::{Disk, DiskFile, DiskQueue};
use safetensors::Dtype;

use super::added_rows::AddedRows;
use super::checkpoint::Checkpoint;
use super::convert::{AT_ONCE, convert};
use super::encoding::{LastMatrix, StoredTensor, bytes, locate};
use super::given::Given;
use super::layout::FileLayout;
use super::ngram_tables::NgramTables;
use super::random::RandomWeights;
use crate::arch::Architecture;
use crate::arch::names::TensorNames;
use crate::error::Result;
use crate::tensors::{Part, Piece};

/// [`Weights`], open for as long as a run lasts.
pub(crate) struct WeightSource {
    pub(super) origin: WeightOrigin,
    /// The model's names, if its LM head is to be read from its embedding.
    tied: Option<TensorNames>,
    added_rows: Option<AddedRows>,
    pub(super) last: LastMatrix,
    /// That of its files, if it has any.
    pub layout: Arc<FileLayout>,
    pub ngrams: Arc<NgramTables>,
}

pub(super) enum WeightOrigin {
    Files(Vec<DiskFile>, BTreeMap<String, StoredTensor>),
    Random(RandomWeights),
    Given(Arc<Given>),
}

/// A piece as files have it: elements of `stored`, or if it is interleaved, turns in which it has one.
pub(super) struct StoredPiece<'a> {
    pub(super) stored: &'a StoredTensor,
    pub(super) interleaved: Option<&'a Part>,
    pub(super) elements: Range<usize>,
    pub(super) at: usize,
}

impl WeightSource {
    pub fn open(weights: &Weights, arch: Option<&Architecture>, disk: &Disk) -> Result<Self> {
        let ngrams = Arc::new(match (weights, arch) {
            (Weights::Checkpoint(files), Some(arch)) => NgramTables::of_files(arch, files)?,
            (Weights::Random(seed), Some(arch)) => NgramTables::random(arch, *seed),
            _ => NgramTables::default(),
        });
        let origin = match weights {
            Weights::Random(seed) => WeightOrigin::Random(RandomWeights::new(*seed, arch)),
            Weights::Given(given) => WeightOrigin::Given(Arc::clone(given)),
            Weights::Checkpoint(files) => {
                let source = Self::of_files(files, disk, |name| name)?.with_head_of(arch);
                return Ok(Self { ngrams, added_rows: arch.and_then(AddedRows::of), ..source });
            }
        };
        Ok(Self {
            origin,
            tied: None,
            added_rows: None,
            last: LastMatrix::default(),
            layout: Arc::default(),
            ngrams,
        }
        .with_head_of(arch))
    }

    /// The same, with the LM head read from the embedding if `arch` ties them and files have no head.
    pub fn with_head_of(self, arch: Option<&Architecture>) -> Self {
        let tied = arch.filter(|arch| arch.head.is_tied && !self.holds(arch.names.head));
        Self { tied: tied.map(|arch| arch.names), ..self }
    }

    /// Each tensor goes by the name that `rename` gives it.
    pub fn of_files(
        checkpoint: &Checkpoint,
        disk: &Disk,
        rename: fn(&str) -> &str,
    ) -> Result<Self> {
        let files = checkpoint.files.iter().map(|(path, _)| disk.open(path));
        let tensors = checkpoint.tensors.iter();
        let tensors = tensors.map(|(name, stored)| (rename(name).into(), stored.clone()));
        let origin = WeightOrigin::Files(files.collect::<Result<_>>()?, tensors.collect());
        Ok(Self {
            origin,
            tied: None,
            added_rows: None,
            last: LastMatrix::default(),
            layout: Arc::clone(&checkpoint.layout),
            ngrams: Arc::default(),
        })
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
        let WeightOrigin::Files(_, tensors) = &self.origin else { return None };
        tensors.get(name).map(|stored| stored.dtype)
    }

    pub(super) fn name_of<'a>(&self, piece: &Piece<'a>) -> &'a str {
        self.tied
            .filter(|names| names.head == piece.name)
            .map_or(piece.name, |names| names.embedding)
    }

    pub(super) fn find<'a>(
        &self,
        tensors: &'a BTreeMap<String, StoredTensor>,
        piece: &Piece<'a>,
    ) -> StoredPiece<'a> {
        let (stored, part) =
            locate(tensors, self.name_of(piece), piece.part).expect("it was checked");
        let interleaved = part.filter(|part| part.whole.is_interleaved);
        let first = match part {
            Some(Part { whole, index }) if !whole.is_interleaved => {
                whole.shape.iter().product::<usize>() / whole.parts * index
            }
            _ => 0,
        };
        StoredPiece {
            stored,
            interleaved,
            elements: first + piece.elements.start..first + piece.elements.end,
            at: piece.at,
        }
    }

    /// Puts the values of `pieces` in `out`.
    pub fn read(
        &self,
        queue: &mut DiskQueue,
        pieces: &[Piece],
        out: &mut [u8],
        dtype: DType,
    ) -> Result<()> {
        let Some(added) = &self.added_rows else {
            return self.read_stored(queue, pieces, out, dtype);
        };
        added.read(pieces, out, dtype, &mut |pieces, out, dtype| {
            self.read_stored(queue, pieces, out, dtype)
        })
    }

    /// The values that a piece has after a round trip through `packing`.
    pub fn read_rounded(
        &self,
        queue: &mut DiskQueue,
        piece: &Piece,
        packing: Packing,
    ) -> Result<Vec<f32>> {
        let start = piece.elements.start / packing.group() * packing.group();
        let groups = start..piece.elements.end.next_multiple_of(packing.group());
        let mut values = vec![0.0; groups.len().next_multiple_of(RUN)];
        let whole_groups = Piece { elements: groups, at: 0, ..*piece };
        self.read(queue, &[whole_groups], bytemuck::cast_slice_mut(&mut values), DType::F32)?;
        let mut packed = vec![0; packing.run_bytes()];
        for run in values.chunks_mut(RUN) {
            packing.pack(run, &mut packed);
            let (codes, scales) = packed.split_at(packing.code_bytes(RUN));
            packing.decode(codes, scales, run);
        }
        Ok(values[piece.elements.start - start..][..piece.elements.len()].into())
    }

    fn read_stored(
        &self,
        queue: &mut DiskQueue,
        pieces: &[Piece],
        out: &mut [u8],
        dtype: DType,
    ) -> Result<()> {
        let size = dtype.size();
        let (files, tensors) = match &self.origin {
            WeightOrigin::Files(files, tensors) => (files, tensors),
            WeightOrigin::Given(given) => {
                return pieces.iter().try_for_each(|piece| given.read(piece, out, dtype));
            }
            WeightOrigin::Random(random) => {
                for piece @ Piece { elements, at, .. } in pieces {
                    let out = &mut out[at * size..][..elements.len() * size];
                    random.draw(self.name_of(piece), elements.start, out, dtype);
                }
                return Ok(());
            }
        };
        let mut plain = Vec::new();
        let mut interleaved = Vec::new();
        for found in pieces.iter().map(|piece| self.find(tensors, piece)) {
            match &found.stored.encoding {
                Some(_) if found.stored.only_scale().is_some() => plain.push(found),
                Some(encoding) => {
                    let out = &mut out[found.at * size..][..found.elements.len() * size];
                    encoding.read(queue, files, &self.last, found.elements, out, dtype)?;
                }
                None if found.interleaved.is_some() => interleaved.push(found),
                None if found.stored.is_transposed => {
                    read_transposed(queue, files, &found, out, dtype)?
                }
                None => plain.push(found),
            }
        }
        let key =
            |it: &StoredPiece| (std::ptr::from_ref(it.stored), it.elements.start, it.elements.end);
        interleaved.sort_by_key(key);
        for alike in interleaved.chunk_by(|a, b| key(a) == key(b)) {
            deinterleave(queue, files, alike, out, dtype)?;
        }
        read_plain(queue, files, &plain, out, dtype)
    }
}

/// Pieces whose elements each have their own bytes, all in one batch of reads.
fn read_plain(
    queue: &mut DiskQueue,
    files: &[DiskFile],
    pieces: &[StoredPiece],
    out: &mut [u8],
    dtype: DType,
) -> Result<()> {
    let stored_size = |it: &StoredTensor| it.only_scale().map_or(it.dtype.bitsize() / 8, |_| 1);
    let extents = pieces.iter().map(|StoredPiece { stored, elements, .. }| {
        let size = stored_size(stored);
        stored.extent(files, elements.start * size..elements.end * size)
    });
    queue.gather(&extents.collect::<Vec<_>>(), |index, offset, bytes| {
        let StoredPiece { stored, at, .. } = pieces[index];
        let size = dtype.size();
        let [skipped, count] = [offset, bytes.len()].map(|bytes| bytes / stored_size(stored));
        let out = &mut out[(at + skipped) * size..][..count * size];
        let Some(scale) = stored.only_scale() else {
            return convert(bytes, stored.dtype, out, dtype);
        };
        let mut values = DType::E4M3.decode(bytes);
        values.iter_mut().for_each(|value| *value *= scale);
        dtype.encode(&values, out);
    })
}

fn read_transposed(
    queue: &mut DiskQueue,
    files: &[DiskFile],
    StoredPiece { stored, elements, at, .. }: &StoredPiece,
    out: &mut [u8],
    dtype: DType,
) -> Result<()> {
    let size = stored.dtype.bitsize() / 8;
    let read = bytes(queue, files, stored, elements.start * size..elements.end * size)?;
    let out = &mut out[at * dtype.size()..][..elements.len() * dtype.size()];
    convert(&read, stored.dtype, out, dtype);
    Ok(())
}

/// Reads the same turns of one interleaved tensor once, for all the parts that are wanted.
fn deinterleave(
    queue: &mut DiskQueue,
    files: &[DiskFile],
    alike: &[StoredPiece],
    out: &mut [u8],
    dtype: DType,
) -> Result<()> {
    let StoredPiece { stored, elements: turns, .. } = &alike[0];
    let size = dtype.size();
    let parts = alike[0].interleaved.map_or(1, |part| part.whole.parts);
    let step = AT_ONCE.div_ceil(parts);
    for first in turns.clone().step_by(step) {
        let elements = first * parts..turns.end.min(first + step) * parts;
        let mut all = vec![0f32; elements.len()];
        let whole = StoredPiece { stored, interleaved: None, elements, at: 0 };
        read_plain(queue, files, &[whole], bytemuck::cast_slice_mut(&mut all), DType::F32)?;
        for (at, part) in alike.iter().filter_map(|it| Some((it.at, it.interleaved?))) {
            let own = Vec::from_iter(all[part.index..].iter().step_by(parts).copied());
            dtype.encode(&own, &mut out[(at + first - turns.start) * size..][..own.len() * size]);
        }
    }
    Ok(())
}

/// Where a model's weights come from.
pub enum Weights {
    /// Files.
    Checkpoint(Checkpoint),
    /// Draws from this seed, for benchmarks.
    Random(u64),
    /// An app's own.
    Given(Arc<Given>),
}

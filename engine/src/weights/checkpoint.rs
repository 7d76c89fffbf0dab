//! Safetensors files: which tensors they hold, and where.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;
use rpipe_devices::{DType, Packing};
use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::Xxh3;

use super::convert::convert;
use super::encoding::{Encoding, StoredTensor, locate};
use super::layout::FileLayout;
use super::pieces::{DOWNLOAD_AGAIN, read_in_pieces};
use crate::arch::Architecture;
use crate::error::{Error, Result, read_json, some_of};
use crate::tensors::{Part, Tensor};

/// About the most that is read for a [`Coverage::Sampled`] digest.
const SAMPLED_BYTES: usize = 1 << 30;

/// How much of the weights a digest reads. Up to 1 GiB in all, the two agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Every byte.
    Whole,
    /// The same share from the start of each tensor, as some stored checkpoints have it.
    Sampled,
}

/// The tensors of some safetensors files, by name.
pub struct Checkpoint {
    path: PathBuf,
    pub(crate) files: Vec<(PathBuf, Mmap)>,
    /// By the model's names, and without those that are only carried.
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    pub(crate) layout: Arc<FileLayout>,
    /// Its whole [`Checkpoint::digest`], for a caller that knows it to fill in.
    pub known_digest: OnceLock<u128>,
}

impl Checkpoint {
    /// Maps a Hugging Face folder's one file, or the shards that its index names.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_as(folder, Architecture::read(folder).ok().as_ref())
    }

    /// The same, for a model of this architecture.
    pub(crate) fn open_as(folder: &Path, arch: Option<&Architecture>) -> Result<Self> {
        let mut checkpoint = Self::map(folder, &Self::shards(folder)?)?;
        if let Some(arch) = arch {
            let layout = FileLayout::undo(arch, &mut checkpoint.tensors, &checkpoint.files);
            checkpoint.layout = Arc::new(layout);
            Encoding::fold_tables(&mut checkpoint, &arch.names);
        }
        let mut checkpoint = checkpoint.folded()?;
        // A tied table is saved once, and some tools keep the head's name for it.
        let tied = arch.filter(|arch| arch.head.is_tied);
        if let Some(arch) = tied.filter(|arch| !checkpoint.holds(arch.names.embedding)) {
            checkpoint.rename(arch.names.head, arch.names.embedding);
        }
        Ok(checkpoint)
    }

    fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
        let single = folder.join("model.safetensors");
        if single.exists() {
            return Ok(vec![single]);
        }
        let index = folder.join("model.safetensors.index.json");
        if !index.exists() {
            return Err(Error::setup(
                format!("{} has neither model.safetensors nor its index", folder.display()),
                "use a checkpoint in safetensors format; transformers' save_pretrained writes one",
            ));
        }
        let names = read_json(&index, DOWNLOAD_AGAIN)?;
        let names: Option<BTreeSet<_>> = (names["weight_map"].as_object())
            .and_then(|map| map.values().map(|name| name.as_str().map(Path::new)).collect());
        let problem = || format!("{} has no weight_map from tensors to files", index.display());
        let shards = names.ok_or_else(|| Error::setup(problem(), DOWNLOAD_AGAIN))?;
        let is_inside = |name: &Path| {
            name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        if let Some(name) = shards.iter().find(|name| !is_inside(name)) {
            return Err(Error::setup(
                format!("{} names {name:?}, which is outside the model's folder", index.display()),
                "if you trust that file, move it into the folder and correct the index",
            ));
        }
        Ok(shards.iter().map(|name| folder.join(name)).collect())
    }

    /// Its files.
    pub fn paths(&self) -> Vec<&Path> {
        self.files.iter().map(|(path, _)| path.as_path()).collect()
    }

    /// The bytes of all its files.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, map)| map.len() as u64).sum()
    }

    /// `path` stands for all of `files` in messages.
    pub(crate) fn of_files(path: &Path, files: &[PathBuf]) -> Result<Self> {
        Self::map(path, files)?.folded()
    }

    fn map(path: &Path, files: &[PathBuf]) -> Result<Self> {
        let mut checkpoint = Self {
            path: path.into(),
            files: Vec::new(),
            tensors: BTreeMap::new(),
            layout: Arc::default(),
            known_digest: OnceLock::new(),
        };
        files.iter().try_for_each(|file| checkpoint.add(file))?;
        Ok(checkpoint)
    }

    /// With each quantised tensor and its scales as one.
    fn folded(mut self) -> Result<Self> {
        Encoding::fold(&mut self).map_err(|problem| {
            self.refusal(problem, "use the model's f32, f16 or bf16 checkpoint")
        })?;
        Ok(self)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let shown = path.display();
        // SAFETY: as with any mapped file, nothing may change it while it is in use.
        let map =
            File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|cause| {
                Error::setup(format!("cannot open {shown}: {cause}"), "download the missing file")
                    .caused_by(&cause)
            })?;
        if map.starts_with(b"version https://git-lfs") {
            let help = "run `git lfs pull` in its folder";
            return Err(Error::setup(format!("{shown} is a Git LFS pointer, not weights"), help));
        }
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|cause| {
            let problem = format!("{shown} is torn or damaged at {} bytes: {cause}", map.len());
            Error::setup(problem, DOWNLOAD_AGAIN)
        })?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let file = self.files.len();
            let shape = info.shape.clone();
            let stored = StoredTensor {
                file,
                bytes,
                dtype: info.dtype,
                shape,
                is_transposed: false,
                encoding: None,
            };
            if self.tensors.insert(name.clone(), stored).is_some() {
                let problem = format!("{shown} holds {name}, and so does another shard");
                return Err(Error::setup(problem, "download the model again, to an empty folder"));
            }
        }
        self.files.push((path.into(), map));
        Ok(())
    }

    /// An XXH3 of each tensor's name and bytes, in the order of the names, so that it does not depend
    /// on the shards. A quantised tensor's scales follow its codes. Checkpoints store it, so it may
    /// not change. `progress` is told the bytes so far.
    pub fn digest(&self, coverage: Coverage, progress: &mut dyn FnMut(u64)) -> Result<u128> {
        let all: usize = self.tensors.values().map(|stored| stored.bytes.len()).sum();
        let divisor = match coverage {
            Coverage::Whole => 1,
            Coverage::Sampled => all.div_ceil(SAMPLED_BYTES).max(1),
        };
        let mut done = 0;
        let mut digest = Xxh3::new();
        let pieces = self.tensors.iter().flat_map(|(name, stored)| {
            let scales = stored.encoding.iter().flat_map(|it| it.stored_scales());
            [stored].into_iter().chain(scales).map(move |it| (name, it))
        });
        for (name, StoredTensor { file, bytes, .. }) in pieces {
            let path = &self.files[*file].0;
            let end = bytes.start + bytes.len().div_ceil(divisor);
            progress(done);
            done += (end - bytes.start) as u64;
            digest.update(name.as_bytes());
            read_in_pieces(path, bytes.start..end, |piece| {
                digest.update(piece);
                Ok(())
            })?;
        }
        Ok(digest.digest128())
    }

    /// `problem` follows its path.
    pub(super) fn refusal(&self, problem: String, help: &str) -> Error {
        Error::setup(format!("{} {problem}", self.path.display()), help)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn holds(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub(crate) fn rename(&mut self, from: &str, to: &str) {
        if let Some(stored) = self.tensors.remove(from) {
            self.tensors.insert(to.into(), stored);
        }
    }

    /// Whether a checked, plain tensor has the values of one of `other`, once both are in bf16.
    pub(crate) fn agrees(&self, name: &str, other: &Self, its_name: &str) -> Result<bool> {
        const PIECE: usize = 1 << 18;
        let count: usize = self.tensors[name].shape.iter().product();
        for start in (0..count).step_by(PIECE) {
            let piece = start..count.min(start + PIECE);
            if self.in_bf16(name, piece.clone())? != other.in_bf16(its_name, piece)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn in_bf16(&self, name: &str, elements: Range<usize>) -> Result<Vec<u16>> {
        let stored = &self.tensors[name];
        let path = &self.files[stored.file].0;
        let size = stored.dtype.bitsize() / 8;
        let mut bytes = Vec::new();
        let offset = stored.bytes.start + elements.start * size;
        read_in_pieces(path, offset..offset + elements.len() * size, |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        let mut values = vec![0; elements.len()];
        convert(&bytes, stored.dtype, bytemuck::cast_slice_mut(&mut values), DType::Bf16);
        Ok(values)
    }

    /// Refuses files that hold anything but the `wanted` tensors, and those that `spare` excuses.
    pub(crate) fn check<'a>(
        &self,
        wanted: impl Iterator<Item = &'a Tensor>,
        spare: impl Fn(&str) -> bool,
        help: &str,
    ) -> Result<()> {
        let refuse = |problem| Err(self.refusal(problem, help));
        let mut unused = self.names().collect::<BTreeSet<_>>();
        let mut missing = Vec::new();
        let wanted = Vec::from_iter(wanted);
        let is_fused = !wanted.iter().any(|it| it.part.is_some() && self.holds(&it.name));
        for Tensor { name, shape, part, .. } in wanted {
            let (name, shape) = match part {
                Some(Part { whole, .. })
                    if !self.holds(name) && (is_fused || self.holds(&whole.name)) =>
                {
                    (&whole.name, &whole.shape)
                }
                _ => (name, shape),
            };
            unused.remove(name.as_str());
            match self.tensors.get(name) {
                None if missing.iter().rev().take(8).any(|it| *it == name) => {}
                None => missing.push(name),
                Some(stored) if !matches!(stored.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) => {
                    return Err(Error::setup(
                        format!("{} holds {name} as {:?}", self.path.display(), stored.dtype),
                        "use a checkpoint in f32, f16 or bf16, or one whose quantised tensors have their scales",
                    ));
                }
                Some(StoredTensor { shape: found, .. }) if found != shape => {
                    return refuse(format!("holds {name} as {found:?}, where {shape:?} is needed"));
                }
                Some(_) => {}
            }
        }
        let unused: Vec<_> = unused.into_iter().filter(|name| !spare(name)).collect();
        match (missing.is_empty(), unused.is_empty()) {
            (true, true) => Ok(()),
            (false, _) => refuse(format!("lacks {}", some_of(&missing))),
            (_, false) => refuse(format!("holds {}, which nothing would use", some_of(&unused))),
        }
    }

    /// Refuses a checked tensor that is not quantised as the config says.
    pub(crate) fn check_packed(
        &self,
        Tensor { name, part, .. }: &Tensor,
        packing: Packing,
    ) -> Result<()> {
        let stored = locate(&self.tensors, name, part.as_ref());
        if stored.and_then(|(it, _)| it.encoding.as_ref()).is_some_and(|it| it.packing() == packing)
        {
            return Ok(());
        }
        Err(Error::setup(
            format!(
                "{} does not hold {name} in {packing}, as its config.json says",
                self.path.display()
            ),
            "list that module, or \"experts\" for all of those, in quantization_config.modules_to_not_convert, or use the model's bf16 checkpoint",
        ))
    }

    /// A small tensor's bytes, through the map.
    pub(crate) fn mapped(&self, stored: &StoredTensor) -> &[u8] {
        &self.files[stored.file].1[stored.bytes.clone()]
    }

    /// Whether it holds a tensor as floats.
    pub(crate) fn holds_plain(&self, name: &str) -> bool {
        self.tensors.get(name).is_some_and(|stored| stored.encoding.is_none())
    }

    /// Fills `values` from a checked, plain tensor, starting at element `start`. What is read through the
    /// map stays resident, so this is for a few values.
    pub(crate) fn read(&self, name: &str, start: usize, values: &mut [f32]) {
        let stored @ StoredTensor { dtype, .. } = &self.tensors[name];
        let size = dtype.bitsize() / 8;
        let bytes = &self.mapped(stored)[start * size..][..values.len() * size];
        convert(bytes, *dtype, bytemuck::cast_slice_mut(values), DType::F32);
    }
}

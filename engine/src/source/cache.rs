//! The weights that rpipe has quantised, kept in the offload folder for every later step and run.
//!
//! The file is each unit's runs, end to end, and then a mark of what they were made from.

use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rpipe_devices::DType;
use rpipe_offload::{Disk, DiskFile, Extent, Queue};
use rustix::fs::{Advice, fadvise};
use xxhash_rust::xxh3::Xxh3;

use super::{AT_ONCE, Source};
use crate::tensors::Tensors;
use crate::{Checkpoint, Error, Model, Result, human_bytes};

/// Changes whenever the same weights would be packed differently.
const VERSION: u32 = 1;
const PREFIX: &str = "rpipe-quantized-";

type Mark = [u8; 16];

pub(crate) struct Cache {
    file: DiskFile,
    /// Where each unit's runs start.
    starts: Vec<u64>,
}

fn frozen(model: &Model) -> impl Iterator<Item = &Tensors> {
    model.units.iter().map(|unit| &unit.weights().frozen)
}

/// The bytes of the runs of a buffer, up to an element.
fn run_bytes(tensors: &Tensors, end: usize) -> u64 {
    tensors.bytes_in(tensors.first_packed()..end, DType::F32) as u64
}

impl Cache {
    /// About the size of a model's.
    pub fn bytes(model: &Model) -> u64 {
        frozen(model).map(|tensors| run_bytes(tensors, tensors.elements)).sum()
    }

    /// The same, or 0 if `folder` seems to have it. Only its size can tell before the weights are there.
    pub fn lacking_bytes(folder: &Path, model: &Model) -> u64 {
        let (bytes, mut files) =
            (Self::bytes(model), fs::read_dir(folder).into_iter().flatten().flatten());
        let is_there = files.any(|file| {
            file.file_name().to_string_lossy().starts_with(PREFIX)
                && file.metadata().is_ok_and(|it| it.len() == bytes + size_of::<Mark>() as u64)
        });
        if is_there { 0 } else { bytes }
    }

    /// Makes the file, unless it is there and the model's files have not changed since.
    pub fn open(
        folder: &Path,
        model: &Model,
        files: &Checkpoint,
        source: &Source,
        disk: &Disk,
    ) -> Result<Self> {
        let (path, mark) = name_and_mark(folder, model, files);
        let bytes = Self::bytes(model);
        let is_current = || {
            let mut found = Mark::default();
            File::open(&path).and_then(|file| file.read_exact_at(&mut found, bytes)).is_ok()
                && found == mark
        };
        if !is_current() {
            let fault = |cause: std::io::Error| {
                Error::setup(
                    format!("cannot keep the quantised weights in {}: {cause}", folder.display()),
                    format!(
                        "set hardware.offload_dir to a folder that you may write to, with {} free",
                        human_bytes(bytes)
                    ),
                )
            };
            // The lock lets one of several runs make it, and the next takes over what a killed one left.
            let aside = path.with_extension("part");
            fs::create_dir_all(folder).map_err(fault)?;
            let mut file = File::options().append(true).create(true).open(&aside).map_err(fault)?;
            file.lock().map_err(fault)?;
            let made = if is_current() {
                Ok(())
            } else {
                let _ = fs::remove_file(&path);
                (file.set_len(0).map_err(fault))
                    .and_then(|()| fill(&mut file, model, source, &mut disk.queue()?, &fault))
                    .and_then(|()| {
                        (file.write_all(&mark).and_then(|()| file.sync_all()))
                            .and_then(|()| fs::rename(&aside, &path))
                            .map_err(fault)
                    })
            };
            let _ = fs::remove_file(&aside);
            made?;
        }
        let starts = frozen(model).scan(0, |end, tensors| {
            Some(std::mem::replace(end, *end + run_bytes(tensors, tensors.elements)))
        });
        Ok(Self { starts: starts.collect(), file: disk.open(&path)? })
    }

    /// As [`Source::read_packed`], for the frozen `tensors` of `unit`.
    pub fn read(
        &self,
        queue: &mut Queue,
        (unit, tensors): (usize, &Tensors),
        elements: Range<usize>,
        out: &mut [u8],
    ) -> Result<()> {
        let offset = self.starts[unit] + run_bytes(tensors, elements.start);
        let extent =
            Extent { file: &self.file, offset, bytes: tensors.bytes_in(elements, DType::F32) };
        queue.gather(&[extent], |_, at, bytes| out[at..][..bytes.len()].copy_from_slice(bytes))
    }
}

fn fill(
    file: &mut File,
    model: &Model,
    source: &Source,
    queue: &mut Queue,
    fault: &dyn Fn(std::io::Error) -> Error,
) -> Result<()> {
    let mut runs = Vec::new();
    for tensors in frozen(model) {
        for start in (tensors.first_packed()..tensors.elements).step_by(8 * AT_ONCE) {
            let elements = start..tensors.elements.min(start + 8 * AT_ONCE);
            runs.resize(tensors.bytes_in(elements.clone(), DType::F32), 0);
            source.read_packed(queue, tensors, elements, &mut runs)?;
            file.write_all(&runs).map_err(fault)?;
        }
        file.sync_data().map_err(fault)?;
        // Only a hint, so that the file does not push all else out of the page cache.
        let _ = fadvise(&*file, 0, None, Advice::DontNeed);
    }
    Ok(())
}

/// The name follows from where the model is, so a model that changes replaces its own file.
fn name_and_mark(folder: &Path, model: &Model, files: &Checkpoint) -> (PathBuf, Mark) {
    let paths = || files.files.iter().map(|(path, _)| path);
    let mut hasher = Xxh3::new();
    model.packing().hash(&mut hasher);
    paths().for_each(|path| fs::canonicalize(path).ok().hash(&mut hasher));
    let name = format!("{PREFIX}{:016x}.bin", hasher.finish());
    VERSION.hash(&mut hasher);
    for found in paths().filter_map(|path| path.metadata().ok()) {
        (found.len(), found.modified().ok()).hash(&mut hasher);
    }
    frozen(model)
        .flat_map(Tensors::packed)
        .for_each(|it| (&it.name, &it.elements).hash(&mut hasher));
    (folder.join(name), hasher.digest128().to_le_bytes())
}

//! All that a run keeps, on each of the three tiers, and the ways to reach a span of it.

mod first_values;
pub mod master;
#[cfg(feature = "burn")]
pub mod read;
pub mod restore;
pub mod save;
pub mod start;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rpipe_devices::{Device, HostArena, Region};
use rpipe_offload::{BLOCK, Disk, DiskFile, DiskQueue, Extent, Notice, Optimizer, SECTOR, Tiers};
use rpipe_schedules::{Buffer, Chunk, Clipping, DeviceBuffer, HostSlot, Span, WeightKind};

use super::loss_scale::LossScale;
use super::resume::Skips;
use super::settings::{Start, TrainerSettings};
use super::step::Step;
use crate::adapters::files;
use crate::arch::rope::AngleTable;
use crate::error::{Error, Result};
use crate::model::quantized_cache::QuantizedCache;
use crate::planning::execution_plan::ExecutionPlan;
use crate::tensors::Piece;
use crate::weights::source::{WeightSource, Weights};

pub(crate) struct State {
    pub plan: Arc<ExecutionPlan>,
    pub settings: TrainerSettings,
    pub devices: Vec<Arc<dyn Device>>,
    /// RoPE's cosines and sines, by position.
    pub angles: AngleTable,
    pub optimizer: Optimizer,
    /// Only in f16.
    pub scales: Option<LossScale>,
    /// How many steps the run had taken before this was loaded.
    pub first_step: u64,
    skips: Mutex<Skips>,
    pub disk: Disk,
    pub source: WeightSource,
    /// An adapter that is only read. The base's tensors that it holds whole are read from it too.
    overlay: Option<WeightSource>,
    /// Whether the files have an embedding that differs from the frozen head it is said to be tied to.
    /// Its rows are then read from them.
    pub has_own_embedding: bool,
    cache: Option<QuantizedCache>,
    tiers: Tiers<DeviceBuffer, HostSlot>,
}

impl State {
    /// `start` must have passed [`crate::Model::check`].
    pub fn load(
        plan: Arc<ExecutionPlan>,
        devices: Vec<Arc<dyn Device>>,
        start: Start,
        settings: TrainerSettings,
    ) -> Result<Self> {
        let ExecutionPlan { model, hardware, layout, capacity, .. } = &*plan;
        let disk = Disk::new(hardware.storage.disk.clone());
        let decoder = model.architecture.as_ref();
        let source = WeightSource::open(start.weights, decoder, &disk)?;
        let scratch = hardware.storage.offload_dir.as_deref().map(|folder| (&disk, folder));
        scratch.inspect(|(_, folder)| rpipe_offload::sweep(folder));
        let cache = match (start.weights, plan.cache()) {
            (Weights::Checkpoint(files), Some((folder, _))) => {
                Some(QuantizedCache::open(folder, model, files, &source, &disk)?)
            }
            _ => None,
        };
        let overlay = start.adapter.filter(|_| !plan.trains());
        let overlay = overlay.map(|it| files::open_source(&it.tensors, &disk)).transpose()?;
        let longest = plan.shape.rollouts.map_or(0, |it| it.length).max(*capacity);
        let has_own_embedding = match (start.weights, model.names(), model.tied_table()) {
            // As in PEFT, a table that an adapter replaces is no longer tied to the other.
            _ if !plan.trains() => true,
            (Weights::Checkpoint(files), Some(names), Some(tied))
                if tied.kind == WeightKind::Frozen =>
            {
                files.holds(names.head) && !files.agrees(names.head, files, names.embedding)?
            }
            _ => false,
        };
        let on_each =
            Vec::from_iter((0..layout.workers()).map(|at| layout.device_buffers(at).collect()));
        let record = start.resume.map(|resume| &resume.record);
        let first_step = record.map_or(0, |record| record.step);
        let outset = record.and_then(|record| record.loss_scale.as_ref());
        // Behind CPU workers it would get no core until they had to wait for it.
        let optimizer = if hardware.workers[0].nominal.cores > 0 {
            Optimizer::new(settings.adam, plan.format())?
        } else {
            Optimizer::in_background(settings.adam, plan.format())?
        };
        let state = Self {
            tiers: Tiers::new(&devices, &on_each, plan.locations().into_iter(), scratch)?,
            angles: decoder.map(|it| it.ropes().table(longest)).unwrap_or_default(),
            optimizer,
            has_own_embedding,
            scales: model
                .scales_loss()
                .then(|| LossScale::new(layout.update.copies(), first_step, outset)),
            first_step,
            skips: Mutex::new(record.map(|record| record.skips).unwrap_or_default()),
            plan,
            settings,
            devices,
            disk,
            source,
            overlay,
            cache,
        };
        state.fill(start)?;
        Ok(state)
    }

    /// The slower paths that the disk has taken since this was last asked, if steps use it.
    pub fn disk_notices(&self) -> Vec<Notice> {
        if self.plan.uses_disk { self.disk.notices() } else { Vec::new() }
    }

    pub fn pin_notice(&self) -> Option<Notice> {
        self.tiers.notice()
    }

    pub fn skips(&self) -> MutexGuard<'_, Skips> {
        self.skips.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Every trained chunk, in the order that a checkpoint has them.
    fn stored_chunks(&self) -> impl Iterator<Item = Chunk> {
        let ExecutionPlan { model, layout, .. } = &*self.plan;
        model.owners().flat_map(|owner| layout.chunks(WeightKind::Trained, owner))
    }

    /// A chunk's elements in its unit.
    pub fn elements(&self, kind: WeightKind, chunk: Chunk) -> Range<usize> {
        self.plan.layout.extent(kind, chunk, BLOCK)
    }

    /// How many of those are packed.
    pub fn packed(&self, kind: WeightKind, chunk: Chunk) -> usize {
        self.plan.model.tensors(kind, chunk.owner).packed_in(self.elements(kind, chunk))
    }

    /// Whether updates wait for the whole gradient's norm: to clip it, or to see that it is finite.
    pub fn clipping(&self) -> Clipping {
        self.plan.model.clipping(Clipping::to(self.settings.max_grad_norm))
    }

    pub fn loss_scale(&self, step: &Step) -> Result<Option<f32>> {
        self.scales.as_ref().map(|scales| scales.of(step.index)).transpose()
    }

    pub fn region(&self, span: &Span) -> Result<Region> {
        let Buffer::Device(worker, name) = span.buffer else { return Err(misplaced(span)) };
        let region = self.tiers.on_worker(worker, name).ok_or_else(|| misplaced(span))?;
        Ok(region.slice(span.bytes.clone()))
    }

    /// The whole buffer that a span in RAM is in.
    pub fn host(&self, span: &Span) -> Result<&rpipe_devices::HostBuffer> {
        let Buffer::Host(name) = span.buffer else { return Err(misplaced(span)) };
        self.tiers.in_ram(name).ok_or_else(|| misplaced(span))
    }

    pub fn read<T>(&self, span: &Span, reader: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(self.host(span)?.read(|bytes| reader(&bytes[span.bytes.clone()])))
    }

    pub fn write<T>(&self, span: &Span, writer: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        Ok(self.host(span)?.write(|bytes| writer(&mut bytes[span.bytes.clone()])))
    }

    fn scratch(&self, span: &Span) -> Option<(&DiskFile, u64)> {
        let Buffer::Disk(name) = span.buffer else { return None };
        self.tiers.in_scratch(name).map(|(file, start)| (file, start + span.bytes.start as u64))
    }

    /// Fills the front of `out`, which is whole aligned sectors, with the front of a buffer.
    pub fn take(&self, queue: &mut DiskQueue, from: &Span, out: &mut [u8]) -> Result<()> {
        match (self.scratch(from), from.buffer) {
            (Some((file, at)), _) => queue.read(file, at, &mut out[..sectors(from)]),
            (None, Buffer::Disk(HostSlot::Frozen { chunk })) => self.read_frozen(queue, chunk, out),
            (None, _) => self.gather(queue, &[(from.clone(), 0)], out),
        }
    }

    /// The reverse of [`State::take`].
    pub fn put(&self, queue: &mut DiskQueue, bytes: &[u8], to: &Span) -> Result<()> {
        match self.scratch(to) {
            Some((file, at)) => queue.write(file, at, &bytes[..sectors(to)]),
            None => self.write(to, |to| to.copy_from_slice(&bytes[..to.len()])),
        }
    }

    /// Fills the front of `out` with a frozen chunk, from the model's own weights.
    fn read_frozen(&self, queue: &mut DiskQueue, chunk: Chunk, out: &mut [u8]) -> Result<()> {
        let model = &self.plan.model;
        let all = self.elements(WeightKind::Frozen, chunk);
        let tensors = model.tensors(WeightKind::Frozen, chunk.owner);
        let dtype = model.dtype();
        let border = all.end - self.packed(WeightKind::Frozen, chunk);
        let (plain, runs) = out.split_at_mut((border - all.start) * dtype.size());
        self.read_pieces(queue, tensors.pieces(all.start..border, 0), plain)?;
        match self.cache.as_ref().zip(chunk.owner.unit()) {
            _ if border == all.end => Ok(()),
            Some((cache, unit)) => cache.read(queue, (unit, tensors), border..all.end, runs),
            None => self.source.read_packed(queue, tensors, border..all.end, runs),
        }
    }

    /// Copies spans of the host's that are not packed, wherever they live, each to its byte of `out`.
    pub fn gather(
        &self,
        queue: &mut DiskQueue,
        spans: &[(Span, usize)],
        out: &mut [u8],
    ) -> Result<()> {
        let model = &self.plan.model;
        let mut extents = Vec::new();
        let mut places = Vec::new();
        let mut pieces = Vec::new();
        for (span, at) in spans {
            if let Some((file, offset)) = self.scratch(span) {
                extents.push(Extent { file, offset, bytes: span.bytes.len() });
                places.push(at);
            } else if let Buffer::Disk(HostSlot::Frozen { chunk }) = span.buffer {
                let first = self.elements(WeightKind::Frozen, chunk).start;
                let size = model.dtype().size();
                let elements = first + span.bytes.start / size..first + span.bytes.end / size;
                pieces.extend(
                    model.tensors(WeightKind::Frozen, chunk.owner).pieces(elements, at / size),
                );
            } else {
                self.read(span, |bytes| out[*at..][..bytes.len()].copy_from_slice(bytes))?;
            }
        }
        if !extents.is_empty() {
            queue.gather(&extents, |index, offset, bytes| {
                out[places[index] + offset..][..bytes.len()].copy_from_slice(bytes);
            })?;
        }
        if pieces.is_empty() {
            return Ok(());
        }
        self.read_pieces(queue, pieces, out)
    }

    /// Reads pieces of the model's files, in its type.
    pub fn read_pieces<'a>(
        &self,
        queue: &mut DiskQueue,
        pieces: impl IntoIterator<Item = Piece<'a>>,
        out: &mut [u8],
    ) -> Result<()> {
        let dtype = self.plan.model.dtype();
        let is_overlaid = |piece: &Piece| self.overlay.as_ref().is_some_and(|it| it.has(piece));
        let (overlaid, own): (Vec<_>, Vec<_>) = pieces.into_iter().partition(is_overlaid);
        if let Some(overlay) = self.overlay.as_ref().filter(|_| !overlaid.is_empty()) {
            overlay.read(queue, &overlaid, out, dtype)?;
        }
        self.source.read(queue, &own, out, dtype)
    }

    /// Aligned room for the largest chunk of a kind, where a block takes `size` bytes.
    fn spare(&self, kind: WeightKind, size: usize) -> Result<rpipe_devices::HostBuffer> {
        let layout = &self.plan.layout;
        let sizes = layout.all_chunks(kind).map(|chunk| layout.extent(kind, chunk, size).len());
        let bytes = sizes.max().unwrap_or(0).next_multiple_of(SECTOR);
        Ok(HostArena::new(bytes)?.take(bytes))
    }
}

fn sectors(span: &Span) -> usize {
    span.bytes.len().next_multiple_of(SECTOR)
}

/// The validator lets no such task through.
fn misplaced(span: &Span) -> Error {
    Error::Fault(format!("{span} is not where a task looks for it"))
}

//! The model's units run over one growing text, whose keys and values stay on the device.

use rpipe_schedules::PerWeightKind;
use std::sync::Arc;

use rpipe_devices::{
    ALIGN, BumpAllocator, DType, Device, HostArena, HostBuffer, Matrix, Region, Stream, StreamRole,
    Tiling,
};
use rpipe_offload::Notice;

use super::placement::{Budgets, Locations, Places};
use crate::arch::rope::AngleTable;
use crate::batch::{BatchView, MicroBatch};
use crate::border::Carry;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::loaded::LoadedModel;
use crate::pass::{Goal, Ops, Workspace};
use crate::units::unit::Decoding;

/// A model on a device, and a text that it has read.
pub struct Decoder {
    // First, so that its work ends before the buffers that it copies are gone.
    stream: Box<dyn Stream>,
    locations: Locations,
    buffers: DecoderBuffers,
    host: StagingBuffers,
    angles: AngleTable,
    /// The tokens read so far, and the most that there is room for.
    text: Vec<u32>,
    capacity: usize,
    notice: Option<Notice>,
}

/// The host's side of the [`DecoderBuffers`] that are copied.
struct StagingBuffers {
    x: HostBuffer,
    angles: HostBuffer,
    bounds: HostBuffer,
    logits: HostBuffer,
}

/// All that the device holds but weights.
struct DecoderBuffers {
    x: Region,
    angles: Region,
    bounds: Region,
    logits: Region,
    saved: Region,
    scratch: Region,
    /// For each unit.
    caches: Vec<Matrix>,
    states: Vec<Region>,
}

impl DecoderBuffers {
    fn allocate(allocator: &mut BumpAllocator, model: &Model, capacity: usize) -> Self {
        let arch = model.architecture();
        let dtype = model.dtype();
        let chunk = capacity.min(Decoding::CHUNK);
        let workspaces = model.units.iter().enumerate().map(|(index, unit)| {
            Workspace::measure(
                unit.as_ref(),
                if model.head().contains(&index) { 1 } else { chunk },
                dtype,
                Tiling::SMALL,
            )
        });
        let saved = workspaces.clone().map(|bytes| bytes.saved).max().unwrap_or(0);
        let scratch = workspaces.map(|bytes| bytes.scratch).max().unwrap_or(0);
        let widths = model.units.iter().map(|unit| unit.cache_width());
        Self {
            x: allocator.region(chunk * model.widths.activation.width() * dtype.size()),
            angles: allocator.region(chunk * model.widths.angles * size_of::<f32>()),
            bounds: allocator.region(chunk * size_of::<[u32; 2]>()),
            logits: allocator.region(arch.vocabulary * size_of::<f32>()),
            saved: allocator.region(saved),
            scratch: allocator.region(scratch),
            caches: widths.map(|width| allocator.matrix(capacity, width, dtype)).collect(),
            states: model
                .units
                .iter()
                .map(|unit| allocator.region(unit.state_bytes(dtype, capacity)))
                .collect(),
        }
    }
}

impl Decoder {
    /// Refuses budgets in which `model` could not read `capacity` tokens, however slowly.
    pub fn check(model: &Model, budgets: Budgets, capacity: usize) -> Result<()> {
        Self::plan(model, budgets, capacity).map(drop)
    }

    /// Where the weights go, and the bytes to take on the device.
    fn plan(model: &Model, budgets: Budgets, capacity: usize) -> Result<(Places, usize)> {
        let fixed = BumpAllocator::measure(|allocator| {
            DecoderBuffers::allocate(allocator, model, capacity)
        });
        let places = Places::new(model, budgets, fixed, capacity)?;
        let bytes = fixed + places.device_bytes();
        Ok((places, bytes))
    }

    /// Takes all the memory for a text of `capacity` tokens, and reads the weights that fit in it.
    pub fn new(
        loaded: LoadedModel,
        device: &Arc<dyn Device>,
        budgets: Budgets,
        capacity: usize,
    ) -> Result<Self> {
        let (places, bytes) = Self::plan(&loaded.model, budgets, capacity)?;
        let allocator = &mut BumpAllocator::new(device.alloc(bytes)?);
        let buffers = DecoderBuffers::allocate(allocator, &loaded.model, capacity);
        let copied = [buffers.x, buffers.angles, buffers.bounds, buffers.logits].map(Region::bytes);
        let mut arena = HostArena::new(copied.iter().map(|n| n.next_multiple_of(ALIGN)).sum())?;
        // Without the pin, copies are only slower.
        let _ = device.pin(arena.memory());
        let mut stream = device.stream(StreamRole::Compute)?;
        Ok(Self {
            angles: loaded.model.architecture().ropes().table(capacity),
            locations: Locations::fill(
                loaded,
                &places,
                device.as_ref(),
                allocator,
                stream.as_mut(),
            )?,
            host: StagingBuffers {
                x: arena.take(buffers.x.bytes()),
                angles: arena.take(buffers.angles.bytes()),
                bounds: arena.take(buffers.bounds.bytes()),
                logits: arena.take(buffers.logits.bytes()),
            },
            notice: places.notice(),
            text: Vec::new(),
            capacity,
            stream,
            buffers,
        })
    }

    /// What has come up since the last call that makes it slower.
    pub fn notices(&mut self) -> Vec<Notice> {
        self.notice.take().into_iter().chain(self.locations.loaded.notices()).collect()
    }

    /// Reads more of the text, and gives the logits of the token that comes next.
    pub fn extend(&mut self, ids: &[u32]) -> Result<Vec<f32>> {
        let vocabulary = self.locations.loaded.model.architecture().vocabulary;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::setup(
                format!("token {id} is outside the model's vocabulary of {vocabulary}"),
                "use the tokenizer that belongs to this model, with no tokens added to it",
            ));
        }
        let workspace = self.capacity - self.text.len();
        if ids.is_empty() || ids.len() > workspace {
            return Err(Error::Fault(format!("cannot read {} tokens into {workspace}", ids.len())));
        }
        let length = self.text.len() + ids.len();
        // The KV cache is then of no use, so the whole text is read again.
        let again = if self.angles.switches(self.text.len(), length) {
            std::mem::take(&mut self.text)
        } else {
            Vec::new()
        };
        let ids = [&again, ids].concat();
        let chunks = ids.len().div_ceil(Decoding::CHUNK);
        for (number, chunk) in (1..).zip(ids.chunks(Decoding::CHUNK)) {
            let ((x, carry), batch) = self.embed(chunk, length)?;
            self.text.extend(chunk);
            let head = self.locations.loaded.model.head();
            (0..head.start).try_for_each(|unit| self.run(unit, (x, carry), batch))?;
            if number == chunks {
                let last = x.row_range(x.rows() - 1..x.rows());
                head.into_iter().try_for_each(|unit| self.run(unit, (last, carry), batch))?;
                self.stream.download(&self.host.logits, 0, self.buffers.logits)?;
            }
            self.stream.record()?.synchronize()?;
        }
        let mut logits = self.host.logits.read(|bytes| DType::F32.decode(bytes));
        if let Some(cap) = self.locations.loaded.model.architecture().head.cap {
            logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
        Ok(logits)
    }

    /// Uploads the embeddings and the positions of the next tokens of a text of `length`.
    fn embed(&mut self, ids: &[u32], length: usize) -> Result<((Matrix, Carry), BatchView)> {
        let Self { locations: Locations { loaded, .. }, buffers, host, .. } = self;
        let StagingBuffers { x, angles, bounds, .. } = host;
        let model = Arc::clone(&loaded.model);
        let dtype = model.dtype();
        let angle_width = model.widths.angles;
        let tokens = ids.len();
        for lookup in &model.lookups {
            let rows = lookup.pieces(ids);
            let place = lookup.place(tokens, dtype);
            x.write(|out| loaded.read(&rows, &mut out[place.clone()], dtype))?;
            x.write(|out| lookup.scale(&mut out[place.clone()], dtype));
            self.stream.upload(buffers.x.slice(place.clone()), x, place.start)?;
        }
        if let Some(place) = model.ngram_place(tokens) {
            let tables = loaded.ngram_tables();
            let text = [&self.text, ids].concat();
            let rows = tables.pieces([&text[..]].into_iter(), self.text.len());
            x.write(|out| loaded.read(&rows, &mut out[place.clone()], dtype))?;
            self.stream.upload(buffers.x.slice(place.clone()), x, place.start)?;
        }
        let mut send = |region: Region, host: &HostBuffer, bytes: &[u8]| {
            host.write(|out| out[..bytes.len()].copy_from_slice(bytes));
            self.stream.upload(region.slice(0..bytes.len()), host, 0)
        };
        let positions = self.angles.rows(self.text.len()..self.text.len() + tokens, length);
        send(buffers.angles, angles, bytemuck::cast_slice(positions))?;
        let whole_text = [0, (self.text.len() + tokens) as u32].repeat(tokens);
        send(buffers.bounds, bounds, bytemuck::cast_slice(&whole_text))?;
        let no_loss_tokens = buffers.bounds.matrix(0, 1, DType::U32);
        let batch = BatchView {
            angles: buffers.angles.matrix(tokens, angle_width, DType::F32),
            bounds: buffers.bounds.matrix(tokens, 2, DType::U32),
            loss_rows: no_loss_tokens,
            labels: no_loss_tokens,
            weights: buffers.bounds.matrix(0, 1, DType::F32),
            expected: buffers.bounds.matrix(0, 0, DType::F32),
        };
        Ok((model.widths.activation.view(buffers.x, dtype, tokens), batch))
    }

    fn run(&mut self, unit: usize, (x, carry): (Matrix, Carry), batch: BatchView) -> Result<()> {
        let PerWeightKind { frozen, trained } = self.locations.fetch(self.stream.as_mut(), unit)?;
        let model = &self.locations.loaded.model;
        let buffers = &self.buffers;
        let mut ops = Ops {
            stream: self.stream.as_mut(),
            precision: model.precision(),
            goal: Goal::Output,
            has_attention_output: false,
            frozen,
            trained,
            unpacked: None,
            gradients: None,
            losses: None,
            carry,
            batch,
            micro: &MicroBatch::default(),
            loss_weight: 0.0,
            random_key: None,
        };
        let mut workspace = Workspace {
            saved: &mut BumpAllocator::new(buffers.saved),
            attention_output: None,
            scratch: &mut BumpAllocator::new(buffers.scratch),
            tokens: x.rows(),
            loss_tokens: x.rows(),
            dtype: model.dtype(),
            tiling: Tiling::SMALL,
        };
        let text = Decoding {
            cache: buffers.caches[unit].row_range(0..self.text.len()),
            state: buffers.states[unit],
            capacity: self.capacity,
            logits: buffers.logits.matrix(1, model.architecture().vocabulary, DType::F32),
        };
        model.units[unit].decode(&mut ops, &mut workspace, x, text)
    }
}

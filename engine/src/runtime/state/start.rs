//! The first contents of every location, written a chunk at a time.

use bytemuck::cast_slice_mut;
use rpipe_devices::{DType, StreamRole};
use rpipe_offload::DiskQueue;
use rpipe_schedules::{Chunk, HostSlot, WeightKind};

use super::State;
use super::restore::Restorer;
use crate::adapters::files;
use crate::adapters::lora;
use crate::arch::names::TensorNames;
use crate::error::{Error, Result};
use crate::planning::execution_plan::ExecutionPlan;
use crate::runtime::settings::Start;
use crate::tensors::Piece;
use crate::weights::source::WeightSource;

impl State {
    pub(super) fn fill(&self, start: Start) -> Result<()> {
        let queue = &mut self.disk.queue()?;
        if !self.plan.trains() {
            return self.fill_frozen(queue).and_then(|()| self.fill_adapter(queue));
        }
        let mut restorer = start.resume.map(|resume| Restorer::open(self, resume)).transpose()?;
        let adapter =
            start.adapter.map(|it| files::open_source(&it.tensors, &self.disk)).transpose()?;
        self.fill_frozen(queue)?;
        let layout = &self.plan.layout;
        let format = self.plan.format();
        let block = layout.costs.block;
        let [master, weights, state] = [block.sum, block.weights, block.state]
            .map(|size| self.spare(WeightKind::Trained, size));
        let master = master?;
        let weights = weights?;
        let state = state?;
        for chunk in self.stored_chunks() {
            let bytes = |size| layout.extent(WeightKind::Trained, chunk, size).len();
            let of_weights = ..layout.weights_extent(WeightKind::Trained, chunk).len();
            let of_state = ..bytes(block.state);
            let location = |copy| layout.location(HostSlot::Trained { chunk, copy });
            let mut fill = |master: &mut [u8], weights: &mut [u8], state: &mut [u8]| {
                let master = cast_slice_mut(&mut master[..bytes(block.sum)]);
                let packed = self.packed(WeightKind::Trained, chunk);
                if layout.costs.decoding.keeps_reference {
                    master.fill(0.0);
                    self.first_values(queue, chunk, adapter.as_ref(), master)?;
                    format.start(master, packed, &mut weights[of_weights], &mut state[of_state]);
                    self.put(queue, weights, &layout.location(HostSlot::Reference { chunk }))?;
                }
                master.fill(0.0);
                match &restorer {
                    Some(restorer) => restorer.master(queue, chunk, master)?,
                    None => self.first_values(queue, chunk, adapter.as_ref(), master)?,
                }
                format.start(master, packed, &mut weights[of_weights], &mut state[of_state]);
                // The first step reads copy 0, and any other copy is the newest.
                (1..layout.update.copies())
                    .try_for_each(|at| self.put(queue, weights, &location(at)))?;
                if let Some(restorer) = &mut restorer {
                    restorer.rest(&mut state[of_state], &mut weights[of_weights])?;
                }
                self.put(queue, weights, &location(0))?;
                self.put(queue, state, &layout.location(HostSlot::State { chunk }))
            };
            master.write(|m| weights.write(|w| state.write(|s| fill(m, w, s))))?;
        }
        Ok(())
    }

    /// For an adapter that is only read.
    fn fill_adapter(&self, queue: &mut DiskQueue) -> Result<()> {
        self.stored_chunks().try_for_each(|chunk| {
            let tensors = self.plan.model.tensors(WeightKind::Trained, chunk.owner);
            let pieces = tensors.pieces(self.elements(WeightKind::Trained, chunk), 0);
            let location = self.plan.layout.location(HostSlot::Trained { chunk, copy: 0 });
            self.write(&location, |out| self.read_pieces(queue, pieces, out))?
        })
    }

    /// Frozen weights that live on disk stay in the checkpoint's files, if there are any.
    fn fill_frozen(&self, queue: &mut DiskQueue) -> Result<()> {
        let ExecutionPlan { hardware, layout, .. } = &*self.plan;
        let spare = self.spare(WeightKind::Frozen, layout.costs.block.weights)?;
        let mut uploads = None;
        for chunk in layout.all_chunks(WeightKind::Frozen) {
            let buffer = HostSlot::Frozen { chunk };
            let location = layout.location(buffer);
            if self.plan.is_preloaded(buffer) {
                let stream = match &mut uploads {
                    Some(stream) => stream,
                    None => uploads.insert(self.devices[0].stream(StreamRole::Compute)?),
                };
                spare.write(|out| self.read_frozen(queue, chunk, out))?;
                stream.upload(self.region(&layout.cache_place(0, chunk))?, &spare, 0)?;
                stream.record()?.synchronize()?;
            } else if !location.on_disk() {
                self.write(&location, |out| self.read_frozen(queue, chunk, out))??;
            } else if !hardware.storage.frozen_in_files {
                spare.write(|out| {
                    self.read_frozen(queue, chunk, out)?;
                    self.put(queue, out, &location)
                })?;
            }
        }
        Ok(())
    }

    fn first_values(
        &self,
        queue: &mut DiskQueue,
        chunk: Chunk,
        adapter: Option<&WeightSource>,
        values: &mut [f32],
    ) -> Result<()> {
        let model = &self.plan.model;
        let elements = self.elements(WeightKind::Trained, chunk);
        let tensors = model.tensors(WeightKind::Trained, chunk.owner);
        let mut of_adapter = Vec::new();
        let mut pieces = Vec::new();
        for (tensor, piece) in tensors.overlaps(elements, 0) {
            if adapter.is_some_and(|adapter| adapter.has(&piece)) {
                of_adapter.push(piece);
            } else if lora::module_of(piece.name).is_some() {
                let values = &mut values[piece.at..][..piece.elements.len()];
                lora::initialize(tensor, self.settings.seed, piece.elements.start, values);
            } else {
                pieces.push(piece);
            }
        }
        for (source, pieces) in [(adapter, &of_adapter), (Some(&self.source), &pieces)] {
            if let Some(source) = source.filter(|_| !pieces.is_empty()) {
                source.read(queue, pieces, cast_slice_mut(values), DType::F32)?;
            }
        }
        let diverged =
            |it: &&Piece| values[it.at..][..it.elements.len()].iter().any(|v| !v.is_finite());
        if let Some(Piece { name, .. }) = of_adapter.iter().find(diverged) {
            let problem = format!("{name} of the adapter in lora.from is not finite");
            return Err(Error::setup(problem, "start from an adapter whose run did not diverge"));
        }

        let Some(&TensorNames { head: head_name, embedding: embedding_name, .. }) = model.names()
        else {
            return Ok(());
        };
        let stored_twice = model.shares_table() && self.source.holds(head_name);
        let Some(head) = pieces.iter().find(|piece| stored_twice && piece.name == head_name) else {
            return Ok(());
        };
        let mut embedding = vec![0.0; head.elements.len()];
        let piece = Piece::of(embedding_name, head.elements.clone(), 0);
        self.source.read(queue, &[piece], cast_slice_mut(&mut embedding), DType::F32)?;
        if values[head.at..].starts_with(&embedding) {
            return Ok(());
        }
        let problem = format!("config.json ties {head_name} to the embedding, but the two differ");
        Err(Error::setup(problem, "set tie_word_embeddings to false in config.json"))
    }
}

//! The first contents of every location, written a chunk at a time.

use bytemuck::cast_slice_mut;
use rpipe_devices::StreamRole;
use rpipe_offload::DiskQueue;
use rpipe_schedules::{HostSlot, WeightKind};

use super::State;
use super::restore::Restorer;
use crate::adapters::files;
use crate::error::Result;
use crate::planning::execution_plan::ExecutionPlan;
use crate::runtime::settings::Start;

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
}

//! The first contents of every home, written a chunk at a time.

use bytemuck::cast_slice_mut;
use rpipe_devices::DType;
use rpipe_offload::Queue;
use rpipe_schedules::{Chunk, HostBuffer, Kind};

use super::State;
use super::restore::Restorer;
use crate::model::{EMBEDDING, HEAD};
use crate::source::Piece;
use crate::{Adapter, Blueprint, Error, Result, Start, lora};

impl State {
    pub(super) fn fill(&self, start: Start) -> Result<()> {
        let queue = &mut self.disk.queue()?;
        let mut restorer = start.resume.map(|resume| Restorer::open(self, resume)).transpose()?;
        self.fill_frozen(queue)?;
        let (layout, format) = (&self.blueprint.layout, self.blueprint.format());
        let block = layout.costs.block;
        let [master, weights, state] =
            [block.sum, block.weights, block.state].map(|size| self.spare(Kind::Trained, size));
        let (master, weights, state) = (master?, weights?, state?);
        for chunk in self.stored_chunks() {
            let bytes = |size| layout.extent(Kind::Trained, chunk, size).len();
            let (of_weights, of_state) =
                (..layout.weights_extent(Kind::Trained, chunk).len(), ..bytes(block.state));
            let home = |copy| layout.home(HostBuffer::Trained { chunk, copy });
            let mut fill = |master: &mut [u8], weights: &mut [u8], state: &mut [u8]| {
                let master = cast_slice_mut(&mut master[..bytes(block.sum)]);
                master.fill(0.0);
                match &restorer {
                    Some(restorer) => restorer.master(queue, chunk, master)?,
                    None => self.first_values(queue, chunk, start.adapter, master)?,
                }
                let packed = self.packed(Kind::Trained, chunk);
                format.start(master, packed, &mut weights[of_weights], &mut state[of_state]);
                // The first step reads copy 0, and any other copy is the newest.
                (1..layout.update.copies())
                    .try_for_each(|at| self.put(queue, weights, &home(at)))?;
                if let Some(restorer) = &mut restorer {
                    restorer.rest(&mut state[of_state], &mut weights[of_weights])?;
                }
                self.put(queue, weights, &home(0))?;
                self.put(queue, state, &layout.home(HostBuffer::State { chunk }))
            };
            master.write(|m| weights.write(|w| state.write(|s| fill(m, w, s))))?;
        }
        Ok(())
    }

    /// Frozen weights that live on disk stay in the checkpoint's files, if there are any.
    fn fill_frozen(&self, queue: &mut Queue) -> Result<()> {
        let Blueprint { hardware, layout, .. } = &*self.blueprint;
        let spare = self.spare(Kind::Frozen, layout.costs.block.weights)?;
        for chunk in layout.all_chunks(Kind::Frozen) {
            let home = layout.home(HostBuffer::Frozen { chunk });
            if !home.on_disk() {
                self.write(&home, |out| self.read_frozen(queue, chunk, out))??;
            } else if !hardware.storage.frozen_in_files {
                spare.write(|out| {
                    self.read_frozen(queue, chunk, out)?;
                    self.put(queue, out, &home)
                })?;
            }
        }
        Ok(())
    }

    fn first_values(
        &self,
        queue: &mut Queue,
        chunk: Chunk,
        start: Option<&Adapter>,
        values: &mut [f32],
    ) -> Result<()> {
        let (model, elements) = (&self.blueprint.model, self.elements(Kind::Trained, chunk));
        let tensors = model.tensors(Kind::Trained, chunk.unit);
        if model.lora().is_some() {
            for (tensor, Piece { elements, at, .. }) in tensors.overlaps(elements, 0) {
                let values = &mut values[at..][..elements.len()];
                match start {
                    Some(adapter) => adapter.read(&tensor.name, elements.start, values)?,
                    None => lora::initialize(tensor, self.settings.seed, elements.start, values),
                }
            }
            return Ok(());
        }
        let pieces: Vec<_> = tensors.pieces(elements, 0).collect();
        self.source.read(queue, &pieces, cast_slice_mut(values), DType::F32)?;

        let stored_twice = model.config().tied_head && self.source.stored_type(HEAD).is_some();
        let Some(head) = pieces.iter().find(|piece| stored_twice && piece.name == HEAD) else {
            return Ok(());
        };
        let mut embedding = vec![0.0; head.elements.len()];
        let piece = Piece { name: EMBEDDING, elements: head.elements.clone(), at: 0 };
        self.source.read(queue, &[piece], cast_slice_mut(&mut embedding), DType::F32)?;
        if values[head.at..].starts_with(&embedding) {
            return Ok(());
        }
        let problem = format!("config.json ties {HEAD} to the embedding, but the two differ");
        Err(Error::setup(problem, "set tie_word_embeddings to false in config.json"))
    }
}

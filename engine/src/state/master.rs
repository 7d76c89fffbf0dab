//! The trained weights at full precision, read back from their homes a chunk at a time.

use rpipe_devices::HostBuffer as Spare;
use rpipe_offload::{BLOCK, Queue};
use rpipe_schedules::{Chunk, HostBuffer, Kind};

use super::State;
use crate::Result;
use crate::export::{Exported, Values};
use crate::tensors::Tensor;

/// No update may be under way while this lives.
pub(crate) struct Master<'a> {
    run: &'a State,
    queue: Queue,
    /// Which copy of the weights has every update.
    copy: usize,
    weights: Spare,
    state: Spare,
    /// Whose values those below are.
    chunk: Option<Chunk>,
    values: Vec<f32>,
    /// The name and all the values of the last woven tensor: an adapter's Bs of one layer's experts.
    woven: (String, Vec<f32>),
}

impl<'a> Master<'a> {
    pub fn new(run: &'a State, steps: u64) -> Result<Self> {
        let layout = &run.blueprint.layout;
        Ok(Self {
            queue: run.disk.queue()?,
            copy: (steps + 1) as usize % layout.update.copies(),
            weights: run.spare(Kind::Trained, layout.costs.block.weights)?,
            state: run.spare(Kind::Trained, layout.costs.block.state)?,
            chunk: None,
            values: Vec::new(),
            woven: Default::default(),
            run,
        })
    }

    fn load(&mut self, chunk: Chunk) -> Result<()> {
        let Self { run, queue, copy, weights, state, values, .. } = self;
        let layout = &run.blueprint.layout;
        let homes = [HostBuffer::Trained { chunk, copy: *copy }, HostBuffer::State { chunk }];
        let [of_weights, of_state] = homes.map(|buffer| layout.home(buffer));
        weights.write(|weights| run.take(queue, &of_weights, weights))?;
        state.write(|state| run.take(queue, &of_state, state))?;
        values.resize(run.elements(Kind::Trained, chunk).len(), 0.0);
        weights.read(|weights| {
            state.read(|state| {
                run.blueprint.format().master(
                    &weights[of_weights.bytes],
                    &state[of_state.bytes],
                    values,
                );
            })
        });
        self.chunk = Some(chunk);
        Ok(())
    }

    /// A unit's tensor from an element on, as far as one chunk has it.
    pub fn of(&mut self, (unit, tensor): (usize, &Tensor), element: usize) -> Result<&[f32]> {
        let at = tensor.elements.start + element;
        let length = self.run.blueprint.layout.chunk_blocks() * BLOCK;
        let chunk = Chunk { unit, index: at / length };
        if self.chunk != Some(chunk) {
            self.load(chunk)?;
        }
        let rest = &self.values[at % length..];
        Ok(&rest[..rest.len().min(tensor.elements.end - at)])
    }
}

impl Values for Master<'_> {
    fn at(
        &mut self,
        exported @ Exported { name, parts, .. }: &Exported,
        element: usize,
    ) -> Result<&[f32]> {
        let each = exported.elements() / parts.len();
        if !exported.is_woven {
            return self.of(parts[element / each], element % each);
        }
        if self.woven.0 != *name {
            let mut all = std::mem::take(&mut self.woven.1);
            all.resize(exported.elements(), 0.0);
            for (index, &part) in parts.iter().enumerate() {
                let mut done = 0;
                while done < each {
                    let (values, first) = (self.of(part, done)?, done * parts.len() + index);
                    all[first..]
                        .iter_mut()
                        .step_by(parts.len())
                        .zip(values)
                        .for_each(|(to, value)| *to = *value);
                    done += values.len();
                }
            }
            self.woven = ((*name).into(), all);
        }
        Ok(&self.woven.1[element..])
    }
}

//! The trained weights at full precision, read back from their locations a chunk at a time.

use rpipe_devices::{DType, HostBuffer as Spare, Precision};
use rpipe_offload::{BLOCK, DiskQueue};
use rpipe_schedules::{Chunk, HostSlot, Owner, WeightKind};

use super::State;
use crate::adapters::lora::AdapterTensor;
use crate::error::Result;
use crate::tensors::Tensor;
use crate::weights::convert::convert;
use crate::weights::export::{self, Exported, LARGEST_WEIGHT, ValueSource};

/// A value of A or B up to this is never taken for divergence, however large alpha is.
const SOUND_FACTOR: f32 = 8.0;

/// Which values of a weight are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// The optimizer's, in f32.
    Master,
    /// The 16-bit ones that the passes ran on.
    Computed,
}

/// No update may be under way while this lives.
pub(crate) struct Master<'a> {
    run: &'a State,
    queue: DiskQueue,
    types: Types,
    /// Which copy of the weights has every update.
    copy: usize,
    weights: Spare,
    state: Spare,
    /// Whose values those below are.
    chunk: Option<(Chunk, Reading)>,
    values: Vec<f32>,
    /// The name and all the values of the last interleaved tensor: an adapter's Bs of one layer's experts.
    interleaved: (String, Vec<f32>),
}

impl<'a> Master<'a> {
    pub fn new(run: &'a State, steps: u64, types: Types) -> Result<Self> {
        let layout = &run.plan.layout;
        Ok(Self {
            queue: run.disk.queue()?,
            copy: (steps + 1) as usize % layout.update.copies(),
            weights: run.spare(WeightKind::Trained, layout.costs.block.weights)?,
            state: run.spare(WeightKind::Trained, layout.costs.block.state)?,
            chunk: None,
            values: Vec::new(),
            interleaved: Default::default(),
            run,
            types,
        })
    }

    fn load(&mut self, chunk: Chunk, reading: Reading) -> Result<()> {
        let Self { run, queue, copy, weights, state, values, .. } = self;
        let layout = &run.plan.layout;
        let locations = [HostSlot::Trained { chunk, copy: *copy }, HostSlot::State { chunk }];
        let [of_weights, of_state] = locations.map(|buffer| layout.location(buffer));
        weights.write(|weights| run.take(queue, &of_weights, weights))?;
        values.resize(run.elements(WeightKind::Trained, chunk).len(), 0.0);
        self.chunk = Some((chunk, reading));
        if reading == Reading::Computed {
            let stored = export::stored_as(run.plan.model.dtype());
            let out = bytemuck::cast_slice_mut(values);
            weights.read(|weights| convert(&weights[of_weights.bytes], stored, out, DType::F32));
            return Ok(());
        }
        state.write(|state| run.take(queue, &of_state, state))?;
        weights.read(|weights| {
            state.read(|state| {
                run.plan.format().master(
                    &weights[of_weights.bytes],
                    &state[of_state.bytes],
                    values,
                );
            })
        });
        Ok(())
    }

    /// A unit's tensor from an element on, as far as one chunk has it.
    pub fn of(
        &mut self,
        (owner, tensor): (Owner, &Tensor),
        element: usize,
        reading: Reading,
    ) -> Result<&[f32]> {
        let at = tensor.elements.start + element;
        let length = self.run.plan.layout.chunk_blocks() * BLOCK;
        let chunk = Chunk { owner, index: at / length };
        if self.chunk != Some((chunk, reading)) {
            self.load(chunk, reading)?;
        }
        let rest = &self.values[at % length..];
        Ok(&rest[..rest.len().min(tensor.elements.end - at)])
    }
}

impl ValueSource<Owner> for Master<'_> {
    fn at(
        &mut self,
        exported @ Exported { name, parts, .. }: &Exported<Owner>,
        element: usize,
    ) -> Result<&[f32]> {
        let each = parts[0].1.elements.len();
        let ran_rounded =
            matches!(self.run.plan.model.precision(), Precision::Bf16 | Precision::F16);
        let is_narrow = exported.dtype != safetensors::Dtype::F32;
        let reading = if ran_rounded && is_narrow { Reading::Computed } else { Reading::Master };
        if let Some(&(owner, rows)) =
            parts.iter().rfind(|(_, it)| (1..=element).contains(&it.skipped))
        {
            return self.of((owner, rows), element - rows.skipped, reading);
        }
        if !exported.is_interleaved {
            return self.of(parts[element / each], element % each, reading);
        }
        if self.interleaved.0 != *name {
            let mut all = std::mem::take(&mut self.interleaved.1);
            all.resize(exported.elements(), 0.0);
            for (index, &part) in parts.iter().enumerate() {
                let mut done = 0;
                while done < each {
                    let values = self.of(part, done, reading)?;
                    let first = done * parts.len() + index;
                    all[first..]
                        .iter_mut()
                        .step_by(parts.len())
                        .zip(values)
                        .for_each(|(to, value)| *to = *value);
                    done += values.len();
                }
            }
            self.interleaved = ((*name).into(), all);
        }
        Ok(&self.interleaved.1[element..])
    }

    fn largest(&self, exported: &Exported<Owner>) -> f32 {
        let model = &self.run.plan.model;
        if model.architecture.is_none() || self.types == Types::Master {
            return f32::MAX;
        }
        let is_factor = matches!(AdapterTensor::of(exported.name), Some(AdapterTensor::Factor(_)));
        match model.lora().filter(|_| is_factor) {
            // An update is at most the scale, times the rank, times the product of two values.
            Some(lora) => (LARGEST_WEIGHT / (lora.scale() * lora.rank as f32))
                .sqrt()
                .clamp(SOUND_FACTOR, LARGEST_WEIGHT),
            None => LARGEST_WEIGHT,
        }
    }
}

/// The types that weights are written in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Types {
    /// Those of a result: see [`State::saved_type`].
    Result,
    /// f32, which loses nothing.
    Master,
}

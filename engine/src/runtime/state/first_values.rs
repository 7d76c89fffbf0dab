//! What the trained weights start as: an adapter's values, the model's own, or PEFT's for a new adapter.

use bytemuck::cast_slice_mut;
use rpipe_devices::DType;
use rpipe_offload::DiskQueue;
use rpipe_schedules::{Chunk, Owner, WeightKind};

use super::State;
use crate::adapters::dora;
use crate::adapters::lora::{self, AdapterTensor};
use crate::arch::names::{TensorNames, weight_of};
use crate::error::{Error, Result};
use crate::tensors::Piece;
use crate::weights::source::WeightSource;

/// The rows of a frozen matrix that are read at a time.
const BLOCK_ROWS: usize = 64;

impl State {
    pub(super) fn first_values(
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
            } else if let Some(kind) = AdapterTensor::of(piece.name) {
                let values = &mut values[piece.at..][..piece.elements.len()];
                let first = piece.elements.start;
                match kind {
                    AdapterTensor::Factor(_) => {
                        lora::initialize(tensor, self.settings.seed, first, values)
                    }
                    AdapterTensor::Magnitude(module) => {
                        self.first_magnitudes(queue, chunk.owner, module, first, values)?
                    }
                    AdapterTensor::TokenRows(module) => {
                        self.first_token_rows(queue, module, first, values)?
                    }
                }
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

    /// DoRA starts from the norms of the frozen rows, as the passes have those. `values` are the module's from
    /// the row `first` on.
    fn first_magnitudes(
        &self,
        queue: &mut DiskQueue,
        owner: Owner,
        module: &str,
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let model = &self.plan.model;
        let frozen = model.tensors(WeightKind::Frozen, owner);
        let name = weight_of(module);
        let weight =
            frozen.list.iter().find(|it| it.name == name).expect("DoRA is on frozen modules");
        let is_rounded = model.quantizes() && weight.elements.start >= frozen.first_packed();
        let width = weight.shape[1];
        for (row, norms) in (first..).step_by(BLOCK_ROWS).zip(values.chunks_mut(BLOCK_ROWS)) {
            let piece = weight.piece(row * width..(row + norms.len()) * width, 0);
            let mut rows = vec![0.0; piece.elements.len()];
            match model.packing().filter(|_| is_rounded) {
                Some(packing) => rows = self.source.read_rounded(queue, &piece, packing)?,
                None => self.source.read(queue, &[piece], cast_slice_mut(&mut rows), DType::F32)?,
            }
            norms
                .iter_mut()
                .zip(rows.chunks(width))
                .for_each(|(norm, row)| *norm = dora::norm(row));
        }
        Ok(())
    }

    /// Tokens' rows start as those of the table in `module`. `values` are theirs from the element `first` on.
    fn first_token_rows(
        &self,
        queue: &mut DiskQueue,
        module: &str,
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let model = &self.plan.model;
        let width = model.architecture().hidden;
        let table = weight_of(module);
        let all = model.lora().and_then(|lora| lora.token_rows.as_ref());
        let ids = &all.expect("the rows are an adapter's").ids
            [first / width..(first + values.len()).div_ceil(width)];
        let row = |(at, id): (usize, &u32)| {
            let start = *id as usize * width;
            Piece::of(&table, start..start + width, at * width)
        };
        let mut rows = vec![0.0; ids.len() * width];
        let pieces = Vec::from_iter(ids.iter().enumerate().map(row));
        self.source.read(queue, &pieces, cast_slice_mut(&mut rows), DType::F32)?;
        values.copy_from_slice(&rows[first % width..][..values.len()]);
        Ok(())
    }
}

//! The rows that a model's two tables gain for added tokens. Each starts as the mean of the stored ones,
//! which leaves the other tokens' probabilities almost as they were.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use rpipe_devices::DType;

use crate::arch::Architecture;
use crate::arch::names::TensorNames;
use crate::error::Result;
use crate::tensors::Piece;

/// The rows that are summed at a time.
const BLOCK_ROWS: usize = 256;

/// Puts the values of some pieces of the files in a buffer.
type ReadStored<'a> = &'a mut dyn FnMut(&[Piece], &mut [u8], DType) -> Result<()>;

pub(super) struct AddedRows {
    names: TensorNames,
    stored_rows: usize,
    width: usize,
    /// By the table's name.
    means: Mutex<HashMap<String, Vec<f32>>>,
}

impl AddedRows {
    pub fn of(arch: &Architecture) -> Option<Self> {
        arch.grown_vocabulary().map(|_| Self {
            names: arch.names,
            stored_rows: arch.stored_vocabulary(),
            width: arch.hidden,
            means: Mutex::default(),
        })
    }

    /// Puts the values of `pieces` in `out`, of which `read` gives those that files have.
    pub fn read(
        &self,
        pieces: &[Piece],
        out: &mut [u8],
        dtype: DType,
        read: ReadStored,
    ) -> Result<()> {
        let border = self.stored_rows * self.width;
        let mut stored = pieces.to_vec();
        for piece in
            stored.iter_mut().filter(|it| self.names.is_table(it.name) && it.elements.end > border)
        {
            let added = piece.elements.start.max(border)..piece.elements.end;
            piece.elements.end = added.start;
            let mean = self.mean(piece.name, read)?;
            let values = Vec::from_iter(added.map(|element| mean[element % self.width]));
            let out = &mut out[(piece.at + piece.elements.len()) * dtype.size()..];
            dtype.encode(&values, &mut out[..values.len() * dtype.size()]);
        }
        stored.retain(|piece| !piece.elements.is_empty());
        read(&stored, out, dtype)
    }

    fn mean(&self, table: &str, read: ReadStored) -> Result<Vec<f32>> {
        let mut means = self.means.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mean) = means.get(table) {
            return Ok(mean.clone());
        }
        let mut sums = vec![0.0; self.width];
        let mut block = Vec::new();
        for first in (0..self.stored_rows).step_by(BLOCK_ROWS) {
            let elements =
                first * self.width..self.stored_rows.min(first + BLOCK_ROWS) * self.width;
            block.resize(elements.len(), 0f32);
            read(
                &[Piece::of(table, elements, 0)],
                bytemuck::cast_slice_mut(&mut block),
                DType::F32,
            )?;
            for row in block.chunks(self.width) {
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += f64::from(*value));
            }
        }
        let mean = Vec::from_iter(sums.iter().map(|sum| (sum / self.stored_rows as f64) as f32));
        means.insert(table.into(), mean.clone());
        Ok(mean)
    }
}

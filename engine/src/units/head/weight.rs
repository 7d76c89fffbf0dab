//! The LM head's matrix, or some of its rows.

use std::ops::Range;

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{BumpAllocator, DType, Matrix, Tiling};

use crate::error::Result;
use crate::pass::{Destination, Flops, Ops};
use crate::tensors::Place;

#[derive(Clone, Copy)]
pub(super) struct HeadWeight {
    /// `[tokens of the vocabulary, hidden]`.
    pub place: Place,
    /// What the logits are multiplied by.
    pub scale: f32,
    /// Their soft cap, which the loss applies.
    pub cap: Option<f32>,
}

impl HeadWeight {
    /// The soft cap at the pass's temperature.
    pub fn cap(self, ops: &Ops) -> Option<f32> {
        self.cap.map(|cap| cap * ops.logit_factor)
    }

    pub fn flops(self) -> Flops {
        let forward = self.place.flops();
        let backward = if self.place.trained { 2.0 * forward } else { forward };
        Flops { forward, backward, ..Flops::default() }
    }

    /// Its rows, as the parts that each get a GEMM: an odd end, if it has one, and then all the rest,
    /// which is as aligned as the device likes.
    fn parts(self, tiling: Tiling) -> impl Iterator<Item = Range<usize>> {
        let rows = self.place.rows;
        let aligned = rows - rows % tiling.width_multiple;
        [aligned..rows, 0..aligned].into_iter().filter(|part| !part.is_empty())
    }

    /// Room for the logits of so many tokens.
    pub fn logits(
        self,
        allocator: &mut BumpAllocator,
        tokens: usize,
        dtype: DType,
        tiling: Tiling,
    ) -> Matrix {
        let stride = self.place.rows.next_multiple_of(tiling.width_multiple);
        allocator.matrix(tokens, stride, dtype).col_range(0..self.place.rows)
    }

    pub fn forward(
        self,
        ops: &mut Ops,
        tiling: Tiling,
        logits: Matrix,
        normed: Matrix,
    ) -> Result<()> {
        let scale = self.scale * ops.logit_factor;
        self.parts(tiling).try_for_each(|part| {
            let weight = ops.weight(self.place).row_range(part.clone());
            ops.matmul(logits.col_range(part), Set, scale, normed, weight.t())
        })
    }

    pub fn backward(
        self,
        ops: &mut Ops,
        tiling: Tiling,
        d_normed: Destination,
        d_logits: Matrix,
        normed: Matrix,
    ) -> Result<()> {
        let scale = self.scale * ops.logit_factor;
        for (part, write) in self.parts(tiling).zip([d_normed.write, Add]) {
            let d_logits = d_logits.col_range(part.clone());
            let weight = ops.weight(self.place).row_range(part.clone());
            ops.matmul(d_normed.matrix, write, scale, d_logits, weight)?;
            if self.place.trained {
                let gradient = ops.gradient(self.place)?.row_range(part);
                ops.matmul(gradient, Add, scale, d_logits.t(), normed)?;
            }
        }
        Ok(())
    }
}

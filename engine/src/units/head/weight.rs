//! The LM head's matrix, or some of its rows.

use std::ops::Range;

use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{BumpAllocator, DType, Matrix, Op, Tiling};

use crate::error::Result;
use crate::pass::{Destination, Flops, Ops};
use crate::tensors::{Place, Tensors};
use crate::units::build::Build;

pub(super) struct HeadWeight {
    /// `[tokens of the vocabulary, hidden]`.
    pub place: Place,
    /// What the logits are multiplied by.
    scale: f32,
    /// Their soft cap, which the loss applies.
    cap: Option<f32>,
    trained_rows: Vec<TokenRun>,
}

/// Some consecutive tokens whose rows an adapter has, in place of the frozen ones.
struct TokenRun {
    /// All such rows, and those of the run.
    place: Place,
    rows: Range<usize>,
    /// Its columns of the logits.
    logits: Range<usize>,
}

impl HeadWeight {
    /// For the rows at `place`, which start with the token `first`. The last of a head's rows come with
    /// any that are trained, which are added to `trained`.
    pub fn new(build: &Build, trained: &mut Tensors, place: Place, first: usize) -> Self {
        let Build { arch, method, .. } = *build;
        let mut trained_rows = Vec::new();
        if let Some(tokens) = method.token_rows().filter(|_| first + place.rows == arch.vocabulary)
            && let Some(name) = tokens.tensor_of(arch, arch.names.head)
        {
            let place = trained.stack([(name.into(), tokens.ids.len())], arch.hidden);
            let mut row = 0;
            for run in tokens.ids.chunk_by(|id, next| id + 1 == *next) {
                let column = run[0] as usize - first;
                let rows = row..row + run.len();
                row = rows.end;
                trained_rows.push(TokenRun { place, rows, logits: column..column + run.len() });
            }
        }
        Self { place, scale: arch.head.scale, cap: arch.head.cap, trained_rows }
    }

    /// The soft cap at the pass's temperature.
    pub fn cap(&self, ops: &Ops) -> Option<f32> {
        self.cap.map(|cap| cap * ops.logit_factor)
    }

    pub fn flops(&self) -> Flops {
        let forward = self.place.flops();
        let backward = if self.place.trained { 2.0 * forward } else { forward };
        Flops { forward, backward, ..Flops::default() }
    }

    /// Its rows, as the parts that each get a GEMM: an odd end, if it has one, and then all the rest,
    /// which is as aligned as the device likes.
    fn parts(&self, tiling: Tiling) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.place.rows;
        let aligned = rows - rows % tiling.width_multiple;
        [aligned..rows, 0..aligned].into_iter().filter(|part| !part.is_empty())
    }

    /// Room for the logits of so many tokens.
    pub fn logits(
        &self,
        allocator: &mut BumpAllocator,
        tokens: usize,
        dtype: DType,
        tiling: Tiling,
    ) -> Matrix {
        let stride = self.place.rows.next_multiple_of(tiling.width_multiple);
        allocator.matrix(tokens, stride, dtype).col_range(0..self.place.rows)
    }

    pub fn forward(
        &self,
        ops: &mut Ops,
        tiling: Tiling,
        logits: Matrix,
        normed: Matrix,
    ) -> Result<()> {
        let scale = self.scale * ops.logit_factor;
        for part in self.parts(tiling) {
            let weight = ops.weight(self.place).row_range(part.clone());
            ops.matmul(logits.col_range(part), Set, scale, normed, weight.t())?;
        }
        self.trained_rows.iter().try_for_each(|run| {
            let weight = ops.weight(run.place).row_range(run.rows.clone());
            ops.matmul(logits.col_range(run.logits.clone()), Set, scale, normed, weight.t())
        })
    }

    pub fn backward(
        &self,
        ops: &mut Ops,
        tiling: Tiling,
        d_normed: Destination,
        d_logits: Matrix,
        normed: Matrix,
    ) -> Result<()> {
        let scale = self.scale * ops.logit_factor;
        let mut write = d_normed.write;
        for TokenRun { place, rows, logits } in &self.trained_rows {
            let d_logits = d_logits.col_range(logits.clone());
            let weight = ops.weight(*place).row_range(rows.clone());
            ops.matmul(d_normed.matrix, write, scale, d_logits, weight)?;
            let gradient = ops.gradient(*place)?.row_range(rows.clone());
            ops.matmul(gradient, Add, scale, d_logits.t(), normed)?;
            // The frozen rows of these tokens had no part in the logits.
            ops.run(Op::Zero { out: d_logits })?;
            write = Add;
        }
        for (part, write) in self.parts(tiling).zip([write, Add]) {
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

//! What one forward or backward pass through a unit works with: its memory, its stream and its weights.

use std::ops::Range;

use rpipe_devices::{
    BumpAllocator, DType, GroupedMatMul, Matrix, Op, Operand, Precision, Region, Stream, Sums,
    Tiling, Write,
};

use crate::batch::{BatchView, MicroBatch};
use crate::border::Carry;
use crate::error::{Error, Result};
use crate::tensors::Place;

/// The most tokens that an MLP works on at once, so that its wide buffers do not grow with the row.
pub(crate) const TILE: usize = 8192;

/// `count` rows in tiles of `size`. The last is whole, as it alone need not be worked out again.
pub(crate) fn tiles(count: usize, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    let ends = (0..count.div_ceil(size)).rev().map(move |later| count - later * size);
    ends.map(move |end| end.saturating_sub(size)..end)
}

/// A unit's arithmetic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flops {
    pub forward: f64,
    pub backward: f64,
    /// The part of `forward` that only makes the output.
    pub output: f64,
    /// The part of `forward` that only makes the saved attention output.
    pub attention_output: f64,
    /// The part of `backward` that works out again what was not saved.
    pub repeated: f64,
}

impl Flops {
    /// With `first`, which is a part of the forward pass, done again for this share of the tokens.
    pub fn repeating(self, first: f64, share: f64) -> Self {
        let again = first * share.max(0.0);
        Self {
            backward: self.backward + again,
            output: self.output + again,
            repeated: self.repeated + again,
            ..self
        }
    }
}

impl std::ops::Add for Flops {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            forward: self.forward + other.forward,
            backward: self.backward + other.backward,
            output: self.output + other.output,
            attention_output: self.attention_output + other.attention_output,
            repeated: self.repeated + other.repeated,
        }
    }
}

/// What a forward pass is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    Output,
    Saved,
    Both,
}

/// Where a result goes, and whether it replaces what is there or is added to it.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub matrix: Matrix,
    pub write: Write,
}

impl Destination {
    pub fn set(matrix: Matrix) -> Self {
        Self { matrix, write: Write::Set }
    }

    pub fn add(matrix: Matrix) -> Self {
        Self { matrix, write: Write::Add }
    }
}

/// A unit's memory. Both passes allocate it alike, and so find the same matrices.
pub(crate) struct Workspace<'a> {
    /// Lasts from the forward pass to the backward pass.
    pub saved: &'a mut BumpAllocator,
    /// Where the saved attention output goes, if that outlasts a recompute. Otherwise it is saved like the rest.
    pub attention_output: Option<&'a mut BumpAllocator>,
    /// Lasts for one pass.
    pub scratch: &'a mut BumpAllocator,
    pub tokens: usize,
    pub loss_tokens: usize,
    pub dtype: DType,
    pub tiling: Tiling,
}

impl Workspace<'_> {
    /// The same memory, for matrices of another height.
    pub fn tile(&mut self, tokens: usize) -> Workspace<'_> {
        Workspace {
            saved: self.saved,
            attention_output: self.attention_output.as_deref_mut(),
            scratch: self.scratch,
            tokens,
            loss_tokens: self.loss_tokens,
            dtype: self.dtype,
            tiling: self.tiling,
        }
    }

    /// A matrix of the saved attention output.
    pub fn attention_output(&mut self, rows: usize, cols: usize, dtype: DType) -> Matrix {
        self.attention_output.as_deref_mut().unwrap_or(self.saved).matrix(rows, cols, dtype)
    }

    /// A saved `[tokens, cols]`.
    pub fn saved(&mut self, cols: usize) -> Matrix {
        self.saved.matrix(self.tokens, cols, self.dtype)
    }

    /// Scratch for the backward pass of a norm with up to this many groups in a row.
    pub fn norm_scratch(&mut self, groups: usize) -> Region {
        self.scratch.region(self.tokens * groups * DType::F32.size())
    }

    /// A scratch `[tokens, cols]`.
    pub fn scratch(&mut self, cols: usize) -> Matrix {
        self.scratch.matrix(self.tokens, cols, self.dtype)
    }
}

/// A unit's stream, weights and micro-batch, for one pass.
pub(crate) struct Ops<'a> {
    pub stream: &'a mut dyn Stream,
    pub precision: Precision,
    pub goal: Goal,
    /// Whether an earlier pass has made the saved attention output.
    pub has_attention_output: bool,
    pub frozen: Region,
    pub trained: Region,
    /// Its packed weights, if its turn has unpacked them for all passes.
    pub unpacked: Option<Region>,
    /// Only in a backward stage.
    pub gradients: Option<Region>,
    /// Only in the fused stage.
    pub losses: Option<Region>,
    /// Going back, its gradient.
    pub carry: Carry,
    pub batch: BatchView,
    pub micro: &'a MicroBatch,
    /// What each target's loss counts for in the gradient.
    pub loss_weight: f32,
    /// The key of this step's random draws. Without one, nothing is dropped out.
    pub random_key: Option<u64>,
    /// What the logits are multiplied by: the inverse of a temperature.
    pub logit_factor: f32,
    /// If the loss is a function of the log-probabilities: once the losses are written, this waits for
    /// them, and writes the batch's weights.
    pub reweigh: Option<Reweigh<'a>>,
}

pub(crate) type Reweigh<'a> = &'a dyn Fn(&mut dyn Stream) -> Result<()>;

impl Ops<'_> {
    pub fn run(&mut self, mut op: Op) -> Result<()> {
        if let Op::MatMul { sums, .. } | Op::GroupedMatMul(GroupedMatMul { sums, .. }) = &mut op
            && self.micro.decoded.as_ref().is_some_and(|decoded| decoded.is_step)
        {
            *sums = Sums::FewRows;
        }
        self.stream.run(op)
    }

    /// Copies `x` for the backward pass, if one will follow.
    pub fn save(&mut self, out: Matrix, x: Matrix) -> Result<()> {
        if self.goal == Goal::Output { Ok(()) } else { self.run(Op::Copy { out, x }) }
    }

    /// `out (+)= x`.
    pub fn put(&mut self, out: Destination, x: Matrix) -> Result<()> {
        self.run(Op::Scale { out: out.matrix, x, factor: 1.0, write: out.write })
    }

    /// `out (+)= scale · a · b`, with f32 sums.
    pub fn matmul(
        &mut self,
        out: Matrix,
        write: Write,
        scale: f32,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<()> {
        self.run(Op::MatMul { out, a: a.into(), b: b.into(), scale, write, sums: Sums::F32 })
    }

    pub fn weight(&self, place: Place) -> Matrix {
        place.within(self.buffer(place), self.precision.dtype())
    }

    /// A packed matrix.
    pub fn runs(&self, place: Place) -> Matrix {
        place.runs(self.buffer(place), self.precision.dtype())
    }

    fn buffer(&self, place: Place) -> Region {
        if place.trained { self.trained } else { self.frozen }
    }

    /// The gradient of a trained matrix.
    pub fn gradient(&self, place: Place) -> Result<Matrix> {
        let gradients = self.gradients.map(|gradients| place.within(gradients, DType::F32));
        gradients.ok_or_else(|| Error::Fault("a forward stage has no gradients".into()))
    }

    /// `[loss_tokens, 2]`: see [`Op::CrossEntropy`].
    pub fn losses(&self) -> Result<Matrix> {
        let losses =
            self.losses.map(|losses| losses.matrix(self.micro.loss_tokens(), 2, DType::F32));
        losses.ok_or_else(|| Error::Fault("only the fused stage has losses".into()))
    }
}

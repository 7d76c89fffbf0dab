//! RMS normalisation, over whole rows, over each head or over each residual stream.

use std::ops::Range;

use rpipe_devices::{DType, Matrix, Op, Region};

use super::activation::Activation;
use super::weights::UnitWeights;
use crate::arch::Architecture;
use crate::arch::names::weight_of;
use crate::error::Result;
use crate::pass::{Destination, Ops};
use crate::tensors::Place;

pub(crate) struct Norm {
    weight: Place,
    /// How many equal parts a row has, each with its own part of the weight.
    streams: usize,
    /// What is added to the weight.
    offset: f32,
    epsilon: f32,
}

/// A norm whose weight is one constant. Its passes take a scratch row as wide as a head.
#[derive(Clone, Copy)]
pub(crate) struct WeightlessNorm {
    pub factor: f32,
    pub epsilon: f32,
}

/// One of `count` equal parts of so many columns.
fn part(columns: usize, count: usize, index: usize) -> Range<usize> {
    columns / count * index..columns / count * (index + 1)
}

impl Norm {
    pub fn new(weights: &mut UnitWeights, arch: &Architecture, module: &str, size: usize) -> Self {
        Self::of_tensor(weights, arch, &weight_of(module), size)
    }

    pub fn of_tensor(
        weights: &mut UnitWeights,
        arch: &Architecture,
        name: &str,
        size: usize,
    ) -> Self {
        let weight = weights.base().vectors([(name.into(), size)], None);
        Self { weight, streams: 1, offset: arch.norm_offset, epsilon: arch.norm_epsilon }
    }

    /// A norm of each of so many residual streams.
    pub fn of_streams(
        weights: &mut UnitWeights,
        arch: &Architecture,
        module: &str,
        streams: usize,
    ) -> Self {
        Self { streams, ..Self::new(weights, arch, module, streams * arch.hidden) }
    }

    /// The same with a weight that is not centred, whatever the model's other norms are.
    pub fn uncentred(self) -> Self {
        Self { offset: 0.0, ..self }
    }

    /// The same for an input that should first have been divided by `divisor`.
    pub fn after_dividing_by(self, divisor: f32) -> Self {
        Self { epsilon: self.epsilon * divisor * divisor, ..self }
    }

    pub fn forward(&self, ops: &mut Ops, out: impl Into<Activation>, x: Matrix) -> Result<()> {
        let Activation { values: out, peaks } = out.into();
        let Self { offset, epsilon, streams, .. } = *self;
        (0..streams).try_for_each(|stream| {
            let own = |matrix: Matrix| matrix.col_range(part(matrix.cols(), streams, stream));
            let weight = own(ops.weight(self.weight));
            ops.run(Op::RmsNorm { out: own(out), x: own(x), weight, offset, epsilon, peaks })
        })
    }

    /// `scratch` is from [`Workspace::norm_scratch`](crate::pass::Workspace::norm_scratch).
    pub fn backward(
        &self,
        ops: &mut Ops,
        scratch: Region,
        dx: Destination,
        dy: Matrix,
        x: Matrix,
    ) -> Result<()> {
        let Self { offset, epsilon, streams, .. } = *self;
        let Destination { matrix: dx, write } = dx;
        (0..streams).try_for_each(|stream| {
            let own = |matrix: Matrix| matrix.col_range(part(matrix.cols(), streams, stream));
            let [dx, dy, x, weight] = [dx, dy, x, ops.weight(self.weight)].map(own);
            if self.weight.trained {
                let inverses = scratch.matrix(x.rows(), x.cols() / weight.cols(), DType::F32);
                let out = own(ops.gradient(self.weight)?);
                ops.run(Op::RmsNormWeightGradient { out, dy, x, inverses, epsilon })?;
            }
            ops.run(Op::RmsNormBackward { dx, dy, x, weight, offset, epsilon, write })
        })
    }
}

impl WeightlessNorm {
    pub fn forward(self, ops: &mut Ops, weight: Matrix, out: Matrix, x: Matrix) -> Result<()> {
        let Self { factor: offset, epsilon } = self;
        ops.run(Op::Zero { out: weight })?;
        ops.run(Op::RmsNorm { out, x, weight, offset, epsilon, peaks: None })
    }

    pub fn backward(
        self,
        ops: &mut Ops,
        weight: Matrix,
        dx: Destination,
        dy: Matrix,
        x: Matrix,
    ) -> Result<()> {
        let Self { factor: offset, epsilon } = self;
        let Destination { matrix: dx, write } = dx;
        ops.run(Op::Zero { out: weight })?;
        ops.run(Op::RmsNormBackward { dx, dy, x, weight, offset, epsilon, write })
    }
}

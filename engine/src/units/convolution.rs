//! A short causal convolution of each channel, and then SiLU.

use rpipe_devices::{CONV_TAPS, Matrix, Op};

use super::weights::UnitWeights;
use crate::arch::names::weight_of;
use crate::error::Result;
use crate::pass::Ops;
use crate::tensors::Place;

#[derive(Clone, Copy)]
pub(super) struct ShortConv {
    taps: Place,
    dilation: usize,
}

impl ShortConv {
    pub fn new(weights: &mut UnitWeights, module: &str, channels: usize, dilation: usize) -> Self {
        Self { taps: weights.base().any(&weight_of(module), &[channels, 1, CONV_TAPS]), dilation }
    }

    /// How far back it sees.
    pub fn history(self) -> usize {
        (CONV_TAPS - 1) * self.dilation
    }

    /// `x` may have its [`ShortConv::history`] in front.
    pub fn forward(self, ops: &mut Ops, out: Matrix, x: Matrix) -> Result<()> {
        let weight = ops.weight(self.taps);
        ops.run(Op::CausalConv {
            out,
            x,
            weight,
            bounds: ops.batch.bounds,
            dilation: self.dilation,
        })
    }

    /// Replaces `x` with its gradient, and spoils `dy`.
    pub fn backward(self, ops: &mut Ops, x: Matrix, dy: Matrix) -> Result<()> {
        ops.run(Op::CausalConvBackward {
            x,
            dy,
            weight: ops.weight(self.taps),
            bounds: ops.batch.bounds,
            dilation: self.dilation,
            d_weight: self.taps.trained.then(|| ops.gradient(self.taps)).transpose()?,
        })
    }

    /// While text is generated: puts `history` in front of the newest tokens, with which `window`
    /// ends, and keeps the end of both as the next history.
    pub fn remember(self, ops: &mut Ops, window: Matrix, history: Matrix) -> Result<()> {
        ops.run(Op::Copy { out: window.row_range(0..self.history()), x: history })?;
        let end = window.row_range(window.rows() - self.history()..window.rows());
        ops.run(Op::Copy { out: history, x: end })
    }
}

//! A short causal convolution of each channel, and then SiLU.

use rpipe_devices::{CONV_TAPS, Matrix, Op};

use super::decoding::DecodedText;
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

    pub fn forward(self, ops: &mut Ops, out: Matrix, x: Matrix) -> Result<()> {
        self.convolve(ops, out, x, ops.batch.bounds)
    }

    fn convolve(self, ops: &mut Ops, out: Matrix, x: Matrix, bounds: Matrix) -> Result<()> {
        let weight = ops.weight(self.taps);
        ops.run(Op::CausalConv { out, x, weight, bounds, dilation: self.dilation })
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

    /// The forward pass for a text's rows of `x`, after the `history` of its earlier ones, which it brings
    /// up to date. `window` is scratch for both.
    pub fn decode(
        self,
        ops: &mut Ops,
        out: Matrix,
        x: Matrix,
        text: &DecodedText,
        ConvHistory { history, window }: ConvHistory,
    ) -> Result<()> {
        let tokens = text.rows.len();
        let window = window.row_range(0..self.history() + tokens);
        let earlier = window.row_range(0..self.history());
        ops.run(if text.is_new() {
            Op::Zero { out: earlier }
        } else {
            Op::Copy { out: earlier, x: history }
        })?;
        ops.run(Op::Copy { out: window.row_range(self.history()..window.rows()), x: text.of(x) })?;
        ops.run(Op::Copy { out: history, x: window.row_range(tokens..window.rows()) })?;
        self.convolve(ops, text.of(out), window, text.of(ops.batch.bounds))
    }
}

/// The buffers of [`ShortConv::decode`].
pub(super) struct ConvHistory {
    pub history: Matrix,
    pub window: Matrix,
}

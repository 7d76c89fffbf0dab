//! A depthwise causal convolution with its SiLU.

use rayon::prelude::*;

use super::gates::{Activate, Silu};
use super::pieces;
use super::rowwise::rows;
use super::simd::{vectorized, with_scratch};
use super::view::MatrixView;
use crate::{CONV_TAPS, Write};

/// The channels whose weight gradients one task sums.
const STRIP: usize = 256;

/// A convolution's weights, and the examples that it runs over.
pub(super) struct Convolution<'a> {
    /// Every channel's weight of the token that is so many taps earlier.
    by_lag: [Vec<f32>; CONV_TAPS],
    bounds: MatrixView<'a>,
    /// The tokens from one tap to the next.
    dilation: usize,
}

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
        *sum += a * b;
    }
}

impl<'a> Convolution<'a> {
    pub fn new(weight: MatrixView, bounds: MatrixView<'a>, dilation: usize) -> Self {
        let mut all = vec![0.0; weight.rows * CONV_TAPS];
        weight.flat().load(0, 0, &mut all);
        let of_lag =
            |lag| all.iter().skip(CONV_TAPS - 1 - lag).step_by(CONV_TAPS).copied().collect();
        Self { by_lag: std::array::from_fn(of_lag), bounds, dilation }
    }

    /// How many tokens the one in `row` sees, itself included, where `past` come before the first row.
    #[inline(always)]
    fn reach(&self, row: usize, past: usize) -> usize {
        CONV_TAPS.min((past + row - self.bounds.index(row, 0)) / self.dilation + 1)
    }

    /// Before the SiLU.
    #[inline(always)]
    fn convolve(&self, sums: &mut [f32], x: MatrixView, row: usize, spare: &mut [f32]) {
        let past = x.rows - self.bounds.rows;
        sums.fill(0.0);
        for lag in (0..self.reach(row, past)).rev() {
            add_products(
                sums,
                x.read(past + row - lag * self.dilation, 0, spare),
                &self.by_lag[lag],
            );
        }
    }

    pub fn forward(&self, out: MatrixView, x: MatrixView) {
        rows!(out, |row, [sums, spare]| {
            self.convolve(sums, x, row, spare);
            sums.iter_mut().for_each(|sum| *sum = Silu::value(*sum));
            out.store(row, 0, sums, Write::Set);
        });
    }

    pub fn backward(&self, x: MatrixView, dy: MatrixView, d_weight: Option<MatrixView>) {
        rows!(dy, |row, [sums, spare]| {
            self.convolve(sums, x, row, spare);
            let dys = dy.edit(row, spare);
            dys.iter_mut().zip(&*sums).for_each(|(dy, sum)| *dy *= Silu::slope(*sum));
            dy.save(row, dys);
        });
        if let Some(d_weight) = d_weight {
            self.weight_gradient(d_weight, dy, x);
        }
        rows!(x, |row, [sums, spare]| {
            sums.fill(0.0);
            let seeing = (row..self.bounds.index(row, 1)).step_by(self.dilation);
            for (token, weights) in seeing.zip(&self.by_lag) {
                add_products(sums, dy.read(token, 0, spare), weights);
            }
            x.store(row, 0, sums, Write::Set);
        });
    }

    fn weight_gradient(&self, d_weight: MatrixView, dy: MatrixView, x: MatrixView) {
        Vec::from_iter(pieces(x.cols, STRIP)).into_par_iter().for_each(|channels| {
            let mut by_lag = [[0.0; STRIP]; CONV_TAPS];
            with_scratch([channels.len(); 2], |[spare_dy, spare_x]| {
                vectorized(
                    #[inline(always)]
                    || {
                        for row in 0..x.rows {
                            let dys = dy.read(row, channels.start, spare_dy);
                            for (lag, sums) in by_lag[..self.reach(row, 0)].iter_mut().enumerate() {
                                let token = row - lag * self.dilation;
                                add_products(sums, dys, x.read(token, channels.start, spare_x));
                            }
                        }
                    },
                );
            });
            for (at, channel) in channels.enumerate() {
                let taps: [f32; CONV_TAPS] =
                    std::array::from_fn(|tap| by_lag[CONV_TAPS - 1 - tap][at]);
                d_weight.store(channel, 0, &taps, Write::Add);
            }
        });
    }
}

//! Operations in which each row stands alone.

use rayon::prelude::*;

use super::pieces;
use super::simd::{self, vectorized, with_scratch};
use super::view::MatrixView;
use crate::{Rotation, Write, random};

/// Elements in one thread's share: enough to be worth handing over.
const GRAIN: usize = 1 << 14;

/// Calls `body` with each row's index and `N` spare rows as wide as `shape`.
pub(super) fn each_row<const N: usize>(
    shape: MatrixView,
    body: impl Fn(usize, [&mut [f32]; N]) + Sync,
) {
    if shape.cols == 0 {
        return;
    }
    let shares: Vec<_> = pieces(shape.rows, GRAIN.div_ceil(shape.cols)).collect();
    shares.into_par_iter().for_each(|rows| {
        with_scratch([shape.cols; N], |mut spare| {
            vectorized(
                #[inline(always)]
                || {
                    for row in rows {
                        body(row, spare.each_mut().map(|values| &mut **values));
                    }
                },
            );
        });
    });
}

/// [`each_row`], with the body inlined so that it is compiled for each instruction set.
macro_rules! rows {
    ($shape:expr, |$row:ident, $spare:pat_param| $body:expr) => {
        $crate::cpu::rowwise::each_row(
            $shape,
            #[inline(always)]
            |$row, $spare| $body,
        )
    };
}

pub(super) use rows;

pub(super) fn zero(out: MatrixView) {
    rows!(out, |row, [zeros]| {
        zeros.fill(0.0);
        out.store(row, 0, zeros, Write::Set);
    });
}

pub(super) fn copy(out: MatrixView, x: MatrixView) {
    rows!(out, |row, []| out.copy_row(row, x));
}

pub(super) fn copy_heads(
    out: MatrixView,
    x: MatrixView,
    head_dim: usize,
    out_step: usize,
    x_step: usize,
) {
    rows!(out, |row, []| {
        for (to, from) in (0..out.cols).step_by(out_step).zip((0..).step_by(x_step)) {
            let head = x.part(0..x.rows, from..from + head_dim);
            out.part(0..out.rows, to..to + head_dim).copy_row(row, head);
        }
    });
}

/// On the calling thread alone, so that a copy stream needs no pool.
pub(super) fn narrow(out: MatrixView, x: MatrixView) {
    with_scratch([out.cols], |[spare]| {
        vectorized(
            #[inline(always)]
            || {
                for row in 0..out.rows {
                    out.store(row, 0, x.read(row, 0, spare), Write::Set);
                }
            },
        );
    });
}

pub(super) fn add_bias(x: MatrixView, bias: MatrixView) {
    rows!(x, |row, [spare]| x.store(row, 0, bias.read(0, 0, spare), Write::Add));
}

pub(super) fn gather(out: MatrixView, x: MatrixView, rows: MatrixView) {
    rows!(out, |row, [spare]| {
        let Some(pick) = rows.index_if_any(row, 0) else { return };
        out.store(row, 0, x.read(pick, 0, spare), Write::Set);
    });
}

pub(super) fn scatter(out: MatrixView, x: MatrixView, rows: MatrixView) {
    rows!(x, |row, [spare]| {
        out.store(rows.index(row, 0), 0, x.read(row, 0, spare), Write::Set);
    });
}

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (simd::dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

/// `out` has a column for each group of `x`.
pub(super) fn inverse_rms_of_groups(out: MatrixView, x: MatrixView, epsilon: f32) {
    rows!(x, |row, [spare]| {
        for (index, group) in x.read(row, 0, spare).chunks_exact(x.cols / out.cols).enumerate() {
            out.store(row, index, &[inverse_rms(group, epsilon)], Write::Set);
        }
    });
}

pub(super) fn rms_norm(
    out: MatrixView,
    x: MatrixView,
    weight: MatrixView,
    offset: f32,
    epsilon: f32,
) {
    rows!(x, |row, [spare_out, spare_x, spare_weight]| {
        let weight = weight.read(0, 0, &mut spare_weight[..weight.cols]);
        let values = out.blank(row, spare_out);
        let groups = x.read(row, 0, spare_x).chunks_exact(weight.len());
        for (values, x) in values.chunks_exact_mut(weight.len()).zip(groups) {
            let inverse = inverse_rms(x, epsilon);
            for ((value, x), weight) in values.iter_mut().zip(x).zip(weight) {
                *value = x * inverse * (offset + weight);
            }
        }
        out.save(row, values);
    });
}

pub(super) fn rms_norm_backward(
    dx: MatrixView,
    dy: MatrixView,
    x: MatrixView,
    weight: MatrixView,
    offset: f32,
    epsilon: f32,
    write: Write,
) {
    rows!(x, |row, [gradient, spare_x, spare_weight]| {
        let weight = weight.read(0, 0, &mut spare_weight[..weight.cols]);
        let groups = x.read(row, 0, spare_x).chunks_exact(weight.len());
        dy.load(row, 0, gradient);
        for (gradient, x) in gradient.chunks_exact_mut(weight.len()).zip(groups) {
            for (gradient, weight) in gradient.iter_mut().zip(weight) {
                *gradient *= offset + weight;
            }
            let inverse = inverse_rms(x, epsilon);
            let along = simd::dot(gradient, x) * inverse * inverse / x.len() as f32;
            for (gradient, x) in gradient.iter_mut().zip(x) {
                *gradient = inverse * (*gradient - along * x);
            }
        }
        dx.store(row, 0, gradient, write);
    });
}

pub(super) fn rope(x: MatrixView, angles: MatrixView, head_dim: usize, turn: Rotation) {
    let half = angles.cols / 2;
    let sign = if turn == Rotation::Forward { 1.0 } else { -1.0 };
    rows!(x, |row, [values, spare]| {
        let (cos, sin) = angles.read(row, 0, &mut spare[..2 * half]).split_at(half);
        let values = x.edit(row, values);
        for head in values.chunks_exact_mut(head_dim) {
            let (low, high) = head.split_at_mut(half);
            for (((low, high), cos), sin) in low.iter_mut().zip(high).zip(cos).zip(sin) {
                let sin = sign * sin;
                (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
            }
        }
        x.save(row, values);
    });
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + simd::exp(-x))
}

/// Replaces each logit with `cap · tanh(logit / cap)`, and puts the derivative of that in `slopes`.
#[inline(always)]
pub(super) fn soft_cap(logits: &mut [f32], cap: Option<f32>, slopes: &mut [f32]) {
    let Some(cap) = cap else { return };
    let inner = 2.0 / cap;
    for (logit, slope) in logits.iter_mut().zip(slopes) {
        let tanh = 2.0 * sigmoid(inner * *logit) - 1.0;
        *logit = cap * tanh;
        *slope = 1.0 - tanh * tanh;
    }
}

/// Takes `gradients` back through [`soft_cap`].
#[inline(always)]
pub(super) fn soft_cap_backward(gradients: &mut [f32], cap: Option<f32>, slopes: &[f32]) {
    if cap.is_some() {
        gradients.iter_mut().zip(slopes).for_each(|(gradient, slope)| *gradient *= slope);
    }
}

pub(super) fn cross_entropy(
    logits: MatrixView,
    labels: MatrixView,
    weights: MatrixView,
    losses: MatrixView,
    scale: f32,
    cap: Option<f32>,
) {
    rows!(logits, |row, [values, slopes]| {
        let values = logits.edit(row, values);
        soft_cap(values, cap, slopes);
        let label = labels.index(row, 0);
        let largest = simd::max(values);
        let picked = values[label];
        let hit = f32::from(picked == largest && simd::max(&values[..label]) < largest);
        let sum = simd::exp_and_sum(values, largest);
        losses.store(row, 0, &[sum.ln() + (largest - picked), hit], Write::Set);
        let mut weight = [0.0];
        weights.load(row, 0, &mut weight);
        let scale = scale * weight[0];
        simd::scale(values, scale / sum);
        values[label] -= scale;
        soft_cap_backward(values, cap, slopes);
        logits.save(row, values);
    });
}

pub(super) fn scale(out: MatrixView, x: MatrixView, factor: f32, write: Write) {
    rows!(out, |row, [values]| {
        x.load(row, 0, values);
        values.iter_mut().for_each(|value| *value *= factor);
        out.store(row, 0, values, write);
    });
}

pub(super) fn dropout(
    out: MatrixView,
    x: MatrixView,
    probability: f32,
    key: u64,
    first: u64,
    write: Write,
) {
    let boost = 1.0 / (1.0 - probability);
    rows!(out, |row, [values]| {
        x.load(row, 0, values);
        for (value, position) in values.iter_mut().zip((first + row as u64) * x.cols as u64..) {
            let kept = random::unit(key, position) >= probability;
            *value = if kept { *value * boost } else { 0.0 };
        }
        out.store(row, 0, values, write);
    });
}

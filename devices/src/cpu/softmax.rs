//! The host's arithmetic on one token's logits, from which it draws the next.

use super::rowwise;
use super::simd::{self, vectorized};

/// The logits that [`to_weights`] adds up at a time.
pub const SOFTMAX_RUN: usize = 512;

/// Replaces each logit `z` with `cap · tanh(z / cap)`.
pub fn soft_cap(logits: &mut [f32], cap: f32) {
    let mut slopes = [0.0; SOFTMAX_RUN];
    vectorized(
        #[inline(always)]
        || {
            for run in logits.chunks_mut(SOFTMAX_RUN) {
                let slopes = &mut slopes[..run.len()];
                rowwise::soft_cap(run, Some(cap), slopes);
            }
        },
    );
}

/// The largest of `logits`, unless any is not finite.
pub fn largest(logits: &[f32]) -> Option<f32> {
    vectorized(
        #[inline(always)]
        || {
            let is_finite = logits.iter().fold(true, |all, logit| all & logit.is_finite());
            is_finite.then_some(simd::max(logits))
        },
    )
}

/// Replaces each logit with `exp(factor · (logit − peak))`, and gives the sum of each [`SOFTMAX_RUN`].
pub fn to_weights(logits: &mut [f32], peak: f32, factor: f32) -> Vec<f32> {
    let mut sums = Vec::with_capacity(logits.len().div_ceil(SOFTMAX_RUN));
    vectorized(
        #[inline(always)]
        || {
            for run in logits.chunks_mut(SOFTMAX_RUN) {
                run.iter_mut().for_each(|logit| *logit = factor * (*logit - peak));
                sums.push(simd::exp_and_sum(run, 0.0));
            }
        },
    );
    sums
}

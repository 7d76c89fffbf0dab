//! Matmuls with INT8 factors: how values become codes, and the operands of the operations.
//!
//! `H` is the orthonormal Hadamard transform on each [`GROUP`] of values. It is its own inverse, and
//! spreads an outlier over its group. Sums of codes are exact, so every back end gives the same integers.

mod hadamard;

use crate::{Matrix, RowGroups, Stack, Write};
pub(crate) use hadamard::{NORMALIZER, rotate};

/// The values that are rotated together. Every size of an INT8 matmul but its rows is a multiple of it.
pub const GROUP: usize = 64;
/// The largest inner size whose sums fit 32 bits.
pub const DEEPEST: usize = 1 << 17;

const LARGEST_CODE: f32 = 127.0;
/// 2⁻⁶⁰: the product of two is still normal.
const SMALLEST_SCALE: f32 = f32::from_bits(67 << 23);

/// The scale that gives a [`crate::fp8::peak`] the largest code. It is NaN if that is not finite, so that
/// an overflow reaches the matmul's result.
#[inline(always)]
pub(crate) fn scale(peak: u32) -> f32 {
    if peak >= f32::INFINITY.to_bits() {
        return f32::NAN;
    }
    (f32::from_bits(peak) / LARGEST_CODE).max(SMALLEST_SCALE)
}

/// The nearest whole number to a value within ±127, with ties to even.
#[inline(always)]
pub(crate) fn code(value: f32) -> i8 {
    // Adding 1.5 · 2²³ rounds, and leaves the result in the low bits.
    (value + 12_582_912.0).to_bits() as i8
}

/// Packs one group of rotated weights with this `peak`: their codes, and their scale in bf16.
#[inline(always)]
pub(crate) fn encode_group(values: &[f32], peak: f32, codes: &mut [u8], stored_scale: &mut [u8]) {
    let rounded_up = scale(peak.to_bits()).to_bits().div_ceil(1 << 16) as u16;
    stored_scale.copy_from_slice(&rounded_up.to_le_bytes());
    let inverse = widen_scale(rounded_up).recip();
    for (stored, value) in codes.iter_mut().zip(values) {
        *stored = code(value * inverse) as u8;
    }
}

#[inline(always)]
pub(crate) fn widen_scale(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds each row of `x · H` under a scale of its own.
#[derive(Clone, Copy, Debug)]
pub struct Int8Rows {
    /// I8, shaped as `x`.
    pub codes: Matrix,
    /// f32 `[1, rows]`.
    pub scales: Matrix,
    /// In bf16.
    pub x: Matrix,
    /// f32 `[1, cols]` for each group. If it is given, it multiplies the columns, and `H` does not.
    pub column_scales: Option<Stack>,
    /// Rows outside these are left alone. Without them, all rows are one group.
    pub groups: Option<RowGroups>,
}

/// Brings weights in [`crate::Packing::Int8`] under one scale for each row: the largest of its groups'.
#[derive(Clone, Copy, Debug)]
pub struct Int8Weights {
    /// I8 `[rows, cols]`.
    pub plain: Option<Stack>,
    /// I8 `[cols, rows]`. Cards multiply such factors only along their rows.
    pub transposed: Option<Stack>,
    /// f32 `[1, rows]`.
    pub scales: Stack,
    /// Their dense bytes, typed E4M3, with a row for each run.
    pub runs: Stack,
    /// The matrix of a group that has no rows is left alone.
    pub groups: Option<RowGroups>,
}

impl Int8Weights {
    pub(crate) fn rows(self) -> usize {
        self.scales.first.cols()
    }

    pub(crate) fn cols(self) -> usize {
        let of_plain = self.plain.map(|plain| plain.first.cols);
        of_plain.or(self.transposed.map(|transposed| transposed.first.rows)).unwrap_or(0)
    }
}

/// `out (+)= a_scales ⊙ (a · bᵀ) ⊙ b_scales + bias`, with exact sums.
#[derive(Clone, Copy, Debug)]
pub struct Int8MatMul {
    /// bf16 or f32 `[rows, cols]`.
    pub out: Matrix,
    /// I8 `[rows, depth]`, with no code of −128.
    pub a: Matrix,
    /// f32 `[1, rows]`.
    pub a_scales: Matrix,
    /// I8 `[cols, depth]` for each group.
    pub b: Stack,
    /// f32 `[1, cols]` for each group. Without them, the product is multiplied by `H` instead.
    pub b_scales: Option<Stack>,
    /// bf16 `[1, cols]` for each group.
    pub bias: Option<Stack>,
    /// Whether `out` is added to.
    pub write: Write,
    /// As for [`Int8Rows`].
    pub groups: Option<RowGroups>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_the_nearest_and_a_scale_keeps_an_overflow() {
        assert_eq!([-127.2, -2.5, -0.4, 0.5, 1.5, 127.0].map(code), [-127, -2, 0, 0, 2, 127]);
        assert_eq!([254.0, 0.0].map(|peak: f32| scale(peak.to_bits())), [2.0, 2f32.powi(-60)]);
        assert!(scale(f32::INFINITY.to_bits()).is_nan());
    }
}

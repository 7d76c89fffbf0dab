//! Matmuls of a few rows by transposed weights, which are read once, where they are.
//!
//! Each element is a dot product: vectors run along the inner dimension, and are added up at the end.
//! So no row's result depends on the other rows, or on how the output is shared out.

use std::ops::Range;

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::MatMul;
use crate::DType;
use crate::cpu::simd::{self, with_scratch};
use crate::cpu::view::MatrixView;
use crate::cpu::{pieces, prefetch};

/// The rows of weights in a tile.
const COLS: usize = 4;
/// The most of those in a task.
const WIDEST: usize = 512;
/// A matmul with fewer weights is not worth waking another thread for.
const SHARED_FROM: usize = 1 << 15;
/// Weights are asked for at least this many bytes before they are read.
const AHEAD: usize = 8 << 10;

/// The vector instructions of a dot product.
pub trait DotProducts: Copy {
    type Vector: Copy;
    type Sum: Copy;
    /// The bytes of a vector.
    const BYTES: usize = size_of::<Self::Vector>();
    /// Whether registers hold a tile of six rows.
    const IS_ROOMY: bool;

    fn zero(self) -> Self::Sum;

    /// A vector of so many `bytes`, and then zeros.
    ///
    /// # Safety
    /// Those must be readable, and whole elements.
    unsafe fn load(self, from: *const u8, bytes: usize) -> Self::Vector;

    fn add_products(self, sum: Self::Sum, a: Self::Vector, b: Self::Vector) -> Self::Sum;

    /// Adds up each one's lanes, all in the same order.
    fn totals(self, sums: [Self::Sum; COLS]) -> [f32; COLS];
}

#[derive(Clone, Copy)]
struct InF32<S>(S);

impl<S: Simd> DotProducts for InF32<S> {
    type Vector = S::f32s;
    type Sum = S::f32s;
    const IS_ROOMY: bool = S::REGISTER_COUNT >= 32;

    #[inline(always)]
    fn zero(self) -> S::f32s {
        self.0.splat_f32s(0.0)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8, bytes: usize) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe {
            if bytes == Self::BYTES {
                return from.cast::<S::f32s>().read_unaligned();
            }
            let values = std::slice::from_raw_parts(from.cast(), bytes / size_of::<f32>());
            self.0.partial_load_f32s(values)
        }
    }

    #[inline(always)]
    fn add_products(self, sum: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        self.0.mul_add_e_f32s(a, b, sum)
    }

    #[inline(always)]
    fn totals(self, sums: [S::f32s; COLS]) -> [f32; COLS] {
        let mut totals = [0.0; COLS];
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = self.0.reduce_sum_f32s(sum);
        }
        totals
    }
}

impl MatMul<'_> {
    /// Whether both factors are stored along the inner dimension.
    pub(in crate::cpu) fn is_of_dots(&self) -> bool {
        !self.a.transposed && self.b.transposed
    }

    /// Runs `kernel` on each part of the output, on so many `threads` of the current pool.
    pub(super) fn share_dots(self, threads: usize, kernel: impl Fn(DotsTask) + Sync) {
        let Self { out, a, .. } = self;
        if out.rows == 0 || out.cols == 0 {
            return;
        }
        let is_shared = threads > 1 && out.rows * out.cols * a.cols() >= SHARED_FROM;
        let tasks = out.cols.div_ceil(WIDEST).next_multiple_of(if is_shared { threads } else { 1 });
        let width = out.cols.div_ceil(tasks).next_multiple_of(COLS);
        let run = |cols: Range<usize>| kernel(DotsTask(self.part(0..out.rows, cols)));
        if is_shared {
            Vec::from_iter(pieces(out.cols, width)).into_par_iter().for_each(run);
        } else {
            pieces(out.cols, width).for_each(run);
        }
    }
}

/// One thread's columns of the output.
#[derive(Clone, Copy)]
pub struct DotsTask<'a>(MatMul<'a>);

impl WithSimd for DotsTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.run(InF32(simd), DType::F32);
    }
}

impl DotsTask<'_> {
    /// Factors that are not of the `dtype` that `kernel` takes are widened first.
    #[inline(always)]
    pub fn run<K: DotProducts>(self, kernel: K, dtype: DType) {
        let MatMul { out, a, b, scale, write } = self.0;
        let depth = a.cols();
        let widens = a.stored.dtype != dtype;
        let stride = out.cols.next_multiple_of(COLS);
        let [of_a, of_b] = [out.rows, COLS].map(|rows| if widens { rows * depth } else { 0 });
        let row_bytes = b.stored.stride * b.stored.dtype.size();
        let lead = AHEAD.div_ceil(COLS * row_bytes) * COLS * row_bytes;
        with_scratch(
            [out.rows * stride, of_a, of_b],
            #[inline(always)]
            |[sums, wide_a, wide_b]| {
                let a = if widens { a.stored.widened(wide_a) } else { a.stored };
                for cols in pieces(out.cols, COLS) {
                    let stored = b.stored.part(cols.clone(), 0..depth);
                    let mut band = DotBand {
                        a,
                        weights: if widens { stored.widened(wide_b) } else { stored },
                        sums: &mut sums[cols.start..],
                        stride,
                        ahead: stored.at::<u8>(0, 0, 0) as usize + lead,
                        ahead_stride: row_bytes,
                    };
                    band.run(kernel);
                }
                for (row, sums) in sums.chunks_exact_mut(stride).enumerate() {
                    simd::scale(sums, scale);
                    out.store(row, 0, &sums[..out.cols], write);
                }
            },
        );
    }
}

/// Every row of `a` by up to [`COLS`] rows of weights.
struct DotBand<'a> {
    a: MatrixView<'a>,
    weights: MatrixView<'a>,
    /// It has [`COLS`] for each row, a `stride` apart.
    sums: &'a mut [f32],
    stride: usize,
    /// The address of some later weights, and the bytes between their rows.
    ahead: usize,
    ahead_stride: usize,
}

impl DotBand<'_> {
    #[inline(always)]
    fn run<K: DotProducts>(&mut self, kernel: K) {
        let mut row = 0;
        // The first tiles each fetch a share of the later weights, so that the requests are spread out.
        let tiles = self.a.rows.div_ceil(if K::IS_ROOMY { 6 } else { 3 });
        let mut shares = pieces(COLS, COLS.div_ceil(tiles));
        while row < self.a.rows {
            let fetched = shares.next().unwrap_or_default();
            row += match self.a.rows - row {
                6.. if K::IS_ROOMY => self.tile::<K, 6>(kernel, row, fetched),
                4.. if K::IS_ROOMY => self.tile::<K, 4>(kernel, row, fetched),
                3.. if !K::IS_ROOMY => self.tile::<K, 3>(kernel, row, fetched),
                2.. => self.tile::<K, 2>(kernel, row, fetched),
                _ => self.tile::<K, 1>(kernel, row, fetched),
            };
        }
    }

    /// `R` rows from `first` on, and returns `R`. Rows of weights past the last repeat it.
    #[inline(always)]
    fn tile<K: DotProducts, const R: usize>(
        &mut self,
        kernel: K,
        first: usize,
        fetched: Range<usize>,
    ) -> usize {
        let Self { a, weights, .. } = *self;
        let bytes = a.cols * a.dtype.size();
        let start = |matrix: MatrixView, row| matrix.at::<u8>(row, 0, a.cols).cast_const();
        let rows: [_; R] = std::array::from_fn(|row| start(a, first + row));
        let cols: [_; COLS] = std::array::from_fn(|col| start(weights, col.min(weights.rows - 1)));
        let mut sums = [[kernel.zero(); COLS]; R];
        let whole = bytes / K::BYTES * K::BYTES;
        let fetching = if fetched.is_empty() { 0 } else { whole };
        for at in (0..fetching).step_by(K::BYTES) {
            for row in fetched.clone() {
                prefetch::fetch(self.ahead + row * self.ahead_stride + at);
            }
            // SAFETY: each row of both factors has `bytes`.
            unsafe { add_step(kernel, &mut sums, rows, cols, at..at + K::BYTES) };
        }
        for at in (fetching..whole).step_by(K::BYTES) {
            // SAFETY: as above.
            unsafe { add_step(kernel, &mut sums, rows, cols, at..at + K::BYTES) };
        }
        if whole < bytes {
            // SAFETY: as above.
            unsafe { add_step(kernel, &mut sums, rows, cols, whole..bytes) };
        }
        for (row, sums) in sums.into_iter().enumerate() {
            self.sums[(first + row) * self.stride..][..COLS].copy_from_slice(&kernel.totals(sums));
        }
        R
    }
}

/// # Safety
/// All `rows` and `cols` must have these `bytes`, which are up to a vector of whole elements.
#[inline(always)]
unsafe fn add_step<K: DotProducts, const R: usize>(
    kernel: K,
    sums: &mut [[K::Sum; COLS]; R],
    rows: [*const u8; R],
    cols: [*const u8; COLS],
    bytes: Range<usize>,
) {
    let count = bytes.end - bytes.start;
    // SAFETY: the caller's promise.
    unsafe {
        // With three rows, the sums, these and one vector of weights just fill 16 registers.
        let mut a = [kernel.load(rows[0].add(bytes.start), count); R];
        for row in 1..R {
            a[row] = kernel.load(rows[row].add(bytes.start), count);
        }
        for col in 0..COLS {
            let weights = kernel.load(cols[col].add(bytes.start), count);
            for row in 0..R {
                sums[row][col] = kernel.add_products(sums[row][col], a[row], weights);
            }
        }
    }
}

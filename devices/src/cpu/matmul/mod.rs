//! Matrix multiplication.
//!
//! A block of the right factor is packed into panels that stay in L2. A few rows of the left factor
//! at a time then run across them, while the next block is fetched. Each element's sum is cut only at
//! depths that follow from the shapes, so how the output is shared out changes nothing.

#[cfg_attr(not(target_arch = "x86_64"), path = "no_bf16.rs")]
mod bf16;
mod dots;
mod fusion;
mod in_cache;
mod operands;
mod task;
mod widened;

use std::ops::Range;

use rayon::prelude::*;

use super::simd::vectorized;
use super::view::MatrixView;
use crate::{DType, Write};
pub(super) use bf16::NativeBf16;
pub(super) use fusion::Deferred;
pub(super) use in_cache::{FactorShape, Kernel, Right};
pub(super) use operands::InCache;
pub(crate) use operands::{Factor, MatMul};
pub(super) use task::{Blocking, OutputShare};
use task::{MatmulTask, PANEL};

/// An adapter's gradient over this many tokens is worth summing in two halves.
const HALVED_FROM: usize = 256;

impl MatMul<'_> {
    /// As dot products, on so many `threads` of the current pool.
    pub(in crate::cpu) fn by_dots(self, native: Option<NativeBf16>, threads: usize) {
        let native = native.filter(|_| self.a.stored.dtype == DType::Bf16);
        self.share_dots(threads, |task| match native {
            Some(native) => native.run_dots(task),
            None => pulp::Arch::new().dispatch(task),
        });
    }

    /// On all threads of the current pool. `native` serves bf16 factors.
    pub fn parallel(self, native: Option<NativeBf16>) {
        self.parallel_after(native, &[]);
    }

    /// Of f32 factors, for a caller that is itself one of many tasks.
    pub fn on_this_thread(self) {
        self.on_threads(None, &[], 1);
    }

    /// For a caller that runs other matmuls beside it.
    pub(super) fn on_some_threads(self, native: Option<NativeBf16>, threads: usize) {
        if self.out.rows > 0 && self.out.cols > 0 {
            self.on_threads(native.filter(|_| self.a.stored.dtype == DType::Bf16), &[], threads);
        }
    }

    /// `fused` is for the native kernel alone.
    fn parallel_after(self, native: Option<NativeBf16>, fused: &[MatMul]) {
        if self.out.rows == 0 || self.out.cols == 0 {
            return;
        }
        let native = native.filter(|_| self.a.stored.dtype == DType::Bf16);
        let threads = rayon::current_num_threads();
        if native.is_some() && self.is_adapter_gradient() && self.a.cols() >= HALVED_FROM {
            self.in_halves(native, threads.div_ceil(2));
        } else {
            self.on_threads(native, fused, threads);
        }
    }

    /// Whether it sums over tokens into a thin f32 output.
    fn is_adapter_gradient(&self) -> bool {
        let Self { out, a, .. } = self;
        a.transposed && out.dtype == DType::F32 && out.rows.min(out.cols) <= PANEL
    }

    /// Sums each half of the tokens by itself, on the threads whose caches hold it.
    fn in_halves(self, native: Option<NativeBf16>, threads: usize) {
        let Self { out, a, b, .. } = self;
        let half = |inner: Range<usize>| Self {
            a: a.part(0..out.rows, inner.clone()),
            b: b.part(inner, 0..out.cols),
            ..self
        };
        let middle = a.cols() / 4 * 2;
        let first = half(0..middle);
        let second = || {
            let mut sums = vec![0.0; out.rows * out.cols];
            let out = MatrixView::tile(&mut sums, out.rows, out.cols, out.cols);
            MatMul { out, write: Write::Set, ..half(middle..a.cols()) }.on_threads(
                native,
                &[],
                threads,
            );
            sums
        };
        let ((), sums) = rayon::join(|| first.on_threads(native, &[], threads), second);
        vectorized(
            #[inline(always)]
            || {
                for (row, sums) in sums.chunks_exact(out.cols).enumerate() {
                    out.store(row, 0, sums, Write::Add);
                }
            },
        );
    }

    fn on_threads(self, native: Option<NativeBf16>, fused: &[MatMul], threads: usize) {
        let Self { out, a, b, .. } = self;
        let m = out.rows;
        let n = out.cols;
        let k = a.cols();
        let blocking = native.map_or_else(widened::blocking, |native| native.blocking(&self));
        let depth = blocking.depth(k);
        let threads = if m * n * k < 1 << 18 { 1 } else { threads };
        let shares = blocking.share_out(m, n, k, threads);
        (0..shares.len()).into_par_iter().with_max_len(1).for_each(|index| {
            let OutputShare { rows, cols } = &shares[index];
            // A thread takes neighbouring tasks, unless another steals them.
            let next = shares.get(index + 1).map(|next| b.part(0..depth, next.cols.clone()));
            let task = MatmulTask { matmul: self.part(rows.clone(), cols.clone()), depth, next };
            let Some(native) = native else { return widened::run(task) };
            let fused = fused.iter().filter_map(|early| early.within(out, rows, cols));
            native.run(task, &Vec::from_iter(fused));
        });
    }

    /// That which makes some rows and columns of the output.
    #[inline(always)]
    fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let inner = 0..self.a.cols();
        Self {
            out: self.out.part(rows.clone(), cols.clone()),
            a: self.a.part(rows, inner.clone()),
            b: self.b.part(inner, cols),
            ..self
        }
    }
}

//! Matrix products.
//!
//! A block of the right factor is packed, and widened to f32, into panels that stay in L2. A few
//! rows of the left factor at a time then run across them from L1, while the next block is fetched.
//! Each element's sum is cut only at depths that follow from the shapes, so how the output is shared
//! out changes nothing.

mod kernel;
mod pack;
mod task;

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::pieces;
use super::prefetch::Lines;
use super::simd::{self, LANES};
use super::view::View;
use crate::{Operand, Write};
use kernel::{Panels, ROWS, Strip};
use task::Task;

/// The columns of a packed block that is as deep as it may be.
const WIDTH: usize = 192;
/// The most columns held in registers, on any instruction set.
const PANEL: usize = 64;
/// The most rows in a task, which bounds the f32 sums of a 16-bit output.
const HEIGHT: usize = 1536;

#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    stored: View<'a>,
    transposed: bool,
}

impl From<Operand> for Factor<'_> {
    #[inline(always)]
    fn from(operand: Operand) -> Self {
        let transposed = matches!(operand, Operand::Transposed(_));
        Self { stored: operand.stored().into(), transposed }
    }
}

impl<'a> From<View<'a>> for Factor<'a> {
    #[inline(always)]
    fn from(stored: View<'a>) -> Self {
        Self { stored, transposed: false }
    }
}

impl Factor<'_> {
    #[inline(always)]
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    #[inline(always)]
    pub fn rows(self) -> usize {
        if self.transposed { self.stored.cols } else { self.stored.rows }
    }

    #[inline(always)]
    fn cols(self) -> usize {
        self.t().rows()
    }

    #[inline(always)]
    fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let (rows, cols) = if self.transposed { (cols, rows) } else { (rows, cols) };
        Self { stored: self.stored.part(rows, cols), ..self }
    }
}

/// The most inner steps between two visits to the output. With [`WIDTH`], it is half of a small L2
/// cache. Processors with AVX-512 have a larger one.
fn deepest() -> usize {
    if simd::lanes() == 16 { 576 } else { 320 }
}

/// `out (+)= scale · a · b` on all threads of the current pool.
pub(super) fn parallel(out: View, a: Factor, b: Factor, scale: f32, write: Write) {
    let (m, n, k) = (out.rows, out.cols, a.cols());
    if m == 0 || n == 0 {
        return;
    }
    let depth = k.div_ceil(k.div_ceil(deepest()));
    let threads = if m * n * k < 1 << 18 { 1 } else { rayon::current_num_threads() };
    let widest = if depth == k { deepest() * WIDTH / k.max(LANES) / PANEL * PANEL } else { WIDTH };
    let tasks = share_out(m, n, widest, threads);
    (0..tasks.len()).into_par_iter().with_max_len(1).for_each(|index| {
        // A thread takes neighbouring tasks, unless another steals them.
        let next = tasks.get(index + 1).map(|(_, cols)| b.part(0..depth, cols.clone()));
        let (rows, cols) = tasks[index].clone();
        let (a, b) = (a.part(rows.clone(), 0..k), b.part(0..k, cols.clone()));
        Arch::new().dispatch(Task { out: out.part(rows, cols), a, b, scale, write, depth, next });
    });
}

/// Cuts an `[m, n]` output into the rows and columns of tasks, so that all threads end together.
fn share_out(
    m: usize,
    n: usize,
    widest: usize,
    threads: usize,
) -> Vec<(Range<usize>, Range<usize>)> {
    // A task reads its part of each factor, which takes as long as about this many more rows and
    // columns would.
    const MORE: (usize, usize) = (24, 12);
    let (strips, vectors) = (m.div_ceil(ROWS), n.div_ceil(LANES));
    let cuts = (m.div_ceil(HEIGHT)..).take(threads).map(|bands| {
        let rounds = (bands * n.div_ceil(widest)).div_ceil(threads);
        let (bands, blocks) = (bands.min(strips), (rounds * threads / bands).min(vectors));
        let width = (rounds * vectors).div_ceil(blocks) * LANES + rounds * MORE.1;
        ((strips.div_ceil(bands) * ROWS + MORE.0) * width, bands, blocks)
    });
    let (_, bands, blocks) = cuts.min().expect("there is a thread");
    let even = |total: usize, unit: usize, parts: usize| {
        let border = move |part| total.min(total.div_ceil(unit) * part / parts * unit);
        (0..parts).map(move |part| border(part)..border(part + 1))
    };
    even(m, ROWS, bands)
        .flat_map(|rows| even(n, LANES, blocks).map(move |cols| (rows.clone(), cols)))
        .collect()
}

/// `out (+)= scale · a · b` on this thread, for small f32 matrices that need no packing. Meanwhile
/// fetches some of `ahead`.
pub(super) struct InCache<'a> {
    pub out: View<'a>,
    pub a: Factor<'a>,
    /// Its rows have the stride of `out`, and are padded to a multiple of [`LANES`].
    pub b: &'a [f32],
    pub scale: f32,
    pub write: Write,
    pub ahead: &'a mut [Lines],
}

impl InCache<'_> {
    pub fn run(self) {
        Arch::new().dispatch(self);
    }
}

impl WithSimd for InCache<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { out, a, b, scale, write, ahead } = self;
        let width = kernel::vectors::<S>() * S::F32_LANES;
        let b = Panels { values: b, width, step: out.stride, across: width };
        for rows in pieces(out.rows, ROWS) {
            let (out, a) = (out.part(rows.clone(), 0..out.cols), a.part(rows, 0..a.cols()));
            Strip { out, a, b, scale, write }.run(simd, ahead);
        }
    }
}

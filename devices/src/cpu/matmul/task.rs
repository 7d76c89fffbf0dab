//! One thread's part of a product: block after block of the right factor, and under each, strip
//! after strip of the left.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::kernel::{Panels, ROWS, Strip};
use super::{Factor, PANEL, pack};
use crate::cpu::pieces;
use crate::cpu::prefetch::Lines;
use crate::cpu::simd::with_scratch;
use crate::cpu::transpose::SIDE;
use crate::cpu::view::View;
use crate::{DType, Write};

/// Rows of the left factor that are fetched together: whole strips, and whole lines if transposed.
const GROUP: usize = 48;
/// The next block is fetched under this many last rows. Any sooner, and it would be evicted again.
const LEAD: usize = 2 * GROUP;

/// `out (+)= scale · a · b`, for a `b` that is no wider than a block.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub out: View<'a>,
    pub a: Factor<'a>,
    pub b: Factor<'a>,
    pub scale: f32,
    pub write: Write,
    /// The inner steps of a block.
    pub depth: usize,
    /// The block that this thread is likely to pack after its last.
    pub next: Option<Factor<'a>>,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Self { out, a, depth, .. }, n) = (self, self.out.cols);
        let staged_rows = match out.dtype {
            DType::F32 => 0,
            _ if depth == a.cols() => ROWS,
            _ => out.rows,
        };
        let lengths = [
            depth * n.next_multiple_of(PANEL),
            GROUP / ROWS * pack::strip_len(depth),
            (SIDE * depth).max(n).max(GROUP),
            staged_rows * n,
        ];
        with_scratch(
            lengths,
            #[inline(always)]
            |[right, left, spare, staging]| {
                for inner in pieces(a.cols(), depth) {
                    let block = pack::right::<S>(self.b.part(inner.clone(), 0..n), right, spare);
                    self.add_block(simd, inner, block, [left, spare, staging]);
                }
            },
        );
    }
}

impl Task<'_> {
    /// Adds the steps `inner`, for which the right factor is `block`, to every row.
    #[inline(always)]
    fn add_block<S: Simd>(
        &self,
        simd: S,
        inner: Range<usize>,
        block: Panels,
        [left, spare, staging]: [&mut [f32]; 3],
    ) {
        let (m, n, k) = (self.out.rows, self.out.cols, self.a.cols());
        let later = inner.end..k.min(inner.end + self.depth);
        let mut next = if later.is_empty() { self.next } else { Some(self.b.part(later, 0..n)) };
        // A strip that meets only a few panels is cheaper to read across its rows than to pack.
        let packs = self.a.stored.dtype != DType::F32 || n > 4 * block.width;
        let mut ahead = [Lines::default(); 3];
        for group in pieces(m, GROUP) {
            // The hardware fetches what is read along its rows or was written just now.
            let coming = group.end..m.min(group.end + GROUP);
            if self.a.transposed && !coming.is_empty() {
                ahead[0] = Lines::of(self.a.part(coming.clone(), inner.clone()).stored);
                ahead[1] = Lines::of(self.out.part(coming, 0..n));
            }
            if let Some(next) = next.take_if(|_| m - group.end < LEAD) {
                ahead[2] = Lines::of(next.stored);
            }
            let a = self.a.part(group.clone(), inner.clone());
            if a.transposed && packs {
                pack::left(a, left, spare);
            }
            for (index, rows) in pieces(group.len(), ROWS).enumerate() {
                let a = match a.part(rows.clone(), 0..inner.len()) {
                    a if !a.transposed => a.stored.widened(left).into(),
                    a if !packs => a,
                    _ => pack::strip(left, index, rows.len(), inner.len()),
                };
                let rows = group.start + rows.start..group.start + rows.end;
                let (out, scale) = (self.out.part(rows.clone(), 0..n), self.scale);
                if out.dtype == DType::F32 {
                    let write = if inner.start == 0 { self.write } else { Write::Add };
                    Strip { out, a, b: block, scale, write }.run(simd, &mut ahead);
                    continue;
                }
                // A 16-bit output is summed in f32, and rounded once, as soon as a strip is whole.
                let sums = &mut staging[if self.depth == k { 0 } else { rows.start * n }..];
                let write = if inner.start == 0 { Write::Set } else { Write::Add };
                Strip { out: View::tile(sums, out.rows, n, n), a, b: block, scale, write }
                    .run(simd, &mut ahead);
                for row in 0..if inner.end == k { out.rows } else { 0 } {
                    out.store(row, 0, &sums[row * n..][..n], self.write);
                }
            }
        }
    }
}

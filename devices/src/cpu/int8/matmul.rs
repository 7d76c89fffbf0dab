//! The INT8 matmul. A block of the right factor is packed into panels that stay in L2, and strips of the
//! left factor run across them. Each strip's sums are scaled and stored while they are in L1.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::kernels::{Int8Instructions, RAISED, ROWS, SUMS_WIDTH, Tile};
use crate::Write;
use crate::cpu::experts::{GroupRows, each_group};
use crate::cpu::matmul::{Blocking, OutputShare};
use crate::cpu::pieces;
use crate::cpu::prefetch::Lines;
use crate::cpu::simd::{vectorized, with_scratch};
use crate::cpu::transpose::{SIDE, transpose};
use crate::cpu::view::MatrixView;
use crate::int8::{self, GROUP, Int8MatMul};

/// The rows of the left factor that run across a block together.
const STRIP: usize = 4 * ROWS;

/// The matmul of one group of rows.
#[derive(Clone, Copy)]
struct GroupMatMul<'a> {
    instructions: Int8Instructions,
    out: MatrixView<'a>,
    a: MatrixView<'a>,
    a_scales: MatrixView<'a>,
    b: MatrixView<'a>,
    b_scales: Option<MatrixView<'a>>,
    bias: Option<MatrixView<'a>>,
    write: Write,
    /// For each row.
    left_excess: &'a [i32],
}

pub(in crate::cpu) fn matmul(instructions: Int8Instructions, operands: Int8MatMul) {
    let Int8MatMul { out, a, a_scales, b, b_scales, bias, write, groups } = operands;
    each_group(&GroupRows::all(groups, out.rows), |group, threads| {
        let a = group.of(a);
        let matmul = GroupMatMul {
            instructions,
            out: group.of(out),
            a,
            a_scales: a_scales.col_range(group.rows.clone()).into(),
            b: group.own(b),
            b_scales: b_scales.map(|all| group.own(all)),
            bias: bias.map(|all| group.own(all)),
            write,
            left_excess: &left_excess(instructions, a),
        };
        let blocking = blocking(instructions);
        let depth = blocking.depth(a.cols).next_multiple_of(GROUP);
        let shares = blocking.share_out(a.rows, out.cols, a.cols, threads);
        shares.into_par_iter().with_max_len(1).for_each(|share| matmul.run(share, depth));
    });
}

/// A block takes a quarter of a 1 MiB L2 cache.
fn blocking(instructions: Int8Instructions) -> Blocking {
    let per_word = instructions.per_word();
    Blocking {
        deepest_whole: 1024 * per_word,
        deepest_cut: 512 * per_word,
        elements: (64 << 10) * per_word,
        strip: STRIP,
        grain: GROUP,
    }
}

fn left_excess(instructions: Int8Instructions, a: MatrixView) -> Vec<i32> {
    let of_row = |row| {
        vectorized(
            #[inline(always)]
            || instructions.left_excess(a.codes(row)),
        )
    };
    (0..a.rows).into_par_iter().with_min_len((1 << 17) / a.cols + 1).map(of_row).collect()
}

impl GroupMatMul<'_> {
    fn run(self, OutputShare { rows, cols }: OutputShare, depth: usize) {
        let words = depth / self.instructions.per_word();
        // Sums that take several blocks are all kept, and others only for a moment.
        let is_staged = depth < self.a.cols;
        let squares = if is_staged { rows.len().div_ceil(STRIP) * cols.len() / GROUP } else { 1 };
        let lengths = [words * cols.len(), words * STRIP, squares * STRIP * SUMS_WIDTH, cols.len()];
        with_scratch(lengths, |[panels, spare, sums, right_excess]| {
            vectorized(
                #[inline(always)]
                || {
                    let sums: &mut [i32] = cast_slice_mut(sums);
                    let right_excess: &mut [i32] = cast_slice_mut(right_excess);
                    right_excess.fill(0);
                    for inner in pieces(self.a.cols, depth) {
                        let panels =
                            self.pack(cols.clone(), inner.clone(), panels, spare, right_excess);
                        let blocks = panels.chunks_exact(panels.len() / cols.len() * GROUP);
                        let mut square = 0;
                        for strip in pieces(rows.len(), STRIP) {
                            let strip = rows.start + strip.start..rows.start + strip.end;
                            let a = self.words_of_strip(&strip, &inner, spare);
                            for (block, col) in blocks.clone().zip(cols.clone().step_by(GROUP)) {
                                let sums = &mut sums[square * STRIP * SUMS_WIDTH..];
                                let is_last = inner.end == self.a.cols;
                                if is_last {
                                    Lines::of(self.out.part(strip.clone(), col..col + GROUP))
                                        .fetch(usize::MAX);
                                }
                                self.multiply(&a[..strip.len()], block, sums, inner.start > 0);
                                if is_last {
                                    let excess = &right_excess[col - cols.start..][..GROUP];
                                    self.finish(sums, strip.clone(), col, excess);
                                }
                                square += usize::from(is_staged);
                            }
                        }
                    }
                },
            );
        });
    }

    /// Some rows of `b` as `[panel][word][column]`. It adds to the `excess` of each.
    #[inline(always)]
    fn pack<'p>(
        self,
        cols: Range<usize>,
        inner: Range<usize>,
        panels: &'p mut [f32],
        spare: &mut [f32],
        excess: &mut [i32],
    ) -> &'p [i32] {
        let width = self.instructions.width();
        let words = inner.len() / self.instructions.per_word();
        for (band, first) in cols.clone().step_by(SIDE).enumerate() {
            for (row, spare) in (first..first + SIDE).zip(spare.chunks_exact_mut(words)) {
                let codes = &self.b.codes(row)[inner.clone()];
                if self.instructions.is_vnni() {
                    for (raised, code) in cast_slice_mut::<f32, u8>(spare).iter_mut().zip(codes) {
                        *raised = code ^ RAISED as u8;
                    }
                } else {
                    widen(codes, spare);
                    excess[row - cols.start] += self.instructions.right_excess(codes);
                }
            }
            let col = band * SIDE;
            let panel = &mut panels[col / width * width * words + col % width..];
            transpose(panel, width, MatrixView::tile(spare, SIDE, words, words));
        }
        cast_slice(&panels[..words * cols.len()])
    }

    /// The words of each row. VNNI reads them in place.
    #[inline(always)]
    fn words_of_strip<'s>(
        &'s self,
        rows: &Range<usize>,
        inner: &Range<usize>,
        spare: &'s mut [f32],
    ) -> [&'s [i32]; STRIP] {
        let mut all = [&[][..]; STRIP];
        let spares = spare.chunks_exact_mut(inner.len() / self.instructions.per_word());
        for ((words, row), spare) in all.iter_mut().zip(rows.clone()).zip(spares) {
            let codes = &self.a.codes(row)[inner.clone()];
            *words = if self.instructions.is_vnni() {
                cast_slice(codes)
            } else {
                widen(codes, spare);
                cast_slice(spare)
            };
        }
        all
    }

    /// A strip times the panels of [`GROUP`] columns.
    #[inline(always)]
    fn multiply(self, strip: &[&[i32]], panels: &[i32], sums: &mut [i32], adds: bool) {
        let width = self.instructions.width();
        let height = self.instructions.height();
        for (at, b) in panels.chunks_exact(panels.len() / GROUP * width).enumerate() {
            for (tile, rows) in strip.chunks(height).enumerate() {
                // A short tile repeats its last row, and those sums are not read.
                let a = std::array::from_fn(|row| rows[row.min(rows.len() - 1)]);
                let sums = &mut sums[tile * height * SUMS_WIDTH + at * width..];
                self.instructions.multiply(Tile { a, b, sums, adds });
            }
        }
    }

    /// Scales and stores the sums of some rows, in the [`GROUP`] columns from `col` on.
    #[inline(always)]
    fn finish(self, sums: &mut [i32], rows: Range<usize>, col: usize, right_excess: &[i32]) {
        let values = &mut cast_slice_mut::<i32, f32>(sums)[..rows.len() * GROUP];
        let mut factors = [1.0; GROUP];
        if let Some(scales) = self.b_scales {
            scales.load(0, col, &mut factors);
        }
        for (values, row) in values.as_chunks_mut::<GROUP>().0.iter_mut().zip(rows.clone()) {
            let row_scale = self.a_scales.get(0, row);
            let left = self.left_excess[row];
            for ((value, factor), &right) in values.iter_mut().zip(&factors).zip(right_excess) {
                let sum = (value.to_bits() as i32).wrapping_sub(left).wrapping_sub(right);
                *value = sum as f32 * row_scale * factor;
            }
        }
        if self.b_scales.is_none() {
            int8::rotate(values);
        }
        if let Some(bias) = self.bias {
            bias.load(0, col, &mut factors);
            for values in values.as_chunks_mut::<GROUP>().0 {
                values.iter_mut().zip(&factors).for_each(|(value, bias)| *value += bias);
            }
        }
        for (values, row) in values.as_chunks::<GROUP>().0.iter().zip(rows) {
            self.out.store(row, col, values, self.write);
        }
    }
}

/// Each code as 16 bits.
#[inline(always)]
fn widen(codes: &[u8], words: &mut [f32]) {
    for (wide, &code) in cast_slice_mut::<f32, i16>(words).iter_mut().zip(codes) {
        *wide = i16::from(code as i8);
    }
}

//! Making the factors of 8-bit products.

use rayon::prelude::*;

use super::matmul::pieces;
use super::simd::{Scratch, vectorized, with_scratch};
use super::view::View;
use crate::fp8::{self, Fp8, RUN};
use crate::{Quantized, Write};

/// Rows that are turned together, so that each store of the transpose fills a cache line.
const BAND: usize = 64;

thread_local!(static BANDS: Scratch = const { Scratch::new(Vec::new()) });

pub(super) fn quantize(out: Quantized, x: View) {
    let peak_of = |row| {
        with_scratch(&BANDS, [x.cols], |[spare]| {
            vectorized(
                #[inline(always)]
                || fp8::peak(x.read(row, 0, spare)),
            )
        })
    };
    let peak = (0..x.rows).into_par_iter().map(peak_of).max().unwrap_or(0);
    let format = out.dtype().and_then(Fp8::of).expect("the operands were checked");
    write(
        out,
        format.scale(peak),
        #[inline(always)]
        |row, values| x.load(row, 0, values),
    );
}

pub(super) fn unpack(out: Quantized, runs: View) {
    let scale_of = |run| f32::from_le_bytes(runs.bytes(run, RUN));
    let peak = (0..runs.rows).map(|run| scale_of(run).abs().to_bits()).max().unwrap_or(0);
    write(
        out,
        f32::from_bits(peak),
        #[inline(always)]
        |row, mut values| {
            let mut at = row * values.len();
            while !values.is_empty() {
                let (part, rest) = values.split_at_mut(values.len().min(RUN - at % RUN));
                runs.load(at / RUN, at % RUN, part);
                super::simd::scale(part, scale_of(at / RUN));
                (at, values) = (at + part.len(), rest);
            }
        },
    );
}

/// Writes all of `out`, from the rows that `load` gives.
fn write(out: Quantized, scale: f32, load: impl Fn(usize, &mut [f32]) + Sync) {
    let ((rows, cols), inverse) = (out.shape(), scale.recip());
    let [plain, transposed] = [out.plain, out.transposed].map(|form| form.map(View::from));
    View::from(out.scale).store(0, 0, &[scale], Write::Set);
    let padded = transposed.map_or(rows, |transposed| transposed.cols);
    pieces(padded, BAND).collect::<Vec<_>>().into_par_iter().for_each(|band| {
        with_scratch(&BANDS, [band.len() * cols, band.len()], |[tile, column]| {
            vectorized(
                #[inline(always)]
                || {
                    for (row, values) in band.clone().zip(tile.chunks_exact_mut(cols)) {
                        if row >= rows {
                            values.fill(0.0);
                            continue;
                        }
                        load(row, values);
                        super::simd::scale(values, inverse);
                        plain.inspect(|plain| plain.store(row, 0, values, Write::Set));
                    }
                    let Some(transposed) = transposed else { return };
                    for col in 0..cols {
                        let down = tile[col..].iter().step_by(cols);
                        column.iter_mut().zip(down).for_each(|(to, value)| *to = *value);
                        transposed.store(col, band.start, column, Write::Set);
                    }
                },
            );
        });
    });
}

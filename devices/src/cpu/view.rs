//! Matrices in this process's memory, read and written as f32 whatever their type.
//!
//! A view is shared between the threads of one operation, which write disjoint elements of it.

use std::marker::PhantomData;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::fp8::Fp8;
use crate::{DType, Matrix, NO_INDEX, Write};

#[derive(Clone, Copy)]
pub(super) struct MatrixView<'a> {
    address: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
    pub dtype: DType,
    memory: PhantomData<&'a ()>,
}

/// Only for operands that passed [`crate::Op::check`], while their stream holds the device.
impl From<Matrix> for MatrixView<'_> {
    fn from(Matrix { address, rows, cols, stride, dtype, .. }: Matrix) -> Self {
        Self { address: address as usize, rows, cols, stride, dtype, memory: PhantomData }
    }
}

impl<'a> MatrixView<'a> {
    /// A thread's scratch values as a matrix.
    #[inline(always)]
    pub fn tile(values: &'a mut [f32], rows: usize, cols: usize, stride: usize) -> Self {
        Self {
            address: values.as_mut_ptr() as usize,
            ..MatrixView::of_values(values, rows, cols, stride)
        }
    }

    /// As [`MatrixView::tile`], for a matrix that is only read.
    #[inline(always)]
    pub fn of_values(values: &'a [f32], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(cols <= stride && rows * stride <= values.len());
        let address = values.as_ptr() as usize;
        Self { address, rows, cols, stride, dtype: DType::F32, memory: PhantomData }
    }

    #[inline(always)]
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let address = self.at::<u8>(rows.start, cols.start, cols.len()) as usize;
        assert!(rows.end <= self.rows);
        Self { address, rows: rows.len(), cols: cols.len(), ..self }
    }

    /// The columns of `whole` that it is, if it is some of them in every row.
    pub fn columns_in(self, whole: MatrixView) -> Option<Range<usize>> {
        let start = self.address.checked_sub(whole.address)? / self.dtype.size();
        let is_alike =
            (self.rows, self.stride, self.dtype) == (whole.rows, whole.stride, whole.dtype);
        (is_alike && start + self.cols <= whole.cols).then_some(start..start + self.cols)
    }

    /// False if no byte between its first and its last is between those of `other`.
    pub fn may_overlap(self, other: MatrixView) -> bool {
        let end = |it: MatrixView| {
            it.address + (it.rows.saturating_sub(1) * it.stride + it.cols) * it.dtype.size()
        };
        self.address < end(other) && other.address < end(self)
    }

    /// Where `len` elements of `row` start at `col`. Panics if they are not all inside.
    #[inline(always)]
    pub fn at<T>(self, row: usize, col: usize, len: usize) -> *mut T {
        assert!(row < self.rows && col + len <= self.cols, "an index is outside its matrix");
        (self.address + (row * self.stride + col) * self.dtype.size()) as *mut T
    }

    /// `T` must be the view's type. The slice must be dropped before the same elements are
    /// borrowed again.
    #[inline(always)]
    fn slice<T>(self, row: usize, col: usize, len: usize) -> &'a mut [T] {
        // SAFETY: in bounds and aligned, and no other thread touches these elements meanwhile.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, col, len), len) }
    }

    #[inline(always)]
    fn shared_slice<T>(self, row: usize, col: usize, len: usize) -> &'a [T] {
        // SAFETY: in bounds and aligned, and no thread writes these elements meanwhile.
        unsafe { std::slice::from_raw_parts(self.at(row, col, len), len) }
    }

    /// Fills `values` from `row`, starting at `col`.
    #[inline(always)]
    pub fn load(self, row: usize, col: usize, values: &mut [f32]) {
        let len = values.len();
        match self.dtype {
            DType::Bf16 => {
                for (value, &bits) in values.iter_mut().zip(self.shared_slice::<u16>(row, col, len))
                {
                    *value = f32::from_bits(u32::from(bits) << 16);
                }
            }
            DType::F16 => self.shared_slice::<f16>(row, col, len).convert_to_f32_slice(values),
            DType::E4M3 => decode(Fp8::E4M3, self.shared_slice(row, col, len), values),
            DType::E5M2 => decode(Fp8::E5M2, self.shared_slice(row, col, len), values),
            DType::I8 => unreachable!("no operation reads INT8 codes as floats"),
            DType::F32 | DType::U32 => values.copy_from_slice(self.shared_slice(row, col, len)),
        }
    }

    /// As [`MatrixView::load`], but with no copy if the values are f32 already.
    #[inline(always)]
    pub fn read<'b>(self, row: usize, col: usize, spare: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if self.dtype == DType::F32 {
            return self.shared_slice(row, col, spare.len());
        }
        self.load(row, col, spare);
        spare
    }

    /// A whole row to be written and then passed to [`MatrixView::save`]: the row itself if it is f32, and
    /// otherwise `spare`.
    #[inline(always)]
    pub fn blank<'b>(self, row: usize, spare: &'b mut [f32]) -> &'b mut [f32]
    where
        'a: 'b,
    {
        if self.dtype == DType::F32 { self.slice(row, 0, self.cols) } else { spare }
    }

    /// As [`MatrixView::blank`], and it holds the row's values.
    #[inline(always)]
    pub fn edit<'b>(self, row: usize, spare: &'b mut [f32]) -> &'b mut [f32]
    where
        'a: 'b,
    {
        if self.dtype != DType::F32 {
            self.load(row, 0, spare);
        }
        self.blank(row, spare)
    }

    /// Stores what [`MatrixView::blank`] or [`MatrixView::edit`] gave, unless it is in place already.
    #[inline(always)]
    pub fn save(self, row: usize, values: &[f32]) {
        if self.dtype != DType::F32 {
            self.store(row, 0, values, Write::Set);
        }
    }

    /// The matrix as f32: itself if it is that already, and otherwise a copy in `spare`.
    #[inline(always)]
    pub fn widened<'b>(self, spare: &'b mut [f32]) -> MatrixView<'b>
    where
        'a: 'b,
    {
        if self.dtype == DType::F32 {
            return self;
        }
        for row in 0..self.rows {
            self.load(row, 0, &mut spare[row * self.cols..][..self.cols]);
        }
        MatrixView::tile(spare, self.rows, self.cols, self.cols)
    }

    /// Writes `values` to `row`, starting at `col`.
    #[inline(always)]
    pub fn store(self, row: usize, col: usize, values: &[f32], write: Write) {
        let len = values.len();
        match (self.dtype, write) {
            (DType::Bf16, Write::Set) => {
                for (stored, &value) in self.slice(row, col, len).iter_mut().zip(values) {
                    *stored = round_to_bf16(value);
                }
            }
            (DType::Bf16, Write::Add) => {
                for (stored, &value) in self.slice::<u16>(row, col, len).iter_mut().zip(values) {
                    *stored = round_to_bf16(f32::from_bits(u32::from(*stored) << 16) + value);
                }
            }
            (DType::F16, Write::Set) => {
                self.slice::<f16>(row, col, len).convert_from_f32_slice(values)
            }
            (DType::F16, Write::Add) => {
                for (stored, &value) in self.slice::<f16>(row, col, len).iter_mut().zip(values) {
                    *stored = f16::from_f32(stored.to_f32() + value);
                }
            }
            // No operation adds to codes.
            (DType::E4M3, _) => encode(Fp8::E4M3, values, self.slice(row, col, len)),
            (DType::E5M2, _) => encode(Fp8::E5M2, values, self.slice(row, col, len)),
            (_, Write::Set) => self.slice(row, col, len).copy_from_slice(values),
            (_, Write::Add) => {
                for (stored, value) in self.slice::<f32>(row, col, len).iter_mut().zip(values) {
                    *stored += value;
                }
            }
        }
    }

    /// Takes the bits of a row of `from`, which has the same width and type.
    #[inline(always)]
    pub fn copy_row(self, row: usize, from: MatrixView) {
        let cols = self.cols;
        match self.dtype.size() {
            2 => self.slice::<u16>(row, 0, cols).copy_from_slice(from.shared_slice(row, 0, cols)),
            _ => self.slice::<u32>(row, 0, cols).copy_from_slice(from.shared_slice(row, 0, cols)),
        }
    }

    /// One element of a float matrix.
    #[inline(always)]
    pub fn get(self, row: usize, col: usize) -> f32 {
        self.read(row, col, &mut [0.0])[0]
    }

    /// Some elements of an 8-bit matrix, as they are stored.
    pub fn bytes<const N: usize>(self, row: usize, col: usize) -> [u8; N] {
        assert_eq!(self.dtype.size(), 1);
        std::array::from_fn(|at| self.shared_slice(row, col, N)[at])
    }

    /// A whole row of an 8-bit matrix, as it is stored.
    #[inline(always)]
    pub fn codes(self, row: usize) -> &'a [u8] {
        assert_eq!(self.dtype.size(), 1);
        self.shared_slice(row, 0, self.cols)
    }

    /// Some elements of an I8 matrix, to be written.
    #[inline(always)]
    pub fn integers_mut(self, row: usize, col: usize, len: usize) -> &'a mut [i8] {
        assert!(self.dtype == DType::I8);
        self.slice(row, col, len)
    }

    /// A row of a u32 matrix, to be written.
    #[inline(always)]
    pub fn indices_mut(self, row: usize) -> &'a mut [u32] {
        assert_eq!(self.dtype, DType::U32);
        self.slice(row, 0, self.cols)
    }

    /// As [`MatrixView::index`], unless it is [`NO_INDEX`].
    #[inline(always)]
    pub fn index_if_any(self, row: usize, col: usize) -> Option<usize> {
        Some(self.index(row, col)).filter(|index| *index != NO_INDEX as usize)
    }

    /// A dense matrix as one row.
    pub fn flat(self) -> Self {
        assert_eq!(self.stride, self.cols);
        let cols = self.rows * self.cols;
        Self { rows: 1, cols, stride: cols, ..self }
    }

    /// One row as several of `cols`.
    pub fn folded(self, cols: usize) -> Self {
        assert!(self.rows == 1 && self.cols.is_multiple_of(cols));
        Self { rows: self.cols / cols, cols, stride: cols, ..self }
    }

    /// One element of a u32 matrix.
    #[inline(always)]
    pub fn index(self, row: usize, col: usize) -> usize {
        assert_eq!(self.dtype, DType::U32);
        self.shared_slice::<u32>(row, col, 1)[0] as usize
    }
}

/// The bits of `bf16::from_f32`, in fewer vector instructions.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    const QUIET: u32 = 1 << 22;
    let bits = value.to_bits();
    let ties_to_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    let rounded = if value.is_nan() { bits | QUIET } else { ties_to_even };
    (rounded >> 16) as u16
}

#[inline(always)]
fn encode(format: Fp8, values: &[f32], codes: &mut [u8]) {
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = format.encode(value);
    }
}

#[inline(always)]
fn decode(format: Fp8, codes: &[u8], values: &mut [f32]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = format.decode(code);
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn rounding_to_bf16_gives_the_librarys_bits() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                assert_eq!(round_to_bf16(value), bf16::from_f32(value).to_bits(), "{value:e}");
            }
        }
    }
}

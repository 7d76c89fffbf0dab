//! Views of device memory. They are plain values: the device owns the bytes.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::fp8::Fp8;

/// The alignment of every allocation and of everything allocated from one, in bytes.
pub const ALIGN: usize = 256;

/// The type of a matrix's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// Brain floating point.
    Bf16,
    /// IEEE half precision.
    F16,
    /// [`Fp8::E4M3`].
    E4M3,
    /// [`Fp8::E5M2`].
    E5M2,
    /// The codes of an INT8 matmul.
    I8,
    /// Indices and token ids.
    U32,
}

impl DType {
    /// Its format, if it is one of the 8-bit floats.
    pub const fn fp8(self) -> Option<Fp8> {
        match self {
            Self::E4M3 => Some(Fp8::E4M3),
            Self::E5M2 => Some(Fp8::E5M2),
            _ => None,
        }
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E4M3 | Self::E5M2 | Self::I8 => 1,
        }
    }

    /// Stores `values` in `bytes`, which must be aligned and as long as they need.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            Self::Bf16 => {
                bytemuck::cast_slice_mut::<u8, bf16>(bytes).convert_from_f32_slice(values)
            }
            Self::F16 => bytemuck::cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
            Self::E4M3 => bytes.iter_mut().zip(values).for_each(|(b, v)| *b = Fp8::E4M3.encode(*v)),
            Self::E5M2 => bytes.iter_mut().zip(values).for_each(|(b, v)| *b = Fp8::E5M2.encode(*v)),
            Self::I8 => bytes.iter_mut().zip(values).for_each(|(b, v)| *b = *v as i8 as u8),
            Self::U32 => {
                let words = bytemuck::cast_slice_mut::<u8, u32>(bytes);
                words.iter_mut().zip(values).for_each(|(word, value)| *word = *value as u32);
            }
        }
    }

    /// The nearest of its values.
    pub fn rounded(self, value: f32) -> f32 {
        let mut word = [0u32];
        let bytes = &mut bytemuck::cast_slice_mut(&mut word)[..self.size()];
        self.encode(&[value], bytes);
        self.decode(bytes)[0]
    }

    /// The values stored in `bytes`, which must be aligned.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytemuck::cast_slice(bytes).to_vec(),
            Self::Bf16 => bytemuck::cast_slice::<u8, bf16>(bytes).to_f32_vec(),
            Self::F16 => bytemuck::cast_slice::<u8, f16>(bytes).to_f32_vec(),
            Self::E4M3 => bytes.iter().map(|&code| Fp8::E4M3.decode(code)).collect(),
            Self::E5M2 => bytes.iter().map(|&code| Fp8::E5M2.decode(code)).collect(),
            Self::I8 => bytes.iter().map(|&code| f32::from(code as i8)).collect(),
            Self::U32 => bytemuck::cast_slice::<u8, u32>(bytes).iter().map(|&w| w as f32).collect(),
        }
    }
}

/// Tells one device's memory from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryOwner(u64);

impl MemoryOwner {
    /// Owns the views that only measure. No stream accepts them.
    const NOBODY: Self = Self(0);

    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A run of bytes on a device.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub(crate) owner: MemoryOwner,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl Region {
    /// Its length.
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// A part of it. Panics if `range` reaches outside.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.bytes,
            "{range:?} is outside {self:?}"
        );
        Self { address: self.address + range.start as u64, bytes: range.len(), ..self }
    }

    /// Its first bytes as a dense matrix. Panics if they are too few or misaligned.
    pub fn matrix(self, rows: usize, cols: usize, dtype: DType) -> Matrix {
        let Self { owner, address, .. } = self.slice(0..rows * cols * dtype.size());
        assert!(
            address.is_multiple_of(dtype.size() as u64),
            "{self:?} is misaligned for {dtype:?}"
        );
        Matrix { owner, address, rows, cols, stride: cols, dtype }
    }
}

/// A row-major matrix on a device. Its rows may be further apart than they are wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub(crate) owner: MemoryOwner,
    pub(crate) address: u64,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// Elements from one row to the next.
    pub(crate) stride: usize,
    pub(crate) dtype: DType,
}

impl Matrix {
    /// Its bytes. Panics unless it is dense.
    pub fn region(self) -> Region {
        assert_eq!(self.stride, self.cols, "{self:?} is not dense");
        let Self { owner, address, rows, cols, dtype, .. } = self;
        Region { owner, address, bytes: rows * cols * dtype.size() }
    }

    /// Its height.
    pub fn rows(self) -> usize {
        self.rows
    }

    /// Its width.
    pub fn cols(self) -> usize {
        self.cols
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Some of its rows. Panics if `range` reaches outside.
    pub fn row_range(self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.rows,
            "no rows {range:?} in {self:?}"
        );
        Self { rows: range.len(), ..self.skip(range.start * self.stride) }
    }

    /// Some of its columns. Panics if `range` reaches outside.
    pub fn col_range(self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.cols,
            "no cols {range:?} in {self:?}"
        );
        Self { cols: range.len(), ..self.skip(range.start) }
    }

    /// Every `step`th row, from the first on.
    pub fn every_nth_row(self, step: usize) -> Self {
        Self { rows: self.rows.div_ceil(step), stride: self.stride * step, ..self }
    }

    /// The same elements in rows of `cols`. Panics if it has gaps, or they do not fill whole rows.
    pub fn reshaped(self, cols: usize) -> Self {
        let elements = self.rows * self.cols;
        assert!(self.stride == self.cols && elements.is_multiple_of(cols), "{self:?} in {cols}");
        Self { rows: elements / cols, cols, stride: cols, ..self }
    }

    fn skip(self, elements: usize) -> Self {
        Self { address: self.address + (elements * self.dtype.size()) as u64, ..self }
    }
}

/// Whether a result replaces its destination or is added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// The old content is not read, so it may be anything.
    Set,
    /// The sum is taken in f32 and rounded once.
    Add,
}

/// Matrices of one shape at even distances, such as one weight of each of some experts.
#[derive(Clone, Copy, Debug)]
pub struct Stack {
    pub(crate) first: Matrix,
    pub(crate) count: usize,
    /// Elements from one to the next.
    pub(crate) step: usize,
}

impl Stack {
    /// `count` matrices, spread evenly from `first` to `last`, which are views of one allocation. Panics
    /// if there are no such matrices.
    pub fn between(first: Matrix, last: Matrix, count: usize) -> Self {
        let distance = (last.address - first.address) as usize / first.dtype.size();
        let stack = Self { first, count, step: distance / (count - 1).max(1) };
        assert!(
            stack.get(count - 1) == last,
            "no {count} matrices lead from {first:?} to {last:?}"
        );
        stack
    }

    /// `whole`, cut into `count` runs of rows.
    pub fn cut(whole: Matrix, count: usize) -> Self {
        let rows = whole.rows / count;
        Self { first: whole.row_range(0..rows), count, step: rows * whole.stride }
    }

    /// One of them. Panics if there is none of that number.
    pub fn get(self, index: usize) -> Matrix {
        assert!(index < self.count, "no matrix {index} in {self:?}");
        self.first.skip(index * self.step)
    }
}

impl From<Matrix> for Stack {
    fn from(first: Matrix) -> Self {
        Self { first, count: 1, step: 0 }
    }
}

/// Cuts a region into aligned pieces, front to back.
///
/// The code that allocates a buffer also sizes it, through [`BumpAllocator::measure`], so the two agree.
#[derive(Debug)]
pub struct BumpAllocator {
    region: Region,
    used: usize,
}

impl BumpAllocator {
    /// Starts at the front of `region`.
    pub fn new(region: Region) -> Self {
        Self { region, used: 0 }
    }

    /// The bytes that `allocate` takes.
    pub fn measure<T>(allocate: impl FnOnce(&mut Self) -> T) -> usize {
        let mut allocator =
            Self::new(Region { owner: MemoryOwner::NOBODY, address: 0, bytes: usize::MAX });
        allocate(&mut allocator);
        allocator.used
    }

    /// The next `bytes`. Panics if the region is used up.
    pub fn region(&mut self, bytes: usize) -> Region {
        let piece = self.region.slice(self.used..self.used + bytes);
        self.used += bytes.next_multiple_of(ALIGN);
        piece
    }

    /// The next dense matrix.
    pub fn matrix(&mut self, rows: usize, cols: usize, dtype: DType) -> Matrix {
        self.region(rows * cols * dtype.size()).matrix(rows, cols, dtype)
    }
}

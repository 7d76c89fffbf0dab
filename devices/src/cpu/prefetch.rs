//! Fetching what will be needed next, a few cache lines at a time, under a matmul's arithmetic.

use crate::cpu::view::MatrixView;

const LINE: usize = 64;

/// The cache lines of a matrix that have yet to be fetched.
#[derive(Clone, Copy, Default)]
pub(super) struct Lines {
    next: usize,
    row_end: usize,
    rows: usize,
    row_bytes: usize,
    stride_bytes: usize,
}

impl Lines {
    #[inline(always)]
    pub fn of(view: MatrixView) -> Self {
        let start = view.at::<u8>(0, 0, 0) as usize;
        let size = view.dtype.size();
        let row_bytes = view.cols * size;
        let stride_bytes = view.stride * size;
        let next = start / LINE * LINE;
        Self { next, row_end: start + row_bytes, rows: view.rows, row_bytes, stride_bytes }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    #[inline(always)]
    pub fn fetch(&mut self, most: usize) {
        let mut lines = *self;
        for _ in 0..most {
            if lines.is_empty() {
                break;
            }
            fetch(lines.next);
            lines.next += LINE;
            if lines.next >= lines.row_end {
                lines.rows -= 1;
                lines.row_end += lines.stride_bytes;
                lines.next = (lines.row_end - lines.row_bytes) / LINE * LINE;
            }
        }
        *self = lines;
    }
}

/// Asks for a line to be brought into L2. Elsewhere than on x86, that is left to the hardware.
#[inline(always)]
pub(super) fn fetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which reads nothing and cannot fault. Every x86-64 has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address as *const i8);
    }
}

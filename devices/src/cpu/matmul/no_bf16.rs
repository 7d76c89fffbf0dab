//! Only x86-64 has a kernel for bf16 factors.

use super::dots::DotsTask;
use super::{Blocking, InCache, MatMul, MatmulTask};
use crate::cpu::view::MatrixView;

/// Proof of instructions that this architecture lacks.
#[derive(Clone, Copy, Debug)]
pub enum NativeBf16 {}

impl NativeBf16 {
    pub fn detect() -> Option<Self> {
        None
    }

    pub(super) fn blocking(self, _: &MatMul) -> Blocking {
        match self {}
    }

    pub(super) fn run(self, _: MatmulTask, _: &[MatMul]) {
        match self {}
    }

    pub(super) fn run_dots(self, _: DotsTask) {
        match self {}
    }

    pub(super) fn packed_len(self, _: usize, _: usize) -> usize {
        match self {}
    }

    pub(super) fn pack<'a>(self, _: MatrixView, _: &'a mut [f32]) -> Packed<'a> {
        match self {}
    }
}

#[derive(Clone, Copy)]
pub struct Packed<'a>(&'a NativeBf16);

impl Packed<'_> {
    pub(super) fn multiply(self, _: InCache, _: &mut [f32]) {
        match *self.0 {}
    }
}

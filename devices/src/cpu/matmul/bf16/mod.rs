//! Matmuls on AVX512-BF16, whose `vdpbf16ps` multiplies two bf16 pairs and adds both to an f32.
//!
//! Factors are therefore laid out in *pairs*: two neighbours along the inner dimension, in 32 bits.
//! Scratch memory is typed f32, and holds one pair in each element.

mod dots;
mod kernel;
mod pack;
mod task;

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

use super::{Blocking, InCache, MatMul, MatmulTask};
use crate::cpu::view::MatrixView;
use kernel::{MatmulBlock, PairedPanels};

/// Proof that the processor has AVX512-BF16.
#[derive(Clone, Copy, Debug)]
pub struct NativeBf16(());

impl NativeBf16 {
    /// Only where it is faster than widening. On Intel's processors it is no faster than f32.
    pub fn detect() -> Option<Self> {
        static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
            let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
            is_amd && is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vl")
        });
        IS_FAST.then_some(Self(()))
    }

    /// A block and the next one share an L2 cache of 1 MiB, and the first is not fetched ahead, so
    /// small ones are best. A transposed `a` is packed again for each block, which favours large ones.
    pub(super) fn blocking(self, matmul: &MatMul) -> Blocking {
        let usual = Blocking {
            deepest_whole: 4096,
            deepest_cut: 1024,
            elements: 128 << 10,
            strip: kernel::ROWS,
            grain: crate::cpu::simd::LANES,
        };
        if matmul.is_adapter_gradient() {
            // It waits for memory, which gives long rows soonest.
            Blocking { deepest_whole: 128, deepest_cut: 128, ..usual }
        } else if matmul.a.transposed {
            Blocking { elements: 256 << 10, ..usual }
        } else {
            usual
        }
    }

    /// Runs `task` on this thread, and on each of its rows first runs `fused`.
    pub(super) fn run(self, task: MatmulTask, fused: &[MatMul]) {
        // SAFETY: `self` shows that the processor has these instructions.
        unsafe { task::run(task, fused) }
    }

    pub(super) fn packed_len(self, depth: usize, width: usize) -> usize {
        pack::len(depth, width)
    }

    /// Packs a right factor that is no wider than a block.
    pub(super) fn pack<'a>(self, b: MatrixView, packed: &'a mut [f32]) -> Packed<'a> {
        // SAFETY: `self` shows that the processor has these instructions.
        Packed(unsafe { pack::right(b.into(), packed, &mut []) })
    }
}

/// A packed right factor, which only a [`NativeBf16`] can make.
#[derive(Clone, Copy)]
pub struct Packed<'a>(PairedPanels<'a>);

impl Packed<'_> {
    pub(super) fn multiply(self, matmul: InCache, spare: &mut [f32]) {
        let InCache { out, a, scale, write, ahead } = matmul;
        // SAFETY: `self` shows that the processor has these instructions.
        unsafe { MatmulBlock { out, a: pack::left(a, spare), b: self.0, scale, write }.run(ahead) }
    }
}

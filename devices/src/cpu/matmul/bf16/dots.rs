//! Dot products of bf16 rows, 32 elements at a time.

use std::arch::x86_64::*;

use super::NativeBf16;
use crate::DType;
use crate::cpu::matmul::dots::{DotProducts, DotsTask};

impl NativeBf16 {
    pub(in crate::cpu::matmul) fn run_dots(self, task: DotsTask) {
        // SAFETY: `self` shows that the processor has these instructions, and they imply AVX512-BW.
        unsafe { run(self, task) }
    }
}

#[target_feature(enable = "avx512bf16,avx512vl,avx512bw")]
fn run(native: NativeBf16, task: DotsTask) {
    task.run(native, DType::Bf16);
}

impl DotProducts for NativeBf16 {
    type Vector = __m512i;
    type Sum = __m512;
    const IS_ROOMY: bool = true;

    #[inline(always)]
    fn zero(self) -> __m512 {
        bytemuck::Zeroable::zeroed()
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8, bytes: usize) -> __m512i {
        // SAFETY: the caller's promise, and `self` shows that the processor has these instructions.
        unsafe { _mm512_maskz_loadu_epi8(u64::MAX >> (Self::BYTES - bytes), from.cast()) }
    }

    #[inline(always)]
    fn add_products(self, sum: __m512, a: __m512i, b: __m512i) -> __m512 {
        // SAFETY: `self` shows that the processor has it. Both vector types are 64 plain bytes.
        unsafe {
            let [a, b] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sum, a, b)
        }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        // SAFETY: `self` shows that the processor has these instructions.
        unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            // Each quarter now has a part of all four sums.
            let quarters =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let halves = _mm512_add_ps(quarters, _mm512_shuffle_f32x4::<0xee>(quarters, quarters));
            let first = _mm512_castps512_ps128(halves);
            bytemuck::cast(_mm_add_ps(first, _mm512_extractf32x4_ps::<1>(halves)))
        }
    }
}

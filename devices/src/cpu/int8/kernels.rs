//! The innermost loop of an INT8 matmul, on each kind of instructions: a tile of sums, kept in registers.
//!
//! Factors are laid out in 32-bit *words* along the inner dimension. VNNI multiplies four unsigned bytes
//! with four signed ones, so there the right factor's codes are raised by 128. Elsewhere a word is two
//! 16-bit codes, whose products cannot saturate. AVX2 halves its multiplications by Winograd's identity:
//! `a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁`. Both tricks add an *excess* to the sums, which
//! depends on one factor alone, and is taken off at the end.

/// What VNNI's right factor is raised by, to be unsigned.
pub const RAISED: i32 = 128;
/// The most rows of a tile.
pub const ROWS: usize = 6;
const AVX2_ROWS: usize = 4;
/// The columns of the sums that a tile is a part of.
pub const SUMS_WIDTH: usize = crate::int8::GROUP;

/// Which instructions multiply codes. All give the same integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int8Instructions {
    /// `vpdpbusd` on 512 bits.
    Avx512Vnni,
    /// The same on 256.
    AvxVnni,
    /// `vpmaddwd`.
    Avx2,
    /// Whatever the compiler makes of plain loops.
    Portable,
}

/// One call's operands.
pub struct Tile<'a> {
    /// The words of each row of the left factor.
    pub a: [&'a [i32]; ROWS],
    /// `[word][column]`, as wide as [`Int8Instructions::width`].
    pub b: &'a [i32],
    /// [`Int8Instructions::height`] rows, [`SUMS_WIDTH`] apart.
    pub sums: &'a mut [i32],
    /// Whether `sums` are added to, rather than set.
    pub adds: bool,
}

impl Int8Instructions {
    /// Those that this processor has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [Self::Avx512Vnni, Self::AvxVnni, Self::Avx2, Self::Portable];
        all.into_iter().filter(|kind| kind.is_available())
    }

    pub(crate) fn fastest() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2"),
            other => other == Self::Portable,
        }
    }

    /// The codes in a word.
    pub(super) fn per_word(self) -> usize {
        if self.is_vnni() { 4 } else { 2 }
    }

    pub(super) fn is_vnni(self) -> bool {
        matches!(self, Self::Avx512Vnni | Self::AvxVnni)
    }

    /// What a row of the left factor adds to all of its sums.
    #[inline(always)]
    pub(super) fn left_excess(self, codes: &[u8]) -> i32 {
        if !self.is_vnni() {
            return self.right_excess(codes);
        }
        let mut sum = 0;
        for &code in codes {
            sum += i32::from(code as i8);
        }
        sum.wrapping_mul(RAISED)
    }

    /// The same, for a column of the right factor.
    #[inline(always)]
    pub(super) fn right_excess(self, codes: &[u8]) -> i32 {
        if self != Self::Avx2 {
            return 0;
        }
        let mut sum = 0;
        for &quad in codes.as_chunks().0 {
            let quad = i32::from_le_bytes(quad);
            let code = |at: i32| quad << (24 - 8 * at) >> 24;
            sum += code(0) * code(2) + code(1) * code(3);
        }
        sum
    }

    /// The rows of a tile.
    pub(super) fn height(self) -> usize {
        if self == Self::Avx2 { AVX2_ROWS } else { ROWS }
    }

    /// The columns of a tile.
    pub(super) fn width(self) -> usize {
        if self == Self::Avx512Vnni { 64 } else { 16 }
    }

    #[inline(always)]
    pub(super) fn multiply(self, tile: Tile) {
        let steps = tile.b.len() / self.width();
        assert!(self.is_available() && tile.a.iter().all(|row| row.len() == steps));
        assert!(tile.sums.len() >= (self.height() - 1) * SUMS_WIDTH + self.width());
        // SAFETY: the processor has the instructions, and the operands their sizes.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            match self {
                Self::Avx512Vnni => return x86::avx512_vnni(tile),
                Self::AvxVnni => return x86::avx_vnni(tile),
                Self::Avx2 => return x86::avx2(tile),
                Self::Portable => {}
            }
        }
        portable(tile);
    }
}

fn portable(Tile { a, b, sums, adds }: Tile) {
    const WIDTH: usize = 16;
    let low = |word: i32| i32::from(word as i16);
    for (a, stored) in a.into_iter().zip(sums.chunks_mut(SUMS_WIDTH)) {
        let mut sums: [i32; WIDTH] = std::array::from_fn(|col| if adds { stored[col] } else { 0 });
        for (&a, b) in a.iter().zip(b.as_chunks::<WIDTH>().0) {
            for (sum, &b) in sums.iter_mut().zip(b) {
                *sum += low(a) * low(b) + (a >> 16) * (b >> 16);
            }
        }
        stored[..WIDTH].copy_from_slice(&sums);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{AVX2_ROWS, ROWS, SUMS_WIDTH, Tile};

    /// A function that sums a tile of `$rows` by `$count` vectors. `$add` adds to one sum the products of so
    /// many `$words` of each factor. Its caller must have checked the sizes.
    macro_rules! kernel {
        (
            $name:ident, $features:literal, [[$vector:ty; $count:literal]; $rows:ident], $splat:ident,
            $words:literal, $add:expr
        ) => {
            #[inline(never)]
            #[target_feature(enable = $features)]
            pub unsafe fn $name(Tile { a, b, sums: stored, adds }: Tile) {
                type Row = [$vector; $count];
                let stored = stored.as_mut_ptr();
                let place = |row: usize| stored.wrapping_add(row * SUMS_WIDTH).cast::<Row>();
                let mut sums = [[$splat(0); $count]; $rows];
                // SAFETY: `stored` has these rows, and each row of `a` a word for each row of `b`.
                unsafe {
                    if adds {
                        for (row, sums) in sums.iter_mut().enumerate() {
                            *sums = place(row).read_unaligned();
                        }
                    }
                    for step in 0..a[0].len() / $words {
                        let b = b.as_ptr().cast::<[Row; $words]>().add(step).read_unaligned();
                        for (sums, a) in sums.iter_mut().zip(a) {
                            let word = |at| $splat(*a.get_unchecked(step * $words + at));
                            let a = std::array::from_fn(word);
                            for (col, sum) in sums.iter_mut().enumerate() {
                                *sum = $add(*sum, a, b.map(|row| row[col]));
                            }
                        }
                    }
                    for (row, sums) in sums.into_iter().enumerate() {
                        place(row).write_unaligned(sums);
                    }
                }
            }
        };
    }

    kernel!(avx512_vnni, "avx512vnni", [[__m512i; 4]; ROWS], _mm512_set1_epi32, 1, add_quads_512);
    kernel!(avx_vnni, "avxvnni", [[__m256i; 2]; ROWS], _mm256_set1_epi32, 1, add_quads_256);
    kernel!(avx2, "avx2", [[__m256i; 2]; AVX2_ROWS], _mm256_set1_epi32, 2, add_crossed_pairs);

    #[inline]
    #[target_feature(enable = "avx512vnni")]
    fn add_quads_512(sum: __m512i, [a]: [__m512i; 1], [b]: [__m512i; 1]) -> __m512i {
        _mm512_dpbusd_epi32(sum, b, a)
    }

    #[inline]
    #[target_feature(enable = "avxvnni")]
    fn add_quads_256(sum: __m256i, [a]: [__m256i; 1], [b]: [__m256i; 1]) -> __m256i {
        _mm256_dpbusd_avx_epi32(sum, b, a)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add_crossed_pairs(sum: __m256i, [a0, a1]: [__m256i; 2], [b0, b1]: [__m256i; 2]) -> __m256i {
        let products = _mm256_madd_epi16(_mm256_add_epi16(a0, b1), _mm256_add_epi16(a1, b0));
        _mm256_add_epi32(sum, products)
    }
}

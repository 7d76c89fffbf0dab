//! The Hadamard transform `H`, as six stages of sums and differences.
//!
//! The compiler vectorises the stages in one layout for AVX-512, and only in another for narrower vectors.
//! Both make the same sums in the same order.

use pulp::{Arch, Simd, WithSimd};

use super::GROUP;

/// `1 / √GROUP`, which makes sums and differences orthonormal.
pub(crate) const NORMALIZER: f32 = 0.125;

type GroupValues = [f32; GROUP];

/// Multiplies whole groups of `values` by `H`.
#[inline(never)]
pub(crate) fn rotate(values: &mut [f32]) {
    Arch::new().dispatch(Hadamard(values));
}

struct Hadamard<'a>(&'a mut [f32]);

impl WithSimd for Hadamard<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        for group in self.0.as_chunks_mut::<GROUP>().0 {
            let turned = if S::F32_LANES == 16 { by_neighbours(*group) } else { in_place(*group) };
            for (value, turned) in group.iter_mut().zip(turned) {
                *value = turned * NORMALIZER;
            }
        }
    }
}

/// Each stage takes neighbours, and puts their sums before their differences.
#[inline(always)]
fn by_neighbours(mut from: GroupValues) -> GroupValues {
    for _ in 0..GROUP.ilog2() {
        let mut to = [0.0; GROUP];
        for at in 0..GROUP / 2 {
            to[at] = from[2 * at] + from[2 * at + 1];
            to[GROUP / 2 + at] = from[2 * at] - from[2 * at + 1];
        }
        from = to;
    }
    from
}

/// Each stage takes values twice as far apart as the last, and leaves the results in their places.
#[inline(always)]
fn in_place(values: GroupValues) -> GroupValues {
    #[inline(always)]
    fn stage<const DISTANCE: usize>(from: GroupValues) -> GroupValues {
        let mut to = [0.0; GROUP];
        for at in 0..GROUP {
            let sign = if at & DISTANCE == 0 { 1.0 } else { -1.0 };
            to[at] = from[at ^ DISTANCE] + sign * from[at];
        }
        to
    }
    let within_vectors = stage::<4>(stage::<2>(stage::<1>(values)));
    stage::<32>(stage::<16>(stage::<8>(within_vectors)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_is_sylvesters_matrix_made_orthonormal() {
        for row in 0..GROUP {
            let mut values = [0.0; GROUP];
            values[row] = 8.0;
            rotate(&mut values);
            let sign = |col: usize| if (row & col).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
            assert_eq!(values, std::array::from_fn(sign));
        }
    }

    #[test]
    fn both_layouts_give_the_same_bits() {
        let values = std::array::from_fn(|at| (at as f32).sin() * 1.3_f32.powi(at as i32 % 17));
        assert_eq!(by_neighbours(values).map(f32::to_bits), in_place(values).map(f32::to_bits));
    }
}

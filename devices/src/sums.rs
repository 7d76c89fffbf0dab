//! How a matmul adds up its products.

/// What a matmul's sums must be kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sums {
    /// f32.
    F32,
    /// f16 will do, which doubles a GeForce card's rate. Only if the factors and the output are f16.
    F16,
    /// f32, where `a` has a few tokens and `b` is transposed weights. The CPU then reads those in place,
    /// and sums in another order. As ever there, no row of `a` changes another's result.
    FewRows,
}

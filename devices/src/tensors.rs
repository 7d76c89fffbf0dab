//! Device memory as burn's tensors.

use burn::tensor::{Device, Tensor};

use crate::{Matrix, Result, Write};

/// Code that a stream runs in its turn, with [`crate::Stream::call`].
pub type TensorCode = Box<dyn FnOnce(&dyn TensorMemory) -> Result<()> + Send>;

/// Copies between a device's float matrices and f32 tensors, which are in memory of burn's own.
///
/// A matrix that is empty or another device's, or values of another shape, are a bug, and panic.
pub trait TensorMemory {
    /// Where the tensors are.
    fn device(&self) -> Device;

    /// A copy of `matrix`.
    fn load(&self, matrix: Matrix) -> Tensor<2>;

    /// `matrix (+)= values`.
    fn store(&self, matrix: Matrix, values: Tensor<2>, write: Write);
}

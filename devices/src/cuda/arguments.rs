//! What kernels take by value, laid out as their source declares it.

use crate::{Matrix, Quantized};

/// `View` in `chunks.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct View {
    start: u64,
    stride: u64,
}

pub(super) fn view(matrix: Matrix) -> View {
    View { start: matrix.address, stride: matrix.stride as u64 }
}

/// `Attention` in `attention.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct AttentionArgs {
    pub out_q_k_v: [View; 4],
    pub lse: View,
    pub bounds: View,
    pub tokens: i32,
    pub window: i32,
    pub group_heads: i32,
    pub scale: f32,
}

/// `Quantized` in `code_tiles.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct QuantizedArgs {
    plain_transposed: [View; 2],
    scale: u64,
    rows: usize,
    cols: usize,
}

impl From<Quantized> for QuantizedArgs {
    fn from(out: Quantized) -> Self {
        let ((rows, cols), absent) = (out.shape(), View { start: 0, stride: 0 });
        let plain_transposed = [out.plain, out.transposed].map(|form| form.map_or(absent, view));
        Self { plain_transposed, scale: out.scale.address, rows, cols }
    }
}

/// The types that kernels take by value.
pub(super) trait Argument {}
impl Argument for u64 {}
impl Argument for usize {}
impl Argument for f32 {}
impl Argument for View {}
impl Argument for AttentionArgs {}
impl Argument for QuantizedArgs {}
const _: () = assert!(size_of::<usize>() == 8, "kernels take sizes of 64 bits");

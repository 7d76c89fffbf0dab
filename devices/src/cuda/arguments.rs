//! What kernels take by value, laid out as their source declares it.

use crate::{GateCurve, Matrix, Quantized, Region, RowGroups, Stack};

/// Elements that a thread takes at once: `CHUNK` in `chunks.cuh`.
pub(super) const CHUNK: usize = 8;
pub(super) const WARP: usize = 32;

/// `View` in `chunks.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct View {
    start: u64,
    stride: u64,
}

impl View {
    /// For an operand that is absent.
    pub const NULL: Self = Self { start: 0, stride: 0 };
}

pub(super) fn view(matrix: Matrix) -> View {
    View { start: matrix.address, stride: matrix.stride as u64 }
}

/// `Stack` in `row_groups.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct StackArgs {
    first: View,
    step: usize,
}

impl From<Stack> for StackArgs {
    fn from(stack: Stack) -> Self {
        Self { first: view(stack.first), step: stack.step }
    }
}

impl From<Option<Stack>> for StackArgs {
    fn from(stack: Option<Stack>) -> Self {
        stack.map_or(Self { first: View::NULL, step: 0 }, Self::from)
    }
}

/// `RowGroups` in `row_groups.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RowGroupsArgs {
    offsets: u64,
    count: usize,
    first: usize,
    rows: usize,
}

impl RowGroupsArgs {
    /// Without `groups`, the `rows` are one.
    pub fn new(groups: Option<RowGroups>, rows: usize) -> Self {
        let Some(groups @ RowGroups { offsets, first, rows }) = groups else {
            return Self { offsets: 0, count: 1, first: 0, rows };
        };
        Self { offsets: offsets.address, count: groups.count(), first, rows }
    }
}

/// `Divisor` in `places.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Divisor {
    value: usize,
    reciprocal: usize,
}

/// Zero will do: it comes from an empty matrix, which has no place to work out.
pub(super) fn divisor(value: usize) -> Divisor {
    Divisor { value, reciprocal: usize::MAX / value.max(1) }
}

/// `Shape` in `places.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Shape {
    rows: usize,
    cols: usize,
    chunks_in_row: Divisor,
}

pub(super) fn shape(rows: usize, cols: usize) -> Shape {
    Shape { rows, cols, chunks_in_row: divisor(cols.div_ceil(CHUNK)) }
}

/// `Groups` in `rms_norm.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Groups {
    rows: usize,
    per_row: Divisor,
    width: u32,
    lane_bits: u32,
}

impl Groups {
    /// Each run of `width` columns of `x`.
    pub fn of(x: Matrix, width: usize) -> Self {
        let lanes = width.div_ceil(CHUNK).next_power_of_two().min(WARP);
        let per_row = divisor(x.cols / width);
        Self { rows: x.rows, per_row, width: width as u32, lane_bits: lanes.ilog2() }
    }

    pub fn threads(self) -> usize {
        (self.rows * self.per_row.value) << self.lane_bits
    }
}

/// `Parts` in `parts.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Parts {
    start: u64,
    count: usize,
    rows: usize,
    cols: usize,
    fours_in_row: Divisor,
}

impl Parts {
    /// Floats that a thread adds up: `FOUR` in `parts.cuh`.
    const FOUR: usize = 4;

    /// The bytes of one partial sum of `out`.
    pub fn bytes_each(out: Matrix) -> usize {
        out.rows * Self::stride(out.cols) * size_of::<f32>()
    }

    /// `count` partial sums of `out`, at the start of `room`.
    pub fn new(room: Region, count: usize, out: Matrix) -> Self {
        let fours_in_row = divisor(Self::stride(out.cols) / Self::FOUR);
        Self { start: room.address, count, rows: out.rows, cols: out.cols, fours_in_row }
    }

    /// The rows of all parts, one after another.
    pub fn stacked(self) -> View {
        View { start: self.start, stride: Self::stride(self.cols) as u64 }
    }

    /// The threads that it takes to add them up.
    pub fn threads(self) -> usize {
        self.rows * self.fours_in_row.value
    }

    fn stride(cols: usize) -> usize {
        cols.next_multiple_of(CHUNK)
    }
}

/// `Attention` in `attention.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct AttentionArgs {
    pub out: View,
    pub q: View,
    pub k: View,
    pub v: View,
    pub lse: View,
    pub bounds: View,
    pub chosen: View,
    pub tokens: i32,
    pub past: i32,
    pub window: i32,
    pub group_heads: i32,
    pub scale: f32,
    pub head_dim: i32,
}

/// The head sizes that [`takes_heads`] accepts, in words.
pub(super) const HEAD_SIZES: &str = "multiples of 16 up to 512";
/// Wider heads are left to `team_attention.cuh`.
pub(super) const WIDEST_TILED_HEAD: usize = 256;

/// Whether attention's kernels take heads of this size.
pub(super) fn takes_heads(head_dim: usize) -> bool {
    head_dim <= 512 && head_dim.is_multiple_of(16)
}

/// The width of the tiled kernels for heads of this size. They pad a narrower head with zeros.
pub(super) fn tile_width(head_dim: usize) -> usize {
    head_dim.next_power_of_two().max(64)
}

/// The sizes that [`takes_delta_heads`] accepts, in words.
pub(super) const DELTA_HEAD_SIZES: &str = "multiples of 16 up to 128";

/// Whether the delta rule's kernels take keys, or values, of this size.
pub(super) fn takes_delta_heads(size: usize) -> bool {
    size <= 128 && size.is_multiple_of(16)
}

/// `Quantized` in `code_tiles.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct QuantizedArgs {
    plain: View,
    transposed: View,
    scale: u64,
    rows: usize,
    cols: usize,
}

impl From<Quantized> for QuantizedArgs {
    fn from(out: Quantized) -> Self {
        let (rows, cols) = out.shape();
        let plain = out.plain.map_or(View::NULL, view);
        let transposed = out.transposed.map_or(View::NULL, view);
        Self { plain, transposed, scale: out.scale.address, rows, cols }
    }
}

/// The types that kernels take by value.
pub(super) trait Argument {}
impl Argument for u64 {}
impl Argument for usize {}
impl Argument for f32 {}
impl Argument for [f32; 16] {}
impl Argument for StackArgs {}
impl Argument for RowGroupsArgs {}
impl Argument for GateCurve {}
impl Argument for View {}
impl Argument for Divisor {}
impl Argument for Shape {}
impl Argument for Groups {}
impl Argument for Parts {}
impl Argument for AttentionArgs {}
impl Argument for QuantizedArgs {}
const _: () = assert!(size_of::<usize>() == 8, "kernels take sizes of 64 bits");

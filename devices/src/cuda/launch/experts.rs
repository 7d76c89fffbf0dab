//! Launching a mixture's operations: the sort, and those that work in groups of rows.

use super::launcher::{ELEMENTWISE_THREADS, GEMM_SIDE, GEMM_THREADS, Grid, Launcher};
use crate::cuda::arguments::{Argument, RowGroupsArgs, StackArgs, View, divisor, view};
use crate::cuda::kernels::name_in;
use crate::{
    Clamp, ExpertActivation, ExpertGlu, GroupedMatMul, Matrix, Result, RowGroups, SortChoices,
    Stack, Write,
};

/// `SORT_THREADS` in `sorting.cuh`.
const SORT_THREADS: usize = 256;

/// `ExpertGlu` in `expert_glu.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ExpertGluArgs {
    gate_up: View,
    weights: View,
    pairs: View,
    tokens: usize,
    experts: usize,
    inner: usize,
    is_clamped: i32,
    is_gelu: i32,
    clamp: Clamp,
    scale: f32,
}

impl Argument for ExpertGluArgs {}

impl From<ExpertGlu> for ExpertGluArgs {
    fn from(ExpertGlu { gate_up, activation, weights, scale, pairs }: ExpertGlu) -> Self {
        let clamp = activation.clamp();
        Self {
            gate_up: view(gate_up),
            weights: view(weights),
            pairs: view(pairs),
            tokens: weights.rows,
            experts: weights.cols,
            inner: gate_up.cols / 2,
            is_clamped: clamp.is_some().into(),
            is_gelu: (activation == ExpertActivation::GeluTanh).into(),
            clamp: clamp.unwrap_or(Clamp { limit: 0.0, slope: 0.0 }),
            scale,
        }
    }
}

/// `GroupedMatMul` in `gemm.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct GroupedMatMulArgs {
    out: View,
    a: View,
    b: StackArgs,
    bias: StackArgs,
    groups: RowGroupsArgs,
    cols: i32,
    depth: i32,
    adds: i32,
    scale: f32,
}

impl Argument for GroupedMatMulArgs {}

impl Launcher<'_> {
    pub(super) fn sort_choices(&self, sort: SortChoices) -> Result<()> {
        let SortChoices { weights, pairs, slots, offsets, picks } = sort;
        let name = |name| name_in(weights.dtype, name);
        self.by_warps(&name("list_choices"), weights, &[&view(picks), &view(slots), &slots.cols])?;
        self.launch(
            &name("sort_choices"),
            Grid { across: offsets.cols, down: 1, threads: SORT_THREADS },
            &[
                &view(picks),
                &view(slots),
                &view(pairs),
                &view(offsets),
                &slots.rows,
                &divisor(slots.cols),
            ],
        )
    }

    pub(super) fn grouped_matmul(&self, matmul: GroupedMatMul) -> Result<()> {
        let GroupedMatMul { out, a, b, is_b_transposed, bias, scale, write, groups, sums: _ } =
            matmul;
        let name = if is_b_transposed { "grouped_mat_mul_transposed" } else { "grouped_mat_mul" };
        let arguments = GroupedMatMulArgs {
            out: view(out),
            a: view(a),
            b: b.into(),
            bias: bias.into(),
            groups: RowGroupsArgs::new(Some(groups), out.rows),
            cols: out.cols as i32,
            depth: a.cols as i32,
            adds: (write == Write::Add).into(),
            scale,
        };
        self.launch(&name_in(out.dtype, name), Grid::group_tiles(out, b.count), &[&arguments])
    }

    pub(super) fn grouped_gradient(
        &self,
        out: Stack,
        (a, b): (Matrix, Matrix),
        scale: f32,
        groups: RowGroups,
    ) -> Result<()> {
        let tiles = a.cols.div_ceil(GEMM_SIDE) * b.cols.div_ceil(GEMM_SIDE);
        let groups = RowGroupsArgs::new(Some(groups), a.rows);
        self.launch(
            &name_in(a.dtype, "grouped_gradient"),
            Grid { across: tiles, down: out.count, threads: GEMM_THREADS },
            &[&StackArgs::from(out), &view(a), &view(b), &groups, &scale, &a.cols, &b.cols],
        )
    }

    pub(super) fn grouped_sum_rows(&self, out: Stack, x: Matrix, groups: RowGroups) -> Result<()> {
        let groups = RowGroupsArgs::new(Some(groups), x.rows);
        self.launch(
            &name_in(x.dtype, "grouped_sum_rows"),
            Grid { down: out.count, ..Grid::covering(x.cols, ELEMENTWISE_THREADS) },
            &[&StackArgs::from(out), &view(x), &groups, &x.cols],
        )
    }
}

//! Sorting tokens by expert, and the operations that give each group of rows its own weights.

use std::ops::Range;

use rayon::prelude::*;

use super::columns;
use super::gates::{Activate, GeluTanh, Silu};
use super::matmul::{Factor, MatMul, NativeBf16};
use super::rowwise::{rows, sigmoid};
use super::view::MatrixView;
use crate::{
    Clamp, ExpertActivation, ExpertGlu, GroupedMatMul, NO_INDEX, RowGroups, SortChoices, Stack,
    Write,
};

/// A group that has rows.
pub(super) struct GroupRows {
    pub index: usize,
    pub rows: Range<usize>,
}

impl GroupRows {
    /// Without `groups`, the `rows` are one.
    pub fn all(groups: Option<RowGroups>, rows: usize) -> Vec<Self> {
        let border = |at: usize| match groups {
            Some(RowGroups { offsets, first, rows }) => {
                MatrixView::from(offsets).index(0, at).saturating_sub(first).min(rows)
            }
            None => at * rows,
        };
        let count = groups.map_or(1, RowGroups::count);
        let all = (0..count).map(|index| Self { index, rows: border(index)..border(index + 1) });
        all.filter(|group| !group.rows.is_empty()).collect()
    }

    /// Its rows of `matrix`.
    pub fn of<'a>(&self, matrix: crate::Matrix) -> MatrixView<'a> {
        matrix.row_range(self.rows.clone()).into()
    }

    /// Its own of `stack`.
    pub fn own<'a>(&self, stack: Stack) -> MatrixView<'a> {
        stack.get(self.index).into()
    }
}

/// The matrices of a stack that any rows will meet.
pub(super) fn in_use(stack: Stack, groups: Option<RowGroups>) -> Vec<usize> {
    match groups {
        Some(_) => GroupRows::all(groups, 0).iter().map(|group| group.index).collect(),
        None => (0..stack.count).collect(),
    }
}

/// Calls `body` with each group, and with how many threads it should share its work among: as many as
/// its part of the rows is worth.
pub(super) fn each_group(groups: &[GroupRows], body: impl Fn(&GroupRows, usize) + Sync) {
    let threads = rayon::current_num_threads();
    let all: usize = groups.iter().map(|group| group.rows.len()).sum();
    groups.par_iter().with_max_len(1).for_each(|group| {
        body(group, (4 * threads * group.rows.len()).div_ceil(all).min(threads));
    });
}

pub(super) fn sort_choices(sort: SortChoices) {
    let weights = MatrixView::from(sort.weights);
    let [pairs, slots, offsets] = [sort.pairs, sort.slots, sort.offsets].map(MatrixView::from);
    rows!(weights, |token, [spare]| {
        let all = weights.read(token, 0, spare).iter().zip(0..);
        let mut chosen = all.filter_map(|(weight, expert)| (*weight != 0.0).then_some(expert));
        slots.indices_mut(token).fill_with(|| chosen.next().unwrap_or(NO_INDEX));
    });
    let mut next = vec![0; weights.cols + 1];
    for token in 0..weights.rows {
        let chosen = slots.indices_mut(token).iter().filter(|expert| **expert != NO_INDEX);
        chosen.for_each(|expert| next[*expert as usize + 1] += 1);
    }
    (1..next.len()).for_each(|expert| next[expert] += next[expert - 1]);
    offsets.indices_mut(0).copy_from_slice(&next);
    for token in 0..weights.rows {
        for slot in slots.indices_mut(token).iter_mut().filter(|expert| **expert != NO_INDEX) {
            let row = &mut next[*slot as usize];
            pairs.indices_mut(*row as usize).copy_from_slice(&[token as u32, *slot]);
            *slot = *row;
            *row += 1;
        }
    }
    (next[weights.cols] as usize..pairs.rows).for_each(|row| pairs.indices_mut(row).fill(NO_INDEX));
}

pub(super) fn grouped_matmul(native: Option<NativeBf16>, matmul: GroupedMatMul) {
    let GroupedMatMul { out, a, b, is_b_transposed, bias, scale, write, groups, sums } = matmul;
    each_group(&GroupRows::all(Some(groups), out.rows), |group, threads| {
        let b = Factor::from(group.own(b));
        let b = if is_b_transposed { b.t() } else { b };
        let out = group.of(out);
        let matmul = MatMul { out, a: group.of(a).into(), b, scale, write };
        if sums == crate::Sums::FewRows && matmul.is_of_dots() {
            matmul.by_dots(native, threads);
        } else {
            matmul.on_some_threads(native, threads);
        }
        if let Some(bias) = bias {
            super::rowwise::add_bias(out, group.own(bias));
        }
    });
}

pub(super) fn grouped_gradient(
    native: Option<NativeBf16>,
    out: Stack,
    (a, b): (crate::Matrix, crate::Matrix),
    scale: f32,
    groups: RowGroups,
) {
    each_group(&GroupRows::all(Some(groups), a.rows), |group, threads| {
        let a = Factor::from(group.of(a)).t();
        MatMul { out: group.own(out), a, b: group.of(b).into(), scale, write: Write::Add }
            .on_some_threads(native, threads);
    });
}

pub(super) fn grouped_sum_rows(out: Stack, x: crate::Matrix, groups: RowGroups) {
    each_group(&GroupRows::all(Some(groups), x.rows), |group, _| {
        columns::sum_rows(group.own(out), group.of(x));
    });
}

/// A gated activation's value, and its derivatives.
struct Gated {
    value: f32,
    d_gate: f32,
    d_up: f32,
}

impl Gated {
    #[inline(always)]
    fn plain<A: Activate>(gate: f32, up: f32) -> Self {
        let open = A::open(gate);
        Self {
            value: gate * open * up,
            d_gate: up * open * A::growth(gate, open),
            d_up: gate * open,
        }
    }

    #[inline(always)]
    fn clamped(gate: f32, up: f32, Clamp { limit, slope }: Clamp) -> Self {
        let g = gate.clamp(f32::NEG_INFINITY, limit);
        let u = up.clamp(-limit, limit) + 1.0;
        let open = sigmoid(slope * g);
        Self {
            value: g * open * u,
            d_gate: if gate > limit { 0.0 } else { u * open * Silu::growth(slope * g, open) },
            d_up: if up.abs() > limit { 0.0 } else { g * open },
        }
    }
}

/// Calls `visit` with each of a row's gates and ups, their activation, and their place in `others`.
#[inline(always)]
fn each_gate(
    gate_up: &mut [f32],
    others: &mut [f32],
    activation: ExpertActivation,
    visit: impl Fn(&mut f32, &mut f32, Gated, &mut f32),
) {
    match activation {
        ExpertActivation::Silu => each_of_halves::<Silu>(gate_up, others, visit),
        ExpertActivation::GeluTanh => each_of_halves::<GeluTanh>(gate_up, others, visit),
        ExpertActivation::Clamped(clamp) => {
            for ([gate, up], other) in gate_up.as_chunks_mut().0.iter_mut().zip(others) {
                let gated = Gated::clamped(*gate, *up, clamp);
                visit(gate, up, gated, other);
            }
        }
    }
}

#[inline(always)]
fn each_of_halves<A: Activate>(
    gate_up: &mut [f32],
    others: &mut [f32],
    visit: impl Fn(&mut f32, &mut f32, Gated, &mut f32),
) {
    let (gates, ups) = gate_up.split_at_mut(others.len());
    for ((gate, up), other) in gates.iter_mut().zip(ups).zip(others) {
        let gated = Gated::plain::<A>(*gate, *up);
        visit(gate, up, gated, other);
    }
}

pub(super) fn glu(out: MatrixView, glu: ExpertGlu) {
    let [gate_up, weights, pairs] = [glu.gate_up, glu.weights, glu.pairs].map(MatrixView::from);
    rows!(gate_up, |row, [inputs, values]| {
        let Some(token) = pairs.index_if_any(row, 0) else { return };
        let weight = glu.scale * weights.get(token, pairs.index(row, 1));
        let values = &mut values[..out.cols];
        gate_up.load(row, 0, inputs);
        each_gate(
            inputs,
            values,
            glu.activation,
            #[inline(always)]
            |_, _, gated, value| *value = gated.value * weight,
        );
        out.store(row, 0, values, Write::Set);
    });
}

pub(super) fn glu_backward(glu: ExpertGlu, dy: MatrixView, d_weights: MatrixView) {
    let [gate_up, weights, pairs] = [glu.gate_up, glu.weights, glu.pairs].map(MatrixView::from);
    rows!(gate_up, |row, [inputs, terms]| {
        let Some(token) = pairs.index_if_any(row, 0) else { return };
        let expert = pairs.index(row, 1);
        let weight = glu.scale * weights.get(token, expert);
        let terms = &mut terms[..dy.cols];
        gate_up.load(row, 0, inputs);
        dy.load(row, 0, terms);
        each_gate(
            inputs,
            terms,
            glu.activation,
            #[inline(always)]
            |gate, up, gated, dy| {
                *gate = *dy * weight * gated.d_gate;
                *up = *dy * weight * gated.d_up;
                *dy *= gated.value;
            },
        );
        gate_up.store(row, 0, inputs, Write::Set);
        d_weights.store(token, expert, &[glu.scale * super::simd::sum(terms)], Write::Set);
    });
}

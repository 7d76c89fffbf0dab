//! Gated units: `activation(gate) · up`, and a gate that is one value for a whole row.

use super::rowwise::{rows, sigmoid};
use super::simd;
use super::view::MatrixView;
use crate::{GateActivation, GateCurve, GateFunction, Write};

/// A [`GateActivation`] as a type, so that each has loops of its own.
pub(super) trait Activate {
    /// `value(x)` is `x · open(x)` unless it says otherwise.
    fn open(x: f32) -> f32;

    /// The derivative of the value, over `open(x)`.
    fn growth(x: f32, open: f32) -> f32;

    /// What `open(x)` is multiplied by.
    #[inline(always)]
    fn passed(x: f32) -> f32 {
        x
    }

    #[inline(always)]
    fn value(x: f32) -> f32 {
        Self::passed(x) * Self::open(x)
    }

    #[inline(always)]
    fn slope(x: f32) -> f32 {
        let open = Self::open(x);
        open * Self::growth(x, open)
    }
}

pub(super) struct Silu;
pub(super) struct GeluTanh;
struct Sigmoid;

impl Activate for Silu {
    #[inline(always)]
    fn open(x: f32) -> f32 {
        sigmoid(x)
    }

    #[inline(always)]
    fn growth(x: f32, open: f32) -> f32 {
        1.0 + x * (1.0 - open)
    }
}

impl Activate for GeluTanh {
    #[inline(always)]
    fn open(x: f32) -> f32 {
        sigmoid(x * (GateActivation::GELU_LINEAR + GateActivation::GELU_CUBIC * x * x))
    }

    #[inline(always)]
    fn growth(x: f32, open: f32) -> f32 {
        let inner_slope = GateActivation::GELU_LINEAR + 3.0 * GateActivation::GELU_CUBIC * x * x;
        1.0 + x * (1.0 - open) * inner_slope
    }
}

impl Activate for Sigmoid {
    #[inline(always)]
    fn open(x: f32) -> f32 {
        sigmoid(x)
    }

    #[inline(always)]
    fn growth(_: f32, open: f32) -> f32 {
        1.0 - open
    }

    #[inline(always)]
    fn passed(_: f32) -> f32 {
        1.0
    }
}

pub(super) fn glu(out: MatrixView, gate: MatrixView, up: MatrixView, activation: GateActivation) {
    match activation {
        GateActivation::Silu => glu_with::<Silu>(out, gate, up),
        GateActivation::GeluTanh => glu_with::<GeluTanh>(out, gate, up),
        GateActivation::Sigmoid => glu_with::<Sigmoid>(out, gate, up),
    }
}

pub(super) fn glu_backward(
    gate: MatrixView,
    up: MatrixView,
    dy: MatrixView,
    activation: GateActivation,
) {
    match activation {
        GateActivation::Silu => glu_backward_with::<Silu>(gate, up, dy),
        GateActivation::GeluTanh => glu_backward_with::<GeluTanh>(gate, up, dy),
        GateActivation::Sigmoid => glu_backward_with::<Sigmoid>(gate, up, dy),
    }
}

fn glu_with<A: Activate>(out: MatrixView, gate: MatrixView, up: MatrixView) {
    rows!(out, |row, [values, spare_gate, spare_up]| {
        let values = out.blank(row, values);
        let inputs = gate.read(row, 0, spare_gate).iter().zip(up.read(row, 0, spare_up));
        for (value, (&gate, up)) in values.iter_mut().zip(inputs) {
            *value = A::value(gate) * up;
        }
        out.save(row, values);
    });
}

fn glu_backward_with<A: Activate>(gate: MatrixView, up: MatrixView, dy: MatrixView) {
    rows!(gate, |row, [gates, ups, spare]| {
        let gates = gate.edit(row, gates);
        let ups = up.edit(row, ups);
        for ((gate, up), dy) in gates.iter_mut().zip(ups.iter_mut()).zip(dy.read(row, 0, spare)) {
            let open = A::open(*gate);
            let d_gate = dy * *up * open * A::growth(*gate, open);
            *up = dy * A::passed(*gate) * open;
            *gate = d_gate;
        }
        gate.save(row, gates);
        up.save(row, ups);
    });
}

/// [`GateFunction::SigmoidOfRoot`].
struct SigmoidOfRoot;

impl Activate for SigmoidOfRoot {
    #[inline(always)]
    fn open(x: f32) -> f32 {
        let root = x.abs().max(GateFunction::LEAST_UNDER_ROOT).sqrt();
        sigmoid(if x.abs() > 0.0 { root.copysign(x) } else { x })
    }

    #[inline(always)]
    fn growth(x: f32, open: f32) -> f32 {
        let is_flat = x.abs() < GateFunction::LEAST_UNDER_ROOT;
        if is_flat { 0.0 } else { (1.0 - open) * 0.5 / x.abs().sqrt() }
    }

    #[inline(always)]
    fn passed(_: f32) -> f32 {
        1.0
    }
}

/// [`GateFunction::InverseRoot`].
struct InverseRoot;

impl Activate for InverseRoot {
    #[inline(always)]
    fn open(x: f32) -> f32 {
        if x <= 0.0 { 0.0 } else { x.sqrt().recip() }
    }

    #[inline(always)]
    fn growth(_: f32, _: f32) -> f32 {
        0.0
    }

    #[inline(always)]
    fn passed(_: f32) -> f32 {
        1.0
    }
}

pub(super) fn curve(out: MatrixView, x: MatrixView, curve: GateCurve) {
    match curve.function {
        GateFunction::Silu => curve_with::<Silu>(out, x, curve),
        GateFunction::Sigmoid => curve_with::<Sigmoid>(out, x, curve),
        GateFunction::SigmoidOfRoot => curve_with::<SigmoidOfRoot>(out, x, curve),
        GateFunction::InverseRoot => curve_with::<InverseRoot>(out, x, curve),
    }
}

pub(super) fn curve_backward(x: MatrixView, dy: MatrixView, curve: GateCurve) {
    match curve.function {
        GateFunction::Silu => curve_backward_with::<Silu>(x, dy, curve),
        GateFunction::Sigmoid => curve_backward_with::<Sigmoid>(x, dy, curve),
        GateFunction::SigmoidOfRoot => curve_backward_with::<SigmoidOfRoot>(x, dy, curve),
        GateFunction::InverseRoot => curve_backward_with::<InverseRoot>(x, dy, curve),
    }
}

fn curve_with<A: Activate>(out: MatrixView, x: MatrixView, curve: GateCurve) {
    rows!(out, |row, [values]| {
        x.load(row, 0, values);
        values.iter_mut().for_each(|value| *value = curve.outer * A::value(curve.inner * *value));
        out.store(row, 0, values, Write::Set);
    });
}

fn curve_backward_with<A: Activate>(x: MatrixView, dy: MatrixView, curve: GateCurve) {
    rows!(x, |row, [values, spare]| {
        let values = x.edit(row, values);
        for (value, dy) in values.iter_mut().zip(dy.read(row, 0, spare)) {
            *value = dy * curve.outer * curve.inner * A::slope(curve.inner * *value);
        }
        x.save(row, values);
    });
}

pub(super) fn row_gate(out: MatrixView, gate: MatrixView, x: MatrixView) {
    rows!(out, |row, [values]| {
        x.load(row, 0, values);
        simd::scale(values, Sigmoid::value(gate.get(row, 0)));
        out.store(row, 0, values, Write::Set);
    });
}

pub(super) fn row_gate_backward(gate: MatrixView, x: MatrixView, dy: MatrixView) {
    rows!(dy, |row, [values, spare]| {
        let logit = gate.get(row, 0);
        let values = dy.edit(row, values);
        let dot = simd::dot(values, x.read(row, 0, spare));
        gate.store(row, 0, &[dot * Sigmoid::slope(logit)], Write::Set);
        simd::scale(values, Sigmoid::value(logit));
        dy.save(row, values);
    });
}

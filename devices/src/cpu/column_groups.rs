//! Operations on rows that are cut into equal groups of columns.

use super::rowwise::{rows, sigmoid};
use super::simd;
use super::view::MatrixView;
use crate::{GroupOp, Write};

pub(super) fn run(op: GroupOp) {
    match op {
        GroupOp::Multiply { out, x, factors, write } => {
            multiply(out.into(), x.into(), factors.into(), write);
        }
        GroupOp::Dots { out, a, b } => dots(out.into(), a.into(), b.into()),
        GroupOp::Sum { out, x, factors } => sum(out.into(), x.into(), factors.map(Into::into)),
        GroupOp::GatedMean { out, x, gates } => gated_mean(out.into(), x.into(), gates.into()),
        GroupOp::GatedMeanBackward { dx, x, gates, dy } => {
            gated_mean_backward(dx.into(), x.into(), gates.into(), dy.into());
        }
    }
}

fn multiply(out: MatrixView, x: MatrixView, factors: MatrixView, write: Write) {
    let width = out.cols / factors.cols;
    rows!(out, |row, [values, spare_x, spare_factors]| {
        let xs = x.read(row, 0, &mut spare_x[..x.cols]);
        let factors = factors.read(row % factors.rows, 0, &mut spare_factors[..factors.cols]);
        if factors.len() == xs.len() && width == 1 {
            for ((value, x), factor) in values.iter_mut().zip(xs).zip(factors) {
                *value = factor * x;
            }
        } else {
            let groups = values.chunks_exact_mut(width).zip(xs.chunks_exact(width).cycle());
            for ((values, xs), factor) in groups.zip(factors) {
                values.iter_mut().zip(xs).for_each(|(value, x)| *value = factor * x);
            }
        }
        out.store(row, 0, values, write);
    });
}

fn dots(out: MatrixView, a: MatrixView, b: MatrixView) {
    let width = a.cols / out.cols;
    rows!(a, |row, [spare_a, spare_b]| {
        let of_b = b.read(row, 0, &mut spare_b[..b.cols]).chunks_exact(width).cycle();
        for (group, (a, b)) in a.read(row, 0, spare_a).chunks_exact(width).zip(of_b).enumerate() {
            out.store(row, group, &[simd::dot(a, b)], Write::Set);
        }
    });
}

fn sum(out: MatrixView, x: MatrixView, factors: Option<MatrixView>) {
    rows!(out, |row, [sums, spare]| {
        sums.fill(0.0);
        for group in 0..x.cols / out.cols {
            let factor = factors.map_or(1.0, |factors| factors.get(row, group));
            let xs = x.read(row, group * out.cols, spare);
            sums.iter_mut().zip(xs).for_each(|(sum, x)| *sum += factor * x);
        }
        out.store(row, 0, sums, Write::Set);
    });
}

fn gated_mean(out: MatrixView, x: MatrixView, gates: MatrixView) {
    rows!(out, |row, [sums, spare_x, spare_gates]| {
        sums.fill(0.0);
        for col in (0..x.cols).step_by(out.cols) {
            let inputs = x.read(row, col, spare_x).iter().zip(gates.read(row, col, spare_gates));
            for (sum, (x, &gate)) in sums.iter_mut().zip(inputs) {
                *sum += sigmoid(gate) * x;
            }
        }
        simd::scale(sums, out.cols as f32 / x.cols as f32);
        out.store(row, 0, sums, Write::Set);
    });
}

fn gated_mean_backward(dx: MatrixView, x: MatrixView, gates: MatrixView, dy: MatrixView) {
    rows!(dy, |row, [shares, xs, logits]| {
        dy.load(row, 0, shares);
        simd::scale(shares, dy.cols as f32 / x.cols as f32);
        for col in (0..x.cols).step_by(dy.cols) {
            x.load(row, col, xs);
            gates.load(row, col, logits);
            for ((x, gate), share) in xs.iter_mut().zip(logits.iter_mut()).zip(&*shares) {
                let open = sigmoid(*gate);
                *gate = share * *x * open * (1.0 - open);
                *x = share * open;
            }
            dx.store(row, col, xs, Write::Set);
            gates.store(row, col, logits, Write::Set);
        }
    });
}

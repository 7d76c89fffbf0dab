//! f16 storage: what is rounded, and what becomes of values out of its range.

use half::f16;
use rpipe_devices::DType::{F16, F32, U32};
use rpipe_devices::GateActivation::Silu;
use rpipe_devices::Write::{Add, Set};
use rpipe_devices::{AttentionOperands, DType, Matrix, Op, Rotation, Sums};

use crate::bench::Bench;

const ROWS: usize = 37;
const COLS: usize = 44;

/// Equal, with NaN equal to itself.
fn same(a: &[f32], b: &[f32]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b || (a.is_nan() && b.is_nan()))
}

/// Runs one operation on values that f16 holds, stored as `dtype`, and returns its float operands.
fn after(dtype: DType, case: usize) -> Option<(&'static str, Vec<f32>)> {
    let mut bench = Bench::new(2);
    let floats = [(); 3].map(|()| {
        let mut values = bench.random(ROWS, COLS, F16).values;
        let last_rows = &mut values[(ROWS - 3) * COLS..];
        last_rows[1] = 65504.0;
        last_rows[COLS + 2] = f32::INFINITY;
        last_rows[2 * COLS + 3] = f32::NAN;
        last_rows[4] = 2f32.powi(-24);
        bench.filled(COLS, dtype, &values)
    });
    let [out, x, y] = floats.each_ref().map(|filled| filled.matrix);
    let [angles, losses, weights] = [22, 2, 1].map(|cols| bench.random(ROWS, cols, F32).matrix);
    let rows =
        bench.filled(1, U32, &(0..ROWS).rev().map(|row| row as f32).collect::<Vec<_>>()).matrix;
    let bounds = bench.filled(2, U32, &[0.0, 30.0].repeat(30)).matrix;
    let weight = y.row_range(0..1);
    let epsilon = 1e-5;
    let lse = bench.nan(2, 30).matrix;
    let finite = |matrix: Matrix| matrix.row_range(0..30);
    let [q, k, v] = [x, y.col_range(0..22), y.col_range(22..44)].map(finite);
    let ops = [
        Op::Zero { out },
        Op::Copy { out, x },
        Op::AddBias { x, bias: weight },
        Op::RmsNorm { out, x, weight, offset: 0.0, epsilon, peaks: None },
        Op::RmsNormBackward { dx: out, dy: y, x, weight, offset: 0.0, epsilon, write: Add },
        Op::Rope { x, angles, head_dim: angles.cols(), turn: Rotation::Forward },
        Op::Attention(AttentionOperands {
            out: finite(out),
            lse,
            q,
            k,
            v,
            bounds,
            head_dim: 22,
            scale: AttentionOperands::usual_scale(22),
            window: None,
            chosen: None,
        }),
        Op::Glu { out, gate: x, up: y, activation: Silu, peaks: None },
        Op::GluBackward { gate: out, up: x, dy: y, activation: Silu, peaks: None },
        Op::Gather { out, x, rows },
        Op::Scatter { out, x, rows },
        Op::CrossEntropy { logits: x, labels: rows, weights, losses, scale: 1024.0, cap: None },
        Op::Dropout { out, x, probability: 0.25, key: 1, first_row: 0, write: Set },
        Op::Dropout { out, x, probability: 0.25, key: 1, first_row: 0, write: Add },
    ];
    let op = *ops.get(case)?;
    bench.run(op);
    Some((op.name(), floats.iter().flat_map(|filled| bench.read(filled)).collect()))
}

#[test]
fn a_result_is_that_of_f32_rounded_once() {
    for ((name, narrow), (_, wide)) in
        (0..).map_while(|case| after(F16, case).zip(after(F32, case)))
    {
        let rounded: Vec<_> = wide.iter().map(|&value| f16::from_f32(value).to_f32()).collect();
        assert!(same(&narrow, &rounded), "{name}");
    }
}

#[test]
fn a_product_that_overflows_is_infinite_and_a_partial_sum_does_not() {
    let mut bench = Bench::new(1);
    let large = 60000.0;
    let inf = f32::INFINITY;
    let nan = f32::NAN;
    let rows = [[large, large, -large], [large, large, 0.0], [-inf, 1.0, 1.0], [1.0, nan, 1.0]];
    let a = bench.filled(3, F16, rows.as_flattened());
    let b = bench.filled(1, F16, &[1.0; 3]);
    let a = a.matrix.into();
    let b = b.matrix.into();
    let out = bench.filled(1, F16, &[nan; 4]);
    bench.run(Op::MatMul { out: out.matrix, a, b, scale: 1.0, write: Set, sums: Sums::F32 });
    assert!(same(&bench.read(&out), &[large, inf, -inf, nan]));
}

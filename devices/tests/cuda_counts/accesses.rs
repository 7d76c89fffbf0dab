//! How the kernels reach memory, on shapes as aligned as a real model's.

use rpipe_devices::GateActivation::Silu;
use rpipe_devices::fp8::{PEAKS, RUN, RUN_BYTES};
use rpipe_devices::int8::Int8MatMul;
use rpipe_devices::{DType, GroupedMatMul, Op, Quantized, Rotation, RowGroups, Stack, Sums, Write};
use rpipe_standin::{Accesses, StandIn, in_child};

use crate::{Bench, Rows};

const TOKENS: usize = 64;
const WIDTH: usize = 1024;

fn run_all_but_attention(bench: &mut Bench, dtype: DType) {
    let rows = bench.indices(&(0..TOKENS).rev().collect::<Vec<_>>(), 1);
    let mut matrix = |rows, cols, dtype| bench.allocator.matrix(rows, cols, dtype);
    let [out, x, dy] = [(); 3].map(|()| matrix(TOKENS, WIDTH, dtype));
    let [wide, angles, weights, losses] =
        [WIDTH, 128, 1, 2].map(|cols| matrix(TOKENS, cols, DType::F32));
    let bias = matrix(1, WIDTH, dtype);
    let sums = matrix(1, WIDTH, DType::F32);
    let epsilon = 1e-6;
    let write = Write::Add;
    let mut ops = vec![
        Op::Zero { out },
        Op::Copy { out, x },
        Op::Narrow { out: matrix(TOKENS, WIDTH, DType::Bf16), x: wide },
        Op::Gather { out, x, rows },
        Op::Scatter { out, x, rows },
        Op::AddBias { x, bias },
        Op::SumRows { out: sums, x },
        Op::Rope { x, angles, head_dim: angles.cols(), turn: Rotation::Forward },
        Op::Rope { x, angles: angles.col_range(0..64), head_dim: 64, turn: Rotation::Back },
        Op::Glu { out, gate: x, up: dy, activation: Silu, peaks: None },
        Op::GluBackward { gate: x, up: out, dy, activation: Silu, peaks: None },
        Op::Dropout { out, x, probability: 0.1, key: 1, first_row: 0, write },
        Op::CrossEntropy { logits: x, labels: rows, weights, losses, scale: 1.0, cap: None },
    ];
    for group in [WIDTH, 128] {
        let [weight, sums] = [bias, sums].map(|row| row.col_range(0..group));
        let inverses = matrix(TOKENS, WIDTH / group, DType::F32);
        ops.extend([
            Op::RmsNorm { out, x, weight, offset: 0.0, epsilon, peaks: None },
            Op::RmsNormBackward { dx: out, dy, x, weight, offset: 0.0, epsilon, write },
            Op::RmsNormWeightGradient { out: sums, dy, x, inverses, epsilon },
        ]);
    }
    ops.into_iter().for_each(|op| bench.run(op));
}

fn run_8_bit_operations(bench: &mut Bench) {
    const ROWS: usize = 128;
    let mut matrix = |rows, cols, dtype| bench.allocator.matrix(rows, cols, dtype);
    let [scale, peaks] = [1, PEAKS].map(|cols| matrix(1, cols, DType::F32));
    let [e4m3, e5m2] = [DType::E4M3, DType::E5M2].map(|dtype| Quantized {
        rows: ROWS,
        plain: Some(matrix(ROWS, WIDTH, dtype)),
        transposed: Some(matrix(WIDTH, ROWS, dtype)),
        scale,
    });
    let x = matrix(ROWS, WIDTH, DType::Bf16);
    let runs = matrix(ROWS * WIDTH / RUN, RUN_BYTES, DType::E4M3);
    let [gate, up] = [(); 2].map(|()| matrix(ROWS, WIDTH, DType::Bf16));
    let weight = matrix(1, WIDTH, DType::Bf16);
    let noted = Some(peaks.col_range(0..16));
    bench.run(Op::RmsNorm { out: x, x: up, weight, offset: 0.0, epsilon: 1e-6, peaks: noted });
    bench.run(Op::Glu { out: x, gate, up, activation: Silu, peaks: noted });
    bench.run(Op::GluBackward { gate, up, dy: x, activation: Silu, peaks: noted });
    bench.run(Op::Quantize { out: e4m3, x, peaks });
    bench.run(Op::Quantize { out: e5m2, x, peaks });
    bench.run(Op::Unpack { out: e4m3, runs, peaks });
}

/// Bulk data moves 16 bytes to a lane, and no lanes conflict in shared memory.
#[track_caller]
fn assert_wide_and_free_of_conflicts(name: &str, accesses: &Accesses) {
    // What is left is a figure or two for each row: a label, a scale, a norm or a log-sum-exp.
    assert!(accesses.narrow_bytes * 12 < accesses.wide_bytes, "{name}: {accesses:?}");
    assert_eq!(accesses.bank_conflicts, 0, "{name}: {accesses:?}");
}

#[test]
fn bulk_data_moves_in_16_bytes_and_whole_sectors() {
    in_child(|| {
        let mut bench = Bench::new();
        run_all_but_attention(&mut bench, DType::Bf16);
        run_all_but_attention(&mut bench, DType::F16);
        run_8_bit_operations(&mut bench);
    });
    let mut kernels =
        StandIn::new().count_accesses().rerun().expect_clean().gpus.remove(0).accesses;
    println!("{kernels:#?}");
    assert_eq!(kernels.len(), 36, "all but attention's");
    assert_eq!(kernels.remove("run_peaks").unwrap().wide_bytes, 0, "it reads only scales");
    for (name, accesses) in &kernels {
        assert_wide_and_free_of_conflicts(name, accesses);
        assert_eq!(accesses.wide_sector_bytes, accesses.wide_bytes, "{name}");
    }
    for name in ["quantize_e4m3", "quantize_e5m2", "unpack", "sum_rows"] {
        assert!(kernels[name].shared_accesses > 0, "{name}");
    }
}

#[test]
fn attention_loads_its_tiles_while_it_multiplies() {
    const ROWS: Rows = Rows { lengths: &[256], window: None, heads: 2, kv_heads: 1, head_dim: 0 };
    in_child(|| {
        for head_dim in [64, 128] {
            Bench::new().attend(Rows { head_dim, ..ROWS }, DType::Bf16);
        }
    });
    let kernels = StandIn::new().count_accesses().rerun().expect_clean().gpus.remove(0).accesses;
    println!("{kernels:#?}");
    assert_wide_and_free_of_conflicts("round_parts", &kernels["round_parts"]);
    for head_dim in [64, 128] {
        // In tiles of 64 tokens for each block: what it reads or writes directly, and what it may
        // wait for idly. That is its own rows, its first step, and its warps' masked steps. Here dK
        // and dV have a block for each query head, which writes its parts in f32.
        for (kernel, heads, direct, idle) in
            [("attention", 2, 1, 2.0), ("attention_dq", 2, 3, 4.0), ("attention_dkv", 2, 4, 4.0)]
        {
            let name = format!("{kernel}_{head_dim}");
            let accesses = &kernels[&name];
            let tiles = heads * 256 * 2 * head_dim;
            assert_wide_and_free_of_conflicts(&name, accesses);
            assert!(accesses.shared_accesses > 0);
            assert_eq!(accesses.wide_sector_bytes, accesses.wide_bytes, "{name}");
            assert_eq!(accesses.wide_bytes - accesses.async_bytes, direct * tiles, "{name}");
            let waited_for = (accesses.async_bytes - accesses.overlapped_bytes) as f64;
            assert!(waited_for <= idle * tiles as f64, "{name}: {}", waited_for / tiles as f64);
        }
    }
}

#[test]
fn an_adapters_backward_pass_reads_dy_once() {
    const ROWS: usize = 512;
    in_child(|| Bench::new().go_back_through_b(ROWS, WIDTH));
    let gpu = StandIn::new().count_accesses().rerun().expect_clean().gpus.remove(0);
    println!("{:#?}", gpu.accesses);
    assert_eq!(gpu.products, 0);
    for (name, accesses) in &gpu.accesses {
        assert_wide_and_free_of_conflicts(name, accesses);
        assert_eq!(accesses.wide_sector_bytes, accesses.wide_bytes, "{name}");
    }
    // Each block of 256 × 256 also loads its rows of B and of `low`, and stores two parts in f32.
    let dy = (ROWS * WIDTH * 2) as u64;
    let kernel = gpu.accesses["lora_backward"];
    assert_eq!(kernel.async_bytes, dy + dy / 8);
    assert_eq!(kernel.wide_bytes - kernel.async_bytes, dy / 4);
    assert!(kernel.overlapped_bytes * 5 > kernel.async_bytes * 4);
}

#[test]
fn our_gemm_loads_each_tile_once_while_it_multiplies() {
    const GROUPS: usize = 2;
    const ROWS: usize = 2048;
    const COLS: usize = 128;
    const DEPTH: usize = 2048;
    in_child(|| {
        let mut bench = Bench::new();
        let offsets = bench.indices(&[0, ROWS / GROUPS, ROWS], GROUPS + 1);
        let groups = RowGroups { offsets, first: 0, rows: ROWS };
        let mut matrix = |rows, cols, dtype| bench.allocator.matrix(rows, cols, dtype);
        let out = matrix(ROWS, COLS, DType::Bf16);
        let a = matrix(ROWS, DEPTH, DType::Bf16);
        let mut ops = Vec::new();
        for (is_b_transposed, rows, cols) in [(true, COLS, DEPTH), (false, DEPTH, COLS)] {
            ops.push(Op::GroupedMatMul(GroupedMatMul {
                out,
                a,
                b: Stack::cut(matrix(GROUPS * rows, cols, DType::Bf16), GROUPS),
                is_b_transposed,
                bias: None,
                scale: 1.0,
                write: Write::Set,
                groups,
                sums: Sums::F32,
            }));
        }
        let gradients = Stack::cut(matrix(GROUPS * COLS, DEPTH, DType::F32), GROUPS);
        ops.push(Op::GroupedGradient { out: gradients, a: out, b: a, scale: 1.0, groups });
        // Twice as deep, so that its factors have the same bytes.
        ops.push(Op::Int8MatMul(Int8MatMul {
            out,
            a: matrix(ROWS, 2 * DEPTH, DType::I8),
            a_scales: matrix(1, ROWS, DType::F32),
            b: Stack::cut(matrix(GROUPS * COLS, 2 * DEPTH, DType::I8), GROUPS),
            b_scales: Some(Stack::cut(matrix(GROUPS, COLS, DType::F32), GROUPS)),
            bias: None,
            write: Write::Set,
            groups: Some(groups),
        }));
        ops.into_iter().for_each(|op| bench.run(op));
    });
    let kernels = StandIn::new().count_accesses().rerun().expect_clean().gpus.remove(0).accesses;
    println!("{kernels:#?}");
    assert_eq!(kernels.len(), 4);
    // A square tile of the output takes as much of the right factor as of the left.
    let factors = (2 * ROWS * DEPTH * 2) as u64;
    let step_bytes = 2 * 128 * 64;
    for (name, accesses) in &kernels {
        assert_wide_and_free_of_conflicts(name, accesses);
        assert_eq!(accesses.async_bytes, factors, "{name}");
        // Only the columns' scales come in half sectors. They are read for each eight rows.
        let scales = if name == "int8_mat_mul" { ROWS / 8 * COLS * 4 } else { 0 };
        assert_eq!(accesses.wide_sector_bytes - accesses.wide_bytes, scales as u64, "{name}");
        // A block waits idly only for the two steps that fill its pipeline.
        let blocks = if name == "grouped_gradient" { GROUPS * DEPTH / 128 } else { ROWS / 128 };
        let waited_for = accesses.async_bytes - accesses.overlapped_bytes;
        assert_eq!(waited_for, (blocks * 2 * step_bytes) as u64, "{name}");
    }
}

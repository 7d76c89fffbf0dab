//! The cases: each operation, on shapes that reach every path of its kernels.

use super::scene::{Case, RowLayout, Scene};
use crate::GateActivation::{self, GeluTanh, Sigmoid, Silu};
use crate::{
    AttentionOperands, DType, LoraBackward, Matrix, Op, Operand, Precision, Rotation, Sums, Write,
};

pub(super) const HEAD_DIMS: [usize; 4] = [64, 128, 256, 512];

/// Tensor cores take the softmax weights and their gradients in bf16, where the CPU keeps f32.
const BF16_ATTENTION_LIMIT: f32 = 0.06;
/// f16 has three more bits.
const F16_ATTENTION_LIMIT: f32 = BF16_ATTENTION_LIMIT / 8.0;

pub(super) fn all(precision: Precision) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |layout: RowLayout, make: Case| {
        cases.push(Box::new(move |scene: &mut Scene| {
            scene.layout = layout;
            make(scene)
        }) as Case);
    };
    macro_rules! case {
        ($layout:expr, $make:ident($($argument:expr),*)) => {
            add($layout, Box::new(move |scene| vec![$make(scene, $($argument),*)]))
        };
    }
    // Whole aligned chunks, ragged ends, misaligned rows, and nothing to do.
    let shapes = [
        (RowLayout::Padded, 37, 72, Write::Set),
        (RowLayout::Dense, 11, 531, Write::Add),
        (RowLayout::Skewed, 5, 3, Write::Set),
        (RowLayout::Dense, 0, 8, Write::Set),
    ];
    for (layout, rows, cols, write) in shapes {
        for own_type in [true, false] {
            case!(layout, zero(rows, cols, own_type));
            case!(layout, copy(rows, cols, own_type));
        }
        case!(layout, narrow(rows, cols));
        case!(layout, add_bias(rows, cols));
        case!(layout, sum_rows(8 * rows, cols.min(75)));
        for activation in [Silu, GeluTanh, Sigmoid] {
            case!(layout, glu(rows, cols, activation));
            case!(layout, glu_backward(rows, cols, activation));
        }
        case!(layout, gather(rows, cols));
        case!(layout, scatter(rows, cols));
        case!(layout, dropout(rows, cols, write));
        for (groups, width) in [(1, cols), (3, 64)] {
            case!(layout, rms_norm_weight_gradient(rows * groups, groups, width));
            case!(layout, rms_norm(rows, groups, width));
            case!(layout, rms_norm_backward(rows, groups, width, write));
        }
        case!(layout, scale(rows, cols, write));
        case!(layout, rope(rows, 64, 64, Rotation::Forward));
        case!(layout, rope(rows, 128, 128, Rotation::Back));
        case!(layout, rope(rows, 20, 20, Rotation::Forward));
        case!(layout, rope(rows, 48, 36, Rotation::Back));
    }
    // Rows enough that a card splits their sum: into more parts than it adds at once, and into two.
    case!(RowLayout::Skewed, sum_rows(2309, 11));
    case!(RowLayout::Padded, rms_norm_weight_gradient(179, 3, 32));
    for (layout, vocabulary) in
        [(RowLayout::Dense, 9001), (RowLayout::Padded, 4104), (RowLayout::Skewed, 3)]
    {
        case!(layout, cross_entropy(vocabulary));
    }
    // A block's matmul, a long sum that cuBLAS may split, and LoRA's thin ones.
    let matmuls = [
        (RowLayout::Padded, (136, 72, 264)),
        (RowLayout::Dense, (16, 2051, 24)),
        (RowLayout::Skewed, (37, 50, 3)),
        (RowLayout::Dense, (37, 1, 51)),
        (RowLayout::Padded, (1, 37, 48)),
    ];
    for (layout, sizes) in matmuls {
        case!(layout, mat_mul(sizes, Transposed { a: false, b: true }, true, Write::Set));
        case!(layout, mat_mul(sizes, Transposed { a: false, b: false }, true, Write::Add));
        case!(layout, mat_mul(sizes, Transposed { a: true, b: false }, false, Write::Add));
        case!(layout, mat_mul(sizes, Transposed { a: true, b: true }, false, Write::Set));
    }
    // Two ragged bands of two ragged strips, a padded rank, and a shape that is left to cuBLAS.
    case!(RowLayout::Padded, lora_backward(523, 264, 16));
    case!(RowLayout::Dense, lora_backward(256, 256, 8));
    case!(RowLayout::Skewed, lora_backward(37, 50, 3));
    if precision == Precision::F16 {
        for (layout, sizes) in matmuls {
            case!(layout, mat_mul_in_f16(sizes, Transposed { a: false, b: true }, Write::Set));
            case!(layout, mat_mul_in_f16(sizes, Transposed { a: false, b: false }, Write::Add));
        }
        case!(RowLayout::Padded, overflowing_sum());
        case!(RowLayout::Padded, overflowing_matmul(Sums::F16));
        case!(RowLayout::Padded, overflowing_matmul(Sums::F32));
    }
    // The two widest heads have kernels of their own, whose steps are shorter.
    let [narrow, wide, widest @ ..] = HEAD_DIMS;
    let packed = PackedRows { lengths: &[1, 78, 5], window: None, heads: 2, kv_heads: 1 };
    let windowed = PackedRows { lengths: &[70, 3], window: Some(21), heads: 1, kv_heads: 1 };
    for head_dim in widest {
        for (rows, past) in [(packed, 0), (windowed, 40)] {
            case!(RowLayout::Padded, attention(rows, head_dim, past));
            add(
                RowLayout::Padded,
                Box::new(move |scene| attention_backward(scene, rows, head_dim)),
            );
        }
    }
    for head_dim in [narrow, wide] {
        let packed = PackedRows { lengths: &[1, 63, 150, 5], window: None, heads: 2, kv_heads: 1 };
        let windowed = PackedRows { lengths: &[141, 20], window: Some(37), heads: 2, kv_heads: 2 };
        let short = PackedRows { lengths: &[7], window: Some(4096), heads: 6, kv_heads: 2 };
        for (layout, rows) in
            [(RowLayout::Padded, packed), (RowLayout::Dense, windowed), (RowLayout::Dense, short)]
        {
            case!(layout, attention(rows, head_dim, 0));
            add(layout, Box::new(move |scene| attention_backward(scene, rows, head_dim)));
        }
        // A card splits these query heads unevenly.
        let grouped = PackedRows { lengths: &[66], window: Some(9), heads: 6, kv_heads: 2 };
        add(RowLayout::Padded, Box::new(move |scene| attention_backward(scene, grouped, head_dim)));
        // After cached keys: one token, a window that starts among them, and more examples.
        let one = PackedRows { lengths: &[131], ..short };
        for (rows, past) in
            [(one, 130), (windowed, 70), (PackedRows { window: None, ..windowed }, 3)]
        {
            case!(RowLayout::Padded, attention(rows, head_dim, past));
        }
    }
    // Heads that a card pads, with query heads that it splits and with none.
    for (head_dim, kv_heads) in [(96, 1), (48, 2), (144, 2), (272, 1)] {
        let rows = PackedRows { lengths: &[70, 3], window: None, heads: 2, kv_heads };
        case!(RowLayout::Dense, attention(rows, head_dim, 0));
        add(RowLayout::Dense, Box::new(move |scene| attention_backward(scene, rows, head_dim)));
    }
    cases
}

/// An output as `write` finds it: NaN if it is to be replaced, and values if it is to be added to.
pub(super) fn before(scene: &mut Scene, rows: usize, cols: usize, write: Write) -> Matrix {
    match write {
        Write::Set => scene.blank(rows, cols, scene.dtype),
        Write::Add => scene.random(rows, cols, 1.0),
    }
}

/// Such an output, with the usual limit.
pub(super) fn destination(scene: &mut Scene, rows: usize, cols: usize, write: Write) -> Matrix {
    let matrix = before(scene, rows, cols, write);
    scene.output(matrix)
}

/// An output that is only moved, and so must be exact.
fn exact(scene: &mut Scene, rows: usize, cols: usize) -> Matrix {
    let matrix = scene.blank(rows, cols, scene.dtype);
    scene.output_within(matrix, 0.0)
}

/// Gradients are f32 whatever the model's type is.
fn choose_type(scene: &mut Scene, own_type: bool) {
    if !own_type {
        scene.dtype = DType::F32;
    }
}

fn zero(scene: &mut Scene, rows: usize, cols: usize, own_type: bool) -> Op {
    choose_type(scene, own_type);
    Op::Zero { out: exact(scene, rows, cols) }
}

fn copy(scene: &mut Scene, rows: usize, cols: usize, own_type: bool) -> Op {
    choose_type(scene, own_type);
    Op::Copy { out: exact(scene, rows, cols), x: scene.random(rows, cols, 1.0) }
}

fn narrow(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let x = scene.table((rows, cols), DType::F32, |row, col| {
        let bits = crate::random::signed(row as u64, col as u64).to_bits();
        // Every third value lies halfway between two of bf16.
        f32::from_bits(if col % 3 == 0 { bits & !0xffff | 0x8000 } else { bits })
    });
    scene.dtype = DType::Bf16;
    Op::Narrow { out: exact(scene, rows, cols), x }
}

/// Which of a matmul's operands are stored transposed.
#[derive(Clone, Copy)]
struct Transposed {
    a: bool,
    b: bool,
}

/// `[m, k]` and `[k, n]`, and a scale that brings their matmul near 1.
fn factors(
    scene: &mut Scene,
    (m, k, n): (usize, usize, usize),
    transposed: Transposed,
) -> (Operand, Operand, f32) {
    let mut factor = |rows, cols, transposed| match transposed {
        false => Operand::Plain(scene.random(rows, cols, 1.0)),
        true => Operand::Transposed(scene.random(cols, rows, 1.0)),
    };
    (factor(m, k, transposed.a), factor(k, n, transposed.b), 1.7 / (k as f32).sqrt())
}

fn mat_mul(
    scene: &mut Scene,
    sizes @ (m, _, n): (usize, usize, usize),
    transposed: Transposed,
    own_type: bool,
    write: Write,
) -> Op {
    let (a, b, scale) = factors(scene, sizes, transposed);
    choose_type(scene, own_type);
    Op::MatMul { out: destination(scene, m, n, write), a, b, scale, write, sums: Sums::F32 }
}

fn mat_mul_in_f16(
    scene: &mut Scene,
    sizes @ (m, k, n): (usize, usize, usize),
    transposed: Transposed,
    write: Write,
) -> Op {
    let (a, b, scale) = factors(scene, sizes, transposed);
    // Off the tensor cores a sum is rounded after every term, and those errors add up as a random
    // walk does. The scale and the result are rounded too.
    let limit = (2.0 + (k as f32).sqrt()) * half::f16::EPSILON.to_f32();
    let out = before(scene, m, n, write);
    Op::MatMul { out: scene.output_within(out, limit), a, b, scale, write, sums: Sums::F16 }
}

fn lora_backward(scene: &mut Scene, tokens: usize, outputs: usize, rank: usize) -> Op {
    let dy = scene.random(tokens, outputs, 1.0);
    let low = scene.random(tokens, rank, 1.0);
    let b = scene.random(outputs, rank, 1.0);
    let d_low = destination(scene, tokens, rank, Write::Set);
    choose_type(scene, false);
    let d_b = destination(scene, outputs, rank, Write::Add);
    Op::LoraBackward(LoraBackward { d_b, d_low, dy, low, b, scale: 0.1 })
}

/// Loss scaling needs what f16 cannot hold to become infinite. These sums are 16 apart, and cross
/// both ends of its range.
fn overflowing_sum(scene: &mut Scene) -> Op {
    scene.overflows = true;
    let sign = |col: usize| if col.is_multiple_of(2) { 1.0 } else { -1.0 };
    let x = scene.table((3, 19), scene.dtype, |row, col| sign(col) * (65504 - 64 * row) as f32);
    let bias = scene.table((1, 19), scene.dtype, |_, col| sign(col) * (col / 2 * 16) as f32);
    Op::AddBias { x: scene.output_within(x, 0.0), bias }
}

/// Rows of ±131,072, which overflow, and of 32,768, which do not. No partial sum is rounded.
fn overflowing_matmul(scene: &mut Scene, sums: Sums) -> Op {
    scene.overflows = true;
    let a = scene.table((9, 32), scene.dtype, |row, _| [64.0, 16.0, -64.0][row % 3]);
    let b = scene.table((16, 32), scene.dtype, |_, _| 64.0);
    let out = exact(scene, 9, 16);
    let write = Write::Set;
    Op::MatMul { out, a: a.into(), b: b.t(), scale: 1.0, write, sums }
}

fn add_bias(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    Op::AddBias { x: destination(scene, rows, cols, Write::Add), bias: scene.random(1, cols, 1.0) }
}

/// Large enough, beside the inputs, that leaving it out shows.
const EPSILON: f32 = 0.1;

fn rms_norm(scene: &mut Scene, rows: usize, groups: usize, width: usize) -> Op {
    let x = scene.random(rows, groups * width, 1.0);
    let weight = scene.random(1, width, 2.0);
    Op::RmsNorm {
        out: destination(scene, rows, x.cols, Write::Set),
        x,
        weight,
        offset: 0.5,
        epsilon: EPSILON,
        peaks: None,
    }
}

fn rms_norm_backward(
    scene: &mut Scene,
    rows: usize,
    groups: usize,
    width: usize,
    write: Write,
) -> Op {
    let x = scene.random(rows, groups * width, 1.0);
    let weight = scene.random(1, width, 2.0);
    let dx = destination(scene, rows, x.cols, write);
    let dy = scene.random(rows, x.cols, 1.0);
    Op::RmsNormBackward { dx, dy, x, weight, offset: 0.5, epsilon: EPSILON, write }
}

/// An f32 row that a gradient is added to.
fn gradient_row(scene: &mut Scene, cols: usize) -> Matrix {
    choose_type(scene, false);
    destination(scene, 1, cols, Write::Add)
}

fn rms_norm_weight_gradient(scene: &mut Scene, rows: usize, groups: usize, width: usize) -> Op {
    let [dy, x] = [(); 2].map(|()| scene.random(rows, groups * width, 1.0));
    let inverses = scene.blank(rows, groups, DType::F32);
    let inverses = scene.scratch(inverses);
    let out = gradient_row(scene, width);
    Op::RmsNormWeightGradient { out, dy, x, inverses, epsilon: EPSILON }
}

fn sum_rows(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    Op::SumRows { x: scene.random(rows, cols, 1.0), out: gradient_row(scene, cols) }
}

fn rope(scene: &mut Scene, rows: usize, head_dim: usize, turned: usize, turn: Rotation) -> Op {
    let half = turned / 2;
    let angles = scene.table((rows, turned), DType::F32, |row, col| {
        let angle = (row + 1) as f32 * 0.9f32.powi((col % half) as i32);
        if col < half { angle.cos() } else { angle.sin() }
    });
    Op::Rope { x: destination(scene, rows, 5 * head_dim, Write::Add), angles, head_dim, turn }
}

fn glu(scene: &mut Scene, rows: usize, cols: usize, activation: GateActivation) -> Op {
    let gate = scene.random(rows, cols, 6.0);
    let up = scene.random(rows, cols, 1.0);
    Op::Glu { out: destination(scene, rows, cols, Write::Set), gate, up, activation, peaks: None }
}

fn glu_backward(scene: &mut Scene, rows: usize, cols: usize, activation: GateActivation) -> Op {
    let gate = scene.random(rows, cols, 6.0);
    let up = scene.random(rows, cols, 1.0);
    let dy = scene.random(rows, cols, 1.0);
    Op::GluBackward { gate: scene.output(gate), up: scene.output(up), dy, activation, peaks: None }
}

/// `count` different rows out of `2 · count + 1`, in falling order.
fn picks(scene: &mut Scene, count: usize) -> Matrix {
    scene.table((count, 1), DType::U32, |row, _| (2 * (count - row)) as f32)
}

fn gather(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let x = scene.random(2 * rows + 1, cols, 1.0);
    Op::Gather { out: exact(scene, rows, cols), x, rows: picks(scene, rows) }
}

fn scatter(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let out = scene.random(2 * rows + 1, cols, 1.0);
    let x = scene.random(rows, cols, 1.0);
    Op::Scatter { out: scene.output_within(out, 0.0), x, rows: picks(scene, rows) }
}

fn scale(scene: &mut Scene, rows: usize, cols: usize, write: Write) -> Op {
    let out = destination(scene, rows, cols, write);
    Op::Scale { out, x: scene.random(rows, cols, 1.0), factor: 0.22, write }
}

fn dropout(scene: &mut Scene, rows: usize, cols: usize, write: Write) -> Op {
    let out = destination(scene, rows, cols, write);
    let x = scene.random(rows, cols, 1.0);
    Op::Dropout { out, x, probability: 0.3, key: u64::MAX / 7, first_row: 1 << 33, write }
}

/// The operands of the loss.
pub(super) struct Scored {
    pub logits: Matrix,
    pub labels: Matrix,
    pub weights: Matrix,
    pub losses: Matrix,
}

pub(super) fn scored(scene: &mut Scene, vocabulary: usize) -> Scored {
    const ROWS: usize = 5;
    // Rows far from zero on both sides, where an exponential with no offset is zero or infinite.
    let logits = scene.table((ROWS, vocabulary), scene.dtype, |row, col| {
        // In the first row and the last, the first token and the last tie as the likeliest.
        let is_tied = [0, ROWS - 1].contains(&row) && [0, vocabulary - 1].contains(&col);
        let spread = if is_tied { 1.1 } else { crate::random::signed(row as u64, col as u64) };
        (row as f32 - 2.0) * 60.0 + 8.0 * spread
    });
    let label = |row, _| (row * (vocabulary - 1) / (ROWS - 1)) as f32;
    let labels = scene.table((ROWS, 1), DType::U32, label);
    let weights = scene.table((ROWS, 1), DType::F32, |row, _| 1.5 - 0.75 * row as f32);
    let losses = scene.blank(ROWS, 2, DType::F32);
    Scored { logits: scene.output(logits), labels, weights, losses: scene.output(losses) }
}

fn cross_entropy(scene: &mut Scene, vocabulary: usize) -> Op {
    let Scored { logits, labels, weights, losses } = scored(scene, vocabulary);
    Op::CrossEntropy { logits, labels, weights, losses, scale: 0.3, cap: None }
}

/// Examples laid end to end, and the heads that attend to them.
#[derive(Clone, Copy)]
pub(super) struct PackedRows {
    pub lengths: &'static [usize],
    pub window: Option<usize>,
    pub heads: usize,
    pub kv_heads: usize,
}

/// Those of examples of these `lengths`, without the first `past` tokens.
pub(super) fn bounds(scene: &mut Scene, lengths: &[usize], past: usize) -> Matrix {
    let mut bounds = Vec::new();
    for &length in lengths {
        let start = bounds.len();
        bounds.resize(start + length, [start, start + length]);
    }
    scene.table((bounds.len() - past, 2), DType::U32, |row, col| bounds[past + row][col] as f32)
}

/// The first `past` tokens have no queries.
pub(super) fn attention_operands(
    scene: &mut Scene,
    rows: PackedRows,
    head_dim: usize,
    past: usize,
) -> AttentionOperands {
    let bounds = bounds(scene, rows.lengths, past);
    let tokens = bounds.rows;
    let width = rows.heads * head_dim;
    let kv_width = rows.kv_heads * head_dim;
    AttentionOperands {
        out: scene.blank(tokens, width, scene.dtype),
        lse: scene.blank(rows.heads, tokens, DType::F32),
        q: scene.random(tokens, width, 2.0),
        k: scene.random(past + tokens, kv_width, 2.0),
        v: scene.random(past + tokens, kv_width, 1.0),
        bounds,
        head_dim,
        scale: 0.9 * AttentionOperands::usual_scale(head_dim),
        window: rows.window,
        chosen: None,
    }
}

/// An output of tensor cores, which round what passes from one matmul to the next.
pub(super) fn attention_output(scene: &mut Scene, matrix: Matrix) -> Matrix {
    match scene.dtype {
        DType::Bf16 => scene.output_within(matrix, BF16_ATTENTION_LIMIT),
        DType::F16 => scene.output_within(matrix, F16_ATTENTION_LIMIT),
        _ => scene.output(matrix),
    }
}

fn attention(scene: &mut Scene, rows: PackedRows, head_dim: usize, past: usize) -> Op {
    let forward = attention_operands(scene, rows, head_dim, past);
    attention_of(scene, forward)
}

pub(super) fn attention_of(scene: &mut Scene, forward: AttentionOperands) -> Op {
    attention_output(scene, forward.out);
    scene.output(forward.lse);
    Op::Attention(forward)
}

fn attention_backward(scene: &mut Scene, rows: PackedRows, head_dim: usize) -> Vec<Op> {
    let forward = attention_operands(scene, rows, head_dim, 0);
    attention_backward_of(scene, forward)
}

pub(super) fn attention_backward_of(scene: &mut Scene, forward: AttentionOperands) -> Vec<Op> {
    let AttentionOperands { out, lse, q, k, v, .. } = forward;
    let delta = scene.blank(lse.rows, lse.cols, DType::F32);
    for matrix in [out, lse, delta] {
        scene.scratch(matrix);
    }
    let [dq, dk, dv] = [q, k, v].map(|like| {
        let gradient = scene.blank(like.rows, like.cols, like.dtype);
        attention_output(scene, gradient)
    });
    let d_out = scene.random(q.rows, q.cols, 1.0);
    vec![Op::Attention(forward), Op::AttentionBackward { forward, d_out, dq, dk, dv, delta }]
}

//! Each operation but attention, as arithmetic on tiles.

use std::ops::Range;

use burn::tensor::activation::sigmoid;
use burn::tensor::{Int, Tensor, TensorData};

use super::attention;
use super::memory::Memory;
use crate::Write::{Add, Set};
use crate::cpu::pieces;
use crate::{
    Error, GateActivation, Matrix, Op, Operand, Result, Rotation, TensorMemory, Write, random,
};

/// Runs an operation that has passed [`Op::check`].
pub(super) fn run(memory: &Memory, op: Op) -> Result<()> {
    let each = |shape: Matrix, body: &dyn Fn(&RowTile)| {
        let height = (memory.options.tile / shape.cols.max(1)).max(1);
        let rows = if shape.cols == 0 { 0 } else { shape.rows };
        pieces(rows, height).for_each(|range| body(&RowTile { memory, range }));
    };
    let copy = |out, x| each(out, &|rows| rows.store(out, rows.load(x), Set));
    match op {
        Op::Zero { out } => each(out, &|rows| {
            rows.store(
                out,
                Tensor::<2>::zeros([rows.range.len(), out.cols], &memory.device()),
                Set,
            );
        }),
        Op::Copy { out, x } | Op::Narrow { out, x } => copy(out, x),
        Op::MatMul { out, a, b, scale, write, sums: _ } => matmul(memory, out, a, b, scale, write),
        Op::LoraBackward(lora) => lora.matmuls().into_iter().try_for_each(|op| run(memory, op))?,
        Op::AddBias { x, bias } => {
            each(x, &|rows| rows.store(x, rows.load(x) + memory.load(bias), Set));
        }
        Op::RmsNorm { out, x, weight, offset, epsilon, peaks: _ } => each(x, &|rows| {
            let (normed, _) = normalized(rows.groups(x, weight.cols), epsilon);
            rows.store(out, normed * (memory.load(weight) + offset), Set);
        }),
        Op::RmsNormBackward { dx, dy, x, weight, offset, epsilon, write } => each(x, &|rows| {
            let (normed, inverse) = normalized(rows.groups(x, weight.cols), epsilon);
            let gradient = rows.groups(dy, weight.cols) * (memory.load(weight) + offset);
            let along = (gradient.clone() * normed.clone()).mean_dim(1);
            rows.store(dx, (gradient - normed * along) * inverse, write);
        }),
        Op::RmsNormWeightGradient { out, dy, x, inverses: _, epsilon } => each(x, &|rows| {
            let (normed, _) = normalized(rows.groups(x, out.cols), epsilon);
            memory.store(out, (rows.groups(dy, out.cols) * normed).sum_dim(0), Add);
        }),
        Op::SumRows { out, x } => each(x, &|rows| memory.store(out, rows.load(x).sum_dim(0), Add)),
        Op::Rope { x, angles, head_dim, turn } => {
            each(x, &|rows| rope(rows, x, angles, head_dim, turn))
        }
        Op::Scale { out, x, factor, write } => {
            each(out, &|rows| rows.store(out, rows.load(x) * factor, write))
        }
        Op::Attention(forward) => attention::forward(memory, forward)?,
        Op::CachedAttention(operands) => attention::cached(memory, operands)?,
        Op::AttentionBackward { forward, d_out, dq, dk, dv, delta: _ } => {
            attention::backward(memory, forward, d_out, dq, dk, dv)?;
        }
        Op::Glu { out, gate, up, activation, peaks: _ } => each(out, &|rows| {
            rows.store(out, Activated::new(rows.load(gate), activation).value * rows.load(up), Set);
        }),
        Op::GluBackward { gate, up, dy, activation, peaks: _ } => each(gate, &|rows| {
            let Activated { value, slope } = Activated::new(rows.load(gate), activation);
            rows.store(gate, rows.load(dy) * rows.load(up) * slope, Set);
            rows.store(up, rows.load(dy) * value, Set);
        }),
        Op::Gather { out, x, rows } => {
            for (dense, picked) in runs(memory, rows)? {
                copy(out.row_range(dense), x.row_range(picked));
            }
        }
        Op::Scatter { out, x, rows } => {
            for (dense, picked) in runs(memory, rows)? {
                copy(out.row_range(picked), x.row_range(dense));
            }
        }
        Op::CrossEntropy { logits, labels, weights, losses, scale, cap: None } => {
            each(logits, &|rows| cross_entropy(rows, logits, labels, weights, losses, scale));
        }
        Op::Dropout { out, x, probability, key, first_row, write } => each(out, &|rows| {
            // The draws need 64-bit integers, which a device may lack.
            let [start, end] = [rows.range.start, rows.range.end]
                .map(|at| (first_row + at as u64) * x.cols as u64);
            let factor = |at| f32::from(random::unit(key, at) >= probability) / (1.0 - probability);
            let factors = Vec::from_iter((start..end).map(factor));
            let factors = TensorData::new(factors, [rows.range.len(), x.cols]);
            rows.store(out, rows.load(x) * Tensor::from_data(factors, &memory.device()), write);
        }),
        // `Device::supports` refuses the models that have these.
        _ => return Err(Error::Fault(format!("Vulkan has no {}", op.name()))),
    }
    Ok(())
}

/// A gate's activation, and its derivative.
struct Activated {
    value: Tensor<2>,
    slope: Tensor<2>,
}

impl Activated {
    fn new(x: Tensor<2>, activation: GateActivation) -> Self {
        let (linear, cubic) = match activation {
            GateActivation::GeluTanh => (GateActivation::GELU_LINEAR, GateActivation::GELU_CUBIC),
            GateActivation::Silu | GateActivation::Sigmoid => (1.0, 0.0),
        };
        let squared = x.clone() * x.clone() * cubic;
        let open = sigmoid(x.clone() * (squared.clone() + linear));
        let opening = open.clone() * (1.0 - open.clone()) * (squared * 3.0 + linear);
        match activation {
            GateActivation::Sigmoid => Self { value: open, slope: opening },
            _ => Self { value: x.clone() * open.clone(), slope: open + x * opening },
        }
    }
}

/// The same rows of every operand.
struct RowTile<'a> {
    memory: &'a Memory,
    range: Range<usize>,
}

impl RowTile<'_> {
    fn load(&self, matrix: Matrix) -> Tensor<2> {
        self.memory.load(matrix.row_range(self.range.clone()))
    }

    /// With a row for each `width` columns.
    fn groups(&self, matrix: Matrix, width: usize) -> Tensor<2> {
        self.load(matrix).reshape([self.range.len() * matrix.cols / width, width])
    }

    /// `values` may have any shape of the right size.
    fn store<const D: usize>(&self, matrix: Matrix, values: Tensor<D>, write: Write) {
        let matrix = matrix.row_range(self.range.clone());
        self.memory.store(matrix, values.reshape([matrix.rows, matrix.cols]), write);
    }
}

fn matmul(memory: &Memory, out: Matrix, a: Operand, b: Operand, scale: f32, write: Write) {
    let tile = |factor, rows: &Range<usize>, cols: &Range<usize>| match factor {
        Operand::Plain(it) => memory.load(it.row_range(rows.clone()).col_range(cols.clone())),
        Operand::Transposed(it) => {
            memory.load(it.row_range(cols.clone()).col_range(rows.clone())).transpose()
        }
    };
    // Layers are mostly multiples of a power of two wide.
    let side = 1 << (memory.options.tile.ilog2() / 2);
    for rows in pieces(out.rows, side) {
        for cols in pieces(out.cols, side) {
            let terms = pieces(a.shape().1, side)
                .map(|inner| tile(a, &rows, &inner).matmul(tile(b, &inner, &cols)));
            let sum = (terms.reduce(|sum, term| sum + term))
                .unwrap_or_else(|| Tensor::zeros([rows.len(), cols.len()], &memory.device()));
            memory.store(out.row_range(rows.clone()).col_range(cols), sum * scale, write);
        }
    }
}

/// Each row over its root mean square, and the inverse of that.
fn normalized(x: Tensor<2>, epsilon: f32) -> (Tensor<2>, Tensor<2>) {
    let inverse = ((x.clone() * x.clone()).mean_dim(1) + epsilon).sqrt().recip();
    (x * inverse.clone(), inverse)
}

fn rope(rows: &RowTile, x: Matrix, angles: Matrix, head_dim: usize, turn: Rotation) {
    let count = rows.range.len();
    let half = angles.cols / 2;
    let heads = rows.load(x).reshape([count, x.cols / head_dim, head_dim]);
    let waves = rows.load(angles).reshape([count, 1, angles.cols]);
    let low = heads.clone().narrow(2, 0, half);
    let high = heads.clone().narrow(2, half, half);
    let cos = waves.clone().narrow(2, 0, half);
    let sin = waves.narrow(2, half, half);
    let sin = if turn == Rotation::Forward { sin } else { -sin };
    let mut parts =
        vec![low.clone() * cos.clone() - high.clone() * sin.clone(), high * cos + low * sin];
    parts.extend(
        (head_dim > angles.cols).then(|| heads.narrow(2, angles.cols, head_dim - angles.cols)),
    );
    rows.store(x, Tensor::cat(parts, 2), Set);
}

/// The runs of consecutive indices in `rows`: where each is there, and which rows it picks.
fn runs(memory: &Memory, rows: Matrix) -> Result<Vec<(Range<usize>, Range<usize>)>> {
    let indices = if rows.rows == 0 { Vec::new() } else { memory.read_indices(rows)? };
    let mut end = 0;
    let runs = indices.chunk_by(|row, next| row + 1 == *next).map(|run| {
        end += run.len();
        (end - run.len()..end, run[0]..run[0] + run.len())
    });
    Ok(runs.collect())
}

fn cross_entropy(
    rows: &RowTile,
    logits: Matrix,
    labels: Matrix,
    weights: Matrix,
    losses: Matrix,
    scale: f32,
) {
    let memory = rows.memory;
    let values = rows.load(logits);
    let labels = memory.indices(labels.row_range(rows.range.clone()));
    let lowered = values.clone() - values.max_dim(1);
    let picked = lowered.clone().gather(1, labels.clone());
    let powers = lowered.clone().exp();
    let sum = powers.clone().sum_dim(1);
    let columns = Tensor::<1, Int>::arange(0..logits.cols as i64, &memory.device());
    let after_label = columns.unsqueeze() - labels;
    let earlier_highest =
        lowered.equal_elem(0.0).float() * after_label.clone().lower_elem(0).float();
    let is_first = earlier_highest.sum_dim(1).equal_elem(0.0).float();
    let hit = picked.clone().equal_elem(0.0).float() * is_first;
    rows.store(losses, Tensor::cat(vec![sum.clone().log() - picked, hit], 1), Set);
    let one_hot = after_label.equal_elem(0).float();
    rows.store(logits, (powers / sum - one_hot) * (rows.load(weights) * scale), Set);
}

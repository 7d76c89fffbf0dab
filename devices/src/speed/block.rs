//! The operations of one transformer block and its head, each with the least work that it must do.

use crate::GateActivation::{GeluTanh, Sigmoid, Silu};
use crate::Write::{Add, Set};
use crate::fp8::{PEAKS, RUN, RUN_BYTES};
use crate::{
    AttentionOperands, BumpAllocator, DType, LoraBackward, Matrix, Op, Operand, Packing, Precision,
    Quantized, Rotation, Scaled, SoftmaxTile, Sums,
};

/// A block's sizes.
#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub(super) tokens: usize,
    pub(super) row_length: usize,
    pub(super) hidden: usize,
    pub(super) kv_heads: usize,
}

/// One operation.
pub(super) struct TimedOp {
    pub name: &'static str,
    pub op: Op,
    /// The bytes that it must read and write.
    pub bytes: usize,
    pub flops: f64,
    /// Whether it may run at its precision's matrix rate, rather than at bf16's.
    pub is_fast: bool,
}

/// All cases, in an order in which each finds its inputs, and the matrices to fill first.
pub(super) struct TimedLayer {
    pub cases: Vec<TimedOp>,
    pub random: Vec<Matrix>,
    /// Those of whole numbers or scales, with the values that they repeat.
    pub given: Vec<(Matrix, Vec<f32>)>,
}

pub(super) const HEAD_DIM: usize = 128;
const RANK: usize = 16;

impl LayerShape {
    /// Llama-3.1-8B's, on enough tokens that no card's cache holds an operand.
    pub const LARGEST: Self = Self { tokens: 16384, row_length: 2048, hidden: 4096, kv_heads: 8 };
    /// Qwen2.5-3B's width and heads on one row, where a kernel may have too few blocks to fill a card.
    pub const ONE_ROW: Self = Self { tokens: 2048, row_length: 2048, hidden: 2048, kv_heads: 2 };

    pub(super) fn halved(self) -> Option<Self> {
        let Self { tokens, row_length, hidden, kv_heads } = self;
        if tokens > row_length {
            return Some(Self { tokens: tokens / 2, ..self });
        }
        (hidden > HEAD_DIM).then_some(Self {
            tokens: tokens / 2,
            row_length: row_length / 2,
            hidden: hidden / 2,
            kv_heads: kv_heads.div_ceil(2),
        })
    }

    pub(super) fn block(self, allocator: &mut BumpAllocator, precision: Precision) -> TimedLayer {
        let mut block = TimedLayer { cases: Vec::new(), random: Vec::new(), given: Vec::new() };
        let mut builder = Builder { shape: self, allocator, precision, block: &mut block };
        builder.matmuls();
        if precision.packing().is_none() {
            builder.rows();
            let bounds = builder.bounds();
            builder.attention(bounds);
            builder.delta_net(bounds);
        }
        block
    }
}

pub(super) struct Builder<'a> {
    pub shape: LayerShape,
    pub allocator: &'a mut BumpAllocator,
    pub precision: Precision,
    block: &'a mut TimedLayer,
}

fn size(matrix: Matrix) -> usize {
    matrix.rows * matrix.cols * matrix.dtype.size()
}

impl Builder<'_> {
    pub fn typed(&mut self, rows: usize, cols: usize, dtype: DType) -> Matrix {
        let matrix = self.allocator.matrix(rows, cols, dtype);
        self.block.random.push(matrix);
        matrix
    }

    pub fn matrix(&mut self, rows: usize, cols: usize) -> Matrix {
        self.typed(rows, cols, self.precision.dtype())
    }

    pub fn given(&mut self, rows: usize, cols: usize, dtype: DType, values: Vec<f32>) -> Matrix {
        let matrix = self.allocator.matrix(rows, cols, dtype);
        self.block.given.push((matrix, values));
        matrix
    }

    /// A matrix that is both read and written is listed twice.
    pub fn case(&mut self, name: &'static str, op: Op, touched: &[Matrix], flops: f64) {
        let is_fast = matches!(
            op,
            Op::ScaledMatMul { .. } | Op::Int8MatMul(_) | Op::MatMul { sums: Sums::F16, .. }
        );
        let bytes = touched.iter().copied().map(size).sum();
        self.block.cases.push(TimedOp { name, op, bytes, flops, is_fast });
    }

    pub fn moves(&mut self, op: Op, touched: &[Matrix]) {
        self.case(op.name(), op, touched, 0.0);
    }

    /// Those of an MLP's gate.
    fn matmuls(&mut self) {
        let LayerShape { tokens, hidden, .. } = self.shape;
        let inner = hidden / 2 * 7;
        let x = self.matrix(tokens, hidden);
        let y = self.matrix(tokens, inner);
        let gradient = self.typed(inner, hidden, DType::F32);
        match self.precision {
            Precision::Fp8 => return self.products_in_fp8(x, y, gradient),
            Precision::Int8 => return self.products_in_int8(x, y, gradient),
            _ => {}
        }
        let weight = self.matrix(inner, hidden);
        let dx = self.matrix(tokens, hidden);
        let low = self.matrix(tokens, RANK);
        let up = self.matrix(inner, RANK);
        let fastest = Sums::fastest(self.precision);
        let all: [(_, _, Operand, Operand, _, _); 5] = [
            ("product, forward", y, x.into(), weight.t(), Set, fastest),
            ("product, input's gradient", dx, y.into(), weight.into(), Set, fastest),
            ("product, weights' gradient", gradient, y.t(), x.into(), Add, Sums::F32),
            ("product, adapter's B", y, low.into(), up.t(), Add, Sums::F32),
            ("product, back through B", low, y.into(), up.into(), Set, Sums::F32),
        ];
        for (name, out, a, b, write, sums) in all {
            let touched = [a.stored(), b.stored(), out, out];
            let flops = 2.0 * (out.rows * out.cols * a.shape().1) as f64;
            let op = Op::MatMul { out, a, b, scale: 1.0 / 64.0, write, sums };
            self.case(name, op, &touched[..3 + usize::from(write == Add)], flops);
        }
        let d_b = self.typed(inner, RANK, DType::F32);
        let d_low = self.matrix(tokens, RANK);
        let lora = LoraBackward { d_b, d_low, dy: y, low, b: up, scale: 1.0 / 64.0 };
        self.moves(Op::LoraBackward(lora), &[d_b, d_b, d_low, y, low, up]);
    }

    fn products_in_fp8(&mut self, x: Matrix, y: Matrix, gradient: Matrix) {
        let peaks = self.allocator.matrix(1, PEAKS, DType::F32);
        let mut both = |Matrix { rows, cols, .. }, dtype| {
            let scale = self.allocator.matrix(1, 1, DType::F32);
            let [plain, transposed] = [(rows, cols), (cols, rows)].map(|(rows, cols)| Scaled {
                codes: self.allocator.matrix(rows, cols, dtype),
                scale,
            });
            (
                Quantized {
                    rows,
                    plain: Some(plain.codes),
                    transposed: Some(transposed.codes),
                    scale,
                },
                [plain, transposed],
            )
        };
        let (of_x, xs) = both(x, DType::E4M3);
        let (of_dy, dys) = both(y, DType::E5M2);
        let (of_weight, weights) = both(gradient, DType::E4M3);
        // These codes are also the bytes of a scale of 1, and the zeros after it.
        let mut run = Vec::from_iter((0..RUN as u64).map(|at| crate::random::signed(1, at)));
        run.extend(DType::E4M3.decode(&1f32.to_le_bytes()));
        run.resize(RUN_BYTES, 0.0);
        let runs = self.given(gradient.rows * gradient.cols / RUN, RUN_BYTES, DType::E4M3, run);

        // One pass finds the peak, and the next rounds.
        self.moves(Op::Quantize { out: of_x, x, peaks }, &[x, x, xs[0].codes, xs[1].codes]);
        let normed = self.matrix(x.rows, x.cols);
        let weight = self.matrix(1, x.cols);
        let norm =
            Op::RmsNorm { out: normed, x, weight, offset: 0.0, epsilon: 1e-5, peaks: Some(peaks) };
        self.case("rms_norm, with peaks", norm, &[normed, x], 0.0);
        self.moves(Op::Encode { out: of_x, x: normed, peaks }, &[normed, xs[0].codes, xs[1].codes]);
        self.case(
            "quantize, gradients",
            Op::Quantize { out: of_dy, x: y, peaks },
            &[y, y, dys[0].codes, dys[1].codes],
            0.0,
        );
        self.moves(
            Op::Unpack { out: of_weight, runs, peaks },
            &[runs, weights[0].codes, weights[1].codes],
        );
        for (name, out, a, b, write) in [
            ("product, forward", y, xs[0], weights[0], Set),
            ("product, input's gradient", x, dys[0], weights[1], Set),
            ("product, weights' gradient", gradient, dys[1], xs[1], Add),
        ] {
            let flops = 2.0 * (out.rows * out.cols * a.codes.cols) as f64;
            self.case(name, Op::ScaledMatMul { out, a, b, write }, &[a.codes, b.codes, out], flops);
        }
    }

    fn rows(&mut self) {
        let LayerShape { tokens, hidden, .. } = self.shape;
        let epsilon = 1e-5;
        let [x, out, dy] = [(); 3].map(|()| self.matrix(tokens, hidden));
        let weight = self.matrix(1, hidden);
        let sums = self.typed(1, hidden, DType::F32);
        let inverses = self.typed(tokens, 1, DType::F32);
        let wide = self.typed(tokens, hidden, DType::F32);
        let angles =
            self.given(tokens, HEAD_DIM, DType::F32, vec![std::f32::consts::FRAC_1_SQRT_2]);
        let rows = self.given(tokens, 1, DType::U32, (0..tokens).map(|row| row as f32).collect());
        self.moves(Op::Copy { out, x }, &[out, x]);
        self.moves(Op::Zero { out }, &[out]);
        let narrowed = Matrix { dtype: DType::Bf16, ..out };
        self.moves(Op::Narrow { out: narrowed, x: wide }, &[narrowed, wide]);
        self.moves(Op::Gather { out, x, rows }, &[out, x]);
        self.moves(Op::Scatter { out, x, rows }, &[out, x]);
        self.moves(Op::AddBias { x: out, bias: weight }, &[out, out]);
        self.moves(
            Op::Dropout { out, x, probability: 0.1, key: 1, first_row: 0, write: Set },
            &[out, x],
        );
        self.moves(Op::RmsNorm { out, x, weight, offset: 0.0, epsilon, peaks: None }, &[out, x]);
        self.moves(
            Op::RmsNormBackward { dx: out, dy, x, weight, offset: 0.0, epsilon, write: Add },
            &[out, out, dy, x],
        );
        self.moves(Op::RmsNormWeightGradient { out: sums, dy, x, inverses, epsilon }, &[dy, x]);
        self.moves(Op::SumRows { out: sums, x }, &[x]);
        self.moves(
            Op::Rope { x, angles, head_dim: HEAD_DIM, turn: Rotation::Forward },
            &[x, x, angles],
        );
        for activation in [Silu, GeluTanh, Sigmoid] {
            self.moves(Op::Glu { out, gate: x, up: dy, activation, peaks: None }, &[out, x, dy]);
            self.moves(
                Op::GluBackward { gate: x, up: out, dy, activation, peaks: None },
                &[x, x, out, out, dy],
            );
        }
        let step = HEAD_DIM;
        let copy = Op::CopyHeads { out, x, head_dim: HEAD_DIM, out_step: step, x_step: step };
        self.moves(copy, &[out, x]);

        self.experts(x, out);
        self.dequantize(out);

        let targets = tokens / 32;
        let logits = self.matrix(targets, 32 * hidden);
        let losses = self.typed(targets, 2, DType::F32);
        let labels = rows.row_range(0..targets);
        let weights = self.typed(targets, 1, DType::F32);
        self.moves(
            Op::CrossEntropy { logits, labels, weights, losses, scale: 1.0, cap: None },
            &[logits, logits],
        );
        let running = self.typed(targets, SoftmaxTile::FIGURES, DType::F32);
        let tile = SoftmaxTile { first: 0, logits, labels, running, cap: None };
        self.moves(Op::SoftmaxTile { tile, losses: Some(losses) }, &[logits]);
        self.moves(Op::SoftmaxTileBackward { tile, weights, scale: 1.0 }, &[logits, logits]);
    }

    fn dequantize(&mut self, out: Matrix) {
        let packing = Packing::Nf4;
        let count = (out.rows * out.cols).div_ceil(RUN);
        let run = (0..packing.run_bytes() as u64).map(|at| crate::random::signed(1, at));
        let runs = self.given(count, packing.run_bytes(), DType::E4M3, run.collect());
        self.moves(
            Op::Dequantize { out: out.into(), runs: runs.into(), packing, groups: None },
            &[out, runs],
        );
    }

    fn bounds(&mut self) -> Matrix {
        let LayerShape { tokens, row_length, .. } = self.shape;
        let starts = (0..tokens).map(|token| token / row_length * row_length);
        let bounds = starts.flat_map(|start| [start as f32, (start + row_length) as f32]).collect();
        self.given(tokens, 2, DType::U32, bounds)
    }

    fn attention(&mut self, bounds: Matrix) {
        let LayerShape { tokens, row_length, hidden, kv_heads } = self.shape;
        let [out, q, d_out, dq] = [(); 4].map(|()| self.matrix(tokens, hidden));
        let [k, v, dk, dv] = [(); 4].map(|()| self.matrix(tokens, kv_heads * HEAD_DIM));
        let [lse, delta] = [(); 2].map(|()| self.typed(hidden / HEAD_DIM, tokens, DType::F32));
        let forward = AttentionOperands {
            out,
            lse,
            q,
            k,
            v,
            bounds,
            head_dim: HEAD_DIM,
            scale: AttentionOperands::usual_scale(HEAD_DIM),
            window: None,
            chosen: None,
        };
        // As is usual, the backward pass counts for five matmuls over the visible half.
        let matmul = (tokens * row_length * hidden) as f64;
        self.case("attention", Op::Attention(forward), &[out, q, k, v], 2.0 * matmul);
        let backward = Op::AttentionBackward { forward, d_out, dq, dk, dv, delta };
        self.case(backward.name(), backward, &[out, q, k, v, d_out, dq, dk, dv], 5.0 * matmul);
        let sinks = self.matrix(1, lse.rows);
        let d_sinks = self.typed(1, lse.rows, DType::F32);
        self.moves(Op::Sink { out, lse, sinks }, &[out, out]);
        self.moves(Op::SinkBackward { d_sinks, d_out, out, lse, sinks }, &[d_out, out]);
    }
}

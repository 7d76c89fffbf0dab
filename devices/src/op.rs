//! Every operation that a device runs, as data.
//!
//! Float operands of one operation share a type, f32, bf16 or f16, unless a field says otherwise.
//! An output never overlaps another operand, and is not read unless the operation says so. Any
//! operand may be a strided view. An operation with an empty output does nothing.
//!
//! Some bf16 operations may be given `peaks`: f32 `[1, 1 to PEAKS]`, in which a device may note the
//! largest magnitudes that it writes. Only [`Op::Encode`] knows what they hold.

use crate::int8::{Int8MatMul, Int8Rows, Int8Weights};
use crate::{
    ChooseBlocks, DType, DeltaRuleGradients, DeltaRuleOperands, ExpertGlu, GateActivation,
    GateCurve, GroupOp, GroupedMatMul, Matrix, Packing, Precision, RowGroups, SortChoices, Stack,
    Sums, Write,
};

/// An operation and its operands.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
#[allow(clippy::large_enum_variant, reason = "a plain value, built and queued a few times a unit")]
pub enum Op {
    /// `out = 0`.
    Zero { out: Matrix },
    /// `out = x`. The CPU and CUDA keep every bit.
    Copy { out: Matrix, x: Matrix },
    /// `out = x`, from f32 to bf16, rounded to nearest even. A copy stream may run it too.
    Narrow { out: Matrix, x: Matrix },
    /// `out (+)= scale · a · b`. `out` may be f32 when `a` and `b` have 16 bits.
    MatMul { out: Matrix, a: Operand, b: Operand, scale: f32, write: Write, sums: Sums },
    /// Adds to `d_b`, and writes `d_low`.
    LoraBackward(LoraBackward),
    /// Rounds `x`, which is bf16, to 8 bits under the [`crate::fp8::Fp8::scale`] of its own peak.
    /// `peaks` is f32 `[1, PEAKS]` scratch.
    Quantize { out: Quantized, x: Matrix, peaks: Matrix },
    /// As [`Op::Quantize`], given the `peaks` of the operation that last wrote `x`, and nothing else.
    Encode { out: Quantized, x: Matrix, peaks: Matrix },
    /// Brings packed weights under one scale, the largest of their runs', or NaN if any is. `runs` is
    /// dense E4M3 `[runs, RUN_BYTES]`: just enough for the elements of `out`, which is E4M3 too, and
    /// has rows and columns in multiples of 16. `peaks` is as for [`Op::Quantize`].
    Unpack { out: Quantized, runs: Matrix, peaks: Matrix },
    /// Fills each of `out`, which is dense, from quantised weights. `runs` is their dense bytes, typed
    /// E4M3, with a row for each run that it reaches. That of a group with no rows is left alone.
    Dequantize { out: Stack, runs: Stack, packing: Packing, groups: Option<RowGroups> },
    /// `out (+)= a · bᵀ`, with f32 sums. `out` is bf16 or f32, `b` is E4M3, and `a` is of either
    /// 8-bit type. The columns of all three are multiples of 16, and all rows start on 16 bytes.
    ScaledMatMul { out: Matrix, a: Scaled, b: Scaled, write: Write },
    /// Writes `codes` and `scales`.
    Int8Rows(Int8Rows),
    /// The same of `xᵀ`, with zeros after each row up to a multiple of [`crate::int8::GROUP`].
    Int8Columns { codes: Matrix, scales: Matrix, x: Matrix },
    /// Writes `scales`, and at least one form of the codes.
    Int8Weights(Int8Weights),
    /// Writes `out`.
    Int8MatMul(Int8MatMul),
    /// `out (+)= factor · x`.
    Scale { out: Matrix, x: Matrix, factor: f32, write: Write },
    /// `x[r] += bias` for each row. `bias` is `[1, cols]`.
    AddBias { x: Matrix, bias: Matrix },
    /// `out = x / √(mean(x²) + epsilon) · (offset + weight)`. `weight` is `[1, group]`, and each run
    /// of `group` columns, a whole row or one head, is normalised by itself.
    RmsNorm {
        out: Matrix,
        x: Matrix,
        weight: Matrix,
        offset: f32,
        epsilon: f32,
        peaks: Option<Matrix>,
    },
    /// `dx (+)=` the gradient of [`Op::RmsNorm`] at `x`, given its output's gradient `dy`.
    RmsNormBackward {
        dx: Matrix,
        dy: Matrix,
        x: Matrix,
        weight: Matrix,
        offset: f32,
        epsilon: f32,
        write: Write,
    },
    /// `out +=` the gradient of [`Op::RmsNorm`]'s weight. `out` is f32 `[1, group]`, and `inverses`
    /// is f32 scratch with an element for each group of each row.
    RmsNormWeightGradient { out: Matrix, dy: Matrix, x: Matrix, inverses: Matrix, epsilon: f32 },
    /// `out += x[r]` for each row. `out` is f32 `[1, cols]`.
    SumRows { out: Matrix, x: Matrix },
    /// Rotates the first `2h` values of each head of `x` in place. `angles` is f32 `[rows, 2h]`:
    /// cosines, then sines. `(x[i], x[i+h])` becomes
    /// `(x[i]·cos[i] − x[i+h]·sin[i], x[i+h]·cos[i] + x[i]·sin[i])`.
    Rope { x: Matrix, angles: Matrix, head_dim: usize, turn: Rotation },
    /// Writes `out` and `lse`.
    Attention(AttentionOperands),
    /// The same for the newest token of each of several texts, whose keys and values lie in one cache.
    /// `bounds` has each text's rows of `k` and `v`, its query's own included. Nothing is `chosen`.
    CachedAttention(AttentionOperands),
    /// Writes `dq`, `dk` and `dv`, given all of `forward` and its output's gradient `d_out`.
    /// `delta` is scratch, shaped as `lse`.
    AttentionBackward {
        forward: AttentionOperands,
        d_out: Matrix,
        dq: Matrix,
        dk: Matrix,
        dv: Matrix,
        delta: Matrix,
    },
    /// Writes `chosen`.
    ChooseBlocks(ChooseBlocks),
    /// Gives each head of [`Op::Attention`]'s results one more score, `sinks[0][head]`, whose value is
    /// zero. [`Op::AttentionBackward`] then holds for the changed `out` and `lse`.
    Sink { out: Matrix, lse: Matrix, sinks: Matrix },
    /// `d_sinks +=` their gradient, given the results of [`Op::Sink`]. `d_sinks` is f32.
    SinkBackward { d_sinks: Matrix, d_out: Matrix, out: Matrix, lse: Matrix, sinks: Matrix },
    /// Writes `out`, and what the backward pass reads.
    DeltaRule(DeltaRuleOperands),
    /// Writes `gradients`, given all of `forward` but its `out`.
    DeltaRuleBackward { forward: DeltaRuleOperands, gradients: DeltaRuleGradients },
    /// `out[t][c] = silu(Σ weight[c][CONV_TAPS − 1 − lag] · x[t − lag · dilation][c])`, over the tokens of the same
    /// example. `weight` is dense `[channels, CONV_TAPS]`, and `bounds` is as for attention. `x` may have
    /// earlier tokens in front, and tokens are numbered by its rows.
    CausalConv { out: Matrix, x: Matrix, weight: Matrix, bounds: Matrix, dilation: usize },
    /// Replaces `x` with its gradient, given the output's gradient `dy`, which it spoils. Adds to any
    /// `d_weight`, which is f32 and dense.
    CausalConvBackward {
        x: Matrix,
        dy: Matrix,
        weight: Matrix,
        bounds: Matrix,
        dilation: usize,
        d_weight: Option<Matrix>,
    },
    /// `out[r][h · out_step + i] = x[r][h · x_step + i]` for each `i < head_dim`, in as many heads as fit.
    /// Each matrix ends with its last head, and the rest of `out` is kept.
    CopyHeads { out: Matrix, x: Matrix, head_dim: usize, out_step: usize, x_step: usize },
    /// `out[r] = sigmoid(gate[r][0]) · x[r]`.
    RowGate { out: Matrix, gate: Matrix, x: Matrix },
    /// Replaces `dy`, the gradient of [`Op::RowGate`]'s output, with that of `x`, and `gate` with its own.
    RowGateBackward { gate: Matrix, x: Matrix, dy: Matrix },
    /// An operation on groups of columns.
    Groups(GroupOp),
    /// `out = curve(x)`.
    Curve { out: Matrix, x: Matrix, curve: GateCurve },
    /// Replaces `x` with its gradient, given that of [`Op::Curve`]'s output.
    CurveBackward { x: Matrix, dy: Matrix, curve: GateCurve },
    /// `out = activation(gate) · up`. Only SiLU and GELU take `peaks`.
    Glu { out: Matrix, gate: Matrix, up: Matrix, activation: GateActivation, peaks: Option<Matrix> },
    /// Replaces `gate` and `up` with their gradients, given the output's gradient `dy`.
    GluBackward {
        gate: Matrix,
        up: Matrix,
        dy: Matrix,
        activation: GateActivation,
        peaks: Option<Matrix>,
    },
    /// Each row of `weights` is the softmax of that of `logits` where it is chosen, and otherwise 0.
    Route { weights: Matrix, logits: Matrix, choice: TopK },
    /// Replaces `logits` with their gradient, given that of [`Op::Route`]'s weights.
    RouteBackward { logits: Matrix, d_weights: Matrix, choice: TopK },
    /// Writes `pairs`, `slots` and `offsets`.
    SortChoices(SortChoices),
    /// Writes `out`.
    GroupedMatMul(GroupedMatMul),
    /// `out[g] += scale · aᵀ · b`, over the rows of each group `g`. `out` is f32.
    GroupedGradient { out: Stack, a: Matrix, b: Matrix, scale: f32, groups: RowGroups },
    /// [`Op::SumRows`] for each group.
    GroupedSumRows { out: Stack, x: Matrix, groups: RowGroups },
    /// Writes `out`, which is `[rows, inner]`.
    ExpertGlu { out: Matrix, glu: ExpertGlu },
    /// Replaces `gate_up` with its gradient, given the output's gradient `dy`, and sets each pair's
    /// element of `d_weights`. No pair is repeated.
    ExpertGluBackward { glu: ExpertGlu, dy: Matrix, d_weights: Matrix },
    /// `out[r] += x[slot − first]`, in order, for each `slot` of `slots[r]` for which `x` has such a
    /// row. `slots` is u32.
    Collect { out: Matrix, x: Matrix, slots: Matrix, first: usize },
    /// `out[r] = x[rows[r]]`, unless that is [`crate::NO_INDEX`]. `rows` is u32 `[out.rows, 1]`.
    Gather { out: Matrix, x: Matrix, rows: Matrix },
    /// `out[rows[r]] = x[r]`. `rows` is u32 `[x.rows, 1]`, with no repeats; other rows are kept.
    Scatter { out: Matrix, x: Matrix, rows: Matrix },
    /// `losses[r][0] = logsumexp(logits[r]) − logits[r][labels[r]]`, and `losses[r][1]` is 1 if the
    /// label's is the first of the highest logits, or else 0. `logits[r]` is replaced with
    /// `scale · weights[r] · (softmax − one-hot)`. `labels` is u32 `[rows, 1]`, `weights` f32
    /// `[rows, 1]`, and `losses` f32 `[rows, 2]`. With a `cap`, each logit `z` counts as
    /// `cap · tanh(z / cap)`, and the gradient is that of `z`.
    CrossEntropy {
        logits: Matrix,
        labels: Matrix,
        weights: Matrix,
        losses: Matrix,
        scale: f32,
        cap: Option<f32>,
    },
    /// Takes a tile's logits into its `running` figures. The last tile is given the `losses` of
    /// [`Op::CrossEntropy`] to write.
    SoftmaxTile { tile: SoftmaxTile, losses: Option<Matrix> },
    /// Replaces a tile's logits as [`Op::CrossEntropy`] does, given the figures of all tiles.
    SoftmaxTileBackward { tile: SoftmaxTile, weights: Matrix, scale: f32 },
    /// `out[r][c] (+)= x[r][c] / (1 − probability)` where
    /// `random::unit(key, (first_row + r) · cols + c) ≥ probability`, and `(+)= 0` elsewhere.
    Dropout { out: Matrix, x: Matrix, probability: f32, key: u64, first_row: u64, write: Write },
}

impl Sums {
    /// The fastest that `precision` allows.
    pub fn fastest(precision: Precision) -> Self {
        if precision == Precision::F16 { Self::F16 } else { Self::F32 }
    }
}

/// The tokens that [`Op::CausalConv`] sees.
pub const CONV_TAPS: usize = 4;

/// The logits of some consecutive tokens of the vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxTile {
    /// `[rows, tokens of the tile]`.
    pub logits: Matrix,
    /// The id of its first token. The tile that starts at 0 does not read `running`.
    pub first: usize,
    /// u32 `[rows, 1]`.
    pub labels: Matrix,
    /// f32 `[rows, FIGURES]`. Of the tiles so far: the highest logit, the sum of the exponentials under
    /// that peak, the label's logit, and the highest of those before the label's.
    pub running: Matrix,
    /// As for [`Op::CrossEntropy`].
    pub cap: Option<f32>,
}

impl SoftmaxTile {
    /// The columns of `running`.
    pub const FIGURES: usize = 4;
}

/// Which of a row's logits [`Op::Route`] chooses: the largest, and of equal ones the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopK {
    /// How many.
    pub count: usize,
    /// Whether the softmax is over those alone, rather than over the whole row.
    pub is_normalized: bool,
}

/// An 8-bit factor.
#[derive(Clone, Copy, Debug)]
pub struct Scaled {
    /// Its codes.
    pub codes: Matrix,
    /// f32 `[1, 1]`, on a 16-byte border: what each code's value is multiplied by.
    pub scale: Matrix,
}

/// Where the 8-bit forms of a `[rows, cols]` go: at least one, and of one type. Cards multiply such
/// factors only along their rows, hence the transpose. `cols` is a multiple of 16, and all rows
/// start on 16 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Quantized {
    /// How many rows the matrix has.
    pub rows: usize,
    /// `[rows, cols]`.
    pub plain: Option<Matrix>,
    /// `[cols, rows]`, with zeros after each row up to a multiple of 16.
    pub transposed: Option<Matrix>,
    /// The [`Scaled::scale`] of both.
    pub scale: Matrix,
}

impl Quantized {
    pub(crate) fn shape(self) -> (usize, usize) {
        let cols = self.plain.map(Matrix::cols).or(self.transposed.map(Matrix::rows));
        (self.rows, cols.unwrap_or(0))
    }

    pub(crate) fn dtype(self) -> Option<DType> {
        self.plain.or(self.transposed).map(Matrix::dtype)
    }
}

/// The direction of [`Op::Rope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    /// By the angles.
    Forward,
    /// With the sines negated, which is the gradient.
    Back,
}

/// One factor of a matmul.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// The matrix as it is stored.
    Plain(Matrix),
    /// Its transpose.
    Transposed(Matrix),
}

impl Operand {
    /// The matrix as it is stored.
    pub fn stored(self) -> Matrix {
        let (Self::Plain(matrix) | Self::Transposed(matrix)) = self;
        matrix
    }

    /// Rows and columns of the factor.
    pub fn shape(self) -> (usize, usize) {
        match self {
            Self::Plain(matrix) => (matrix.rows, matrix.cols),
            Self::Transposed(matrix) => (matrix.cols, matrix.rows),
        }
    }
}

impl From<Matrix> for Operand {
    fn from(matrix: Matrix) -> Self {
        Self::Plain(matrix)
    }
}

impl Matrix {
    /// Its transpose, as a factor.
    pub fn t(self) -> Operand {
        Operand::Transposed(self)
    }
}

/// The gradients of LoRA's second matmul, `scale · low · bᵀ`. Both read `dy`, and are one operation
/// so that a device may read it once.
#[derive(Clone, Copy, Debug)]
pub struct LoraBackward {
    /// f32 `[outputs, rank]`.
    pub d_b: Matrix,
    /// `[tokens, rank]`.
    pub d_low: Matrix,
    /// `[tokens, outputs]`.
    pub dy: Matrix,
    /// `[tokens, rank]`: the input times A.
    pub low: Matrix,
    /// `[outputs, rank]`.
    pub b: Matrix,
    /// LoRA's `alpha / rank`.
    pub scale: f32,
}

impl LoraBackward {
    /// What it computes: `d_b += scale · dyᵀ · low`, and `d_low = scale · dy · b`.
    pub fn matmuls(self) -> [Op; 2] {
        let Self { d_b, d_low, dy, low, b, scale } = self;
        let sums = Sums::F32;
        [
            Op::MatMul { out: d_b, a: dy.t(), b: low.into(), scale, write: Write::Add, sums },
            Op::MatMul { out: d_low, a: dy.into(), b: b.into(), scale, write: Write::Set, sums },
        ]
    }
}

/// Causal attention over examples laid end to end.
///
/// Token `i` sees the tokens `j` with `max(start[i], i + 1 − window) ≤ j ≤ i`. Query head `h` uses
/// key and value head `h / (heads / kv_heads)`.
///
/// Going forward, the first example may have `past` earlier tokens, with keys and values but no
/// queries: a cache. Tokens are numbered by the rows of `k`, so row `r` of `q` is token `past + r`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands {
    /// `[tokens, heads · head_dim]`.
    pub out: Matrix,
    /// f32 `[heads, tokens]`: the natural log-sum-exp of each token's scaled scores.
    pub lse: Matrix,
    /// `[tokens, heads · head_dim]`.
    pub q: Matrix,
    /// `[past + tokens, kv_heads · head_dim]`.
    pub k: Matrix,
    /// `[past + tokens, kv_heads · head_dim]`.
    pub v: Matrix,
    /// u32 `[tokens, 2]`: the start and the end (exclusive) of each token's example.
    pub bounds: Matrix,
    /// The size of one head.
    pub head_dim: usize,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// How many tokens a token sees at most, itself included.
    pub window: Option<usize>,
    /// If it is sparse, the [`ChooseBlocks::chosen`] of every token, which then sees only those blocks'
    /// keys. It has no window.
    pub chosen: Option<Matrix>,
}

impl AttentionOperands {
    /// The scale of most models: `1 / √head_dim`.
    pub fn usual_scale(head_dim: usize) -> f32 {
        1.0 / (head_dim as f32).sqrt()
    }
}

impl Op {
    /// The operation's name, for messages.
    pub fn name(&self) -> &'static str {
        use GateActivation::{GeluTanh, Sigmoid, Silu};
        match self {
            Self::Zero { .. } => "zero",
            Self::Copy { .. } => "copy",
            Self::Narrow { .. } => "narrow",
            Self::MatMul { .. } => "mat_mul",
            Self::LoraBackward(_) => "lora_backward",
            Self::Quantize { .. } => "quantize",
            Self::Encode { .. } => "encode",
            Self::Unpack { .. } => "unpack",
            Self::ScaledMatMul { .. } => "scaled_mat_mul",
            Self::Int8Rows(_) => "int8_rows",
            Self::Int8Columns { .. } => "int8_columns",
            Self::Int8Weights(_) => "int8_weights",
            Self::Int8MatMul(_) => "int8_mat_mul",
            Self::Scale { .. } => "scale",
            Self::AddBias { .. } => "add_bias",
            Self::RmsNorm { .. } => "rms_norm",
            Self::RmsNormBackward { .. } => "rms_norm_backward",
            Self::RmsNormWeightGradient { .. } => "rms_norm_weight_gradient",
            Self::SumRows { .. } => "sum_rows",
            Self::Rope { .. } => "rope",
            Self::Attention(AttentionOperands { chosen: Some(_), .. }) => "sparse_attention",
            Self::AttentionBackward { forward, .. } if forward.chosen.is_some() => {
                "sparse_attention_backward"
            }
            Self::ChooseBlocks(_) => "choose_blocks",
            Self::Groups(op) => op.name(),
            Self::Curve { .. } => "curve",
            Self::CurveBackward { .. } => "curve_backward",
            Self::Attention(_) => "attention",
            Self::CachedAttention(_) => "cached_attention",
            Self::AttentionBackward { .. } => "attention_backward",
            Self::DeltaRule(_) => "delta_rule",
            Self::DeltaRuleBackward { .. } => "delta_rule_backward",
            Self::CausalConv { .. } => "causal_conv",
            Self::CausalConvBackward { .. } => "causal_conv_backward",
            Self::CopyHeads { .. } => "copy_heads",
            Self::RowGate { .. } => "row_gate",
            Self::RowGateBackward { .. } => "row_gate_backward",
            Self::Glu { activation: Silu, .. } => "swiglu",
            Self::Glu { activation: GeluTanh, .. } => "geglu",
            Self::Glu { activation: Sigmoid, .. } => "sigmoid_glu",
            Self::GluBackward { activation: Silu, .. } => "swiglu_backward",
            Self::GluBackward { activation: GeluTanh, .. } => "geglu_backward",
            Self::GluBackward { activation: Sigmoid, .. } => "sigmoid_glu_backward",
            Self::SoftmaxTile { .. } => "softmax_tile",
            Self::SoftmaxTileBackward { .. } => "softmax_tile_backward",
            Self::Dequantize { .. } => "dequantize",
            Self::Sink { .. } => "sink",
            Self::SinkBackward { .. } => "sink_backward",
            Self::Route { .. } => "route",
            Self::RouteBackward { .. } => "route_backward",
            Self::SortChoices(_) => "sort_choices",
            Self::GroupedMatMul(_) => "grouped_mat_mul",
            Self::GroupedGradient { .. } => "grouped_gradient",
            Self::GroupedSumRows { .. } => "grouped_sum_rows",
            Self::ExpertGlu { .. } => "expert_glu",
            Self::ExpertGluBackward { .. } => "expert_glu_backward",
            Self::Collect { .. } => "collect",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::CrossEntropy { .. } => "cross_entropy",
            Self::Dropout { .. } => "dropout",
        }
    }
}

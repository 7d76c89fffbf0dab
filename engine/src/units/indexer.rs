//! Chooses the blocks of keys that each query of sparse attention sees. It has a few query heads of its own,
//! and one key for each block: the mean of the block's, normed, and turned to its first position.
//!
//! It gets no gradient. Where no row is longer than its budget, attention is dense and it does nothing.

use std::ops::Range;

use rpipe_devices::{
    BumpAllocator, ChooseBlocks, DType, GroupOp, KEY_BLOCK, Matrix, Op, Rotation, Write,
};

use super::activation::Activation;
use super::build::Build;
use super::decoding::{DecodedText, Decoding, PREFILL_CHUNK};
use super::linear::{Linear, LinearBuffers};
use super::norm::Norm;
use super::weights::UnitWeights;
use crate::arch::IndexerShape;
use crate::error::Result;
use crate::pass::{Destination, Ops, Workspace};

/// How many heads' scores exist at once, of all queries together: in training, and for a growing text.
const SCORED_ROWS: usize = 2048;
const DECODED_ROWS: usize = 256;

pub(super) struct Indexer {
    shape: IndexerShape,
    qk: Linear,
    q_norm: Norm,
    k_norm: Norm,
    /// Its columns of the micro-batch's angles.
    angles: Range<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct IndexerBuffers {
    projected: Matrix,
    queries: Matrix,
    /// The sums of the blocks' keys.
    sums: Matrix,
    keys: IndexerKeys,
    choice: BlockChoice,
    linear: LinearBuffers,
}

/// Dense matrices with a row for each token, and for each block.
#[derive(Clone, Copy)]
struct IndexerKeys {
    of_tokens: Matrix,
    of_blocks: Matrix,
}

#[derive(Clone, Copy)]
struct BlockChoice {
    scores: Matrix,
    chosen: Matrix,
}

/// What it keeps of a text's earlier tokens.
struct IndexedText {
    keys: IndexerKeys,
    angles: Matrix,
    choice: BlockChoice,
}

fn words(tokens: usize) -> usize {
    tokens.div_ceil(ChooseBlocks::KEYS_IN_WORD)
}

impl Indexer {
    pub fn new(
        weights: &mut UnitWeights,
        build: &Build,
        prefix: &str,
        shape: IndexerShape,
        angles: Range<usize>,
    ) -> Self {
        let arch = build.arch;
        let names = &arch.names.attention;
        let named = |name| format!("{prefix}.{}.{name}", names.indexer);
        let q_norm = Norm::new(weights, arch, &named(names.indexer_q_norm), shape.head_dim);
        let k_norm = Norm::new(weights, arch, &named(names.indexer_k_norm), shape.head_dim)
            .after_dividing_by(KEY_BLOCK as f32);
        let outputs = (shape.heads + 1) * shape.head_dim;
        let qk = Linear::plain(weights, build, named(names.indexer_qk), arch.hidden, outputs);
        Self { shape, qk, q_norm, k_norm, angles }
    }

    /// The keys that the average query of such a row sees.
    pub fn keys_seen(&self, row_length: f64) -> f64 {
        let most = row_length.min(self.shape.budget as f64);
        most - most * most / (2.0 * row_length)
    }

    /// For one token of such a row.
    pub fn flops(&self, row_length: f64) -> f64 {
        if !self.is_needed(row_length as usize) {
            return 0.0;
        }
        let blocks = row_length / 2.0 / KEY_BLOCK as f64;
        self.qk.flops(false, 1.0).forward + 2.0 * blocks * self.query_width() as f64
    }

    fn is_needed(&self, row_length: usize) -> bool {
        row_length > self.shape.longest_dense_row()
    }

    fn query_width(&self) -> usize {
        self.shape.heads * self.shape.head_dim
    }

    fn keys(&self, allocator: &mut BumpAllocator, tokens: usize, dtype: DType) -> IndexerKeys {
        IndexerKeys {
            of_tokens: allocator.matrix(tokens, self.shape.head_dim, dtype),
            of_blocks: allocator.matrix(tokens / KEY_BLOCK, self.shape.head_dim, dtype),
        }
    }

    /// Room for about so many `rows` of scores, of the blocks of so many `tokens`.
    fn scores(&self, allocator: &mut BumpAllocator, rows: usize, tokens: usize) -> Matrix {
        let blocks = (tokens / KEY_BLOCK).next_multiple_of(8);
        allocator.matrix(rows.next_multiple_of(self.shape.heads), blocks, DType::F32)
    }

    pub fn buffers(&self, workspace: &mut Workspace) -> IndexerBuffers {
        let Workspace { tokens, dtype, .. } = *workspace;
        let chosen_for = if self.is_needed(tokens) { tokens } else { 0 };
        let [linear] = Linear::buffers([&self.qk], workspace);
        IndexerBuffers {
            projected: workspace.scratch(self.qk.outputs()),
            queries: workspace.scratch(self.query_width()),
            sums: workspace.scratch.matrix(tokens.div_ceil(KEY_BLOCK), self.shape.head_dim, dtype),
            keys: self.keys(workspace.scratch, chosen_for, dtype),
            choice: BlockChoice {
                scores: self.scores(workspace.scratch, SCORED_ROWS, chosen_for),
                chosen: workspace.attention_output(chosen_for, words(chosen_for), DType::U32),
            },
            linear,
        }
    }

    /// Where [`Indexer::forward`] puts its choice, if the micro-batch needs one.
    pub fn chosen(&self, ops: &Ops, b: IndexerBuffers) -> Option<Matrix> {
        ops.micro.rows().any(|length| self.is_needed(length)).then_some(b.choice.chosen)
    }

    pub fn forward(&self, ops: &mut Ops, b: IndexerBuffers, input: Activation) -> Result<()> {
        let Some(chosen) = self.chosen(ops, b) else { return Ok(()) };
        self.project_queries(ops, b, input)?;
        ops.run(Op::Copy { out: b.keys.of_tokens, x: self.projected_keys(b) })?;
        let angles = self.angles(ops);
        let mut start = 0;
        for length in ops.micro.rows() {
            let own = |matrix: Matrix| matrix.row_range(start..start + length);
            let keys = IndexerKeys { of_tokens: own(b.keys.of_tokens), ..b.keys };
            self.pool(ops, b, keys, own(angles), 0..length)?;
            let choice = BlockChoice { chosen: own(chosen), ..b.choice };
            self.choose(ops, choice, own(b.queries), keys.of_blocks, 0)?;
            start += length;
        }
        Ok(())
    }

    /// Fills `projected` and `queries`.
    pub fn project_queries(
        &self,
        ops: &mut Ops,
        b: IndexerBuffers,
        input: Activation,
    ) -> Result<()> {
        self.qk.forward(ops, b.linear, Destination::set(b.projected), input)?;
        self.q_norm.forward(ops, b.queries, b.projected.col_range(0..self.query_width()))?;
        self.rotate(ops, b.queries, self.angles(ops))
    }

    fn projected_keys(&self, b: IndexerBuffers) -> Matrix {
        b.projected.col_range(self.query_width()..b.projected.cols())
    }

    fn angles(&self, ops: &Ops) -> Matrix {
        ops.batch.angles.col_range(self.angles.clone())
    }

    fn rotate(&self, ops: &mut Ops, x: Matrix, angles: Matrix) -> Result<()> {
        ops.run(Op::Rope { x, angles, head_dim: self.shape.head_dim, turn: Rotation::Forward })
    }

    /// Makes the keys of the blocks that end at some `positions` of a row.
    fn pool(
        &self,
        ops: &mut Ops,
        b: IndexerBuffers,
        keys: IndexerKeys,
        angles: Matrix,
        positions: Range<usize>,
    ) -> Result<()> {
        let blocks = positions.start / KEY_BLOCK..positions.end / KEY_BLOCK;
        if blocks.is_empty() {
            return Ok(());
        }
        let tokens = blocks.start * KEY_BLOCK..blocks.end * KEY_BLOCK;
        let x = keys.of_tokens.row_range(tokens.clone()).reshaped(KEY_BLOCK * self.shape.head_dim);
        let sums = b.sums.row_range(0..blocks.len());
        let out = keys.of_blocks.row_range(blocks);
        ops.run(Op::Groups(GroupOp::Sum { out: sums, x, factors: None }))?;
        self.k_norm.forward(ops, out, sums)?;
        self.rotate(ops, out, angles.row_range(tokens).every_nth_row(KEY_BLOCK))
    }

    /// For `queries` of one row, of which the first is at position `first`.
    fn choose(
        &self,
        ops: &mut Ops,
        choice: BlockChoice,
        queries: Matrix,
        block_keys: Matrix,
        first: usize,
    ) -> Result<()> {
        let IndexerShape { heads, head_dim, budget } = self.shape;
        let at_once = choice.scores.rows() / heads;
        for start in (0..queries.rows()).step_by(at_once) {
            let tile = start..queries.rows().min(start + at_once);
            let blocks = 0..(first + tile.end) / KEY_BLOCK;
            let scores = choice.scores.row_range(0..tile.len() * heads).col_range(blocks.clone());
            let each_head = queries.row_range(tile.clone()).reshaped(head_dim);
            ops.matmul(scores, Write::Set, 1.0, each_head, block_keys.row_range(blocks).t())?;
            ops.run(Op::ChooseBlocks(ChooseBlocks {
                chosen: choice.chosen.row_range(tile),
                scores,
                first_position: first + start,
                count: budget / KEY_BLOCK,
            }))?;
        }
        Ok(())
    }

    fn text(&self, allocator: &mut BumpAllocator, dtype: DType, capacity: usize) -> IndexedText {
        let tokens = if self.is_needed(capacity) { capacity } else { 0 };
        IndexedText {
            keys: self.keys(allocator, tokens, dtype),
            angles: allocator.matrix(tokens, self.angles.len(), DType::F32),
            choice: BlockChoice {
                scores: self.scores(allocator, DECODED_ROWS, tokens),
                chosen: allocator.matrix(PREFILL_CHUNK, words(tokens), DType::U32),
            },
        }
    }

    pub fn state_bytes(&self, dtype: DType, capacity: usize) -> usize {
        BumpAllocator::measure(|allocator| self.text(allocator, dtype, capacity))
    }

    /// Whether the texts may grow long enough to need a choice.
    pub fn may_be_needed(&self, decoding: Decoding) -> bool {
        decoding.texts().any(|text| self.is_needed(text.capacity))
    }

    /// The choice for the newest tokens of a text, once that is long enough to need one. It follows
    /// [`Indexer::project_queries`].
    pub fn decode(
        &self,
        ops: &mut Ops,
        b: IndexerBuffers,
        text: &DecodedText,
    ) -> Result<Option<Matrix>> {
        let kept = self.text(&mut BumpAllocator::new(text.state), b.queries.dtype(), text.capacity);
        let newest = text.newest();
        for (all, new) in
            [(kept.keys.of_tokens, self.projected_keys(b)), (kept.angles, self.angles(ops))]
        {
            ops.run(Op::Copy { out: all.row_range(newest.clone()), x: text.of(new) })?;
        }
        self.pool(ops, b, kept.keys, kept.angles, newest.clone())?;
        if !self.is_needed(newest.end) {
            return Ok(None);
        }
        let chosen = kept.choice.chosen.row_range(0..newest.len());
        let choice = BlockChoice { chosen, ..kept.choice };
        self.choose(ops, choice, text.of(b.queries), kept.keys.of_blocks, newest.start)?;
        Ok(Some(chosen))
    }
}

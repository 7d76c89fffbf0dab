//! Attention, on a tile of queries and a tile of keys at a time.
//!
//! Tensors are `[key heads, rows, columns]`. The queries of the heads that share a key head lie one
//! below the other.

use std::ops::Range;

use burn::tensor::{Tensor, TensorData};

use super::memory::Memory;
use crate::Write::Set;
use crate::cpu::pieces;
use crate::{AttentionOperands, Matrix, Result, TensorMemory};

/// The score of a key that is not seen. It is finite, so that a query that sees none of a tile's
/// keys gets weights there that its first real score then wipes out.
const HIDDEN: f32 = -1e30;

struct AttentionTensors<'a> {
    memory: &'a Memory,
    operands: AttentionOperands,
    /// For each query, the first key that it sees. These never fall.
    earliest: Vec<usize>,
    past: usize,
    kv_heads: usize,
    /// How many heads share a key head.
    group: usize,
    /// The tokens of a tile.
    side: usize,
    scale: f32,
}

impl<'a> AttentionTensors<'a> {
    fn new(memory: &'a Memory, operands: AttentionOperands) -> Result<Option<Self>> {
        if operands.q.rows == 0 || operands.q.cols == 0 {
            return Ok(None);
        }
        let starts = memory.read_indices(operands.bounds.col_range(0..1))?;
        Ok(Some(Self::starting_at(memory, operands, starts)))
    }

    /// `starts` has the first token of each query's example.
    fn starting_at(memory: &'a Memory, operands: AttentionOperands, starts: Vec<usize>) -> Self {
        let AttentionOperands { q, k, head_dim, window, .. } = operands;
        let past = k.rows - q.rows;
        let reach = |(token, start): (usize, usize)| {
            start.max((token + 1).saturating_sub(window.unwrap_or(usize::MAX)))
        };
        Self {
            memory,
            operands,
            earliest: (past..).zip(starts).map(reach).collect(),
            past,
            kv_heads: k.cols / head_dim,
            group: q.cols / k.cols,
            side: (memory.options.tile / (q.cols / head_dim)).isqrt().max(1),
            scale: operands.scale,
        }
    }

    fn query_tiles(&self) -> impl Iterator<Item = Range<usize>> {
        pieces(self.operands.q.rows, self.side)
    }

    fn key_tiles(&self) -> impl Iterator<Item = Range<usize>> {
        pieces(self.operands.k.rows, self.side)
    }

    fn sees_any(&self, queries: &Range<usize>, keys: &Range<usize>) -> bool {
        keys.start < self.past + queries.end && self.earliest[queries.start] < keys.end
    }

    /// Some tokens of a matrix that has a head's columns after another's.
    fn load(&self, matrix: Matrix, tokens: &Range<usize>) -> Tensor<3> {
        let size = self.operands.head_dim;
        let count = tokens.len();
        let heads = matrix.cols / size;
        let rows = self.memory.load(matrix.row_range(tokens.clone()));
        let by_head = rows.reshape([count, heads, size]).swap_dims(0, 1);
        by_head.reshape([self.kv_heads, heads / self.kv_heads * count, size])
    }

    /// The reverse of [`AttentionTensors::load`].
    fn store(&self, matrix: Matrix, tokens: &Range<usize>, values: Tensor<3>) {
        let size = self.operands.head_dim;
        let count = tokens.len();
        let by_token = values.reshape([matrix.cols / size, count, size]).swap_dims(0, 1);
        let rows = by_token.reshape([count, matrix.cols]);
        self.memory.store(matrix.row_range(tokens.clone()), rows, Set);
    }

    fn scores(
        &self,
        (q, queries): (&Tensor<3>, &Range<usize>),
        (k, keys): (&Tensor<3>, &Range<usize>),
    ) -> Tensor<3> {
        let scores = q.clone().matmul(k.clone().transpose()) * self.scale;
        let device = &self.memory.device();
        // Counted from the tile's first key, the positions that matter are exact in f32.
        let from_start = |token: usize| token as f32 - keys.start as f32;
        let column = |token: &dyn Fn(usize) -> usize| {
            let values = Vec::from_iter(queries.clone().map(|query| from_start(token(query))));
            let shape = [1, self.group * queries.len(), 1];
            Tensor::<3>::from_data(TensorData::new(values.repeat(self.group), shape), device)
        };
        let row = TensorData::new(keys.clone().map(from_start).collect(), [1, 1, keys.len()]);
        let row = Tensor::<3>::from_data(row, device);
        let after_first = row.clone() - column(&|query| self.earliest[query]);
        let before_own = column(&|query| self.past + query) - row;
        let is_hidden = after_first.min_pair(before_own).lower_elem(0.0);
        let shape = scores.shape();
        scores.mask_fill(is_hidden.expand(shape), HIDDEN)
    }
}

pub(super) fn forward(memory: &Memory, operands: AttentionOperands) -> Result<()> {
    AttentionTensors::new(memory, operands)?.inspect(attend);
    Ok(())
}

/// One text after another.
pub(super) fn cached(memory: &Memory, all: AttentionOperands) -> Result<()> {
    let starts = memory.read_indices(all.bounds.col_range(0..1))?;
    let ends = memory.read_indices(all.bounds.col_range(1..2))?;
    for (token, (start, end)) in starts.into_iter().zip(ends).enumerate() {
        let operands = AttentionOperands {
            out: all.out.row_range(token..token + 1),
            lse: all.lse.col_range(token..token + 1),
            q: all.q.row_range(token..token + 1),
            k: all.k.row_range(start..end),
            v: all.v.row_range(start..end),
            ..all
        };
        attend(&AttentionTensors::starting_at(memory, operands, vec![0]));
    }
    Ok(())
}

fn attend(problem: &AttentionTensors) {
    let AttentionTensors { memory, operands, .. } = *problem;
    let device = &memory.device();
    for queries in problem.query_tiles() {
        let q = problem.load(operands.q, &queries);
        let column = [problem.kv_heads, problem.group * queries.len(), 1];
        let mut largest = Tensor::<3>::full(column, HIDDEN, device);
        let mut total = Tensor::zeros(column, device);
        let mut out = q.zeros_like();
        for keys in problem.key_tiles().filter(|keys| problem.sees_any(&queries, keys)) {
            let [k, v] = [operands.k, operands.v].map(|matrix| problem.load(matrix, &keys));
            let scores = problem.scores((&q, &queries), (&k, &keys));
            let before = largest.clone();
            largest = largest.max_pair(scores.clone().max_dim(2));
            let fade = (before - largest.clone()).exp();
            let weights = (scores - largest.clone()).exp();
            total = total * fade.clone() + weights.clone().sum_dim(2);
            out = out * fade + weights.matmul(v);
        }
        problem.store(operands.out, &queries, out / total.clone());
        let lse = (largest + total.log()).reshape([operands.lse.rows, queries.len()]);
        memory.store(operands.lse.col_range(queries), lse, Set);
    }
}

/// What the backward pass reads of a tile of queries.
struct Queries {
    tokens: Range<usize>,
    q: Tensor<3>,
    d_out: Tensor<3>,
    lse: Tensor<3>,
    delta: Tensor<3>,
}

/// One sweep sums each tile of `dq`, and another those of `dk` and `dv`, so each is rounded once.
pub(super) fn backward(
    memory: &Memory,
    operands: AttentionOperands,
    d_out: Matrix,
    dq: Matrix,
    dk: Matrix,
    dv: Matrix,
) -> Result<()> {
    let Some(problem) = AttentionTensors::new(memory, operands)? else { return Ok(()) };
    let load_queries = |tokens: Range<usize>| {
        let [q, out, d_out] = [operands.q, operands.out, d_out].map(|it| problem.load(it, &tokens));
        let delta = (out * d_out.clone()).sum_dim(2);
        let lse = memory.load(operands.lse.col_range(tokens.clone())).reshape(delta.dims());
        Queries { tokens, q, d_out, lse, delta }
    };
    let load_keys = |keys: &Range<usize>| [operands.k, operands.v].map(|it| problem.load(it, keys));
    // The softmax, and the gradient of `q · kᵀ`.
    let meet = |queries: &Queries, keys: &Range<usize>, [k, v]: &[Tensor<3>; 2]| {
        let Queries { tokens, q, d_out, lse, delta } = queries;
        let weights = (problem.scores((q, tokens), (k, keys)) - lse.clone()).exp();
        let d_weights = d_out.clone().matmul(v.clone().transpose());
        (weights.clone(), weights * (d_weights - delta.clone()) * problem.scale)
    };

    for queries in problem.query_tiles().map(load_queries) {
        let mut sum = queries.q.zeros_like();
        for keys in problem.key_tiles().filter(|keys| problem.sees_any(&queries.tokens, keys)) {
            let loaded = load_keys(&keys);
            let (_, d_scores) = meet(&queries, &keys, &loaded);
            sum = sum + d_scores.matmul(loaded[0].clone());
        }
        problem.store(dq, &queries.tokens, sum);
    }
    for keys in problem.key_tiles() {
        let loaded = load_keys(&keys);
        let [mut k_sum, mut v_sum] = loaded.each_ref().map(Tensor::zeros_like);
        for queries in
            problem.query_tiles().filter(|it| problem.sees_any(it, &keys)).map(load_queries)
        {
            let (weights, d_scores) = meet(&queries, &keys, &loaded);
            k_sum = k_sum + d_scores.transpose().matmul(queries.q);
            v_sum = v_sum + weights.transpose().matmul(queries.d_out);
        }
        problem.store(dk, &keys, k_sum);
        problem.store(dv, &keys, v_sum);
    }
    Ok(())
}

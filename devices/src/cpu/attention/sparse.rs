//! Attention over the keys that each token has chosen. One token's query heads that share a key head
//! meet its keys together, a few gathered rows at a time, so its cost does not grow with the row.

use std::ops::Range;

use rayon::prelude::*;

use super::choice::blocks_in;
use super::{AttentionProblem, KeyValue, KvHead};
use crate::Write::{self, Add, Set};
use crate::cpu::matmul::{Factor, InCache, Right};
use crate::cpu::pieces;
use crate::cpu::prefetch::Lines;
use crate::cpu::simd::{self, LANES, vectorized, with_scratch};
use crate::cpu::view::MatrixView;
use crate::{AttentionOperands, ChooseBlocks, KEY_BLOCK};

/// The keys that are gathered at a time.
const GATHERED: usize = 24;
/// Tokens in a thread's share.
const SHARE: usize = 32;
/// The most keys whose gradients a thread sums.
const MOST_SUMMED: usize = 32 * ChooseBlocks::KEYS_IN_WORD;

/// One token's query heads, and the keys that they see.
struct SparseQuery<'a> {
    head: KvHead<'a>,
    /// Its row in the batch.
    row: usize,
    /// Counted from the start of its example.
    keys: &'a [usize],
}

/// The rows of one token's heads, both ways round.
struct HeadRows<'a> {
    plain: &'a mut [f32],
    turned: &'a mut [f32],
}

impl AttentionProblem<'_> {
    /// That of scratch with a row for each key or head: no power of two, which would crowd a cache set.
    fn row_stride(&self) -> usize {
        self.padded + LANES
    }

    /// That of scratch with a column for each head.
    fn head_columns(&self) -> usize {
        self.group.next_multiple_of(LANES)
    }
}

fn multiply(out: MatrixView, write: Write, scale: f32, a: Factor, b: &[f32]) {
    InCache { out, a, scale, write, ahead: &mut [] }.run(Right::F32(b), &mut []);
}

/// Calls `visit` with each of some `tokens` of an example that sees any of `keys`, which start on a word.
#[inline(always)]
fn each_token(
    head: KvHead,
    chosen: MatrixView,
    tokens: Range<usize>,
    keys: &Range<usize>,
    mut visit: impl FnMut(SparseQuery),
) {
    let mut seen = Vec::new();
    for token in tokens {
        let row = head.first_token + token;
        let end = keys.end.min(head.past + token + 1);
        let words =
            keys.start / ChooseBlocks::KEYS_IN_WORD..end.div_ceil(ChooseBlocks::KEYS_IN_WORD);
        seen.clear();
        for block in blocks_in(chosen, row, words) {
            seen.extend(block * KEY_BLOCK..end.min((block + 1) * KEY_BLOCK));
        }
        if !seen.is_empty() {
            visit(SparseQuery { head, row, keys: &seen });
        }
    }
}

impl SparseQuery<'_> {
    /// Its query heads.
    fn heads(&self) -> Range<usize> {
        let group = self.head.problem.group;
        self.head.index * group..(self.head.index + 1) * group
    }

    #[inline(always)]
    fn load(&self, from: MatrixView, to: &mut HeadRows) {
        let problem = self.head.problem;
        let rows = to.plain.chunks_exact_mut(problem.row_stride());
        for (column, (head, row)) in self.heads().zip(rows).enumerate() {
            from.load(self.row, head * problem.dim, &mut row[..problem.dim]);
            for (turned, value) in to.turned.chunks_exact_mut(problem.head_columns()).zip(&*row) {
                turned[column] = *value;
            }
        }
    }

    #[inline(always)]
    fn store(&self, to: MatrixView, rows: &[f32]) {
        let problem = self.head.problem;
        for (head, row) in self.heads().zip(rows.chunks_exact(problem.row_stride())) {
            to.store(self.row, head * problem.dim, &row[..problem.dim], Set);
        }
    }

    /// Loads the rows of such a `lot` of its keys, and asks for the next lot's: no hardware foresees those.
    #[inline(always)]
    fn gather(&self, from: MatrixView, lot: usize, to: &mut [f32]) {
        let KvHead { problem, first_token, past, index, .. } = self.head;
        let first = first_token + problem.past() - past;
        let cols = index * problem.dim..(index + 1) * problem.dim;
        let keys = &self.keys[lot * GATHERED..];
        let mut later = keys.iter().skip(GATHERED).map(|key| first + key);
        for (key, row) in keys.iter().zip(to.chunks_exact_mut(problem.row_stride())) {
            if let Some(next) = later.next() {
                Lines::of(from.part(next..next + 1, cols.clone())).fetch(usize::MAX);
            }
            from.load(first + key, cols.start, &mut row[..problem.dim]);
        }
    }

    /// `scores[key][head] = scale · gathered[key] · own[head]`.
    #[inline(always)]
    fn dots(&self, scores: &mut [f32], scale: f32, gathered: &[f32], own: &HeadRows) {
        let problem = self.head.problem;
        let columns = problem.head_columns();
        let count = scores.len() / columns;
        let a = MatrixView::of_values(gathered, count, problem.dim, problem.row_stride());
        multiply(
            MatrixView::tile(scores, count, columns, columns),
            Set,
            scale,
            a.into(),
            own.turned,
        );
    }

    /// `[keys, heads]`.
    #[inline(always)]
    fn weights<'a>(&self, weights: &'a [f32]) -> Factor<'a> {
        let problem = self.head.problem;
        let columns = problem.head_columns();
        MatrixView::of_values(weights, weights.len() / columns, problem.group, columns).into()
    }

    /// `sums += scale · weights · rows`.
    #[inline(always)]
    fn add_weighted(&self, sums: &mut [f32], scale: f32, weights: Factor, rows: &[f32]) {
        let problem = self.head.problem;
        let out = MatrixView::tile(sums, weights.rows(), problem.padded, problem.row_stride());
        multiply(out, Add, scale, weights, rows);
    }
}

pub fn forward(attention: AttentionOperands, chosen: MatrixView) {
    let problem = AttentionProblem::new(None, attention);
    let shares: Vec<_> = (problem.heads(attention.bounds.into()).into_iter())
        .flat_map(|head| pieces(head.tokens, SHARE).map(move |tokens| (head, tokens)))
        .collect();
    let columns = problem.head_columns();
    let own = problem.group * problem.row_stride();
    shares.into_par_iter().for_each(|(head, tokens)| {
        let keys = 0..head.past + tokens.end;
        let gathered = GATHERED * problem.row_stride();
        let lengths = [own, problem.dim * columns, own, gathered, columns, columns];
        with_scratch(lengths, |mut all| {
            all.iter_mut().for_each(|values| values.fill(0.0));
            let [plain, turned, out, gathered, largest, total] = all;
            let q = HeadRows { plain, turned };
            let mut scratch =
                SparseScratch { q, out, gathered, largest, total, scores: Vec::new() };
            vectorized(
                #[inline(always)]
                || {
                    each_token(
                        head,
                        chosen,
                        tokens,
                        &keys,
                        #[inline(always)]
                        |token| attend(&token, &mut scratch),
                    );
                },
            );
        });
    });
}

struct SparseScratch<'a> {
    q: HeadRows<'a>,
    out: &'a mut [f32],
    gathered: &'a mut [f32],
    /// For each head.
    largest: &'a mut [f32],
    total: &'a mut [f32],
    /// A row for each key.
    scores: Vec<f32>,
}

#[inline(always)]
fn attend(token: &SparseQuery, scratch: &mut SparseScratch) {
    let SparseScratch { q, out, gathered, largest, total, scores } = scratch;
    let problem = token.head.problem;
    let columns = problem.head_columns();
    token.load(problem.q, q);
    scores.resize(token.keys.len() * columns, 0.0);
    for (lot, scores) in scores.chunks_mut(GATHERED * columns).enumerate() {
        token.gather(problem.k, lot, gathered);
        token.dots(scores, problem.scale, gathered, q);
    }
    largest.fill(f32::MIN);
    total.fill(0.0);
    for scores in scores.chunks_exact(columns) {
        for (largest, &score) in largest.iter_mut().zip(scores) {
            *largest = if score > *largest { score } else { *largest };
        }
    }
    for scores in scores.chunks_exact_mut(columns) {
        for ((score, total), largest) in scores.iter_mut().zip(&mut **total).zip(&**largest) {
            *score = simd::exp(*score - largest);
            *total += *score;
        }
    }
    out.fill(0.0);
    for (lot, weights) in scores.chunks(GATHERED * columns).enumerate() {
        token.gather(problem.v, lot, gathered);
        token.add_weighted(out, 1.0, token.weights(weights).t(), gathered);
    }
    let rows = out.chunks_exact_mut(problem.row_stride());
    for (column, (head, row)) in token.heads().zip(rows).enumerate() {
        simd::scale(row, total[column].recip());
        problem.lse.store(head, token.row, &[largest[column] + total[column].ln()], Set);
    }
    token.store(problem.out, out);
}

/// One thread's part of the backward pass: where some tokens meet some keys.
struct SparseSweep<'a> {
    head: KvHead<'a>,
    chosen: MatrixView<'a>,
    tokens: Range<usize>,
    keys: Range<usize>,
    d_out: MatrixView<'a>,
    /// Only if it has all keys.
    dq: Option<MatrixView<'a>>,
    /// Only if it has all tokens that see them.
    dk_dv: Option<KeyValue<MatrixView<'a>>>,
}

/// As in dense attention, each sum has one owner, and adds the same terms in the same order whether one
/// thread takes a whole head, or it is swept by tokens for `dq` and by keys for the rest.
pub fn backward(
    attention: AttentionOperands,
    chosen: MatrixView,
    d_out: MatrixView,
    dq: MatrixView,
    dk: MatrixView,
    dv: MatrixView,
) {
    let problem = AttentionProblem::new(None, attention);
    let heads = problem.heads(attention.bounds.into());
    let threads = rayon::current_num_threads();
    let share = heads.iter().map(|head| head.tokens).sum::<usize>() / threads;
    let summed = share.next_multiple_of(ChooseBlocks::KEYS_IN_WORD);
    let summed = summed.clamp(ChooseBlocks::KEYS_IN_WORD, MOST_SUMMED);
    let mut sweeps = Vec::new();
    for head in heads {
        let all = 0..head.tokens;
        let dq = Some(dq);
        let dk_dv = Some(KeyValue { k: dk, v: dv });
        let sweep =
            |tokens, keys, dq, dk_dv| SparseSweep { head, chosen, tokens, keys, d_out, dq, dk_dv };
        if head.tokens <= summed {
            sweeps.push(sweep(all.clone(), all, dq, dk_dv));
        } else {
            let by_keys = pieces(head.tokens, summed);
            sweeps.extend(by_keys.map(|keys| sweep(keys.start..head.tokens, keys, None, dk_dv)));
            let by_tokens = pieces(head.tokens, SHARE);
            sweeps.extend(by_tokens.map(|tokens| sweep(tokens, all.clone(), dq, None)));
        }
    }
    sweeps.sort_by_key(|sweep| std::cmp::Reverse(sweep.tokens.len()));
    sweeps.into_iter().par_bridge().for_each(|sweep| {
        vectorized(
            #[inline(always)]
            || sweep.run(),
        );
    });
}

struct SweepScratch<'a> {
    q: HeadRows<'a>,
    d_out: HeadRows<'a>,
    dq: &'a mut [f32],
    gathered: KeyValue<&'a mut [f32]>,
    /// A row for each gathered key, like the next.
    weights: &'a mut [f32],
    d_scores: &'a mut [f32],
    /// For each head, like the next.
    lse: &'a mut [f32],
    delta: &'a mut [f32],
    /// A row for each of the sweep's keys.
    sums: KeyValue<&'a mut [f32]>,
}

impl SparseSweep<'_> {
    #[inline(always)]
    fn run(&self) {
        let KvHead { problem, first_token, index, .. } = self.head;
        let stride = problem.row_stride();
        let columns = problem.head_columns();
        let own = problem.group * stride;
        let turned = problem.dim * columns;
        let rows = GATHERED * stride;
        let tile = GATHERED * columns;
        let sums = if self.dk_dv.is_some() { self.keys.len() * stride } else { 0 };
        with_scratch(
            [own, turned, own, turned, own, rows, rows, tile, tile, columns, columns, sums, sums],
            #[inline(always)]
            |mut all| {
                all.iter_mut().for_each(|values| values.fill(0.0));
                let [q, q_turned, dy, dy_turned, dq, k, v, weights, d_scores, lse, delta, dk, dv] =
                    all;
                let mut scratch = SweepScratch {
                    q: HeadRows { plain: q, turned: q_turned },
                    d_out: HeadRows { plain: dy, turned: dy_turned },
                    dq,
                    gathered: KeyValue { k, v },
                    weights,
                    d_scores,
                    lse,
                    delta,
                    sums: KeyValue { k: dk, v: dv },
                };
                each_token(
                    self.head,
                    self.chosen,
                    self.tokens.clone(),
                    &self.keys,
                    #[inline(always)]
                    |token| self.add(&token, &mut scratch),
                );
                let Some(to) = self.dk_dv else { return };
                for (to, sums) in [(to.k, scratch.sums.k), (to.v, scratch.sums.v)] {
                    for (key, sums) in self.keys.clone().zip(sums.chunks_exact(stride)) {
                        to.store(first_token + key, index * problem.dim, &sums[..problem.dim], Set);
                    }
                }
            },
        );
    }

    /// Writes a token's `dq`, and adds its part to the sums of `dk` and `dv`.
    #[inline(always)]
    fn add(&self, token: &SparseQuery, scratch: &mut SweepScratch) {
        let SweepScratch { q, d_out, dq, gathered, weights, d_scores, lse, delta, sums } = scratch;
        let problem = self.head.problem;
        let &AttentionProblem { dim, scale, .. } = problem;
        let stride = problem.row_stride();
        let columns = problem.head_columns();
        token.load(problem.q, q);
        token.load(self.d_out, d_out);
        for (column, head) in token.heads().enumerate() {
            let out = problem.out.read(token.row, head * dim, &mut dq[..dim]);
            delta[column] = simd::dot(out, &d_out.plain[column * stride..][..dim]);
            lse[column] = problem.lse.get(head, token.row);
        }
        dq.fill(0.0);
        for (lot, keys) in token.keys.chunks(GATHERED).enumerate() {
            let weights = &mut weights[..keys.len() * columns];
            let d_scores = &mut d_scores[..keys.len() * columns];
            token.gather(problem.k, lot, gathered.k);
            token.dots(weights, scale, gathered.k, q);
            token.gather(problem.v, lot, gathered.v);
            token.dots(d_scores, 1.0, gathered.v, d_out);
            for (weights, d_scores) in
                weights.chunks_exact_mut(columns).zip(d_scores.chunks_exact_mut(columns))
            {
                let of_heads = lse.iter().zip(&**delta);
                for ((weight, d_score), (lse, delta)) in
                    weights.iter_mut().zip(d_scores).zip(of_heads)
                {
                    *weight = simd::exp(*weight - lse);
                    *d_score = *weight * (*d_score - delta);
                }
            }
            if self.dq.is_some() {
                token.add_weighted(dq, scale, token.weights(d_scores).t(), gathered.k);
            }
            if self.dk_dv.is_none() {
                continue;
            }
            let mut first = 0;
            for run in keys.chunk_by(|key, next| key + 1 == *next) {
                let own = first * columns..(first + run.len()) * columns;
                let at = (run[0] - self.keys.start) * stride;
                let d_scores = token.weights(&d_scores[own.clone()]);
                token.add_weighted(&mut sums.k[at..], scale, d_scores, q.plain);
                token.add_weighted(
                    &mut sums.v[at..],
                    1.0,
                    token.weights(&weights[own]),
                    d_out.plain,
                );
                first += run.len();
            }
        }
        if let Some(to) = self.dq {
            token.store(to, dq);
        }
    }
}

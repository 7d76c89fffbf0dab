//! Attention in tiles of keys by queries, with a running softmax.
//!
//! Vectors run along the queries, so the softmax needs no sum across a vector, and no product packs
//! a factor. The query heads that share a key head are stacked, token by token. Tile borders count
//! from the start of each example.

use std::cmp::Reverse;
use std::ops::Range;

use rayon::prelude::*;

use super::matmul::{Factor, InCache};
use super::pieces;
use super::prefetch::Lines;
use super::simd::{self, LANES, vectorized, with_scratch};
use super::transpose::transpose;
use super::view::View;
use crate::Attention;
use crate::Write::{self, Add, Set};

/// Columns of a tile.
const QUERIES: usize = 64;
/// Rows of a tile.
const KEYS: usize = 96;
/// From one row of a tile to the next: no power of two, as they are also read down the columns.
const STRIDE: usize = QUERIES + LANES;
/// The most elements of keys and values that a thread holds, and as many of their gradients' sums.
const HELD: usize = 300 << 10;
/// Queries in a thread's share, which reuse the keys that it holds.
const SHARE: usize = 6 * QUERIES;

/// One value for each query of a tile.
type Row = [f32; QUERIES];

struct Problem<'a> {
    out: View<'a>,
    lse: View<'a>,
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    dim: usize,
    /// `dim` in whole vectors: the stride of scratch that has a row for each query or key.
    padded: usize,
    /// Query heads for each key head.
    group: usize,
    window: usize,
    scale: f32,
}

/// One example and one key head. Its keys and stacked queries count from 0.
#[derive(Clone, Copy)]
struct Head<'a> {
    problem: &'a Problem<'a>,
    first_token: usize,
    tokens: usize,
    index: usize,
}

impl Problem<'_> {
    fn new(attention: Attention) -> Self {
        let Attention { out, lse, q, k, v, head_dim: dim, window, .. } = attention;
        let [out, lse, q, k, v] = [out, lse, q, k, v].map(View::from);
        let (padded, group) = (dim.next_multiple_of(LANES), q.cols / k.cols);
        let (window, scale) = (window.unwrap_or(usize::MAX), 1.0 / (dim as f32).sqrt());
        Self { out, lse, q, k, v, dim, padded, group, window, scale }
    }

    fn heads(&self, bounds: View) -> Vec<Head<'_>> {
        let (mut heads, mut start) = (Vec::new(), 0);
        while start < self.q.rows {
            let end = bounds.index(start, 1);
            assert!(start < end && end <= self.q.rows, "an example's bounds are outside its batch");
            let head =
                |index| Head { problem: self, first_token: start, tokens: end - start, index };
            heads.extend((0..self.k.cols / self.dim).map(head));
            start = end;
        }
        heads
    }
}

impl Head<'_> {
    fn queries(self) -> usize {
        self.tokens * self.problem.group
    }

    /// The token in the batch, and the query head, of each of `queries`.
    #[inline(always)]
    fn places(self, queries: &Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let group = self.problem.group;
        (queries.clone()).map(move |query| {
            (self.first_token + query / group, self.index * group + query % group)
        })
    }

    /// The keys that `query` sees.
    #[inline(always)]
    fn seen(self, query: usize) -> Range<usize> {
        let end = query / self.problem.group + 1;
        end.saturating_sub(self.problem.window)..end
    }

    /// The keys that any of `queries` sees.
    fn seen_by_any(self, queries: &Range<usize>) -> Range<usize> {
        self.seen(queries.start).start..self.seen(queries.end - 1).end
    }

    /// The rows of the tiles of `queries`, as far as they are in `keys`.
    fn key_blocks(
        self,
        queries: &Range<usize>,
        keys: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let seen = self.seen_by_any(queries);
        let (start, end) = (seen.start.max(keys.start), seen.end.min(keys.end));
        (start / KEYS..end.div_ceil(KEYS))
            .map(move |block| start.max(block * KEYS)..end.min((block + 1) * KEYS))
            .filter(|keys| !keys.is_empty())
    }

    /// The part of `of` that holds the tile of queries from `first`, if there is one.
    fn lines(self, of: View, first: usize) -> Lines {
        let Problem { group, dim, .. } = *self.problem;
        if first >= self.queries() {
            return Lines::default();
        }
        let end = self.tokens.min((first + QUERIES).div_ceil(group));
        let tokens = self.first_token + first / group..self.first_token + end;
        Lines::of(of.part(tokens, self.index * group * dim..(self.index + 1) * group * dim))
    }

    /// Copies `queries` of `from` into the rows of `plain`, and into the columns of `turned`.
    #[inline(always)]
    fn load_queries(
        self,
        from: View,
        queries: &Range<usize>,
        plain: &mut [f32],
        turned: &mut [f32],
    ) {
        let Problem { dim, padded, .. } = *self.problem;
        if queries.len() < QUERIES || dim < padded {
            plain.fill(0.0);
        }
        for ((token, head), row) in self.places(queries).zip(plain.chunks_exact_mut(padded)) {
            from.load(token, head * dim, &mut row[..dim]);
        }
        transpose(turned, STRIDE, View::tile(plain, QUERIES, dim, padded));
    }

    /// Writes the columns of `turned` to `queries` of `to`.
    #[inline(always)]
    fn store_queries(
        self,
        to: View,
        queries: &Range<usize>,
        turned: &mut [f32],
        spare: &mut [f32],
    ) {
        let Problem { dim, padded, .. } = *self.problem;
        transpose(spare, padded, View::tile(turned, dim, QUERIES, STRIDE));
        for ((token, head), row) in self.places(queries).zip(spare.chunks_exact(padded)) {
            to.store(token, head * dim, &row[..dim], Set);
        }
    }

    /// Sets to −∞ the scores of keys that a query does not see.
    #[inline(always)]
    fn mask(self, queries: &Range<usize>, keys: &Range<usize>, scores: &mut [f32]) {
        let seen_by_all = self.seen(queries.end - 1).start..self.seen(queries.start).end;
        let Problem { group, window, .. } = *self.problem;
        let column = |token: usize| {
            token.saturating_mul(group).clamp(queries.start, queries.end) - queries.start
        };
        for (key, scores) in keys.clone().zip(rows(scores, keys.len())) {
            if !seen_by_all.contains(&key) {
                let seeing = column(key) as u32..column(key.saturating_add(window)) as u32;
                for (query, score) in (0..).zip(scores) {
                    *score = if seeing.contains(&query) { *score } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}

/// A head's keys and values in f32, side by side, where the batch's stride cannot crowd a cache set.
struct Keys<'a> {
    head: Head<'a>,
    rows: &'a mut [f32],
    held: Range<usize>,
    /// The end of those that will be asked for.
    end: usize,
}

impl<'a> Keys<'a> {
    fn stride(problem: &Problem) -> usize {
        2 * problem.padded + LANES
    }

    /// The scratch for `count` keys, or for as many as may be held.
    fn room(problem: &Problem, count: usize) -> usize {
        count.min(HELD / Self::stride(problem)).max(KEYS) * Self::stride(problem)
    }

    /// Loads them, and those that follow as far as there is room, unless they are held.
    #[inline(always)]
    fn get(&mut self, keys: &Range<usize>) -> [Factor<'_>; 2] {
        let (head, stride) = (self.head, Self::stride(self.head.problem));
        let &Problem { k, v, dim, padded, .. } = head.problem;
        if keys.start < self.held.start || keys.end > self.held.end {
            self.held = keys.start..self.end.min(keys.start + self.rows.len() / stride);
            for (key, row) in self.held.clone().zip(self.rows.chunks_exact_mut(stride)) {
                k.load(head.first_token + key, head.index * dim, &mut row[..dim]);
                v.load(head.first_token + key, head.index * dim, &mut row[padded..][..dim]);
            }
        }
        let rows = &mut self.rows[(keys.start - self.held.start) * stride..];
        let both = View::tile(rows, keys.len(), padded + dim, stride);
        [0, padded].map(|col| both.part(0..keys.len(), col..col + dim).into())
    }
}

/// The columns of the tiles of `queries`, which start on a border.
fn tiles(queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let start = queries.start;
    pieces(queries.len(), QUERIES).map(move |tile| start + tile.start..start + tile.end)
}

/// The first `count` rows of a tile.
#[inline(always)]
fn rows(tile: &mut [f32], count: usize) -> impl Iterator<Item = &mut Row> {
    let rows = &mut tile.as_chunks_mut::<STRIDE>().0[..count];
    rows.iter_mut().map(|row| row.first_chunk_mut().expect("a stride holds a row"))
}

/// Runs the products of one tile of queries, and fetches what comes next under them.
struct Products<const N: usize> {
    queries: usize,
    ahead: [Lines; N],
}

impl<const N: usize> Products<N> {
    /// `out (+)= scale · a · b`, where `out` and `b` have a column for each query.
    fn run(&mut self, out: &mut [f32], write: Write, scale: f32, a: Factor, b: &[f32]) {
        let out = View::tile(out, a.rows(), self.queries.next_multiple_of(LANES), STRIDE);
        InCache { out, a, b, scale, write, ahead: &mut self.ahead }.run();
    }
}

pub(super) fn forward(attention: Attention) {
    let problem = Problem::new(attention);
    let shares: Vec<_> = (problem.heads(attention.bounds.into()).into_iter())
        .flat_map(|head| pieces(head.queries(), SHARE).map(move |queries| (head, queries)))
        .collect();
    shares.into_par_iter().with_max_len(1).for_each(|(head, queries)| {
        let (seen, turned) = (head.seen_by_any(&queries), problem.dim * STRIDE);
        let held = Keys::room(&problem, seen.len());
        let lengths = [held, QUERIES * problem.padded, turned, turned, KEYS * STRIDE];
        with_scratch(lengths, |[rows, plain, q, out, scores]| {
            let mut held = Keys { head, rows, held: 0..0, end: seen.end };
            for queries in tiles(&queries) {
                vectorized(
                    #[inline(always)]
                    || attend(&mut held, queries, [plain, q, out, scores]),
                );
            }
        });
    });
}

/// Writes `out` and `lse` for one tile of queries.
#[inline(always)]
fn attend(held: &mut Keys, queries: Range<usize>, [plain, q, out, scores]: [&mut [f32]; 4]) {
    let (head, problem) = (held.head, held.head.problem);
    let &Problem { dim, scale, .. } = problem;
    let ahead = [head.lines(problem.out, queries.start), head.lines(problem.q, queries.end)];
    let mut products = Products { queries: queries.len(), ahead };
    head.load_queries(problem.q, &queries, plain, q);
    out.fill(0.0);
    // Finite, so that a query that sees none of a tile's keys gives them no weight.
    let (mut largest, mut total) = ([f32::MIN; QUERIES], [0.0; QUERIES]);
    for keys in head.key_blocks(&queries, &(0..head.tokens)) {
        let [k, v] = held.get(&keys);
        products.run(scores, Set, scale, k, q);
        head.mask(&queries, &keys, scores);
        let mut fade = largest;
        for scores in rows(scores, keys.len()) {
            for (largest, &score) in largest.iter_mut().zip(&*scores) {
                *largest = largest.max(score);
            }
        }
        for query in 0..QUERIES {
            fade[query] = simd::exp(fade[query] - largest[query]);
            total[query] *= fade[query];
        }
        for scores in rows(scores, keys.len()) {
            for query in 0..QUERIES {
                scores[query] = simd::exp(scores[query] - largest[query]);
                total[query] += scores[query];
            }
        }
        scale_columns(out, dim, &fade);
        products.run(out, Add, 1.0, v.t(), scores);
    }
    scale_columns(out, dim, &total.map(f32::recip));
    head.store_queries(problem.out, &queries, out, plain);
    for (query, (token, head)) in head.places(&queries).enumerate() {
        problem.lse.store(head, token, &[largest[query] + total[query].ln()], Set);
    }
}

#[inline(always)]
fn scale_columns(tile: &mut [f32], count: usize, factors: &Row) {
    for row in rows(tile, count) {
        for (value, factor) in row.iter_mut().zip(factors) {
            *value *= factor;
        }
    }
}

/// One thread's part of the backward pass: the tiles where some queries meet some keys.
struct Sweep<'a> {
    head: Head<'a>,
    queries: Range<usize>,
    keys: Range<usize>,
    d_out: View<'a>,
    /// Only if it has all keys.
    dq: Option<View<'a>>,
    /// Only if it has all queries.
    dk_dv: Option<[View<'a>; 2]>,
}

/// Each sum has one owner. If one thread takes a whole head, a tile costs five products. A head that
/// is too large for that is swept by queries for `dq` and by keys for the rest, which costs seven.
/// Both ways add the same tiles in the same order.
pub(super) fn backward(attention: Attention, d_out: View, [dq, dk, dv]: [View; 3]) {
    let problem = Problem::new(attention);
    let mut heads = problem.heads(attention.bounds.into());
    heads.sort_by_key(|head| Reverse(head.tokens));
    let work = |head: &Head| head.tokens * head.tokens.min(problem.window);
    let share = heads.iter().map(work).sum::<usize>() / rayon::current_num_threads();
    let mut sweeps = Vec::new();
    for head in heads {
        let (dq, dk_dv) = (Some(dq), Some([dk, dv]));
        let sweep = |queries, keys, dq, dk_dv| Sweep { head, queries, keys, d_out, dq, dk_dv };
        let (queries, keys) = (head.queries(), head.tokens);
        if 5 * work(&head) <= 7 * share && 2 * keys * problem.padded <= HELD {
            sweeps.push(sweep(0..queries, 0..keys, dq, dk_dv));
        } else {
            sweeps.extend(pieces(keys, 2 * KEYS).map(|keys| sweep(0..queries, keys, None, dk_dv)));
            sweeps.extend(pieces(queries, SHARE).map(|queries| sweep(queries, 0..keys, dq, None)));
        }
    }
    // In order, so that the longest start first.
    sweeps.into_iter().par_bridge().for_each(|sweep| {
        vectorized(
            #[inline(always)]
            || sweep.run(),
        );
    });
}

impl Sweep<'_> {
    #[inline(always)]
    fn run(&self) {
        let (head, problem) = (self.head, self.head.problem);
        let &Problem { dim, padded, scale, .. } = problem;
        let (plain, turned, tile) = (QUERIES * padded, dim * STRIDE, KEYS * STRIDE);
        let sums = if self.dk_dv.is_some() { self.keys.len() * padded } else { 0 };
        let seen = head.seen_by_any(&self.queries);
        let held = Keys::room(problem, seen.len().min(self.keys.len()));
        let lengths = [plain, plain, turned, turned, turned, held, tile, tile, sums, sums];
        with_scratch(
            lengths,
            #[inline(always)]
            |scratch| {
                let [q, d_out, q_turned, d_out_turned, dq, held, weights, d_scores, dk, dv] =
                    scratch;
                dk.fill(0.0);
                dv.fill(0.0);
                let mut held =
                    Keys { head, rows: held, held: 0..0, end: seen.end.min(self.keys.end) };
                for queries in tiles(&self.queries) {
                    let count = queries.len();
                    let mut blocks = head.key_blocks(&queries, &self.keys).peekable();
                    if blocks.peek().is_none() {
                        continue;
                    }
                    let [lse, delta] = self.load(&queries, [q, q_turned], [d_out, d_out_turned]);
                    let ahead =
                        [self.d_out, problem.out, problem.q].map(|x| head.lines(x, queries.end));
                    let mut products = Products { queries: count, ahead };
                    dq.fill(0.0);
                    for keys in blocks {
                        let [k, v] = held.get(&keys);
                        products.run(d_scores, Set, 1.0, v, d_out_turned);
                        products.run(weights, Set, scale, k, q_turned);
                        head.mask(&queries, &keys, weights);
                        for (weights, d_scores) in
                            rows(weights, keys.len()).zip(rows(d_scores, keys.len()))
                        {
                            for query in 0..QUERIES {
                                weights[query] = simd::exp(weights[query] - lse[query]);
                                d_scores[query] = weights[query] * (d_scores[query] - delta[query]);
                            }
                        }
                        if self.dq.is_some() {
                            products.run(dq, Add, scale, k.t(), d_scores);
                        }
                        if self.dk_dv.is_some() {
                            let at = (keys.start - self.keys.start) * padded;
                            let add = |sums: &mut [f32], scale, a: &mut [f32], b: &[f32]| {
                                let out = View::tile(&mut sums[at..], keys.len(), padded, padded);
                                let a = View::tile(a, keys.len(), count, STRIDE).into();
                                InCache { out, a, b, scale, write: Add, ahead: &mut [] }.run();
                            };
                            add(dk, scale, d_scores, q);
                            add(dv, 1.0, weights, d_out);
                        }
                    }
                    if let Some(to) = self.dq {
                        head.store_queries(to, &queries, dq, q);
                    }
                }
                for (to, sums) in self.dk_dv.into_iter().flatten().zip([dk, dv]) {
                    for (key, sums) in self.keys.clone().zip(sums.chunks_exact(padded)) {
                        to.store(head.first_token + key, head.index * dim, &sums[..dim], Set);
                    }
                }
            },
        );
    }

    /// Loads `queries` and their outputs' gradients, each plain and turned. Returns their `lse`, and
    /// each output's dot product with its gradient.
    #[inline(always)]
    fn load(
        &self,
        queries: &Range<usize>,
        [q, q_turned]: [&mut [f32]; 2],
        [d_out, d_out_turned]: [&mut [f32]; 2],
    ) -> [Row; 2] {
        let (head, problem) = (self.head, self.head.problem);
        let [mut lse, mut delta] = [[0.0; QUERIES]; 2];
        head.load_queries(self.d_out, queries, d_out, d_out_turned);
        head.load_queries(problem.out, queries, q, q_turned);
        for (out, d_out) in rows(q_turned, problem.dim).zip(rows(d_out_turned, problem.dim)) {
            for query in 0..QUERIES {
                delta[query] += out[query] * d_out[query];
            }
        }
        head.load_queries(problem.q, queries, q, q_turned);
        for (lse, (token, head)) in lse.iter_mut().zip(head.places(queries)) {
            *lse = problem.lse.get(head, token);
        }
        [lse, delta]
    }
}

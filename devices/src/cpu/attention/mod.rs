//! Attention in tiles of keys by queries, with a running softmax.
//!
//! Vectors run along the queries, so the softmax needs no sum across a vector, and no matmul packs
//! a factor. The query heads that share a key head are stacked, token by token. Tile borders count
//! from the start of each example.

mod backward;
mod cached;
pub(super) mod choice;
mod forward;
pub(super) mod sinks;
pub(super) mod sparse;

use std::ops::Range;

use super::matmul::{Factor, FactorShape, InCache, Kernel, NativeBf16, Right};
use super::pieces;
use super::prefetch::Lines;
use super::simd::LANES;
use super::transpose::transpose;
use super::view::MatrixView;
use crate::Write::{self, Set};
use crate::{AttentionOperands, DType};
pub(super) use backward::backward;
pub(super) use cached::cached;
pub(super) use forward::forward;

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
type PerQuery = [f32; QUERIES];

struct AttentionProblem<'a> {
    out: MatrixView<'a>,
    lse: MatrixView<'a>,
    q: MatrixView<'a>,
    k: MatrixView<'a>,
    v: MatrixView<'a>,
    dim: usize,
    /// `dim` in whole vectors: the stride of scratch that has a row for each query or key.
    padded: usize,
    /// Query heads for each key head.
    group: usize,
    window: usize,
    scale: f32,
    kernel: Kernel,
}

/// One example and one key head. Its keys and stacked queries count from 0.
#[derive(Clone, Copy)]
struct KvHead<'a> {
    problem: &'a AttentionProblem<'a>,
    first_token: usize,
    tokens: usize,
    /// Its keys that come before its first query.
    past: usize,
    index: usize,
}

impl AttentionProblem<'_> {
    fn new(native: Option<NativeBf16>, attention: AttentionOperands) -> Self {
        let AttentionOperands { out, lse, q, k, v, head_dim: dim, scale, window, .. } = attention;
        let [out, lse, q, k, v] = [out, lse, q, k, v].map(MatrixView::from);
        let padded = dim.next_multiple_of(LANES);
        let group = q.cols / k.cols;
        let window = window.unwrap_or(usize::MAX);
        let kernel = native.filter(|_| q.dtype == DType::Bf16).map_or(Kernel::F32, Kernel::Bf16);
        Self { out, lse, q, k, v, dim, padded, group, window, scale, kernel }
    }

    /// The scratch memory for any one packed factor.
    fn packed_len(&self) -> usize {
        let side = self.padded.max(KEYS);
        self.kernel.packed_len(side, side)
    }

    fn past(&self) -> usize {
        self.k.rows - self.q.rows
    }

    fn heads(&self, bounds: MatrixView) -> Vec<KvHead<'_>> {
        let mut heads = Vec::new();
        let mut start = 0;
        while start < self.q.rows {
            let end = bounds.index(start, 1).saturating_sub(self.past());
            assert!(start < end && end <= self.q.rows, "an example's bounds are outside its batch");
            let tokens = end - start;
            let past = if start == 0 { self.past() } else { 0 };
            let head = |index| KvHead { problem: self, first_token: start, tokens, past, index };
            heads.extend((0..self.k.cols / self.dim).map(head));
            start = end;
        }
        heads
    }
}

impl KvHead<'_> {
    fn queries(self) -> usize {
        self.tokens * self.problem.group
    }

    /// The token in the batch, and the query head, of each of `queries`.
    #[inline(always)]
    fn places(self, queries: &Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let group = self.problem.group;
        // Counted up, as a division for each would take longer than copying its row.
        let first = (self.first_token + queries.start / group, queries.start % group);
        let next = move |&(token, member): &(usize, usize)| {
            Some(if member + 1 < group { (token, member + 1) } else { (token + 1, 0) })
        };
        let places = std::iter::successors(Some(first), next).take(queries.len());
        places.map(move |(token, member)| (token, self.index * group + member))
    }

    /// The keys that `query` sees.
    #[inline(always)]
    fn seen(self, query: usize) -> Range<usize> {
        let end = self.past + query / self.problem.group + 1;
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
        let start = seen.start.max(keys.start);
        let end = seen.end.min(keys.end);
        (start / KEYS..end.div_ceil(KEYS))
            .map(move |block| start.max(block * KEYS)..end.min((block + 1) * KEYS))
            .filter(|keys| !keys.is_empty())
    }

    /// The part of `of` that holds the tile of queries from `first`, if there is one.
    fn lines(self, of: MatrixView, first: usize) -> Lines {
        let AttentionProblem { group, dim, .. } = *self.problem;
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
        from: MatrixView,
        queries: &Range<usize>,
        plain: &mut [f32],
        turned: &mut [f32],
    ) {
        let AttentionProblem { dim, padded, .. } = *self.problem;
        if queries.len() < QUERIES || dim < padded {
            plain.fill(0.0);
        }
        for ((token, head), row) in self.places(queries).zip(plain.chunks_exact_mut(padded)) {
            from.load(token, head * dim, &mut row[..dim]);
        }
        transpose(turned, STRIDE, MatrixView::tile(plain, QUERIES, dim, padded));
    }

    /// Writes the columns of `turned` to `queries` of `to`.
    #[inline(always)]
    fn store_queries(
        self,
        to: MatrixView,
        queries: &Range<usize>,
        turned: &mut [f32],
        spare: &mut [f32],
    ) {
        let AttentionProblem { dim, padded, .. } = *self.problem;
        transpose(spare, padded, MatrixView::tile(turned, dim, QUERIES, STRIDE));
        for ((token, head), row) in self.places(queries).zip(spare.chunks_exact(padded)) {
            to.store(token, head * dim, &row[..dim], Set);
        }
    }

    /// Sets to −∞ the scores of keys that a query does not see.
    #[inline(always)]
    fn mask(self, queries: &Range<usize>, keys: &Range<usize>, scores: &mut [f32]) {
        let seen_by_all = self.seen(queries.end - 1).start..self.seen(queries.start).end;
        let AttentionProblem { group, window, .. } = *self.problem;
        let column = |key: usize| {
            let token = key.saturating_sub(self.past);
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
/// The bf16 kernel reads them where they are.
struct KeysAndValues<'a> {
    head: KvHead<'a>,
    rows: &'a mut [f32],
    held: Range<usize>,
    /// The end of those that will be asked for.
    end: usize,
}

impl<'a> KeysAndValues<'a> {
    fn stride(problem: &AttentionProblem) -> usize {
        2 * problem.padded + LANES
    }

    /// The scratch for `count` keys, or for as many as may be held.
    fn room(problem: &AttentionProblem, count: usize) -> usize {
        match problem.kernel {
            Kernel::F32 => {
                count.min(HELD / Self::stride(problem)).max(KEYS) * Self::stride(problem)
            }
            Kernel::Bf16(_) => 0,
        }
    }

    /// Loads them, and those that follow as far as there is room, unless they are held.
    #[inline(always)]
    fn get(&mut self, keys: &Range<usize>) -> KeyValue<Factor<'_>> {
        let head = self.head;
        let stride = Self::stride(self.head.problem);
        let &AttentionProblem { k, v, dim, padded, .. } = head.problem;
        let first = head.first_token + head.problem.past() - head.past;
        if let Kernel::Bf16(_) = head.problem.kernel {
            let cols = head.index * dim..(head.index + 1) * dim;
            let rows = first + keys.start..first + keys.end;
            return KeyValue {
                k: k.part(rows.clone(), cols.clone()).into(),
                v: v.part(rows, cols).into(),
            };
        }
        if keys.start < self.held.start || keys.end > self.held.end {
            self.held = keys.start..self.end.min(keys.start + self.rows.len() / stride);
            for (key, row) in self.held.clone().zip(self.rows.chunks_exact_mut(stride)) {
                k.load(first + key, head.index * dim, &mut row[..dim]);
                v.load(first + key, head.index * dim, &mut row[padded..][..dim]);
            }
        }
        let rows = &mut self.rows[(keys.start - self.held.start) * stride..];
        let both = MatrixView::tile(rows, keys.len(), padded + dim, stride);
        KeyValue {
            k: both.part(0..keys.len(), 0..dim).into(),
            v: both.part(0..keys.len(), padded..padded + dim).into(),
        }
    }
}

/// Keys and values, or their gradients.
#[derive(Clone, Copy)]
struct KeyValue<T> {
    k: T,
    v: T,
}

/// The columns of the tiles of `queries`, which start on a border.
fn tiles(queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let start = queries.start;
    pieces(queries.len(), QUERIES).map(move |tile| start + tile.start..start + tile.end)
}

/// The first `count` rows of a tile.
#[inline(always)]
fn rows(tile: &mut [f32], count: usize) -> impl Iterator<Item = &mut PerQuery> {
    let rows = &mut tile.as_chunks_mut::<STRIDE>().0[..count];
    rows.iter_mut().map(|row| row.first_chunk_mut().expect("a stride holds a row"))
}

/// Runs the matmuls of one tile of queries, and fetches what comes next under them.
struct TileMatmuls<'a, const N: usize> {
    kernel: Kernel,
    /// Where a left factor is packed.
    left: &'a mut [f32],
    queries: usize,
    ahead: [Lines; N],
}

impl<const N: usize> TileMatmuls<'_, N> {
    /// The first `depth` rows of a tile, as a right factor.
    #[inline(always)]
    fn right<'a>(&self, tile: &'a [f32], depth: usize, packed: &'a mut [f32]) -> Right<'a> {
        let cols = self.queries.next_multiple_of(LANES);
        self.kernel.right(tile, FactorShape { depth, cols, stride: STRIDE }, packed)
    }

    /// `out (+)= scale · a · b`, where `out` and `b` have a column for each query.
    fn run(&mut self, out: &mut [f32], write: Write, scale: f32, a: Factor, b: Right) {
        let out = MatrixView::tile(out, a.rows(), self.queries.next_multiple_of(LANES), STRIDE);
        InCache { out, a, scale, write, ahead: &mut self.ahead }.run(b, self.left);
    }
}

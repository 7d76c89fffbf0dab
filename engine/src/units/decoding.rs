//! What a unit keeps of each text while it is generated.

use std::ops::Range;

use rpipe_devices::{ALIGN, BumpAllocator, DType, Matrix, Op, Region};

use crate::batch::{Decoded, TextPiece};
use crate::error::Result;
use crate::pass::Ops;

/// The most tokens of a prompt that are read at once. It is fixed, so no budget changes a result.
pub(crate) const PREFILL_CHUNK: usize = 256;
/// The most texts in a step. Where sums follow shapes, every step is padded to so many.
pub(crate) const STEP_ROWS: usize = 64;

/// How many texts a group's caches have room for, and how many tokens of each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheShape {
    pub slots: usize,
    pub capacity: usize,
    /// The further rows that padding writes to.
    pub padding: usize,
}

/// One unit's caches of one group of texts.
#[derive(Clone, Copy)]
pub(crate) struct UnitCaches {
    /// Each slot's rows, and then the padding's.
    pub kv: Matrix,
    states: Region,
    shape: CacheShape,
}

/// What a unit has besides its input.
#[derive(Clone, Copy)]
pub(crate) struct Decoding<'a> {
    pub batch: &'a Decoded,
    pub caches: UnitCaches,
    /// f32 `[tokens, vocabulary]`, for the LM head.
    pub logits: Matrix,
}

/// One text of a micro-batch.
#[derive(Clone)]
pub(crate) struct DecodedText {
    /// Its rows of the micro-batch.
    pub rows: Range<usize>,
    /// `[all tokens so far, cache width]`. The unit fills the rows of the newest.
    pub cache: Matrix,
    /// The unit's state, which holds nothing before the first tokens.
    pub state: Region,
    /// The most tokens that the text may reach.
    pub capacity: usize,
}

impl UnitCaches {
    /// For a unit that keeps `width` values of each token, and `state_bytes` of each text.
    pub fn allocate(
        allocator: &mut BumpAllocator,
        shape: CacheShape,
        (width, dtype): (usize, DType),
        state_bytes: usize,
    ) -> Self {
        let kv = allocator.matrix(shape.slots * shape.capacity + shape.padding, width, dtype);
        let states = allocator.region(shape.slots * state_bytes.next_multiple_of(ALIGN));
        Self { kv, states, shape }
    }

    fn cache(self, slot: usize, tokens: usize) -> Matrix {
        let first = slot * self.shape.capacity;
        self.kv.row_range(first..first + tokens)
    }

    fn state(self, slot: usize) -> Region {
        let bytes = self.states.bytes() / self.shape.slots;
        self.states.slice(slot * bytes..(slot + 1) * bytes)
    }
}

impl Decoding<'_> {
    pub fn texts(self) -> impl Iterator<Item = DecodedText> {
        self.batch.pieces.iter().scan(0, move |end, piece| {
            let start = *end;
            *end += piece.positions().len();
            Some(DecodedText {
                rows: start..*end,
                cache: self.caches.cache(piece.slot, piece.ids.len()),
                state: self.caches.state(piece.slot),
                capacity: self.caches.shape.capacity,
            })
        })
    }

    /// Zeroes the padding's rows of a matrix that is written text by text.
    pub fn clear_padding(self, ops: &mut Ops, matrix: Matrix) -> Result<()> {
        let padding = self.batch.pieces.len()..self.batch.cache_rows.len();
        if padding.is_empty() {
            Ok(())
        } else {
            ops.run(Op::Zero { out: matrix.row_range(padding) })
        }
    }

    /// Copies the caches of each prompt that has ended to the other texts that start with it.
    pub fn fork(self, ops: &mut Ops) -> Result<()> {
        const WORDS: usize = ALIGN / size_of::<f32>();
        let caches = self.caches;
        let words = |state: Region| state.matrix(state.bytes() / ALIGN, WORDS, DType::F32);
        for TextPiece { slot, ids, forks, .. } in &self.batch.pieces {
            for &fork in forks {
                let kv = [fork, *slot].map(|slot| caches.cache(slot, ids.len()));
                let state = [fork, *slot].map(|slot| words(caches.state(slot)));
                for [out, x] in [kv, state].into_iter().filter(|[it, _]| it.rows() * it.cols() > 0)
                {
                    ops.run(Op::Copy { out, x })?;
                }
            }
        }
        Ok(())
    }
}

impl DecodedText {
    /// Its rows of a matrix that has one for each token.
    pub fn of(&self, matrix: Matrix) -> Matrix {
        matrix.row_range(self.rows.clone())
    }

    /// The positions of its newest tokens.
    pub fn newest(&self) -> Range<usize> {
        self.cache.rows() - self.rows.len()..self.cache.rows()
    }

    /// Whether those are its first.
    pub fn is_new(&self) -> bool {
        self.newest().start == 0
    }
}

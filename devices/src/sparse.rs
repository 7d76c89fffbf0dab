//! Block-sparse attention's choice of keys.

use crate::Matrix;

/// The keys in a block. Blocks count from the start of each example.
pub const KEY_BLOCK: usize = 4;

/// Chooses the blocks that some consecutive queries of one example see: the `count` whole blocks up to
/// each with the highest `Σ relu(score)` over the heads, of equal ones the first, and its own unfinished one.
#[derive(Clone, Copy, Debug)]
pub struct ChooseBlocks {
    /// u32 `[queries, words]`, with a bit for each block, from the lowest bit of the first word on.
    pub chosen: Matrix,
    /// f32 `[queries · heads, whole blocks up to the last query]`, query by query. They are spoilt.
    pub scores: Matrix,
    /// The first query's position in its example.
    pub first_position: usize,
    /// How many whole blocks a query sees at most.
    pub count: usize,
}

impl ChooseBlocks {
    /// The keys that one word of `chosen` stands for.
    pub const KEYS_IN_WORD: usize = KEY_BLOCK * u32::BITS as usize;

    pub(crate) fn heads(&self) -> usize {
        self.scores.rows / self.chosen.rows.max(1)
    }
}

//! The rows of an operand, in runs whose borders only the device knows.

use crate::Matrix;

/// Runs of rows that each have weights of their own, such as the tokens of each expert.
#[derive(Clone, Copy, Debug)]
pub struct RowGroups {
    /// u32 `[1, groups + 1]`, rising. Group `g` has the rows from `offsets[g]` up to the next offset.
    pub offsets: Matrix,
    /// The number of the operands' first row.
    pub first: usize,
    /// How many rows the operands have. A group's other rows are left out.
    pub rows: usize,
}

impl RowGroups {
    /// How many there are.
    pub fn count(self) -> usize {
        self.offsets.cols.saturating_sub(1)
    }

    /// Some of them.
    pub fn range(self, groups: std::ops::Range<usize>) -> Self {
        Self { offsets: self.offsets.col_range(groups.start..groups.end + 1), ..self }
    }
}

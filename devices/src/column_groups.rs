//! Operations on rows that are cut into equal groups of columns, such as several residual streams.

use crate::{DType, Matrix, MemoryOwner, Write};

/// An operation on groups of columns. `x[r][g]` is group `g` of row `r`, and all operands have one type.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum GroupOp {
    /// `out[r][g] (+)= factors[r][g] · x[r][g]`, with one factor for each group. One row of `factors`
    /// may serve all rows, and one group of `x` all groups. `x` may be `out`.
    Multiply { out: Matrix, x: Matrix, factors: Matrix, write: Write },
    /// `out[r][g] = a[r][g] · b[r][g]`, a dot product. One group of `b` may serve all groups.
    Dots { out: Matrix, a: Matrix, b: Matrix },
    /// `out[r] = Σ factors[r][g] · x[r][g]`, over the groups. With no `factors`, each is 1.
    Sum { out: Matrix, x: Matrix, factors: Option<Matrix> },
    /// `out[r] =` the mean over the groups of `sigmoid(gates[r][g]) · x[r][g]`, element by element.
    GatedMean { out: Matrix, x: Matrix, gates: Matrix },
    /// Writes `dx`, and replaces `gates` with their gradient, given that of [`GroupOp::GatedMean`]'s output.
    GatedMeanBackward { dx: Matrix, x: Matrix, gates: Matrix, dy: Matrix },
}

impl GroupOp {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Multiply { .. } => "multiply_groups",
            Self::Dots { .. } => "group_dots",
            Self::Sum { .. } => "sum_groups",
            Self::GatedMean { .. } => "gated_mean",
            Self::GatedMeanBackward { .. } => "gated_mean_backward",
        }
    }

    /// The operand that has every group.
    pub(crate) fn widest(&self) -> Matrix {
        match *self {
            Self::Multiply { out: all, .. }
            | Self::Dots { a: all, .. }
            | Self::Sum { x: all, .. }
            | Self::GatedMean { x: all, .. }
            | Self::GatedMeanBackward { x: all, .. } => all,
        }
    }

    /// Whether its operands fit together, on the device of `owner`.
    pub(crate) fn fits(&self, owner: MemoryOwner) -> bool {
        let all = self.widest();
        let is = |it: Matrix, rows, cols| {
            (it.owner, it.dtype, it.rows, it.cols) == (owner, all.dtype, rows, cols)
        };
        let is_whole = |it: Matrix| is(it, all.rows, all.cols);
        let divides = |it: Matrix, rows| {
            it.cols > 0 && all.cols.is_multiple_of(it.cols) && is(it, rows, it.cols)
        };
        let serves =
            |it: Matrix, groups: usize| is_whole(it) || is(it, all.rows, all.cols / groups);
        let fits = match *self {
            Self::Multiply { x, factors, .. } => {
                (divides(factors, all.rows) || divides(factors, 1)) && serves(x, factors.cols)
            }
            Self::Dots { out, b, .. } => divides(out, all.rows) && serves(b, out.cols),
            Self::Sum { out, factors, .. } => {
                divides(out, all.rows)
                    && factors.is_none_or(|it| is(it, all.rows, all.cols / out.cols))
            }
            Self::GatedMean { out, gates, .. } => divides(out, all.rows) && is_whole(gates),
            Self::GatedMeanBackward { dx, gates, dy, .. } => {
                divides(dy, all.rows) && is_whole(gates) && is_whole(dx)
            }
        };
        fits && is_whole(all) && matches!(all.dtype, DType::F32 | DType::Bf16 | DType::F16)
    }
}

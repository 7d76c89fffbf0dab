//! The operands of a mixture's operations. Its tokens are sorted by expert on the device, and only the
//! device knows how many each expert has, so the host never waits.

use crate::{GateActivation, Matrix, RowGroups, Stack, Sums, Write};

/// In a table of indices, a place that holds none.
pub const NO_INDEX: u32 = u32::MAX;

/// A stable counting sort of the choices that `weights` has: the first `most` of each token's that are
/// not zero. All tables are u32.
#[derive(Clone, Copy, Debug)]
pub struct SortChoices {
    /// `[tokens, experts]`.
    pub weights: Matrix,
    /// `[tokens · most, 2]`: each choice's token and expert, by expert and then by token, and after those
    /// [`NO_INDEX`].
    pub pairs: Matrix,
    /// `[tokens, most]`: each token's rows of `pairs`, and then [`NO_INDEX`].
    pub slots: Matrix,
    /// `[1, experts + 1]`: where each expert's rows of `pairs` start, and where the last one's end.
    pub offsets: Matrix,
    /// Scratch, shaped as `slots`.
    pub picks: Matrix,
}

/// For each group's rows, `out (+)= scale · a · b + bias`, with f32 sums. Other rows are left alone.
#[derive(Clone, Copy, Debug)]
pub struct GroupedMatMul {
    /// `[rows, cols]`.
    pub out: Matrix,
    /// `[rows, depth]`.
    pub a: Matrix,
    /// `[depth, cols]` for each group, or its transpose.
    pub b: Stack,
    /// Whether `b` holds the transposes.
    pub is_b_transposed: bool,
    /// `[1, cols]` for each group.
    pub bias: Option<Stack>,
    /// What the product is multiplied by.
    pub scale: f32,
    /// Whether `out` is added to.
    pub write: Write,
    /// Whose rows are whose.
    pub groups: RowGroups,
    /// [`Sums::F32`] or [`Sums::FewRows`].
    pub sums: Sums,
}

/// The activation `g · sigmoid(slope · g) · (u + 1)`, where `g` is the even columns, at most `limit`,
/// and `u` the odd ones, within `±limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the formula names them")]
#[repr(C)]
pub struct Clamp {
    pub limit: f32,
    pub slope: f32,
}

/// What an expert does to its gates and ups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpertActivation {
    /// `silu(g) · u`, of the first half of the columns and the second.
    Silu,
    /// The same with [`GateActivation::GeluTanh`].
    GeluTanh,
    /// See [`Clamp`].
    Clamped(Clamp),
}

impl ExpertActivation {
    /// That of an MLP of the same kind.
    pub fn of_gate(self) -> GateActivation {
        if self == Self::GeluTanh { GateActivation::GeluTanh } else { GateActivation::Silu }
    }

    /// Its clamp, if it has one.
    pub fn clamp(self) -> Option<Clamp> {
        if let Self::Clamped(clamp) = self { Some(clamp) } else { None }
    }
}

/// An expert's gated activation, times its routing weight. A row whose pair is [`NO_INDEX`] is left alone.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGlu {
    /// `[rows, 2 · inner]`.
    pub gate_up: Matrix,
    /// What is made of them.
    pub activation: ExpertActivation,
    /// `[tokens, experts]`.
    pub weights: Matrix,
    /// What each of those is multiplied by.
    pub scale: f32,
    /// `[rows, 2]`, from [`SortChoices`].
    pub pairs: Matrix,
}

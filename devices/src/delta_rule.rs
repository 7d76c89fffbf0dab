//! The operands of the gated delta rule, which is the linear attention of Gated DeltaNet.

use std::ops::Range;

use crate::Matrix;

/// The tokens of an example that are taken at once.
pub const DELTA_CHUNK: usize = 64;

/// The gated delta rule over examples laid end to end.
///
/// Each value head has a state `S`, `[key_dim, value_dim]`, which is zero at an example's start.
/// With `β = sigmoid(b)` and `g = −exp(a_log) · softplus(a + dt_bias)`, each token does
/// `S ← exp(g) · S`, then `S ← S + k · β(v − Sᵀk)ᵀ`, and gives `out = scale · Sᵀq`. Value head `h`
/// uses query and key head `h / (heads / key_heads)`.
///
/// It is computed in chunks of [`DELTA_CHUNK`] tokens, counted from each example's start. In one
/// chunk, let `e[i]` be the decay from its start to token `i`, `Γ[i][j]` that from `j` to `i` (zero
/// where `j > i`), and `f[j]` that from `j` to its end:
///
/// ```text
/// A = β ⊙ Γ ⊙ K·Kᵀ, below the diagonal     T = (I + A)⁻¹
/// R = β ⊙ (V − e ⊙ K·S)                    U = T·R
/// O = scale · (e ⊙ Q·S + (Γ ⊙ Q·Kᵀ)·U)     S ← e[last] · S + (f ⊙ K)ᵀ·U
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleOperands {
    /// `[tokens, heads · value_dim]`.
    pub out: Matrix,
    /// `[tokens, key_heads · key_dim]`.
    pub q: Matrix,
    /// As `q`. No key is longer than 1.
    pub k: Matrix,
    /// As `out`.
    pub v: Matrix,
    /// `[tokens, heads]`.
    pub a: Matrix,
    /// As `a`.
    pub b: Matrix,
    /// `[1, heads]`.
    pub a_log: Matrix,
    /// As `a_log`.
    pub dt_bias: Matrix,
    /// Written for the backward pass: each token's row of `T`, `[tokens, heads · DELTA_CHUNK]`.
    pub inverses: Matrix,
    /// Likewise `U`, shaped as `out`.
    pub updates: Matrix,
    /// Likewise `Sᵀ` before each chunk but an example's first, in the slot
    /// [`DeltaRuleOperands::state_slot`]: `[state_slots · heads · value_dim, key_dim]`.
    pub states: Matrix,
    /// f32 `[heads · value_dim, key_dim]`, while text is generated. All tokens are then one example,
    /// which goes on from this `Sᵀ`, and leaves its last there.
    pub carried: Option<Matrix>,
    /// u32 `[tokens, 2]`: the start and the end (exclusive) of each token's example.
    pub bounds: Matrix,
    /// What the output is multiplied by.
    pub scale: f32,
}

/// The gradients of the gated delta rule. `a` and `b` are replaced with their own.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleGradients {
    /// Given.
    pub d_out: Matrix,
    /// Written.
    pub dq: Matrix,
    /// Written.
    pub dk: Matrix,
    /// Written.
    pub dv: Matrix,
    /// Written: each token's part of the gradient of `a_log`, `[tokens, heads]`.
    pub d_a_log: Matrix,
    /// Scratch, shaped as `states`.
    pub d_states: Matrix,
    /// Scratch, `[tokens, 2 · (heads − key_heads) · key_dim]`.
    pub shares: Matrix,
}

impl DeltaRuleOperands {
    /// How many states so many tokens may need.
    pub fn state_slots(tokens: usize) -> usize {
        tokens.saturating_sub(1) / DELTA_CHUNK
    }

    /// That of a chunk which begins at `token`, inside an example. No two such chunks begin less than
    /// a chunk apart, so each has its own.
    pub fn state_slot(token: usize) -> usize {
        token / DELTA_CHUNK - 1
    }

    /// For some of its `tokens` alone, which go on from the `carried` state.
    pub fn continuing(self, tokens: Range<usize>, carried: Matrix) -> Self {
        let own = |matrix: Matrix| matrix.row_range(tokens.clone());
        Self {
            out: own(self.out),
            q: own(self.q),
            k: own(self.k),
            v: own(self.v),
            a: own(self.a),
            b: own(self.b),
            inverses: own(self.inverses),
            updates: own(self.updates),
            states: self.states.row_range(0..Self::state_slots(tokens.len()) * self.v.cols),
            carried: Some(carried),
            bounds: own(self.bounds),
            ..self
        }
    }

    pub(crate) fn heads(&self) -> usize {
        self.a.cols
    }

    pub(crate) fn key_dim(&self) -> usize {
        self.states.cols
    }

    pub(crate) fn value_dim(&self) -> usize {
        self.v.cols / self.heads()
    }

    /// The value heads that share one query and key head.
    pub(crate) fn group_heads(&self) -> usize {
        self.heads() * self.key_dim() / self.k.cols
    }
}

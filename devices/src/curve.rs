//! The functions of one value that make gates.

/// What [`crate::Op::Glu`] does to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateActivation {
    /// `x · sigmoid(x)`, as in SwiGLU.
    Silu,
    /// GELU's tanh approximation, which is `x · sigmoid(linear · x + cubic · x³)`.
    GeluTanh,
    /// `sigmoid(x)`.
    Sigmoid,
}

impl GateActivation {
    pub(crate) const GELU_LINEAR: f32 = 1.595_769_2;
    pub(crate) const GELU_CUBIC: f32 = 0.044_715 * Self::GELU_LINEAR;
}

/// `outer · function(inner · x)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the formula names them")]
#[repr(C)]
pub struct GateCurve {
    pub function: GateFunction,
    pub inner: f32,
    pub outer: f32,
}

/// The middle of a [`GateCurve`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum GateFunction {
    /// `x · sigmoid(x)`.
    Silu,
    /// `sigmoid(x)`.
    Sigmoid,
    /// `sigmoid(sign(x) · √max(|x|, 10⁻⁶))`.
    SigmoidOfRoot,
    /// `1 / √x` above 0, and otherwise 0. No gradient passes through it.
    InverseRoot,
}

impl GateFunction {
    pub(crate) const LEAST_UNDER_ROOT: f32 = 1e-6;
}

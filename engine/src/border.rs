//! What crosses the borders between units: the residual stream, and any tensors that a unit carries to
//! later ones. Going back, each one's place holds its gradient.

use std::ops::{Index, Range};

use rpipe_devices::{DType, Matrix, Region};

use crate::arch::Embedding;

/// A tensor beside the residual stream, with a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Carried {
    /// For each loss token, the running figures of its softmax over the LM head's tiles. They are f32,
    /// whatever the model's type. Going back, they are those of the whole vocabulary.
    Softmax,
    /// Several residual streams, side by side. The usual one then holds a sublayer's input or output.
    Streams,
    /// What that output is to be multiplied by, for each stream.
    StreamGates,
    /// The normed input of a layer's experts.
    ExpertInput,
    /// Each expert's weight, which is zero where it is not chosen.
    RoutingWeights,
    /// The sum of the experts' outputs, if that does not go straight into the residual stream.
    ExpertOutput,
    /// Each token's rows of a table, which the host looks up.
    TableRows,
    /// The keys and the values that later layers with a sliding window reuse, and those for the others.
    SlidingKv,
    FullKv,
}

impl Carried {
    /// In the order in which they follow the residual stream.
    const ALL: [Self; 9] = [
        Self::Softmax,
        Self::Streams,
        Self::StreamGates,
        Self::ExpertInput,
        Self::RoutingWeights,
        Self::ExpertOutput,
        Self::TableRows,
        Self::SlidingKv,
        Self::FullKv,
    ];
}

/// A carried tensor that a unit takes or gives. It passes through every unit between the two.
#[derive(Clone, Debug)]
pub(crate) struct Crossing {
    pub tensor: Carried,
    pub width: usize,
    /// The table that the host fills it from, which is the same for all units that name one.
    pub table: Option<TokenTable>,
}

/// A tensor with a row for each token of the vocabulary.
#[derive(Clone, Debug)]
pub(crate) struct TokenTable {
    pub name: String,
    pub settings: Embedding,
}

impl Crossing {
    pub fn new(tensor: Carried, width: usize) -> Self {
        Self { tensor, width, table: None }
    }
}

/// The columns of each tensor that crosses any of a model's borders.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ActivationLayout {
    residual: usize,
    carried: [usize; Carried::ALL.len()],
}

/// The carried tensors of a micro-batch. Those that no unit takes have no columns.
#[derive(Clone, Copy)]
pub(crate) struct Carry([Matrix; Carried::ALL.len()]);

impl ActivationLayout {
    pub fn new(residual: usize, crossings: impl IntoIterator<Item = Crossing>) -> Self {
        let mut carried = [0; Carried::ALL.len()];
        for Crossing { tensor, width, .. } in crossings {
            carried[tensor as usize] = width.max(carried[tensor as usize]);
        }
        Self { residual, carried }
    }

    /// The values of each token, in all.
    pub fn width(self) -> usize {
        self.residual + self.carried.iter().sum::<usize>()
    }

    /// How many of those, from the first on, must reach a unit that takes these `crossings`.
    pub fn width_of(self, crossings: &[Crossing]) -> usize {
        let reach = crossings.iter().map(|it| it.tensor as usize + 1).max().unwrap_or(0);
        self.residual + self.carried[..reach].iter().sum::<usize>()
    }

    /// How many of those come before a carried tensor's.
    pub fn start_of(self, tensor: Carried) -> usize {
        self.residual + self.carried[..tensor as usize].iter().sum::<usize>()
    }

    /// The bytes that a carried tensor has among those of so many tokens.
    pub fn place(self, tensor: Carried, tokens: usize, dtype: DType) -> Range<usize> {
        let start = self.start_of(tensor);
        let bytes = |columns| tokens * columns * dtype.size();
        bytes(start)..bytes(start + self.carried[tensor as usize])
    }

    /// The residual stream and the carry, one after another in `region`.
    pub fn view(self, region: Region, dtype: DType, tokens: usize) -> (Matrix, Carry) {
        let mut start = 0;
        let mut next = |width: usize, own: DType| {
            let cols = width * dtype.size() / own.size();
            let matrix = region.slice(start..region.bytes()).matrix(tokens, cols, own);
            start += tokens * width * dtype.size();
            matrix
        };
        let residual = next(self.residual, dtype);
        let carried = Carried::ALL.map(|tensor| match (tensor, self.carried[tensor as usize]) {
            (Carried::Softmax, width @ 1..) => next(width, DType::F32),
            (_, width) => next(width, dtype),
        });
        (residual, Carry(carried))
    }
}

impl Index<Carried> for Carry {
    type Output = Matrix;

    fn index(&self, tensor: Carried) -> &Matrix {
        &self.0[tensor as usize]
    }
}

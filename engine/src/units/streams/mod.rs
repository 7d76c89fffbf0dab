//! Gated residual streams. They travel in the carry, while the usual stream holds a sublayer's input and
//! then its output. The next unit of this module adds that output to them.

mod inflow;
mod mix;
mod ngrams;

pub(crate) use self::inflow::Inflow;
pub(crate) use self::mix::StreamMix;
pub(crate) use self::ngrams::NgramEmbedding;

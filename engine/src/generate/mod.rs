//! Generating text on one device. `homes` decides where each unit's weights wait, `decoder` runs the
//! units over a cache of keys and values, and `sampler` picks a token from the logits.

mod decoder;
mod homes;
mod sampler;

pub use decoder::Decoder;
pub use homes::Budgets;
pub use sampler::{Sampler, Sampling};

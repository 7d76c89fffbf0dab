//! Your own [`burn`] modules, with rpipe's workers, offload, Adam and checkpoints.
//!
#![doc = include_str!("../../docs/layers.md")]

mod batch;
mod sequence;
mod settings;
mod trainer;

pub use batch::Batch;
pub use sequence::{Model, Sequence};
pub use settings::Settings;
pub use trainer::{Evaluation, Trainer};

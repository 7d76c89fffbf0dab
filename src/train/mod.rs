//! The trainer: its steps, losses of your own, evaluation and generation.

pub mod evaluation;
pub mod generation;
pub mod loss;
pub mod trainer;

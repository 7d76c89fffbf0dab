//! Training through the pipeline, on a small model with random weights.

mod determinism;
mod faults;
mod gradients;
mod less_work;
mod planning;
mod support;
mod tiers;

//! Training through the pipeline, on a small model with random weights.

mod determinism;
mod evaluation;
mod faults;
mod gradients;
mod less_work;
mod planning;
mod resume;
mod support;
mod tiers;
mod watchdog;

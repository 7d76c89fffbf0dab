//! Fitting a job to a machine: costs, calibration, the execution plan, and why a job does not fit.

pub mod advice;
pub mod caches;
pub mod calibrate;
pub mod costs;
pub mod decoding;
pub mod execution_plan;
pub mod fit;
pub mod hardware;
pub mod placement;
pub mod probe;
pub mod refusal;
mod rehearsal;
pub mod shape;
pub mod traffic;

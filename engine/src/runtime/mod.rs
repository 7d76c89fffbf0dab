//! Running a plan: the trainer, its executor, the host's state, the watchdog, and decoding.

pub mod executor;
pub mod generate;
pub mod lanes;
pub mod log;
#[cfg(test)]
mod lookup_tests;
pub mod loss;
pub mod loss_scale;
pub mod resume;
pub mod settings;
pub mod state;
pub mod step;
pub mod trace;
pub mod trainer;
pub mod watch;

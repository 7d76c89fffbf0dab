//! Models as chains of units, checkpoints in and out, workers, and the training step.
//!
//! A [`Model`] is built from a [`Architecture`] and a [`Lora`]. [`ExecutionPlan::new`] fits it to the
//! workers before any weight is read, and [`ExecutionPlan::calibrate`] times them to fit it better. A [`Trainer`] then gives the [`Weights`] their locations in RAM
//! or on disk, and turns each [`Trainer::forward_backward`] and [`Trainer::step`] into a plan, which the
//! executor's threads run while the caller goes on. [`Trainer::checkpoint`] writes what a [`Resume`]
//! reads, and a [`Watchdog`] says what a stalled run waits for. A [`Decoder`] generates text on the same executor.
//!
//! Invariants:
//! - Model maths is written once, over device operations; nothing here knows which device it has.
//! - All device memory, pinned memory and scratch space is taken in [`Trainer::new`].
//! - With the micro-batches and rounds fixed, workers, budgets, tiers and timing change no byte.
//! - Only a step's update changes the state, so passes can be abandoned at any moment.
//! - Every task ends, if only by failing, so a wait never hangs.

mod adapters;
mod arch;
mod batch;
mod border;
mod error;
mod families;
mod gguf;
#[cfg(feature = "burn")]
pub mod layers;
mod model;
mod pass;
mod planning;
mod runtime;
mod tensors;
mod units;
mod weights;

pub use adapters::files::{Adapter, Base};
pub use adapters::lora::{Lora, Method, Tables, TargetModules, TokenRows};
pub use arch::Architecture;
pub use batch::Example;
pub use error::{Error, Result};
pub use error::{human_budget, human_bytes};
pub use gguf::format::{GgufMetadata, GgufType, GgufValue};
pub use model::Model;
pub use model::checks::RESUME_AS_SAVED;
pub use model::gguf::GgufExport;
pub use model::loaded::LoadedModel;
pub use model::merge::Merge;
pub use planning::advice::Change;
pub use planning::decoding::Budgets;
pub use planning::execution_plan::ExecutionPlan;
pub use planning::hardware::{
    Hardware, Passes, Placement, Rates, Storage, WorkerRates, WorkerSpec,
};
pub use planning::shape::{Rollouts, StepShape};
pub use planning::traffic::Traffic;
pub use rpipe_devices::{DType, Packing, Precision};
pub use rpipe_offload::{AdamW, DiskOptions, Moments, Notice};
pub use rpipe_schedules::{
    Assignment, Cause, Clipping, Forecast, HostRates, Layout, Prefetch, StateClass, UpdateMode,
    Updates,
};
pub use runtime::generate::decoder::{Decoder, NextToken};
pub use runtime::generate::sampler::{Pick, Picker, Sampler, Sampling, Stopping};
pub use runtime::loss::{CustomLoss, GroupLoss};
pub use runtime::loss_scale::BEYOND_F16;
pub use runtime::resume::{RECORD, Resume};
pub use runtime::settings::{Start, TrainerSettings};
pub use runtime::step::{Score, StepHandle, StepReport};
pub use runtime::trace::{Trace, describe_shares};
pub use runtime::trainer::{FailureReport, Trainer};
pub use runtime::watch::stalls::Watchdog;
pub use weights::checkpoint::{Checkpoint, Coverage};
pub use weights::folder::{CHECKSUMS, Folder, Unusable, sealed_files};
pub use weights::given::Given;
pub use weights::source::Weights;
pub use weights::untrained::is_untrained;

//! Costs in, plan out. This crate knows no tensors, threads or I/O.
//!
//! A [`Planner`] cuts a chain of units into stages, sizes every buffer, and gives each a location on a
//! worker, in RAM or on disk: that is a [`Layout`]. A [`Dispatcher`] then assigns each step's stages
//! to the workers, as a [`TaskGraph`]: a printable list of tasks. A [`Validator`] replays plans on
//! symbols, and refuses one that would compute anything else. A [`SimulatedRun`] plays them against a
//! clock, and gives the same kind of [`Timeline`] as a real run does. A step of decoding is a plan too, on a
//! trainer's layout or on [`Layout::for_decoding`].
//!
//! Invariants:
//! - A lane runs its tasks in order, and a task waits only for earlier tasks, so none can deadlock.
//! - A task touches only the spans that [`Action::accesses`] lists. Dependencies follow from those
//!   lists by one rule, across steps as within them: nothing else keeps a slot from being reused.
//! - Gradients sum by micro-batch within a round and then by round, whatever the layout.

mod amounts;
mod arena;
mod buffers;
mod costs;
mod decoding;
mod dispatch;
mod hazards;
mod layout;
mod machine;
mod partition;
mod placement;
mod planner;
mod simulate;
mod task_graph;
mod tiers;
mod timeline;
mod updates;
mod validate;
mod window;

pub use amounts::{DiskBytes, PerDirection, TierBytes};
pub use buffers::{Buffer, Chunk, DeviceBuffer, HostSlot, Ring, Span};
pub use costs::{
    Block, Borders, Costs, DecodingRoom, HostTables, Owner, Payload, PerWeightKind, Stored,
    TiedTable, UnitCost, WeightKind,
};
pub use dispatch::{DecodingRound, Dispatcher, Prefetch, QUEUED_SECONDS};
pub use layout::Layout;
pub use machine::{Host, HostRates, Machine, Spill, Worker};
pub use partition::{Assignment, Partition};
pub use planner::{Planner, Timing, TooSmall, Workload};
pub use simulate::{Baseline, Forecast, LayerTimes, ScheduleResult, SimulatedRun};
pub use task_graph::{
    Access, Action, Lane, Logits, Pass, Purpose, Route, StreamKind, Task, TaskGraph, TaskId, Work,
};
pub use tiers::{CHUNK_GRAIN, SECTOR, StateClass};
pub use timeline::{Cause, Timed, Timeline};
pub use updates::{Clipping, UpdateMode, Updates};
pub use validate::{Invalid, Validator};

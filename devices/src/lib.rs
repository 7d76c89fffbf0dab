//! Memory, streams, events and operations, and the back ends that provide them.
//!
//! A [`Device`] hands out [`Region`]s of its memory and [`Stream`]s. A stream runs copies and
//! [`Op`]s in order, later than they are asked for; an [`StreamEvent`] orders one stream after another.
//! Host memory that copies touch is a [`HostBuffer`] in a [`HostArena`], at best pinned.
//!
//! Invariants:
//! - Device memory lives as long as the device or any of its streams, and a stream refuses the
//!   memory of another device, so no view can dangle.
//! - Ordering is the caller's job: work on two streams that touches the same bytes needs an event.
//! - An operation's result depends on its operands alone, never on threads, timing or addresses.
//! - Arithmetic is in f32, unless a matmul allows less. Values are rounded to their storage type
//!   once, when an operation ends.

pub mod cache;
pub mod check;
mod column_groups;
pub mod cpu;
pub mod cuda;
mod curve;
mod delta_rule;
mod device;
mod error;
mod experts;
pub mod fp8;
mod host;
mod host_memory;
pub mod int8;
mod memory;
mod numa;
mod op;
mod packing;
mod pci;
mod precision;
mod ram;
pub mod random;
mod row_groups;
mod shapes;
mod sparse;
pub mod speed;
mod sums;
#[cfg(feature = "burn")]
mod tensors;
mod threaded;
mod vectorized;
#[cfg(feature = "vulkan")]
pub mod vulkan;

pub use column_groups::GroupOp;
pub use curve::{GateActivation, GateCurve, GateFunction};
pub use delta_rule::{DELTA_CHUNK, DeltaRuleGradients, DeltaRuleOperands};
pub use device::{
    DeltaHeadSizes, Device, Marker, Needs, Nominal, Stream, StreamEvent, StreamRole, Tiling,
};
pub use error::{Error, Result};
pub use experts::{Clamp, ExpertActivation, ExpertGlu, GroupedMatMul, NO_INDEX, SortChoices};
pub use host::{HostArena, HostBuffer};
pub use host_memory::HostMemory;
pub use memory::{ALIGN, BumpAllocator, DType, Matrix, MemoryOwner, Region, Stack, Write};
pub use numa::Nodes;
pub use op::{
    AttentionOperands, CONV_TAPS, LoraBackward, Op, Operand, Quantized, Rotation, Scaled,
    SoftmaxTile, TopK,
};
pub use packing::Packing;
pub use precision::Precision;
pub use ram::available_memory;
pub use row_groups::RowGroups;
pub use sparse::{ChooseBlocks, KEY_BLOCK};
pub use sums::Sums;
#[cfg(feature = "burn")]
pub use tensors::{TensorCode, TensorMemory};

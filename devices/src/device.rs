//! The traits that a back end implements.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use crate::{DELTA_CHUNK, HostBuffer, HostMemory, Op, Precision, Region, Result};

/// One worker's memory and streams. Several devices may share one card.
pub trait Device: Send + Sync {
    /// What to call it in a message, such as `cuda:0 (NVIDIA GeForce RTX 4090)`.
    fn name(&self) -> String;

    /// Bytes that [`Device::alloc`] can hand out now, with room left for the back end's own needs.
    fn free_memory(&self) -> Result<u64>;

    /// Round figures for planning.
    fn nominal(&self) -> Nominal;

    /// Whether its memory is taken from the host's.
    fn shares_ram(&self) -> bool {
        self.nominal().cores > 0
    }

    /// The NUMA node that it is attached to, if the machine says.
    fn numa_node(&self) -> Option<usize> {
        None
    }

    /// Refuses, with the cure, a model that this device cannot run.
    fn supports(&self, needs: &Needs) -> Result<()>;

    /// Memory of undefined content, aligned to [`crate::ALIGN`], held until the device is gone.
    fn alloc(&self, bytes: usize) -> Result<Region>;

    /// Prepares host memory for asynchronous copies, and keeps it alive while the device lives.
    /// Any number of devices may pin the same memory.
    ///
    /// A refusal does no harm: copies of that memory still work, but are slower and may block.
    fn pin(&self, memory: &Arc<HostMemory>) -> Result<()>;

    /// A new stream. Dropping it waits for its work.
    fn stream(&self, role: StreamRole) -> Result<Box<dyn Stream>>;
}

/// How a kind of device behaves, roughly. These are assumptions, never timings, so that a job
/// has the same micro-batches and rounds on every run.
#[derive(Clone, Copy, Debug)]
pub struct Nominal {
    /// The rate of large matmuls.
    pub flops_per_second: f64,
    /// The rate of copies, in one direction.
    pub link_bytes_per_second: f64,
    /// A micro-batch's fixed cost, as the number of tokens that take as long.
    pub overhead_tokens: usize,
    /// The same for each expert, in its own tokens.
    pub expert_overhead_tokens: usize,
    /// The host's time to queue one operation, where that may hold the device back.
    pub operation_seconds: f64,
    /// Larger micro-batches than this take more memory, and gain next to nothing.
    pub ample_tokens: usize,
    /// How many of the host's cores its operations take.
    pub cores: usize,
    /// The arithmetic that takes as long as reading or writing a byte of its memory. It is 0 where
    /// that is not worth spending memory to avoid.
    pub flops_per_byte: f64,
    /// How large GEMMs are best cut.
    pub tiling: Tiling,
}

/// How the GEMMs of an LM head and of experts are cut. It settles the order of their sums, so it follows from the kind
/// of device and never from a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Loss tokens whose logits exist at once, if the head is frozen.
    pub frozen_tokens: usize,
    /// The same if it is trained. Each tile then also reads and writes the whole f32 gradient.
    pub trained_tokens: usize,
    /// GEMMs are fastest where widths and strides are multiples of this.
    pub width_multiple: usize,
    /// The most bytes of experts' packed weights that are unpacked for one grouped GEMM.
    pub unpacked_bytes: usize,
    /// Whether a row's result depends on its GEMM's shape. Decoding then keeps shapes independent of the batch.
    pub sums_follow_shape: bool,
}

impl Tiling {
    /// For a device that arithmetic holds back, rather than memory, and whose cache holds what is unpacked.
    pub const SMALL: Self = Self {
        frozen_tokens: 512,
        trained_tokens: 512,
        width_multiple: 1,
        unpacked_bytes: 8 << 20,
        sums_follow_shape: false,
    };
    /// For cuBLAS, whose fastest kernels need rows of whole 16 bytes.
    pub const TENSOR_CORES: Self = Self {
        trained_tokens: 2048,
        width_multiple: 8,
        unpacked_bytes: 256 << 20,
        sums_follow_shape: true,
        ..Self::SMALL
    };
}

impl Nominal {
    /// An NVIDIA card's, with these rates.
    pub fn gpu(flops_per_second: f64, link_bytes_per_second: f64) -> Self {
        Self {
            flops_per_second,
            link_bytes_per_second,
            overhead_tokens: 128,
            // Half of its last tile of rows is empty.
            expert_overhead_tokens: 64,
            // About 5 µs a launch, and some operations take two.
            operation_seconds: 7e-6,
            ample_tokens: 4096,
            cores: 0,
            // An RTX 4090's. An RTX 3090 has half of it, and an H100 nearly twice.
            flops_per_byte: 160.0,
            tiling: Tiling::TENSOR_CORES,
        }
    }
}

/// What a model asks of a device.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// Its number formats.
    pub precision: Precision,
    /// The size of its widest attention heads.
    pub head_dim: usize,
    /// Those of its Gated DeltaNet layers, if it has any.
    pub delta_heads: Option<DeltaHeadSizes>,
    /// Whether its attention's output has a gate.
    pub has_attention_gate: bool,
    /// Whether its MLPs use GELU.
    pub has_gelu: bool,
    /// Whether every token passes through a shared expert.
    pub has_shared_expert: bool,
    /// Whether its attention is block-sparse.
    pub has_sparse_attention: bool,
    /// Whether it has several gated residual streams.
    pub has_streams: bool,
    /// Whether stored factors scale its layers' or its experts' outputs.
    pub has_stored_scales: bool,
    /// Whether its logits are soft-capped.
    pub has_logit_cap: bool,
    /// Whether its LM head is cut into tiles of the vocabulary.
    pub has_head_tiles: bool,
    /// Whether it is a mixture of experts.
    pub has_experts: bool,
    /// Whether any of its weights are quantised.
    pub is_quantized: bool,
    /// Whether any projection has a bias.
    pub has_biases: bool,
    /// Whether its attention has sinks.
    pub has_sinks: bool,
    /// Whether its experts clamp their activations.
    pub has_clamp: bool,
    /// Whether a sublayer's output is scaled or normed before it is added.
    pub has_scaled_outputs: bool,
    /// Whether its adapter has dropout.
    pub has_dropout: bool,
    /// Whether its adapter is DoRA's.
    pub has_dora: bool,
    /// Whether it is trained or scored, rather than only decoded.
    pub has_backward: bool,
    /// Whether it generates text.
    pub decodes: bool,
    /// Whether every weight is trained, rather than an adapter.
    pub is_full: bool,
}

/// The sizes of one head of a Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeadSizes {
    /// Of its queries and keys.
    pub key_dim: usize,
    /// Of its values.
    pub value_dim: usize,
}

impl DeltaHeadSizes {
    /// Those of the chunked rule's matmuls, for one token and one value head.
    pub fn forward_flops(self) -> f64 {
        let Self { key_dim, value_dim } = self;
        2.0 * (3 * key_dim * value_dim + DELTA_CHUNK * 2 * (key_dim + value_dim)) as f64
    }

    /// Likewise, in the backward pass.
    pub fn backward_flops(self) -> f64 {
        let Self { key_dim, value_dim } = self;
        2.0 * (6 * key_dim * value_dim + DELTA_CHUNK * (5 * key_dim + 4 * value_dim)) as f64
    }
}

impl Needs {
    /// Those of LoRA on a Llama with plain weights.
    pub fn dense(precision: Precision, head_dim: usize) -> Self {
        Self {
            precision,
            head_dim,
            delta_heads: None,
            has_attention_gate: false,
            has_gelu: false,
            has_shared_expert: false,
            has_sparse_attention: false,
            has_streams: false,
            has_stored_scales: false,
            has_logit_cap: false,
            has_head_tiles: false,
            has_experts: false,
            is_quantized: false,
            has_biases: false,
            has_sinks: false,
            has_clamp: false,
            has_scaled_outputs: false,
            has_dropout: false,
            has_dora: false,
            has_backward: true,
            decodes: false,
            is_full: false,
        }
    }
}

/// What a stream will be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamRole {
    /// Operations, and copies too.
    Compute,
    /// Copies, and [`Op::Narrow`], which does not queue behind a compute stream's operations.
    Copy,
}

/// A queue of work that runs in order. Every call may return before its work has begun.
///
/// A copy of host memory that the device has not pinned may block until the stream has reached it.
pub trait Stream: Send {
    /// Fills `to` with the bytes of `from` that start at `offset`.
    fn upload(&mut self, to: Region, from: &HostBuffer, offset: usize) -> Result<()>;

    /// Copies `from` into `to`, starting at `offset`.
    fn download(&mut self, to: &HostBuffer, offset: usize, from: Region) -> Result<()>;

    /// Runs an operation.
    fn run(&mut self, op: Op) -> Result<()>;

    /// Runs code on burn's tensors, if the back end has any. Its error fails the stream.
    #[cfg(feature = "burn")]
    fn call(&mut self, _: crate::TensorCode) -> Result<()> {
        Err(crate::Error::Fault("this device does not run burn's tensors".into()))
    }

    /// An event that fires when all work so far has ended.
    fn record(&mut self) -> Result<StreamEvent>;

    /// As [`Stream::record`], and the event knows its [`Marker::time`].
    fn stamp(&mut self) -> Result<StreamEvent>;

    /// Holds later work back until `event` fires. It may be from any device of the same back end.
    fn wait(&mut self, event: &StreamEvent) -> Result<()>;
}

/// A point in a stream.
pub type StreamEvent = Arc<dyn Marker>;

/// A back end's side of an [`StreamEvent`].
pub trait Marker: Any + Send + Sync {
    /// Sleeps until the event fires, and fails if the work before it did.
    fn synchronize(&self) -> Result<()>;

    /// Whether [`Marker::synchronize`] would return at once.
    fn is_settled(&self) -> bool;

    /// Sleeps until an event from [`Stream::stamp`] fires, and tells when, on the host's clock.
    fn time(&self) -> Result<Instant>;
}

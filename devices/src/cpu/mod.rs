//! The CPU back end: each stream is a thread, and operations spread over the device's own pool.
//!
//! Instructions (AVX2, AVX-512, AVX512-BF16, NEON) are chosen at run time. The order of every sum is
//! fixed by the shapes, so the thread count changes no result.

mod attention;
mod column_groups;
mod columns;
mod convolution;
mod delta_rule;
mod experts;
mod gates;
mod instructions;
mod int8;
mod link;
mod matmul;
mod perform;
mod pieces;
mod prefetch;
mod quantize;
mod routing;
mod rowwise;
mod simd;
mod softmax;
mod softmax_tiles;
#[cfg(feature = "burn")]
mod tensors;
mod transpose;
mod view;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crate::threaded::ThreadedStream;
use crate::{
    Device, Error, HostMemory, MemoryOwner, Needs, Nominal, Region, Result, Stream, StreamRole,
    random,
};
pub use instructions::has_native_bf16;
pub use instructions::instruction_set;
pub use int8::Int8Instructions;
use link::Link;
use matmul::NativeBf16;
use perform::{CpuShared, MatmulKernels};
pub(crate) use pieces::pieces;
pub use softmax::{SOFTMAX_RUN, largest, soft_cap, to_weights};

/// How a CPU worker is set up.
#[derive(Clone, Debug, Default)]
pub struct CpuOptions {
    /// Threads for operations. By default, one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Bytes a second that copies may move in each direction, to act as a PCIe link would.
    pub link_rate: Option<f64>,
    /// Shakes out races: delays work on every stream at random, and fills new memory with NaN.
    pub chaos_seed: Option<u64>,
    /// How bf16 matrices are multiplied.
    pub bf16: Bf16Kernels,
    /// What multiplies INT8 codes. By default, the fastest that the processor has.
    pub int8: Option<Int8Instructions>,
}

/// How a CPU worker multiplies bf16 matrices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bf16Kernels {
    /// On the processor's bf16 instructions, if it [`has_native_bf16`].
    #[default]
    Fastest,
    /// In f32, with nothing rounded but the result: the reference for every other kernel.
    Widened,
}

/// The cores that this process may use.
pub fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// One CPU worker.
pub struct Cpu {
    shared: Arc<CpuShared>,
    streams: AtomicU64,
    chaos_seed: Option<u64>,
}

impl Cpu {
    /// Starts a worker's threads.
    pub fn open(options: CpuOptions) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(options.threads.unwrap_or_else(cores).get())
            .thread_name(|index| format!("rpipe-cpu-{index}"))
            .build()
            .map_err(|cause| Error::Fault(format!("cannot start the CPU's threads: {cause}")))?;
        let shared = CpuShared {
            owner: MemoryOwner::unique(),
            pool,
            kernels: MatmulKernels {
                bf16: NativeBf16::detect().filter(|_| options.bf16 == Bf16Kernels::Fastest),
                int8: options.int8.unwrap_or_else(Int8Instructions::fastest),
            },
            allocations: Mutex::default(),
            up: Link::new(options.link_rate),
            down: Link::new(options.link_rate),
        };
        Ok(Self { shared: Arc::new(shared), streams: 0.into(), chaos_seed: options.chaos_seed })
    }

    /// The worker that other kernels are checked against.
    pub fn reference() -> Result<Self> {
        Self::open(CpuOptions {
            bf16: Bf16Kernels::Widened,
            int8: Some(Int8Instructions::Portable),
            ..CpuOptions::default()
        })
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        let threads = self.shared.pool.current_num_threads();
        let plural = if threads == 1 { "" } else { "s" };
        format!("cpu ({threads} thread{plural}, {})", instruction_set())
    }

    fn free_memory(&self) -> Result<u64> {
        crate::available_memory()
    }

    fn nominal(&self) -> Nominal {
        Nominal {
            flops_per_second: 60e9 * self.shared.pool.current_num_threads() as f64,
            link_bytes_per_second: self.shared.up.bytes_per_second.unwrap_or(5e9),
            overhead_tokens: 32,
            expert_overhead_tokens: 32,
            operation_seconds: 0.0,
            ample_tokens: 1024,
            cores: self.shared.pool.current_num_threads(),
            flops_per_byte: 0.0,
            tiling: crate::Tiling::SMALL,
        }
    }

    fn supports(&self, _: &Needs) -> Result<()> {
        Ok(())
    }

    fn alloc(&self, bytes: usize) -> Result<Region> {
        let memory = HostMemory::new(bytes)?;
        if self.chaos_seed.is_some() {
            // SAFETY: the mapping is new, and at least this long.
            unsafe { memory.start().write_bytes(0xff, bytes) };
        }
        let region = Region { owner: self.shared.owner, address: memory.start() as u64, bytes };
        self.shared.allocations.lock().unwrap_or_else(PoisonError::into_inner).push(memory);
        Ok(region)
    }

    fn pin(&self, _: &Arc<HostMemory>) -> Result<()> {
        // Each queued copy holds its host buffer, and pageable memory is as good as any here.
        Ok(())
    }

    fn stream(&self, role: StreamRole) -> Result<Box<dyn Stream>> {
        let index = self.streams.fetch_add(1, Ordering::Relaxed);
        let chaos_key = self.chaos_seed.map(|seed| random::bits(seed, index));
        let performer = perform::OnCpu { shared: Arc::clone(&self.shared), role };
        Ok(Box::new(ThreadedStream::start(performer, self.shared.owner, role, chaos_key)?))
    }
}

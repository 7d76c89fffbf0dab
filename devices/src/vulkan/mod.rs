//! The Vulkan back end, over burn: for the cards that CUDA does not reach.
//!
//! An operation loads tiles of its operands as f32 tensors, lets burn do the arithmetic, and stores
//! the result. So what burn allocates is bounded by [`VulkanOptions::tile`], whatever the model's size.

mod adapter;
mod attention;
mod kernels;
mod memory;
mod operations;
mod options;

use std::sync::Arc;

use crate::check::Verdict;
use crate::threaded::{Performer, ThreadedStream};
use crate::{
    Device, Error, HostMemory, Needs, Nominal, Op, Precision, Region, Result, Stream, StreamRole,
    TensorCode, check,
};
pub use adapter::{DeviceClass, PhysicalDevice, adapters};
use memory::Memory;
pub use options::VulkanOptions;

/// Left free for burn's tensors, for the desktop and for the driver.
const RESERVE_BYTES: u64 = 3 << 29;

/// One worker's share of a Vulkan device. Several may be open on one.
pub struct Vulkan {
    adapter: PhysicalDevice,
    memory: Arc<Memory>,
}

impl Vulkan {
    /// Opens `vulkan:ordinal`.
    pub fn open(ordinal: usize, options: VulkanOptions) -> Result<Self> {
        let adapter = adapter::open(ordinal)?;
        Ok(Self { memory: Arc::new(Memory::new(&adapter, options)), adapter })
    }

    /// Refuses a device on which any operation of `scope` differs from the CPU's. A pass is
    /// remembered for that model of device, until rpipe changes.
    pub fn verify(&self, scope: impl Into<check::Scope>) -> Result<()> {
        let scope = scope.into();
        self.verdict(scope.precision()).verify(scope, || check::operations(self, scope))
    }

    /// Refuses the device if any `checks` of `precision` failed. Either way, [`Vulkan::verify`]
    /// remembers.
    pub fn judge(&self, precision: Precision, checks: &[check::OpCheck]) -> Result<()> {
        self.verdict(precision).judge(check::Scope::All(precision), checks)
    }

    fn verdict(&self, precision: Precision) -> Verdict {
        let PhysicalDevice { name, fingerprint, .. } = &self.adapter;
        Verdict::new(&self.adapter, "vulkan", (name, fingerprint, precision))
    }
}

impl Device for Vulkan {
    fn name(&self) -> String {
        self.adapter.to_string()
    }

    /// burn does not say how much other programs have taken.
    fn free_memory(&self) -> Result<u64> {
        let all = self.adapter.memory_bytes;
        Ok(all - RESERVE_BYTES.min(all / 2))
    }

    fn nominal(&self) -> Nominal {
        let rates = match self.adapter.kind {
            DeviceClass::Discrete => Nominal::gpu(5e12, 5e9),
            DeviceClass::Integrated => Nominal::gpu(5e11, 5e9),
            DeviceClass::Software => Nominal::gpu(1e9, 1e9),
        };
        Nominal { tiling: crate::Tiling::SMALL, ..rates }
    }

    fn shares_ram(&self) -> bool {
        self.adapter.kind.shares_ram()
    }

    fn supports(&self, needs: &Needs) -> Result<()> {
        let elsewhere = "train it on NVIDIA cards, or set hardware.devices = [\"cpu\"]";
        let (what, help) = match needs.precision {
            _ if needs.delta_heads.is_some() => ("run Gated DeltaNet layers".into(), elsewhere),
            _ if needs.has_attention_gate => ("run gated attention".into(), elsewhere),
            _ if needs.has_streams => ("run gated residual streams".into(), elsewhere),
            _ if needs.has_sparse_attention => ("run sparse attention".into(), elsewhere),
            _ if needs.has_stored_scales => ("scale a layer's output".into(), elsewhere),
            _ if needs.has_dora => ("run DoRA".into(), elsewhere),
            _ if needs.has_logit_cap => ("soft-cap logits".into(), elsewhere),
            _ if needs.has_head_tiles => ("run an LM head in tiles".into(), elsewhere),
            _ if needs.has_experts => ("run a mixture of experts".into(), elsewhere),
            _ if needs.is_quantized => (
                "run quantised weights".into(),
                "use the model unquantised: its f32, f16 or bf16 checkpoint, without model.quantize",
            ),
            Precision::F32 | Precision::Bf16 => return Ok(()),
            other => (format!("work in {other}"), "set train.precision = \"bf16\" or \"f32\""),
        };
        Err(Error::setup(format!("{} cannot yet {what}", self.adapter), help))
    }

    fn alloc(&self, bytes: usize) -> Result<Region> {
        self.memory.alloc(bytes).map_err(|cause| {
            let problem = format!("{} cannot give {} MiB: {cause}", self.adapter, bytes >> 20);
            Error::setup(problem, "lower hardware.vram, or close other programs that use it")
        })
    }

    fn pin(&self, _: &Arc<HostMemory>) -> Result<()> {
        // Every copy goes through a buffer of burn's.
        Ok(())
    }

    fn stream(&self, role: StreamRole) -> Result<Box<dyn Stream>> {
        let performer = OnVulkan(Arc::clone(&self.memory));
        Ok(Box::new(ThreadedStream::start(performer, self.memory.owner, role, None)?))
    }
}

struct OnVulkan(Arc<Memory>);

impl Performer for OnVulkan {
    fn upload(&self, to: Region, from: &[u8]) -> Result<()> {
        self.0.in_order(|memory| memory.write(to.address, from))
    }

    fn download(&self, to: &mut [u8], from: Region) -> Result<()> {
        self.0.in_order(|memory| memory.read(from.address, to))
    }

    fn run(&self, mut ops: &mut (dyn Iterator<Item = Op> + Send)) -> Result<()> {
        self.0.in_order(|memory| (&mut ops).try_for_each(|op| operations::run(memory, op)))
    }

    fn call(&self, code: TensorCode) -> Result<()> {
        self.0.in_order(|memory| code(memory))
    }

    fn finish(&self) -> Result<()> {
        self.0.in_order(Memory::finish)
    }
}

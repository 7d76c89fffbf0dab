//! The driver: whether it is there, its cards, and their contexts and memory.

use std::ffi::CStr;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use serde::{Serialize, Serializer};

use crate::{Error, Result, numa, pci};

/// Ampere brought bf16 tensor cores and asynchronous copies, which the kernels need.
pub(super) const OLDEST_CARD: Version = Version { major: 8, minor: 0 };
const OLDEST_DRIVER: Version = Version { major: 12, minor: 0 };
const INSTALL_DRIVER: &str = "install NVIDIA's driver, release 525 or newer";

/// The version of a library, or a card's compute capability. It prints and serialises as `8.9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// Before the point.
    pub major: i32,
    /// After the point.
    pub minor: i32,
}

impl Version {
    /// A compute capability as compilers name it, such as `sm_89`.
    pub fn arch(self) -> String {
        format!("sm_{}{}", self.major, self.minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A card, as the driver lists it.
#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    /// The `N` of `cuda:N`.
    pub ordinal: usize,
    /// Its model.
    pub name: String,
    /// Its compute capability.
    pub capability: Version,
    /// All of its memory.
    pub memory_bytes: u64,
    /// The NUMA node that it is attached to, if the machine says.
    pub numa_node: Option<usize>,
    /// Its peak in bf16 with f32 sums, if the driver tells its size and clock.
    #[serde(skip)]
    pub peak_flops: Option<f64>,
    /// About the bytes a second of its slot, if the machine says.
    #[serde(skip)]
    pub link_rate: Option<f64>,
    /// Whether it is new enough for the kernels.
    pub usable: bool,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal, self.name)
    }
}

/// The newest CUDA that the driver runs, or `None` if there is no driver.
pub(super) fn version() -> Option<Version> {
    static VERSION: OnceLock<Option<Version>> = OnceLock::new();
    *VERSION.get_or_init(|| {
        let mut code = 0;
        // SAFETY: loading the driver has no preconditions, and this call needs no `cuInit`. cudarc
        // panics on any call without the library, so the probe comes first.
        unsafe {
            if !sys::is_culib_present() {
                return None;
            }
            // If this fails, so does `cuInit`, which tells why.
            let _ = sys::cuDriverGetVersion(&mut code);
        }
        Some(Version { major: code / 1000, minor: code % 1000 / 10 })
    })
}

/// The driver's version, or the error for a machine that has none.
pub(super) fn required() -> Result<Version> {
    version().ok_or_else(|| {
        Error::setup(
            "no NVIDIA driver was found: libcuda.so.1 does not load",
            format!("{INSTALL_DRIVER}; in a container, pass the cards in with `--gpus all`"),
        )
    })
}

/// The machine's cards. There are none without a driver; a driver that does not work is an error.
pub fn gpus() -> Result<Vec<Gpu>> {
    let Some(version) = version() else { return Ok(Vec::new()) };
    match result::init() {
        Ok(()) => {}
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        Err(cause) => return Err(broken(cause)),
    }
    if version < OLDEST_DRIVER {
        return Err(Error::setup(
            format!(
                "the NVIDIA driver runs CUDA {version}, and {OLDEST_DRIVER} or newer is needed"
            ),
            INSTALL_DRIVER,
        ));
    }
    let count = result::device::get_count().map_err(broken)?;
    (0..count).map(|ordinal| describe(ordinal).map_err(broken)).collect()
}

fn describe(ordinal: i32) -> std::result::Result<Gpu, DriverError> {
    let card = result::device::get(ordinal)?;
    // SAFETY: the driver has just handed out `card`.
    let (major, minor, bytes) = unsafe {
        let attribute = |which| result::device::get_attribute(card, which);
        (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            result::device::total_mem(card)?,
        )
    };
    let capability = Version { major, minor };
    let (root, bus_id) = (Path::new("/"), bus_id(card));
    Ok(Gpu {
        ordinal: ordinal as usize,
        name: result::device::get_name(card)?,
        capability,
        memory_bytes: bytes as u64,
        numa_node: bus_id.as_ref().and_then(|id| numa::node_of_pci(root, id)),
        peak_flops: peak_flops(card, capability),
        link_rate: bus_id.as_ref().and_then(|id| pci::link_rate(root, id)),
        usable: capability >= OLDEST_CARD,
    })
}

/// Workstation cards share their architectures with GeForce ones, and are twice as fast as this says.
fn peak_flops(card: sys::CUdevice, capability: Version) -> Option<f64> {
    let attribute = |which| {
        // SAFETY: the driver has handed out `card`.
        unsafe { result::device::get_attribute(card, which) }.ok().filter(|&value| value > 0)
    };
    let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
    let flops_a_clock = match (capability.major, capability.minor) {
        (8, 0) => 2048.0,
        (9, _) => 4096.0,
        (10, _) => 8192.0,
        _ => 512.0,
    };
    Some(f64::from(multiprocessors) * f64::from(kilohertz) * 1e3 * flops_a_clock)
}

fn bus_id(card: sys::CUdevice) -> Option<String> {
    let mut id = [0_u8; 32];
    // SAFETY: the call writes no more bytes than it is told.
    let status = unsafe { sys::cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as i32, card) };
    status.result().ok()?;
    Some(CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?.into())
}

/// The card at `ordinal`, if it is there and new enough.
pub(super) fn usable_gpu(ordinal: usize) -> Result<Gpu> {
    required().map_err(|cause| {
        let help = format!(
            "{INSTALL_DRIVER} (in a container, pass `--gpus all`), or change hardware.devices"
        );
        Error::setup(format!("there is no cuda:{ordinal}: {cause}"), help)
    })?;
    let gpus = gpus()?;
    let Some(gpu) = gpus.get(ordinal) else {
        let names: Vec<_> = gpus.iter().map(Gpu::to_string).collect();
        let listed = if names.is_empty() { "no GPU".into() } else { names.join(", ") };
        return Err(Error::setup(
            format!("there is no cuda:{ordinal}: the NVIDIA driver lists {listed}"),
            "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or change hardware.devices",
        ));
    };
    if !gpu.usable {
        return Err(Error::setup(
            format!("{gpu} is {}, which has no bf16 tensor cores", gpu.capability.arch()),
            "use a card of sm_80 or newer (the RTX 30 series on), or hardware.devices = [\"cpu\"]",
        ));
    }
    Ok(gpu.clone())
}

fn broken(cause: DriverError) -> Error {
    let help = match cause.0 {
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "take the toolkit's `stubs` folder off LD_LIBRARY_PATH"
        }
        _ => "check that `nvidia-smi` works; after a driver update, restart the machine",
    };
    let problem = format!("the NVIDIA driver is installed but does not start: {}", explain(cause));
    Error::setup(problem, help)
}

/// The driver's words for an error, and its name to search for.
pub(super) fn explain(error: DriverError) -> String {
    match error.error_string() {
        Ok(text) => format!("{} ({:?})", text.to_string_lossy(), error.0),
        Err(_) => format!("{:?}", error.0),
    }
}

/// A hold on a card's primary context, which all devices on that card share.
pub(super) struct Context {
    pub gpu: Gpu,
    card: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(gpu: Gpu) -> Result<Arc<Self>> {
        let refused = |cause| {
            Error::setup(
                format!("cannot open {gpu}: {}", explain(cause)),
                "see in `nvidia-smi` whether another program holds the card or its memory",
            )
        };
        let card = result::device::get(gpu.ordinal as i32).map_err(refused)?;
        // SAFETY: the driver has just handed out `card`, and `drop` releases the context.
        let handle = unsafe { result::primary_ctx::retain(card) }.map_err(refused)?;
        Ok(Arc::new(Self { gpu, card, handle }))
    }

    /// Runs `call` with this context current on the calling thread.
    pub fn enter<T>(
        &self,
        call: impl FnOnce() -> std::result::Result<T, DriverError>,
    ) -> std::result::Result<T, DriverError> {
        // SAFETY: `self` keeps the context alive.
        unsafe { result::ctx::set_current(self.handle) }?;
        call()
    }

    /// As [`Context::enter`], with a failure reported as one `to` do something.
    pub fn attempt<T>(
        &self,
        to: &str,
        call: impl FnOnce() -> std::result::Result<T, DriverError>,
    ) -> Result<T> {
        self.enter(call).map_err(|cause| self.fault(to, cause))
    }

    pub fn fault(&self, to: &str, cause: DriverError) -> Error {
        if cause.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return self.out_of_memory(to);
        }
        Error::Fault(format!("{} failed to {to}: {}", self.gpu, explain(cause)))
    }

    pub fn out_of_memory(&self, to: &str) -> Error {
        Error::setup(
            format!("{} has too little free memory to {to}", self.gpu),
            "close other programs that use the card, or lower hardware.vram",
        )
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes `retain`, and all that lives in the context holds it.
        let _ = unsafe { result::primary_ctx::release(self.card) };
    }
}

/// Memory on a card. Its owner drops it only after the work that uses it has ended.
pub(super) struct Allocation {
    context: Arc<Context>,
    pub address: u64,
}

impl Allocation {
    /// The driver aligns allocations to 256 bytes at least.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let to = format!("allocate {} MiB", bytes.div_ceil(1 << 20));
        // SAFETY: the context is current. The driver refuses a size of zero.
        let address = context.attempt(&to, || unsafe { result::malloc_sync(bytes.max(1)) })?;
        Ok(Self { context: Arc::clone(context), address })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is from `new`, and no work uses it any more.
        let _ = self.context.enter(|| unsafe { result::free_sync(self.address) });
    }
}

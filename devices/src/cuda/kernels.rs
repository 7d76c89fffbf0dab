//! The kernels: their source, its compilation, and the loaded module.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys;
use serde::Serialize;

use super::api::{self, output};
use super::driver::{Context, Gpu, Version};
use super::nvrtc::{self, KernelSource, Nvrtc};
use super::search;
use crate::cache::CacheFile;
use crate::{DType, Error, Result};

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!("../../kernels/", $name)))
    };
}

const MAIN: KernelSource = source!("kernels.cu");
const HEADERS: &[KernelSource] = &[
    source!("arithmetic.cuh"),
    source!("attention.cuh"),
    source!("attention_backward.cuh"),
    source!("attention_forward.cuh"),
    source!("cached_attention.cuh"),
    source!("choose_blocks.cuh"),
    source!("chunks.cuh"),
    source!("code_tiles.cuh"),
    source!("column_groups.cuh"),
    source!("column_sums.cuh"),
    source!("convolution.cuh"),
    source!("cross_entropy.cuh"),
    source!("delta_rule.cuh"),
    source!("delta_rule_backward.cuh"),
    source!("delta_rule_forward.cuh"),
    source!("dequantize.cuh"),
    source!("elementwise.cuh"),
    source!("expert_glu.cuh"),
    source!("gates.cuh"),
    source!("gemm.cuh"),
    source!("int8_factors.cuh"),
    source!("int8_gemm.cuh"),
    source!("lora.cuh"),
    source!("moves.cuh"),
    source!("parts.cuh"),
    source!("places.cuh"),
    source!("ptx.cuh"),
    source!("quantize.cuh"),
    source!("rms_norm.cuh"),
    source!("round_parts.cuh"),
    source!("routing.cuh"),
    source!("row_groups.cuh"),
    source!("sinks.cuh"),
    source!("softmax_tiles.cuh"),
    source!("sorting.cuh"),
    source!("team_attention.cuh"),
    source!("teams.cuh"),
    source!("tiles.cuh"),
    source!("with_peaks.cuh"),
];
/// All of the source, for the keys of what is cached.
pub(super) const SOURCE: (KernelSource, &[KernelSource]) = (MAIN, HEADERS);

/// Each kernel's name, from the lines that start `KERNEL(threads, name,` or `REAL_KERNEL(…`.
fn names() -> impl Iterator<Item = String> {
    let declared = |start| {
        let lines = HEADERS.iter().flat_map(|(_, text)| text.lines());
        lines.filter_map(move |line| Some(line.strip_prefix(start)?.split(',').nth(1)?.trim()))
    };
    let in_each_type = |name| [DType::Bf16, DType::F16].map(|dtype| name_in(dtype, name));
    declared("KERNEL(").map(String::from).chain(declared("REAL_KERNEL(").flat_map(in_each_type))
}

/// What `kernels.cu` calls the `REAL_KERNEL` of this `name` for values of `dtype`.
pub(super) fn name_in(dtype: DType, name: &str) -> String {
    if dtype == DType::F16 { format!("{name}_f16") } else { name.into() }
}

/// The kernels that take more shared memory than the 48 KiB that one can declare, by the starts of
/// their names. The stand-in refuses a launch with less than its kernel asks for.
const DYNAMIC_SHARED_BYTES: [(&str, u32); 7] = [
    ("attention_256", 64 << 10),
    ("attention_dq_256", 96 << 10),
    ("attention_dkv_keys_256", 96 << 10),
    ("attention_dkv_values_256", 96 << 10),
    ("team_512", 80 << 10),
    ("delta_walk", 73 << 10),
    ("delta_gradients", 98 << 10),
];

#[derive(Clone, Copy)]
pub(super) struct LoadedKernel {
    pub function: sys::CUfunction,
    pub dynamic_shared_bytes: u32,
}

/// The kernels, loaded on a card.
pub(super) struct Module {
    context: Arc<Context>,
    handle: sys::CUmodule,
    kernels: HashMap<String, LoadedKernel>,
}

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for Module {}
// SAFETY: as for `Send`; nothing changes after `load`.
unsafe impl Sync for Module {}

impl Module {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        const TO: &str = "load the kernels";
        let image = image(&context.gpu)?;
        // SAFETY: the image is NVRTC's whole output; a cached one has passed its checksum.
        let load = |module| unsafe { api::cuModuleLoadData(module, image.as_ptr().cast()) };
        let handle = context.attempt(TO, || output(null_mut(), load))?;
        let mut module = Self { context: Arc::clone(context), handle, kernels: HashMap::new() };
        // Looking a function up loads it. Left until its first launch, that could stall streams.
        for name in names() {
            let symbol = CString::new(name.as_str()).expect("a kernel's name holds no NUL");
            // SAFETY: the module is live.
            let find =
                |kernel| unsafe { api::cuModuleGetFunction(kernel, handle, symbol.as_ptr()) };
            let function = context.attempt(TO, || output(null_mut(), find))?;
            let large = DYNAMIC_SHARED_BYTES.iter().find(|(start, _)| name.starts_with(start));
            let dynamic_shared_bytes = large.map_or(0, |(_, bytes)| *bytes);
            if dynamic_shared_bytes > 0 {
                let limit =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                // SAFETY: the function is live.
                let allow = || unsafe {
                    api::cuFuncSetAttribute(function, limit, dynamic_shared_bytes as i32)
                };
                context.attempt(TO, allow)?;
            }
            module.kernels.insert(name, LoadedKernel { function, dynamic_shared_bytes });
        }
        Ok(module)
    }

    pub fn kernel(&self, name: &str) -> Result<LoadedKernel> {
        let missing = || Error::Fault(format!("there is no CUDA kernel {name}"));
        self.kernels.get(name).copied().ok_or_else(missing)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: streams hold the module until they have drained.
        let _ = self.context.enter(|| unsafe { api::cuModuleUnload(self.handle) });
    }
}

/// Machine code for `gpu`: from this process, else from the disk, else from NVRTC.
fn image(gpu: &Gpu) -> Result<Arc<Vec<u8>>> {
    static IMAGES: Mutex<BTreeMap<Version, Arc<Vec<u8>>>> = Mutex::new(BTreeMap::new());
    let nvrtc = Nvrtc::get()?;
    let target = target(nvrtc, gpu)?;
    let mut images = IMAGES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(image) = images.get(&target) {
        return Ok(Arc::clone(image));
    }
    let entry = CacheFile::new("cuda", "kernels", (SOURCE, target, nvrtc.version));
    let image = match entry.read() {
        Some(image) => image,
        None => {
            let image = nvrtc.compile(MAIN, HEADERS, target)?.image;
            entry.write(&image);
            image
        }
    };
    Ok(Arc::clone(images.entry(target).or_insert(Arc::new(image))))
}

/// Machine code runs on later cards of the same major capability, so an older NVRTC may do.
fn target(nvrtc: &Nvrtc, gpu: &Gpu) -> Result<Version> {
    let card = gpu.capability;
    let runs = |target: &Version| target.major == card.major && *target <= card;
    nvrtc.targets.iter().copied().filter(runs).max().ok_or_else(|| {
        let version = nvrtc.version;
        let path = nvrtc.path.display();
        let arch = card.arch();
        let install = search::cure(&[&nvrtc::WANTED], search::runnable_majors()[0]);
        Error::setup(
            format!("NVRTC {version} ({path}) is too old for {gpu}, which is {arch}"),
            format!("replace it with the newest release: {install}"),
        )
    })
}

/// What one kernel costs, by the assembler's account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct KernelReport {
    /// The kernel's name.
    pub name: String,
    /// Registers per thread.
    pub registers: u32,
    /// Bytes that a thread stores in local memory for want of registers.
    pub spill_bytes: u32,
}

/// Compiles every kernel for `arch`, such as `sm_89`. It needs NVRTC, but no driver or card.
pub fn compile_report(arch: &str) -> Result<Vec<KernelReport>> {
    let nvrtc = Nvrtc::open(search::runnable_majors()).or_else(|_| Nvrtc::open(search::MAJORS))?;
    let targets = || nvrtc.targets.iter().copied().filter(|target| target.major >= 8);
    let target = targets().find(|target| target.arch() == arch).ok_or_else(|| {
        Error::setup(
            format!("the kernels cannot be compiled for `{arch}` with NVRTC {}", nvrtc.version),
            format!(
                "choose one of {}",
                targets().map(Version::arch).collect::<Vec<_>>().join(", ")
            ),
        )
    })?;
    let log = nvrtc.compile(MAIN, HEADERS, target)?.log;
    let unlisted = |name| Error::Fault(format!("NVRTC's log does not account for {name}:\n{log}"));
    names().map(|name| read_log(&log, &name).ok_or_else(|| unlisted(name))).collect()
}

fn read_log(log: &str, name: &str) -> Option<KernelReport> {
    let mut entries = log.split("Compiling entry function '");
    let entry = entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('\''))?;
    let number_before = |words| entry.split_once(words)?.0.rsplit(' ').next()?.parse().ok();
    Some(KernelReport {
        name: name.into(),
        registers: number_before(" registers")?,
        spill_bytes: number_before(" bytes spill stores")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_read_kernel_by_kernel() {
        let log = "\
ptxas info    : Compiling entry function 'rms_norm_backward' for 'sm_86'
ptxas info    : Function properties for rms_norm_backward
ptxas         .     24 bytes stack frame, 20 bytes spill stores, 28 bytes spill loads
ptxas info    : Used 255 registers, used 0 barriers
ptxas info    : Compiling entry function 'rms_norm' for 'sm_86'
ptxas info    : Function properties for rms_norm
ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 38 registers, 448 bytes cmem[0]";
        let read = |name| read_log(log, name).map(|kernel| (kernel.registers, kernel.spill_bytes));
        assert_eq!(read("rms_norm_backward"), Some((255, 20)));
        assert_eq!(read("rms_norm"), Some((38, 0)));
        assert_eq!(read("rope"), None);
    }
}

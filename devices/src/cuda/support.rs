//! Which models and precisions a card can run.

use std::fmt::Display;

use super::arguments::{DELTA_HEAD_SIZES, HEAD_SIZES, takes_delta_heads, takes_heads};
use super::cublas_lt::CublasLt;
use super::driver::{Gpu, OLDEST_CARD, Version};
use super::{cublas, libraries, nvrtc, search};
use crate::{Error, Needs, Precision, Result};

/// Ada brought 8-bit tensor cores.
const OLDEST_FP8_CARD: Version = Version { major: 8, minor: 9 };
/// CUDA 12.1 update 1 brought Ada's 8-bit conversions and matmuls.
const OLDEST_FP8_NVRTC: Version = Version { major: 12, minor: 1 };
const OLDEST_FP8_CUBLAS_LT: [usize; 3] = [12, 1, 3];

/// Refuses a model that the kernels cannot run on a card of this `capability`. One that is not known
/// is taken to be new enough. The message calls the card `gpu`.
pub fn supports(gpu: impl Display, capability: Option<Version>, needs: &Needs) -> Result<()> {
    if needs.precision == Precision::F32 {
        return Err(Error::setup(
            format!("{gpu} trains in bf16, f16 or fp8, not in f32"),
            "set train.precision = \"bf16\", or hardware.devices = [\"cpu\"]",
        ));
    }
    capability.map_or(Ok(()), |capability| new_enough(&gpu, capability, needs.precision))?;
    let refuse = |size: usize, mixer: &str, sizes: &str| {
        Err(Error::setup(
            format!("the model's heads are of size {size}, and {mixer} on {gpu} takes {sizes}"),
            "choose a model with one of those sizes, or set hardware.devices = [\"cpu\"]",
        ))
    };
    if !takes_heads(needs.head_dim) {
        return refuse(needs.head_dim, "attention", HEAD_SIZES);
    }
    let mut sizes = needs.delta_heads.iter().flat_map(|heads| [heads.key_dim, heads.value_dim]);
    match sizes.find(|&size| !takes_delta_heads(size)) {
        Some(size) => refuse(size, "Gated DeltaNet", DELTA_HEAD_SIZES),
        None => Ok(()),
    }
}

fn new_enough(gpu: impl Display, capability: Version, precision: Precision) -> Result<()> {
    let (oldest, series) = match precision {
        Precision::Fp8 => (OLDEST_FP8_CARD, 40),
        _ => (OLDEST_CARD, 30),
    };
    if capability >= oldest {
        return Ok(());
    }
    let setting = match capability >= OLDEST_CARD {
        true => "train.precision = \"bf16\" or \"f16\"",
        false => "hardware.devices = [\"cpu\"]",
    };
    let has = capability.arch();
    let needed = oldest.arch();
    Err(Error::setup(
        format!("{gpu} is {has}, and {precision} needs {needed} or newer"),
        format!("set {setting}, or use a card of the RTX {series} series or later"),
    ))
}

/// The library for 8-bit matmuls, if the card and the other libraries can play their parts.
pub(super) fn fp8(gpu: &Gpu) -> Result<&'static CublasLt> {
    new_enough(gpu, gpu.capability, Precision::Fp8)?;
    let refusal = |cause: String, wanted| {
        let install = search::cure(&[wanted], search::runnable_majors()[0]);
        let help = format!("set train.precision = \"bf16\", or get the newest release: {install}");
        Error::setup(format!("fp8 needs {cause}"), help)
    };
    let (cublas, nvrtc) = libraries::required()?;
    if nvrtc.version < OLDEST_FP8_NVRTC {
        let path = nvrtc.path.display();
        let version = nvrtc.version;
        let cause = format!("NVRTC {OLDEST_FP8_NVRTC} or newer, and {path} is {version}");
        return Err(refusal(cause, &nvrtc::WANTED));
    }
    let library = CublasLt::beside(cublas)
        .map_err(|cause| refusal(format!("cuBLASLt beside cuBLAS: {cause}"), &cublas::WANTED))?;
    if library.version < OLDEST_FP8_CUBLAS_LT {
        let [oldest, found] = [OLDEST_FP8_CUBLAS_LT, library.version]
            .map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"));
        let cause = format!("cuBLASLt {oldest} or newer, and the one found is {found}");
        return Err(refusal(cause, &cublas::WANTED));
    }
    Ok(library)
}

//! Where a job is to run: on this machine's devices, or on a machine that is only described.

use rpipe_devices::{DType, Needs, Nominal, Precision, cuda};
use rpipe_engine::{
    Clipping, Hardware, Model, Moments, Placement, Storage, UpdateMode, Updates, WorkerSpec,
};
use rpipe_recipes::{MachineProfile, OptimizerState, SavedType, TrainSection, Update};

use super::bench_hooks;
use super::workers::Workers;
use crate::error::Result;
use crate::event::Event;

pub(crate) enum TargetMachine {
    Here(Workers),
    Described(MachineProfile),
}

impl TargetMachine {
    pub fn on_cpu(&self) -> bool {
        matches!(self, Self::Here(workers) if workers.on_cpu())
    }

    fn has_f32(&self) -> bool {
        matches!(self, Self::Here(workers) if !workers.on_cuda())
    }

    /// The precision that a recipe has `wanted`, or if it leaves that open, the `earlier` one of the run so
    /// far where the workers have it.
    pub(super) fn precision(
        &self,
        wanted: rpipe_recipes::Precision,
        earlier: Option<rpipe_recipes::Precision>,
        observer: &mut dyn FnMut(Event),
    ) -> rpipe_recipes::Precision {
        use rpipe_recipes::Precision::{Auto, Bf16, F32};
        match (wanted, earlier.unwrap_or(Auto)) {
            (Auto, F32) if !self.has_f32() => {
                observer(Event::Warning {
                    problem: "the run began in f32, and GPUs go on with it in bf16",
                    help: "to get the result of an undisturbed run, set hardware.devices = [\"cpu\"]",
                });
                Bf16
            }
            (Auto, Auto) if self.on_cpu() => F32,
            (Auto, Auto) => Bf16,
            (Auto, earlier) => earlier,
            (wanted, _) => wanted,
        }
    }

    /// `model` in `precision`, if the workers can run it.
    pub(super) fn admit(
        &self,
        model: Model,
        precision: rpipe_recipes::Precision,
        decodes: bool,
    ) -> Result<Model> {
        use rpipe_recipes::Precision::{Auto, Bf16, F16, F32, Fp8, Int8};
        let model = model.in_precision(match precision {
            F32 => Precision::F32,
            Auto | Bf16 => Precision::Bf16,
            F16 => Precision::F16,
            Fp8 => Precision::Fp8,
            Int8 => Precision::Int8,
        })?;
        let has_head_tiles = !matches!(self, Self::Here(workers) if workers.on_vulkan());
        let model = with_suitable_head(model, has_head_tiles)?;
        let needs = Needs { decodes, ..model.needs() };
        match self {
            Self::Here(workers) => workers.check(&needs)?,
            Self::Described(machine) => machine.gpus.iter().try_for_each(|gpu| {
                let capability =
                    gpu.capability.map(|[major, minor]| cuda::Version { major, minor });
                cuda::supports(&gpu.name, capability, &needs)
            })?,
        }
        Ok(model)
    }

    pub(super) fn workers(&self) -> Vec<WorkerSpec> {
        match self {
            Self::Here(workers) => workers.described(),
            Self::Described(machine) => (machine.gpus.iter())
                .map(|gpu| WorkerSpec {
                    name: gpu.name.clone(),
                    nominal: Nominal::gpu(gpu.flops_per_second, gpu.link_bytes_per_second),
                    memory: gpu.vram,
                })
                .collect(),
        }
    }
}

/// `model` for workers that can run an LM head in tiles, or that cannot.
pub(crate) fn with_suitable_head(model: Model, has_head_tiles: bool) -> Result<Model> {
    let count = if has_head_tiles { bench_hooks::head_tiles()? } else { Some(1) };
    Ok(count.map(|count| model.with_head_tiles(count)).unwrap_or(model))
}

/// There is none where each tensor keeps its own.
pub(crate) fn float_type(saved: SavedType) -> Option<DType> {
    match saved {
        SavedType::Source => None,
        SavedType::Bf16 => Some(DType::Bf16),
        SavedType::F16 => Some(DType::F16),
        SavedType::F32 => Some(DType::F32),
    }
}

pub(crate) fn updates(train: &TrainSection) -> Updates {
    let mode = match train.update {
        Update::Exact => UpdateMode::Exact,
        Update::Delayed => UpdateMode::Delayed,
    };
    Updates { mode, clipping: Clipping::to(train.max_grad_norm) }
}

/// The workers under the recipe's caps, which take no account yet of what is free.
pub(crate) fn capped(
    train: &TrainSection,
    wanted: &rpipe_recipes::HardwareSection,
    workers: Vec<WorkerSpec>,
) -> Hardware {
    let storage = Storage {
        ram: wanted.ram.map_or(u64::MAX, |cap| cap.0),
        offload_dir: wanted.offload_dir.clone(),
        placement: match wanted.placement {
            rpipe_recipes::Placement::Auto => Placement::Auto,
            rpipe_recipes::Placement::Nvme => Placement::Disk,
        },
        ..Storage::default()
    };
    Hardware {
        workers,
        rates: None,
        moments: match train.optimizer_state {
            OptimizerState::F32 => Moments::F32,
            OptimizerState::EightBit => Moments::EightBit,
        },
        vram: wanted.vram.map_or(u64::MAX, |cap| cap.0),
        storage,
        micro_batch_tokens: wanted.micro_batch_tokens,
        round_size: wanted.round_size,
    }
}

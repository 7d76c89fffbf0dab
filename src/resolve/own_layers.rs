//! Resolving the settings of an app's own layers, which have no model files and no data files.

use std::sync::Arc;

use rpipe_engine::layers::{Chain, LabelledBatch};
use rpipe_engine::{ExecutionPlan, StepShape};
use rpipe_recipes::{DeviceName, Devices, HardwareSection, TrainSection};

use super::workers::Workers;
use super::{budgets, machine};
use crate::error::{Error, Result};

/// The batches that the host holds at once: the steps in flight, and the next one twice.
const HELD_BATCHES: usize = 5;

pub(crate) fn workers(wanted: &Devices) -> Result<Workers> {
    let names = match wanted {
        Devices::Auto => vec![DeviceName::Cpu],
        Devices::List(names) => names.clone(),
    };
    if let Some(name) = names.iter().find(|name| matches!(name, DeviceName::Cuda(_))) {
        return Err(Error::setup(
            format!("your own layers cannot yet run on {name}"),
            "reach the card through Vulkan, as \"vulkan:0\", or use \"cpu\"",
        ));
    }
    Workers::find(&Devices::List(names), &mut |_| {})
}

/// Fits `chain` to the workers, for steps like the `typical` one.
pub(crate) fn fit(
    chain: &Chain,
    typical: &LabelledBatch,
    train: &TrainSection,
    wanted: &HardwareSection,
    workers: &Workers,
) -> Result<ExecutionPlan> {
    let model = Arc::clone(&chain.model);
    workers.check(&model.needs())?;
    let shape = StepShape {
        steps: vec![vec![1; typical.inputs.dims[0]]],
        loss_token_share: 1.0,
        longest_row: 1,
        about_longest_row: None,
        rollouts: None,
    };
    let mut hardware = machine::capped(train, wanted, workers.described());
    let batch = size_of_val(&typical.inputs.values[..]) + size_of_val(&typical.targets.values[..]);
    let on_host = if workers.share_ram() { workers.devices.len() as u64 } else { 1 };
    hardware.storage.reserved = budgets::reserved_for_model(&hardware.workers, &model)
        + (HELD_BATCHES * batch) as u64
        + on_host * chain.working_bytes();
    let plan = budgets::plan_here(model, hardware, shape, machine::updates(train), workers)?;
    if workers.on_cpu() && wanted.vram.is_none() && wanted.ram.is_none() {
        // Graphs get at most half of what the plan leaves.
        let arenas = plan.device_bytes() * workers.devices.len() as u64;
        let planned = plan.ram_bytes() + arenas;
        chain.keep_graphs(planned.midpoint(rpipe_devices::available_memory()?));
    }
    Ok(plan)
}

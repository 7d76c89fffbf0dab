//! The plan of a model that only generates text, and the time that a trainer spends generating.

use std::sync::Arc;

use rpipe_offload::{Moments, Notice};
use rpipe_schedules::{
    Clipping, Costs, HostSlot, Layout, UpdateMode, Updates, WeightKind, Workload,
};

use super::caches::{self, CacheMap};
use super::costs;
use super::execution_plan::ExecutionPlan;
use super::fit::Fit;
use super::hardware::{Hardware, Storage, WorkerSpec};
use super::rehearsal::{Rehearsal, even_rows};
use super::shape::{Rollouts, StepShape};
use crate::error::{Error, Result, human_budget, human_bytes};
use crate::model::Model;
use crate::pass::Workspace;
use crate::units::decoding::{PREFILL_CHUNK, STEP_ROWS};

/// The memory that generation may take.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// On the device.
    pub device: u64,
    /// In RAM, for weights that the device has no room for.
    pub host: u64,
}

impl ExecutionPlan {
    /// For so many `texts` of up to `length` tokens on one worker, with the weights in their files.
    pub fn for_decoding(
        model: Arc<Model>,
        worker: WorkerSpec,
        budgets: Budgets,
        texts: usize,
        length: usize,
    ) -> Result<Self> {
        let tiling = worker.nominal.tiling;
        let hardware = Hardware {
            workers: vec![worker],
            rates: None,
            moments: Moments::F32,
            vram: budgets.device,
            storage: Storage { ram: budgets.host, frozen_in_files: true, ..Storage::default() },
            micro_batch_tokens: None,
            round_size: None,
        };
        let shape = StepShape {
            steps: vec![vec![length]],
            loss_token_share: 1.0,
            longest_row: length,
            about_longest_row: None,
            rollouts: Some(Rollouts { texts, length, keeps_reference: false }),
        };
        let machine = hardware.machine();
        let vram = machine.workers[0].vram;
        let fit = |slots: usize| {
            let rows = if tiling.sums_follow_shape { STEP_ROWS } else { slots };
            let chunks = if tiling.sums_follow_shape { 1 } else { slots.min(2) };
            let tokens = rows.max(PREFILL_CHUNK * chunks).min(rows.max(slots * length));
            let mut costs = costs_without_training(&model, &hardware, tokens, rows);
            costs.decoding = caches::room(&model, tiling, slots, length);
            let typical = costs.largest;
            let micro_batches = slots * length.div_ceil(PREFILL_CHUNK) + 1;
            let layout = Layout::for_decoding(costs, vram, machine.host.ram, micro_batches)?;
            let workload = Workload {
                micro_batches: 1,
                most_micro_batches: micro_batches,
                typical,
                round_size: None,
                updates: Updates { mode: UpdateMode::Exact, clipping: Clipping::Off },
                most_fused: None,
            };
            Ok(Fit { layout, tokens, capacity: tokens, workload })
        };
        let refuse = |least: usize| {
            let needed = human_bytes(least as u64);
            let has = human_budget(budgets.device);
            Error::setup(
                format!(
                    "a text of {length} tokens needs {needed} on the device, and there is {has}"
                ),
                "lower --max-tokens, shorten the prompt, or give it more memory with --device, --vram \
                 or --ram",
            )
        };
        let is_resident = |fit: &Fit| !(0..model.units.len()).any(|it| fit.layout.is_streamed(it));
        let alone = fit(1).map_err(refuse)?;
        // More texts at once must not push the weights out. If those are streamed anyway, texts get half.
        let accepts = |slots| match fit(slots) {
            Ok(fit) if is_resident(&alone) => is_resident(&fit),
            Ok(fit) => fit.layout.costs.decoding.caches <= vram / 2,
            Err(_) => false,
        };
        let fit = fit(caches::most_slots(texts, accepts)).map_err(refuse)?;
        Ok(Self::from_fit(model, hardware, shape, fit))
    }

    /// Says so if a plan for decoding moves weights for every token.
    pub fn streaming_notice(&self) -> Option<Notice> {
        let layout = &self.layout;
        let chunks = layout.all_chunks(WeightKind::Frozen);
        let streamed = chunks.filter(|it| it.owner.unit().is_some_and(|it| layout.is_streamed(it)));
        let locations = streamed.map(|chunk| layout.location(HostSlot::Frozen { chunk }));
        let (on_disk, in_ram): (Vec<_>, Vec<_>) = locations.partition(|it| it.on_disk());
        let moved = [(in_ram, "from RAM"), (on_disk, "from the disk")].map(|(spans, from)| {
            let bytes = spans.iter().map(|it| it.bytes.len() as u64).sum();
            (bytes > 0).then(|| format!("{} {from}", human_bytes(bytes)))
        });
        let moved = Vec::from_iter(moved.into_iter().flatten()).join(" and ");
        (!moved.is_empty()).then(|| Notice {
            problem: format!("the model does not fit on the device, so each token reads {moved}"),
            help:
                "many prompts at once take little longer than one; for speed, merge the result and \
                   quantise it, as with llama.cpp"
                    .into(),
        })
    }

    /// About the seconds that a step's rollouts take, if every answer has so many tokens.
    pub fn rollout_seconds(&self, answer_tokens: usize) -> f64 {
        let Self { model, layout, hardware, shape, .. } = self;
        let Some(Rollouts { texts, length, .. }) = shape.rollouts else { return 0.0 };
        let nominal = hardware.workers[0].nominal;
        let map = CacheMap::new(model, layout, nominal.tiling, length);
        let turns = texts.div_ceil(map.groups() * map.shape.slots);
        let at_once = texts.div_ceil(map.groups() * turns);
        let workers = hardware.machine().workers;
        let rehearsal = Rehearsal { model, micro: &even_rows(2, 2), tiling: nominal.tiling };
        let mut computing = 0.0;
        let mut sending = vec![0.0; workers.len()];
        for (index, unit) in model.units.iter().enumerate() {
            let at = layout.decoding_worker(0, index);
            let flops = unit.flops(length as f64, 1.0);
            let flops = costs::charged(model, index, nominal, at_once as f64, flops).forward;
            // On a GPU, queueing a token's operations often takes longer than running them.
            let queueing =
                rehearsal.operations(unit.as_ref(), false).forward * nominal.operation_seconds;
            computing += queueing.max(flops / workers[at].flops_per_second);
            let cost = &layout.costs.units[index];
            let frozen = if layout.is_cached(at, index) { 0 } else { cost.frozen };
            let trained = if layout.partition.stages() > 1 { cost.trained } else { 0 };
            sending[at] += (frozen + trained) as f64 / workers[at].link_bytes_per_second;
        }
        (turns * answer_tokens) as f64 * sending.into_iter().fold(computing, f64::max)
    }
}

/// For micro-batches of up to so many `tokens`, of which so many `rows` reach the LM head.
fn costs_without_training(model: &Model, hardware: &Hardware, tokens: usize, rows: usize) -> Costs {
    let mut costs = costs::of_buffers(model, hardware, tokens);
    let tiling = hardware.workers[0].nominal.tiling;
    for unit in model.head() {
        let own = Workspace::measure(model.units[unit].as_ref(), rows, model.dtype(), tiling);
        costs.units[unit].saved = own.saved;
        costs.units[unit].scratch = own.scratch;
    }
    costs.block.sum = 0;
    costs.block.sent = 0;
    costs.block.state = 0;
    costs
}

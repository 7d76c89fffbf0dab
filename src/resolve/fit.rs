//! Fitting a job to its machine.

use std::sync::Arc;

use rpipe_devices::Precision;
use rpipe_engine::{ExecutionPlan, HostRates, Model, Rates, StepShape, WorkerRates};
use rpipe_recipes::{MachineProfile, Outline, Recipe, Weights, printable};

use super::environment::calibration_is_on;
use super::machine::{TargetMachine, capped, float_type, updates};
use super::source::ModelUse;
use super::steps::StepMaker;
use super::workers;
use super::{bench_hooks, budgets};
use crate::error::Result;
use crate::event::Event;

/// What a described machine's disk is called, where a folder would be named.
const ITS_DISK: &str = "the machine's NVMe";

/// The two sizes that settle the order of sums. The planner chooses one that is left open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct BatchSizes {
    pub micro_batch_tokens: Option<usize>,
    pub round_size: Option<usize>,
}

impl BatchSizes {
    fn of(recipe: &Recipe) -> Self {
        let hardware = &recipe.hardware;
        Self { micro_batch_tokens: hardware.micro_batch_tokens, round_size: hardware.round_size }
    }

    fn or(self, other: Self) -> Self {
        Self {
            micro_batch_tokens: self.micro_batch_tokens.or(other.micro_batch_tokens),
            round_size: self.round_size.or(other.round_size),
        }
    }
}

pub(super) struct Fitted {
    pub plan: ExecutionPlan,
    /// As they were asked for, or else as they were chosen.
    pub sizes: BatchSizes,
}

#[derive(Clone, Copy)]
pub(super) struct Fitting<'a> {
    pub target: &'a TargetMachine,
    pub recipe: &'a Recipe,
    pub model: &'a Arc<Model>,
    pub outline: &'a Outline,
    pub purpose: ModelUse,
}

impl Fitting<'_> {
    pub fn afresh(self) -> Result<Fitted> {
        self.all_rows(BatchSizes::of(self.recipe))
    }

    /// With the micro-batches and rounds of the `earlier` run, if they still fit.
    pub fn after(self, earlier: &Recipe, observer: &mut dyn FnMut(Event)) -> Result<Fitted> {
        let before = BatchSizes::of(earlier);
        let (fitted, why) = match self.all_rows(BatchSizes::of(self.recipe).or(before)) {
            Ok(fitted) => (fitted, "the recipe sets others"),
            Err(_) => (self.afresh()?, "they no longer fit"),
        };
        if let BatchSizes { micro_batch_tokens: Some(tokens), round_size: Some(round) } = before
            && fitted.sizes != before
        {
            observer(Event::Warning {
                problem: &format!(
                    "the run had micro-batches of {tokens} tokens, {round} a round, but {why}; its \
                     result will differ by rounding"
                ),
                help: "for the very bytes of an undisturbed run, give it its earlier [hardware]",
            });
        }
        Ok(fitted)
    }

    fn all_rows(self, sizes: BatchSizes) -> Result<Fitted> {
        let trained = self.outline.counts.longest;
        let held_out = self.outline.held_out.longest;
        if held_out > trained {
            // Held-out rows have no say in the sizes, if that fits.
            let alone = self.rows_up_to(trained, sizes)?;
            if let Ok(fitted) = self.rows_up_to(held_out, alone.sizes) {
                return Ok(fitted);
            }
        }
        self.rows_up_to(trained.max(held_out), sizes)
    }

    fn rows_up_to(self, longest_row: usize, sizes: BatchSizes) -> Result<Fitted> {
        let Self { target, recipe, outline, .. } = self;
        let model = Arc::clone(self.model);
        let counts = outline.counts;
        let most_tokens = counts.longest.max(outline.held_out.longest);
        let about =
            |row: &String| format!("the longest row, {}, has {most_tokens} tokens", printable(row));
        let steps = StepMaker {
            recipe,
            outline,
            purpose: self.purpose,
            context: model.architecture().context,
        };
        let about_longest_row = outline.longest_row.as_ref().map(about);
        let shape = StepShape { about_longest_row, ..steps.shape(longest_row) };
        let updates = updates(&recipe.train);
        let mut hardware = capped(&recipe.train, &recipe.hardware, target.workers());
        hardware.micro_batch_tokens = sizes.micro_batch_tokens;
        hardware.round_size = sizes.round_size;
        hardware.storage.frozen_in_files = recipe.model.weights == Weights::Checkpoint;
        hardware.storage.saved_type = recipe.output.dtype.and_then(float_type);
        hardware.storage.reserved = budgets::reserved(&hardware.workers, &model, outline);
        let mut plan = match target {
            TargetMachine::Here(workers) => {
                // What rpipe quantises has files only in the offload folder.
                hardware.storage.frozen_in_files &=
                    model.copy_packing().is_none() || recipe.hardware.offload_dir.is_some();
                let plan = budgets::plan_here(model, hardware, shape, updates, workers)?;
                let folder = recipe.hardware.offload_dir.as_ref().unwrap_or(&recipe.output.dir);
                if calibration_is_on()? {
                    let rates = plan.calibrate(&workers::open(&workers.names)?, folder)?;
                    plan.with_rates(rates)
                } else {
                    plan
                }
            }
            TargetMachine::Described(machine) => {
                let storage = &mut hardware.storage;
                // A profile names cards, and says nothing of RAM that a recipe could contradict.
                storage.free_ram = machine
                    .ram
                    .or(recipe.hardware.ram.map(|cap| cap.0))
                    .unwrap_or(machine.assumed_ram());
                storage.offload_dir = Some(ITS_DISK.into());
                storage.disk_bytes = Some(machine.nvme_bytes);
                hardware.rates = Some(rates(machine, model.precision()));
                budgets::plan_beside_page_tables(model, hardware, shape, updates)?
            }
        };
        bench_hooks::adjust(&mut plan)?;
        let chosen = BatchSizes {
            micro_batch_tokens: Some(plan.micro_batch_tokens),
            round_size: Some(plan.layout.round_size),
        };
        Ok(Fitted { plan, sizes: sizes.or(chosen) })
    }
}

fn rates(machine: &MachineProfile, precision: Precision) -> Rates {
    let workers = machine.gpus.iter().map(|gpu| WorkerRates {
        flops_per_second: gpu.flops_per_second,
        link_bytes_per_second: gpu.link_bytes_per_second,
    });
    let host = HostRates {
        memory: machine.memory_bytes_per_second,
        optimizer: machine.optimizer_bytes_per_second,
        read: machine.nvme_read_bytes_per_second,
        write: machine.nvme_write_bytes_per_second,
    };
    let speedup = machine.gpus.iter().map(|gpu| match precision {
        Precision::F16 => gpu.f16_speedup,
        Precision::Fp8 => gpu.fp8_speedup,
        Precision::Int8 => gpu.int8_speedup,
        Precision::F32 | Precision::Bf16 => 1.0,
    });
    let fast_effort = speedup.fold(f64::INFINITY, f64::min).recip();
    Rates { workers: workers.collect(), effort: Vec::new(), fast_effort, host, are_timed: false }
}

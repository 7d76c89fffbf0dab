//! What a job will take, worked out before any weight is read.

use std::fmt;

use rpipe_engine::{Cause, StateClass, describe_shares, human_budget, human_bytes};
use rpipe_recipes::{MachineProfile, Outline};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::advice::Advice;
use crate::error::Result;
use crate::event::Event;
use crate::job::estimate::{Estimate, class_name, human_time};
use crate::recipe::Recipe;
use crate::resolve::disk_costs;
use crate::resolve::job::{Request, resolve};
use crate::resolve::machine::TargetMachine;
use crate::resolve::source::ModelUse;
use crate::resolve::workers::Workers;

/// A job's memory, speed and bottleneck. Of the model it needs only `config.json`.
///
/// Its `Display` is a report for people, whose wording may change.
pub struct Plan {
    estimate: Estimate,
    /// The name of a machine that was described, rather than timed.
    machine: Option<String>,
    /// The changes that would help, the best last.
    advice: Vec<Advice>,
}

impl Plan {
    /// For this machine, as [`crate::Job::prepare`] would plan it. The machine is timed for a few
    /// seconds, unless that has been done in the last day.
    pub fn new(recipe: &Recipe, mut observer: impl FnMut(Event)) -> Result<Self> {
        let workers = Workers::find(&recipe.0.hardware.devices, &mut observer)?;
        Self::at(&TargetMachine::Here(workers), recipe, &mut observer)
    }

    /// For another machine: a built-in name such as `8x4090` or `4090+3090`, or the path of a machine file. That
    /// replaces `hardware.devices`; the recipe's caps still hold.
    pub fn for_machine(
        recipe: &Recipe,
        machine: &str,
        observer: impl FnMut(Event),
    ) -> Result<Self> {
        Self::for_profile(recipe, MachineProfile::find(machine)?, observer)
    }

    /// The same with so much RAM installed, such as `64GiB`, of which the system keeps a part.
    pub fn for_machine_with_ram(
        recipe: &Recipe,
        machine: &str,
        ram: &str,
        observer: impl FnMut(Event),
    ) -> Result<Self> {
        Self::for_profile(
            recipe,
            MachineProfile::find(machine)?.with_installed_ram(ram.parse()?)?,
            observer,
        )
    }

    fn for_profile(
        recipe: &Recipe,
        machine: MachineProfile,
        mut observer: impl FnMut(Event),
    ) -> Result<Self> {
        let plan = Self::at(&TargetMachine::Described(machine), recipe, &mut observer)?;
        if plan.estimate.needs_offload_dir() && recipe.0.hardware.offload_dir.is_none() {
            let help = format!(
                "set it to a folder with {} free",
                human_bytes(plan.estimate.offloaded_bytes())
            );
            let problem =
                "this plan keeps state on the machine's NVMe, and hardware.offload_dir is not set";
            observer(Event::Warning { problem, help: &help });
        }
        Ok(plan)
    }

    fn at(
        target: &TargetMachine,
        recipe: &Recipe,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let chosen = &recipe.0.hardware;
        let request =
            Request { recipe: &recipe.0, target, purpose: ModelUse::Training, earlier: None };
        let estimate = resolve::<Outline>(request, None, observer)?.estimate;
        let machine = if let TargetMachine::Described(machine) = target {
            Some(machine.name.clone())
        } else {
            None
        };
        disk_costs::warn_of_wear(&estimate, observer);
        disk_costs::warn_of_room(&estimate, observer);
        let advice = Advice::all(target, &estimate, chosen);
        Ok(Self { estimate, machine, advice })
    }

    /// The figures, as an object whose fields `docs/commands.md` lists. More may be added.
    pub fn to_json(&self) -> String {
        format!("{:#}", self.figures())
    }

    fn figures(&self) -> Value {
        let Estimate { plan, outline, traffic, forecast, .. } = &self.estimate;
        let workers = plan.hardware.workers.iter().enumerate();
        let workers = workers.map(|(at, worker)| json!({ "name": worker.name, "vram_bytes": plan.layout.device_bytes(at), "work_share": plan.layout.share_of_work(at) }));
        let share =
            |cause| (cause_key(cause).into(), json!(forecast.shares.get(&cause).unwrap_or(&0.0)));
        let advice = self.advice.iter().map(|advice| {
            json!({
                "change": advice.key(),
                "speedup": advice.speedup,
                "text": advice.text(&self.estimate),
                "accuracy": advice.accuracy(),
            })
        });
        let advice = Vec::from_iter(advice);
        json!({
            "machine": self.machine,
            "rates": if plan.hardware.is_timed() { "calibrated" } else { "estimated" },
            "vram_bytes": plan.device_bytes(),
            "ram_bytes": plan.ram_bytes(),
            "nvme_bytes": self.estimate.offloaded_bytes(),
            "workers": workers.collect::<Vec<_>>(),
            "micro_batch_tokens": plan.micro_batch_tokens,
            "round_size": plan.layout.round_size,
            "tokens_per_second": self.estimate.tokens_per_second(),
            "step_seconds": self.estimate.step_seconds(),
            "steps": outline.steps,
            "total_seconds": self.estimate.total_seconds(),
            "step_read_bytes": traffic.read,
            "step_write_bytes": traffic.written,
            "total_write_bytes": self.estimate.written_bytes(),
            "checkpoint_bytes": self.estimate.checkpoint_bytes(),
            "bottleneck": cause_key(forecast.bottleneck),
            "time_shares": Map::from_iter(Cause::ALL.map(share)),
            "advice": advice.last(),
            "all_advice": advice,
        })
    }

    /// The simulated schedule, as an SVG.
    pub fn to_svg(&self) -> String {
        let Estimate { recipe, forecast, .. } = &self.estimate;
        let model = &recipe.0.model.path;
        let machine = self.machine.as_deref().unwrap_or("this machine");
        let title = format!(
            "{model} on {machine}: a simulated step of {} micro-batches",
            forecast.micro_batches
        );
        forecast.timeline.to_svg(&(forecast.steps.start..forecast.steps.start + 1), &title)
    }
}

fn cause_key(cause: Cause) -> &'static str {
    match cause {
        Cause::Compute => "compute",
        Cause::Link => "link",
        Cause::Disk => "disk",
        Cause::Optimizer => "optimizer",
        Cause::OtherWorkers => "pipeline",
        Cause::Host => "host",
    }
}

/// With the fields of [`Plan::to_json`].
impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.figures().serialize(serializer)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let estimate @ Estimate { plan, forecast, .. } = &self.estimate;
        let ram = human_budget(plan.hardware.storage.budget());
        let name = self.machine.as_deref().unwrap_or("this one");
        let rates = if plan.hardware.is_timed() {
            "from a short timing"
        } else {
            "estimates, not measurements"
        };
        writeln!(f, "machine  {name}, with {ram} of RAM to use; its rates are {rates}")?;
        writeln!(f, "{estimate}")?;
        let step = human_time(estimate.step_seconds());
        let shares = describe_shares(&forecast.shares);
        writeln!(f, "         a step takes {step}; workers spend {shares}")?;
        let in_ram =
            StateClass::ALL.map(|class| (class_name(class), plan.placed(class).in_ram as u64));
        let rest = plan.ram_bytes() - in_ram.iter().map(|(_, bytes)| bytes).sum::<u64>();
        let parts = in_ram
            .into_iter()
            .chain([("buffers and the program", rest)])
            .filter(|(_, bytes)| *bytes > 0);
        let parts =
            Vec::from_iter(parts.map(|(name, bytes)| format!("{name} {}", human_bytes(bytes))));
        writeln!(f, "in RAM   {}", parts.join(", "))?;
        if estimate.lacking_bytes() == 0 {
            let result = human_bytes(self.estimate.saved_bytes());
            writeln!(f, "writes   only checkpoints and the result, which is {result}")?;
        }
        let lines = self.advice.iter().map(|advice| {
            let cost = advice.accuracy().map(|cost| format!("; {cost}")).unwrap_or_default();
            format!(
                "about {:.2} times as fast with {}{cost}",
                advice.speedup,
                advice.text(estimate)
            )
        });
        match Vec::from_iter(lines).join("\n         ") {
            none if none.is_empty() => {
                write!(
                    f,
                    "advice   more RAM, delayed updates, other formats, and a larger batch that leaves enough steps would each gain little"
                )
            }
            lines => write!(f, "advice   {lines}"),
        }
    }
}

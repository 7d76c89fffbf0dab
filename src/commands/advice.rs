//! The change that would speed a job up most, among those to its schedule and to its number formats.

use rpipe_devices::cpu;
use rpipe_engine::{Cause, Change, Placement, human_bytes};
use rpipe_recipes::{HardwareSection, Length, Objective, Precision, Quantize, Recipe};

use crate::job::estimate::Estimate;
use crate::resolve::job::{Request, resolve};
use crate::resolve::machine::TargetMachine;
use crate::resolve::source::ModelUse;

/// Each precision is timed by itself, so their rates may differ by this factor through noise alone. A
/// format that costs accuracy must also gain this much over one that costs less.
const CLEAR_GAIN: f64 = 1.2;
/// A larger batch must leave a run this many steps.
const FEWEST_STEPS: u64 = 50;

#[derive(Clone, Copy)]
pub(super) struct Advice {
    cure: Cure,
    /// The factor on the speed.
    pub speedup: f64,
}

#[derive(Clone, Copy)]
enum Cure {
    /// To the job as it was planned.
    Change(Change),
    Precision(Precision),
    Quantize(Quantize),
}

/// From the least cost in accuracy to the most. f16 comes late, as models overflow in it, and fp8
/// matmuls not at all, as they are no faster than it.
const FORMATS: [Cure; 5] = [
    Cure::Precision(Precision::Bf16),
    Cure::Quantize(Quantize::Fp8),
    Cure::Precision(Precision::Int8),
    Cure::Precision(Precision::F16),
    Cure::Quantize(Quantize::Nf4),
];

impl Advice {
    /// The best change to the schedule, and each format that is clearly faster than the more accurate
    /// ones, with the fastest of all last. `chosen` is what the recipe set.
    pub fn all(target: &TargetMachine, estimate: &Estimate, chosen: &HardwareSection) -> Vec<Self> {
        let keeps_its_steps = matches!(estimate.recipe.0.train.length, Length::Steps(_));
        let largest_factor = if keeps_its_steps {
            usize::MAX
        } else {
            (estimate.outline.steps / FEWEST_STEPS) as usize
        };
        let speed = estimate.tokens_per_second();
        let change = estimate.plan.advice(
            estimate.plan.tokens_per_second(&estimate.forecast),
            chosen.micro_batch_tokens,
            chosen.round_size,
            largest_factor,
        );
        // An objective's other work gains nothing from it.
        let share = estimate.forecast.step_seconds / estimate.step_seconds();
        let is_grpo = estimate.recipe.0.train.objective == Objective::Grpo;
        let change = change
            .filter(|(change, _)| !(is_grpo && matches!(change, Change::Delayed)))
            .map(|(change, speedup)| Self {
                cure: Cure::Change(change),
                speedup: (1.0 - share + share / speedup).recip(),
            })
            .filter(|advice| advice.speedup >= Change::WORTHWHILE);
        let mut all = Vec::<Self>::new();
        for cure in FORMATS.into_iter().filter(|cure| cure.may_help(target, estimate)) {
            let to_beat = all.last().map_or(1.0, |best| best.speedup);
            let speedup = cure.speed(target, estimate, chosen).unwrap_or(0.0) / speed;
            let is_harmless = matches!(cure, Cure::Precision(Precision::Bf16));
            let is_timed = estimate.plan.hardware.is_timed();
            let least = if is_harmless && !is_timed { Change::WORTHWHILE } else { CLEAR_GAIN };
            if speedup > least * to_beat {
                all.push(Self { cure, speedup });
            }
        }
        all.extend(change);
        all.sort_by(|a, b| a.speedup.total_cmp(&b.speedup));
        all
    }

    /// Its name in JSON.
    pub fn key(self) -> String {
        match self.cure {
            Cure::Change(Change::Sizes(..)) => "sizes".into(),
            Cure::Change(Change::MoreRam(_)) => "more_ram".into(),
            Cure::Change(Change::LargerBatch(_)) => "larger_batch".into(),
            Cure::Change(Change::Delayed) => "delayed".into(),
            Cure::Precision(precision) => precision.to_string(),
            Cure::Quantize(quantize) => format!("quantize_{quantize}"),
        }
    }

    /// What to set.
    pub fn text(self, estimate: &Estimate) -> String {
        let is_forced_out = estimate.plan.hardware.storage.placement == Placement::Disk;
        match self.cure {
            Cure::Change(Change::MoreRam(bytes)) if is_forced_out => {
                format!("hardware.placement = \"auto\", with {} of RAM", human_bytes(bytes))
            }
            Cure::Change(Change::MoreRam(bytes)) => {
                format!("{} of RAM, which holds all state", human_bytes(bytes))
            }
            Cure::Change(Change::LargerBatch(factor)) => {
                let train = &estimate.recipe.0.train;
                let setting = format!("train.batch_size = {}", factor * train.batch_size);
                match train.length {
                    Length::Steps(_) => {
                        format!(
                            "{setting}, per token; the same steps then take {factor} times the rows"
                        )
                    }
                    Length::Epochs(_) => setting,
                }
            }
            Cure::Change(Change::Sizes(tokens, round)) => {
                format!("hardware.micro_batch_tokens = {tokens} and hardware.round_size = {round}")
            }
            Cure::Change(Change::Delayed) => "train.update = \"delayed\"".into(),
            Cure::Precision(_) | Cure::Quantize(_) => {
                let old = &estimate.recipe.0;
                let new = self.cure.applied_to(old);
                let precision = (new.train.precision != old.train.precision)
                    .then(|| format!("train.precision = \"{}\"", new.train.precision));
                let quantize = (new.model.quantize != old.model.quantize)
                    .then(|| format!("model.quantize = \"{}\"", new.model.quantize));
                Vec::from_iter(precision.into_iter().chain(quantize)).join(" and ")
            }
        }
    }

    /// What a format has cost in the short runs of `docs/performance.md`.
    pub fn accuracy(self) -> Option<&'static str> {
        match self.cure {
            Cure::Change(_) => None,
            Cure::Precision(Precision::Int8) => Some(
                "it cost small dense models under 0.5% in held-out loss, and may cost a mixture more",
            ),
            Cure::Precision(Precision::F16) => {
                Some("it moved a small model's loss by up to 0.5%, and some models overflow in it")
            }
            Cure::Precision(_) => Some("it cost a small model under 0.1% in held-out loss"),
            Cure::Quantize(Quantize::Nf4) => {
                Some("it cost a small model 3% to 5% in held-out loss")
            }
            Cure::Quantize(_) => Some("it cost a small model 0.15% in held-out loss"),
        }
    }
}

impl Cure {
    /// Whether it is worth planning, which may mean timing the machine once more.
    fn may_help(self, target: &TargetMachine, estimate: &Estimate) -> bool {
        let recipe = &estimate.recipe.0;
        let precision = recipe.train.precision;
        let computing = estimate.forecast.shares.get(&Cause::Compute).copied().unwrap_or(0.0);
        match self {
            Self::Change(_) => false,
            Self::Precision(Precision::Bf16) => {
                let is_faster = cpu::has_native_bf16() || estimate.plan.uses_disk;
                target.on_cpu() && precision == Precision::F32 && is_faster
            }
            Self::Precision(Precision::F16) => !target.on_cpu() && precision == Precision::Bf16,
            Self::Precision(other) => precision != other,
            Self::Quantize(other) => {
                estimate.recipe.trains_adapter()
                    && recipe.model.quantize != other
                    && computing * CLEAR_GAIN < 1.0
            }
        }
    }

    /// The recipe in this format. Matmuls in 8 bits and quantisation exclude each other.
    fn applied_to(self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        match self {
            Self::Change(_) => {}
            Self::Precision(precision) => {
                recipe.train.precision = precision;
                if precision == Precision::Int8 {
                    recipe.model.quantize = Quantize::None;
                }
            }
            Self::Quantize(quantize) => {
                recipe.model.quantize = quantize;
                if matches!(recipe.train.precision, Precision::Fp8 | Precision::Int8) {
                    recipe.train.precision = Precision::Bf16;
                }
            }
        }
        recipe
    }

    /// The job's tokens a second in this format, unless it is refused.
    fn speed(
        self,
        target: &TargetMachine,
        estimate: &Estimate,
        chosen: &HardwareSection,
    ) -> Option<f64> {
        let mut recipe = self.applied_to(&estimate.recipe.0);
        recipe.hardware = chosen.clone();
        let request =
            Request { recipe: &recipe, target, purpose: ModelUse::Training, earlier: None };
        let changed = resolve(request, Some(estimate.outline.clone()), &mut |_| {}).ok()?;
        Some(changed.estimate.tokens_per_second())
    }
}

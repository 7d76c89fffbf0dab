//! What a job will take, and a few lines that say so.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rpipe_engine::{
    Assignment, Cause, ExecutionPlan, Forecast, Prefetch, StateClass, Traffic, human_bytes,
};
use rpipe_recipes::{Objective, Outline, SaveEvery};

use crate::recipe::Recipe;

pub(crate) struct Estimate {
    /// With what was chosen and planned filled in.
    pub recipe: Recipe,
    pub plan: Arc<ExecutionPlan>,
    pub outline: Outline,
    /// What a mean step asks of the disk.
    pub traffic: Traffic,
    pub scratch_bytes: u64,
    pub forecast: Forecast,
    model_folder: PathBuf,
}

impl Estimate {
    pub fn new(
        recipe: rpipe_recipes::Recipe,
        plan: ExecutionPlan,
        outline: Outline,
        model_folder: &Path,
    ) -> Self {
        Self {
            recipe: Recipe(recipe),
            outline,
            traffic: plan.traffic(),
            scratch_bytes: plan.scratch_bytes(),
            forecast: plan.forecast(Prefetch::On),
            plan: Arc::new(plan),
            model_folder: model_folder.into(),
        }
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.plan.tokens_per_second(&self.forecast)
            * (self.forecast.step_seconds / self.step_seconds())
    }

    /// Of a typical step, with all that its objective does besides the two passes.
    pub fn step_seconds(&self) -> f64 {
        let rpipe_recipes::Recipe { train, grpo, .. } = &self.recipe.0;
        let more = match train.objective {
            Objective::Sft | Objective::Dpo => 0.0,
            Objective::Kto => self.forward_seconds(),
            Objective::Grpo if grpo.beta > 0.0 => self.rollout_seconds() + self.forward_seconds(),
            Objective::Grpo => self.rollout_seconds(),
        };
        self.forecast.step_seconds + more
    }

    fn rollout_seconds(&self) -> f64 {
        let length = self.plan.shape.rollouts.map_or(0, |it| it.length);
        self.plan.rollout_seconds(self.recipe.0.grpo.max_tokens.min(length))
    }

    /// Of a typical step's forward pass alone.
    fn forward_seconds(&self) -> f64 {
        let units = &self.plan.layout.costs.units;
        let forward: f64 = units.iter().map(|unit| unit.forward_flops).sum();
        let backward: f64 = units.iter().map(|unit| unit.backward_flops).sum();
        self.forecast.step_seconds * forward / (forward + backward)
    }

    /// Of the scores that DPO and KTO take before their first step.
    fn reference_seconds(&self) -> f64 {
        let train = &self.recipe.0.train;
        let steps =
            self.outline.steps.min(self.outline.counts.examples.div_ceil(train.batch_size) as u64);
        let passes = match train.objective {
            Objective::Sft | Objective::Grpo => 0.0,
            Objective::Dpo => 1.0,
            Objective::Kto => 2.0,
        };
        passes * steps as f64 * self.forward_seconds()
    }

    fn describe_objective(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rpipe_recipes::Recipe { train, grpo, .. } = &self.recipe.0;
        let scoring = human_time(self.reference_seconds());
        match train.objective {
            Objective::Sft => Ok(()),
            Objective::Dpo => {
                writeln!(f, "         by DPO; scoring the reference first takes about {scoring}")
            }
            Objective::Kto => {
                writeln!(f, "         by KTO; scoring the reference first takes about {scoring}")
            }
            Objective::Grpo => writeln!(
                f,
                "         by GRPO, on {} answers to each prompt; drawing a step's takes about {}, at {} tokens each",
                grpo.generations,
                human_time(self.rollout_seconds()),
                grpo.max_tokens,
            ),
        }
    }

    /// Of the steps alone, without loading and saving.
    pub fn total_seconds(&self) -> f64 {
        match self.recipe.0.train.objective {
            Objective::Grpo => self.outline.steps as f64 * self.step_seconds(),
            _ => self.outline.run_tokens / self.tokens_per_second() + self.reference_seconds(),
        }
    }

    /// The steps between evaluations, if there are held-out rows.
    pub fn eval_every(&self) -> Option<u64> {
        let train = &self.recipe.0.train;
        let Outline { counts, held_out, .. } = &self.outline;
        let epoch = counts.examples.div_ceil(train.batch_size) as u64;
        (held_out.examples > 0).then(|| train.eval_every.unwrap_or(epoch))
    }

    /// The most checkpoints that the run saves, if it takes `slack` times as long as planned. The last is
    /// that of its end.
    pub fn saves(&self, slack: f64) -> u64 {
        let most = self.outline.steps - 1;
        let regular = match self.recipe.0.output.save_every {
            SaveEvery::Steps(steps) => most / steps,
            SaveEvery::Seconds(time) => (slack * self.total_seconds()) as u64 / time,
            SaveEvery::Never => return 0,
        };
        most.min(regular.saturating_add(self.eval_every().map_or(0, |every| most / every))) + 1
    }

    /// The newest, and the best.
    pub fn kept_checkpoints(&self) -> u64 {
        self.recipe.0.output.keep_checkpoints as u64 + u64::from(self.eval_every().is_some())
    }

    /// About the bytes of the result's weights.
    pub fn saved_bytes(&self) -> u64 {
        self.plan.saved_bytes() + self.carried_bytes()
    }

    /// About the bytes of a checkpoint.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.plan.checkpoint_bytes() + self.carried_bytes()
    }

    /// Those of a vision tower and the like, which are known only once the weights are fetched.
    pub fn carried_bytes(&self) -> u64 {
        self.plan.model.carried_bytes(&self.model_folder)
    }

    /// By the steps, by filling the scratch file at the start, by checkpoints and by the result.
    pub fn written_bytes(&self) -> u64 {
        let steps = self.traffic.written.saturating_mul(self.outline.steps);
        let saved = self.saves(1.0).saturating_mul(self.checkpoint_bytes());
        steps.saturating_add(saved).saturating_add(self.lacking_bytes() + self.saved_bytes())
    }

    /// The scratch file, and the weights that rpipe quantises.
    pub fn offloaded_bytes(&self) -> u64 {
        self.scratch_bytes + self.plan.cache().map_or(0, |(_, bytes)| bytes)
    }

    /// Whether any of those is more than a convenience.
    pub fn needs_offload_dir(&self) -> bool {
        self.plan.uses_disk && self.offloaded_bytes() > 0
    }

    /// The offload folder, if the run will need room there, and how much.
    pub fn scratch(&self) -> Option<(&Path, u64)> {
        let folder = &self.plan.hardware.storage.offload_dir;
        let bytes = self.lacking_bytes();
        folder.as_deref().filter(|_| bytes > 0).map(|folder| (folder, bytes))
    }

    /// [`Estimate::offloaded_bytes`], without a copy that an earlier run has made.
    pub fn lacking_bytes(&self) -> u64 {
        self.scratch_bytes + self.plan.uncached_bytes()
    }

    /// The folder of the scratch file, if there is one.
    pub fn scratch_folder(&self) -> Option<&PathBuf> {
        self.plan.hardware.storage.offload_dir.as_ref().filter(|_| self.scratch_bytes > 0)
    }

    fn describe_disk(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let on_disk = StateClass::ALL.into_iter().filter_map(|class| {
            let bytes = self.plan.layout.placed(class).on_disk;
            (bytes > 0).then(|| format!("{} {}", class_name(class), human_bytes(bytes as u64)))
        });
        writeln!(f, "on disk  {}", on_disk.collect::<Vec<_>>().join(", "))?;
        let Some(folder) = self.scratch_folder() else {
            let files = self.plan.cache().map_or("the checkpoint's files", |_| "that copy");
            return writeln!(f, "         read from {files}; steps write nothing");
        };
        let [scratch, read, written, total] =
            [self.scratch_bytes, self.traffic.read, self.traffic.written, self.written_bytes()]
                .map(human_bytes);
        writeln!(f, "         {scratch} of scratch space in {}", folder.display())?;
        writeln!(
            f,
            "         a step reads {read} and writes {written}; the run writes about {total}"
        )
    }

    fn describe_stages(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ExecutionPlan { model, layout, micro_batch_tokens, .. } = &*self.plan;
        let partition = &layout.partition;
        let units = layout.costs.units.len();
        let weights = match (0..units).filter(|&unit| layout.is_streamed(unit)).count() {
            streamed if streamed == units || model.is_full() => "streamed from the host",
            0 => "resident on the device",
            _ => "partly resident on the device, and the rest streamed",
        };
        let checkpointing = match layout.held.start {
            0 => "no activation checkpointing".into(),
            count => {
                format!("activation checkpointing up to {}", model.describe(&(count - 1..count)))
            }
        };
        writeln!(f, "plan     weights {weights}; {checkpointing}")?;

        let mut batches = format!("micro-batches of up to {micro_batch_tokens} tokens");
        if self.outline.counts.longest > *micro_batch_tokens {
            batches += ", or of one longer row";
        }
        let mut notes = vec![batches];
        let forward = partition.forward.len();
        let backward = partition.backward.len();
        if forward + backward > 1 {
            notes.push(format!("pipeline stages: {forward} forward, {backward} backward; micro-batches in a round: {}", layout.round_size));
        }
        let attention_outputs = layout
            .keeps_attention
            .clone()
            .filter(|&unit| layout.costs.units[unit].attention_output > 0)
            .count();
        notes.extend((attention_outputs > 0).then(|| {
            format!("attention outputs saved, not recomputed, in {attention_outputs} layers")
        }));
        notes.extend(layout.keeps_unpacked().then(|| "weights dequantised once a stage".into()));
        let used = layout.used_workers();
        let unused = Vec::from_iter(
            (0..layout.workers()).filter(|at| !used.contains(at)).map(|at| at.to_string()),
        );
        notes.extend((!unused.is_empty()).then(|| {
            format!("unused, as it would not speed up the run: worker {}", unused.join(", "))
        }));
        if used.len() > 1 {
            notes.push(match partition.assignment {
                Assignment::Stages => "pipeline parallel: workers take stages in turn".into(),
                Assignment::Rounds => "data parallel: each worker runs every stage".into(),
            });
        }
        notes.extend(
            (partition.slices > 1)
                .then(|| format!("the LM head is split into {} stages", partition.slices)),
        );
        notes.iter().try_for_each(|note| writeln!(f, "         {note}"))
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let plan @ ExecutionPlan { model, hardware, layout, .. } = &*self.plan;
        let recipe = &self.recipe.0;
        let counts = self.outline.counts;
        let family = &model.architecture().family;
        let precision = recipe.train.precision;
        writeln!(f, "model    {} ({family}) in {precision}", recipe.model.path)?;
        if let Some(packing) = model.copy_packing().or(model.packing()) {
            let copy = plan.cache().map(|(folder, bytes)| {
                format!(
                    "; a copy of {} is made once, and stays in {}",
                    human_bytes(bytes),
                    folder.display()
                )
            });
            let share = 100.0 * model.packed_parameters() as f64 / model.frozen_parameters() as f64;
            let copy = copy.unwrap_or_default();
            writeln!(f, "         {share:.0}% of its weights are in {packing}{copy}")?;
        }
        let what = model.lora().map_or("the whole model".into(), |lora| {
            let tables = lora.tables.modules().into_iter().map(|name| format!(" and {name}"));
            format!("a LoRA adapter of rank {}{}", lora.rank, String::from_iter(tables))
        });
        writeln!(f, "training {what}, {} trainable parameters", model.trained_parameters())?;
        let examples = counts.examples;
        let tokens = counts.tokens;
        let targets = counts.target_tokens;
        self.describe_objective(f)?;
        match recipe.train.objective {
            Objective::Grpo => writeln!(f, "data     {examples} prompts, {tokens} tokens"),
            Objective::Dpo => writeln!(
                f,
                "data     {examples} pairs, {tokens} tokens, {targets} of them in the loss"
            ),
            _ => writeln!(
                f,
                "data     {examples} examples, {tokens} tokens, {targets} of them in the loss"
            ),
        }?;
        if let Some(every) = self.eval_every() {
            let rows = self.outline.held_out.examples;
            let s = if every == 1 { "" } else { "s" };
            writeln!(f, "         {rows} more are held out, and evaluated every {every} step{s}")?;
        }
        let names = hardware.workers.chunk_by(|a, b| a.name == b.name).map(|alike| match alike {
            [one] => one.name.clone(),
            _ => format!("{} × {}", alike.len(), alike[0].name),
        });
        writeln!(f, "devices  {}", names.collect::<Vec<_>>().join(", "))?;
        let [each, host] = [plan.device_bytes(), plan.ram_bytes()].map(human_bytes);
        let is_even =
            (0..layout.workers()).all(|at| human_bytes(layout.device_bytes(at) as u64) == each);
        writeln!(
            f,
            "memory   {}{each} on each device, plus {host} of RAM for weights and training state",
            if is_even { "" } else { "up to " }
        )?;
        if plan.uses_disk {
            self.describe_disk(f)?;
        }
        self.describe_stages(f)?;
        let output = &recipe.output;
        let size = human_bytes(self.checkpoint_bytes());
        match (output.save_every, output.keep_checkpoints) {
            (SaveEvery::Never, _) => {
                writeln!(f, "saves    a checkpoint of {size}, only if cut short")?
            }
            (every, kept) => {
                let best = self.eval_every().map_or("", |_| " and the best");
                writeln!(
                    f,
                    "saves    a checkpoint of {size} every {every} and at the end, and keeps the newest {kept}{best}"
                )?
            }
        }
        let bound = bound_name(self.forecast.bottleneck);
        let rate = self.tokens_per_second();
        let steps = self.outline.steps;
        write!(
            f,
            "estimate {rate:.*} tokens/s, bound by {bound}; {} for {steps} step{}",
            usize::from(rate < 100.0),
            human_time(self.total_seconds()),
            if steps == 1 { "" } else { "s" },
        )
    }
}

/// What a run is bound by.
pub(crate) fn bound_name(cause: Cause) -> &'static str {
    match cause {
        Cause::Compute => "compute",
        Cause::Link => "transfers to and from the devices",
        Cause::Disk => "the disk",
        Cause::Optimizer => "the optimizer",
        Cause::OtherWorkers => "the pipeline bubble",
        Cause::Host => "the host",
    }
}

pub(crate) fn class_name(class: StateClass) -> &'static str {
    match class {
        StateClass::Trained => "trained weights",
        StateClass::Sums => "gradients",
        StateClass::Kept => "activations",
        StateClass::State => "optimizer state",
        StateClass::Frozen => "frozen weights",
        StateClass::Table => "the embedding",
    }
}

pub(crate) fn human_time(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes"), (0.5, "")];
    match units.into_iter().find(|(length, _)| seconds >= 2.0 * length) {
        None => format!("{:.0} ms", (1e3 * seconds).ceil()),
        Some((_, "")) => format!("{seconds:.1} s"),
        Some((length, name)) => format!("{:.1} {name}", seconds / length),
    }
}

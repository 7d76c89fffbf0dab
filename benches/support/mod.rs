//! A shape, by default SmolLM2-135M's, on workers that it does not fit, and the time of its steps.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rpipe_devices::cpu::{self, Cpu};
use rpipe_devices::cuda::Cuda;
use rpipe_devices::{Device, Precision, random};
use rpipe_engine::{
    AdamW, Architecture, Base, Checkpoint, Clipping, Example, ExecutionPlan, Folder, Hardware,
    Lora, Method, Model, Moments, Packing, Placement, Prefetch, Result, Start, StepShape, Storage,
    Trace, Trainer, TrainerSettings, UpdateMode, Updates, Weights, WorkerSpec,
};
use rpipe_standin::Pace;
use serde_json::Value;

pub const ROW_LENGTH: usize = 128;
const TIMED_STEPS: usize = 3;

/// What is trained, and how it is updated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Lora,
    FullDelayed,
    FullUnclipped,
    FullClipped,
}

impl Mode {
    /// Those that the command line names, or else all.
    pub fn chosen() -> Vec<Self> {
        let all = [Self::Lora, Self::FullDelayed, Self::FullUnclipped, Self::FullClipped];
        let named = all.into_iter().filter(|mode| std::env::args().any(|word| word == mode.name()));
        Some(named.collect::<Vec<_>>()).filter(|named| !named.is_empty()).unwrap_or(all.into())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Lora => "lora",
            Self::FullDelayed => "full-delayed",
            Self::FullUnclipped => "full-unclipped",
            Self::FullClipped => "full-clipped",
        }
    }
}

/// Llama-3.1-8B at a quarter of its width.
pub const NARROW_LLAMA: &str = r#"{
    "model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 32, "vocab_size": 32064,
    "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2
}"#;

/// The bytes a second of the links and of the disk, where they are slowed.
#[derive(Clone, Copy, Default)]
pub struct Slowed {
    pub link: Option<f64>,
    pub disk: Option<f64>,
}

#[derive(Clone)]
pub struct Run {
    /// A `config.json`.
    pub shape: &'static str,
    pub rank: usize,
    pub quantize: Option<Packing>,
    /// The layers, the vocabulary and the workers' memory are divided by this.
    pub divisor: u64,
    pub mode: Mode,
    pub workers: usize,
    /// If they are paced cards and not the CPU. The process must have been started on such cards.
    pub pace: Option<Pace>,
    /// The memory of each, before it is divided. By default, what the default shape does not fit.
    pub vram: Option<u64>,
    /// The most threads of each CPU worker.
    pub cores: usize,
    /// In a step.
    pub rows: usize,
    pub row_length: usize,
    /// In a step, each of one-row micro-batches. By default the planner chooses both.
    pub rounds: Option<usize>,
    /// Whether the state is on disk.
    pub on_disk: bool,
    /// The RAM that then holds an adapter's own state, and little else. By default none does.
    pub adapter_ram: Option<u64>,
    pub slowed: Slowed,
    /// What the planner is told instead.
    pub planned_for: Option<Slowed>,
    pub prefetch: Prefetch,
    /// Holds the checkpoint, and the scratch file.
    pub folder: PathBuf,
}

impl Run {
    /// LoRA in RAM, on a checkpoint of random weights that lasts as long as the returned folder.
    pub fn new(divisor: u64) -> Result<(Self, tempfile::TempDir)> {
        Self::of(include_str!("../shapes/smollm2-135m/config.json"), divisor)
    }

    /// The same, of another shape.
    pub fn of(shape: &'static str, divisor: u64) -> Result<(Self, tempfile::TempDir)> {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("target is writable");
        let run = Self {
            shape,
            rank: 16,
            quantize: None,
            divisor,
            mode: Mode::Lora,
            workers: 1,
            pace: None,
            vram: None,
            cores: usize::MAX,
            rows: 8,
            row_length: ROW_LENGTH,
            rounds: Some(1),
            on_disk: false,
            adapter_ram: None,
            slowed: Slowed::default(),
            planned_for: None,
            prefetch: Prefetch::On,
            folder: folder.path().into(),
        };
        let maker = Self { mode: Mode::FullClipped, vram: Some(u64::MAX), ..run.clone() };
        maker.trainer(&Weights::Random(1))?.save(&Folder::new(&run.folder), &Base::default())?;
        Ok((run, folder))
    }

    pub fn plan(&self) -> Result<ExecutionPlan> {
        let mut config: Value = serde_json::from_str(self.shape).expect("the shape is JSON");
        for key in ["num_hidden_layers", "vocab_size"] {
            config[key] = config[key].as_u64().map(|size| size / self.divisor).into();
        }
        let config = Architecture::parse(&config, Path::new("config.json"))?;
        let lora = Lora::new(self.rank, 32.0);
        let (method, vram) = match self.mode {
            Mode::Lora => (Method::Lora(lora), 320 << 20),
            _ => (Method::Full, 640 << 20),
        };
        let mut storage = Storage { frozen_in_files: true, ..Storage::default() };
        if self.on_disk {
            storage.offload_dir = Some(self.folder.clone());
            storage.disk.rate = self.slowed.disk;
            (storage.placement, storage.ram) = match (self.mode, self.adapter_ram) {
                (Mode::Lora, Some(ram)) => (Placement::Auto, ram),
                _ => (Placement::Disk, 512 << 20),
            };
        }
        let hardware = Hardware {
            workers: self.devices()?.iter().map(|device| WorkerSpec::of(device.as_ref())).collect(),
            rates: None,
            moments: Moments::F32,
            vram: self.vram.unwrap_or(vram) / self.divisor,
            storage,
            micro_batch_tokens: self.rounds.map(|_| self.row_length),
            round_size: self.rounds.map(|rounds| self.rows / rounds),
        };
        let steps = vec![vec![self.row_length; self.rows]];
        let shape = StepShape {
            steps,
            loss_token_share: 1.0,
            longest_row: self.row_length,
            about_longest_row: None,
            rollouts: None,
        };
        let delayed = self.mode == Mode::FullDelayed;
        let mode = if delayed { UpdateMode::Delayed } else { UpdateMode::Exact };
        let update = Updates { mode, clipping: Clipping::to(self.max_grad_norm()) };
        let mut model =
            self.quantize.into_iter().try_fold(Model::new(config, method)?, Model::quantized)?;
        if self.pace.is_some() {
            model = model.in_precision(Precision::Bf16)?;
        }
        let nominal = ExecutionPlan::new(Arc::new(model), hardware, shape, update)?;
        // As in a real run, but what is slowed is told to the planner, not timed.
        let unslowed = Self { slowed: Slowed::default(), ..self.clone() }.devices()?;
        let mut rates = nominal.calibrate(&unslowed, &self.folder)?;
        let told = self.planned_for.unwrap_or(self.slowed);
        for worker in &mut rates.workers {
            worker.link_bytes_per_second = told.link.unwrap_or(worker.link_bytes_per_second);
        }
        if let Some(rate) = told.disk {
            rates.host.read = rate;
            rates.host.write = rate;
        }
        Ok(nominal.with_rates(rates))
    }

    fn max_grad_norm(&self) -> Option<f64> {
        (self.mode != Mode::FullUnclipped).then_some(1.0)
    }

    /// On paced cards, it also sets the links' rate for the whole process.
    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        if let Some(pace) = self.pace {
            rpipe_standin::set_link_rate(self.slowed.link.unwrap_or(pace.link_bytes_per_second));
            return (0..self.workers).map(|card| Ok(Arc::new(Cuda::open(card)?) as _)).collect();
        }
        let threads = NonZeroUsize::new(cpu::cores().get().div_ceil(self.workers).min(self.cores));
        let options =
            cpu::CpuOptions { threads, link_rate: self.slowed.link, ..cpu::CpuOptions::default() };
        (0..self.workers).map(|_| Ok(Arc::new(Cpu::open(options.clone())?) as _)).collect()
    }

    fn trainer(&self, weights: &Weights) -> Result<Trainer> {
        let adam = AdamW { betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.0 };
        let max_grad_norm = self.max_grad_norm();
        let settings = TrainerSettings {
            adam,
            max_grad_norm,
            seed: 1,
            prefetch: self.prefetch,
            patience: Duration::MAX,
        };
        let start = Start { weights, adapter: None, resume: None };
        Trainer::new(Arc::new(self.plan()?), self.devices()?, start, settings)
    }

    /// The shortest step. Other work on the machine only ever lengthens one.
    pub fn time(&self) -> Result<(f64, Trace)> {
        let (steps, trace) = self.time_steps()?;
        Ok((steps.into_iter().fold(f64::INFINITY, f64::min), trace))
    }

    /// A few steps, from loss to loss, once updates are under way.
    pub fn time_steps(&self) -> Result<(Vec<f64>, Trace)> {
        let vocabulary = self.plan()?.model.architecture().vocabulary as u64;
        let mut trainer = self.trainer(&Weights::Checkpoint(Checkpoint::open(&self.folder)?))?;
        let token = |at| (random::bits(1, at as u64) % vocabulary) as u32;
        let ids: Vec<_> = (0..self.rows * self.row_length).map(token).collect();
        let labels: Vec<_> = ids.iter().copied().map(Some).collect();
        let rows = ids.chunks(self.row_length).zip(labels.chunks(self.row_length));
        let rows: Vec<_> =
            rows.map(|(input_ids, labels)| Example { input_ids, labels, weights: None }).collect();

        let mut running = None;
        let mut losses_at = Vec::new();
        for step in 0..TIMED_STEPS + 3 {
            let mut next = None;
            if step < TIMED_STEPS + 2 {
                next = Some(trainer.forward_backward(&rows, 1e-5)?);
                trainer.step()?;
            }
            if let Some(earlier) = std::mem::replace(&mut running, next) {
                earlier.loss()?;
                losses_at.push(Instant::now());
            }
        }
        let steps = losses_at[1..].windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64());
        Ok((steps.collect(), trainer.trace()?))
    }
}

//! A small job whose every part a test can change.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rpipe_devices::cpu::{Cpu, CpuOptions};
use rpipe_devices::{
    Device, HostMemory, Needs, Nominal, Precision, Region, Stream, StreamRole, random,
};
use rpipe_engine::{
    AdamW, Adapter, Architecture, Base, Clipping, Example, ExecutionPlan, Folder, Hardware, Layout,
    Lora, Method, Model, Moments, Prefetch, Result, Resume, Start, StepReport, StepShape, Storage,
    Tables, TargetModules, Trace, Trainer, TrainerSettings, UpdateMode, Updates, Weights,
    WorkerSpec,
};
use serde_json::json;

const VOCABULARY: u64 = 67;

#[derive(Clone)]
pub struct Row {
    pub ids: Vec<u32>,
    pub labels: Vec<Option<u32>>,
}

impl Row {
    /// Random tokens, the last `targets` of which are targets.
    pub fn new(seed: u64, length: usize, targets: usize) -> Self {
        let ids: Vec<_> =
            (0..length as u64).map(|at| (random::bits(seed, at) % VOCABULARY) as u32).collect();
        let labels = ids.iter().enumerate().map(|(at, &id)| (at + targets >= length).then_some(id));
        Self { labels: labels.collect(), ids }
    }
}

/// Steps of differing numbers of rows, of differing lengths.
pub fn varied_steps(count: u64) -> Vec<Vec<Row>> {
    let row = |seed: u64| {
        let length = 2 + random::bits(7, seed) as usize % 30;
        Row::new(seed, length, 1 + length / 2)
    };
    (0..count)
        .map(|step| (0..[9, 7, 1, 8][step as usize % 4]).map(|at| row(16 * step + at)).collect())
        .collect()
}

pub fn cpu(options: CpuOptions) -> Arc<dyn Device> {
    Arc::new(Cpu::open(options).unwrap())
}

/// A device whose streams a test stands in front of.
pub struct Wrapped {
    inner: Arc<dyn Device>,
    wrap: Box<Wrap>,
}

type Wrap = dyn Fn(Box<dyn Stream>) -> Box<dyn Stream> + Send + Sync;

impl Wrapped {
    pub fn device(
        inner: Arc<dyn Device>,
        wrap: impl Fn(Box<dyn Stream>) -> Box<dyn Stream> + Send + Sync + 'static,
    ) -> Arc<dyn Device> {
        Arc::new(Self { inner, wrap: Box::new(wrap) })
    }
}

impl Device for Wrapped {
    fn name(&self) -> String {
        self.inner.name()
    }
    fn free_memory(&self) -> Result<u64> {
        self.inner.free_memory()
    }
    fn nominal(&self) -> Nominal {
        self.inner.nominal()
    }
    fn supports(&self, needs: &Needs) -> Result<()> {
        self.inner.supports(needs)
    }
    fn alloc(&self, bytes: usize) -> Result<Region> {
        self.inner.alloc(bytes)
    }
    fn pin(&self, memory: &Arc<HostMemory>) -> Result<()> {
        self.inner.pin(memory)
    }
    fn stream(&self, role: StreamRole) -> Result<Box<dyn Stream>> {
        self.inner.stream(role).map(&self.wrap)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trained {
    Adapter,
    All,
    AllWithTiedHead,
}

#[derive(Clone)]
pub struct Job {
    pub devices: Vec<Arc<dyn Device>>,
    /// Its workers are those of `devices`, unless it has some.
    pub hardware: Hardware,
    pub settings: TrainerSettings,
    pub precision: Precision,
    pub update: UpdateMode,
    pub trained: Trained,
    /// Keys of the config that differ from the small model's.
    pub sizes: serde_json::Value,
    pub targets: TargetModules,
    pub tables: Tables,
    pub dropout: f64,
    pub learning_rate: f64,
}

pub struct Outcome {
    pub reports: Vec<StepReport>,
    pub files: BTreeMap<OsString, Vec<u8>>,
    pub trace: Trace,
    /// That of the last step.
    pub layout: Layout,
}

impl Default for Job {
    fn default() -> Self {
        let adam = AdamW { betas: [0.9, 0.99], epsilon: 1e-8, weight_decay: 0.01 };
        Self {
            devices: vec![cpu(CpuOptions::default())],
            hardware: Hardware {
                workers: Vec::new(),
                rates: None,
                moments: Moments::F32,
                vram: 1 << 30,
                storage: Storage::default(),
                micro_batch_tokens: Some(24),
                round_size: Some(3),
            },
            settings: TrainerSettings {
                adam,
                max_grad_norm: Some(0.05),
                seed: 3,
                prefetch: Prefetch::On,
                patience: Duration::MAX,
            },
            precision: Precision::F32,
            update: UpdateMode::Exact,
            trained: Trained::Adapter,
            sizes: json!({}),
            targets: TargetModules::AllLinear,
            tables: Tables::default(),
            dropout: 0.0,
            learning_rate: 0.02,
        }
    }
}

impl Job {
    pub fn architecture(&self) -> Result<Architecture> {
        let mut config = json!({
            "model_type": "qwen3", "vocab_size": VOCABULARY, "hidden_size": 44, "head_dim": 10,
            "intermediate_size": 75, "num_attention_heads": 4, "num_key_value_heads": 2,
            "num_hidden_layers": 7, "attention_bias": true,
            "tie_word_embeddings": self.trained == Trained::AllWithTiedHead || self.tables.tied,
        });
        config.as_object_mut().unwrap().extend(self.sizes.as_object().unwrap().clone());
        Architecture::parse(&config, Path::new("config.json"))
    }

    pub fn plan(&self, steps: &[Vec<Row>]) -> Result<ExecutionPlan> {
        let config = self.architecture()?;
        let lora = Lora {
            dropout: self.dropout,
            targets: self.targets.clone(),
            tables: self.tables,
            ..Lora::new(3, 6.0)
        };
        let method =
            if self.trained == Trained::Adapter { Method::Lora(lora) } else { Method::Full };
        let shape = StepShape {
            steps: vec![steps[0].iter().map(|row| row.ids.len()).collect()],
            loss_token_share: 0.5,
            longest_row: steps.iter().flatten().map(|row| row.ids.len()).max().unwrap(),
            about_longest_row: None,
            rollouts: None,
        };
        let updates =
            Updates { mode: self.update, clipping: Clipping::to(self.settings.max_grad_norm) };
        let mut hardware = self.hardware.clone();
        if hardware.workers.is_empty() {
            hardware.workers =
                self.devices.iter().map(|device| WorkerSpec::of(device.as_ref())).collect();
        }
        ExecutionPlan::new(
            Arc::new(Model::new(config, method)?.in_precision(self.precision)?),
            hardware,
            shape,
            updates,
        )
    }

    /// The smallest budget that the planner accepts, as its refusal gives it.
    pub fn least_ram(&self, steps: &[Vec<Row>]) -> u64 {
        let mut job = self.clone();
        job.hardware.storage.ram = 0;
        let refusal = job.plan(steps).err().unwrap().to_string();
        let size = refusal.split("at least ").nth(1).unwrap().split(' ').next().unwrap();
        let (number, unit) = size.split_at(size.len() - 3);
        (number.parse::<f64>().unwrap() * if unit == "KiB" { 1024.0 } else { 1048576.0 }) as u64 + 1
    }

    pub fn train(&self, steps: &[Vec<Row>]) -> Result<Outcome> {
        self.train_from(None, steps)
    }

    /// Queues every step before reading any, so that the pipeline is as full as it can be.
    pub fn train_from(&self, start: Option<&Outcome>, steps: &[Vec<Row>]) -> Result<Outcome> {
        let folder = tempfile::tempdir().unwrap();
        let start = start.map(|outcome| {
            for (name, contents) in &outcome.files {
                std::fs::write(folder.path().join(name), contents).unwrap();
            }
            Adapter::open(folder.path(), &self.architecture().unwrap()).unwrap()
        });
        let mut trainer = self.trainer(steps, start.as_ref(), None)?;
        let reports = self.take(&mut trainer, steps)?;
        let files = saved(&mut trainer)?;
        Ok(Outcome { reports, files, trace: trainer.trace()?, layout: trainer.layout().clone() })
    }

    pub fn trainer(
        &self,
        steps: &[Vec<Row>],
        adapter: Option<&Adapter>,
        resume: Option<&Resume>,
    ) -> Result<Trainer> {
        let start = Start { weights: &Weights::Random(1), adapter, resume };
        Trainer::new(Arc::new(self.plan(steps)?), self.devices.clone(), start, self.settings)
    }

    pub fn take(&self, trainer: &mut Trainer, steps: &[Vec<Row>]) -> Result<Vec<StepReport>> {
        let mut handles = Vec::new();
        for rows in steps {
            handles.push(trainer.forward_backward(&examples(rows), self.learning_rate)?);
            trainer.step()?;
        }
        handles.iter().map(|handle| handle.report()).collect()
    }
}

pub fn examples(rows: &[Row]) -> Vec<Example<'_>> {
    rows.iter()
        .map(|row| Example { input_ids: &row.ids, labels: &row.labels, weights: None })
        .collect()
}

/// The files of the result.
pub fn saved(trainer: &mut Trainer) -> Result<BTreeMap<OsString, Vec<u8>>> {
    let saved = tempfile::tempdir().unwrap();
    trainer.save(&Folder::new(saved.path()), &Base::default())?;
    let files = std::fs::read_dir(saved.path()).unwrap().map(|entry| entry.unwrap());
    Ok(files.map(|file| (file.file_name(), std::fs::read(file.path()).unwrap())).collect())
}

/// A checkpoint, which lasts as long as its folder.
pub fn checkpoint(trainer: &mut Trainer) -> (Resume, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    trainer.checkpoint(&Folder::new(folder.path()), &Base::default(), json!({})).unwrap();
    (Resume::open(folder.path()).ok().unwrap(), folder)
}

//! A table that the host looks up for a unit far down the chain.

use std::sync::Arc;
use std::time::Duration;

use rpipe_devices::cpu::{Cpu, CpuOptions};
use rpipe_devices::{Device, Matrix, Op, Precision, Write};
use rpipe_schedules::{Clipping, Prefetch, UpdateMode, Updates};
use serde_json::json;

use crate::arch::Embedding;
use crate::border::{Carried, Crossing, TokenTable};
use crate::error::Result;
use crate::model::{UnitRole, chain};
use crate::pass::{Flops, Ops, Workspace};
use crate::units::build::Build;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;
use crate::{
    AdamW, Architecture, Example, ExecutionPlan, Hardware, Method, Model, Moments, Placement,
    Start, StepReport, StepShape, Storage, Trainer, TrainerSettings, Weights, WorkerSpec,
};

const HIDDEN: usize = 32;
/// After the third layer.
const POSITION: usize = 6;
const LEARNING_RATE: f64 = 1e3;
const EPSILON: f64 = 1e6;

/// `x += factor · table[token]`.
struct AddRows {
    weights: UnitWeights,
    factor: f32,
}

impl Unit for AddRows {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, _: f64, _: f64) -> Flops {
        Flops { forward: 1.0, backward: 1.0, ..Flops::default() }
    }

    fn reserve(&self, _: &mut Workspace) {}

    fn forward(&self, ops: &mut Ops, _: &mut Workspace, x: Matrix) -> Result<()> {
        let rows = ops.carry[Carried::TableRows];
        ops.run(Op::Scale { out: x, x: rows, factor: self.factor, write: Write::Add })
    }

    fn backward(&self, ops: &mut Ops, _: &mut Workspace, dx: Matrix) -> Result<()> {
        let d_rows = ops.carry[Carried::TableRows];
        ops.run(Op::Scale { out: d_rows, x: dx, factor: self.factor, write: Write::Set })
    }

    fn takes(&self) -> Vec<Crossing> {
        let settings = Embedding { pad_token: None, scale: 1.0, rounds_scale: false };
        let table = Some(TokenTable { name: "late.weight".into(), settings });
        vec![Crossing { tensor: Carried::TableRows, width: HIDDEN, table }]
    }
}

fn model(is_tied: bool, factor: f32) -> Model {
    let config = json!({
        "model_type": "llama", "vocab_size": 67, "hidden_size": HIDDEN, "intermediate_size": 48,
        "num_attention_heads": 2, "num_hidden_layers": 5, "tie_word_embeddings": is_tied,
    });
    let arch = &Architecture::parse(&config, "config.json".as_ref()).unwrap();
    let method = &Method::Full;
    let build =
        &Build { arch, ropes: &arch.ropes(), method, precision: Precision::F32, quantize: None };
    let mut chain = chain::chain(build);
    let unit = AddRows { weights: UnitWeights::new(method), factor };
    chain.insert(POSITION, (UnitRole::Own("the late table".into()), Box::new(unit)));
    Model::of_chain(build, chain)
}

/// Two steps on one batch, and the number of stages. Adam's epsilon is so large that they are plain
/// gradient descent.
fn train(model: Model, workers: usize, vram: u64, storage: Storage) -> (Vec<StepReport>, usize) {
    let open = |_| Arc::new(Cpu::open(CpuOptions::default()).unwrap()) as Arc<dyn Device>;
    let devices = Vec::from_iter((0..workers).map(open));
    let hardware = Hardware {
        workers: devices.iter().map(|device| WorkerSpec::of(device.as_ref())).collect(),
        rates: None,
        moments: Moments::F32,
        vram,
        storage,
        micro_batch_tokens: Some(12),
        round_size: Some(2),
    };
    let shape = StepShape {
        steps: vec![vec![12; 4]],
        loss_token_share: 1.0,
        longest_row: 12,
        about_longest_row: None,
        rollouts: None,
    };
    let updates = Updates { mode: UpdateMode::Exact, clipping: Clipping::Off };
    let plan = ExecutionPlan::new(Arc::new(model), hardware, shape, updates).unwrap();
    let stages = plan.layout.partition.stages();
    let settings = TrainerSettings {
        adam: AdamW { betas: [0.9, 0.99], epsilon: EPSILON, weight_decay: 0.0 },
        max_grad_norm: None,
        seed: 3,
        prefetch: Prefetch::On,
        patience: Duration::MAX,
    };
    let start = Start { weights: &Weights::Random(1), adapter: None, resume: None };
    let mut trainer = Trainer::new(Arc::new(plan), devices, start, settings).unwrap();
    let ids = Vec::from_iter((0..48).map(|at| at * at % 67));
    let labels = Vec::from_iter(ids.iter().copied().map(Some));
    let rows = ids.chunks(12).zip(labels.chunks(12));
    let batch = Vec::from_iter(rows.map(|(input_ids, labels)| Example {
        input_ids,
        labels,
        weights: None,
    }));
    let mut step = || {
        let handle = trainer.forward_backward(&batch, LEARNING_RATE).unwrap();
        trainer.step().unwrap();
        handle.report().unwrap()
    };
    (vec![step(), step()], stages)
}

fn train_resident(model: Model) -> Vec<StepReport> {
    train(model, 1, 1 << 30, Storage::default()).0
}

#[test]
fn its_rows_cross_only_the_borders_before_their_unit() {
    let model = model(false, 1.0);
    for unit in 0..model.units.len() {
        assert_eq!(model.border_width(unit), if unit <= POSITION { 2 * HIDDEN } else { HIDDEN });
    }
}

#[test]
fn its_gradient_is_the_slope_of_the_loss() {
    for is_tied in [false, true] {
        let steps = train_resident(model(is_tied, 4.0));
        let expected = LEARNING_RATE / EPSILON * steps[0].grad_norm.powi(2);
        let fall = steps[0].loss - steps[1].loss;
        assert!((fall / expected - 1.0).abs() < 0.01, "{fall} should be {expected}");
        let without = train_resident(model(is_tied, 0.0));
        assert!((without[0].loss / steps[0].loss - 1.0).abs() > 1e-4, "the table should matter");
    }
}

#[test]
fn stages_and_tiers_change_no_result() {
    let figures =
        |steps: Vec<StepReport>| Vec::from_iter(steps.iter().map(|it| (it.loss, it.grad_norm)));
    for is_tied in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let on_disk = Storage {
            offload_dir: Some(folder.path().into()),
            placement: Placement::Disk,
            ..Storage::default()
        };
        let (streamed, stages) = train(model(is_tied, 4.0), 2, 200 << 10, on_disk);
        assert!(stages > 4, "{stages} stages");
        assert_eq!(figures(streamed), figures(train_resident(model(is_tied, 4.0))));
    }
}

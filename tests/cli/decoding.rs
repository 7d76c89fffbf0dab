//! The logits behind `rpipe generate`, on each family's tiny model with its recorded adapter.

use std::sync::Arc;

use rpipe_devices::cpu::{Cpu, CpuOptions};
use rpipe_devices::cuda::Cuda;
use rpipe_devices::{Device, random};
use rpipe_engine::{
    Adapter, Architecture, Budgets, Checkpoint, Decoder, LoadedModel, Model, Precision,
};
use rpipe_standin::{StandIn, in_child};
use safetensors::Dtype;

use crate::generate::write_llama;
use crate::merge::seeded;
use crate::support::Case;

pub const FAMILIES: [&str; 29] = [
    "llama2",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "mixtral",
    "gpt_oss",
    "smollm3",
    "granite",
    "granitemoe",
    "olmo2",
    "olmo3",
    "phi3",
    "ministral3",
    "mistral3",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3_text",
    "gemma3",
    "gemma4",
    "gemma4_text",
    "gemma4_unified",
    "qwen4",
    "qwen4_moe",
    "qwen4_exp_text",
];
const AMPLE: Budgets = Budgets { device: u64::MAX, host: 0 };

/// A model's folder in a case, and any adapter's.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub case: &'a Case,
    pub model: &'a str,
    pub adapter: Option<&'a str>,
    pub precision: Precision,
}

impl<'a> Subject<'a> {
    pub fn of(case: &'a Case) -> Self {
        Self { case, model: "model", adapter: Some("start"), precision: Precision::F32 }
    }

    fn structure(self) -> (Model, Option<Adapter>) {
        let config = Architecture::read(&self.case.path(self.model)).unwrap();
        let adapter =
            self.adapter.map(|name| Adapter::open(&self.case.path(name), &config).unwrap());
        (LoadedModel::structure(config, adapter.as_ref(), self.precision).unwrap(), adapter)
    }

    fn decoder(self, device: &Arc<dyn Device>, budgets: Budgets, tokens: usize) -> Decoder {
        let (model, adapter) = self.structure();
        let base = Checkpoint::open(&self.case.path(self.model)).unwrap();
        Decoder::new(LoadedModel::open(model, base, adapter).unwrap(), device, budgets, tokens)
            .unwrap()
    }

    /// The logits after a seeded text that is read in pieces of these lengths.
    fn logits_on(self, device: &Arc<dyn Device>, budgets: Budgets, pieces: &[usize]) -> Vec<f32> {
        let mut decoder = self.decoder(device, budgets, pieces.iter().sum());
        let mut ids = (0..).map(|at| (random::bits(3, at) % 97) as u32);
        let each = pieces.iter().map(|&n| decoder.extend(&Vec::from_iter(ids.by_ref().take(n))));
        each.map(Result::unwrap).reduce(|_, last| last).unwrap()
    }

    pub fn logits(self, pieces: &[usize]) -> Vec<f32> {
        self.logits_on(&cpu(), AMPLE, pieces)
    }

    /// The least memory on the device that is accepted for a text of `tokens`.
    fn smallest_budget(self, tokens: usize) -> u64 {
        let model = self.structure().0;
        let fits =
            |&device: &u64| Decoder::check(&model, Budgets { device, host: 0 }, tokens).is_ok();
        let budgets = Vec::from_iter((0..16 << 20).step_by(256));
        budgets[budgets.partition_point(|budget| !fits(budget))]
    }
}

/// Its streams dawdle, and its new memory is NaN.
fn cpu() -> Arc<dyn Device> {
    Arc::new(Cpu::open(CpuOptions { chaos_seed: Some(1), ..CpuOptions::default() }).unwrap())
}

/// The largest difference, over the largest of `expected`.
pub fn difference(found: &[f32], expected: &[f32]) -> f32 {
    assert!(found.len() == expected.len() && found.iter().all(|value| value.is_finite()));
    let errors = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
    errors.fold(0.0, f32::max) / expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()))
}

#[test]
fn token_by_token_each_family_gives_pytorchs_loss() {
    let device: Arc<dyn Device> = Arc::new(Cpu::open(CpuOptions::default()).unwrap());
    // With LongRoPE, what training computes for a token depends on the length of the rest of its row.
    for name in FAMILIES.into_iter().filter(|name| *name != "phi3") {
        let case = Case::new(name);
        let mut losses = Vec::new();
        for row in &case.lines("../rows.jsonl")[..4] {
            let ids: Vec<u32> = serde_json::from_value(row["input_ids"].clone()).unwrap();
            let labels = row.get("labels").unwrap_or(&row["input_ids"]).as_array().unwrap();
            let mut decoder = Subject::of(&case).decoder(&device, AMPLE, ids.len());
            for (id, label) in ids.into_iter().zip(&labels[1..]) {
                let logits = decoder.extend(&[id]).unwrap();
                let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
                losses.extend(label.as_u64().map(|id| total.ln() - f64::from(logits[id as usize])));
            }
        }
        let found = losses.iter().sum::<f64>() / losses.len() as f64;
        let expected = case.lines("exact.jsonl")[0]["loss"].as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 1e-5, "{name}: {found}, not {expected}");
    }
}

#[test]
fn however_a_text_is_cut_it_gives_the_logits_of_one_pass() {
    for name in FAMILIES {
        let case = Case::new(name);
        for (whole, pieces) in [(200, &[1, 70, 1, 127, 1][..]), (300, &[3, 296, 1])] {
            let [whole, cut] = [&[whole], pieces].map(|pieces| Subject::of(&case).logits(pieces));
            assert!(difference(&cut, &whole) < 1e-5, "{name} in {pieces:?}");
        }
    }
}

#[test]
fn weights_from_ram_or_from_their_files_change_no_bit() {
    for (name, precision) in [("llama3", Precision::F32), ("llama2", Precision::F16)] {
        let case = Case::new(name);
        let subject = Subject { precision, ..Subject::of(&case) };
        let pieces = [5, 1, 1];
        let resident = subject.logits(&pieces);
        let least = subject.smallest_budget(7);
        for (device, host, from) in [
            (least, 0, "KiB from the disk"),
            (least, u64::MAX, "KiB from RAM"),
            (least, least, "KiB from RAM and"),
        ] {
            let budgets = Budgets { device, host };
            assert!(subject.logits_on(&cpu(), budgets, &pieces) == resident, "{name} {from}");
            let notices = subject.decoder(&cpu(), budgets, 7).notices();
            assert!(notices.iter().any(|notice| notice.problem.contains(from)), "{notices:?}");
        }
    }
}

/// Into RAM a unit is read whole, and to the device in pieces of 8 MiB.
#[test]
fn a_unit_larger_than_the_staging_arrives_whole() {
    let case = Case::new("llama3");
    let inner = 22_000;
    let tensors = [
        ("lm_head", [97, 32]),
        ("model.embed_tokens", [97, 32]),
        ("model.layers.0.mlp.gate_proj", [inner, 32]),
        ("model.layers.0.mlp.up_proj", [inner, 32]),
        ("model.layers.0.mlp.down_proj", [32, inner]),
    ];
    let tensors = (0..)
        .zip(tensors)
        .map(|(seed, (name, shape))| (format!("{name}.weight"), seeded(seed, shape, 32.0)));
    write_llama(&case, [97, 32, inner], Dtype::BF16, tensors.collect());
    let subject = Subject { adapter: None, ..Subject::of(&case) };
    let streamed = |host| {
        subject.logits_on(&cpu(), Budgets { device: subject.smallest_budget(1), host }, &[1])
    };
    let whole = streamed(u64::MAX);
    assert!(whole[0] != whole[1] && streamed(0) == whole && subject.logits(&[1]) == whole);
}

#[test]
fn a_gpu_gives_the_cpus_logits_resident_or_streamed() {
    in_child(|| {
        let cases =
            [("llama3", Precision::Bf16), ("mistral", Precision::F16), ("qwen3", Precision::Bf16)];
        for (name, precision) in cases {
            let case = Case::new(name);
            let pieces = [66, 3, 1];
            let subject = Subject { precision, ..Subject::of(&case) };
            let gpu: Arc<dyn Device> = Arc::new(Cuda::open(0).unwrap());
            let resident = subject.logits_on(&gpu, AMPLE, &pieces);
            let error = difference(&resident, &Subject::of(&case).logits(&[70]));
            assert!(error < 0.03, "{name} is off by {error}");
            let budgets = Budgets { device: subject.smallest_budget(70), host: 40_000 };
            assert!(subject.logits_on(&gpu, budgets, &pieces) == resident, "{name}");
        }
    });
    assert!(StandIn::new().rerun().expect_clean().gpus[0].products > 100);
}

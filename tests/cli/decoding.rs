//! The logits behind `rpipe generate`, on each family's tiny model with its recorded adapter.

use std::sync::{Arc, mpsc};

use rpipe_devices::cpu::{Cpu, CpuOptions};
use rpipe_devices::cuda::Cuda;
use rpipe_devices::{Device, random};
use rpipe_engine::{
    Adapter, Architecture, Budgets, Checkpoint, Decoder, ExecutionPlan, LoadedModel, Pick, Picker,
    Precision, Trainer, Weights, WorkerSpec,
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

    fn adapter(self) -> Option<Adapter> {
        let config = Architecture::read(&self.case.path(self.model)).unwrap();
        self.adapter.map(|name| Adapter::open(&self.case.path(name), &config).unwrap())
    }

    fn plan(self, room: &Room, length: usize) -> rpipe_engine::Result<ExecutionPlan> {
        let config = Architecture::read(&self.case.path(self.model)).unwrap();
        let model = LoadedModel::structure(config, self.adapter().as_ref(), self.precision)?;
        let worker = WorkerSpec::of(room.device.as_ref());
        ExecutionPlan::for_decoding(model.into(), worker, room.budgets, room.slots, length + 1)
    }

    /// For each text, the logits after its prompt and after each later token.
    fn decode(self, room: Room, texts: &[ForcedText]) -> Vec<Vec<Vec<f32>>> {
        let length = texts.iter().map(|text| text.ids.len()).max().unwrap();
        let plan = self.plan(&room, length).unwrap();
        let weights = Weights::Checkpoint(Checkpoint::open(&self.case.path(self.model)).unwrap());
        let adapter = self.adapter();
        let mut trainer =
            Trainer::for_decoding(plan, room.device, &weights, adapter.as_ref()).unwrap();
        let mut decoder = Decoder::new(&trainer, length + 1).unwrap();
        let mut seen = Vec::new();
        for (key, text) in texts.iter().enumerate() {
            let (prompt, rest) = text.ids.split_at(text.prompt);
            let (logits, received) = mpsc::channel();
            let picker = Forcer { rest: Vec::from(rest).into_iter(), logits };
            decoder.push(key, prompt.into(), picker).unwrap();
            seen.push(received);
        }
        while !decoder.is_idle() {
            decoder.step(&mut trainer).unwrap();
        }
        seen.iter().map(|received| received.try_iter().collect()).collect()
    }

    fn logits_in(self, room: Room, prompt: usize, steps: usize) -> Vec<f32> {
        self.decode(room, &[ForcedText::seeded(3, prompt, steps)]).remove(0).pop().unwrap()
    }

    /// The logits after a seeded text: a `prompt` of so many tokens, and then `steps` of one each.
    pub fn logits(self, prompt: usize, steps: usize) -> Vec<f32> {
        self.logits_in(Room::on(cpu()), prompt, steps)
    }

    /// The least memory on the device that is accepted for a text of `tokens`.
    fn smallest_budget(self, device: Arc<dyn Device>, tokens: usize) -> u64 {
        let fits = |&bytes: &u64| {
            let room = Room::on(Arc::clone(&device)).within(bytes, 0);
            self.plan(&room, tokens).is_ok()
        };
        let budgets = Vec::from_iter((0..64 << 20).step_by(256));
        budgets[budgets.partition_point(|budget| !fits(budget))]
    }
}

/// Where texts are decoded, and how many at once.
struct Room {
    device: Arc<dyn Device>,
    budgets: Budgets,
    slots: usize,
}

impl Room {
    fn on(device: Arc<dyn Device>) -> Self {
        Self { device, budgets: Budgets { device: 1 << 30, host: 0 }, slots: 1 }
    }

    fn within(self, device: u64, host: u64) -> Self {
        Self { budgets: Budgets { device, host }, ..self }
    }
}

#[derive(Clone)]
struct ForcedText {
    ids: Vec<u32>,
    /// How many of them are the prompt.
    prompt: usize,
}

impl ForcedText {
    fn seeded(seed: u64, prompt: usize, steps: usize) -> Self {
        let ids = (0..(prompt + steps) as u64).map(|at| (random::bits(seed, at) % 97) as u32);
        Self { ids: ids.collect(), prompt }
    }

    /// Of unequal lengths, with twins, and two that share only their first 256 tokens.
    fn crowd(longest: usize) -> Vec<Self> {
        let sizes = [(1, 9, 3), (2, 1, 6), (3, 20, 0), (3, 20, 4), (3, 20, 2), (4, 2, 9)];
        let long = [(5, longest, 2), (6, 7, 1), (5, longest - 9, 3)];
        let text = |(seed, prompt, steps)| Self::seeded(seed, prompt, steps);
        sizes.into_iter().chain(long).map(text).collect()
    }
}

/// Picks the tokens that it was given, and passes the logits on.
struct Forcer {
    rest: std::vec::IntoIter<u32>,
    logits: mpsc::Sender<Vec<f32>>,
}

impl Picker for Forcer {
    fn pick(&mut self, logits: &mut [f32]) -> rpipe_engine::Result<Pick> {
        self.logits.send(logits.into()).unwrap();
        let id = self.rest.next();
        Ok(Pick { id: id.unwrap_or(0), is_last: id.is_none() })
    }
}

/// Its streams dawdle, and its new memory is NaN.
fn cpu() -> Arc<dyn Device> {
    Arc::new(Cpu::open(CpuOptions { chaos_seed: Some(1), ..CpuOptions::default() }).unwrap())
}

fn gpu() -> Arc<dyn Device> {
    Arc::new(Cuda::open(0).unwrap())
}

/// The largest difference, over the largest of `expected`.
pub fn difference(found: &[f32], expected: &[f32]) -> f32 {
    assert!(found.len() == expected.len() && found.iter().all(|value| value.is_finite()));
    let errors = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
    errors.fold(0.0, f32::max) / expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()))
}

#[test]
fn token_by_token_each_family_gives_pytorchs_loss() {
    // With LongRoPE, what training computes for a token depends on the length of the rest of its row.
    for name in FAMILIES.into_iter().filter(|name| *name != "phi3") {
        let case = Case::new(name);
        let rows = &case.lines("../rows.jsonl")[..4];
        let texts = Vec::from_iter(rows.iter().map(|row| ForcedText {
            ids: serde_json::from_value(row["input_ids"].clone()).unwrap(),
            prompt: 1,
        }));
        let room =
            Room { slots: 3, ..Room::on(Arc::new(Cpu::open(CpuOptions::default()).unwrap())) };
        let mut losses = Vec::new();
        for (row, all) in rows.iter().zip(Subject::of(&case).decode(room, &texts)) {
            for (logits, label) in all.iter().zip(&row["labels"].as_array().unwrap()[1..]) {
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
fn a_token_gives_the_same_logits_in_a_prompt_as_in_an_answer() {
    for name in FAMILIES {
        let case = Case::new(name);
        let subject = Subject::of(&case);
        for (prompt, steps) in [(1, 39), (250, 10)] {
            let whole = subject.logits(prompt + steps, 0);
            assert!(difference(&subject.logits(prompt, steps), &whole) < 1e-5, "{name}, {prompt}");
        }
    }
}

#[test]
fn other_texts_change_no_bit_of_a_texts_logits() {
    let texts = ForcedText::crowd(280);
    for (index, name) in FAMILIES.into_iter().enumerate() {
        let case = Case::new(name);
        let precision = [Precision::F32, Precision::Bf16][index % 2];
        let subject = Subject { precision, ..Subject::of(&case) };
        let [in_turn, by_four, at_once] =
            [1, 4, 9].map(|slots| subject.decode(Room { slots, ..Room::on(cpu()) }, &texts));
        assert!(in_turn == by_four && in_turn == at_once, "{name}");
        assert!(subject.decode(Room::on(cpu()), &texts[8..])[..] == in_turn[8..], "{name}");
    }
}

#[test]
fn weights_from_ram_or_from_their_files_change_no_bit() {
    for (name, precision) in [("llama3", Precision::F32), ("llama2", Precision::F16)] {
        let case = Case::new(name);
        let subject = Subject { precision, ..Subject::of(&case) };
        let resident = subject.logits(5, 2);
        let least = subject.smallest_budget(cpu(), 7);
        let all =
            subject.plan(&Room::on(cpu()).within(least, 1 << 30), 7).unwrap().layout.ram_bytes()
                as u64;
        for (host, from) in
            [(0, "KiB from the disk"), (all, "KiB from RAM"), (all - 1, "KiB from RAM and")]
        {
            let room = Room::on(cpu()).within(least, host);
            let notice = subject.plan(&room, 7).unwrap().streaming_notice().unwrap();
            assert!(notice.problem.contains(from), "{notice:?}");
            assert!(subject.logits_in(room, 5, 2) == resident, "{name} {from}");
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
    let least = subject.smallest_budget(cpu(), 1);
    let streamed = |host| subject.logits_in(Room::on(cpu()).within(least, host), 1, 0);
    let whole = streamed(1 << 30);
    assert!(whole[0] != whole[1] && streamed(0) == whole && subject.logits(1, 0) == whole);
}

#[test]
fn a_gpu_gives_the_cpus_logits_alone_in_a_batch_or_streamed() {
    in_child(|| {
        let texts = ForcedText::crowd(30);
        let names = ["llama3", "mistral", "gpt_oss", "qwen3_5", "gemma4_text", "qwen4_moe"];
        for name in names {
            let case = Case::new(name);
            let precision = if name == "mistral" { Precision::F16 } else { Precision::Bf16 };
            let subject = Subject { precision, ..Subject::of(&case) };
            let batched = subject.decode(Room { slots: 9, ..Room::on(gpu()) }, &texts);
            let expected = Subject::of(&case).decode(Room::on(cpu()), &texts);
            let [found, expected] = [&batched, &expected].map(|all| all.concat().concat());
            let error = difference(&found, &expected);
            assert!(error < 0.03, "{name} is off by {error}");
            let least = subject.smallest_budget(gpu(), 24);
            let alone = subject.decode(Room::on(gpu()).within(least, 40_000), &texts[3..4]);
            assert!(alone[..] == batched[3..4], "{name}");
        }
    });
    assert!(StandIn::new().rerun().expect_clean().gpus[0].products > 100);
}

//! The recipe format: defaults, overrides, refusals, and writing it back.

use std::path::Path;

use rpipe_recipes::*;

use crate::fixture::{Job, damaged, one_source, refused};

pub const EVERY_KEY: &str = r#"
[model]
path = "some-owner/some.model"
revision = "refs/pr/7"
chat_template = "templates/../mine.jinja"
template_args = { enable_thinking = false, nested = { "a b" = [1, 2.5] } }
template_date = 2024-02-29
eos_token = "<|end|>"
weights = "random"
quantize = "nf4"
[data]
train = [
  "b c.jsonl",
  { path = "a/*.jsonl", max_rows = 3, columns = { text = "a.0", ignore = ["b"] } },
  { hub = "some/rows", revision = "v1", subset = "main", split = "test", repeat = 2, columns = {} },
]
eval_share = 0.25
columns = { prompt = "question", completion = "answer" }
system = "Two\n\"lines\" \\ é"
max_length = 512
too_long = "drop"
train_on = "all"
shuffle = false
split_seed = 5
eval_overlap = "keep"

[lora]
inherit = false
any_base = true
rank = 4
alpha = 0.5
dropout = 0.1
targets = ["q_proj", "v_proj"]
train_modules = ["embed_tokens", "lm_head"]
from = "earlier"
[train]
method = "lora"
steps = 7
batch_size = 3
learning_rate = 3e-5
lr_schedule = "linear"
warmup_steps = 2
weight_decay = 0.01
betas = [0, 0.95]
epsilon = 1e-6
max_grad_norm = 0
update = "delayed"
precision = "bf16"
optimizer_state = "8bit"
eval_every = 3
seed = 9223372036854775807
[hardware]
devices = ["cuda:1", "cpu"]
vram = "1.5 GB"
ram = "3GiB"
offload_dir = "scratch"
placement = "nvme"
micro_batch_tokens = 100
round_size = 5
[output]
dtype = "source"
dir = "out"
"#;

/// Loads the required keys, on lines 1 to 4, followed by `lines`.
fn with(lines: &str) -> Result<Recipe> {
    let job = Job::bare();
    job.write("job.toml", format!("[model]\npath = 'a/b'\n[data]\ntrain = 'x'\n{lines}"));
    job.recipe(&[])
}

fn reloaded(recipe: &Recipe) -> Recipe {
    let elsewhere = Job::bare();
    elsewhere.write("job.toml", recipe.to_toml());
    elsewhere.recipe(&[]).unwrap()
}

#[test]
fn two_keys_are_enough() {
    let job = Job::bare();
    let Recipe { model, data, lora, train, hardware, output, .. } = job.recipe(&[]).unwrap();
    assert_eq!(model.path, ModelPath::Folder(job.path("model")));
    assert_eq!(data.train, DataSource::Sources(one_source(job.path("rows.jsonl"))));
    assert_eq!((data.max_length, data.too_long, data.shuffle), (None, TooLong::Truncate, true));
    assert_eq!((lora.rank(), lora.alpha(), lora.targets()), (16, 32.0, Targets::AllLinear));
    assert_eq!((lora.rank, lora.alpha, lora.targets), (None, None, None));
    let defaults = TrainSection {
        objective: rpipe_recipes::Objective::Sft,
        method: Method::Lora,
        length: Length::Epochs(1.0),
        batch_size: 16,
        learning_rate: 2e-4,
        lr_schedule: LrSchedule::Cosine,
        warmup: Warmup::Ratio(0.05),
        weight_decay: 0.0,
        betas: [0.9, 0.999],
        epsilon: 1e-8,
        max_grad_norm: Some(1.0),
        update: Update::Exact,
        precision: Precision::Auto,
        optimizer_state: OptimizerState::F32,
        eval_every: None,
        early_stopping: None,
        min_lr_ratio: 0.0,
        seed: 42,
    };
    assert_eq!(train, defaults);
    assert_eq!((hardware.devices, hardware.vram), (Devices::Auto, None));
    assert_eq!(output.dir, std::env::current_dir().unwrap().join("runs/job"));
}

#[test]
fn every_key_is_read_and_written_back() {
    let job = Job::bare();
    job.write("job.toml", EVERY_KEY);
    let recipe = job.recipe(&[]).unwrap();
    assert_eq!(recipe.model.path, ModelPath::Hub("some-owner/some.model".into()));
    assert_eq!(recipe.model.chat_template, ChatTemplate::File(job.path("mine.jinja")));
    assert_eq!(recipe.lora.from, Some(job.path("earlier")));
    assert_eq!((recipe.train.length, recipe.train.max_grad_norm), (Length::Steps(7), None));
    assert_eq!(recipe.hardware.devices, Devices::List(vec![DeviceName::Cuda(1), DeviceName::Cpu]));
    assert_eq!(recipe.hardware.vram, Some(ByteSize(1_500_000_000)));
    assert_eq!(recipe.hardware.offload_dir, Some(job.path("scratch")));
    assert_eq!(reloaded(&recipe), recipe);

    let (given, written): (toml::Table, toml::Table) =
        (EVERY_KEY.parse().unwrap(), recipe.to_toml().parse().unwrap());
    let respelt =
        ["chat_template", "template_date", "train", "from", "betas", "vram", "offload_dir", "dir"];
    for (section, keys) in &given {
        for (key, value) in keys.as_table().unwrap() {
            if !respelt.contains(&&**key) {
                assert_eq!(written[section].get(key), Some(value), "{section}.{key}");
            }
        }
    }

    job.write("job.toml", format!("\u{FEFF}{}", EVERY_KEY.replace('\n', "\r\n")));
    assert_eq!(job.recipe(&[]).unwrap(), recipe);
}

#[test]
fn a_recipe_may_be_written_on_windows() {
    let job = Job::bare();
    let text = "\u{FEFF}model.path = '.\\model'\r\ndata.train = 'data\\train.csv'\r\n";
    job.write("job.toml", Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)));
    let recipe = job.recipe(&[]).unwrap();
    assert_eq!(recipe.model.path, ModelPath::Folder(job.path("model")));
    assert_eq!(recipe.data.train, DataSource::Sources(one_source(job.path("data/train.csv"))));
    job.write("job.toml", text.replace("'data\\train.csv'", "\"data\\train.csv\""));
    refused(job.recipe(&[]), "job.toml:2: data.train", "single quotes");
}

#[test]
fn defaults_are_written_except_those_that_an_adapter_brings() {
    let job = Job::bare();
    let mut recipe = job.recipe(&[]).unwrap();
    recipe.hardware.round_size = Some(6);
    let again = reloaded(&recipe);
    assert_eq!((again.lora.rank, again.hardware.round_size), (Some(16), Some(6)));
    assert_eq!(again.to_toml(), recipe.to_toml());

    let continued = job.recipe(&["lora.from=old", "lora.alpha=8"]).unwrap();
    let lora = reloaded(&continued).lora;
    assert_eq!((lora.rank, lora.alpha, lora.targets), (None, Some(8.0), None));
}

#[test]
fn overrides_take_what_a_shell_leaves() {
    let job = Job::bare();
    job.write("job.toml", EVERY_KEY);
    let recipe = job
        .recipe(&[
            "train.lr_schedule=constant",
            "train.batch_size=1",
            "train.batch_size=2",
            "train.epochs=2.5",
            "train.warmup_ratio=0.1",
            "data.train=rows.jsonl",
            "data.system=Say a=b, then stop.",
            "data.columns.prompt=query",
            "model.revision=1.10",
            "hardware.devices=[cpu, cpu]",
            "lora.targets=\"all-linear\"",
        ])
        .unwrap();
    assert_eq!((recipe.train.lr_schedule, recipe.train.batch_size), (LrSchedule::Constant, 2));
    assert_eq!(
        (recipe.train.length, recipe.train.warmup),
        (Length::Epochs(2.5), Warmup::Ratio(0.1))
    );
    let here = std::env::current_dir().unwrap();
    assert_eq!(recipe.data.train, DataSource::Sources(one_source(here.join("rows.jsonl"))));
    assert_eq!(recipe.output.dir, job.path("out"));
    assert_eq!(recipe.data.system.unwrap(), "Say a=b, then stop.");
    assert_eq!(recipe.data.columns.named.values().collect::<Vec<_>>(), ["query", "answer"]);
    assert_eq!(recipe.model.revision, "1.10");
    assert_eq!(recipe.hardware.devices, Devices::List(vec![DeviceName::Cpu; 2]));
    assert_eq!(recipe.lora.targets, Some(Targets::AllLinear));

    refused(job.recipe(&["train.steps"]), "--set train.steps: there is no value", "=");
    refused(job.recipe(&["steps=3"]), "--set steps=3: unknown key", "train.steps");
    refused(job.recipe(&["train.steps=many"]), "--set train.steps=many", "whole number");
}

#[test]
fn wrong_keys_are_refused_with_their_line_and_the_right_key() {
    for (section, line, right) in [
        ("lora", "lora_r = 8", "lora.rank"),
        ("lora", "r = 8", "lora.rank"),
        ("lora", "lora_alpha = 8", "lora.alpha"),
        ("lora", "target_modules = []", "lora.targets"),
        ("train", "cutoff_len = 8", "data.max_length"),
        ("train", "sequence_len = 8", "data.max_length"),
        ("train", "learning_rte = 0.1", "train.learning_rate"),
        ("train", "Batch-Size = 1", "train.batch_size"),
        ("train", "rank = 8", "lora.rank"),
        ("train", "output_dir = 'x'", "output.dir"),
        ("train", "gradient_accumulation_steps = 4", "train.batch_size"),
        ("train", "load_in_4bit = true", "did you mean model.quantize?"),
        ("train", "method = 'qlora'", "model.quantize"),
        ("output", "path = 'x'", "output.dir"),
        ("hardware", "zzzzzz = 1", "devices, vram"),
    ] {
        refused(with(&format!("[{section}]\n{line}")), "job.toml:6: ", right);
    }
    refused(with("[training]\nsteps = 1"), "job.toml:5: unknown section", "[train]");
    refused(with("shuffle = yes"), "job.toml:5: not valid TOML", "quotes");

    let job = Job::bare();
    job.write("job.toml", "\nbase_model = 'a/b'");
    refused(job.recipe(&[]), "job.toml:2: unknown key base_model", "model.path");
    job.write("job.toml", "[model]\npath = 'a/b'");
    refused(job.recipe(&[]), "data.train is missing", "[data]");
    job.write("job.toml", b"# caf\xE9");
    refused(job.recipe(&[]), "not UTF-8", "UTF-8");
    refused(Recipe::load(job.path("none.toml"), &[]), "none.toml", "recipe file");
}

#[test]
fn a_full_fine_tune_has_a_lower_rate_and_no_lora_section() {
    let job = Job::bare();
    let recipe = job.recipe(&["train.method=full"]).unwrap();
    assert_eq!(recipe.train.learning_rate, 1e-5);
    assert!(!recipe.to_toml().contains("lora"));
    refused(job.recipe(&["train.method=full", "lora.rank=8"]), "has no meaning", "remove");
}

#[test]
fn only_frozen_weights_are_quantised() {
    refused(
        Job::bare().recipe(&["model.quantize=nf4", "train.method=full"]),
        "is for frozen weights",
        "lora",
    );
}

#[test]
fn values_out_of_range_are_refused() {
    let job = Job::bare();
    for setting in [
        "model.revision=../x",
        "model.revision=v2",
        "model.template_args.messages=1",
        "model.template_date=2023-02-29",
        "output.save_every=0",
        "output.save_every=30 minutes",
        "output.keep_checkpoints=0",
        "data.train=[]",
        "data.eval=0.1",
        "data.eval_share=1",
        "lora.train_modules=[norm]",
        "train.eval_every=5",
        "data.max_length=1",
        "data.shuffle=1",
        "data.columns.question=prompt",
        "data.columns={ text = 'a', prompt = 'b' }",
        "lora.rank=0",
        "lora.rank=1.5",
        "lora.alpha=0",
        "lora.dropout=1",
        "lora.targets=[1]",
        "train.epochs=0",
        "train.steps=-1",
        "train.batch_size=0",
        "train.learning_rate=nan",
        "train.learning_rate=-1",
        "train.warmup_ratio=5",
        "train.betas=[0.9]",
        "train.betas=[0.9, 1]",
        "train.epsilon=1e-60",
        "train.max_grad_norm=inf",
        "train.update=async",
        "hardware.devices=gpu",
        "hardware.devices=[auto, cpu]",
        "hardware.vram=20",
        "hardware.round_size=0",
        "output.dir=",
    ] {
        let error = refused(job.recipe(&[setting]), &format!("--set {setting}: "), "");
        assert!(!error.problem.contains("unknown key"), "{error}");
    }
    refused(with("[train]\nwarmup_ratio = 0.1\nwarmup_steps = 1"), ":7: ", "remove one");
}

#[test]
fn a_missing_folder_is_not_taken_for_a_hub_name() {
    let job = Job::bare();
    for path in ["./a/b", "../a", "/no/such", "a/b/c", "typo", "model/typo"] {
        job.write("job.toml", format!("model.path = '{path}'\ndata.train = 'x'"));
        refused(job.recipe(&[]), "does not exist", "owner/name");
    }
    job.write("job.toml", "model.path = 'model/config.json'\ndata.train = 'x'");
    refused(job.recipe(&[]), "is a file", "folder");
}

#[test]
fn sizes_are_exact() {
    for (text, bytes, written) in [
        ("20GiB", 20 << 30, "20GiB"),
        ("0.5 gib", 1 << 29, "512MiB"),
        ("3kB", 3000, "3000B"),
        ("1025B", 1025, "1025B"),
    ] {
        assert_eq!(text.parse(), Ok(ByteSize(bytes)));
        assert_eq!(ByteSize(bytes).to_string(), written);
    }
    for text in ["", "GiB", "20", "20G", "-1MB", "0B", "1e30TB", "nan B", "2é"] {
        refused(text.parse::<ByteSize>(), "is not a size", "20GiB");
    }
}

#[test]
fn a_damaged_recipe_is_refused_or_loads_back() {
    let job = Job::bare();
    let mut loaded = 0;
    for text in damaged(EVERY_KEY, 1000) {
        job.write("job.toml", text);
        match job.recipe(&[]) {
            Ok(recipe) => {
                assert_eq!(reloaded(&recipe).to_toml(), recipe.to_toml());
                loaded += 1;
            }
            Err(error) => assert!(error.problem.contains("job.toml"), "{error}"),
        }
    }
    assert!(loaded > 20, "{loaded}");
}

#[test]
fn the_example_is_a_short_clean_job() {
    let recipe = Recipe::load(Path::new(env!("CARGO_MANIFEST_DIR")).join("example.toml"), &[]);
    let job = Job::with_template(crate::fixture::TEMPLATE);
    let dataset = job
        .loader()
        .load(&recipe.unwrap(), &job.path("model"), crate::fixture::LIMITS, |_| ())
        .unwrap();
    assert_eq!((dataset.counts().examples, dataset.steps(), dataset.warnings()), (64, 24, &[][..]));
}

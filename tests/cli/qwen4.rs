//! Qwen4, beyond what every family is tested for.

use rpipe_devices::fp8::Fp8;
use safetensors::Dtype;
use serde_json::json;

use crate::decoding::{Subject, difference};
use crate::experts::{on_both_back_ends, start_alike_on_gpus};
use crate::support::{BF16, Case, RawTensor, assert_refused, exits};

const MODEL: &str = "model/model.safetensors";
const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=100", "hardware.round_size=2"];
const SHARDED: &str = "qwen4_exp_text";
const EMBEDDING: &str = "model.layers.0.ple.ple_embedding";

fn both(name: &str) -> [Case; 2] {
    [Case::new(name), Case::full(name)]
}

#[test]
fn workers_budgets_the_disk_and_a_resume_change_no_byte() {
    for case in ["qwen4", "qwen4_moe", SHARDED].into_iter().flat_map(both) {
        case.assert_streaming_changes_nothing(&ROUNDS);
    }
}

#[test]
fn stand_in_gpus_start_as_the_cpu_does_and_agree_with_each_other() {
    start_alike_on_gpus(both("qwen4_moe"), "choose_blocks");
}

/// No rounding can then change a choice.
#[test]
fn with_every_block_and_expert_chosen_they_follow_the_cpu_to_the_end() {
    for case in both(SHARDED) {
        case.edit_json("model/config.json", |config| {
            config["num_experts_per_tok"] = 4.into();
            config["indexer_budget"] = 128.into();
        });
        on_both_back_ends(&case, "gated_mean");
        case.assert_metrics_follow("one", "cpu/metrics.jsonl", BF16);
    }
}

/// Each is therefore a test of the recordings: they have rows past the budget, and an EOS inside a row.
#[test]
fn the_budget_and_the_eos_each_change_the_loss() {
    for (key, value) in [("indexer_budget", 128), ("eos_token_id", 2)] {
        let case = Case::new("qwen4_moe");
        case.edit_json("model/config.json", |config| config["text_config"][key] = value.into());
        exits(0, &mut case.finetune(&["train.steps=1"]));
        let [found, recorded] = ["run/metrics.jsonl", "exact.jsonl"]
            .map(|it| case.lines(it)[0]["loss"].as_f64().unwrap());
        assert!((found / recorded - 1.0).abs() > 1e-4, "{key}: {found} and {recorded}");
    }
}

#[test]
fn many_chunks_give_what_one_token_at_a_time_does() {
    let case = Case::new(SHARDED);
    let subject = Subject::of(&case);
    let stepwise = subject.logits(1, 299);
    for (prompt, steps) in [(300, 0), (67, 233)] {
        assert!(difference(&subject.logits(prompt, steps), &stepwise) < 1e-5, "{prompt}");
    }
}

/// The first table in FP8 under one scale, or its values in f32.
fn with_rounded_table(dtype: Dtype) -> Case {
    const SCALE: f32 = 1.0 / 64.0;
    let case = Case::new(SHARDED);
    case.edit_stored(MODEL, |tensors| {
        let table = format!("{EMBEDDING}.ngram_embedding");
        for (_, shard) in tensors.iter_mut().filter(|(name, _)| name.starts_with(&table)) {
            let codes =
                (0..shard.shape.iter().product()).map(|at: usize| (at * 37 % 251) as u8 & 0xdf);
            let values =
                codes.clone().flat_map(|code| (SCALE * Fp8::E4M3.decode(code)).to_le_bytes());
            shard.bytes = if dtype == Dtype::F32 { values.collect() } else { codes.collect() };
            shard.dtype = dtype;
        }
        if dtype != Dtype::F32 {
            let scale =
                RawTensor { dtype: Dtype::F32, shape: vec![1], bytes: SCALE.to_le_bytes().into() };
            tensors.insert(format!("{table}.weight_scale"), scale);
        }
    });
    case
}

#[test]
fn an_fp8_table_trains_and_merges_as_its_values_do() {
    let [fp8, plain] = [Dtype::F8_E4M3, Dtype::F32].map(with_rounded_table);
    let results = [&fp8, &plain].map(|case| {
        exits(0, &mut case.finetune(&[]));
        exits(0, &mut case.rpipe(&["merge", "run", "--out", "merged"]));
        case.tensors("merged/model.safetensors")
    });
    assert!(results[0] == results[1]);
    fp8.write("recipe.toml", fp8.read("full.toml"));
    assert_refused(&mut fp8.finetune(&["output.dir=full"]), "is quantised", "train an adapter");
}

#[test]
fn a_table_that_lacks_rows_or_its_hash_is_refused() {
    for (missing, problem) in [
        ("ngram_embedding.shard_2.weight", "its hashes name others"),
        ("ngram_embedding.shard_0.weight", "holds 0 rows"),
        ("layer_multipliers", "layer_multipliers, of 3 64-bit integers"),
    ] {
        let case = Case::new(SHARDED);
        case.edit_stored(MODEL, |tensors| {
            drop(tensors.remove(&format!("{EMBEDDING}.{missing}")).unwrap())
        });
        assert_refused(&mut case.finetune(&[]), problem, "no shard is missing");
    }
}

#[test]
fn other_maths_is_refused_by_name() {
    for (key, value, problem, cure) in [
        ("indexer_compress_ratio", json!(8), "indexer_compress_ratio = 8", "usual layers"),
        ("ple_conv_kernel_size", json!(3), "ple_conv_kernel_size = 3", "usual layers"),
        ("output_gate_type", json!("tanh"), "output_gate_type \"tanh\"", "usual layers"),
        ("indexer_budget", json!(null), "indexer_budget is missing", "mend"),
        ("indexer_head_dim", json!(4), "with RoPE on 8", "mend"),
        ("ple_layer_ids", json!([0]), "no such layer", "mend"),
        ("ngram_size", json!(1), "0 n-gram heads", "mend"),
        ("eos_token_id", json!([]), "need an eos_token_id", "mend"),
    ] {
        let case = Case::new(SHARDED);
        case.edit_json("model/config.json", |config| config[key] = value);
        assert_refused(&mut case.finetune(&[]), problem, cure);
    }
}

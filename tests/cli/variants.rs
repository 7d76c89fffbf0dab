//! rsLoRA, DoRA and added tokens, against PEFT as `tests/reference/record_variants.py` recorded them.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::cuda::{ROUNDS, follows_the_cpu};
use crate::eval::{assert_scores_match, evaluate};
use crate::generate::{as_json, generate, write_llama, write_tokenizer};
use crate::merge::seeded;
use crate::support::{Case, EVAL, F32, WEIGHTS, assert_refused, copy, exits};

const DORA: &str = "lora.use_dora=true";
const TABLES: [&str; 2] = ["model.embed_tokens.weight", "lm_head.weight"];

/// The family's case, with the variant's files in the places of plain LoRA's.
fn variant(family: &str, name: &str) -> Case {
    let case = Case::new(family);
    let own = |file| case.path(&format!("variants/{name}/{file}"));
    fs::remove_dir_all(case.path("start")).unwrap();
    copy(&own("start"), &case.path("start"));
    copy(&own("metrics.jsonl"), &case.path("exact.jsonl"));
    copy(&own("trained.safetensors"), &case.path("exact.safetensors"));
    if own("rows.jsonl").exists() {
        copy(&own("rows.jsonl"), &case.path("../rows.jsonl"));
    }
    case
}

fn config(case: &Case, file: &str) -> Value {
    serde_json::from_slice(&case.read(file)).unwrap()
}

fn matches_peft(case: Case) {
    let settings = [EVAL, "train.eval_every=8", ROUNDS[0], ROUNDS[1]];
    case.assert_streaming_changes_nothing(&settings);
    case.assert_follows("run", "exact.jsonl", "exact.safetensors", F32);
    let scores = case.lines_with("eval_loss", "exact.jsonl");
    let found = case.lines_with("eval_loss", "run/metrics.jsonl");
    assert_eq!(found.len(), 2);
    found.iter().zip(&scores).for_each(|(found, expected)| assert_scores_match(found, expected));

    let saved = config(&case, "run/adapter/adapter_config.json");
    let given = config(&case, "start/adapter_config.json");
    for key in ["use_rslora", "use_dora"] {
        assert_eq!(saved[key] == true, given[key] == true, "{key}");
    }
    assert_eq!(saved["trainable_token_indices"], given["trainable_token_indices"]);

    assert_scores_match(&evaluate(&case, "run", &[]), &scores[1]);
    exits(0, &mut case.rpipe(&["merge", "run", "--out", "merged", "--dtype", "f32"]));
    case.start_afresh();
    assert_scores_match(&evaluate(&case, "recipe.toml", &[EVAL, "model.path=merged"]), &scores[1]);
}

#[test]
fn rslora() {
    matches_peft(variant("llama2", "rslora"));
}

#[test]
fn dora_on_some_projections_with_biases() {
    matches_peft(variant("llama2", "dora"));
}

#[test]
fn dora_with_rslora_on_fused_projections() {
    matches_peft(variant("phi3", "dora"));
}

#[test]
fn dora_on_gated_and_linear_attention() {
    matches_peft(variant("qwen3_5", "dora"));
}

#[test]
fn tokens_in_tied_tables() {
    matches_peft(variant("granite", "tokens"));
}

#[test]
fn tokens_in_two_tables() {
    matches_peft(variant("mistral", "tokens"));
}

#[test]
#[cfg(feature = "bench-hooks")]
fn tokens_in_a_head_of_several_tiles() {
    matches_peft(variant("mistral", "tokens").with_head_tiles(3));
}

#[test]
fn dora_on_stand_in_gpus() {
    follows_the_cpu(variant("phi3", "dora"), "exact");
}

#[test]
fn tokens_on_stand_in_gpus() {
    follows_the_cpu(variant("granite", "tokens"), "exact");
}

#[test]
fn a_new_dora_adapter_starts_as_the_model_and_resumes_with_dropout() {
    let case = Case::new("llama3");
    case.start_afresh();
    for quantize in ["model.quantize=none", "model.quantize=nf4"] {
        let plain = evaluate(&case, "recipe.toml", &[EVAL, quantize]);
        assert_scores_match(&evaluate(&case, "recipe.toml", &[EVAL, quantize, DORA]), &plain);
    }
    case.assert_streaming_changes_nothing(&[DORA, "lora.dropout=0.2", ROUNDS[0], ROUNDS[1]]);
    let saved = case.tensors(&format!("run/{WEIGHTS}"));
    assert_eq!(saved.keys().filter(|name| name.ends_with("lora_magnitude_vector")).count(), 14);
}

#[test]
fn what_dora_cannot_do_is_refused() {
    let case = Case::new("qwen3_moe");
    case.start_afresh();
    let mut on_experts = case.finetune(&[DORA, r#"lora.targets=["q_proj","gate_up_proj"]"#]);
    assert_refused(&mut on_experts, "DoRA cannot apply to experts", "lora.use_dora");
    let in_int8 = [DORA, r#"lora.targets=["q_proj"]"#, "train.precision=int8"];
    assert_refused(&mut case.finetune(&in_int8), "DoRA is not supported with int8", "bf16");
}

/// A model whose tokenizer fills its tables, and rows that end in the text `<new>`.
fn with_a_new_word() -> Case {
    let case = Case::new("llama3");
    let tables =
        TABLES.into_iter().zip(1..).map(|(name, seed)| (name.into(), seeded(seed, [110, 32], 8.0)));
    write_llama(&case, [110, 32, 8], Dtype::F32, tables.collect());
    write_tokenizer(&case);
    case.start_afresh();
    case.write("words.jsonl", r#"{"text": "Hi<new>"}"#);
    case
}

#[test]
fn an_added_token_is_one_token_that_the_result_learns_to_say() {
    let added = [
        r#"model.add_tokens=["<new>"]"#,
        "data.train=words.jsonl",
        "train.steps=40",
        "train.learning_rate=0.05",
    ];
    for method in ["train.method=lora", "train.method=full"] {
        let case = with_a_new_word();
        exits(0, &mut case.finetune(&[&added[..], &[method]].concat()));
        let mut result = "run/model";
        if method.ends_with("lora") {
            result = "merged";
            exits(0, &mut case.rpipe(&["merge", "run", "--out", result]));
        }
        assert_eq!(config(&case, &format!("{result}/config.json"))["vocab_size"], 111);
        for model in ["run", result] {
            let answer = as_json(generate(&case, model, &["--raw", "--max-tokens", "1"]));
            assert_eq!((&answer["text"], &answer["answer_ids"]), (&json!("<new>"), &json!([110])));
        }
    }
}

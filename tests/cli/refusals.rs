//! Wrong input gets status 2, its cause and its cure, and leaves an earlier run as it was.

use safetensors::SafeTensors;
use serde_json::json;

use crate::support::{Case, TOO_SMALL, WEIGHTS, assert_refused, exits, smallest_budget};

const SHARD: &str = "model/model-00002-of-00003.safetensors";

/// A finished run, which `damage` must keep the next one from replacing.
fn refused(damage: impl FnOnce(&Case), settings: &[&str], cause: &str, cure: &str) {
    let case = Case::new("llama3");
    exits(0, &mut case.finetune(&["train.steps=1"]));
    let run =
        || ["recipe.toml", "metrics.jsonl", WEIGHTS].map(|file| case.read(&format!("run/{file}")));
    let before = run();
    damage(&case);
    assert_refused(case.finetune(settings).arg("--overwrite"), cause, cure);
    assert!(run() == before);
}

fn config_refused(key: &str, value: serde_json::Value, cause: &str, cure: &str) {
    refused(
        |case| case.edit_json("model/config.json", |config| config[key] = value),
        &[],
        cause,
        cure,
    );
}

fn row_refused(row: &str, cause: &str, cure: &str) {
    let rows = format!("{{\"input_ids\": [1, 2, 3], \"labels\": [1, -100, -100]}}\n{row}\n");
    refused(|case| case.write("../rows.jsonl", rows), &[], cause, cure);
}

#[test]
fn a_wrong_recipe_key() {
    refused(|_| (), &["train.learnin_rate=1"], "learnin_rate", "learning_rate");
}

#[test]
fn a_bad_data_row() {
    row_refused("{\"input_ids\": [1, 2", "rows.jsonl:2", "JSON");
}

#[test]
fn a_token_outside_the_vocabulary() {
    row_refused("{\"input_ids\": [1, 131]}", "131", "tokeni");
}

#[test]
fn no_loss_tokens() {
    row_refused("", "no loss token", "label");
}

#[test]
fn a_torn_or_missing_shard() {
    refused(
        |case| case.write(SHARD, &case.read(SHARD)[..9000]),
        &[],
        "00003.safetensors is torn",
        "download",
    );
    refused(|case| case.write(SHARD, ""), &[], "00003.safetensors is torn", "download");
    refused(|case| std::fs::remove_file(case.path(SHARD)).unwrap(), &[], SHARD, "download");
}

#[test]
fn a_git_lfs_pointer_for_a_shard() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    refused(|case| case.write(SHARD, pointer), &[], "Git LFS pointer", "git lfs pull");
}

#[test]
fn a_tensor_that_is_missing_unused_or_of_another_shape() {
    config_refused(
        "mlp_bias",
        json!(true),
        "lacks model.layers.0.mlp.gate_proj.bias",
        "config.json",
    );
    config_refused("tie_word_embeddings", json!(false), "lacks lm_head.weight", "config.json");
    config_refused("intermediate_size", json!(64), "[72, 40], where [64, 40]", "config.json");
    let add_a_tensor = |case: &Case| {
        let bytes = case.read(SHARD);
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.push(("model.extra.weight".into(), tensors[0].1.clone()));
        case.write(SHARD, safetensors::serialize(tensors, None).unwrap());
    };
    refused(add_a_tensor, &[], "model.extra.weight, which nothing would use", "config.json");
}

#[test]
fn an_unsupported_model() {
    config_refused("model_type", json!("gpt2"), "\"gpt2\" models are not supported", "qwen3");
    config_refused("quantization_config", json!({"quant_method": "awq"}), "awq", "bf16");
    config_refused("rope_parameters", json!({"rope_type": "dynamic"}), "dynamic", "yarn");
    config_refused(
        "rope_parameters",
        json!({"rope_type": "longrope"}),
        "short_factor is missing",
        "mend",
    );
    config_refused("hidden_act", json!("gelu"), "gelu", "Llama");
}

#[test]
fn a_config_with_impossible_sizes() {
    config_refused("num_attention_heads", json!(0), "num_attention_heads cannot be 0", "mend");
    config_refused("num_key_value_heads", json!(3), "4 heads cannot share 3", "mend");
    config_refused("rope_scaling", json!("linear"), "rope_scaling", "mend");
    config_refused("hidden_size", json!("big"), "hidden_size", "mend");
}

#[test]
fn a_budget_too_small_names_one_that_is_enough() {
    refused(|_| (), &[TOO_SMALL], "its budget is 64KiB", "hardware.vram");
    let case = Case::new("llama3");
    let enough = smallest_budget(&mut case.finetune(&[TOO_SMALL]));
    assert!(!case.path("run").exists());
    exits(0, &mut case.finetune(&[&enough, "train.steps=1"]));
}

#[test]
fn a_missing_gpu() {
    refused(|_| (), &["hardware.devices=[\"cuda:99\"]"], "cuda:99", "hardware.devices");
    refused(|_| (), &["hardware.devices=[\"cpu\", \"cuda:0\"]"], "mixes", "GPUs alone");
}

#[test]
fn a_target_that_matches_no_module() {
    let targets = "lora.targets=[\"q_proj\", \"c_attn\"]";
    refused(Case::start_afresh, &[targets], "c_attn", "down_proj, gate_proj, k_proj");
}

#[test]
fn an_adapter_that_cannot_be_continued() {
    refused(|_| (), &["lora.rank=8"], "which is 4", "remove lora.rank");
    refused(|_| (), &["lora.targets=[\"q_proj\"]"], "lora.targets differs", "remove lora.targets");
    refused(
        |_| (),
        &["lora.from=run/adapter"],
        "run/adapter, which the job starts from",
        "output.dir",
    );
    let qalora = |case: &Case| {
        case.edit_json("start/adapter_config.json", |c| c["use_qalora"] = json!(true))
    };
    refused(qalora, &[], "use_qalora", "plain LoRA");
}

#[test]
fn a_model_that_ram_cannot_hold() {
    let enlarge = |case: &Case| {
        case.edit_json("model/config.json", |config| {
            config["vocab_size"] = json!(1 << 24);
            config["hidden_size"] = json!(1 << 20);
        });
    };
    refused(enlarge, &[], "of RAM, and", "smaller model");
}

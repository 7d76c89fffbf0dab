//! Training with INT8 matmuls, on the CPU and on stand-in GPUs.

use rpipe_standin::StandIn;
use serde_json::{Value, json};

use crate::precisions::{FULL, LORA, follows_f32, learnable_with, pretrained};
use crate::support::{
    Case, NVME, TOO_SMALL, WEIGHTS, answers, assert_refused, exits, smallest_budget,
};

const INT8: &str = "train.precision=int8";
const MODEL: &str = "model/model.safetensors";
const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=64", "hardware.round_size=2"];

fn learnable() -> Case {
    learnable_with(192)
}

#[test]
fn a_full_fine_tune_follows_f32_with_all_three_matmuls_in_int8() {
    let gpu = follows_f32(learnable(), "int8", FULL);
    // Two layers of four projections, and the head, over 40 steps.
    assert_eq!([gpu.kernels["int8_mat_mul"], gpu.kernels["int8_mat_mul_f32"]], [640, 320]);
    assert_eq!(gpu.products, 3 * 40);
}

#[test]
fn an_adapter_follows_f32() {
    let gpu = follows_f32(pretrained(learnable()), "int8", LORA);
    assert_eq!(gpu.kernels["int8_mat_mul"], 640 - 40);
}

/// A tiny model of each kind of layer, with widths of 64.
fn shapes() -> Vec<Value> {
    let experts =
        json!({ "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64 });
    let hybrid = json!({
        "full_attention_interval": 2, "shared_expert_intermediate_size": 64, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    let gpt_oss = json!({ "num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 128, "rope_parameters": { "rope_type": "default", "rope_theta": 1000.0 } });
    // Its scores are not scaled, so with a small epsilon random weights would make attention a toss-up.
    let gemma4 = json!({
        "rms_norm_eps": 0.1,
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 512,
        "enable_moe_block": true, "top_k_experts": 4, "attention_k_eq_v": true,
    });
    let qwen4 = json!({ "hc_lowrank": 16, "indexer_head_dim": 64, "ple_layer_ids": [1], "eos_token_id": 0 });
    let families = [
        ("qwen2", vec![]),
        ("gemma3_text", vec![]),
        ("phi3", vec![]),
        ("qwen3_5_moe_text", vec![experts.clone(), hybrid.clone()]),
        ("gpt_oss", vec![gpt_oss]),
        ("gemma4_text", vec![experts.clone(), gemma4]),
        ("qwen4_moe_text", vec![experts, hybrid, qwen4]),
    ];
    let shape = |(family, parts): (&str, Vec<Value>)| {
        let mut config = json!({
            "model_type": family, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64,
            "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 2,
            "pad_token_id": null,
        });
        for (key, value) in parts.iter().flat_map(|part| part.as_object().unwrap()) {
            config[key] = value.clone();
        }
        config
    };
    families.map(shape).into()
}

fn of_shape(config: &Value) -> Case {
    let case = learnable();
    case.write("shape/config.json", config.to_string());
    case
}

#[test]
fn each_kind_of_layer_follows_f32_on_the_cpu_and_on_a_gpu() {
    let machine = StandIn::new();
    for config in shapes() {
        for method in [FULL, LORA] {
            let case = of_shape(&config);
            let job = [method[0], method[1], "train.steps=3", "train.batch_size=1"];
            let run = |more: &[&str]| case.finetune(&[&job, more].concat());
            exits(0, &mut run(&["output.dir=f32"]));
            exits(0, &mut run(&[INT8, "output.dir=cpu"]));
            let mut on_gpu = run(&[INT8, "output.dir=gpu", "hardware.devices=auto"]);
            machine.apply(&mut on_gpu);
            exits(0, &mut on_gpu);
            machine.report().expect_clean();
            let [expected, cpu, gpu] =
                ["f32", "cpu", "gpu"].map(|run| case.lines(&format!("{run}/metrics.jsonl")));
            for (found, expected) in [cpu, gpu].iter().flat_map(|lines| lines.iter().zip(&expected))
            {
                for (key, limit) in [("loss", 4e-3), ("grad_norm", 4e-2)] {
                    let error =
                        found[key].as_f64().unwrap() / expected[key].as_f64().unwrap() - 1.0;
                    assert!(error.abs() < limit, "{config}, {method:?}: {found} and {expected}");
                }
            }
        }
    }
}

#[test]
fn workers_budgets_the_disk_and_a_resume_change_no_byte() {
    let shapes = shapes();
    let cases = [(pretrained(learnable()), LORA), (learnable(), FULL)].into_iter();
    for (case, method) in cases.chain([LORA, FULL].map(|method| (of_shape(&shapes[3]), method))) {
        let result = if method == FULL { MODEL } else { WEIGHTS };
        let job = [&[INT8, "train.steps=6"], &method[..], &ROUNDS].concat();
        exits(0, &mut case.finetune(&[&job[..], &["output.dir=alone"]].concat()));
        let three = [r#"hardware.devices=["cpu","cpu","cpu"]"#, "output.save_every=4"];
        let within = |vram| [&job[..], &NVME, &three, &[vram]].concat();
        let vram = smallest_budget(&mut case.finetune(&within(TOO_SMALL)));
        let is_same =
            || case.read(&format!("run/{result}")) == case.read(&format!("alone/{result}"));
        assert!(exits(0, &mut case.finetune(&within(&vram))).contains("streamed") && is_same());
        case.unfinish();
        assert!(!exits(0, &mut case.resume(&within(&vram))).contains("step 4/6") && is_same());
    }
}

#[test]
fn frozen_weights_are_packed_once_into_the_offload_folder() {
    let case = pretrained(learnable());
    let job = [&[INT8, "train.steps=1"], &NVME[..]].concat();
    let copy = || {
        let stderr = exits(0, case.finetune(&job).arg("--overwrite"));
        assert!(stderr.contains("of its weights are in int8; a copy of"), "{stderr}");
        let files = std::fs::read_dir(case.path("scratch")).unwrap().map(Result::unwrap);
        let mut copies = files.filter(|it| it.file_name().to_string_lossy().contains("quantized"));
        copies.next().unwrap().metadata().unwrap().modified().unwrap()
    };
    assert_eq!(copy(), copy());
}

#[test]
fn it_is_refused_with_other_quantisation_and_for_odd_widths() {
    let case = learnable();
    assert_refused(
        &mut case.finetune(&[INT8, "model.quantize=nf4"]),
        "cannot go with model.quantize",
        "bf16",
    );
    assert_refused(
        &mut learnable_with(176).finetune(&[INT8]),
        "176 wide, and int8 needs multiples of 64",
        "bf16",
    );
}

#[test]
fn a_plan_for_a_3090_counts_on_it_and_says_what_it_costs() {
    let case = learnable();
    let recipe = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/8x4090/llama-3.1-8b.toml");
    let plan = |precision| -> Value {
        let mut command = case.rpipe(&["plan", recipe, "--machine", "1x3090", "--json"]);
        command.args(["--set", "train.method=lora", "--set", precision]);
        serde_json::from_str(&answers(&mut command)).unwrap()
    };
    let [bf16, int8] = ["train.precision=bf16", INT8].map(plan);
    let gain =
        int8["tokens_per_second"].as_f64().unwrap() / bf16["tokens_per_second"].as_f64().unwrap();
    assert!((1.5..2.0).contains(&gain), "{gain}");
    let advice = &bf16["all_advice"].as_array().unwrap().last().unwrap();
    assert!(advice["accuracy"].is_string() && int8["advice"]["change"] != "int8", "{bf16}");
}

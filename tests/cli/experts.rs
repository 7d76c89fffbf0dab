//! Mixtures of experts, beyond their parity with PyTorch: layouts, workers, GPUs and targets.

use std::process::Command;

use rpipe_standin::StandIn;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::generate::write_tensors;
use crate::support::{
    BF16, Case, TOO_SMALL, Tensors, WEIGHTS, assert_refused, exits, smallest_budget, stages,
};

const FAMILIES: [&str; 7] =
    ["qwen3_moe", "granitemoe", "mixtral", "gpt_oss", "qwen3_vl_moe", "qwen3_5_moe", "gemma4_text"];
const MODEL: &str = "model/model.safetensors";
const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=40", "hardware.round_size=2"];

/// Each family with its LoRA recipe, and with its full one.
fn cases() -> impl Iterator<Item = Case> {
    FAMILIES.into_iter().flat_map(|name| [Case::new(name), Case::full(name)])
}

#[test]
fn workers_budgets_the_disk_and_a_resume_change_no_byte() {
    for case in cases() {
        let stderr = case.assert_streaming_changes_nothing(&ROUNDS);
        assert!(stages(&stderr) > 6, "layers are cut between groups of experts: {stderr}");
    }
}

/// Trains in bf16 on the CPU into `cpu`, and on one stand-in GPU into `one`, which must run such a `kernel`.
pub fn on_both_back_ends(case: &Case, kernel: &str) {
    exits(
        0,
        &mut case.finetune(&[&ROUNDS[..], &["train.precision=bf16", "output.dir=cpu"]].concat()),
    );
    let machine = StandIn::new();
    exits(0, &mut on(case, &machine, "output.dir=one"));
    let kernels = &machine.report().expect_clean().gpus[0].kernels;
    assert!(kernels.keys().any(|name| name.starts_with(kernel)), "{kernels:?}");
}

fn on(case: &Case, machine: &StandIn, setting: &str) -> Command {
    let mut command = case.finetune(&[ROUNDS[0], ROUNDS[1], "hardware.devices=auto", setting]);
    machine.apply(&mut command);
    command
}

/// In bf16, a rounding may send a token to another expert, and two runs then drift apart. So they are
/// compared until the first update, which the warm-up puts after the second step.
#[test]
fn stand_in_gpus_start_as_the_cpu_does_and_agree_with_each_other() {
    start_alike_on_gpus(cases(), "route_backward");
}

pub fn start_alike_on_gpus(cases: impl IntoIterator<Item = Case>, kernel: &str) {
    for case in cases {
        on_both_back_ends(&case, kernel);
        let [one, cpu] = ["one", "cpu"].map(|run| case.lines(&format!("{run}/metrics.jsonl")));
        for (step, (key, limit)) in
            (0..2).flat_map(|it| [(it, ("loss", BF16.loss)), (it, ("grad_norm", BF16.norm))])
        {
            let [found, expected] = [&one, &cpu].map(|run| run[step][key].as_f64().unwrap());
            assert!((found / expected - 1.0).abs() <= limit, "{key}: {found} and {expected}");
        }
        let three = StandIn::new().gpus(3);
        let vram = smallest_budget(&mut on(&case, &three, TOO_SMALL));
        exits(0, &mut on(&case, &three, &vram));
        assert!(three.report().expect_clean().gpus.iter().all(|gpu| gpu.launches() > 100));
        case.assert_same_run("one");
    }
}

#[test]
fn with_every_expert_chosen_they_follow_the_cpu_to_the_end() {
    for case in cases() {
        case.edit_json("model/config.json", |config| {
            let is_nested = config.get("text_config").is_some();
            let config = if is_nested { &mut config["text_config"] } else { config };
            let all = ["num_experts", "num_local_experts"].map(|key| config[key].as_u64());
            for key in ["num_experts_per_tok", "top_k_experts"] {
                config[key] = all[0].or(all[1]).into();
            }
        });
        on_both_back_ends(&case, "route_backward");
        case.assert_metrics_follow("one", "cpu/metrics.jsonl", BF16);
    }
}

/// A checkpoint's experts as transformers holds them in memory, under those names.
fn fused(mut tensors: Tensors, block: &str, [gate, up, down]: [&str; 3]) -> Tensors {
    for layer in (0..3).map(|at| format!("model.layers.{at}")) {
        let Some(router) = tensors.remove(&format!("{layer}.{block}.gate.weight")) else {
            continue;
        };
        for (whole, parts) in [("gate_up_proj", &[gate, up][..]), ("down_proj", &[down])] {
            let names =
                (0..router.0[0]).flat_map(|expert| parts.iter().map(move |part| (expert, part)));
            let each = names.map(|(expert, part)| {
                tensors.remove(&format!("{layer}.{block}.experts.{expert}.{part}.weight")).unwrap()
            });
            let (shapes, values): (Vec<_>, Vec<_>) = each.unzip();
            let shape = vec![router.0[0], parts.len() * shapes[0][0], shapes[0][1]];
            tensors.insert(format!("{layer}.mlp.experts.{whole}"), (shape, values.concat()));
        }
        tensors.insert(format!("{layer}.mlp.gate.weight"), router);
    }
    tensors
}

#[test]
fn the_fused_layout_trains_and_merges_alike_and_is_saved_fused() {
    let qwen = ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]);
    for (name, block, parts) in [qwen, ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"])] {
        let results = |is_fused: bool| {
            let lora = Case::new(name);
            let full = Case::full(name);
            for case in [&lora, &full] {
                let tensors = case.tensors(MODEL);
                write_tensors(
                    case,
                    MODEL,
                    Dtype::F32,
                    &if is_fused { fused(tensors, block, parts) } else { tensors },
                );
                exits(0, &mut case.finetune(&[]));
            }
            exits(0, &mut lora.rpipe(&["merge", "run", "--out", "out"]));
            [lora.tensors("out/model.safetensors"), full.tensors(&format!("run/{MODEL}"))]
        };
        assert!(results(false).map(|apart| fused(apart, block, parts)) == results(true), "{name}");
    }
}

fn config(case: &Case, folder: &str) -> Value {
    serde_json::from_slice(&case.read(&format!("{folder}/adapter_config.json"))).unwrap()
}

#[test]
fn a_new_adapter_is_on_the_experts_and_not_the_routers() {
    let case = Case::new("qwen3_moe");
    case.start_afresh();
    let usual =
        r#"lora.targets=["q_proj","k_proj","v_proj","o_proj","gate_proj","up_proj","down_proj"]"#;
    exits(0, &mut case.finetune(&["lora.rank=2", usual, "output.dir=listed"]));
    exits(0, &mut case.finetune(&["lora.rank=2"]));
    case.assert_same_run("listed");
    let saved = config(&case, "run/adapter");
    assert_eq!(
        saved["target_parameters"],
        json!(["mlp.experts.down_proj", "mlp.experts.gate_up_proj"])
    );
    let dense = ["down", "gate", "up"].map(|it| format!("model.layers.1.mlp.{it}_proj"));
    assert_eq!(
        saved["target_modules"],
        json!(["k_proj", dense[0], dense[1], dense[2], "o_proj", "q_proj", "v_proj"])
    );
    let tensors = case.tensors(&format!("run/{WEIGHTS}"));
    let shape =
        |end| &tensors[&format!("base_model.model.model.layers.2.mlp.experts.{end}.weight")].0;
    let shapes = ["base_layer.lora_A", "base_layer.lora_B", "lora_A", "lora_B"].map(shape);
    assert_eq!(shapes, [&[14, 24], &[24, 14], &[14, 12], &[24, 14]]);
    assert!(!tensors.keys().any(|name| name.contains("mlp.gate.")));
}

#[test]
fn a_continued_adapter_keeps_pefts_ranks() {
    let case = Case::new("qwen3_moe");
    exits(0, &mut case.finetune(&["train.steps=3"]));
    let saved = config(&case, "run/adapter");
    let start = config(&case, "start");
    assert!(["rank_pattern", "alpha_pattern"].iter().all(|key| saved[key] == start[key]));
    assert!(saved["target_parameters"].as_array().unwrap().contains(&json!("mlp.gate.weight")));
    case.edit_json("start/adapter_config.json", |config| config["alpha_pattern"] = json!({}));
    assert_refused(&mut case.finetune(&["output.dir=no"]), "sets rank_pattern", "plain LoRA");
}

#[test]
fn what_experts_cannot_do_is_refused() {
    let case = Case::new("mixtral");
    assert_refused(&mut case.finetune(&["lora.dropout=0.1"]), "cannot apply to experts", "q_proj");
    let one = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1.lora_A.weight";
    let apart = Tensors::from([(one.into(), (vec![1, 1], vec![0.0]))]);
    write_tensors(&case, "start/adapter_model.safetensors", Dtype::F32, &apart);
    assert_refused(&mut case.finetune(&[]), "each expert apart", "save it again");
    case.start_afresh();
    assert_refused(
        &mut case.finetune(&[r#"lora.targets=["up_proj"]"#]),
        "is half of",
        "gate_up_proj",
    );
    let missing = "model.layers.1.block_sparse_moe.experts.2.w3.weight";
    let mut tensors = case.tensors(MODEL);
    tensors.remove(missing);
    write_tensors(&case, MODEL, Dtype::F32, &tensors);
    assert_refused(&mut case.finetune(&[]), &format!("lacks {missing}"), "shard");
    for (key, value, cause) in [
        ("num_experts_per_tok", json!(5), "choose 5 of 4 experts"),
        ("output_router_logits", json!(true), "balancing loss"),
        ("router_jitter_noise", json!(0.1), "router_jitter_noise is not supported"),
    ] {
        case.edit_json("model/config.json", |config| config[key] = value);
        assert_refused(&mut case.finetune(&[]), cause, "");
    }
}

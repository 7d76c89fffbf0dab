//! Training through the real CUDA host code and kernel source, on stand-in GPUs.

use std::process::Command;

use rpipe::{Job, Recipe, Trainer};
use rpipe_devices::Device;
use rpipe_devices::cuda::Cuda;
use rpipe_standin::{STOPPED, StandIn, Waits, in_child};

use crate::support::{
    BF16, Case, TOO_SMALL, WEIGHTS, assert_refused, exits, smallest_budget, stages,
};

pub const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=64", "hardware.round_size=2"];

/// `finetune` with the devices that it finds on `machine`.
fn finetune(case: &Case, machine: &StandIn, settings: &[&str]) -> Command {
    let mut command = case.finetune(&[&["hardware.devices=auto"], &ROUNDS[..], settings].concat());
    machine.apply(&mut command);
    command
}

/// One GPU that holds the model, and then three that stream it.
fn matches_the_cpu(name: &str, update: &str) {
    follows_the_cpu(Case::new(name), update);
}

pub fn follows_the_cpu(case: Case, update: &str) {
    let mode = format!("train.update={update}");
    let on_cpu = [&mode, "train.precision=bf16", "output.dir=cpu", ROUNDS[0], ROUNDS[1]];
    exits(0, &mut case.finetune(&on_cpu));

    let one = StandIn::new();
    let stderr = exits(0, &mut finetune(&case, &one, &[&mode]));
    assert!(stderr.contains("in bf16") && stderr.contains("weights resident"), "{stderr}");
    one.report().expect_clean();
    case.assert_follows("run", "cpu/metrics.jsonl", &format!("cpu/{WEIGHTS}"), BF16);
    case.assert_follows("run", &format!("{update}.jsonl"), &format!("{update}.safetensors"), BF16);

    let three = StandIn::new().gpus(3);
    let vram = smallest_budget(&mut finetune(&case, &three, &[TOO_SMALL, "output.dir=three"]));
    let stderr = exits(0, &mut finetune(&case, &three, &[&mode, &vram, "output.dir=three"]));
    assert!(stages(&stderr) > 3 && stderr.contains("weights streamed"), "{stderr}");
    let report = three.report().expect_clean();
    for gpu in &report.gpus {
        assert!(gpu.products > 100 && gpu.waits > 100, "every GPU takes turns");
        assert_eq!(
            gpu.allocations.len(),
            2,
            "one arena and cuBLAS's workspace, and none in a step"
        );
    }
    assert!(case.read(&format!("three/{WEIGHTS}")) == case.read(&format!("run/{WEIGHTS}")));
}

#[test]
fn llama_with_exact_updates() {
    matches_the_cpu("llama3", "exact");
}

#[test]
fn mistral_with_a_sliding_window_and_delayed_updates() {
    matches_the_cpu("mistral", "delayed");
}

#[test]
fn qwen_3_with_heads_of_128() {
    matches_the_cpu("qwen3", "exact");
}

#[test]
fn smollm3_with_layers_that_have_no_rope() {
    matches_the_cpu("smollm3", "exact");
}

#[test]
fn granite_with_its_four_multipliers() {
    matches_the_cpu("granite", "exact");
}

#[test]
fn olmo_2_with_norms_after_its_sublayers() {
    matches_the_cpu("olmo2", "exact");
}

#[test]
fn olmo_3_with_a_rope_for_each_kind_of_layer() {
    matches_the_cpu("olmo3", "exact");
}

#[test]
fn phi_3_with_fused_projections_and_a_partial_longrope() {
    matches_the_cpu("phi3", "exact");
}

#[test]
fn ministral3_with_queries_that_grow() {
    matches_the_cpu("ministral3", "exact");
}

#[test]
fn mistral3_with_old_prefixes() {
    matches_the_cpu("mistral3", "exact");
}

#[test]
fn qwen2_5_vl_with_a_flat_config() {
    matches_the_cpu("qwen2_5_vl", "exact");
}

#[test]
fn qwen3_5_with_delta_net_gated_attention_and_a_tied_head() {
    matches_the_cpu("qwen3_5", "exact");
}

#[test]
fn gemma_3_with_heads_of_256() {
    matches_the_cpu("gemma3_text", "exact");
}

#[test]
fn gemma_3_in_its_wrapper() {
    matches_the_cpu("gemma3", "exact");
}

#[test]
fn gemma_4_with_per_layer_embeddings_and_shared_keys() {
    matches_the_cpu("gemma4", "exact");
}

#[test]
fn gemma_4_unified_with_heads_of_256_and_512() {
    matches_the_cpu("gemma4_unified", "exact");
}

#[test]
fn qwen3_vl_with_a_tied_head() {
    matches_the_cpu("qwen3_vl", "exact");
}

#[test]
fn workers_that_share_a_card_draw_the_cpus_dropout_masks() {
    let case = Case::new("mistral");
    let machine = StandIn::new();
    exits(0, &mut case.finetune(&["lora.dropout=0.3", "output.dir=cpu"]));
    let two = r#"hardware.devices=["cuda:0", "cuda:0"]"#;
    exits(0, &mut finetune(&case, &machine, &["lora.dropout=0.3", two]));
    machine.report().expect_clean();
    case.assert_follows("run", "cpu/metrics.jsonl", &format!("cpu/{WEIGHTS}"), BF16);
}

#[test]
fn a_dropped_event_wait_fails_the_run() {
    let case = Case::new("mistral");
    let run_without = |waits| {
        let machine = StandIn::new().gpus(3).drop_waits(waits);
        let vram = smallest_budget(&mut finetune(&case, &machine, &[TOO_SMALL, "output.dir=no"]));
        exits(STOPPED, finetune(&case, &machine, &[&vram]).arg("--overwrite"));
        machine.report()
    };
    // A kernel that starts before its upload may trap on what it finds, ahead of the race's report.
    let report = run_without(Waits::Nth(0));
    assert_eq!(report.gpus.iter().map(|gpu| gpu.dropped_waits).sum::<u64>(), 1);
    assert!(!run_without(Waits::OfCopyStreams).races.is_empty());
}

#[test]
fn a_gpu_that_cannot_train_is_refused_and_the_cpu_does_not_step_in() {
    let case = Case::new("mistral");
    for (machine, cause, cure) in [
        (StandIn::new().without_cublas(), "cuBLAS", "pip install"),
        (StandIn::new().without_nvrtc(), "NVRTC", "nvidia-cuda-nvrtc"),
        (StandIn::new().broken_driver(), "driver", "driver"),
        (StandIn::new().wrong_kernel("rope"), "does not match the CPU in rope", "rpipe doctor"),
    ] {
        assert_refused(&mut finetune(&case, &machine, &[]), cause, cure);
    }
    let machine = StandIn::new();
    assert_refused(&mut finetune(&case, &machine, &["train.precision=f32"]), "not in f32", "bf16");
    assert_refused(&mut finetune(&Case::new("qwen2"), &machine, &[]), "size 14", "cpu");
    assert!(!case.path("run").exists());
}

#[test]
fn with_no_usable_gpu_the_cpu_trains_and_an_old_card_is_named() {
    let case = Case::new("mistral");
    let stderr = exits(0, &mut finetune(&case, &StandIn::new().gpus(0), &[]));
    assert!(stderr.contains("devices  cpu") && !stderr.contains("warning"), "{stderr}");
    let old = StandIn::new().capability(7, 5);
    let stderr = exits(0, finetune(&case, &old, &["train.steps=1"]).arg("--overwrite"));
    assert!(stderr.contains("sm_75, which is too old to use, so the CPU trains"), "{stderr}");
}

#[test]
fn a_dropped_trainer_gives_its_memory_back_while_its_job_lives() {
    in_child(|| {
        let case = Case::new("mistral");
        let job =
            Job::prepare(&Recipe::load(case.path("recipe.toml"), &[]).unwrap(), |_| ()).unwrap();
        let card = Cuda::open(0).unwrap();
        let free = card.free_memory().unwrap();
        let trainer = Trainer::new(&job, |_| ()).unwrap();
        assert!(card.free_memory().unwrap() < free);
        drop(trainer);
        assert_eq!(card.free_memory().unwrap(), free);
    });
    StandIn::new().rerun().expect_clean();
}

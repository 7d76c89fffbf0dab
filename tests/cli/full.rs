//! Full fine-tuning: eight steps against PyTorch, as `tests/reference/record.py` recorded them, and
//! the folder that it saves.

use std::collections::BTreeMap;
use std::fs;
use std::panic::catch_unwind;

use rpipe_standin::StandIn;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::decoding::FAMILIES;
use crate::support::{
    BF16, Case, F32, Limits, TOO_SMALL, Tensors, answers, assert_refused, assert_updates_follow,
    exits, floats, smallest_budget, stages,
};

/// A recording's name, and the setting that repeats it.
type Mode = (&'static str, &'static str);

const CLIPPED: Mode = ("clipped", "train.update=exact");
const UNCLIPPED: Mode = ("unclipped", "train.max_grad_norm=0");
const DELAYED: Mode = ("delayed", "train.update=delayed");
const MODES: [Mode; 3] = [CLIPPED, UNCLIPPED, DELAYED];

const SAVED: &str = "model/model.safetensors";

fn shards(case: &Case, folder: &str) -> impl Iterator<Item = String> {
    let names = fs::read_dir(case.path(folder)).unwrap().map(|entry| entry.unwrap().file_name());
    let files = names.map(move |name| format!("{folder}/{}", name.display()));
    files.filter(|file| file.ends_with(".safetensors"))
}

fn model(case: &Case, folder: &str) -> Tensors {
    shards(case, folder).flat_map(|shard| case.tensors(&shard)).collect()
}

/// With its checkpoint in f32. A model is saved in its source's types, which would blur an update.
pub fn widened(name: &str) -> Case {
    let case = Case::full(name);
    for shard in shards(&case, "model").collect::<Vec<_>>() {
        let bytes = case.read(&shard);
        let narrow = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let wide: Vec<Vec<u8>> = (narrow.iter())
            .map(|(_, view)| match view.dtype() {
                Dtype::I64 => view.data().into(),
                _ => floats(view).into_iter().flat_map(f32::to_le_bytes).collect(),
            })
            .collect();
        let views = narrow.iter().zip(&wide).map(|((name, view), wide)| {
            let dtype = if view.dtype() == Dtype::I64 { Dtype::I64 } else { Dtype::F32 };
            (name, TensorView::new(dtype, view.shape().to_vec(), wide).unwrap())
        });
        case.write(&shard, safetensors::serialize(views, None).unwrap());
    }
    case
}

fn assert_weights_follow(case: &Case, recording: &str, limits: Limits) {
    let start = model(case, "model");
    let mut expected = case.tensors(&format!("full/{recording}.safetensors"));
    for (name, (_, values)) in &mut expected {
        values.iter_mut().zip(&start[name].1).for_each(|(update, start)| *update += start);
    }
    let mut found = model(case, "run/model");
    // A recording leaves out what training does not touch, such as a vision tower.
    for (name, untouched) in start.iter().filter(|(name, _)| !expected.contains_key(*name)) {
        assert_eq!(found.remove(name).as_ref(), Some(untouched), "{name}");
    }
    assert_updates_follow(&start, &found, &expected, limits);
}

pub fn assert_follows(case: &Case, recording: &str, limits: Limits) {
    case.assert_metrics_follow("run", &format!("full/{recording}.jsonl"), limits);
    assert_weights_follow(case, recording, limits);
}

fn matches_pytorch(name: &str) {
    follows_the_recordings(&widened(name));
}

pub fn follows_the_recordings(case: &Case) {
    let three = r#"hardware.devices=["cpu","cpu","cpu"]"#;
    for (recording, mode) in MODES {
        exits(0, case.finetune(&[mode]).arg("--overwrite"));
        assert_follows(case, recording, F32);

        let rounds = [mode, three, "hardware.micro_batch_tokens=40", "hardware.round_size=2"];
        let within = |vram: &str| case.finetune(&[&rounds[..], &[vram]].concat());
        let vram = smallest_budget(within(TOO_SMALL).arg("--overwrite"));
        let stderr = exits(0, within(&vram).arg("--overwrite"));
        assert!(stages(&stderr) > 3, "{stderr}");
        assert_follows(case, recording, F32);
    }
}

#[test]
fn llama_2_with_biases() {
    matches_pytorch("llama2");
}

#[test]
fn llama_3_with_a_tied_head_in_shards() {
    matches_pytorch("llama3");
}

#[test]
fn mistral_with_a_sliding_window() {
    matches_pytorch("mistral");
}

#[test]
fn qwen_2_with_a_tied_head_and_biases() {
    matches_pytorch("qwen2");
}

#[test]
fn qwen_3_with_head_norms() {
    matches_pytorch("qwen3");
}

#[test]
fn qwen_3_moe_expert_by_expert() {
    matches_pytorch("qwen3_moe");
}

#[test]
fn mixtral_expert_by_expert() {
    matches_pytorch("mixtral");
}

#[test]
fn gpt_oss_with_sinks_and_fused_experts() {
    matches_pytorch("gpt_oss");
}

#[test]
fn smollm3_with_layers_that_have_no_rope() {
    matches_pytorch("smollm3");
}

#[test]
fn granite_moe_with_its_files_own_names() {
    matches_pytorch("granitemoe");
}

#[test]
fn granite_with_its_four_multipliers() {
    matches_pytorch("granite");
}

#[test]
fn olmo_2_with_norms_after_its_sublayers() {
    matches_pytorch("olmo2");
}

#[test]
fn olmo_3_with_a_rope_for_each_kind_of_layer() {
    matches_pytorch("olmo3");
}

#[test]
fn phi_3_with_fused_projections_and_a_partial_longrope() {
    matches_pytorch("phi3");
}

#[test]
fn ministral3_with_queries_that_grow() {
    matches_pytorch("ministral3");
}

#[test]
fn mistral3_with_old_prefixes() {
    matches_pytorch("mistral3");
}

#[test]
fn qwen2_5_vl_with_a_flat_config() {
    matches_pytorch("qwen2_5_vl");
}

#[test]
fn qwen3_5_with_delta_net_gated_attention_and_a_tied_head() {
    matches_pytorch("qwen3_5");
}

#[test]
fn qwen3_5_moe_with_a_shared_expert() {
    matches_pytorch("qwen3_5_moe");
}

#[test]
fn gemma_3_with_heads_of_256() {
    matches_pytorch("gemma3_text");
}

#[test]
fn gemma_3_in_its_wrapper() {
    matches_pytorch("gemma3");
}

#[test]
fn gemma_4_with_per_layer_embeddings_and_shared_keys() {
    matches_pytorch("gemma4");
}

#[test]
fn gemma_4_with_experts_and_keys_as_values() {
    matches_pytorch("gemma4_text");
}

#[test]
fn gemma_4_unified_with_heads_of_256_and_512() {
    matches_pytorch("gemma4_unified");
}

#[test]
fn qwen4_with_gated_streams_and_sparse_attention() {
    matches_pytorch("qwen4");
}

#[test]
fn qwen4_moe_with_ngrams_and_a_sigmoid_gate() {
    matches_pytorch("qwen4_moe");
}

#[test]
fn qwen4_exp_with_two_tables_in_shards() {
    matches_pytorch("qwen4_exp_text");
}

#[test]
fn qwen3_vl_with_a_tied_head() {
    matches_pytorch("qwen3_vl");
}

#[test]
fn qwen3_vl_moe_with_transposed_experts() {
    matches_pytorch("qwen3_vl_moe");
}

#[test]
fn the_figures_and_the_weights_each_tell_the_modes_apart() {
    let case = widened("llama3");
    for (trained, mode) in MODES {
        exits(0, case.finetune(&[mode]).arg("--overwrite"));
        for (recording, _) in MODES {
            let metrics = format!("full/{recording}.jsonl");
            let figures = catch_unwind(|| case.assert_metrics_follow("run", &metrics, F32));
            let weights = catch_unwind(|| assert_weights_follow(&case, recording, F32));
            let accepted = [figures.is_ok(), weights.is_ok()];
            assert_eq!(accepted, [trained == recording; 2], "{trained} as {recording}");
        }
    }
}

#[test]
fn a_saved_model_has_its_sources_names_types_and_config() {
    for name in FAMILIES {
        let tied = [
            "llama3",
            "qwen2",
            "smollm3",
            "granite",
            "granitemoe",
            "mistral3",
            "qwen3_vl",
            "qwen3_5",
            "gemma3",
            "gemma3_text",
            "gemma4",
            "gemma4_text",
            "gemma4_unified",
        ]
        .contains(&name);
        let case = Case::full(name);
        let stdout = answers(&mut case.finetune(&["train.steps=3"]));
        assert!(stdout.trim_end().ends_with("run/model"), "{stdout}");
        let [source, saved] = ["model", "run/model"].map(|folder| {
            let mut kinds = BTreeMap::new();
            for shard in shards(&case, folder) {
                for (name, view) in SafeTensors::deserialize(&case.read(&shard)).unwrap().iter() {
                    kinds.insert(name.to_owned(), (view.dtype(), view.shape().to_vec()));
                }
            }
            let config = case.read(&format!("{folder}/config.json"));
            (kinds, serde_json::from_slice::<Value>(&config).unwrap())
        });
        assert_eq!(saved, source, "{name}");
        assert_eq!(saved.0.keys().any(|it| it.ends_with("lm_head.weight")), !tied, "{name}");
        assert!(model(&case, "run/model") != model(&case, "model"), "{name} has learnt nothing");
    }
}

/// One stand-in GPU, and then three with the least memory that will do.
fn gpus_agree(name: &str, (recording, mode): Mode) {
    let case = widened(name);
    let finetune = |machine: &StandIn, settings: &[&str]| {
        let rounds = ["hardware.micro_batch_tokens=40", "hardware.round_size=2"];
        let mut command =
            case.finetune(&[&["hardware.devices=auto", mode], &rounds[..], settings].concat());
        machine.apply(&mut command);
        command
    };
    let one = StandIn::new();
    let stderr = exits(0, &mut finetune(&one, &[]));
    assert!(stderr.contains("in bf16"), "{stderr}");
    one.report().expect_clean();
    assert_follows(&case, recording, BF16);

    let three = StandIn::new().gpus(3);
    let vram = smallest_budget(&mut finetune(&three, &[TOO_SMALL, "output.dir=three"]));
    let stderr = exits(0, &mut finetune(&three, &[&vram, "output.dir=three"]));
    assert!(stages(&stderr) > 3, "{stderr}");
    let report = three.report().expect_clean();
    let products = Vec::from_iter(report.gpus.iter().map(|gpu| gpu.products));
    assert!(
        products.iter().all(|count| *count > 100),
        "every GPU takes turns: {products:?} {stderr}"
    );
    assert!(case.read(&format!("three/{SAVED}")) == case.read(&format!("run/{SAVED}")));
}

#[test]
fn gpus_agree_on_a_tied_head_with_clipping() {
    gpus_agree("llama3", CLIPPED);
}

#[test]
fn gpus_agree_on_multipliers_later_norms_and_other_ropes() {
    for name in ["smollm3", "granite", "olmo2", "olmo3", "phi3"] {
        gpus_agree(name, CLIPPED);
    }
}

#[test]
fn gpus_agree_on_biases_and_head_norms_without_clipping() {
    gpus_agree("qwen3", UNCLIPPED);
}

#[test]
fn gpus_agree_on_delayed_updates() {
    gpus_agree("mistral", DELAYED);
}

#[test]
fn the_users_own_model_is_never_replaced() {
    let case = Case::full("mistral");
    let theirs = format!("run/{SAVED}");
    case.write(&theirs, "the user's");
    assert_refused(&mut case.finetune(&[]), "is in the way", "output.dir");
    assert_refused(case.finetune(&[]).arg("--overwrite"), "is in the way", "output.dir");
    assert_eq!(case.read(&theirs), b"the user's");
}

#[test]
fn the_model_that_a_job_starts_from_is_never_deleted() {
    let case = Case::full("mistral");
    exits(0, &mut case.finetune(&["train.steps=3"]));
    let before = case.read(&format!("run/{SAVED}"));
    for method in ["train.method=full", "train.method=lora"] {
        let mut command = case.finetune(&["model.path=run/model", method]);
        assert_refused(command.arg("--overwrite"), "which the job starts from", "output.dir");
        assert!(case.read(&format!("run/{SAVED}")) == before);
    }
    exits(0, &mut case.finetune(&["model.path=run/model", "output.dir=next", "train.steps=1"]));
}

#[test]
fn a_lora_section_is_refused() {
    let case = Case::new("mistral");
    assert_refused(&mut case.finetune(&["train.method=full"]), "has no meaning", "[lora]");
    assert!(!case.path("run").exists());
}

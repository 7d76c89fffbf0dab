//! Eight steps against PyTorch + PEFT, as `tests/reference/record.py` recorded them.

use crate::support::{BF16, Case, F32, TOO_SMALL, exits, smallest_budget};

fn matches_pytorch(name: &str) {
    follows_the_recordings(&Case::new(name));
}

pub fn follows_the_recordings(case: &Case) {
    let vram = smallest_budget(&mut case.finetune(&[TOO_SMALL]));
    let three = r#"hardware.devices=["cpu","cpu","cpu"]"#;
    let pipelined = [&vram, three, "hardware.micro_batch_tokens=40", "hardware.round_size=2"];
    for update in ["exact", "delayed"] {
        let mode = format!("train.update={update}");
        for (hardware, weights) in [(&[][..], "weights resident"), (&pipelined, "streamed")] {
            let stderr =
                exits(0, case.finetune(&[&[&*mode], hardware].concat()).arg("--overwrite"));
            assert!(stderr.contains(weights), "{stderr}");
            let [metrics, tensors] =
                ["jsonl", "safetensors"].map(|kind| format!("{update}.{kind}"));
            case.assert_follows("run", &metrics, &tensors, F32);
        }
    }
}

#[test]
fn llama_2_with_biases_linear_rope_and_some_targets() {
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
fn qwen_2_with_yarn_and_some_sliding_layers() {
    matches_pytorch("qwen2");
}

#[test]
fn qwen_3_with_head_norms() {
    matches_pytorch("qwen3");
}

#[test]
fn qwen_3_moe_with_a_dense_layer_adapted_routers_and_a_doubled_rank() {
    matches_pytorch("qwen3_moe");
}

#[test]
fn mixtral_with_only_the_experts_gate_and_up() {
    matches_pytorch("mixtral");
}

#[test]
fn gpt_oss_with_sinks_clamps_and_an_idle_expert() {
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
fn bf16_on_the_cpu_follows_f32() {
    let case = Case::new("llama3");
    exits(0, &mut case.finetune(&["train.precision=bf16"]));
    case.assert_follows("run", "exact.jsonl", "exact.safetensors", BF16);
}

#[test]
#[should_panic(expected = "should be")]
fn the_comparison_tells_the_update_modes_apart() {
    let case = Case::new("llama3");
    exits(0, &mut case.finetune(&["train.update=delayed"]));
    case.assert_follows("run", "exact.jsonl", "exact.safetensors", F32);
}

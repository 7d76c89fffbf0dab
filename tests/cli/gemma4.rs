//! Gemma 4, beyond what every family is tested for.

use serde_json::json;

use crate::support::{BF16, Case, F32, assert_refused, exits, stages};

const MODEL: &str = "model/model.safetensors";
const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=40", "hardware.round_size=2"];

#[test]
fn a_border_between_layers_that_share_keys_changes_no_byte() {
    for case in [Case::new("gemma4"), Case::full("gemma4")] {
        for precision in ["train.precision=f32", "train.precision=bf16"] {
            for run in ["run", "alone"] {
                let _ = std::fs::remove_dir_all(case.path(run));
            }
            let stderr = case.assert_streaming_changes_nothing(&[ROUNDS[0], ROUNDS[1], precision]);
            // Layer 0 gives to layer 3, and layer 1 to layer 4, so any inner border cuts one of the two.
            assert!(stages(&stderr) > 8, "{stderr}");
        }
    }
}

#[test]
fn a_full_fine_tune_on_the_stand_in_follows_the_cpu() {
    let case = Case::full("gemma4");
    crate::experts::on_both_back_ends(&case, "multiply_groups");
    case.assert_metrics_follow("one", "cpu/metrics.jsonl", BF16);
}

/// Only the layer that gives its keys is adapted, so all of its gradient comes through the carry or the stream.
#[test]
fn freezing_the_later_layers_leaves_an_early_ones_gradient_as_it_is() {
    let case = Case::new("gemma4");
    case.start_afresh();
    let first_update = |targets: &str| {
        let settings = [targets, "train.steps=1", "train.warmup_steps=0", "train.max_grad_norm=0"];
        exits(0, case.finetune(&settings).arg("--overwrite"));
        let mut tensors = case.tensors("run/adapter/adapter_model.safetensors");
        tensors.retain(|name, _| name.contains("layers.1.self_attn.k_proj.lora_B"));
        assert!(tensors.values().next().unwrap().1.iter().any(|value| *value != 0.0));
        tensors
    };
    let alone = first_update(r#"lora.targets=["layers.1.self_attn.k_proj"]"#);
    assert!(
        alone == first_update(r#"lora.targets=["k_proj", "o_proj", "per_layer_model_projection"]"#)
    );
}

#[test]
fn projections_of_keys_in_a_layer_that_reuses_some_are_passed_over() {
    let case = Case::new("gemma4");
    exits(0, &mut case.finetune(&["output.dir=without"]));
    let copy = |to: &'static str| {
        case.edit_stored(MODEL, |tensors| {
            for name in ["k_proj", "v_proj", "k_norm"] {
                let own =
                    |layer| format!("model.language_model.layers.{layer}.self_attn.{name}.weight");
                tensors.insert(own(to), tensors[&own("0")].clone());
            }
        })
    };
    copy("3");
    exits(0, &mut case.finetune(&[]));
    case.assert_same_run("without");
    copy("5");
    assert_refused(case.finetune(&[]).arg("--overwrite"), "nothing would use", "config.json");
}

#[test]
fn the_published_keys_for_full_layers_say_what_per_layer_config_does() {
    let case = Case::new("gemma4_text");
    case.edit_json("model/config.json", |config| {
        config.as_object_mut().unwrap().remove("per_layer_config").unwrap();
        config["global_head_dim"] = 32.into();
        config["num_global_key_value_heads"] = 1.into();
    });
    exits(0, &mut case.finetune(&[]));
    case.assert_follows("run", "exact.jsonl", "exact.safetensors", F32);
}

#[test]
fn what_it_cannot_be_is_refused_by_name() {
    for (key, value, problem, cure) in [
        ("use_bidirectional_attention", json!("all"), "not causal", "causal language model"),
        ("num_kv_shared_layers", json!(5), "take their keys from", "assistant"),
        ("num_kv_shared_layers", json!(4), "take their keys from", "assistant"),
        ("vocab_size_per_layer_input", json!(90), "are for 90 tokens", "resize"),
        ("per_layer_config", json!({ "1": { "sliding_window": 3 } }), "sliding_window in", "usual"),
        ("rope_parameters", json!({ "rope_theta": 10.0 }), "sliding_attention is missing", "mend"),
    ] {
        let case = Case::new("gemma4");
        case.edit_json("model/config.json", |config| config["text_config"][key] = value);
        assert_refused(&mut case.finetune(&[]), problem, cure);
    }
}

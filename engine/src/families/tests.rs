//! Spellings of a config that transformers takes for the same model.

use std::path::Path;

use serde_json::{Value, json};

use super::config::Config;
use super::{gemma4, olmo, phi3};
use crate::arch::{Architecture, Layer};
use crate::error::Result;

fn with_sizes(more: Value) -> Value {
    let mut json = json!({
        "model_type": "any",
        "hidden_size": 4,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 4,
        "vocab_size": 40_000,
        "max_position_embeddings": 131_072,
    });
    json.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json
}

fn layers(family: fn(Config) -> Result<Architecture>, more: Value) -> Vec<Layer> {
    family(Config { json: &with_sizes(more), path: Path::new("config.json") }).unwrap().layers
}

#[test]
fn phi3s_original_context_is_4096_unless_the_top_level_says_otherwise() {
    let rope = json!({
        "type": "longrope",
        "short_factor": [1, 2],
        "long_factor": [3, 4],
        "original_max_position_embeddings": 32,
    });
    let with = |original| {
        let keys = json!({ "rope_scaling": rope, "original_max_position_embeddings": original });
        layers(phi3::architecture, keys)
    };
    let unsaid = layers(phi3::architecture, json!({ "rope_scaling": rope }));
    assert!(unsaid == with(4096));
    assert!(unsaid != with(32));
}

#[test]
fn olmo3s_rope_scaling_is_added_to_the_keys_of_its_full_layers() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0 });
    let by_type = json!({ "full_attention": { "rope_type": "default", "rope_theta": 300.0 } });
    let both = layers(olmo::olmo3, json!({ "rope_parameters": by_type, "rope_scaling": yarn }));
    assert!(both == layers(olmo::olmo3, json!({ "rope_theta": 300.0, "rope_scaling": yarn })));
    assert!(both != layers(olmo::olmo3, json!({ "rope_scaling": yarn })));
}

#[test]
fn gemma4s_default_ropes_do_not_follow_a_top_level_theta() {
    let with =
        |theta| layers(gemma4::unified, json!({ "num_key_value_heads": 1, "rope_theta": theta }));
    assert!(with(json!(50.0)) == with(Value::Null));
}

fn wrapper(model_type: &str, outer: Value, inner: Value) -> Architecture {
    let mut json = json!({ "model_type": model_type, "text_config": with_sizes(inner) });
    json.as_object_mut().unwrap().extend(outer.as_object().unwrap().clone());
    Architecture::parse(&json, Path::new("config.json")).unwrap()
}

#[test]
fn only_qwen2_5_vl_takes_tying_from_its_text_config() {
    let tied =
        json!({ "model_type": "mistral", "tie_word_embeddings": true, "num_key_value_heads": 1 });
    assert!(wrapper("qwen2_5_vl", json!({}), tied.clone()).head.is_tied);
    assert!(!wrapper("qwen3_vl", json!({}), tied.clone()).head.is_tied);
    assert!(!wrapper("mistral3", json!({ "tie_word_embeddings": false }), tied).head.is_tied);
}

#[test]
fn modules_that_are_not_quantised_may_have_any_generations_names() {
    let skipped = [
        "language_model.model.layers.0",
        "model.language_model.layers.1.mlp",
        "model.vision_tower",
    ];
    let fp8 = json!({ "quant_method": "fp8", "weight_block_size": null, "modules_to_not_convert": skipped });
    let text = json!({ "model_type": "ministral3", "num_key_value_heads": 1 });
    let published = wrapper("mistral3", json!({ "quantization_config": fp8 }), text).published;
    let published = published.unwrap();
    let covers =
        |layer| published.covers(&format!("model.language_model.layers.{layer}.mlp.up_proj"));
    assert_eq!([0, 1, 2].map(covers), [false, false, true]);
}

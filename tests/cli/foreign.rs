//! Checkpoints and adapters as other tools save them. `tests/reference/check_foreign.py` holds the same
//! against transformers and PEFT themselves.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::decoding::{Subject, difference};
use crate::generate::write_tensors;
use crate::merge::seeded;
use crate::support::{Case, TOO_SMALL, Tensors, WEIGHTS, assert_refused, exits, smallest_budget};

const ADAPTER: &str = "start/adapter_model.safetensors";
const CONFIG: &str = "start/adapter_config.json";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// All of the base model's tensors, which are then in one file of f32.
fn unshard(case: &Case) -> Tensors {
    let shards = case.names("model").into_iter().filter(|name| name.starts_with("model"));
    let mut all = Tensors::new();
    for file in shards.map(|name| format!("model/{name}")) {
        if file.ends_with(".safetensors") {
            all.extend(case.tensors(&file));
        }
        fs::remove_file(case.path(&file)).unwrap();
    }
    write_tensors(case, "model/model.safetensors", Dtype::F32, &all);
    all
}

fn edit_adapter(case: &Case, edit: impl FnOnce(&mut Tensors)) {
    let mut tensors = case.tensors(ADAPTER);
    edit(&mut tensors);
    write_tensors(case, ADAPTER, Dtype::F32, &tensors);
}

fn merged(case: &Case) -> Tensors {
    let _ = fs::remove_dir_all(case.path("out"));
    exits(0, &mut case.rpipe(&["merge", "start", "--base", "model", "--out", "out"]));
    case.tensors("out/model.safetensors")
}

fn trained(case: &Case, settings: &[&str]) -> Tensors {
    exits(0, case.finetune(settings).arg("--overwrite"));
    case.tensors(&format!("run/{WEIGHTS}"))
}

#[track_caller]
fn both_refuse(case: &Case, cause: &str, cure: &str) {
    assert_refused(
        &mut case.rpipe(&["merge", "start", "--base", "model", "--out", "no"]),
        cause,
        cure,
    );
    assert_refused(case.finetune(&[]).arg("--overwrite"), cause, cure);
}

#[test]
fn a_tied_table_may_be_saved_under_the_heads_name() {
    let case = Case::new("llama3");
    let mut base = unshard(&case);
    let expected = (trained(&case, &[]), merged(&case));
    let table = base.remove(EMBEDDING).unwrap();
    base.insert(HEAD.into(), table);
    write_tensors(&case, "model/model.safetensors", Dtype::F32, &base);
    assert!((trained(&case, &[]), merged(&case)) == expected);

    case.edit_json("model/config.json", |config| config["tie_word_embeddings"] = false.into());
    both_refuse(&case, "lacks model.embed_tokens.weight", "");
}

#[test]
fn a_model_that_is_not_causal_is_refused() {
    let case = Case::new("qwen3");
    case.edit_json("model/config.json", |config| config["is_causal"] = false.into());
    both_refuse(&case, "is not causal", "causal language model");
}

#[test]
fn the_pad_tokens_embedding_gets_no_gradient() {
    let case = Case::full("qwen3");
    let (shape, before) = unshard(&case).remove(EMBEDDING).unwrap();
    case.write("../rows.jsonl", r#"{"input_ids": [5, 6, 5, 7]}"#);
    for pad in [json!(5), json!(5 - shape[0] as i64), Value::Null] {
        case.edit_json("model/config.json", |config| config["pad_token_id"] = pad.clone());
        exits(0, case.finetune(&["train.weight_decay=0"]).arg("--overwrite"));
        let after = case.tensors("run/model/model.safetensors").remove(EMBEDDING).unwrap().1;
        let has_moved =
            |id: usize| before.chunks(shape[1]).nth(id) != after.chunks(shape[1]).nth(id);
        assert_eq!([5, 6].map(has_moved), [pad.is_null(), true]);
    }
}

#[test]
fn what_peft_passes_over_changes_nothing() {
    let case = Case::new("qwen3");
    let base = unshard(&case);
    case.edit_json(CONFIG, |config| config["modules_to_save"] = json!(["lm_head"]));
    let table = seeded(1, base[HEAD].0[..].try_into().unwrap(), 64.0);
    edit_adapter(&case, |all| _ = all.insert(format!("base_model.model.{HEAD}"), table.clone()));
    let expected = (trained(&case, &[]), merged(&case));

    case.edit_json(CONFIG, |config| {
        config["unsloth_training_method"] = "qlora".into();
        config["fan_in_fan_out"] = true.into();
        config["target_modules"] = r"model\.layers\.\d\..*_proj".into();
    });
    edit_adapter(&case, |all| {
        all.insert("base_model.model.lm_head.modules_to_save.weight".into(), table.clone());
        all.insert("base_model.model.lm_head.original_module.weight".into(), base[HEAD].clone());
    });
    assert!((trained(&case, &[]), merged(&case)) == expected);

    // It has tensors for these, and PEFT would not load them.
    case.edit_json(CONFIG, |config| config["exclude_modules"] = json!(["q_proj"]));
    let without = merged(&case);
    for (name, tensor) in &without {
        assert!(
            *tensor == if name.contains("q_proj") { &base } else { &expected.1 }[name],
            "{name}"
        );
    }
}

#[test]
fn what_peft_refuses_is_refused_with_its_true_cause() {
    let case = Case::new("qwen3");
    let shape = unshard(&case).remove(HEAD).unwrap().0;
    case.edit_json(CONFIG, |config| config["modules_to_save"] = json!(["lm_head"]));
    both_refuse(&case, "lacks lm_head, which", "PEFT cannot load it either");

    let larger = seeded(1, [shape[0] + 2, shape[1]], 64.0);
    edit_adapter(&case, |all| _ = all.insert(format!("base_model.model.{HEAD}"), larger));
    both_refuse(&case, "resized vocabulary", &format!("resize_token_embeddings({})", shape[0] + 2));

    fs::rename(case.path(ADAPTER), case.path("start/adapter_model.bin")).unwrap();
    both_refuse(&case, "adapter_model.bin, a pickle", "save_pretrained");
    case.edit_json(CONFIG, |config| config["peft_type"] = Value::Null);
    both_refuse(&case, "has no peft_type", "PEFT needs too");
}

/// An adapter on the head alone, as PEFT saves it: with a copy of the head.
fn on_the_head(name: &str) -> Case {
    let case = Case::new(name);
    let base = unshard(&case);
    let head = base.get(HEAD).unwrap_or(&base[EMBEDDING]).clone();
    let tensors = [
        ("lora_A", seeded(1, [2, head.0[1]], 16.0)),
        ("lora_B", seeded(2, [head.0[0], 2], 16.0)),
        ("base_layer", head),
    ];
    let tensors = tensors.map(|(part, it)| (format!("base_model.model.lm_head.{part}.weight"), it));
    write_tensors(&case, ADAPTER, Dtype::F32, &tensors.into());
    case.write(
        CONFIG,
        json!({ "peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["lm_head"] })
            .to_string(),
    );
    case
}

#[test]
fn lora_on_the_head_merges_into_a_head_of_its_own() {
    for name in ["qwen3", "llama3"] {
        let case = on_the_head(name);
        let embedding = &case.tensors("model/model.safetensors")[EMBEDDING];
        assert!(merged(&case)[EMBEDDING] == *embedding);
        let adapted = Subject::of(&case);
        let gap = |model| {
            difference(
                &Subject { model, adapter: None, ..adapted }.logits(40, 0),
                &adapted.logits(40, 0),
            )
        };
        assert!(
            gap("out") < 1e-5 && gap("model") > 1e-2,
            "{name}: {} and {}",
            gap("out"),
            gap("model")
        );
    }
}

/// With a huge epsilon Adam is plain descent, so the loss falls by the step's length times the squared norm.
#[test]
fn lora_on_the_head_has_the_gradient_of_its_loss_on_any_workers() {
    let case = on_the_head("llama3");
    case.write("../rows.jsonl", r#"{"input_ids": [5, 6, 7, 8, 9]}"#);
    let descent = [
        "train.epsilon=1e6",
        "train.learning_rate=100",
        "train.lr_schedule=constant",
        "train.warmup_steps=0",
        "train.weight_decay=0",
        "train.max_grad_norm=0",
        "train.steps=2",
    ];
    trained(&case, &descent);
    let steps = case.lines_with("loss", "run/metrics.jsonl");
    let figure = |step: usize, key: &str| steps[step][key].as_f64().unwrap();
    let share = (figure(0, "loss") - figure(1, "loss")) / (1e-4 * figure(0, "grad_norm").powi(2));
    assert!((share - 1.0).abs() < 0.02, "{share}");

    let case = on_the_head("qwen3");
    let sizes = ["hardware.micro_batch_tokens=40", "hardware.round_size=2"];
    let vram = smallest_budget(&mut case.finetune(&[TOO_SMALL, sizes[0], sizes[1]]));
    let three = r#"hardware.devices=["cpu","cpu","cpu"]"#;
    assert!(trained(&case, &sizes) == trained(&case, &[&vram, three, sizes[0], sizes[1]]));

    edit_adapter(&case, |all| {
        all.get_mut("base_model.model.lm_head.base_layer.weight").unwrap().1[9] += 1.0
    });
    assert_refused(
        case.finetune(&[]).arg("--overwrite"),
        "an lm_head of its own",
        "merge_and_unload",
    );
}

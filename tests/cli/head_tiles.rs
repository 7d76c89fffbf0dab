//! The LM head in tiles of the vocabulary, which a hook gives to these small models.

use safetensors::Dtype;

use crate::generate::write_tensors;
use crate::support::{Case, answers, exits};
use crate::{cuda, full, long_rows, objectives, parity};

const TILES: usize = 4;
const MODEL: &str = "model/model.safetensors";
const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=40", "hardware.round_size=2"];
const TABLES: &str = r#"lora.train_modules=["embed_tokens", "lm_head"]"#;

#[test]
fn frozen_it_matches_pytorch_tied_or_not() {
    for name in ["mistral", "granite", "gemma3", "qwen3_5_moe", "gemma4", "qwen4"] {
        parity::follows_the_recordings(&Case::new(name).with_head_tiles(TILES));
    }
}

#[test]
fn trained_it_matches_pytorch_tied_or_not() {
    for name in ["mistral", "granite", "gemma3", "gemma4_unified"] {
        full::follows_the_recordings(&full::widened(name).with_head_tiles(TILES));
    }
}

#[test]
fn it_takes_other_losses_and_gives_logits_to_draw_from() {
    for job in ["dpo-full", "grpo-kl"] {
        objectives::follows_trl(&Case::of_objective(job).with_head_tiles(2), job);
    }
}

#[test]
fn stand_in_gpus_match_the_cpu() {
    cuda::follows_the_cpu(Case::new("granite").with_head_tiles(TILES), "exact");
}

#[test]
fn logits_that_are_not_kept_are_computed_again() {
    long_rows::tiles_change_nothing(Case::full("qwen2").with_head_tiles(TILES), MODEL, &[]);
}

#[test]
fn workers_budgets_the_disk_and_a_resume_change_no_byte() {
    for (case, setting) in [
        (Case::new("granite"), "train.precision=bf16"),
        (Case::new("granite"), TABLES),
        (Case::full("granite"), "train.precision=bf16"),
        (Case::full("mistral"), "train.precision=f16"),
    ] {
        case.with_head_tiles(TILES)
            .assert_streaming_changes_nothing(&[ROUNDS[0], ROUNDS[1], setting]);
    }
}

#[test]
fn a_checkpoint_of_a_whole_head_resumes_in_tiles() {
    for name in ["granite", "mistral"] {
        let case = full::widened(name);
        let settings = ["output.save_every=5", "train.update=delayed"];
        exits(0, &mut case.finetune(&settings));
        case.unfinish();
        let case = case.with_head_tiles(TILES);
        assert!(!exits(0, &mut case.resume(&settings)).contains("step 5/8"));
        full::assert_follows(&case, "delayed", crate::support::F32);
    }
}

/// `plan --json` for a model whose head is most of its weights.
fn plan(case: &Case, is_tied: bool, vram: &str) -> std::process::Output {
    case.start_afresh();
    case.edit_json("model/config.json", |config| {
        config["vocab_size"] = 400_000.into();
        config["tie_word_embeddings"] = is_tied.into();
    });
    let mut command = case.rpipe(&["plan", "recipe.toml", "--json"]);
    for setting in ["model.weights=random", "hardware.devices=cpu", vram] {
        command.args(["--set", setting]);
    }
    command.output().unwrap()
}

#[test]
fn the_head_no_longer_sets_the_smallest_budget_and_a_tied_one_is_held_once() {
    const TABLE_BYTES: u64 = 400_000 * 24 * 4;
    let small = "hardware.vram=30MiB";
    assert!(!plan(&Case::new("mistral"), true, small).status.success());
    let case = Case::new("mistral").with_head_tiles(16);
    let [tied, untied] = [true, false].map(|is_tied| {
        let json: serde_json::Value =
            serde_json::from_slice(&plan(&case, is_tied, small).stdout).unwrap();
        json["ram_bytes"].as_u64().unwrap()
    });
    assert!(untied - tied >= TABLE_BYTES, "{tied} and {untied}");
}

#[test]
fn a_stored_head_that_is_not_the_embedding_is_used_beside_it() {
    let runs = [true, false].map(|is_tied| {
        let case = Case::new("granite").with_head_tiles(TILES);
        let mut tensors = case.tensors(MODEL);
        let mut head = tensors["model.embed_tokens.weight"].clone();
        head.1.reverse();
        tensors.insert("lm_head.weight".into(), head);
        write_tensors(&case, MODEL, Dtype::F32, &tensors);
        case.edit_json("model/config.json", |config| {
            config["tie_word_embeddings"] = is_tied.into()
        });
        answers(&mut case.finetune(&[]));
        case.read(&format!("run/{}", crate::support::WEIGHTS))
    });
    assert!(runs[0] == runs[1]);
}

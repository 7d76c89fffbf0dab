//! The token that ends a turn: which it is, and that generation will stop at it.

use rpipe_recipes::SavedFile;
use rpipe_recipes::hub::Hub;
use serde_json::{Value, json};

use crate::fixture::*;

fn saved(files: &[SavedFile], name: &str) -> Value {
    serde_json::from_slice(&files.iter().find(|file| file.name == name).unwrap().contents).unwrap()
}

/// A base model that stops at `<eos>`, with a template that ends turns with `<end>`.
fn base_with(template: &str) -> Job {
    let job = Job::with_template(template);
    job.write("model/config.json", r#"{"model_type": "llama", "eos_token_id": 1}"#);
    job.write("model/special_tokens_map.json", r#"{"eos_token": {"content": "<eos>"}}"#);
    job
}

#[test]
fn it_ends_text_and_turns_and_is_saved_for_generation() {
    let job = base_with(&TEMPLATE.replace("<end>", "{{ eos_token }}"));
    let eos = ["model.eos_token=<end>"];
    assert_eq!(job.show(json!({ "text": "a" }), &eos), "«<bos>a<end>»");
    assert!(job.show(chat(&["q", "a"]), &eos).ends_with("«a<end>»\n"));
    job.write("model/generation_config.json", r#"{"eos_token_id": 1, "top_k": 5}"#);
    let dataset = job.load(&eos).unwrap();
    warned(&dataset, &[]);
    for name in ["tokenizer_config.json", "special_tokens_map.json"] {
        assert_eq!(saved(dataset.tokenizer_files(), name)["eos_token"], "<end>");
    }
    let generation = json!({ "eos_token_id": [3, 1], "top_k": 5 });
    assert_eq!(saved(dataset.tokenizer_files(), "generation_config.json"), generation);

    let folder = Hub::from_variables(|_| None).open(&job.recipe(&eos).unwrap().model, |_| ());
    let files = folder.unwrap().config_files(None).unwrap();
    assert_eq!(saved(&files, "config.json")["eos_token_id"], 3);
    assert_eq!(saved(&files, "generation_config.json"), generation);
    refused(job.load(&["model.eos_token=<ned>"]), "not a token of this model", "[\"<end>\"");
}

#[test]
fn an_end_that_generation_would_run_past_is_reported() {
    let job = base_with(TEMPLATE);
    let rows = [chat(&["q", "a"])];
    let dataset = job.dataset(&rows, &[]).unwrap();
    warned(&dataset, &["turns end with <end>, at which the model's config does not stop"]);
    assert_eq!(dataset.warnings()[0].help, "set model.eos_token = \"<end>\"");
    warned(&job.load(&["model.eos_token=<end>"]).unwrap(), &[]);
    warned(&job.load(&["model.eos_token=<stop>"]).unwrap(), &["never with model.eos_token"]);
    job.write("model/generation_config.json", r#"{"eos_token_id": [1, 3]}"#);
    warned(&job.load(&[]).unwrap(), &[]);
}

#[test]
fn only_ends_that_are_targets_are_listed() {
    let ends = |row, overrides: &[&str]| {
        Job::with_template(TEMPLATE).dataset(&[row], overrides).unwrap().end_of_turn()
    };
    assert_eq!(ends(chat(&["q", "a"]), &["data.train_on=all"]), [(3, "<end>".into())]);
    assert_eq!(ends(json!({ "text": "a" }), &[]), [(1, "<eos>".into())]);
    assert_eq!(ends(chat(&["q", "a long answer"]), &["data.max_length=25"]), []);
    assert_eq!(ends(json!({ "input_ids": [7, 3] }), &[]), []);
}

//! What users of other trainers look for: early stopping, a floor for the learning rate, and events as JSON.

use serde_json::Value;

use crate::eval::{assert_scores_match, evaluate};
use crate::support::{Case, WEIGHTS, answers, assert_refused, exits};

const METRICS: &str = "run/metrics.jsonl";
const PATIENT: [&str; 4] =
    ["data.eval=held.jsonl", "train.eval_every=2", "train.early_stopping=3", "train.steps=200"];

/// Its held-out rows count backwards, so they gain from the first steps and lose by the later ones.
fn overfitting() -> Case {
    let case = Case::new("llama3");
    let backwards = |row: &Value| {
        let ids = Vec::from_iter(row["input_ids"].as_array().unwrap().iter().rev());
        format!("{}\n", serde_json::json!({ "input_ids": ids }))
    };
    case.write("held.jsonl", String::from_iter(case.lines("../rows.jsonl").iter().map(backwards)));
    case
}

#[test]
fn early_stopping_ends_the_run_and_makes_the_best_step_the_result() {
    let case = overfitting();
    let stderr = exits(0, &mut case.finetune(&PATIENT));
    let scores = case.lines_with("eval_loss", METRICS);
    let loss = |line: &&Value| line["eval_loss"].as_f64().unwrap();
    let best = scores.iter().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap();
    let step = best["step"].as_u64().unwrap();
    let last = case.lines_with("loss", METRICS).len() as u64;
    assert!(step > 0 && last == step + 6, "the best is {step} of {last}");
    assert!(stderr.contains(&format!("the best of {last} steps is step {step}")), "{stderr}");
    assert_scores_match(&evaluate(&case, "run", &[]), best);
    let adapter = case.read(&format!("run/{WEIGHTS}"));

    // Killed before its result was written, it does not train on.
    std::fs::remove_dir_all(case.path("run/adapter")).unwrap();
    for _ in 0..2 {
        exits(0, &mut case.resume(&PATIENT));
        assert!(case.read(&format!("run/{WEIGHTS}")) == adapter);
        assert_eq!(case.lines_with("loss", METRICS).len() as u64, last);
    }
}

#[test]
fn early_stopping_tells_of_a_best_that_is_worse_than_the_start_and_of_steps_that_it_bars() {
    let case = overfitting();
    case.write("recipe.toml", case.read("full.toml"));
    let wild = [&PATIENT[..], &["train.learning_rate=2", "train.warmup_steps=0"]].concat();
    let stderr = exits(0, &mut case.finetune(&wild));
    assert!(
        stderr.contains("becomes the result") && stderr.contains("worse than its start"),
        "{stderr}"
    );
    let longer = [&wild[..], &["train.steps=300"]].concat();
    assert!(exits(0, &mut case.resume(&longer)).contains("raise or remove train.early_stopping"));
}

#[test]
fn early_stopping_needs_held_out_rows_and_checkpoints() {
    let case = overfitting();
    assert_refused(&mut case.finetune(&["train.early_stopping=3"]), "early_stopping", "data.eval");
    let unsaved = [&PATIENT[..], &["output.save_every=never"]].concat();
    assert_refused(&mut case.finetune(&unsaved), "save_every", "");
}

#[test]
fn the_learning_rate_falls_to_its_floor() {
    let case = Case::new("llama3");
    exits(0, &mut case.finetune(&["train.min_lr_ratio=0.25"]));
    // transformers' cosine_with_min_lr, with a peak of 0.004 and 2 of 8 steps of warm-up.
    let expected = [0.0, 0.002, 0.004, 0.003799038, 0.00325, 0.0025, 0.00175, 0.001200962];
    let lines = case.lines_with("loss", METRICS);
    assert_eq!(lines.len(), expected.len());
    for (line, expected) in lines.iter().zip(expected) {
        assert!((line["learning_rate"].as_f64().unwrap() - expected).abs() < 1e-9, "{line}");
    }
}

#[test]
fn json_gives_each_event_on_a_line_and_the_result_last() {
    let case = overfitting();
    let stdout = answers(case.finetune(&["data.eval=held.jsonl"]).arg("--json"));
    let events =
        Vec::from_iter(stdout.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    let of = |kind: &str| Vec::from_iter(events.iter().filter(|it| it["event"] == kind));
    assert_eq!(of("planned")[0]["steps"], 8);
    assert_eq!(of("planned")[0]["recipe"]["train"]["batch_size"], 4);
    for (kind, key) in [("stepped", "loss"), ("evaluated", "eval_loss")] {
        let figures = |line: &Value| (line["step"].clone(), line[key].clone());
        let recorded = Vec::from_iter(case.lines_with(key, METRICS).iter().map(figures));
        assert_eq!(Vec::from_iter(of(kind).into_iter().map(figures)), recorded);
    }
    let last = events.last().unwrap();
    assert_eq!(last["event"], "finished");
    assert!(last["result"].as_str().unwrap().ends_with("run/adapter"));
}

#[test]
fn a_yaml_recipe_is_answered_with_our_keys() {
    let case = Case::new("llama3");
    let yaml = "\u{FEFF}base_model: a/b\r\nlora_r: 8 # rank\r\ndatasets:\r\n  - path: x\r\nnum_epochs: 2\r\nwandb_watch:\r\n";
    case.write("axolotl.yml", yaml);
    let stderr = exits(2, &mut case.rpipe(&["finetune", "axolotl.yml"]));
    let answers =
        ["is YAML", "base_model: model.path", "lora_r: lora.rank", "num_epochs: train.epochs"];
    for words in answers.into_iter().chain(["wandb_watch", "rpipe init"]) {
        assert!(stderr.contains(words), "{words} in {stderr}");
    }
}

#[test]
fn plan_takes_mixed_cards_and_the_installed_ram() {
    let case = Case::new("llama3");
    let plan = |flags: &[&str]| {
        let mut command = case.rpipe(&["plan", "recipe.toml", "--machine"]);
        command.args(flags);
        command
    };
    let mixed = answers(&mut plan(&["4090+2x3090"]));
    assert!(mixed.contains("RTX 4090, 2 × RTX 3090"), "{mixed}");
    for card in ["4060ti", "4070", "4070tisuper", "4080", "5060ti", "5070", "5070ti", "5080"] {
        assert!(answers(&mut plan(&[card])).contains(card));
    }
    // The system keeps 2 GiB and a sixteenth.
    assert!(answers(&mut plan(&["4070", "--ram", "32GiB"])).contains("with 28GiB of RAM"));
    assert_refused(&mut plan(&["4070", "--ram", "1GiB"]), "1GiB", "");
}

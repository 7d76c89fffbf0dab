//! DPO, KTO and GRPO, beside what `tests/reference/record_objectives.py` has recorded of TRL.

use std::fs;

use rpipe_standin::StandIn;
use serde_json::Value;

use crate::support::{
    Case, F32, Limits, answers, assert_refused, assert_updates_follow, exits, start_until,
};

const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=128", "hardware.round_size=2"];

fn number(line: &Value, key: &str) -> f64 {
    line[key].as_f64().unwrap_or_else(|| panic!("{line} has no {key}"))
}

/// The setting that holds out the rows which a job trains on.
fn own_rows(job: &str) -> &'static str {
    match &job[..3] {
        "dpo" => "data.eval=pairs.jsonl",
        "kto" => "data.eval=verdicts.jsonl",
        _ => "data.eval=prompts.jsonl",
    }
}

/// Expects the steps' figures of the run in `run` to be those in the file `expected`.
fn assert_figures_follow(case: &Case, expected: &str, keys: &[&str], limits: Limits) {
    let [found, wanted] = ["run/metrics.jsonl", expected].map(|it| case.lines_with("loss", it));
    assert_eq!(found.len(), wanted.len());
    for (found, wanted) in found.iter().zip(&wanted) {
        for &key in keys.iter().filter(|key| wanted.get(key).is_some()) {
            let limit = if key == "grad_norm" { limits.norm } else { limits.loss };
            // GRPO's loss is a sum of terms near 1 that cancel, and a margin a difference of sums.
            let scale = number(wanted, key).abs().max(if key == "grad_norm" { 0.0 } else { 0.1 });
            let error = (number(found, key) - number(wanted, key)).abs();
            assert!(error <= limit * scale, "{expected}: {key} in {found}, beside {wanted}");
        }
    }
}

pub fn follows_trl(case: &Case, job: &str) {
    exits(0, &mut case.finetune(&[]));
    let recorded = format!("{job}.jsonl");
    let first = &case.lines(&recorded)[0];
    let keys = Vec::from_iter(first.as_object().unwrap().keys().map(String::as_str));
    assert_figures_follow(case, &recorded, &keys, F32);
    let (start, result) = match job.ends_with("full") {
        true => ("model/model.safetensors", "run/model/model.safetensors"),
        false => ("start/adapter_model.safetensors", "run/adapter/adapter_model.safetensors"),
    };
    let start = case.tensors(start);
    let mut expected = case.tensors(&format!("{job}.safetensors"));
    for (name, (_, values)) in &mut expected {
        values.iter_mut().zip(&start[name].1).for_each(|(update, first)| *update += first);
    }
    assert_updates_follow(&start, &case.tensors(result), &expected, F32);
}

#[test]
fn dpo_matches_trl() {
    for job in ["dpo", "dpo-ipo", "dpo-hinge", "dpo-full"] {
        follows_trl(&Case::of_objective(job), job);
    }
}

#[test]
fn kto_matches_trl() {
    for job in ["kto", "kto-full"] {
        follows_trl(&Case::of_objective(job), job);
    }
}

#[test]
fn grpo_matches_trl_on_the_same_answers() {
    for job in ["grpo", "grpo-kl", "grpo-full"] {
        follows_trl(&Case::of_objective(job), job);
    }
}

#[test]
fn workers_budgets_the_disk_and_a_resume_change_no_byte() {
    for job in ["dpo", "dpo-full", "kto", "grpo", "grpo-kl", "grpo-full"] {
        let settings = [ROUNDS[0], ROUNDS[1], own_rows(job), "train.eval_every=3"];
        Case::of_objective(job).assert_streaming_changes_nothing(&settings);
    }
}

#[test]
fn killed_and_resumed_each_ends_with_the_same_bytes() {
    for job in ["dpo", "kto", "grpo"] {
        let case = Case::of_objective(job);
        let settings = ["train.steps=60", "data.shuffle=true", "output.save_every=7"];
        exits(0, &mut case.finetune(&[&settings[..], &["output.dir=whole"]].concat()));
        let (mut child, unread) = start_until("saved ", &mut case.finetune(&settings));
        child.kill().unwrap();
        child.wait().unwrap();
        drop(unread);
        assert!(!exits(0, &mut case.resume(&settings)).contains("step 1/60"), "{job}");
        assert_eq!(case.path("run/checkpoints/step-60/reference.bin").exists(), job != "grpo");
        case.assert_same_run("whole");
    }
}

#[test]
fn an_extended_run_still_compares_with_the_model_that_it_began_as() {
    for job in ["dpo", "kto-full", "grpo-full"] {
        let case = Case::of_objective(job);
        let flat = "train.lr_schedule=constant";
        exits(0, &mut case.finetune(&[flat, "output.dir=whole"]));
        exits(0, &mut case.finetune(&[flat, "train.steps=3"]));
        exits(0, &mut case.resume(&[flat]));
        case.assert_same_run("whole");
    }
}

#[test]
fn eval_repeats_a_runs_last_figures_and_the_report_draws_them() {
    for job in ["dpo", "dpo-full", "kto", "grpo"] {
        let case = Case::of_objective(job);
        exits(0, &mut case.finetune(&[own_rows(job)]));
        let (key, curve) = match job {
            "grpo" => ("eval_reward", "Reward"),
            _ => ("eval_reward_margin", "Reward margin"),
        };
        let logged = case.lines_with(key, "run/metrics.jsonl");
        let [first, last] = [logged.first(), logged.last()].map(Option::unwrap);
        assert!(number(last, key) > number(first, key), "{job}: {first} {last}");
        let again = answers(&mut case.rpipe(&["eval", "run", "--json"]));
        let again: Value = serde_json::from_str(&again).unwrap();
        for key in [key, "eval_loss"] {
            assert!((number(&again, key) - number(last, key)).abs() < 1e-5, "{again} {last}");
        }
        assert!(case.text("run/report.html").contains(curve), "{job}");
    }
}

#[test]
fn stand_in_gpus_follow_the_cpu() {
    for job in ["dpo", "kto", "grpo-kl"] {
        let case = Case::of_objective(job);
        // In bf16, GRPO soon draws other answers.
        let steps = if job == "grpo-kl" { "train.steps=1" } else { "train.steps=3" };
        let short = [steps, "train.warmup_steps=0", "train.batch_size=2"];
        exits(0, &mut case.finetune(&[&short[..], &["output.dir=cpu"]].concat()));
        let machine = StandIn::new().gpus(2);
        let mut command = case.finetune(&[&short[..], &["hardware.devices=auto"]].concat());
        machine.apply(&mut command);
        exits(0, &mut command);
        machine.report().expect_clean();
        let limits = Limits { loss: 0.02, norm: 0.05, ..F32 };
        assert_figures_follow(&case, "cpu/metrics.jsonl", &["loss", "grad_norm", "reward"], limits);
    }
}

#[test]
fn plan_counts_what_each_objective_adds() {
    let seconds = |job, setting: &str| {
        let case = Case::of_objective(job);
        let plan = ["plan", "recipe.toml", "--machine", "1x4090", "--json", "--set", setting];
        let plan: Value = serde_json::from_str(&answers(&mut case.rpipe(&plan))).unwrap();
        number(&plan, "step_seconds")
    };
    assert!(seconds("grpo", "grpo.max_tokens=100") > 2.0 * seconds("grpo", "grpo.max_tokens=10"));
    assert!(seconds("grpo", "grpo.beta=0.1") > seconds("grpo", "grpo.beta=0"));
}

#[test]
fn settings_that_would_train_something_else_are_refused() {
    for (job, setting, cause, cure) in [
        ("dpo", "train.objective=sft", "preference row", "train.objective = \"dpo\""),
        ("kto", "train.objective=dpo", "has no effect", "remove [kto]"),
        ("kto", "train.batch_size=1", "batch_size", "4 or more"),
        ("dpo", "data.train=prompts.jsonl", "chosen", "data.columns"),
        ("grpo", "train.update=delayed", "every update", "remove it"),
        ("grpo", "grpo.generations=1", "grpo.generations", "2"),
    ] {
        let case = Case::of_objective(job);
        assert_refused(&mut case.finetune(&[setting]), cause, cure);
        assert!(fs::read_dir(case.path("run")).is_err());
    }
}

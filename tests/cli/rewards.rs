//! GRPO's rewards from a command and from a closure, and what their faults do to a run.

use std::fs;

use rpipe::{Completion, EarlierRun, Recipe, Run};
use serde_json::{Value, json};

use crate::support::{Case, answers, assert_refused, exits};

/// As the recipe's pattern `^[ab]` scores. It does what the file `fault` says at the 40th answer, which
/// is of the third step.
const SCORER: &str = r#"n=0
while IFS= read -r line; do
  n=$((n + 1))
  printf '%s\n' "$line" >> seen.jsonl
  [ "$n" = 40 ] && [ -f fault ] && . ./fault
  case $line in *'"completion":"'[ab]*) echo 1 ;; *) echo 0 ;; esac
done
"#;
const PATTERN: &str = "[[rewards]]\nkind = 'regex'\npattern = '^[ab]'\n";
const COMMAND: &str = "[[rewards]]\ncommand = ['sh', 'score.sh']\ntimeout = 2\n";

fn set_rewards(case: &Case, rewards: &str) {
    let recipe = case.text("grpo.toml");
    case.write("recipe.toml", format!("{}{rewards}", recipe.split("[[rewards]]").next().unwrap()));
}

/// With the command as its reward, and a run on the equal pattern in `expected`.
fn scored_by_command() -> Case {
    let case = Case::of_objective("grpo");
    set_rewards(&case, PATTERN);
    exits(0, &mut case.finetune(&["output.dir=expected"]));
    set_rewards(&case, COMMAND);
    case.write("score.sh", SCORER);
    case
}

#[test]
fn a_command_is_told_each_answer_with_its_row() {
    let case = scored_by_command();
    let mut rows = case.lines("prompts.jsonl");
    rows.iter_mut().for_each(|row| row["note"] = json!({ "shell": "$(touch hurt)\n" }));
    case.write("prompts.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
    exits(0, &mut case.finetune(&[]));
    case.assert_same_run("expected");
    let mut seen = case.lines("seen.jsonl");
    assert_eq!(seen.len(), 8 * 16);
    assert!(seen[4].as_object_mut().unwrap().remove("completion").unwrap().is_string());
    assert_eq!(seen[4], rows[1]);
}

#[test]
fn a_command_that_fails_leaves_a_checkpoint_to_resume_from() {
    let case = scored_by_command();
    for (fault, cause) in [
        ("exit 3", "ended before it gave a score"),
        ("sleep 600", "no score within its timeout of 2 s"),
        ("echo good", "\"good\", which is not a finite number"),
        ("echo nan", "\"nan\", which is not a finite number"),
    ] {
        case.write("fault", fault);
        let stderr = exits(1, case.finetune(&[]).arg("--overwrite"));
        assert!(stderr.contains(cause) && stderr.contains("checkpoint of step 2"), "{stderr}");
        assert_eq!(case.names("run/checkpoints"), ["step-2"]);
    }
    case.write("fault", "echo 7");
    let stderr = exits(1, case.finetune(&[]).arg("--overwrite"));
    assert!(stderr.contains("no answer was waiting for"), "{stderr}");
    assert_eq!(case.names("run/checkpoints"), ["step-2"]);
    fs::remove_file(case.path("fault")).unwrap();
    exits(0, &mut case.resume(&[]));
    case.assert_same_run("expected");

    set_rewards(&case, "[[rewards]]\ncommand = ['./absent']\n");
    let mut absent = case.finetune(&["output.dir=other"]);
    assert_refused(&mut absent, "cannot start the reward command", "each argument apart");
}

#[test]
fn a_saved_recipes_command_is_never_started() {
    let case = scored_by_command();
    exits(0, &mut case.finetune(&["data.eval=prompts.jsonl"]));
    fs::remove_file(case.path("seen.jsonl")).unwrap();
    for flags in [&["run"][..], &["run", "--generate"], &["run/adapter", "--generate"]] {
        assert_refused(case.rpipe(&["eval"]).args(flags), "never started", "recipe that you trust");
    }
    answers(&mut case.rpipe(&["plan", "recipe.toml"]));
    answers(&mut case.rpipe(&["data", "recipe.toml"]));
    assert!(!case.path("seen.jsonl").exists());

    let mut named = case.rpipe(&["eval", "recipe.toml", "--generate", "--json"]);
    named.args(["--set", "lora.from=run/adapter", "--set", "data.eval=prompts.jsonl"]);
    let figures: Value = serde_json::from_str(&answers(&mut named)).unwrap();
    let logged = case.lines_with("eval_reward", "run/metrics.jsonl").pop().unwrap();
    assert_eq!(figures["eval_reward"], logged["eval_reward"]);
}

#[test]
fn a_closure_trains_as_the_command_does_and_its_error_reaches_the_caller() {
    let case = scored_by_command();
    set_rewards(&case, "");
    assert_refused(&mut case.finetune(&[]), "no reward", "[[rewards]]");
    let folder = format!("output.dir={}", case.path("run").display());
    let settings = [&*folder, r#"hardware.devices=["cpu"]"#];
    let recipe = Recipe::load(case.path("recipe.toml"), &settings).unwrap();
    let run = |earlier, mut steps: u32| {
        let score = move |all: &[Completion]| {
            steps = steps.checked_sub(1).ok_or("the judge is away")?;
            Ok(all.iter().map(|it| f64::from(it.answer.text.starts_with(['a', 'b']))).collect())
        };
        Run::new(&recipe, earlier).with_reward(1.0, score).train(|_| ())
    };
    let error = run(EarlierRun::Refuse, 3).unwrap_err();
    assert!(error.to_string().contains("the judge is away"), "{error}");
    assert_eq!(case.names("run/checkpoints"), ["step-3"]);
    let other = Run::new(&recipe, EarlierRun::Resume).with_reward(2.0, |_| Ok(Vec::new()));
    assert!(
        other.train(|_| ()).unwrap_err().to_string().contains("weights [1.0], and now has [2.0]")
    );
    run(EarlierRun::Resume, 5).unwrap();
    case.assert_same_run("expected");
    let mut evaluate = case.rpipe(&["eval", "run", "--set", "data.eval=prompts.jsonl"]);
    assert_refused(&mut evaluate, "rewarded by functions", "metrics.jsonl");
}

#[test]
fn equal_rewards_cost_no_pass_and_a_run_of_only_those_says_so() {
    let case = Case::of_objective("grpo");
    assert!(!exits(0, &mut case.finetune(&["output.dir=mixed"])).contains("learnt nothing"));
    for step in case.lines("mixed/metrics.jsonl") {
        let all = 16.0 * step["completion_tokens"].as_f64().unwrap();
        assert_eq!(step["target_tokens"].as_f64().unwrap() < all, step["equal_groups"] != 0.0);
    }
    set_rewards(&case, "[[rewards]]\nkind = 'regex'\npattern = 'z'\n");
    assert!(exits(0, &mut case.finetune(&[])).contains("so the run has learnt nothing"));
    let steps = case.lines("run/metrics.jsonl");
    assert!(steps.iter().all(|step| step["target_tokens"] == 0 && step["grad_norm"] == 0.0));
}

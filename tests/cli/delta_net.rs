//! Qwen3.5's Gated DeltaNet, beyond what every family is tested for.

use rpipe_standin::StandIn;
use serde_json::json;

use crate::decoding::{Subject, difference};
use crate::support::{BF16, Case, assert_refused, exits};

const ROUNDS: [&str; 2] = ["hardware.micro_batch_tokens=100", "hardware.round_size=2"];

#[test]
fn workers_budgets_and_the_disk_change_no_byte() {
    for case in ["qwen3_5", "gemma3"].into_iter().flat_map(|it| [Case::new(it), Case::full(it)]) {
        case.assert_streaming_changes_nothing(&ROUNDS);
    }
}

#[test]
fn a_full_fine_tune_on_the_stand_in_follows_the_cpu() {
    for case in ["qwen3_5", "gemma3"].map(Case::full) {
        exits(
            0,
            &mut case.finetune(&[ROUNDS[0], ROUNDS[1], "train.precision=bf16", "output.dir=cpu"]),
        );
        let machine = StandIn::new();
        let mut command = case.finetune(&[ROUNDS[0], ROUNDS[1], "hardware.devices=auto"]);
        machine.apply(&mut command);
        exits(0, &mut command);
        machine.report().expect_clean();
        case.assert_metrics_follow("run", "cpu/metrics.jsonl", BF16);
    }
}

#[test]
fn many_chunks_give_what_one_token_at_a_time_does() {
    let case = Case::new("qwen3_5");
    let subject = Subject::of(&case);
    let stepwise = subject.logits(1, 299);
    for (prompt, steps) in [(300, 0), (67, 233)] {
        assert!(difference(&subject.logits(prompt, steps), &stepwise) < 1e-5, "{prompt}");
    }
}

#[test]
fn a_text_only_config_reads_the_wrappers_files() {
    let case = Case::new("qwen3_5");
    case.start_afresh();
    exits(0, &mut case.finetune(&["train.steps=1", "output.dir=wrapped"]));
    case.edit_json("model/config.json", |config| {
        *config = config["text_config"].take();
        config["tie_word_embeddings"] = true.into();
    });
    exits(0, &mut case.finetune(&["train.steps=1"]));
    let [wrapped, alone] =
        ["wrapped", "run"].map(|run| case.lines(&format!("{run}/metrics.jsonl")));
    assert_eq!(wrapped[0]["loss"], alone[0]["loss"]);
}

#[test]
fn other_maths_is_refused_by_name() {
    for (name, key, value, problem) in [
        ("qwen3_5", "linear_conv_kernel_dim", json!(3), "linear_conv_kernel_dim of 3"),
        ("qwen3_5", "layer_types", json!(["mamba", "mamba", "mamba"]), "layer type \"mamba\""),
        ("gemma3", "final_logit_softcapping", json!(30), "final_logit_softcapping"),
        ("gemma3", "hidden_activation", json!("gelu"), "hidden_activation \"gelu\""),
    ] {
        let case = Case::new(name);
        case.edit_json("model/config.json", |config| config["text_config"][key] = value);
        assert_refused(&mut case.finetune(&[]), problem, "usual layers");
    }
}

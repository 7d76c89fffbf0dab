//! `rpipe doctor`, on stand-in machines.

use std::process::Command;

use rpipe_standin::{CardLoss, StandIn};
use serde_json::Value;

use crate::support::{Case, answers, assert_refused, exits};

fn doctor(machine: &StandIn, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rpipe"));
    machine.apply(command.arg("doctor").args(flags));
    command
}

#[test]
fn each_gpu_is_listed_and_checked() {
    let report = answers(&mut doctor(&StandIn::new().gpus(2), &["--json"]));
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["libraries"]["cublas"]["found"], true);
    let gpus = report["gpus"].as_array().unwrap();
    assert_eq!(gpus.len(), 2);
    for gpu in gpus {
        assert_eq!(gpu["operations"].as_array().unwrap().len(), 56);
        assert_eq!(gpu.get("numa_node"), Some(&Value::Null), "the cards are on no real bus");
        for link in [&gpu["link"], &gpu["link_together"]] {
            assert!(link["upload_bytes_per_second"].as_f64().unwrap() > 0.0);
            assert!(link["download_bytes_per_second"].as_f64().unwrap() > 0.0);
            assert_eq!(link["pinned"], true);
        }
    }
}

#[test]
fn an_older_card_is_checked_and_timed_in_the_precisions_that_it_has() {
    let machine = StandIn::new().capability(8, 6);
    let report: Value =
        serde_json::from_str(&answers(&mut doctor(&machine, &["--speed", "--json"]))).unwrap();
    machine.report().expect_clean();
    let precisions = &report["gpus"][0]["precisions"];
    let speeds = &report["gpus"][0]["speeds"];
    assert_eq!(precisions[0]["operations"].as_array().unwrap().len(), 56);
    assert!(precisions[1]["problem"].as_str().unwrap().contains("fp8 needs sm_89"));
    let speeds = speeds.as_array().unwrap();
    assert_eq!(
        Vec::from_iter(speeds.iter().map(|speed| &speed["precision"])),
        ["bf16", "f16", "int8"]
    );
    // Every operation that is checked is timed, and products in five shapes.
    let operations = speeds[1]["operations"].as_array().unwrap();
    assert!(
        operations.len() == 43 + 5 && operations.iter().all(|it| it["share"].as_f64() > Some(0.0))
    );
}

#[test]
fn links_are_timed_together_only_on_several_cards_and_even_with_nothing_pinned() {
    for (gpus, together) in [(1, 0), (2, 2)] {
        let report = answers(&mut doctor(&StandIn::new().gpus(gpus).pin_limit(0), &[]));
        assert_eq!(report.matches("link, all cards at once: ").count(), together, "{report}");
        assert_eq!(report.matches("refused to pin").count(), gpus + together, "{report}");
    }
}

#[test]
fn no_gpu_is_no_fault() {
    assert!(answers(&mut doctor(&StandIn::new().gpus(0), &[])).contains("will run on the CPU"));
}

#[test]
fn what_would_stop_training_gives_status_2() {
    assert_refused(&mut doctor(&StandIn::new().without_cublas(), &[]), "cuBLAS", "pip install");
    assert_refused(&mut doctor(&StandIn::new().wrong_kernel("swiglu"), &[]), "swiglu", "driver");
    assert_refused(&mut doctor(&StandIn::new(), &["--compile", "4090"]), "4090", "sm_89");
}

#[test]
fn a_fault_in_an_opt_in_precision_rules_out_only_that() {
    let machine = StandIn::new().capability(8, 6).wrong_kernel("rope_f16");
    let report = answers(&mut doctor(&machine, &[]));
    assert!(report.contains("WRONG in f16: ") && report.contains("the CPU in rope"), "{report}");
    let case = Case::new("mistral");
    let mut finetune = case.finetune(&["hardware.devices=auto", "train.precision=f16"]);
    machine.apply(&mut finetune);
    assert_refused(&mut finetune, "does not match the CPU in rope", "rpipe doctor");
}

#[test]
fn kernels_compile_with_no_gpu() {
    let report = answers(&mut doctor(&StandIn::new().gpus(0), &["--compile", "sm_89", "--json"]));
    let report: Value = serde_json::from_str(&report).unwrap();
    let mut kernels = report["kernels"].as_array().unwrap().iter();
    let attention = kernels.find(|kernel| kernel["name"] == "attention_dkv_128").unwrap();
    assert!(attention["registers"].is_u64() && attention["spill_bytes"].is_u64());
}

#[test]
fn every_fault_is_reported_even_after_a_crash() {
    let machine = StandIn::new()
        .capability(8, 6)
        .wrong_kernel("swiglu")
        .refused_kernel("add_bias")
        .crashing_kernels(&["rope", "route", "dropout_f16"]);
    let output = doctor(&machine, &["--speed", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{}", String::from_utf8_lossy(&output.stderr));
    machine.report().expect_clean();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let card = &report["gpus"][0];
    let failed = |operations: &Value| {
        let all = operations.as_array().unwrap().iter();
        let failed = all.filter(|it| it["error"].as_f64() > it["limit"].as_f64());
        let describe = |it: &Value| format!("{} {}", it["name"], it["fault"]["is_crash"]);
        Vec::from_iter(failed.map(describe)).join(", ")
    };
    let bf16 = &card["operations"];
    let f16 = &card["precisions"][0]["operations"];
    assert_eq!(failed(bf16), r#""add_bias" false, "swiglu" null, "rope" true, "route" true"#);
    assert_eq!(failed(f16), r#""dropout" true"#);
    assert_eq!(bf16.as_array().unwrap().len(), f16.as_array().unwrap().len());
    assert!(report["problems"][0].as_str().unwrap().contains("LAUNCH_OUT_OF_RESOURCES"));
    let timed = card["speeds_on_one_row"]["operations"].to_string();
    assert!(timed.contains("attention_backward") && !timed.contains("rope"), "{timed}");
}

#[test]
fn a_card_that_its_check_takes_off_the_bus_is_still_reported() {
    let stderr = exits(1, &mut doctor(&StandIn::new().lose_gpu(0, 0, CardLoss::Unlisted), &[]));
    assert!(stderr.contains("a0a0 was lost in zero in bf16: cuda:0"), "{stderr}");
}

#[test]
fn a_card_that_cannot_be_described_is_a_problem_and_the_others_are_checked() {
    let machine = StandIn::new().gpus(2).capability(8, 6).lost_earlier(0, CardLoss::Undescribed);
    let output = doctor(&machine, &[]).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(report.contains("problem the NVIDIA driver cannot describe cuda:0"), "{report}");
    assert!(report.contains("cuda:1  Stand-in GPU") && report.contains("ok    rope"), "{report}");
}

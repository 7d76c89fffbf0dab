//! `benches/gpu-check` at toy sizes, on stand-in machines.

use std::process::Command;

use rpipe_standin::StandIn;

use crate::support::{Case, exits};

/// The script, with mocks for PyTorch and the sanitizer. Its report is the case's `report.md`.
fn script(case: &Case, machine: &StandIn, arguments: &[&str]) -> Command {
    let mut command = Command::new("benches/gpu-check");
    command.args(["--tiny", "--seconds", "3000", "--rpipe", "tests/cli/sabotaged-rpipe"]);
    command.args(["--python", "tests/cli/mock-python", "--sanitizer", "tests/cli/mock-sanitizer"]);
    command.env("RPIPE", env!("CARGO_BIN_EXE_rpipe")).env("RPIPE_CALIBRATION", "off");
    command.arg("--report").arg(case.path("report.md")).args(arguments);
    machine.apply(&mut command);
    command
}

/// Expects `status`, and returns the report. `mock` is a variable for one of the mocks.
fn report(machine: &StandIn, arguments: &[&str], mock: (&str, &str), status: i32) -> String {
    let case = Case::new("mistral");
    exits(status, script(&case, machine, arguments).env(mock.0, mock.1));
    case.text("report.md")
}

const HONEST: (&str, &str) = ("SABOTAGE", "");

fn without_fp8() -> StandIn {
    StandIn::new().capability(8, 6)
}

#[track_caller]
fn assert_in_order(report: &str, lines: &[&str]) {
    let mut rest = report;
    for line in lines {
        rest =
            rest.split_once(line).unwrap_or_else(|| panic!("{line:?} is not next in {report}")).1;
    }
}

#[test]
fn good_gpus_pass_every_part() {
    let report = report(&StandIn::new().gpus(2), &[], HONEST, 0);
    let lines = [
        "three workers on one card: the same bytes",
        "all 2 cards: the same bytes",
        "- mixtral-nf4, exact updates, bf16: errors",
        "- qwen3.5, exact updates, bf16: errors",
        "- gemma3, exact updates, bf16: errors",
        "- gemma4, exact updates, bf16: errors",
        "- qwen4, exact updates, bf16: errors",
        "- qwen3, exact updates, fp8: errors",
        "- qwen3-int8, exact updates, int8: errors",
        "- memcheck: no errors\n- racecheck: no errors\n- synccheck: no errors",
        "of its roofline (arithmetic)",
        "- PyTorch: 1.500 ms forward, 4.500 ms backward",
        "- rpipe, f16: **",
        "- rpipe, bf16 on all 2 cards",
        "- cuBLASLt: **500.0**",
        "- INT8's speed over bf16's: **",
        "**64 tokens/s** in 3MiB\n- rpipe, bf16 within 3MiB",
        "- rpipe, a mixture of experts: **",
        "- rpipe, DeltaNet, heads of 256 and a head in tiles: **",
        "- rpipe, a row of 80 tokens: **",
        "- rpipe, a full fine-tune: **",
        "- The streamed speed over the resident: **",
        "\n0 failed",
    ];
    assert_in_order(&report, &lines);
    assert!(!report.contains("nan") && !report.contains("not run"), "{report}");
}

#[test]
fn every_fault_is_reported_and_the_named_parts_go_on_with_correctness_first() {
    let machine = without_fp8().crashing_kernels(&["route"]).wrong_kernel("rope_f16");
    let parts = ["experts", "long", "sanitizer"];
    let report = report(&machine, &parts, ("FAULTY_TOOL", "racecheck"), 1);
    let lines = [
        "- FAILED: in f16: cuda:0 (Stand-in GPU) does not match the CPU in rope",
        "- FAILED: cuda:0 (Stand-in GPU) does not match the CPU in route",
        "- FAILED: racecheck found errors",
        "rms_norm+0x1a0",
        "- synccheck: no errors",
        "- FAILED: rpipe, a mixture of experts",
        "- rpipe, a row of 80 tokens: **",
        "- sanitizer: racecheck found errors",
        "\n5 failed",
    ];
    assert_in_order(&report, &lines);
    assert!(!report.contains("## Speed"), "{report}");
}

#[test]
fn training_that_differs_from_the_cpus_or_ends_in_nan_fails() {
    for (sabotage, failure) in
        [("--set=train.learning_rate=1e-3", "in the update"), ("nan", ", nan in the update")]
    {
        let report = report(&without_fp8(), &["parity"], ("SABOTAGE", sabotage), 1);
        assert_in_order(&report, &["- FAILED: mistral, exact updates", failure, "\n9 failed"]);
    }
}

#[test]
fn a_missing_gpu_fails_a_missing_sanitizer_does_not_and_a_wrong_part_is_refused() {
    let none = report(&StandIn::new().gpus(0), &[], HONEST, 1);
    assert!(none.contains("FAILED: the doctor found no usable GPU"), "{none}");
    let lacking = report(&without_fp8(), &["sanitizer", "--sanitizer", "nowhere"], HONEST, 0);
    assert!(lacking.contains("- Not run: there is no nowhere"), "{lacking}");
    let stderr = exits(2, &mut script(&Case::new("mistral"), &without_fp8(), &["sped"]));
    assert!(stderr.contains("no part called sped") && stderr.contains("  speed "), "{stderr}");
}

#[test]
fn the_report_is_written_as_the_check_goes() {
    let case = Case::new("mistral");
    let machine = without_fp8();
    let mut command = script(&case, &machine, &["long"]);
    exits(0, command.env("SABOTAGE", "peek").env("REPORT", case.path("report.md")));
    let so_far = case.text("report.md.so-far");
    assert_in_order(&so_far, &["ok    rope", "## A long row"]);
    assert!(!so_far.contains("## Summary"), "{so_far}");
}

#[test]
fn what_the_time_does_not_last_for_is_named() {
    let endless = ("SABOTAGE", "--set=train.steps=1000000000");
    let planned = report(&without_fp8(), &["long", "full"], endless, 0);
    assert_in_order(&planned, &["out of time", "The rest is `gpu-check long full`", "0 failed"]);
    let hung = report(&without_fp8(), &["parity", "--seconds", "1"], ("SABOTAGE", "hang"), 1);
    assert_in_order(&hung, &["the doctor: out of time", "The rest is `gpu-check parity`"]);
}

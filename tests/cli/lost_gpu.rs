//! A stand-in card that drops off the bus.

use std::process::Command;

use rpipe_standin::StandIn;

use crate::support::{Case, TOO_SMALL, exits, smallest_budget};

fn resume(case: &Case, machine: &StandIn, settings: &[&str]) -> Command {
    let job = ["hardware.devices=auto", "train.steps=4", "hardware.micro_batch_tokens=64"];
    let mut command = case.resume(&[&job, settings].concat());
    machine.apply(&mut command);
    command
}

/// Loses each of three cards in a run of its own, at some share of its work, and gives the stderrs.
fn lose_each(case: &Case, settings: &[&str]) -> [String; 3] {
    let mut machine = StandIn::new().gpus(3);
    let vram = smallest_budget(&mut resume(case, &machine, &[settings, &[TOO_SMALL]].concat()));
    let settings = &[settings, &[&*vram]].concat();
    exits(0, &mut resume(case, &machine, &[&settings[..], &["output.dir=whole"]].concat()));
    let work = machine.report().expect_clean().gpus;
    [(0, 0.15), (1, 0.55), (2, 0.9)].map(|(gpu, share)| {
        let all = work[gpu].launches() + work[gpu].products;
        // The same machine, so that its cards are not checked again.
        machine = std::mem::take(&mut machine).lose_gpu(gpu, (share * all as f64) as usize);
        let _ = std::fs::remove_dir_all(case.path("run"));
        let stderr = exits(0, &mut resume(case, &machine, settings));
        let left = Vec::from_iter((0..3).filter(|at| *at != gpu).map(|at| format!("cuda:{at}")));
        assert!(
            stderr.contains(&format!("; the run goes on with {}\n", left.join(", "))),
            "{stderr}"
        );
        case.assert_same_run("whole");
        stderr
    })
}

fn redoes_a_step(stderr: &str) -> bool {
    (1..=4).any(|step| stderr.matches(&format!("step {step}/4")).count() > 1)
}

#[test]
fn with_clipping_only_the_step_under_way_is_taken_again() {
    for (case, update) in [(Case::new("mistral"), "exact"), (Case::full("mistral"), "delayed")] {
        let stderrs = lose_each(&case, &[&format!("train.update={update}")]);
        assert!(stderrs[2].contains("resuming after step"), "{}", stderrs[2]);
        assert!(!stderrs.iter().any(|stderr| redoes_a_step(stderr)), "{stderrs:#?}");
    }
}

#[test]
fn an_update_that_had_begun_takes_the_run_back_to_its_last_checkpoint() {
    let stderrs =
        lose_each(&Case::full("mistral"), &["train.max_grad_norm=0", "output.save_every=2"]);
    assert!(stderrs[2].contains("resuming after step"), "{}", stderrs[2]);
}

#[test]
fn with_no_card_left_the_run_ends_with_status_1_and_can_be_resumed() {
    let (case, machine) = (Case::new("mistral"), StandIn::new());
    exits(0, &mut resume(&case, &machine, &["output.dir=checked", "train.steps=1"]));
    exits(0, &mut resume(&case, &machine, &["output.dir=whole"]));
    let work = &machine.report().gpus[0];
    let machine = machine.lose_gpu(0, ((work.launches() + work.products) * 5 / 8) as usize);
    let stderr = exits(1, &mut resume(&case, &machine, &[]));
    assert!(
        stderr.contains("error: no GPU is left: cuda:0") && stderr.contains("--resume"),
        "{stderr}"
    );
    let steps = case.lines("run/metrics.jsonl").len();
    assert_eq!(case.names("run/checkpoints"), [format!("step-{steps}")]);
    exits(0, &mut resume(&case, &StandIn::new(), &[]));
    case.assert_same_run("whole");
}

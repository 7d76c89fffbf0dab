//! A stand-in card that drops off the bus, and takes the process's other cards with it.

use std::process::Command;

use rpipe::{EarlierRun, ErrorKind, Recipe, Restart, Run};
use rpipe_standin::{CardLoss, GpuReport, StandIn, in_child};

use crate::support::{Case, TOO_SMALL, assert_refused, exits, smallest_budget};

fn resume(case: &Case, machine: &StandIn, settings: &[&str]) -> Command {
    let job = ["hardware.devices=auto", "train.steps=4", "hardware.micro_batch_tokens=64"];
    let mut command = case.resume(&[&job, settings].concat());
    machine.apply(&mut command);
    command
}

/// A share of the kernels and products that a card ran.
fn share_of(work: &GpuReport, share: f64) -> usize {
    (share * (work.launches() + work.products) as f64) as usize
}

/// A job on three cards that has been run undisturbed into the folder `whole`.
struct ThreeCards<'a> {
    case: &'a Case,
    /// The same for each run, so that its cards are not checked again.
    machine: StandIn,
    settings: Vec<String>,
    work: Vec<GpuReport>,
}

impl<'a> ThreeCards<'a> {
    fn new(case: &'a Case, machine: StandIn, settings: &[&str]) -> Self {
        let machine = machine.gpus(3);
        let vram = smallest_budget(&mut resume(case, &machine, &[settings, &[TOO_SMALL]].concat()));
        let settings = [settings, &[&*vram]].concat();
        exits(0, &mut resume(case, &machine, &[&settings[..], &["output.dir=whole"]].concat()));
        let work = machine.report().expect_clean().gpus;
        Self { case, machine, settings: settings.into_iter().map(Into::into).collect(), work }
    }

    /// A new run, which loses `gpu` after some `share` of its work.
    fn losing(&mut self, gpu: usize, share: f64, loss: CardLoss) -> Command {
        let after = share_of(&self.work[gpu], share);
        self.machine = std::mem::take(&mut self.machine).lose_gpu(gpu, after, loss);
        let _ = std::fs::remove_dir_all(self.case.path("run"));
        resume(self.case, &self.machine, &Vec::from_iter(self.settings.iter().map(|it| &**it)))
    }

    /// Expects that run to end with the same bytes on the cards `left`, and gives its stderr.
    fn survives(&mut self, gpu: usize, share: f64, loss: CardLoss, left: &str) -> String {
        let stderr = exits(0, &mut self.losing(gpu, share, loss));
        assert!(stderr.contains(&format!("the run goes on with {left}\n")), "{stderr}");
        self.machine.report().expect_clean();
        self.case.assert_same_run("whole");
        stderr
    }
}

/// Loses each of three cards in a run of its own and in a way of its own, and gives the stderrs.
fn lose_each(case: &Case, settings: &[&str]) -> [String; 3] {
    let mut cards = ThreeCards::new(case, StandIn::new(), settings);
    [
        cards.survives(0, 0.15, CardLoss::Undescribed, "cuda:1, cuda:2"),
        cards.survives(1, 0.55, CardLoss::Unlisted, "cuda:0, cuda:1"),
        cards.survives(2, 0.9, CardLoss::Unopenable, "cuda:0, cuda:1"),
    ]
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
    let case = Case::new("mistral");
    let machine = StandIn::new();
    exits(0, &mut resume(&case, &machine, &["output.dir=checked", "train.steps=1"]));
    exits(0, &mut resume(&case, &machine, &["output.dir=whole"]));
    let after = share_of(&machine.report().gpus[0], 0.625);
    let machine = machine.lose_gpu(0, after, CardLoss::Unlisted);
    let stderr = exits(1, &mut resume(&case, &machine, &[]));
    assert!(
        stderr.contains("error: no GPU is left: GPU-a0a0a0a0-") && stderr.contains("--resume"),
        "{stderr}"
    );
    let steps = case.lines("run/metrics.jsonl").len();
    assert_eq!(case.names("run/checkpoints"), [format!("step-{steps}")]);
    exits(0, &mut resume(&case, &StandIn::new(), &[]));
    case.assert_same_run("whole");
}

#[test]
fn a_card_that_the_recipe_left_out_stays_out_when_the_ordinals_shift() {
    let case = Case::new("mistral");
    let mut cards =
        ThreeCards::new(&case, StandIn::new(), &[r#"hardware.devices=["cuda:0", "cuda:1"]"#]);
    cards.survives(0, 0.5, CardLoss::Unlisted, "cuda:0");
    assert_eq!(cards.machine.report().gpus[2], GpuReport::default());
}

#[test]
fn a_card_that_works_again_is_kept_and_one_that_always_fails_ends_the_run() {
    let case = Case::new("mistral");
    let mut cards = ThreeCards::new(&case, StandIn::new(), &[]);
    cards.survives(1, 0.5, CardLoss::Recovered, "cuda:0, cuda:1, cuda:2");
    let stderr = exits(1, &mut cards.losing(1, 0.01, CardLoss::Recurring));
    assert!(stderr.contains("error: a GPU failed again, with no step saved"), "{stderr}");
    assert_eq!(stderr.matches("the run goes on with").count(), 1, "{stderr}");
}

#[test]
fn a_card_that_fails_alone_is_left_out_even_if_it_comes_back() {
    let case = Case::new("mistral");
    let mut cards = ThreeCards::new(&case, StandIn::new().contain_faults(), &[]);
    cards.survives(1, 0.5, CardLoss::Recurring, "cuda:0, cuda:2");
}

#[test]
fn the_library_saves_and_returns_what_a_new_process_needs_even_with_the_recipe_gone() {
    in_child(|| {
        let folder = std::path::PathBuf::from(std::env::var_os("CASE").unwrap());
        let [recipe, note] = ["recipe.toml", "restart"].map(|name| folder.join(name));
        let output = format!("output.dir={}", folder.join("run").display());
        if let Ok(text) = std::fs::read_to_string(&note) {
            let run = Run::restarted(text.parse().unwrap()).unwrap();
            return drop(run.train(|_| ()).unwrap());
        }
        let run = Run::new(&Recipe::load(&recipe, &[&output]).unwrap(), EarlierRun::Refuse);
        let error = run.train(|_| ()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Failure);
        assert!(error.to_string().contains("only in a new process"), "{error}");
        std::fs::write(note, error.restart().unwrap().to_string()).unwrap();
        std::fs::remove_file(recipe).unwrap();
    });
    assert_eq!("{}".parse::<Restart>().unwrap_err().kind(), ErrorKind::Setup);
    let case = Case::new("mistral");
    let rerun = |machine: &StandIn| {
        machine.rerun_with(|child| {
            _ = child.env("CASE", case.path("")).env("RPIPE_CALIBRATION", "off")
        })
    };
    let mut whole = case.finetune(&["hardware.devices=auto", "output.dir=whole"]);
    let machine = StandIn::new();
    exits(0, &mut resume(&case, &machine, &["output.dir=checked", "train.steps=1"]));
    machine.apply(&mut whole);
    exits(0, &mut whole);
    let after = share_of(&machine.report().gpus[0], 0.5);
    let machine = machine.lose_gpu(0, after, CardLoss::Recovered);
    rerun(&machine).expect_clean();
    assert_eq!(case.names("run/checkpoints").len(), 1);
    rerun(&StandIn::new()).expect_clean();
    case.assert_same_run("whole");
}

#[test]
fn a_card_that_cannot_be_described_is_passed_over_unless_it_is_named_or_alone() {
    let case = Case::new("mistral");
    let broken = |gpus| StandIn::new().gpus(gpus).lost_earlier(0, CardLoss::Undescribed);
    let cause = "cannot describe cuda:0";
    assert_refused(&mut resume(&case, &broken(1), &[]), cause, "nvidia-smi");
    let named = r#"hardware.devices=["cuda:0"]"#;
    assert_refused(&mut resume(&case, &broken(2), &[named]), cause, "hardware.devices");
    let stderr = exits(0, &mut resume(&case, &broken(2), &["train.steps=1"]));
    assert!(stderr.contains(cause) && stderr.contains("devices  cuda:1"), "{stderr}");
}

#[test]
fn grpo_keeps_its_rewards_and_draws_the_same_answers() {
    let case = Case::of_objective("grpo");
    let settings = ["train.batch_size=1", "grpo.max_tokens=3"];
    let mut cards = ThreeCards::new(&case, StandIn::new(), &settings);
    cards.survives(0, 0.6, CardLoss::Unlisted, "cuda:0, cuda:1");
}

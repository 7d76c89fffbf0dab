//! Trains a recipe in a loop of its own, and saves the bytes that `rpipe finetune` would.
//!
//! `cargo run --release --example embed -- recipes/example.toml runs/embedded`

use std::process::ExitCode;

use rpipe::{Error, Event, Job, Recipe, Trainer};

fn warn(event: Event) {
    if let Event::Warning { problem, help, .. } = event {
        eprintln!("warning: {problem}; {help}");
    }
}

fn train(recipe: &str, folder: &str) -> Result<(), Error> {
    let job = Job::prepare(&Recipe::load(recipe, &[])?, warn)?;
    job.check_room(folder)?;
    let mut trainer = Trainer::new(&job, warn)?;

    let mut before = None;
    for step in 1..=job.steps() {
        let handle = trainer.forward_backward(&job.batch(step), job.learning_rate(step))?;
        trainer.step()?;
        // Both calls only queue work. Reading the step before leaves the workers this one.
        if let Some(handle) = before.replace(handle) {
            println!("step {}: loss {:.4}", step - 1, handle.loss()?);
        }
        trainer.poll_events(warn);
    }
    if let Some(last) = before {
        println!("step {}: loss {:.4}", job.steps(), last.loss()?);
    }

    let held_out = Vec::from_iter(job.held_out());
    if !held_out.is_empty() {
        println!("{}", trainer.evaluate(&held_out)?);
    }
    trainer.save(folder)
}

fn main() -> ExitCode {
    let [_, recipe, folder] = &Vec::from_iter(std::env::args())[..] else {
        eprintln!("usage: embed RECIPE NEW_FOLDER");
        return ExitCode::FAILURE;
    };
    let Err(error) = train(recipe, folder) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    error.help().inspect(|help| eprintln!("  help: {help}"));
    ExitCode::FAILURE
}

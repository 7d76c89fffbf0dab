//! `rpipe finetune`: the library's loop, with a run's folder and a progress bar around it.

use std::time::Instant;

use rpipe::{Job, Recipe, StepHandle, Trainer};
use rpipe_engine::BEYOND_F16;

use crate::failure::{Failure, Result, answer, tell};
use crate::progress::{Preparing, Training};
use crate::run_folder::{EarlierRun, RunFolder};

pub fn run(recipe: &Recipe, earlier: EarlierRun) -> Result<()> {
    // Asked now so that a refusal is quick, but nothing is written until the job is sure to start.
    RunFolder::check(recipe, earlier)?;
    let mut preparing = Preparing::default();
    let job = Job::prepare(recipe, |event| preparing.show(event))?;
    preparing.clear();
    tell(&job.to_string());
    job.check_room(recipe.output_dir())?;
    let mut trainer = Trainer::new(&job, |event| preparing.show(event))?;
    preparing.clear();
    let mut folder = RunFolder::start(job.recipe(), earlier)?;

    let mut progress = Training::start(job.steps(), job.matrix_rate());
    let mut before = Instant::now();
    let mut log = |(step, handle): (u64, StepHandle)| {
        let report = handle.report()?;
        let seconds = std::mem::replace(&mut before, Instant::now()).elapsed().as_secs_f64();
        progress.show(step, &report, seconds);
        folder.log(step, &report, seconds, job.matrix_rate()).map(|()| report)
    };
    // A step is read only once the next is queued behind it, so the workers never run dry.
    let mut running = None;
    for step in 1..=job.steps() {
        let handle = trainer.forward_backward(&job.batch(step), job.learning_rate(step))?;
        trainer.step()?;
        trainer.poll_events(|event| preparing.show(event));
        running.replace((step, handle)).map(&mut log).transpose()?;
    }
    let last = running.map(log).transpose()?;
    let updates = progress.finish();

    let result = folder.save(&mut trainer)?;
    trainer.poll_events(|event| preparing.show(event));
    let trace = trainer.trace()?;
    tell(&trace.to_string());
    folder.write_trace(&trace)?;
    let in_f16 = last.is_some_and(|report| report.loss_scale.is_some());
    let (result, cure) =
        (result.display(), if in_f16 { BEYOND_F16 } else { "lower train.learning_rate" });
    if last.is_some_and(|report| !report.loss.is_finite()) {
        return Err(Failure::running(format!(
            "the last step's loss is not finite, so the result in {result} has probably diverged; {cure}"
        )));
    }
    if updates == 0 {
        return Err(Failure::running(format!(
            "every step was skipped, so the result in {result} has learnt nothing; {cure}"
        )));
    }
    answer(&result.to_string())
}

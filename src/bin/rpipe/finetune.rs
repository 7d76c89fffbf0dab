//! `rpipe finetune`: the library's run, with signals and a progress bar around it.

use std::process::ExitCode;

use rpipe::{Event, Outcome, Run};
use serde_json::json;

use super::failure::{Result, answer, message, tell};
use super::plan::OutputFormat;
use super::progress::{Preparing, Training};
use super::relaunch::relaunch;
use super::signals::Signals;

pub fn run(run: Run, format: OutputFormat) -> Result<ExitCode> {
    let signals = Signals::watch(run.stop_handle(), "finishing the step and saving")?;
    let mut preparing = Preparing::default();
    let mut training = None::<Training>;
    let mut was_planned = false;
    let mut result_is = "as saved";
    let mut show = |event: Event| match (event, &mut training) {
        (Event::Planned { job, .. }, _) => {
            preparing = Preparing::default();
            training = None;
            was_planned = true;
            if job.recipe().trains_adapter() {
                result_is = "on the original base";
            }
            tell(&job.to_string());
        }
        (Event::Started { job, done, checkpoint, .. }, _) => {
            preparing.clear();
            signals.wait_for_the_work();
            checkpoint
                .inspect(|it| tell(&format!("resuming after step {done}, from {}", it.display())));
            training = Some(Training::start(done, job.steps(), job.matrix_rate()));
        }
        (Event::Ended { trace, .. }, _) => {
            training.take().inspect(Training::finish);
            tell(&trace.to_string());
        }
        (Event::BestChosen { step, last_step, .. }, _) => {
            tell(&format!(
                "the best of {last_step} steps is step {step}, which becomes the result"
            ));
        }
        (Event::ResultEvaluated { evaluation, .. }, _) => {
            preparing.clear();
            tell(&format!("{result_is}: {evaluation}"));
        }
        (_, Some(training)) => training.show(event),
        (_, None) => preparing.show(event),
    };
    let outcome = run.train(|event| {
        show(event);
        if format == OutputFormat::Json {
            // As with stderr, the run goes on if nobody is reading.
            let _ = answer(&json!(event).to_string());
        }
    });
    drop(training);
    preparing.clear();
    if let Err(error) = &outcome
        && let Some(restart) = error.restart()
        && !signals.has_come()
    {
        tell(&message("warning", &format!("{error}; starting one"), None));
        return Err(relaunch(&restart.to_string()));
    }
    match outcome? {
        Outcome::Finished { result, .. } => {
            if !was_planned {
                tell("the run has already finished");
            }
            let line = match format {
                OutputFormat::Text => result.display().to_string(),
                OutputFormat::Json => json!({ "event": "finished", "result": result }).to_string(),
            };
            answer(&line).map(|()| ExitCode::SUCCESS)
        }
        Outcome::Stopped { step, .. } => {
            tell(&format!("stopped after step {step}; pass --resume to go on"));
            if format == OutputFormat::Json {
                answer(&json!({ "event": "stopped", "step": step }).to_string())?;
            }
            Ok(signals.status())
        }
        _ => Ok(signals.status()),
    }
}

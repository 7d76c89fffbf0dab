//! `rpipe merge`: an adapter and its base model, as one folder.

use std::ops::ControlFlow::{self, Break, Continue};
use std::path::PathBuf;
use std::process::ExitCode;

use rpipe::{Event, MergeOptions, StopHandle};

use super::failure::{Result, answer};
use super::progress::Preparing;
use super::signals::Signals;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder, one of its checkpoints, or an adapter's folder
    run: PathBuf,
    /// A new folder for the merged model
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The base model's folder or hub name, in place of the one that the adapter names
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// bf16, f16 or f32 [default: source, which keeps the base's types]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<String>,
    /// Merge into the base as model.quantize rounded it in training, not into the original
    #[arg(long)]
    quantized_base: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut options = MergeOptions::default();
    options.base = arguments.base;
    options.dtype = arguments.dtype;
    options.quantized_base = arguments.quantized_base;
    let merge = |observer: &mut dyn FnMut(Event)| {
        rpipe::merge(&arguments.run, &arguments.out, &options, observer)
    };
    if let Break(status) = watched(&options.stop, merge)? {
        return Ok(status);
    }
    answer(&arguments.out.display().to_string()).map(|()| ExitCode::SUCCESS)
}

/// Does `work` with a progress bar. If a signal stops it, this breaks with the exit status.
pub fn watched<T>(
    stop: &StopHandle,
    work: impl FnOnce(&mut dyn FnMut(Event)) -> std::result::Result<T, rpipe::Error>,
) -> Result<ControlFlow<ExitCode, T>> {
    let signals = Signals::watch(stop.clone(), "deleting what was written")?;
    let mut preparing = Preparing::default();
    let done = work(&mut |event| {
        if let Event::Merging { .. } = event {
            signals.wait_for_the_work();
        }
        preparing.show(event);
    });
    preparing.clear();
    if done.is_err() && signals.has_come() {
        return Ok(Break(signals.status()));
    }
    Ok(Continue(done?))
}

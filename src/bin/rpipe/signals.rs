//! Ctrl-C and SIGTERM. The first lets the run finish its step and save; a second ends it at once.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use rpipe::StopHandle;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Failure, Result, tell};

#[derive(Clone, Default)]
pub struct Signals {
    /// Whether there are steps to save. Until there are, the first signal ends the process too.
    is_training: Arc<AtomicBool>,
    /// The first that came, or 0.
    first: Arc<AtomicI32>,
}

impl Signals {
    pub fn watch(run: StopHandle) -> Result<Self> {
        let shared = Self::default();
        let Self { is_training, first } = shared.clone();
        let watch = || {
            let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
            std::thread::Builder::new().name("rpipe-signals".into()).spawn(move || {
                for signal in signals.forever() {
                    if first.swap(signal, SeqCst) != 0 || !is_training.load(SeqCst) {
                        signal_hook::low_level::exit(status(signal).into());
                    }
                    run.stop();
                    // This thread must stay free for the second, even if nobody reads stderr.
                    let _ = std::thread::Builder::new().spawn(|| {
                        tell("\nfinishing the step and saving; a second signal exits at once");
                    });
                }
            })
        };
        watch().map_err(|cause| Failure::running(format!("cannot watch for signals: {cause}")))?;
        Ok(shared)
    }

    pub fn wait_for_the_step(&self) {
        self.is_training.store(true, SeqCst);
    }

    /// That of a run which a signal stopped.
    pub fn status(&self) -> ExitCode {
        status(self.first.load(SeqCst)).into()
    }
}

fn status(signal: i32) -> u8 {
    128 + signal as u8
}

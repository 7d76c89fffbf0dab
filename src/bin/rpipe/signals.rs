//! Ctrl-C, SIGTERM and SIGHUP. The first lets the work come to a clean end; a second ends it at once.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::{Duration, Instant};

use rpipe::StopHandle;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::failure::{Failure, Result, tell};

/// The same signal again within this time is the same request: `timeout` sends each one twice.
const ECHO: Duration = Duration::from_millis(300);

#[derive(Clone, Default)]
pub struct Signals {
    /// Whether there is anything to save or to clear away. Until there is, the first signal ends the
    /// process too.
    is_working: Arc<AtomicBool>,
    /// The first that came, or 0.
    first: Arc<AtomicI32>,
}

impl Signals {
    /// `ending` says what the work does once it is asked to stop.
    pub fn watch(run: StopHandle, ending: &'static str) -> Result<Self> {
        let shared = Self::default();
        let Self { is_working, first } = shared.clone();
        let watch = || {
            let heeded = [SIGINT, SIGTERM].into_iter().chain((!is_under_nohup()).then_some(SIGHUP));
            let mut signals = signal_hook::iterator::Signals::new(heeded)?;
            std::thread::Builder::new().name("rpipe-signals".into()).spawn(move || {
                let mut asked_at = None::<Instant>;
                for signal in signals.forever() {
                    let is_echo = signal == first.load(SeqCst)
                        && asked_at.is_some_and(|at| at.elapsed() < ECHO);
                    // A terminal that closes may hang up more than once, and nobody is waiting.
                    if is_echo || signal == SIGHUP && asked_at.is_some() {
                        continue;
                    }
                    asked_at = Some(Instant::now());
                    if first.swap(signal, SeqCst) != 0 || !is_working.load(SeqCst) {
                        signal_hook::low_level::exit(status(signal).into());
                    }
                    run.stop();
                    // This thread must stay free for the second, even if nobody reads stderr.
                    let _ = std::thread::Builder::new().spawn(move || {
                        tell(&format!("\n{ending}; a second signal exits at once"));
                    });
                }
            })
        };
        watch().map_err(|cause| Failure::running(format!("cannot watch for signals: {cause}")))?;
        Ok(shared)
    }

    pub fn wait_for_the_work(&self) {
        self.is_working.store(true, SeqCst);
    }

    /// Whether the run has been asked to stop.
    pub fn has_come(&self) -> bool {
        self.first.load(SeqCst) != 0
    }

    /// That of a run which a signal stopped.
    pub fn status(&self) -> ExitCode {
        status(self.first.load(SeqCst)).into()
    }
}

fn status(signal: i32) -> u8 {
    128 + signal as u8
}

/// Whether the process was started with SIGHUP ignored.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask >> (SIGHUP - 1) & 1 == 1)
}

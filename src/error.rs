//! The one error type of the public API.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What went wrong, and what to do about it.
///
/// Where the operating system refused to read or write a file, its `source()` is that [`io::Error`].
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    problem: String,
    help: Option<String>,
    restart: Option<Box<Restart>>,
    recovery: Recovery,
    source: Option<Arc<io::Error>>,
}

/// What a run can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Recovery {
    None,
    Retry,
    Checkpoint,
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.problem)
    }
}

// Not derived, as that would give the `Arc`, which cannot be downcast to an `io::Error`.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input or the set-up is wrong: the recipe, the model, the data, a budget or a device.
    Setup,
    /// Something failed while running.
    Failure,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cure, where one is known. The error's text is the cause.
    pub fn help(&self) -> Option<&str> {
        self.help.as_deref()
    }

    /// If a [`Run`](crate::Run) has lost a GPU, what a new process needs to go on with it. This
    /// process can no longer rely on any GPU.
    pub fn restart(&self) -> Option<&Restart> {
        self.restart.as_deref()
    }

    pub(crate) fn with_restart(self, restart: Restart) -> Self {
        Self { restart: Some(Box::new(restart)), ..self }
    }

    pub(crate) fn setup(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Setup, help: Some(help.into()), ..Self::failure(problem.into()) }
    }

    pub(crate) fn failure(problem: String) -> Self {
        Self {
            kind: ErrorKind::Failure,
            problem,
            help: None,
            restart: None,
            recovery: Recovery::None,
            source: None,
        }
    }

    /// A failure that may pass, as when a full disk is cleared.
    pub(crate) fn write_failure(problem: String) -> Self {
        Self { recovery: Recovery::Retry, ..Self::failure(problem) }
    }

    /// The same as a failure to save `place`.
    pub(crate) fn in_writing(self, place: &Path) -> Self {
        let problem = format!("cannot save {}: {self}", place.display());
        Self { source: self.source, ..Self::write_failure(problem) }
    }

    pub(crate) fn caused_by(self, os_error: Option<i32>) -> Self {
        Self { source: os_error.map(io::Error::from_raw_os_error).map(Arc::new), ..self }
    }

    /// Keeps the source of the `earlier` error that this one rewords.
    pub(crate) fn with_source_of(self, earlier: Self) -> Self {
        Self { source: earlier.source, ..self }
    }

    pub(crate) fn is_write_failure(&self) -> bool {
        self.recovery == Recovery::Retry
    }

    /// A failure of the user's reward, which leaves the trainer sound.
    pub(crate) fn reward_failure(problem: String, help: &str) -> Self {
        Self { recovery: Recovery::Checkpoint, help: Some(help.into()), ..Self::failure(problem) }
    }

    pub(crate) fn is_reward_failure(&self) -> bool {
        self.recovery == Recovery::Checkpoint
    }

    /// The same, with `help` after any that it has.
    pub(crate) fn and_then_try(self, help: &str) -> Self {
        let help = self.help.map_or_else(|| help.into(), |first| format!("{first}; then {help}"));
        Self { help: Some(help), ..self }
    }

    /// The same as a failure while running, with what led to it.
    pub(crate) fn after(self, cause: &str) -> Self {
        Self { kind: ErrorKind::Failure, problem: format!("{cause}: {}", self.problem), ..self }
    }
}

#[doc(hidden)]
impl From<rpipe_engine::Error> for Error {
    fn from(error: rpipe_engine::Error) -> Self {
        match error {
            rpipe_engine::Error::Setup { problem, help } => Self::setup(problem, help),
            rpipe_engine::Error::Fault(problem) => Self::failure(problem),
            rpipe_engine::Error::Os { error, code } => Self::from(*error).caused_by(Some(code)),
        }
    }
}

#[doc(hidden)]
impl From<rpipe_recipes::Error> for Error {
    fn from(error: rpipe_recipes::Error) -> Self {
        Self::setup(error.problem, error.help).caused_by(error.os_error)
    }
}

/// All that a new process needs to go on with a run that has lost a GPU.
///
/// Get it from [`Error::restart`], pass its text to the new process, parse it there, and give it to
/// [`Run::restarted`](crate::Run::restarted). The text is for the same release of rpipe alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restart {
    /// As TOML, since the user's file may have changed since the run began.
    pub(crate) recipe: String,
    /// `model.path` as the user wrote it.
    pub(crate) written_path: String,
    /// The workers that may still work: CUDA's by UUID, and others by name.
    pub(crate) workers: Vec<String>,
    /// The step of the newest checkpoint, or 0.
    pub(crate) saved_step: u64,
}

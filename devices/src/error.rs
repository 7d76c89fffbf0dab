//! What can go wrong on a device.

use std::any::Any;

/// A device's failure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The machine or the request is wrong, and the user can mend it.
    #[error("{problem}")]
    Setup {
        /// What is wrong, and where.
        problem: String,
        /// What to do about it.
        help: String,
    },
    /// Something failed while running.
    #[error("{0}")]
    Fault(String),
}

impl Error {
    /// A fault in the set-up, with its cure.
    pub fn setup(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self::Setup { problem: problem.into(), help: help.into() }
    }

    /// A caught panic, which is a bug in rpipe.
    pub fn from_panic(panic: &(dyn Any + Send)) -> Self {
        Self::Fault(format!("a bug in rpipe stopped a thread: {}", Self::panic_text(panic)))
    }

    /// What a caught panic said.
    pub fn panic_text(panic: &(dyn Any + Send)) -> &str {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
    }
}

/// The result of a call to a device.
pub type Result<T> = std::result::Result<T, Error>;

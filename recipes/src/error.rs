//! Errors and warnings. Both say what is wrong and where, and then the cure.

use std::panic::Location;
use std::path::Path;
use std::{fmt, io};

use crate::printable;

/// A fault in the user's input or set-up. The CLI exits with status 2 on every one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct Error {
    /// What is wrong, and where.
    pub problem: String,
    /// What to do about it.
    pub help: String,
    /// Whether a limit on size or work was passed, so that reading on would only take longer.
    pub(crate) is_limit: bool,
    /// The key of the setting that is at fault, if one is.
    pub key: Option<String>,
    /// The operating system's error behind it, if one is.
    pub os_error: Option<i32>,
    /// The code that raised it.
    site: &'static Location<'static>,
    /// What tells apart the faults that one site raises with the same cure.
    case: Option<Box<str>>,
}

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error from its two halves, which may quote the user's text and are made [`printable`].
    #[track_caller]
    pub fn new(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self {
            problem: printable(&problem.into()),
            help: printable(&help.into()),
            is_limit: false,
            key: None,
            os_error: None,
            site: Location::caller(),
            case: None,
        }
    }

    pub(crate) fn in_case(self, case: impl fmt::Display) -> Self {
        Self { case: Some(case.to_string().into()), ..self }
    }

    /// Whether the two are the same fault, whatever values and places they quote.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.site == other.site && self.case == other.case && self.help == other.help
    }

    /// With a `problem` of several lines, which are printable already.
    pub(crate) fn of_lines(problem: String, help: &str) -> Self {
        Self { problem, ..Self::new("", help) }
    }

    pub(crate) fn about(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub(crate) fn caused_by(self, cause: &io::Error) -> Self {
        Self { os_error: cause.raw_os_error(), ..self }
    }

    pub(crate) fn limit(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self { is_limit: true, ..Self::new(problem, help) }
    }

    /// Puts the place in front, for callers that know it when the code that failed does not.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        Self { problem: format!("{}: {}", printable(&place.to_string()), self.problem), ..self }
    }

    pub(crate) fn no_thread(cause: impl fmt::Display) -> Self {
        Self::new(format!("cannot start a thread: {cause}"), "raise `ulimit -u` and `ulimit -v`")
    }

    pub(crate) fn unreadable(path: &Path, cause: impl fmt::Display, help: &str) -> Self {
        Self::new(format!("cannot read {}: {cause}", path.display()), help)
    }
}

/// Something that the user should know, but that does not stop the job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    /// What happened, and where.
    pub problem: String,
    /// What to do if that was not meant.
    pub help: String,
}

impl Warning {
    /// A `problem`, and the `help` for it.
    pub fn new(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self { problem: printable(&problem.into()), help: printable(&help.into()) }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem)
    }
}

/// The start of a user's value, short enough for one line of a message.
pub(crate) fn excerpt(value: impl fmt::Display) -> String {
    let text = value.to_string().replace(char::is_control, " ");
    match text.char_indices().nth(80) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text,
    }
}

/// The first names of a list, for a message.
pub(crate) fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 12;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(excerpt)).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

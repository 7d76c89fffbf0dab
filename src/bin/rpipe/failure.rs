//! How a command ends badly: a message on stderr, and an exit status.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use rpipe::ErrorKind;

pub struct Failure {
    kind: ErrorKind,
    problem: String,
    help: Option<String>,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn setup(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Setup, problem: problem.into(), help: Some(help.into()) }
    }

    pub fn running(problem: String) -> Self {
        Self { kind: ErrorKind::Failure, problem, help: None }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn report(self) -> ExitCode {
        tell(&message("error", &self.problem, self.help.as_deref()));
        ExitCode::from(if self.kind == ErrorKind::Setup { 2 } else { 1 })
    }
}

impl From<rpipe::Error> for Failure {
    fn from(error: rpipe::Error) -> Self {
        Self { kind: error.kind(), problem: error.to_string(), help: error.help().map(Into::into) }
    }
}

/// The form of errors and warnings.
pub fn message(level: &str, problem: &str, help: Option<&str>) -> String {
    format!(
        "{level}: {problem}{}",
        help.map_or_else(String::new, |help| format!("\n  help: {help}"))
    )
}

/// Writes a line to stderr. If nobody is reading that any more, the run goes on.
pub fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Writes a result to stdout.
pub fn answer(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::running(format!("cannot write the result: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Writes a result to the file that `--svg` names.
pub fn write_picture(path: &Path, svg: &str) -> Result<()> {
    std::fs::write(path, svg).map_err(|cause| {
        let help = "give --svg a file name in a folder that exists and can be written";
        Failure::setup(format!("cannot write {}: {cause}", path.display()), help)
    })
}

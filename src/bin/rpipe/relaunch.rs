//! Starting the command afresh, which is the only way back to the GPUs after a fault on one.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::failure::Failure;

/// Holds what one process leaves for the next.
const VARIABLE: &str = "RPIPE_RELAUNCH";

/// What the process before this one left, if there was one.
pub fn inherited() -> Option<String> {
    env::var(VARIABLE).ok()
}

/// Replaces this process by the same command, which inherits `state`. The process id, the arguments
/// and the standard streams stay. Returns only if that fails.
pub fn relaunch(state: &str) -> Failure {
    // The link works even if the file has been replaced, but `top` would call the process `exe`.
    let program = env::current_exe().ok().filter(|path| path.exists());
    let mut command = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default());
    let cause = command.args(arguments).env(VARIABLE, state).exec();
    Failure::running(format!("cannot start rpipe afresh: {cause}"))
}

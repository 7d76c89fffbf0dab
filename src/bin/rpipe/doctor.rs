//! `rpipe doctor`: what this machine has, and whether its GPUs give the CPU's results.

use std::path::PathBuf;

use clap::Args;
use rpipe::DoctorOptions;

use super::failure::{Result, answer, tell};
use super::relaunch::{inherited, relaunch};

#[derive(Args)]
pub struct Arguments {
    /// Instead, build every kernel for an architecture such as sm_89; needs no GPU
    #[arg(long, value_name = "ARCH")]
    compile: Option<String>,
    /// The folder whose disk is timed, such as hardware.offload_dir
    #[arg(long, value_name = "DIR", default_value = ".", conflicts_with = "compile")]
    disk: PathBuf,
    /// Also time each GPU operation in each precision, beside its roofline
    #[arg(long, conflicts_with = "compile")]
    speed: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Prints all that can be found out, and then fails if `finetune` could refuse one of these GPUs.
pub fn run(Arguments { compile, disk, speed, json }: Arguments) -> Result<()> {
    let mut options = DoctorOptions::default();
    options.compile = compile;
    options.disk = Some(disk);
    options.speed = speed;
    options.restart = inherited();
    let found = rpipe::doctor(&options)?;
    if let Some(restart) = found.restart() {
        tell("an operation crashed a GPU; the check goes on in a new process");
        return Err(relaunch(restart));
    }
    answer(&if json { found.to_json() } else { found.to_string() })?;
    found.problem().map_or(Ok(()), |problem| Err(problem.clone().into()))
}

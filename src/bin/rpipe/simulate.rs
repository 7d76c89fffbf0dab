//! `rpipe simulate`: a schedule's step time and pipeline bubble, on given layer times.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::failure::{Result, answer, write_picture};

#[derive(Args)]
pub struct Arguments {
    /// A TOML file of layer times
    costs: PathBuf,
    /// The schedule
    #[arg(long, value_name = "NAME")]
    schedule: Schedule,
    /// How updates are applied
    #[arg(long, value_name = "MODE", default_value = "exact")]
    update: UpdateFlag,
    /// Also draw the schedule into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Schedule {
    /// Every forward pass, then every backward pass; needs stages.one_per_device
    Gpipe,
    /// One forward and one backward pass in turn; needs stages.one_per_device
    #[value(name = "1f1b")]
    OneForwardOneBackward,
    /// The same over several stages a device; needs stages.looped
    #[value(name = "interleaved-1f1b")]
    Interleaved,
    /// GPipe over several stages a device; needs stages.looped
    LoopedBfs,
    /// The RoundPipe paper's; needs stages.forward and stages.backward
    RoundRobin,
    /// rpipe's planner
    Auto,
}

#[derive(Clone, Copy, ValueEnum)]
enum UpdateFlag {
    /// Each step waits for the one before
    Exact,
    /// Steps overlap, and the steady state is shown
    Delayed,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}

pub fn run(Arguments { costs, schedule, update, svg, json }: Arguments) -> Result<()> {
    let mut options = rpipe::SimulateOptions::default();
    options.schedule = name(schedule);
    options.update = name(update);
    let found = rpipe::simulate(costs, &options)?;
    svg.map(|path| write_picture(&path, &found.to_svg())).transpose()?;
    answer(&if json { found.to_json() } else { found.to_string() })
}

//! `rpipe merge`: an adapter and its base model, as one folder.

use std::path::PathBuf;

use rpipe::MergeOptions;

use crate::failure::{Result, answer};
use crate::progress::Preparing;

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
}

pub fn run(Arguments { run, out, base }: Arguments) -> Result<()> {
    let (mut options, mut preparing) = (MergeOptions::default(), Preparing::default());
    options.base = base;
    rpipe::merge(run, &out, &options, |event| preparing.show(event))?;
    preparing.clear();
    answer(&out.display().to_string())
}

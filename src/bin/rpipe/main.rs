//! The `rpipe` command. The Python package has this as a module.

mod chat;
mod completions;
mod data;
mod decoding;
mod doctor;
mod eval;
mod export;
mod failure;
mod finetune;
mod generate;
mod init;
mod merge;
mod plan;
mod progress;
mod relaunch;
mod signals;
mod simulate;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use rpipe::{EarlierRun, Recipe, Run};

use failure::{Failure, Result};
use plan::OutputFormat;

/// Fine-tune large language models on one machine with consumer GPUs.
#[derive(Parser)]
#[command(name = "rpipe", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented recipe.toml here; with no flags, an example that is ready to run
    Init(init::Arguments),
    /// Train a LoRA adapter or a whole model, as a recipe describes
    Finetune {
        #[command(flatten)]
        recipe: RecipeArguments,
        /// Go on from the newest sound checkpoint in output.dir, or start if there is none. With more
        /// train.epochs or train.steps, extend a finished run
        #[arg(long, conflicts_with = "overwrite")]
        resume: bool,
        /// Replace an earlier run in output.dir. Its result stays until the new one is whole
        #[arg(long)]
        overwrite: bool,
        /// Print each event as a line of JSON, and the outcome as the last
        #[arg(long)]
        json: bool,
    },
    /// Show a recipe's memory, speed, time and bottleneck, before any weights are read
    Plan {
        #[command(flatten)]
        recipe: RecipeArguments,
        /// Plan for another machine: 1 to 8 cards, as in 4070, 5060ti, 8x4090 or 4090+3090, or a TOML file
        #[arg(long, value_name = "NAME_OR_FILE")]
        machine: Option<String>,
        /// That machine's memory, such as 64GiB, of which the system keeps a part
        #[arg(long, value_name = "SIZE", requires = "machine")]
        ram: Option<String>,
        /// Also draw the schedule into this file
        #[arg(long, value_name = "FILE")]
        svg: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what will be trained on: counts, lengths, and sample rows with their loss tokens marked
    Data {
        #[command(flatten)]
        recipe: RecipeArguments,
        /// Print every training example, as a line of {"input_ids", "labels"}
        #[arg(long)]
        json: bool,
        /// With --json, print the held-out examples instead
        #[arg(long, requires = "json")]
        held_out: bool,
    },
    /// Show the loss, perplexity and token accuracy on a recipe's held-out rows, or score answers to them
    Eval(eval::Arguments),
    /// Answer a prompt, or a file of them, with a run's result or with any model
    Generate(generate::Arguments),
    /// Hold a conversation with a run's result, or with any model
    Chat(chat::Arguments),
    /// Add a run's adapter to its base model, and save that as a Hugging Face folder
    Merge(merge::Arguments),
    /// Save a run's result, or any model, as a GGUF file for llama.cpp, with a Modelfile for Ollama
    Export(export::Arguments),
    /// Simulate a pipeline schedule on given layer times, and show its step time and its bubble
    Simulate(simulate::Arguments),
    /// Show the devices, the libraries and the disk's speed, and check each GPU against the CPU
    Doctor(doctor::Arguments),
    /// Print a script that completes rpipe's commands and flags in a shell
    Completions(completions::Arguments),
}

#[derive(Args)]
struct RecipeArguments {
    /// A TOML file; only model.path and data.train are required
    recipe: PathBuf,
    /// Change a key of the recipe; may be given many times
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
}

impl RecipeArguments {
    fn load(&self) -> Result<Recipe> {
        Ok(Recipe::load(&self.recipe, &Vec::from_iter(self.set.iter().map(String::as_str)))?)
    }
}

fn run(command: Command) -> Result<ExitCode> {
    let format = |json| if json { OutputFormat::Json } else { OutputFormat::Text };
    let done = match command {
        Command::Finetune { recipe, resume, overwrite, json } => {
            let earlier = match (resume, overwrite) {
                (true, _) => EarlierRun::Resume,
                (_, true) => EarlierRun::Replace,
                _ => EarlierRun::Refuse,
            };
            let run = match relaunch::inherited() {
                Some(restart) => Run::restarted(restart.parse()?)?,
                None => Run::new(&recipe.load()?, earlier),
            };
            return finetune::run(run, format(json));
        }
        Command::Init(arguments) => init::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments, Arguments::command()),
        Command::Plan { recipe, machine, ram, svg, json } => plan::run(
            &recipe.load()?,
            machine.as_deref(),
            ram.as_deref(),
            svg.as_deref(),
            format(json),
        ),
        Command::Data { recipe, held_out: true, .. } => {
            data::run(&recipe.load()?, data::Shown::HeldOut)
        }
        Command::Data { recipe, json: true, .. } => {
            data::run(&recipe.load()?, data::Shown::Training)
        }
        Command::Data { recipe, .. } => data::run(&recipe.load()?, data::Shown::Summary),
        Command::Eval(arguments) => eval::run(arguments),
        Command::Generate(arguments) => generate::run(arguments),
        Command::Chat(arguments) => chat::run(arguments),
        Command::Merge(arguments) => return merge::run(arguments),
        Command::Export(arguments) => return export::run(arguments),
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
    };
    done.map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    execute(std::env::args_os().collect())
}

/// Runs a command line, which starts with the program's name.
pub(crate) fn execute(line: Vec<OsString>) -> ExitCode {
    // The panic's own message has been printed by then.
    let bug = |_| Err(Failure::running("a bug in rpipe: please report the panic above".into()));
    let ended =
        std::panic::catch_unwind(|| run(Arguments::parse_from(line).command)).unwrap_or_else(bug);
    ended.unwrap_or_else(Failure::report)
}

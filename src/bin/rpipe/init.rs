//! `rpipe init`: a commented recipe to start from, with the example's data unless there is other.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use rpipe::Recipe;

use super::failure::{Failure, Result, answer};

const RECIPE: &str = "recipe.toml";
const EXAMPLE_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const EXAMPLE_FILE: &str = "example.jsonl";
/// A link to `recipes/example.jsonl`, since cargo leaves another crate's folder out of a package.
const EXAMPLE_ROWS: &str = include_str!("example.jsonl");

#[derive(Args)]
pub struct Arguments {
    /// A hub name, or a folder
    #[arg(long, value_name = "NAME", default_value = EXAMPLE_MODEL)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,
    /// The rows to train on; without it, the example's are written to example.jsonl
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::AnyPath)]
    data: Option<String>,
}

pub fn run(Arguments { model, data }: &Arguments) -> Result<()> {
    data.as_deref().map(check_data).transpose()?;
    create(RECIPE, &recipe(model, data.as_deref()))?;
    let needs_rows = data.is_none() && !has_example_rows();
    let rest = check_model().and_then(|()| match needs_rows {
        true => create(EXAMPLE_FILE, EXAMPLE_ROWS),
        false => Ok(()),
    });
    if rest.is_err() {
        let _ = fs::remove_file(RECIPE);
        return rest;
    }
    let rows = if needs_rows { format!(" and {EXAMPLE_FILE}") } else { String::new() };
    answer(&format!(
        "wrote {RECIPE}{rows}; next:\n  \
         rpipe data {RECIPE}      # what will be trained on\n  \
         rpipe plan {RECIPE}      # whether it fits, and how long it takes\n  \
         rpipe finetune {RECIPE}  # trains, into runs/recipe"
    ))
}

fn check_data(file: &str) -> Result<()> {
    // A shell leaves the tilde of `--data=~/rows.jsonl` as it is, and so may a recipe.
    let in_home = file.strip_prefix("~/").zip(std::env::home_dir());
    let path = in_home.map_or_else(|| file.into(), |(rest, home)| home.join(rest));
    let fault = match fs::metadata(path) {
        Ok(_) => return Ok(()),
        Err(_) if file.contains('*') => return Ok(()),
        Err(cause) => cause.to_string(),
    };
    let help = "give --data a file of rows, a folder or a glob, or leave it out to start from the example's";
    Err(Failure::setup(format!("cannot use --data {file:?}: {fault}"), help))
}

/// The recipe's reader decides what names a model. Its error is reworded to speak of the flag.
fn check_model() -> Result<()> {
    let Err(error) = Recipe::load(RECIPE, &[]) else { return Ok(()) };
    match (error.to_string().split_once("model.path ="), error.help()) {
        (Some((_, fault)), Some(help)) => {
            Err(Failure::setup(format!("--model{}", fault.replace(char::is_control, " ")), help))
        }
        _ => Err(error.into()),
    }
}

fn has_example_rows() -> bool {
    let size = fs::metadata(EXAMPLE_FILE).map_or(0, |found| found.len());
    size == EXAMPLE_ROWS.len() as u64
        && fs::read(EXAMPLE_FILE).is_ok_and(|rows| rows == EXAMPLE_ROWS.as_bytes())
}

/// Writes a file that must be new, whole or not at all.
fn create(name: &str, text: &str) -> Result<()> {
    let written = File::create_new(name).and_then(|mut file| {
        file.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(name)))
    });
    written.map_err(|cause| match cause.kind() {
        ErrorKind::AlreadyExists => Failure::setup(
            format!("there is already a {name} here"),
            "move it away, or run rpipe init in another folder",
        ),
        _ => Failure::setup(
            format!("cannot write {name}: {cause}"),
            "run rpipe init in a folder that can be written",
        ),
    })
}

fn recipe(model: &str, data: Option<&str>) -> String {
    let (about, system, [epochs, batch_size, learning_rate]) = match data {
        None => (
            "# Teaches a chat model to answer as a help desk, from 64 model-written chats.\n",
            r#"system = "You are a help desk.""#,
            ["epochs = 3", "batch_size = 8", "learning_rate = 1e-3"],
        ),
        Some(_) => (
            "",
            r#"# system = "You are a tutor.""#,
            ["# epochs = 1", "# batch_size = 16", "# learning_rate = 2e-4"],
        ),
    };
    // As `data.train`, that word alone would ask for random rows.
    let data = data.map_or(EXAMPLE_FILE, |file| if file == "random" { "./random" } else { file });
    let [model, data] = [model, data].map(toml::Value::from);
    format!(
        r#"{about}# Run it with `rpipe finetune recipe.toml`. Paths start from this file's folder.
# A key that is commented out shows its default, or an example where it says so.

[model]
# A hub name, or a folder.
path = {model}

[data]
# A file, or a list of files, of chats, prompts and completions, or text.
train = {data}
# columns = {{ prompt = "question", completion = "answer" }}  # example: your fields' names
{system:<34}# example: for rows that have no system prompt
# eval_share = 0.05               # example: rows to hold out and evaluate on; or eval = "valid.jsonl"
# max_length = 2048               # example; without it, rows stay whole

[lora]
# rank = 16
# alpha = 32
# targets = "all-linear"          # or a list, such as ["q_proj", "v_proj"]

[train]
# method = "lora"                 # or "full", which trains every weight and takes no [lora] keys
{epochs:<34}# passes over the data
{batch_size:<34}# examples in a step, over all GPUs; memory needs no tuning
{learning_rate:<34}# the peak; about 1e-5 suits "full"

[hardware]
# devices = "auto"                # every NVIDIA GPU, or else the CPU; or a list, as ["cuda:0"]
# offload_dir = "/nvme/rpipe"     # example: a folder on an SSD, for what RAM cannot hold

[output]
# dir = "runs/recipe"
"#
    )
}

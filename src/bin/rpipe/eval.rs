//! `rpipe eval`: held-out loss, perplexity and token accuracy, and the rewards of answers.

use std::path::PathBuf;

use rpipe::EvaluateOptions;

use super::decoding::show;
use super::failure::{Result, answer};
use super::progress::Preparing;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder or one of its checkpoints; or a recipe, for the model that it starts from
    run_or_recipe: PathBuf,
    /// Change a key of the recipe, such as data.eval; may be given many times
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
    /// The base model's folder or hub name, in place of the one that the adapter names
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// Also answer the held-out prompts, and give the mean of each of the recipe's rewards [default: exact_match]
    #[arg(long)]
    generate: bool,
    /// The most tokens in such an answer [default: grpo.max_tokens, or 512]
    #[arg(long, value_name = "N", requires = "generate")]
    max_tokens: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(
    Arguments { run_or_recipe, set, base, generate, max_tokens, json }: Arguments,
) -> Result<()> {
    let mut options = EvaluateOptions::default();
    let mut preparing = Preparing::default();
    options.overrides = set;
    options.base = base;
    options.max_tokens = max_tokens;
    if generate {
        let found =
            rpipe::evaluate_answers(run_or_recipe, &options, |event| preparing.show(event))?;
        preparing.clear();
        return show(&format!("{}\n", if json { found.to_json() } else { found.to_string() }))
            .map(drop);
    }
    let evaluation = rpipe::evaluate(run_or_recipe, &options, |event| preparing.show(event))?;
    preparing.clear();
    answer(&if json { evaluation.to_json() } else { evaluation.to_string() })
}

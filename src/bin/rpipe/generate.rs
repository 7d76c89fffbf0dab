//! `rpipe generate`: answers on stdout as they are written, and how they ended on stderr.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rpipe::{GenerateOptions, Generator};
use serde_json::json;

use super::decoding::{CUT_OFF, DecodingFlags, show, speed};
use super::failure::{Failure, Result, tell};
use super::progress::Preparing;

#[derive(clap::Args)]
pub struct Arguments {
    /// What the user says; - reads it from stdin
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        required_unless_present = "prompts"
    )]
    prompt: Option<String>,
    /// Answer every row of a data file, many at once; a row's last assistant turn is left out
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// Continue the prompt as plain text, with no chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    flags: DecodingFlags,
    /// Print a line of JSON for each answer, with the exact text and the tokens
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { prompt, prompts, raw, flags, json }: Arguments) -> Result<()> {
    let mut options = flags.options();
    options.raw = raw;
    match (prompts, prompt.unwrap_or_default()) {
        (Some(file), _) => answer_all(&flags.model, &file, &options, json),
        (None, text) if text == "-" => answer_one(&flags.model, &read_stdin(raw)?, &options, json),
        (None, text) => answer_one(&flags.model, &text, &options, json),
    }
}

fn answer_one(model: &Path, prompt: &str, options: &GenerateOptions, json: bool) -> Result<()> {
    let mut preparing = Preparing::default();
    let mut generation = rpipe::generate(model, prompt, options, |event| preparing.show(event))?;
    preparing.clear();
    let start = Instant::now();
    if json {
        let text = generation.by_ref().collect::<std::result::Result<String, _>>()?;
        let object = json!({
            "text": text,
            "complete": generation.is_complete(),
            "prompt_ids": generation.prompt_ids(),
            "answer_ids": generation.answer_ids(),
        });
        // JSON's own rules leave DEL and the C1 controls as they are.
        show(&object.to_string())?;
    }
    for piece in generation.by_ref() {
        // If nobody is reading any more, there is nothing to finish.
        if !show(&piece.inspect_err(|_| drop(show("\n")))?)? {
            return Ok(());
        }
    }
    show("\n")?;
    let tokens = generation.answer_ids().len();
    tell(&format!(
        "{tokens} tokens after a prompt of {}, {}{}",
        generation.prompt_ids().len(),
        speed(tokens, start.elapsed().as_secs_f64(), options),
        if generation.is_complete() { "" } else { CUT_OFF },
    ));
    Ok(())
}

fn answer_all(model: &Path, file: &Path, options: &GenerateOptions, json: bool) -> Result<()> {
    let mut preparing = Preparing::default();
    let mut generator = Generator::new(model, options, |event| preparing.show(event))?;
    let prompts = generator.read_prompts(file)?;
    let answers = generator.answer_all(&prompts, |event| preparing.show(event))?;
    preparing.clear();
    let start = Instant::now();
    let mut tokens = 0;
    let mut cut = 0;
    for (number, answer) in (1..).zip(answers) {
        let answer = answer?;
        tokens += answer.answer_ids.len();
        cut += usize::from(!answer.complete);
        let shown = if json {
            format!("{}\n", json!(answer))
        } else {
            format!("--- {number}\n{}\n", answer.text)
        };
        if !show(&shown)? {
            return Ok(());
        }
    }
    let cut = if cut > 0 {
        format!("; {cut} cut off before the model ended them")
    } else {
        String::new()
    };
    let speed = speed(tokens, start.elapsed().as_secs_f64(), options);
    tell(&format!("{} answers of {tokens} tokens, {speed}{cut}", prompts.len()));
    Ok(())
}

/// A turn of a chat loses the line ending that `echo` and editors add. Raw text is continued from its
/// very end.
fn read_stdin(is_raw: bool) -> Result<String> {
    let text = io::read_to_string(io::stdin()).map_err(|cause| {
        Failure::setup(
            format!("cannot read the prompt from stdin: {cause}"),
            "give it as UTF-8 text",
        )
    })?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').filter(|_| !is_raw).unwrap_or(&text).into())
}

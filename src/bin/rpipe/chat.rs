//! `rpipe chat`: a line of stdin for each of the user's turns, and the model's on stdout.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rpipe::{ErrorKind, GenerateOptions, Generator};
use serde_json::{Value, json};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::decoding::{CUT_OFF, DecodingFlags, show, speed};
use super::failure::{Failure, Result, tell};
use super::progress::Preparing;

const HELP: &str = "/clear starts again, /tool TEXT gives a call's result, and /exit or Ctrl-D ends. \
                    A line that ends with \\ goes on. Ctrl-C cuts an answer short";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: DecodingFlags,
    /// A JSON file with the list of tools that the model may call
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// Print a line of JSON for each answer, with the exact text and the tokens
    #[arg(long)]
    json: bool,
}

struct Conversation {
    generator: Generator,
    options: GenerateOptions,
    messages: Vec<Value>,
    tools: Value,
    json: bool,
    /// Set between answers, and by Ctrl-C during one. Ctrl-C then ends the process.
    is_idle: Arc<AtomicBool>,
}

pub fn run(Arguments { flags, tools, json }: Arguments) -> Result<()> {
    let tools = tools.as_deref().map_or(Ok(Value::Null), read_tools)?;
    let options = flags.options();
    let mut preparing = Preparing::default();
    let generator = Generator::new(&flags.model, &options, |event| preparing.show(event))?;
    preparing.clear();
    if !generator.has_template() {
        let help = "use its instruct version, or continue a text with rpipe generate";
        return Err(Failure::setup("the model has no chat template", help));
    }
    generator.prompt_of_row(&json!({ "prompt": "Hello", "tools": tools }))?;
    let is_idle = Arc::new(AtomicBool::new(true));
    flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, Arc::clone(&is_idle))
        .and_then(|_| flag::register(SIGINT, Arc::clone(&is_idle)))
        .map_err(|cause| Failure::running(format!("cannot watch for signals: {cause}")))?;
    let mut chat = Conversation { generator, options, messages: Vec::new(), tools, json, is_idle };
    let is_typed = io::stdin().is_terminal();
    if is_typed {
        tell(HELP);
    }
    while let Some(turn) = read_turn(is_typed)? {
        let message = match turn.trim() {
            "" => continue,
            "/exit" => break,
            "/clear" => {
                chat.messages.clear();
                continue;
            }
            other => match other.strip_prefix("/tool ") {
                Some(result) => json!({ "role": "tool", "content": result }),
                None => json!({ "role": "user", "content": turn }),
            },
        };
        match chat.reply(message) {
            Ok(true) => {}
            Ok(false) => break,
            // The conversation is as it was before that turn.
            Err(failure) if is_typed && failure.kind() == ErrorKind::Setup => {
                failure.report();
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(())
}

impl Conversation {
    /// Says whether anybody is still reading.
    fn reply(&mut self, message: Value) -> Result<bool> {
        let messages = [&self.messages[..], &[message]].concat();
        let prompt =
            self.generator.prompt_of_row(&json!({ "messages": messages, "tools": self.tools }))?;
        let mut preparing = Preparing::default();
        let mut shown = Ok(true);
        let start = Instant::now();
        self.is_idle.store(false, Ordering::SeqCst);
        let on_text = |piece: &str| {
            shown = show(if self.json { "" } else { piece });
            matches!(shown, Ok(true)) && !self.is_idle.load(Ordering::SeqCst)
        };
        let answer = self.generator.answer(&prompt, |event| preparing.show(event), on_text);
        self.is_idle.store(true, Ordering::SeqCst);
        let answer = answer?;
        let end = if self.json { format!("{}\n", json!(answer)) } else { "\n".into() };
        let is_read = shown? && show(&end)?;
        let tokens = answer.answer_ids.len();
        let speed = speed(tokens, start.elapsed().as_secs_f64(), &self.options);
        tell(&format!("{tokens} tokens {speed}{}", if answer.complete { "" } else { CUT_OFF }));
        self.messages = messages;
        self.messages.push(json!({ "role": "assistant", "content": answer.text }));
        Ok(is_read)
    }
}

fn read_tools(file: &Path) -> Result<Value> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        let problem = format!("cannot read the tools in {}: {cause}", file.display());
        Failure::setup(problem, "give a JSON list of tools, as a row of training data has it")
    };
    let text = fs::read_to_string(file).map_err(|cause| unreadable(&cause))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| unreadable(&cause))
}

/// There is none at the end of stdin.
fn read_turn(is_typed: bool) -> Result<Option<String>> {
    let mut lines = Vec::new();
    loop {
        if is_typed {
            let _ = write!(io::stderr(), "{}", if lines.is_empty() { "> " } else { ". " });
        }
        let line = io::stdin().lines().next().transpose().map_err(|cause| {
            Failure::setup(
                format!("cannot read a turn from stdin: {cause}"),
                "give it as UTF-8 text",
            )
        })?;
        let Some(line) = line else { return Ok((!lines.is_empty()).then(|| lines.join("\n"))) };
        let line = line.trim_start_matches('\u{feff}');
        lines.push(line.strip_suffix('\\').unwrap_or(line).to_string());
        if !line.ends_with('\\') {
            return Ok(Some(lines.join("\n")));
        }
    }
}

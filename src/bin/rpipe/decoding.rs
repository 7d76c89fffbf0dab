//! The flags that `generate` and `chat` share, and how both show a model's text.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::PathBuf;

use rpipe::GenerateOptions;

use super::failure::{Failure, Result};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct DecodingFlags {
    /// A run's folder, one of its checkpoints, an adapter's or a model's folder, or a hub name
    #[arg(value_name = "RUN_OR_MODEL")]
    pub model: PathBuf,
    /// The system prompt, in place of the run's data.system; "" for none
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in the answer
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().max_tokens)]
    max_tokens: usize,
    /// Above 0, draw each token rather than take the likeliest [default: 0, without --top-k or --top-p]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Draw from only this many of the likeliest tokens; 0 for all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens with this share of the probability [default: the model's]
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Above 1, make tokens that the text has less likely [default: the model's]
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f64>,
    /// The seed of the draws [default: a new one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// cpu, cuda:N or vulkan:N [default: the NVIDIA GPU with the most free memory, or else the CPU]
    #[arg(long)]
    device: Option<String>,
    /// f32, bf16 or f16 [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long)]
    precision: Option<String>,
    /// A cap on the device's memory, such as 20GiB; weights that do not fit are streamed
    #[arg(long, value_name = "SIZE")]
    vram: Option<String>,
    /// A cap on the process's RAM
    #[arg(long, value_name = "SIZE")]
    ram: Option<String>,
    /// An adapter's base model, in place of the one that it names
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// Quantise the base as model.quantize did in training
    #[arg(long)]
    quantized_base: bool,
}

impl DecodingFlags {
    pub fn options(&self) -> GenerateOptions {
        let mut options = GenerateOptions::default();
        options.system.clone_from(&self.system);
        options.max_tokens = self.max_tokens;
        options.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.quantized_base = self.quantized_base;
        options.temperature = self.temperature;
        options.repetition_penalty = self.repetition_penalty;
        options.device.clone_from(&self.device);
        options.precision.clone_from(&self.precision);
        options.vram.clone_from(&self.vram);
        options.ram.clone_from(&self.ram);
        options.base.clone_from(&self.base);
        options
    }
}

/// How many tokens came how fast, and the seed if they were drawn.
pub fn speed(tokens: usize, seconds: f64, options: &GenerateOptions) -> String {
    let may_draw = options.top_k.is_some() || options.top_p.is_some();
    let draws = options.temperature.map_or(may_draw, |temperature| temperature > 0.0);
    let seed = if draws { format!(", with --seed {}", options.seed) } else { String::new() };
    format!("in {seconds:.1} s, {:.1} tokens/s{seed}", tokens as f64 / seconds)
}

pub const CUT_OFF: &str = "; cut off before the model ended its answer";

/// Writes a model's text to stdout at once. Says whether anybody is still reading.
pub fn show(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(escaped(text).as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Failure::running(format!("cannot write the answer: {cause}"))),
    }
}

/// With control characters spelt as JSON spells them, so that a terminal obeys none but tab and newline.
/// A pipe gets the same, since it may well end at one.
fn escaped(text: &str) -> String {
    let spell = |c: char| match c {
        c if c.is_control() && c != '\n' && c != '\t' => format!("\\u{:04x}", u32::from(c)),
        c => c.into(),
    };
    text.chars().map(spell).collect()
}

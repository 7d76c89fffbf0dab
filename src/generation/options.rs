//! The settings of generation, and what they come to on this machine.

use std::path::PathBuf;

use rpipe_engine::{Budgets, Precision, Sampling};
use rpipe_recipes::{ByteSize, Devices, Prompter};

use crate::error::{Error, Result};
use crate::event::Event;
use crate::resolve::budgets;
use crate::resolve::workers::Workers;

/// What the weights pass through on their way from the files.
const STAGING_BYTES: u64 = 64 << 20;
/// The program, the tokenizer and the threads.
const PROCESS_BYTES: u64 = 192 << 20;

/// How [`generate`](crate::generate) or a [`Generator`](crate::Generator) works. Start from the default, and set what should differ.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The system prompt, in place of the run's `data.system`. An empty one is none.
    pub system: Option<String>,
    /// Whether to continue the prompt as plain text, with no template and not the run's system prompt.
    pub raw: bool,
    /// The most tokens in the answer: 256 by default.
    pub max_tokens: usize,
    /// 0 takes the likeliest token. That is the default, unless `top_k` or `top_p` is set; then it is
    /// the generation config's, or 1.
    pub temperature: Option<f64>,
    /// Draws from only this many of the likeliest tokens; 0 is all. By default, the generation config's.
    pub top_k: Option<usize>,
    /// Draws from the fewest tokens that have this share of the probability. By default, the
    /// generation config's.
    pub top_p: Option<f64>,
    /// Above 1, makes tokens that the text has less likely. By default, the generation config's.
    pub repetition_penalty: Option<f64>,
    /// The seed of the draws.
    pub seed: u64,
    /// `cpu` or `cuda:N`. By default the GPU with the most free memory, or else the CPU.
    pub device: Option<String>,
    /// `f32`, `bf16` or `f16`. By default bf16 on a GPU, and f32 on the CPU.
    pub precision: Option<String>,
    /// A cap on the device's memory, such as `20GiB`.
    pub vram: Option<String>,
    /// A cap on the process's RAM.
    pub ram: Option<String>,
    /// The folder or the hub name of an adapter's base model, in place of the one that it names.
    pub base: Option<PathBuf>,
    /// Whether to quantise the base as `model.quantize` did in training.
    pub quantized_base: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            system: None,
            raw: false,
            max_tokens: 256,
            temperature: None,
            top_k: None,
            top_p: None,
            repetition_penalty: None,
            seed: 0,
            device: None,
            precision: None,
            vram: None,
            ram: None,
            base: None,
            quantized_base: false,
        }
    }
}

/// One device, its number format, and the memory to use.
pub(crate) struct DecodingHardware {
    pub workers: Workers,
    pub precision: Precision,
    pub budgets: Budgets,
}

pub(crate) fn hardware(
    options: &GenerateOptions,
    observer: &mut dyn FnMut(Event),
) -> Result<DecodingHardware> {
    let cap = |size: &Option<String>| -> Result<_> {
        Ok(size.as_deref().map(str::parse).transpose()?.map_or(u64::MAX, |ByteSize(bytes)| bytes))
    };
    let vram = cap(&options.vram)?;
    let ram = cap(&options.ram)?;
    let wanted = match options.device.as_deref() {
        None | Some("auto") => Devices::Auto,
        Some(name) => {
            Devices::List(vec![name.parse().map_err(|error: rpipe_recipes::Error| {
                Error::setup(error.problem, "write cpu, or a GPU's number as in cuda:0")
            })?])
        }
    };
    let mut workers = Workers::find(&wanted, observer).map_err(|error| match error.help() {
        Some(help) => Error::setup(error.to_string(), help.replace("hardware.devices", "--device"))
            .with_source_of(error),
        None => error,
    })?;
    let free = workers.free_memory()?;
    let roomiest = (0..free.len()).rev().max_by_key(|&at| free[at]).unwrap_or(0);
    workers.names = vec![workers.names[roomiest]];
    workers.devices = vec![workers.devices.swap_remove(roomiest)];

    let precision = match options.precision.as_deref() {
        Some("f32") => Precision::F32,
        None | Some("auto") if workers.on_cpu() => Precision::F32,
        None | Some("auto" | "bf16") => Precision::Bf16,
        Some("f16") => Precision::F16,
        Some(other) => {
            let problem = format!("{other:?} is not a precision to generate in");
            return Err(Error::setup(problem, "write f32, bf16 or f16"));
        }
    };
    // A sixteenth is left to the rest of the machine.
    let ram = ram.min(rpipe_devices::available_memory()? / 16 * 15).saturating_sub(PROCESS_BYTES);
    let budgets = if workers.share_ram() {
        let device = vram.min(ram.saturating_sub(STAGING_BYTES)).min(free[roomiest]);
        Budgets { device, host: ram - device }
    } else {
        Budgets { device: vram.min(free[roomiest]), host: ram.saturating_sub(budgets::of_gpus(1)) }
    };
    Ok(DecodingHardware { workers, precision, budgets })
}

pub(super) fn sampling(options: &GenerateOptions, prompter: &Prompter) -> Result<Sampling> {
    let choose = |key: &str, own: Option<f64>, default, range: &str, fits: fn(f64) -> bool| {
        let value = own.or(prompter.setting(key)).unwrap_or(default);
        if value.is_finite() && fits(value) {
            return Ok(value);
        }
        let whose = if own.is_some() { "" } else { "the generation config's " };
        let help = format!("give --{} a number {range}", key.replace('_', "-"));
        Err(Error::setup(format!("{whose}{key} cannot be {value}"), help))
    };
    let is_cut = options.top_k.is_some() || options.top_p.is_some();
    let temperature = options.temperature.or((!is_cut).then_some(0.0));
    let temperature = choose("temperature", temperature, 1.0, "from 0 up", |t| t >= 0.0)?;
    // What plays no part in a greedy answer cannot be wrong in the generation config.
    let unused = |value| (temperature == 0.0).then_some(value);
    let top_k = options.top_k.map(|k| k as f64).or(unused(0.0));
    let top_p = options.top_p.or(unused(1.0));
    Ok(Sampling {
        temperature,
        top_k: choose("top_k", top_k, 0.0, "from 0 up", |k| k >= 0.0)? as usize,
        top_p: choose("top_p", top_p, 1.0, "above 0 and up to 1", |p| p > 0.0 && p <= 1.0)?,
        repetition_penalty: choose(
            "repetition_penalty",
            options.repetition_penalty,
            1.0,
            "from 0.01 to 100",
            |penalty| (0.01..=100.0).contains(&penalty),
        )?,
        seed: options.seed,
    })
}

//! `rpipe export`: a GGUF file and a Modelfile.

use std::ops::ControlFlow::{Break, Continue};
use std::path::PathBuf;
use std::process::ExitCode;

use rpipe::{Event, ExportOptions};

use super::failure::{Result, answer, tell};
use super::merge::watched;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder, one of its checkpoints, an adapter's or a model's folder, or a hub name
    #[arg(value_name = "RUN_OR_MODEL")]
    model: PathBuf,
    /// A new file, such as model.gguf; model.Modelfile goes beside it
    #[arg(long, value_name = "FILE.gguf")]
    out: PathBuf,
    /// f16, bf16 or q8_0; llama-quantize makes smaller types from f16 [default: f16]
    #[arg(long = "type", value_name = "TYPE")]
    weight_type: Option<String>,
    /// The base model's folder or hub name, in place of the one that the adapter names
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// Merge into the base as model.quantize rounded it in training, not into the original
    #[arg(long)]
    quantized_base: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut options = ExportOptions::default();
    options.weight_type = arguments.weight_type;
    options.base = arguments.base;
    options.quantized_base = arguments.quantized_base;
    let export = |observer: &mut dyn FnMut(Event)| {
        rpipe::export(&arguments.model, &arguments.out, &options, observer)
    };
    match watched(&options.stop, export)? {
        Break(status) => Ok(status),
        Continue(modelfile) => {
            tell(&format!("for Ollama, run: ollama create NAME -f {}", modelfile.display()));
            answer(&arguments.out.display().to_string()).map(|()| ExitCode::SUCCESS)
        }
    }
}

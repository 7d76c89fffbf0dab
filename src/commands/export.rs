//! A result as one GGUF file for llama.cpp, with a Modelfile for Ollama.

use std::path::{Path, PathBuf};

use rpipe_engine::GgufValue::{self, Bool, F32, I32, Text, U32};
use rpipe_engine::{GgufExport, GgufMetadata, GgufType};
use rpipe_recipes::{GgufVocabulary, SavedFile, Serving, Splitting, Warning};
use serde::Deserialize;

use super::merging::{self, MergedStructure};
use crate::error::{Error, Result};
use crate::event::{Event, StopHandle};
use crate::report::text::file_name;
use crate::saved::draft::Draft;
use crate::saved::reference::ModelReference;

/// How [`export`] works. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The type of the matrices: `f16`, which is the default, `bf16` or `q8_0`.
    #[serde(rename = "type")]
    pub weight_type: Option<String>,
    /// The folder or the hub name of the base model, in place of the one that an adapter names.
    pub base: Option<PathBuf>,
    /// Whether to add the adapter to the base as `model.quantize` rounded it in training.
    pub quantized_base: bool,
    /// Ends the export with an error, and leaves nothing on the disk.
    #[serde(skip)]
    pub stop: StopHandle,
}

/// Saves `model`, with any adapter merged, as the GGUF `file`. Beside that goes a Modelfile, whose path is
/// returned. `model` is a run's folder, one of its checkpoints, an adapter's or a model's folder, or a hub name.
///
/// Each value is rounded once, from f32. Both files appear whole or not at all, and neither may exist. A model
/// that llama.cpp would run in another way is refused before its weights are fetched.
pub fn export(
    model: impl AsRef<Path>,
    file: impl AsRef<Path>,
    options: &ExportOptions,
    mut observer: impl FnMut(Event),
) -> Result<PathBuf> {
    let file = file.as_ref();
    let kind = weight_type(options.weight_type.as_deref().unwrap_or("f16"))?;
    let modelfile = file.with_extension("Modelfile");
    let name = free_name(file)?;
    let modelfile_name = free_name(&modelfile)?;
    if file.extension().is_none_or(|it| it != "gguf") {
        return Err(Error::setup(
            format!("{name} does not end in .gguf"),
            "give --out a name such as model.gguf",
        ));
    }
    let trained =
        ModelReference::find(model.as_ref(), options.base.as_deref(), &[], &mut observer)?;
    let structure = MergedStructure::of(&trained, options.quantized_base)?;
    let arch = structure.model.architecture();
    let mut metadata = arch.gguf_metadata()?;
    let system = trained.provenance.chat.as_ref().and_then(|chat| chat.system.as_deref());
    let serving = Serving::new(
        &trained.settings,
        &trained.tokenizer,
        trained.base.path(),
        arch.vocabulary,
        system,
    )?;
    let mut warnings = serving.warnings.clone();
    if let Some(misfit) = arch.ollama_misfit() {
        let problem =
            format!("Ollama gives other answers than training did for this model's {misfit}");
        warnings.push(Warning::new(problem, "serve the file with llama-server"));
    }
    if metadata[0].1 == "gemma4".into() && serving.renderer.is_none() {
        warnings.push(Warning::new(
            "Ollama prompts every Gemma 4 by the published chat template, which this model does not have",
            "serve the file with llama-server, or send Ollama raw prompts",
        ));
    }
    for Warning { problem, help } in &warnings {
        observer(Event::Warning { problem, help });
    }
    let contents = format!("FROM \"./{name}\"\n{}", serving.modelfile).into_bytes();
    let files = [SavedFile { name: modelfile_name.into(), contents }];
    let base_name = trained.settings.path.to_string();
    metadata.extend(text_metadata(serving, file_name(&base_name), &metadata[0].1));

    let merge = structure.open(trained.base_weights(&mut observer)?, None, &mut observer)?;
    let mut export = GgufExport::new(merge, metadata, kind)?;
    merging::make_room(file, export.bytes(), &files)?;
    let mut progress = merging::progress(export.bytes(), &options.stop, &mut observer);
    progress(0)?;
    Draft::beside(file, &files, |aside| export.write(aside, name, &mut progress))?
        .commit_files()?;
    Ok(modelfile)
}

fn weight_type(word: &str) -> Result<GgufType> {
    match word.to_lowercase().as_str() {
        "f16" => Ok(GgufType::F16),
        "bf16" => Ok(GgufType::Bf16),
        "q8_0" => Ok(GgufType::Q8),
        _ => Err(Error::setup(
            format!("{word:?} is not a type that rpipe exports"),
            "write f16, bf16 or q8_0; for a smaller one, export f16 and run llama.cpp's llama-quantize on it, \
             as in llama-quantize model.gguf small.gguf Q4_K_M",
        )),
    }
}

/// The last part of a path at which there is nothing yet, if a Modelfile can quote it.
fn free_name(path: &Path) -> Result<&str> {
    let refusal =
        |problem| Error::setup(format!("{} {problem}", path.display()), "give --out another name");
    if path.symlink_metadata().is_ok() {
        return Err(refusal("already exists"));
    }
    let name = path.file_name().and_then(|name| name.to_str());
    let is_plain = |name: &&str| !name.contains(|c: char| c == '"' || c.is_control());
    name.filter(is_plain).ok_or_else(|| refusal("has a name that a Modelfile cannot hold"))
}

/// The keys of the tokenizer and the templates, and the model's `name`. llama.cpp tells two tokenizers by the
/// `architecture` and the name.
fn text_metadata(serving: Serving, name: &str, architecture: &GgufValue) -> GgufMetadata {
    let Serving { vocabulary, templates, ends, renderer, .. } = serving;
    let GgufVocabulary { tokens, merges, splitting, named, start } = vocabulary;
    let mut name = name.to_owned();
    let mut keys = vec![
        ("token_type", GgufValue::list(&tokens, |(_, kind)| I32(*kind as i32))),
        ("tokens", GgufValue::list(tokens, |(text, _)| Text(text))),
        // Ollama's own code for a template writes any first token itself.
        ("add_bos_token", Bool(start.is_some() && renderer.is_none())),
        ("add_eos_token", Bool(false)),
    ];
    let merges = ("merges", GgufValue::list(merges, Text));
    match splitting {
        Splitting::Bytes(pattern) => {
            keys.extend([("model", "gpt2".into()), ("pre", pattern.into()), merges])
        }
        Splitting::Characters { scores, adds_space, strips } => {
            keys.extend([
                ("scores", GgufValue::list(scores, F32)),
                ("add_space_prefix", Bool(adds_space)),
            ]);
            if *architecture == "gemma4".into() {
                keys.extend([("model", "gemma4".into()), merges]);
            } else {
                keys.extend([("model", "llama".into()), ("pre", "default".into())]);
            }
            if strips && *architecture == "phi3".into() {
                name += " (phi3)";
            }
        }
    }
    let id = |name: &str| named.get(name).copied();
    let ids = [
        ("bos_token_id", start.or(id("bos_token")).or(ends.first().copied())),
        ("unknown_token_id", id("unk_token")),
        ("padding_token_id", id("pad_token")),
    ];
    keys.extend(ids.into_iter().filter_map(|(key, id)| Some((key, U32(id?)))));
    keys.extend(
        ["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().zip(ends.into_iter().map(U32)),
    );

    let keys = keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    let templates =
        templates.into_iter().map(|(key, text)| (format!("tokenizer.{key}"), Text(text)));
    [("general.name".into(), Text(name))].into_iter().chain(keys).chain(templates).collect()
}

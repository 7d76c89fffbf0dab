//! An adapter and its base model, saved as one Hugging Face folder.

use std::path::{Path, PathBuf};

use rpipe_recipes::set_dtype;
use serde::Deserialize;

use super::merging::{self, MergedStructure};
use crate::error::{Error, Result};
use crate::event::{Event, StopHandle};
use crate::report::card::{FolderKind, Gap, ModelCard};
use crate::resolve::machine;
use crate::saved::draft::Draft;
use crate::saved::find::Saved;
use crate::saved::reference::ModelReference;
use crate::train::trainer;

/// How [`merge`] works. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MergeOptions {
    /// The folder or the hub name of the base model, in place of the one that the adapter names.
    pub base: Option<PathBuf>,
    /// `bf16`, `f16` or `f32`. By default, or with `source`, each tensor keeps the base's type.
    pub dtype: Option<String>,
    /// Whether to add the adapter to the base as `model.quantize` rounded it in training.
    pub quantized_base: bool,
    /// Ends the merge with an error, and leaves nothing on the disk.
    #[serde(skip)]
    pub stop: StopHandle,
}

/// Adds the adapter of `run` to its base model, and saves the result in `folder` with the tokenizer,
/// the template, the generation config and a card. `run` is a run's folder, one of its checkpoints, or an
/// adapter's folder.
///
/// The tensors keep their names, and each value is rounded once, without bias. The memory that
/// this takes depends on no tensor's size. The folder appears whole or not at all; one that exists
/// and is not empty is refused.
pub fn merge(
    run: impl AsRef<Path>,
    folder: impl AsRef<Path>,
    options: &MergeOptions,
    mut observer: impl FnMut(Event),
) -> Result<()> {
    let folder = folder.as_ref();
    if folder.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) {
        let problem = "merge writes a Hugging Face folder, and not a GGUF file";
        return Err(Error::setup(problem, "use rpipe export, with the same --out"));
    }
    check_unused(folder)?;
    let dtype = options.dtype.as_deref().map(str::parse).transpose()?.and_then(machine::float_type);
    let trained = ModelReference::find(run.as_ref(), options.base.as_deref(), &[], &mut observer)?;
    if trained.adapter.is_none() {
        return Err(Error::setup(
            format!("{} has no adapter to merge", run.as_ref().display()),
            format!("use {} as it is: it is a whole Hugging Face model", trained.settings.path),
        ));
    }
    let mut history = trained.saved.as_ref().map(Saved::history).unwrap_or_default();
    let structure = MergedStructure::of(&trained, options.quantized_base)?;
    let is_multimodal = structure.model.architecture().is_multimodal;
    let mut gap =
        trained.recipe.as_ref().and_then(|recipe| Gap::of_adapter(recipe, &structure.model));
    if options.quantized_base {
        gap = None;
        history.as_saved = None;
    }
    let base = trained.base_weights(&mut observer)?;
    let is_unknown = options.base.is_some() && trained.provenance.fingerprint.is_null();
    if is_unknown || trained.is_other_base(&base, &mut observer)? {
        gap = Some(Gap::OtherBase);
        history.as_saved = None;
    }
    let mut merge = structure.open(base, dtype, &mut observer)?;

    let ModelReference { recipe, settings, tokenizer, base, .. } = &trained;
    let untied = merge.unties().then(|| ("tie_word_embeddings".into(), false.into()));
    let grown =
        merge.architecture().grown_vocabulary().map(|size| ("vocab_size".into(), size.into()));
    let changes = untied.into_iter().chain(grown).collect();
    let mut files = rpipe_recipes::merged_files(settings, tokenizer, base.path(), changes)?;
    set_dtype(&mut files, trainer::torch_name(merge.dtype()));
    let recipe = recipe.as_ref();
    files.push(
        ModelCard {
            kind: FolderKind::Merged,
            model: settings,
            recipe,
            history: &history,
            gap,
            is_multimodal,
        }
        .file(),
    );
    let total = merge.bytes();
    merging::make_room(folder, total, &files)?;
    let mut progress = merging::progress(total, &options.stop, &mut observer);
    progress(0)?;
    Draft::write(folder, &files, |aside| merge.write(aside, &mut progress))?.commit()
}

/// Asked first, so that no download or work comes before the refusal.
fn check_unused(folder: &Path) -> Result<()> {
    let refusal = |problem: &str| {
        Error::setup(format!("{} {problem}", folder.display()), "give --out a new folder")
    };
    match std::fs::read_dir(folder).map(|mut entries| entries.next()) {
        Ok(None) if !folder.is_symlink() => Ok(()),
        Ok(None) => Err(refusal("is a link")),
        Ok(Some(_)) => Err(refusal("already holds files")),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        Err(cause) => {
            Err(refusal(&format!("cannot be a new folder: {cause}"))
                .caused_by(cause.raw_os_error()))
        }
    }
}

//! An adapter and its base model, saved as one Hugging Face folder.

use std::path::{Path, PathBuf};

use rpipe_engine::{Architecture, LoadedModel, Merge, Precision, human_budget, human_bytes};
use rpipe_recipes::{SavedFile, set_dtype};

use crate::error::{Error, Result};
use crate::event::{Event, StopHandle};
use crate::report::card::{FolderKind, Gap, ModelCard};
use crate::resolve::machine;
use crate::saved::draft::{self, Draft};
use crate::saved::find::Saved;
use crate::saved::history::History;
use crate::saved::reference::ModelReference;
use crate::train::trainer;

/// How [`merge`] works. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// The folder or the hub name of the base model, in place of the one that the adapter names.
    pub base: Option<PathBuf>,
    /// `bf16`, `f16` or `f32`. By default, or with `source`, each tensor keeps the base's type.
    pub dtype: Option<String>,
    /// Whether to add the adapter to the base as `model.quantize` rounded it in training.
    pub quantized_base: bool,
    /// Ends the merge with an error, and leaves nothing on the disk.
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
    check_unused(folder)?;
    let dtype = options.dtype.as_deref().map(str::parse).transpose()?.and_then(machine::float_type);
    let trained = ModelReference::find(run.as_ref(), options.base.as_deref(), &[], &mut observer)?;
    let (Some(adapter), Some(saved)) = (trained.open_adapter()?, &trained.saved) else {
        return Err(Error::setup(
            format!("{} has no adapter to merge", run.as_ref().display()),
            format!("use {} as it is: it is a whole Hugging Face model", trained.settings.path),
        ));
    };
    let mut history = saved.history();
    check_finite(saved, &history)?;
    let config = Architecture::read(trained.base.path())?;
    let is_multimodal = config.is_multimodal;
    let mut model = LoadedModel::structure(config, Some(&adapter), Precision::F32)?;
    let mut gap = trained.recipe.as_ref().and_then(|recipe| Gap::of_adapter(recipe, &model));
    if options.quantized_base {
        model = model.quantized(trained.base_packing()?)?;
        gap = None;
        history.as_saved = None;
    }
    let base = trained.base_weights(&mut observer)?;
    let is_unknown = options.base.is_some() && trained.provenance.fingerprint.is_null();
    if is_unknown || trained.is_other_base(&base, &mut observer)? {
        gap = Some(Gap::OtherBase);
        history.as_saved = None;
    }
    let mut merge = Merge::new(LoadedModel::open(model, base, Some(adapter))?, dtype)?;

    let ModelReference { recipe, settings, tokenizer, base, .. } = &trained;
    let changes = merge.unties().then(|| ("tie_word_embeddings".into(), false.into()));
    let changes = changes.into_iter().collect();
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
    make_room(folder, total, &files)?;
    merge.loaded().notices().iter().for_each(|notice| observer(Event::warning(notice)));

    let mut progress = |done| {
        observer(Event::Merging { done, total });
        if options.stop.is_asked() {
            return Err(rpipe_engine::Error::Fault("the merge was stopped".into()));
        }
        Ok(())
    };
    progress(0)?;
    Draft::write(folder, &files, |aside| merge.write(aside, &mut progress))?.commit()
}

/// A checkpoint's last training loss is of the weights before it, and may be one bad batch's.
fn check_finite(saved: &Saved, history: &History) -> Result<()> {
    if !(history.ends_not_finite() || history.has_diverged() && !saved.is_checkpoint()) {
        return Ok(());
    }
    Err(Error::setup(
        format!("the loss of {} is not finite: its run has diverged", saved.folder.display()),
        "merge an earlier checkpoint, or train again with a lower train.learning_rate",
    ))
}

/// Clears away what killed merges left, and refuses a disk that still cannot hold this one.
fn make_room(folder: &Path, weights: u64, files: &[SavedFile]) -> Result<()> {
    let absolute = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
    absolute.parent().into_iter().for_each(draft::sweep_abandoned);
    let needed = weights + files.iter().map(|file| file.contents.len() as u64).sum::<u64>();
    let free = rpipe_offload::free_space(&absolute)?;
    if needed <= free {
        return Ok(());
    }
    let needed = human_bytes(needed);
    let free = human_budget(free);
    let shown = folder.display();
    Err(Error::setup(
        format!("the merged model needs {needed} on the disk of {shown}, which has {free} free"),
        "free some space there, or give --out a folder on another disk",
    ))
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

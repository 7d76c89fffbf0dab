//! An adapter and its base model, saved as one Hugging Face folder.

use std::path::{Path, PathBuf};

use rpipe_engine::{Merge, ModelConfig, Precision, Tuned, human_budget, human_bytes};

use crate::Event;
use crate::error::{Error, Result};
use crate::report::card::{Kind, card};
use crate::save::Draft;
use crate::trained::Trained;

/// How [`merge`] works. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// The folder or the hub name of the base model, in place of the one that the adapter names.
    pub base: Option<PathBuf>,
}

/// Adds the adapter of `run` to its base model, and saves the result in `folder` with the tokenizer,
/// the template, the generation config and a card. `run` is a run's folder, one of its checkpoints, or an
/// adapter's folder.
///
/// The tensors keep their names and float types, and each value is rounded once. The memory that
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
    let trained = Trained::find(run.as_ref(), options.base.as_deref(), &[], &mut observer)?;
    let Some(adapter) = trained.open_adapter()? else {
        return Err(Error::setup(
            format!("{} has no adapter to merge", run.as_ref().display()),
            format!("use {} as it is: it is a whole Hugging Face model", trained.settings.path),
        ));
    };
    let config = ModelConfig::read(trained.base.path())?;
    let model = Tuned::structure(config, Some(&adapter), Precision::F32)?;
    let mut merge = Merge::new(trained.open_weights(model, Some(adapter), &mut observer)?)?;
    let changes = merge.unties().then(|| ("tie_word_embeddings".into(), false.into()));
    let Trained { recipe, settings, tokenizer, base, .. } = &trained;
    let mut files = rpipe_recipes::merged_files(
        settings,
        tokenizer,
        base.path(),
        changes.into_iter().collect(),
    )?;
    files.push(card(Kind::Merged, settings, recipe.as_ref(), &trained.history()));

    let needed = merge.bytes() + files.iter().map(|file| file.contents.len() as u64).sum::<u64>();
    let absolute = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
    let free = rpipe_offload::free_space(&absolute)?;
    if needed > free {
        let (needed, free, shown) = (human_bytes(needed), human_budget(free), folder.display());
        return Err(Error::setup(
            format!(
                "the merged model needs {needed} on the disk of {shown}, which has {free} free"
            ),
            "free some space there, or give --out a folder on another disk",
        ));
    }
    merge.tuned().notices().iter().for_each(|notice| observer(Event::warning(notice)));
    Draft::write(folder, &files, |aside| merge.write(aside))?.commit()
}

/// Asked first, so that no download or work comes before the refusal.
fn check_unused(folder: &Path) -> Result<()> {
    let problem = match std::fs::read_dir(folder).map(|mut entries| entries.next()) {
        Ok(None) if !folder.is_symlink() => return Ok(()),
        Ok(None) => "is a link".into(),
        Ok(Some(_)) => "already holds files".into(),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        Err(cause) => format!("cannot be a new folder: {cause}"),
    };
    Err(Error::setup(format!("{} {problem}", folder.display()), "give --out a new folder"))
}

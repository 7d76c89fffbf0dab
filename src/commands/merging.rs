//! What `merge` and `export` share: a sound result, opened on its base, and a disk with room for it.

use std::path::Path;

use rpipe_engine::{
    Adapter, Architecture, Checkpoint, DType, LoadedModel, Merge, Model, Precision, human_budget,
    human_bytes,
};
use rpipe_recipes::SavedFile;

use crate::error::{Error, Result};
use crate::event::{Event, StopHandle};
use crate::saved::draft;
use crate::saved::find::Saved;
use crate::saved::reference::ModelReference;

/// A model with any adapter. No weight of its base has been read.
pub(super) struct MergedStructure {
    pub model: Model,
    adapter: Option<Adapter>,
}

impl MergedStructure {
    pub fn of(trained: &ModelReference, has_quantized_base: bool) -> Result<Self> {
        let adapter = trained.open_adapter()?;
        trained.saved.iter().try_for_each(check_finite)?;
        let mut model = LoadedModel::structure(
            Architecture::read(trained.base.path())?,
            adapter.as_ref(),
            Precision::F32,
        )?;
        if has_quantized_base {
            model = model.quantized(trained.base_packing()?)?;
        }
        Ok(Self { model, adapter })
    }

    pub fn open(
        self,
        base: Checkpoint,
        dtype: Option<DType>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Merge> {
        let merge = Merge::new(LoadedModel::open(self.model, base, self.adapter)?, dtype)?;
        merge.loaded().notices().iter().for_each(|notice| observer(Event::warning(notice)));
        Ok(merge)
    }
}

/// A checkpoint's last training loss is of the weights before it, and may be one bad batch's.
fn check_finite(saved: &Saved) -> Result<()> {
    let history = saved.history();
    if !(history.ends_not_finite() || history.has_diverged() && !saved.is_checkpoint()) {
        return Ok(());
    }
    Err(Error::setup(
        format!("the loss of {} is not finite: its run has diverged", saved.folder.display()),
        "merge an earlier checkpoint, or train again with a lower train.learning_rate",
    ))
}

/// Clears away what killed merges left beside `place`, and refuses a disk that still cannot hold this one.
pub(super) fn make_room(place: &Path, weights: u64, files: &[SavedFile]) -> Result<()> {
    let absolute = std::path::absolute(place).unwrap_or_else(|_| place.into());
    absolute.parent().into_iter().for_each(draft::sweep_abandoned);
    let needed = weights + files.iter().map(|file| file.contents.len() as u64).sum::<u64>();
    let free = rpipe_offload::free_space(&absolute)?;
    if needed <= free {
        return Ok(());
    }
    let needed = human_bytes(needed);
    let free = human_budget(free);
    let shown = place.display();
    Err(Error::setup(
        format!("the merged model needs {needed} on the disk of {shown}, which has {free} free"),
        "free some space there, or give --out a folder on another disk",
    ))
}

/// Tells of the bytes so far, of `total`, and fails once a stop is asked for.
pub(super) fn progress(
    total: u64,
    stop: &StopHandle,
    observer: &mut dyn FnMut(Event),
) -> impl FnMut(u64) -> rpipe_engine::Result<()> {
    move |done| {
        observer(Event::Merging { done, total });
        if stop.is_asked() {
            return Err(rpipe_engine::Error::Fault("the merge was stopped".into()));
        }
        Ok(())
    }
}

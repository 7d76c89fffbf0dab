//! A local folder of weights, and the run that it belongs to.

use std::path::{Path, PathBuf};

use rpipe_engine::{RECORD, Resume, Unusable};
use rpipe_recipes::{Method, ModelPath, Recipe};
use serde_json::json;

use super::checkpoints::Checkpoints;
use super::history::{History, read_history};
use super::manifest::Manifest;
use super::names::{
    ADAPTER, ADAPTER_CONFIG, EARLIER, MANIFEST, METRICS, MODEL, MODEL_CONFIG, RECIPE,
};
use super::provenance::Provenance;
use crate::error::{Error, Result};
use crate::event::Event;

pub(crate) const NAME_THE_BASE: &str = "give the base model's folder or hub name with --base";

/// An adapter, a model or a checkpoint.
pub(crate) struct Saved {
    pub folder: PathBuf,
    pub provenance: Provenance,
    /// Its step, if it is a checkpoint in a run's folder.
    step: Option<u64>,
    /// The folder with its run's recipe and metrics.
    records: Option<PathBuf>,
}

impl Saved {
    /// `folder` itself, or if it is a run's, its result or else its newest sound checkpoint.
    pub fn find(folder: &Path, observer: &mut dyn FnMut(Event)) -> Result<Self> {
        if !is_run(folder) {
            return Ok(Self::at(folder));
        }
        let shown = folder.display();
        if let Some(result) = result_of(folder)? {
            let saved = Self::at(&result);
            if saved.records.as_deref().is_some_and(|records| records.ends_with(EARLIER)) {
                observer(Event::Warning {
                    problem: &format!(
                        "the run in {shown} is unfinished, so the result before it is used"
                    ),
                    help: "finish it with rpipe finetune --resume, or name one of its checkpoints",
                });
            }
            return Ok(saved);
        }
        let Some(newest) = Checkpoints::of(folder).newest_sound(observer)? else {
            return Err(Error::setup(
                format!("the run in {shown} has no result and no checkpoint"),
                "wait for its first checkpoint, or train it with rpipe finetune",
            ));
        };
        let step = newest.step();
        observer(Event::Warning {
            problem: &format!(
                "the run in {shown} is unfinished, so its checkpoint of step {step} is used"
            ),
            help: "wait for it to end, or finish it with rpipe finetune --resume",
        });
        Ok(Self::at(newest.folder()))
    }

    /// `folder` itself.
    pub fn at(folder: &Path) -> Self {
        let run_of = |levels| folder.ancestors().nth(levels).filter(|run| is_run(run));
        let step = run_of(2).and_then(|run| Checkpoints::of(run).step_at(folder));
        let records = match run_of(1) {
            _ if step.is_some() => run_of(2).map(PathBuf::from),
            Some(run) if folder.ends_with(ADAPTER) || folder.ends_with(MODEL) => {
                let is_current = Manifest::read(run).is_current(folder);
                Some(if is_current { run.into() } else { run.join(EARLIER) })
            }
            _ => None,
        };
        let mut provenance = Provenance::read(folder);
        // A result that says nothing of its base may have a checkpoint to speak for it.
        if let Some(run) = records.as_ref().filter(|_| provenance.fingerprint.is_null()) {
            let checkpoints = Checkpoints::of(run);
            let newest = checkpoints.steps().first().map(|step| checkpoints.place(*step));
            provenance.fingerprint =
                newest.map(|it| Provenance::read(&it).fingerprint).unwrap_or_default();
        }
        Self { folder: folder.into(), provenance, step, records }
    }

    pub fn is_checkpoint(&self) -> bool {
        self.folder.join(RECORD).is_file()
    }

    pub fn is_adapter(&self) -> bool {
        self.folder.join(ADAPTER_CONFIG).is_file()
    }

    /// The recipe that it was trained with, if that is at hand.
    pub fn recipe_file(&self) -> Option<PathBuf> {
        let home = if self.is_checkpoint() { &self.folder } else { self.records.as_ref()? };
        Some(home.join(RECIPE)).filter(|file| file.is_file())
    }

    /// The steps that led to it, if its run's metrics are at hand.
    pub fn history(&self) -> History {
        let step = self.step.or(self.provenance.best_step).unwrap_or(u64::MAX);
        let read = |records: &PathBuf| read_history(records, step).ok();
        let mut history = self.records.as_ref().and_then(read).unwrap_or_default();
        history.as_saved = self.provenance.as_saved;
        history
    }

    /// The fingerprint of the data that it was trained on, if that is known.
    pub fn data_fingerprint(&self) -> Option<String> {
        let own = self.provenance.fingerprint["data"].as_str().map(String::from);
        own.or_else(|| Manifest::read(self.records.as_ref()?).data)
    }
}

/// The manifest or the metrics tell it from a folder where the user keeps a recipe and a model.
pub(crate) fn is_run(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_file();
    has(RECIPE) && (has(MANIFEST) || has(METRICS))
}

pub(crate) fn has_weights(folder: &Path) -> bool {
    [ADAPTER_CONFIG, MODEL_CONFIG].iter().any(|name| folder.join(name).is_file())
}

fn result_of(run: &Path) -> Result<Option<PathBuf>> {
    if let Some(listed) = Manifest::read(run).results(run).into_iter().next() {
        return Ok(Some(listed));
    }
    // A LoRA run may share its folder with the user's own `model`, so the recipe must say which.
    let recipe = load_recipe(&run.join(RECIPE), Some(&ModelPath::Folder(run.into())), &[])?;
    let name = if recipe.train.method == Method::Lora { ADAPTER } else { MODEL };
    Ok(Some(run.join(name)).filter(|result| has_weights(result)))
}

/// With `model` in place of the one that the run began with, which then need not be there.
pub(crate) fn load_recipe(
    file: &Path,
    model: Option<&ModelPath>,
    overrides: &[String],
) -> Result<Recipe> {
    let moved = model.into_iter().flat_map(|model| {
        let path = format!("model.path={}", json!(model.to_string()));
        [path, "model.revision=main".into(), "model.weights=checkpoint".into()]
    });
    Recipe::load_saved(file, &Vec::from_iter(overrides.iter().cloned().chain(moved))).map_err(
        |error| {
            let lacks_base = model.is_none() && error.key.as_deref() == Some("model.path");
            Error::setup(error.problem, if lacks_base { NAME_THE_BASE.into() } else { error.help })
        },
    )
}

/// A checkpoint that the user has named, so that no other can stand in for a damaged one.
pub(crate) fn open_checkpoint(folder: &Path) -> Result<Resume> {
    if !folder.join(RECORD).exists() {
        let help = "give a folder that `checkpoint` has written";
        return Err(Error::setup(format!("{} is no checkpoint", folder.display()), help));
    }
    Resume::open(folder).map_err(|unusable| match unusable {
        Unusable::Refused(refusal) => refusal.into(),
        Unusable::Damaged(damage) => Error::setup(
            format!("{} is damaged: {damage}", folder.display()),
            "use another checkpoint",
        ),
    })
}

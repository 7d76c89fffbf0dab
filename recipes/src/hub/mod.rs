//! A recipe's model as a local folder, and its data sets' files, downloaded from the Hugging Face hub if need be.
//!
//! There are two phases, so that a bad job can be refused before a large download:
//! [`Hub::open`] fetches the config and the tokenizer, and [`ModelFolder::fetch_weights`] the
//! safetensors. Both take files from one commit, and keep them in the cache that Python uses.

mod backoff;
mod cache;
mod checksum;
mod client;
mod dataset;
mod http;
mod repo;
mod settings;
mod snapshot;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub(crate) use self::dataset::HubDataset;
use self::repo::{Repo, RepoType};
use self::snapshot::{Presence, Snapshot};
use crate::chat::{Sources, TEMPLATE_FILES};
pub use crate::hub_names::is_name;
use crate::hub_names::{is_commit, is_plain, is_revision, is_shard};
use crate::saved::{self, GENERATION_CONFIG, PROCESSOR_FILES};
use crate::tokenizer::MODEL_CONFIG as CONFIG;
use crate::{
    ChatTemplate, Error, ModelPath, ModelSection, Result, SavedFile, model_config, tokenizer,
};
pub(crate) use settings::Watcher;
pub use settings::{Hub, Progress};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

impl Hub {
    /// The model's folder, with its config and tokenizer files in it. A local folder is used as is.
    pub fn open(
        &self,
        model: &ModelSection,
        mut progress: impl FnMut(Progress),
    ) -> Result<ModelFolder> {
        let settings = model.clone();
        if is_gguf(&model.path) {
            return Err(Error::new(
                format!("{} is in GGUF, which is not supported", model.path),
                "use the model that it was made from, in safetensors; model.quantize keeps that small",
            ));
        }
        let name = match &model.path {
            ModelPath::Folder(path) if path.join(CONFIG).is_file() => {
                return Ok(ModelFolder { path: path.clone(), snapshot: None, settings });
            }
            ModelPath::Hub(name) if is_name(name) && is_revision(&model.revision) => name,
            other => {
                return Err(Error::new(
                    format!("{other} has no {CONFIG}"),
                    "set model.path to a Hugging Face model's folder, or to a hub name; an adapter \
                     goes in lora.from",
                ));
            }
        };
        let repo = Repo { kind: RepoType::Model, name: name.clone() };
        let snapshot = Snapshot::resolve(self, repo, &model.revision, &mut progress)?;
        snapshot.require(CONFIG, &mut progress)?;
        let mut unknown = Vec::new();
        let path = snapshot.cache.snapshot(&snapshot.commit);
        // A config that cannot be read is refused later, where more is known of it.
        let config = tokenizer::read_object(&path, CONFIG).unwrap_or_default();
        let of_processor =
            PROCESSOR_FILES.into_iter().filter(|_| model_config::is_multimodal(&config));
        let of_text = tokenizer::FILES.into_iter().chain(TEMPLATE_FILES).chain([GENERATION_CONFIG]);
        for file in of_text.chain(of_processor) {
            if snapshot.fetch(file, &mut progress)? == Presence::Unknown {
                unknown.push(file);
            }
        }
        check_known(&snapshot, model, &unknown)?;
        // Only now, so that an interrupted update leaves the older commit usable offline.
        snapshot.cache.remember(&model.revision, &snapshot.commit);
        Ok(ModelFolder { path, snapshot: Some(snapshot), settings })
    }
}

/// Refuses to take an `unknown` file for a missing one, where that would change what is trained.
///
/// Python asks only for the files that it needs, so in its caches the others are always unknown.
fn check_known(snapshot: &Snapshot, model: &ModelSection, unknown: &[&str]) -> Result<()> {
    let folder = snapshot.cache.snapshot(&snapshot.commit);
    // Then any row of text is refused, and a plan needs no more than the config.
    if !folder.join(tokenizer::MAIN).is_file() {
        return Ok(());
    }
    let template = TEMPLATE_FILES[0];
    let wants_template = model.chat_template == ChatTemplate::Model;
    if wants_template && unknown.contains(&template) && Sources::find(model, &folder)?.is_none() {
        return Err(snapshot.cannot_tell(template, "set model.chat_template = \"none\""));
    }
    match [tokenizer::CONFIG, GENERATION_CONFIG].into_iter().find(|file| unknown.contains(file)) {
        Some(file) => {
            Err(snapshot.cannot_tell(file, &format!("give its folder, {}", folder.display())))
        }
        None => Ok(()),
    }
}

/// Whether it is a GGUF file, a folder with one and no safetensors, or a repository named for them.
fn is_gguf(model: &ModelPath) -> bool {
    match model {
        ModelPath::Hub(name) => name.to_lowercase().ends_with("gguf"),
        ModelPath::Folder(path) => {
            let inside =
                std::fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path());
            let all = Vec::from_iter(inside.chain(path.is_file().then(|| path.clone())));
            let has = |kind| all.iter().any(|file| file.extension().is_some_and(|end| end == kind));
            has("gguf") && !has("safetensors")
        }
    }
}

/// A folder with a model's config and tokenizer, and the means to add its weights.
#[derive(Debug)]
pub struct ModelFolder {
    path: PathBuf,
    snapshot: Option<Snapshot>,
    settings: ModelSection,
}

impl ModelFolder {
    /// The folder. It is the same before and after the weights are fetched.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that describe the model, to write beside new weights for it. They name the
    /// recipe's `model.eos_token`, if it has one, and the size of a vocabulary that has `grown`.
    pub fn config_files(&self, grown: Option<usize>) -> Result<Vec<SavedFile>> {
        saved::config_files(&self.path, &self.settings, grown)
    }

    /// The commit that a hub model's revision stands for.
    pub fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| &*snapshot.commit)
    }

    /// Adds `model.safetensors`, or else the index and its shards. A local folder is left alone.
    pub fn fetch_weights(&self, mut progress: impl FnMut(Progress)) -> Result<()> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        if !self.path.join(INDEX).is_file()
            && snapshot.fetch(WEIGHTS, &mut progress)? == Presence::Present
        {
            return Ok(());
        }
        if snapshot.fetch(INDEX, &mut progress)? != Presence::Present {
            return Err(snapshot.lacks(WEIGHTS));
        }
        let index = tokenizer::read_object(&self.path, INDEX)?;
        let shards = index.get("weight_map").and_then(|map| map.as_object()).and_then(|map| {
            let names = map.values().map(|name| name.as_str().filter(|name| is_shard(name)));
            names.collect::<Option<BTreeSet<_>>>()
        });
        let shards = shards.filter(|shards| !shards.is_empty()).ok_or_else(|| {
            Error::new(
                format!(
                    "{INDEX} of {} does not list safetensors files in the model",
                    snapshot.repo
                ),
                "choose another model or model.revision",
            )
        })?;
        shards.into_iter().try_for_each(|shard| snapshot.require(shard, &mut progress))
    }
}

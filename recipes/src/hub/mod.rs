//! A recipe's model as a local folder, downloaded from the Hugging Face hub if need be.
//!
//! There are two phases, so that a bad job can be refused before a large download:
//! [`Hub::open`] fetches the config and the tokenizer, and [`ModelFolder::fetch_weights`] the
//! safetensors. Both take files from one commit, and keep them in the cache that Python uses.

mod cache;
mod client;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::cache::Cache;
use self::client::{Client, Failure};
use crate::chat::TEMPLATE_FILES;
use crate::saved::{self, GENERATION_CONFIG, MODEL_CONFIG as CONFIG};
use crate::{Error, Model, ModelPath, Result, SavedFile, tokenizer};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// How far one file's download has come. Files that are in the cache report nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress<'a> {
    /// The file's name in the model.
    pub file: &'a str,
    /// Bytes on disk so far.
    pub done: u64,
    /// The file's size, or 0 if the server does not say.
    pub total: u64,
}

/// Where the hub and its cache are, and how to sign in.
#[derive(Clone, PartialEq, Eq)]
pub struct Hub {
    /// The server, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The folder that holds the `models--owner--name` folders.
    pub cache: PathBuf,
    /// The access token. It is sent to the endpoint alone, never to a host that it redirects to.
    pub token: Option<String>,
    /// Whether to use the cache alone.
    pub offline: bool,
    /// How long the server may stay silent.
    pub timeout: Duration,
}

impl Hub {
    /// The settings that `huggingface_hub` would take from the environment.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// As [`Hub::from_env`], with the variables looked up by `variable`.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let text = |name| variable(name).map(|v| v.trim().to_string()).filter(|v| !v.is_empty());
        let user = text("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let path = |name| {
            text(name).map(|path| path.strip_prefix("~/").map_or((&path).into(), |p| user.join(p)))
        };
        let is_on = |name| {
            text(name).is_some_and(|v| ["1", "on", "yes", "true"].contains(&&*v.to_lowercase()))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let saved_token = || Some(std::fs::read_to_string(token_file).ok()?.trim().to_string());
        let token =
            text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        // People raise these for a mirror that fetches a whole file before it answers.
        let timeouts = ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"];
        let seconds = timeouts.into_iter().filter_map(|name| text(name)?.parse::<u64>().ok()).max();
        Self {
            timeout: Duration::from_secs(seconds.unwrap_or(30).clamp(1, 3600)),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: cache.unwrap_or_else(|| home.join("hub")),
            token: token.filter(|token| !token.is_empty()),
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        }
    }

    /// The model's folder, with its config and tokenizer files in it. A local folder is used as is.
    pub fn open(&self, model: &Model, mut progress: impl FnMut(Progress)) -> Result<ModelFolder> {
        let eos_token = model.eos_token.clone();
        if is_gguf(&model.path) {
            return Err(Error::new(
                format!("{} is in GGUF, which is not supported", model.path),
                "use the model that it was made from, in safetensors; model.quantize keeps that small",
            ));
        }
        let name = match &model.path {
            ModelPath::Folder(path) if path.join(CONFIG).is_file() => {
                return Ok(ModelFolder { path: path.clone(), snapshot: None, eos_token });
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
        let snapshot = Snapshot::resolve(self, name, &model.revision)?;
        snapshot.require(CONFIG, &mut progress)?;
        for file in tokenizer::FILES.into_iter().chain(TEMPLATE_FILES).chain([GENERATION_CONFIG]) {
            snapshot.fetch(file, &mut progress)?;
        }
        // Only now, so that an interrupted update leaves the older commit usable offline.
        snapshot.cache.remember(&model.revision, &snapshot.commit);
        Ok(ModelFolder {
            path: snapshot.cache.snapshot(&snapshot.commit),
            snapshot: Some(snapshot),
            eos_token,
        })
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
    eos_token: Option<String>,
}

impl ModelFolder {
    /// The folder. It is the same before and after the weights are fetched.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that describe the model, to write beside new weights for it. They name the
    /// recipe's `model.eos_token`, if it has one.
    pub fn config_files(&self) -> Result<Vec<SavedFile>> {
        saved::config_files(&self.path, self.eos_token.as_deref())
    }

    /// The commit that a hub model's revision stands for.
    pub fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| &*snapshot.commit)
    }

    /// Adds `model.safetensors`, or else the index and its shards. A local folder is left alone.
    pub fn fetch_weights(&self, mut progress: impl FnMut(Progress)) -> Result<()> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        if !self.path.join(INDEX).is_file() && snapshot.fetch(WEIGHTS, &mut progress)? {
            return Ok(());
        }
        if !snapshot.fetch(INDEX, &mut progress)? {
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
                    snapshot.name
                ),
                "choose another model or model.revision",
            )
        })?;
        shards.into_iter().try_for_each(|shard| snapshot.require(shard, &mut progress))
    }
}

/// One commit of a hub model.
#[derive(Debug)]
struct Snapshot {
    name: String,
    commit: String,
    cache: Cache,
    /// The way to the hub, or the error for a file that is then needed and not in the cache.
    client: std::result::Result<Client, Error>,
}

impl Snapshot {
    fn resolve(hub: &Hub, name: &str, revision: &str) -> Result<Self> {
        let cache = Cache::new(&hub.cache, name);
        let client = Client::new(hub, name);
        let answer = if hub.offline {
            let help = "unset HF_HUB_OFFLINE to download it, or set model.path to a local folder";
            Err(Failure::Unreachable(Error::new("HF_HUB_OFFLINE is set", help)))
        } else {
            client.commit(revision, CONFIG)
        };
        let (commit, client) = match answer {
            Ok(commit) => (commit, Ok(client)),
            Err(failure) => match (cache.commit(revision, CONFIG), failure) {
                // Like Python, go on with a gated model that was downloaded under another token.
                (Some(commit), Failure::Unreachable(why) | Failure::Denied(why)) => {
                    (commit, Err(why))
                }
                (None, Failure::Unreachable(why)) => {
                    let cache = hub.cache.display();
                    return Err(why.at(format!("{name} at {revision} is not in the cache {cache}")));
                }
                (_, failure) => return Err(failure.into()),
            },
        };
        Ok(Self { name: name.into(), commit, cache, client })
    }

    /// Puts a file in the snapshot's folder, and says whether there is such a file.
    fn fetch(&self, file: &str, progress: &mut dyn FnMut(Progress)) -> Result<bool> {
        if self.cache.snapshot(&self.commit).join(file).is_file() {
            return Ok(true);
        }
        let Ok(client) = &self.client else { return Ok(false) };
        if self.cache.is_absent(&self.commit, file) {
            return Ok(false);
        }
        let Some(remote) = client.find(&self.commit, file)? else {
            self.cache.note_absent(&self.commit, file);
            return Ok(false);
        };
        self.cache.add(&self.commit, file, &remote.etag, |partial| {
            let total = remote.size.unwrap_or(0);
            client.download(&remote, partial, &mut |done| progress(Progress { file, done, total }))
        })?;
        Ok(true)
    }

    fn require(&self, file: &str, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        if self.fetch(file, progress)? { Ok(()) } else { Err(self.lacks(file)) }
    }

    fn lacks(&self, file: &str) -> Error {
        match &self.client {
            Ok(_) => client::no_such_file(&self.name, file),
            Err(why) => why.clone().at(format!("{file} of {} is not in the cache", self.name)),
        }
    }
}

/// Whether `part` can be one level of a path in the cache, and of a URL, as it stands.
fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
}

/// Whether `name` has the form `owner/name`.
pub fn is_name(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model))
}

pub(crate) fn is_revision(revision: &str) -> bool {
    revision.split('/').all(is_plain)
}

fn is_shard(file: &str) -> bool {
    file.ends_with(".safetensors") && file.split('/').all(is_plain)
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

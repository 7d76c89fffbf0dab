//! One commit of a repository, from the cache as far as that has it.

use super::cache::Cache;
use super::client::{self, Client, HubReply};
use super::http::RequestFailure;
use super::repo::Repo;
use super::{Hub, Watcher};
use crate::{Error, Result};

/// Whether a commit has a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    /// It does, and the file is in the snapshot's folder.
    Present,
    Absent,
    /// The hub cannot say, and the cache does not know.
    Unknown,
}

#[derive(Debug)]
pub(super) struct Snapshot {
    pub repo: Repo,
    pub commit: String,
    pub cache: Cache,
    /// The way to the hub, or the error for a file that is then needed and not in the cache.
    client: std::result::Result<Client, Error>,
}

impl Snapshot {
    pub fn resolve(hub: &Hub, repo: Repo, revision: &str, watcher: Watcher) -> Result<Self> {
        let cache = Cache::new(&hub.cache, &repo, hub.digests.clone());
        let client = Client::new(hub, &repo);
        let answer = if hub.offline {
            let help = format!("unset HF_HUB_OFFLINE to download it, or {}", repo.words().local);
            Err(RequestFailure::Unreachable(Error::new("HF_HUB_OFFLINE is set", help)))
        } else {
            client.commit(revision, watcher)
        };
        let (commit, client) = match answer {
            Ok(commit) => (commit, Ok(client)),
            Err(failure) => match (cache.commit(revision), failure) {
                // Like Python, go on with a gated model that was downloaded under another token.
                (Some(commit), RequestFailure::Unreachable(why) | RequestFailure::Denied(why)) => {
                    (commit, Err(why))
                }
                (None, RequestFailure::Unreachable(why)) => {
                    let cache = hub.cache.display();
                    return Err(why.at(format!("{repo} at {revision} is not in the cache {cache}")));
                }
                (_, failure) => return Err(failure.into()),
            },
        };
        Ok(Self { repo, commit, cache, client })
    }

    /// The names of all the commit's files, in order.
    pub fn list(&self, watcher: Watcher) -> Result<Vec<String>> {
        let listed =
            self.client.as_ref().ok().and_then(|client| client.list(&self.commit, watcher));
        if let Some(files) = listed {
            let files = Vec::from_iter(files.iter().cloned());
            self.cache.note_listing(&self.commit, &files);
            return Ok(files);
        }
        // The snapshot may have only some of the shards.
        self.cache.listing(&self.commit).map(Vec::from_iter).ok_or_else(|| {
            Error::new(
                format!("the hub cannot be reached, and the cache does not say which files {} has", self.repo),
                format!(
                    "run the command once where it can be; or if all are there, give the source the path {}",
                    self.cache.snapshot(&self.commit).display()
                ),
            )
        })
    }

    /// Puts a file in the snapshot's folder, if there is such a file.
    pub fn fetch(&self, file: &str, watcher: Watcher) -> Result<Presence> {
        let Self { cache, commit, repo, .. } = self;
        if cache.holds(commit, file) {
            return Ok(Presence::Present);
        }
        let by_cache =
            || if cache.is_absent(commit, file) { Presence::Absent } else { Presence::Unknown };
        let client = match &self.client {
            Ok(client) => client,
            Err(why) if cache.snapshot(commit).join(file).is_file() => {
                return Err(why.clone().at(format!("{file} of {repo} is damaged in the cache")));
            }
            Err(_) => return Ok(by_cache()),
        };
        if cache.is_surely_absent(commit, file) {
            return Ok(Presence::Absent);
        }
        match client.find(commit, file, watcher)? {
            HubReply::Found(remote) => {
                let fill = |partial: &mut _| client.download(&remote, partial, watcher);
                cache.add(commit, file, &remote.etag, fill).map(|()| Presence::Present)
            }
            HubReply::Missing => {
                cache.note_absent(commit, file);
                Ok(Presence::Absent)
            }
            HubReply::Unclear => Ok(by_cache()),
        }
    }

    pub fn require(&self, file: &str, watcher: Watcher) -> Result<()> {
        match self.fetch(file, watcher)? {
            Presence::Present => Ok(()),
            _ => Err(self.lacks(file)),
        }
    }

    pub fn lacks(&self, file: &str) -> Error {
        match &self.client {
            Ok(_) => client::no_such_file(&self.repo, file),
            Err(why) => why.clone().at(format!("{file} of {} is not in the cache", self.repo)),
        }
    }

    /// For a file whose presence is [`Presence::Unknown`], and would change the job.
    pub fn cannot_tell(&self, file: &str, other_cure: &str) -> Error {
        let why = self
            .client
            .as_ref()
            .err()
            .map_or("the server's 404 is not the hub's", |it| &it.problem);
        Error::new(
            format!(
                "cannot tell whether {} has a {file}: it is not in the cache, and {why}",
                self.repo
            ),
            format!(
                "run the command once where the hub can be reached; or if the model has none, {other_cure}"
            ),
        )
    }
}

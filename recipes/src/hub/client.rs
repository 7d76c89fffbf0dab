//! What the hub is asked about one repository: what a file is, and its bytes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::OnceLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::Body;
use ureq::http::{Method, Response};

use super::cache::unwritable;
use super::http::{RequestFailure, Server, header};
use super::repo::{Repo, RepoType, Words};
use super::{CONFIG, Hub, Progress, Watcher, is_commit, is_plain};
use crate::Error;

/// Tries in a row that may bring no new byte before a download is given up.
const MOST_STALLS: u32 = 3;
const MOST_LISTING_BYTES: u64 = 128 << 20;
/// What a URL cannot have of a file's name.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// What the hub says of a file.
pub(super) enum HubReply {
    Found(Remote),
    Missing,
    /// A 404 that anything between here and the hub may have sent.
    Unclear,
}

/// A file on the hub.
pub(super) struct Remote {
    name: String,
    path: String,
    pub etag: String,
    pub size: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Client {
    server: Server,
    repo: Repo,
    first_pause: Duration,
    /// The names of the commit's files, once they have been asked for, if the server lists them.
    listing: OnceLock<Option<BTreeSet<String>>>,
}

impl Client {
    pub fn new(hub: &Hub, repo: &Repo) -> Self {
        Self {
            server: Server::new(hub, repo),
            repo: repo.clone(),
            first_pause: hub.first_pause,
            listing: OnceLock::new(),
        }
    }

    /// The commit that `revision` stands for now.
    pub fn commit(&self, revision: &str, watcher: Watcher) -> Result<String, RequestFailure> {
        // Every model has a config, whose headers name the commit. A data set need have no file in particular.
        let (method, path) = match self.repo.kind {
            RepoType::Model => (Method::HEAD, self.path(revision, CONFIG)),
            RepoType::Dataset => (Method::GET, self.api_path(revision)),
        };
        let mut response = self.server.request(method.clone(), &path, 0, watcher)?;
        if is_bare_404(&response) {
            std::thread::sleep(self.first_pause);
            response = self.server.request(method, &path, 0, watcher)?;
        }
        if response.status() == 404 {
            return Err(self.not_found(revision, header(&response, "x-error-code")));
        }
        let commit = match self.repo.kind {
            RepoType::Model => header(&response, "x-repo-commit").map(String::from),
            RepoType::Dataset => About::read(response).map(|about| {
                self.listing.get_or_init(|| Some(about.files()));
                about.sha
            }),
        };
        commit
            .filter(|commit| is_commit(commit))
            .ok_or_else(|| self.server.unreachable("its answer names no commit"))
    }

    fn not_found(&self, revision: &str, code: Option<&str>) -> RequestFailure {
        let Self { repo, server, .. } = self;
        let Words { noun, name_key, revision_key, .. } = repo.words();
        let no_repo = Error::new(
            format!("there is no {noun} {repo} at {revision} on {server}"),
            format!("check {name_key} and {revision_key}; a private {noun} also needs HF_TOKEN"),
        );
        match code {
            Some("EntryNotFound") => RequestFailure::Final(no_such_file(repo, CONFIG)),
            Some("RevisionNotFound") => RequestFailure::Final(Error::new(
                format!("{repo} has no revision \"{revision}\""),
                format!("set {revision_key} to one of the {noun}'s branches, tags or commits"),
            )),
            Some(_) => RequestFailure::Final(no_repo),
            None => RequestFailure::Unreachable(no_repo),
        }
    }

    /// Describes a file. It is missing only if the hub itself says so, or does not list it.
    pub fn find(
        &self,
        commit: &str,
        file: &str,
        watcher: Watcher,
    ) -> Result<HubReply, RequestFailure> {
        let answer = self.describe(commit, file, watcher)?;
        if !matches!(answer, HubReply::Unclear) {
            return Ok(answer);
        }
        // Some mirrors answer so for every missing file.
        let listing = self.list(commit, watcher);
        if listing.is_some_and(|names| !names.contains(file)) {
            return Ok(HubReply::Missing);
        }
        std::thread::sleep(self.first_pause);
        match self.describe(commit, file, watcher)? {
            HubReply::Unclear if listing.is_some() => {
                Err(self.server.unreachable(format!("it lists {file}, and answers 404 for it")))
            }
            answer => Ok(answer),
        }
    }

    fn describe(
        &self,
        commit: &str,
        file: &str,
        watcher: Watcher,
    ) -> Result<HubReply, RequestFailure> {
        let path = self.path(commit, file);
        let response = self.server.request(Method::HEAD, &path, 0, watcher)?;
        if response.status() == 404 {
            let is_hubs = header(&response, "x-error-code") == Some("EntryNotFound")
                && header(&response, "x-repo-commit") == Some(commit);
            return Ok(if is_hubs { HubReply::Missing } else { HubReply::Unclear });
        }
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let Some(etag) = etag.filter(|etag| is_plain(etag)) else {
            let cause = format!("its answer for {file} has no usable ETag");
            return Err(self.server.unreachable(cause));
        };
        let own_size =
            header(&response, "content-length").filter(|_| response.status().is_success());
        let size =
            header(&response, "x-linked-size").or(own_size).and_then(|size| size.parse().ok());
        Ok(HubReply::Found(Remote { name: file.into(), path, etag: etag.into(), size }))
    }

    /// The names of the commit's files, if the server lists them.
    pub fn list(&self, commit: &str, watcher: Watcher) -> Option<&BTreeSet<String>> {
        let ask = || {
            let response =
                self.server.request(Method::GET, &self.api_path(commit), 0, watcher).ok()?;
            About::read(response).filter(|about| about.sha == commit).map(|about| about.files())
        };
        self.listing.get_or_init(ask).as_ref()
    }

    /// Completes `partial`, going on from its end after each broken connection.
    pub fn download(
        &self,
        remote: &Remote,
        partial: &mut File,
        watcher: Watcher,
    ) -> Result<(), Error> {
        let length = |file: &File| file.metadata().map_or(0, |metadata| metadata.len());
        let mut furthest = length(partial);
        let mut stalls = 0;
        loop {
            let error = match self.append(remote, partial, length(partial), watcher) {
                Ok(()) => return Ok(()),
                Err(RequestFailure::Unreachable(error)) => error,
                Err(failure) => return Err(failure.into()),
            };
            stalls = if length(partial) > furthest { 0 } else { stalls + 1 };
            furthest = furthest.max(length(partial));
            if stalls == MOST_STALLS {
                return Err(Error::new(
                    format!("the download of {} broke off: {error}", remote.name),
                    "check the network and run the command again; it goes on where it stopped",
                ));
            }
            std::thread::sleep(self.first_pause * stalls);
        }
    }

    fn append(
        &self,
        remote: &Remote,
        partial: &mut File,
        have: u64,
        watcher: Watcher,
    ) -> Result<(), RequestFailure> {
        let disk = |cause| RequestFailure::Final(unwritable(&remote.name, cause));
        let from = if remote.size.is_some_and(|size| have < size) { have } else { 0 };
        let response = self.server.request(Method::GET, &remote.path, from, watcher)?;
        let range = header(&response, "content-range").unwrap_or_default();
        let mut done = match response.status().as_u16() {
            200 => 0,
            206 if range.starts_with(&format!("bytes {from}-")) => from,
            status => {
                return Err(self.server.unreachable(format!("it answered with status {status}")));
            }
        };
        partial.set_len(done).map_err(disk)?;

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        loop {
            watcher(Progress::Download { file: &remote.name, done, total: remote.size });
            let count = body.read(&mut buffer).map_err(|cause| self.server.unreachable(cause))?;
            if count == 0 {
                break;
            }
            partial.write_all(&buffer[..count]).map_err(disk)?;
            done += count as u64;
        }
        match remote.size {
            Some(size) if size != done => {
                Err(self.server.unreachable(format!("it sent {done} of {size} bytes")))
            }
            _ => Ok(()),
        }
    }

    fn path(&self, revision: &str, file: &str) -> String {
        let file = utf8_percent_encode(file, ESCAPED);
        format!("{}/resolve/{}/{file}", self.repo.page(), revision.replace('/', "%2F"))
    }

    fn api_path(&self, revision: &str) -> String {
        format!(
            "api/{}/{}/revision/{}",
            self.repo.plural(),
            self.repo,
            revision.replace('/', "%2F")
        )
    }
}

/// What the hub's API says of a commit.
#[derive(Deserialize)]
struct About {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl About {
    fn read(response: Response<Body>) -> Option<Self> {
        let body = response.into_body().into_with_config().limit(MOST_LISTING_BYTES);
        serde_json::from_slice(&body.read_to_vec().ok()?).ok()
    }

    fn files(&self) -> BTreeSet<String> {
        self.siblings.iter().map(|file| file.rfilename.clone()).collect()
    }
}

fn is_bare_404(response: &Response<Body>) -> bool {
    response.status() == 404 && header(response, "x-error-code").is_none()
}

pub(super) fn no_such_file(repo: &Repo, file: &str) -> Error {
    let help = match repo.kind {
        RepoType::Model => {
            "choose a model in transformers' format with safetensors weights; rpipe reads neither \
             GGUF nor .bin files"
        }
        RepoType::Dataset => {
            "the hub lists it and does not serve it: try again, or check HF_ENDPOINT"
        }
    };
    Error::new(format!("{repo} has no {file}"), help)
}

//! Chooses a repository's commit, and gets that commit's files from the cache or else from the hub.

use std::io;
use std::path::PathBuf;

use anyhow::{Result, anyhow};

use super::cache::{Absence, Cache};
use super::download::Download;
use super::http::{Backoff, Client, Fault, Metadata, Status};
use super::in_place::{RemoteFile, Seekable, open_on_disk};
use super::name::{DATASET_PREFIX, Kind, Name, PARQUET_COPY, is_commit};
use super::{api, environment};
use crate::console;
use crate::error::bad_input;

/// Each costs a request, and a data set may have thousands of files.
const MAX_FILES_CARRIED: usize = 100;
/// What messages call a listing, where they would name a file.
const LISTING: &str = "the list of files";

/// What the hub is asked about, to learn a revision's commit.
#[derive(Clone, Copy)]
pub enum Probe<'a> {
    File(&'a str),
    Listing,
}

pub struct Repository {
    name: Name,
    cache: Cache,
    /// `None` under `HF_HUB_OFFLINE`.
    client: Option<Client>,
    /// What is fetched is not all that a run needs, so a cached revision stays at its commit.
    is_partial: bool,
}

/// The files of one commit. A commit never changes, so what the cache knows of it is final.
pub struct Snapshot<'a> {
    repository: &'a Repository,
    commit: &'a str,
    /// `None` to use only the cache.
    client: Option<&'a Client>,
}

impl Repository {
    pub fn open(name: Name) -> Result<Self> {
        let client = if environment::is_offline() { None } else { Some(Client::new()?) };
        Ok(Self { cache: Cache::new(&environment::cache_root()?, &name), name, client, is_partial: false })
    }

    pub fn for_a_part(self) -> Self {
        Self { is_partial: true, ..self }
    }

    /// Runs `gather` on the revision's commit, and returns that too.
    pub fn fetch<T>(&self, probe: Probe<'_>, gather: impl Fn(&Snapshot) -> Result<T>) -> Result<(T, String)> {
        let gather_at = |commit: &str, client: Option<&Client>| -> Result<(T, String)> {
            Ok((gather(&Snapshot { repository: self, commit, client })?, commit.to_owned()))
        };
        let ask = |client: &Client| match probe {
            Probe::File(file) => Ok(client.metadata(&self.name.url_path(&self.name.revision, file))?.commit),
            Probe::Listing => api::commit(client, &self.name),
        };
        let probe = if let Probe::File(file) = probe { file } else { LISTING };
        let Name { id, revision, .. } = &self.name;
        if is_commit(revision) {
            return gather_at(revision, None).or_else(|_| gather_at(revision, self.client.as_ref()));
        }
        let cached = self.cache.commit_of(revision).map(|commit| gather_at(&commit, None));
        let Some(client) = &self.client else {
            return cached.unwrap_or_else(|| Err(self.not_cached(probe)));
        };
        let cached = cached.and_then(Result::ok);

        // With a whole copy at hand, a failing hub is not worth waiting for.
        let answer = match cached {
            Some(_) => ask(client),
            None => self.patiently(probe, || ask(client)),
        };
        let newest = match answer {
            Ok(commit) => gather_at(&commit, Some(client)).and_then(|fetched| {
                // Last, so that the revision never leaves a whole snapshot for half of one.
                self.move_revision(client, &commit).map_err(|error| self.failure(probe, error.into()))?;
                Ok(fetched)
            }),
            Err(Fault::Status(status)) if is_absence(&status) && status.error.is_some() => {
                return Err(self.lacks(probe));
            }
            Err(Fault::Status(status)) if is_absence(&status) => {
                Err(bad_input!("the hub answers 404 for {probe} of {id}@{revision}: check each name, and HF_ENDPOINT"))
            }
            Err(fault) => Err(self.refusal(probe, fault)),
        };
        match (newest, cached) {
            (Err(error), Some(cached)) => {
                let commit = &cached.1;
                console::warn(format!("using the cached commit {commit} of {id}: {error}"));
                Ok(cached)
            }
            (newest, _) => newest,
        }
    }

    /// Takes along the unchanged files that others cached, which they would otherwise miss offline.
    fn move_revision(&self, client: &Client, commit: &str) -> io::Result<()> {
        let Self { name, cache, .. } = self;
        let earlier = cache.commit_of(&name.revision);
        // Python takes a revision that has no snapshot for a damaged cache.
        let stays = self.is_partial && (earlier.is_some() || cache.files(commit).is_empty());
        if stays || earlier.as_deref() == Some(commit) {
            return Ok(());
        }
        let files = earlier.map(|earlier| cache.files(&earlier)).unwrap_or_default();
        for file in files.iter().filter(|file| !cache.file(commit, file).is_file()).take(MAX_FILES_CARRIED) {
            match client.metadata(&name.url_path(commit, file)) {
                Ok(Metadata { etag, .. }) if cache.blob(&etag).is_file() => cache.link(commit, file, &etag)?,
                Ok(_) => {}
                Err(Fault::Status(status)) if is_absence(&status) => {}
                // The revision stays where it is until a start on which the hub answers.
                Err(_) => return Ok(()),
            }
        }
        cache.set_commit_of(&name.revision, commit)
    }

    /// Repeats a request about `file` while waiting may mend its fault.
    fn patiently<T>(&self, file: &str, request: impl Fn() -> Result<T, Fault>) -> Result<T, Fault> {
        let mut backoff = Backoff::default();
        loop {
            match request() {
                Ok(answer) => return Ok(answer),
                Err(fault) => backoff.wait(&self.label(file), fault)?,
            }
        }
    }

    fn label(&self, file: &str) -> String {
        format!("{file} of {}", self.name.id)
    }

    fn lacks(&self, file: &str) -> anyhow::Error {
        bad_input!("{} on the hub has no file {file}", self.name.id)
    }

    fn not_found(&self) -> anyhow::Error {
        let what = if self.name.kind == Kind::Model { "neither a folder nor a model" } else { "not a data set" };
        bad_input!("{} is {what} on the hub: check the name, and HF_TOKEN if it is private", self.name.id)
    }

    fn not_cached(&self, file: &str) -> anyhow::Error {
        let Name { id, revision, .. } = &self.name;
        anyhow!("{file} of {id}@{revision} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set")
    }

    /// Explains why the hub would not describe `file`.
    fn refusal(&self, file: &str, fault: Fault) -> anyhow::Error {
        let Fault::Status(status) = &fault else { return self.failure(file, fault) };
        let Name { id, revision, .. } = &self.name;
        let has_token = self.client.as_ref().is_some_and(Client::has_token);
        match (status.error.as_deref(), status.code) {
            (Some("RevisionNotFound"), _) if revision == PARQUET_COPY => bad_input!(
                "the hub has no Parquet copy of {id}, as with a private or a very new data set. Name its files, as in \
                 {DATASET_PREFIX}{id}/data/train-*.parquet"
            ),
            (Some("RevisionNotFound"), _) => bad_input!("{id} has no revision {revision}"),
            (Some("GatedRepo"), _) if has_token => bad_input!(
                "{id} is gated, and the token has no access: accept its terms on its hub page, \
                 and let the token read gated repositories; {fault}"
            ),
            (Some("GatedRepo"), _) => {
                bad_input!("{id} is gated: accept its terms on its hub page, then set HF_TOKEN to that account's token")
            }
            (Some("RepoNotFound"), _) => self.not_found(),
            // Without a token, the hub does not tell a private repository from none.
            (_, 401) if !has_token => self.not_found(),
            (_, 401 | 403) if has_token => {
                bad_input!("the token (HF_TOKEN, or the one that `hf auth login` saved) cannot read {id}: {fault}")
            }
            _ => self.failure(file, fault),
        }
    }

    fn failure(&self, file: &str, fault: Fault) -> anyhow::Error {
        let advice = match fault {
            Fault::Cache(_) => format!("check {}, or set HF_HOME", self.cache.folder.display()),
            Fault::Status(Status { code: 429 | 500.., .. }) => "try again later".to_owned(),
            _ => "check the network and HF_ENDPOINT".to_owned(),
        };
        anyhow!("cannot get {}: {fault}; {advice}", self.label(file))
    }
}

/// Mirrors may leave out the hub's error code.
fn is_absence(status: &Status) -> bool {
    status.code == 404 && matches!(status.error.as_deref(), Some("EntryNotFound") | None)
}

impl Snapshot<'_> {
    pub fn has_cached(&self, file: &str) -> bool {
        self.repository.cache.file(self.commit, file).is_file()
    }

    /// The names of all the commit's files, sorted.
    pub fn listing(&self) -> Result<Vec<String>> {
        let Self { repository, commit, client } = *self;
        if let Some(files) = repository.cache.listing(commit) {
            return Ok(files);
        }
        let client = client.ok_or_else(|| repository.not_cached(LISTING))?;
        let files = repository.patiently(LISTING, || api::files(client, &repository.name, commit));
        let files = files.map_err(|fault| repository.refusal(LISTING, fault))?;
        // A cache that cannot be written only costs the same question next time.
        repository.cache.set_listing(commit, &files).ok();
        Ok(files)
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lacks(file))
    }

    /// The cached file, or else the hub's, of which only what is read gets sent.
    pub fn open_in_place(&self, file: &str) -> Result<Box<dyn Seekable>> {
        let Self { repository, commit, client } = *self;
        if self.has_cached(file) {
            return open_on_disk(&repository.cache.file(commit, file));
        }
        let client = client.ok_or_else(|| repository.not_cached(file))?;
        let url_path = repository.name.url_path(commit, file);
        let size = match repository.patiently(file, || client.metadata(&url_path)) {
            Ok(Metadata { size: Some(size), .. }) => size,
            Ok(_) => return Err(repository.failure(file, Fault::Protocol("it gives no size".to_owned()))),
            Err(Fault::Status(status)) if is_absence(&status) => return Err(self.lacks(file)),
            Err(fault) => return Err(repository.refusal(file, fault)),
        };
        Ok(Box::new(RemoteFile { client: client.clone(), url_path, label: repository.label(file), size, position: 0 }))
    }

    pub fn lacks(&self, file: &str) -> anyhow::Error {
        self.repository.lacks(file)
    }

    /// `None` only if the hub has said that the commit has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { repository, commit, client } = *self;
        let cache = &repository.cache;
        if self.has_cached(file) {
            return Ok(Some(cache.file(commit, file)));
        }
        if cache.is_absent(commit, file, Absence::Certain)
            || (client.is_none() && cache.is_absent(commit, file, Absence::NotServed))
        {
            return Ok(None);
        }
        let client = client.ok_or_else(|| repository.not_cached(file))?;
        let (url_path, label) = (&repository.name.url_path(commit, file), &repository.label(file));
        let metadata = match repository.patiently(file, || client.metadata(url_path)) {
            Ok(metadata) => metadata,
            Err(Fault::Status(status)) if is_absence(&status) => {
                let absence = if status.error.is_some() { Absence::Certain } else { Absence::NotServed };
                // A cache that cannot be written only costs the same question next time.
                cache.mark_absent(commit, file, absence).ok();
                return Ok(None);
            }
            Err(fault) => return Err(repository.refusal(file, fault)),
        };
        Download { client, url_path, metadata: &metadata, label }
            .store_in(cache)
            .and_then(|()| Ok(cache.link(commit, file, &metadata.etag)?))
            .map_err(|fault| repository.failure(file, fault))?;
        Ok(Some(cache.file(commit, file)))
    }

    /// Gets those of `files` that exist. `hf download` does not record which do not, so offline that is assumed.
    pub fn find_optional(&self, files: &[&str]) -> Result<()> {
        let mut unknown = Vec::new();
        for &file in files {
            match self.find(file) {
                Ok(_) => {}
                Err(_) if self.repository.client.is_none() => unknown.push(file),
                Err(error) => return Err(anyhow!("{error}. HF_HUB_OFFLINE=1 goes on without this file")),
            }
        }
        if !unknown.is_empty() {
            let (id, files) = (&self.repository.name.id, unknown.join(" or "));
            console::warn(format!("HF_HUB_OFFLINE is set, so {id} is taken to have no {files}, which the cache lacks"));
        }
        Ok(())
    }
}

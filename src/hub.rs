//! Models and data files from the Hugging Face hub, through the cache that Python's `huggingface_hub` keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFResult};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde::Deserialize;

use crate::console;
use crate::error::bad_input;

pub const DATASET_PREFIX: &str = "hf://datasets/";
const OPTIONAL_MODEL_FILES: [&str; 4] =
    ["tokenizer_config.json", "generation_config.json", "special_tokens_map.json", "chat_template.jinja"];
/// Smaller files arrive too fast to be worth a line on the screen.
const ANNOUNCED_BYTES: u64 = 1 << 20;

pub struct Fetched {
    pub path: PathBuf,
    /// The hub's commit; `None` for a local folder.
    pub revision: Option<String>,
}

/// `name` is a folder, or a hub id with an optional `@REVISION`.
pub fn model_folder(name: &str) -> Result<Fetched> {
    if Path::new(name).is_dir() {
        return Ok(Fetched { path: name.into(), revision: None });
    }
    if Path::new(name).exists() {
        return Err(bad_input!("the model {name} is a file; name the folder that holds config.json"));
    }
    let mut repository = Repository::open(Kind::Model, name)?
        .ok_or_else(|| bad_input!("the model {name} is neither a folder nor a hub id such as Qwen/Qwen3-0.6B"))?;

    let config = repository.pin("config.json")?;
    repository.require("tokenizer.json")?;
    // The weights come last, so a cache that holds them is not missing a template that an interrupted run left out.
    for file in OPTIONAL_MODEL_FILES {
        repository.find(file)?;
    }
    if repository.find("model.safetensors")?.is_none() {
        let index = repository.find("model.safetensors.index.json")?;
        for shard in shards(&index.ok_or_else(|| repository.lacks("model.safetensors"))?)? {
            repository.require(&shard)?;
        }
    }
    Ok(Fetched { path: config.with_file_name(""), revision: Some(repository.revision) })
}

/// `url` is `hf://datasets/OWNER/NAME/FILE`, with an optional `@REVISION` after the name.
pub fn dataset_file(url: &str) -> Result<Fetched> {
    let malformed = || bad_input!("{url} does not have the form {DATASET_PREFIX}OWNER/NAME/FILE");
    let rest = url.strip_prefix(DATASET_PREFIX).ok_or_else(malformed)?;
    let (slash, _) = rest.match_indices('/').nth(1).ok_or_else(malformed)?;
    let (id, file) = (&rest[..slash], &rest[slash + 1..]);
    if !stays_inside(file) {
        return Err(malformed());
    }
    let mut repository = Repository::open(Kind::Dataset, id)?.ok_or_else(malformed)?;
    Ok(Fetched { path: repository.pin(file)?, revision: Some(repository.revision) })
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = fs::read(index).with_context(|| format!("cannot read {}", index.display()))?;
    let parsed: Index = serde_json::from_slice(&text).map_err(|error| bad_input!("{}: {error}", index.display()))?;
    match parsed.weight_map.values().find(|shard| !stays_inside(shard)) {
        Some(shard) => Err(bad_input!("{} names {shard:?}, which is outside the repository", index.display())),
        None => Ok(parsed.weight_map.into_values().collect()),
    }
}

fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Dataset,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Cache,
    Hub,
    /// hf-hub keeps the old commit when the file that it checks is unchanged, whatever became of the other files.
    HubAfresh,
}

#[derive(Clone)]
struct Repository {
    client: HFClientSync,
    kind: Kind,
    id: String,
    revision: String,
    /// Why only the cache is used.
    offline: Option<String>,
}

impl Repository {
    /// `None` if `name` is no hub id.
    fn open(kind: Kind, name: &str) -> Result<Option<Self>> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let legal = |letter: char| letter.is_ascii_alphanumeric() || "-_./".contains(letter);
        if id.matches('/').count() != 1 || !id.chars().all(legal) || !stays_inside(id) || !stays_inside(revision) {
            return Ok(None);
        }
        let client = HFClient::builder().retry_max_attempts(3).build_sync().map_err(|error| match error {
            HFError::Url(_) => bad_input!("HF_ENDPOINT is not a URL: {error}"),
            _ => anyhow!(error).context("cannot start the hub's client"),
        })?;
        let offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on"))
            .then(|| "HF_HUB_OFFLINE is set".to_owned());
        Ok(Some(Self { client, kind, id: id.to_owned(), revision: revision.to_owned(), offline }))
    }

    /// Gets the first file, and holds all later ones to its commit.
    fn pin(&mut self, file: &str) -> Result<PathBuf> {
        let online = if self.kind == Kind::Model { Source::HubAfresh } else { Source::Hub };
        let path = self.fetch(file, online)?.ok_or_else(|| self.lacks(file))?;
        let snapshot = path.ancestors().nth(file.split('/').count()).and_then(Path::file_name);
        self.revision = snapshot.context("the hub's cache has an unknown layout")?.to_string_lossy().into_owned();
        Ok(path)
    }

    fn require(&mut self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lacks(file))
    }

    /// A commit never changes, so what the cache knows of it is final.
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>> {
        match self.download(file, Source::Cache, None) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(_) => self.fetch(file, Source::Hub),
        }
    }

    fn fetch(&mut self, file: &str, source: Source) -> Result<Option<PathBuf>> {
        if self.offline.is_none() {
            let id = &self.id;
            match self.download_watched(file, source) {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { context, .. }) => {
                    return match context.and_then(|context| context.error_code).as_deref() {
                        Some("RepoNotFound") => Err(self.not_found()),
                        Some("RevisionNotFound") => Err(bad_input!("{id} has no revision {}", self.revision)),
                        _ => Ok(None),
                    };
                }
                Err(HFError::AuthRequired { context } | HFError::Forbidden { context }) => {
                    if let Ok(path) = self.download(file, Source::Cache, None) {
                        self.offline = Some("the hub refuses access; check HF_TOKEN".to_owned());
                        return Ok(Some(path));
                    }
                    return Err(match context.error_code.as_deref() {
                        Some("GatedRepo") => bad_input!(
                            "{id} is gated: accept its terms on its hub page, then set HF_TOKEN to that account's token"
                        ),
                        _ => self.not_found(),
                    });
                }
                Err(HFError::Io(error)) => self.offline = Some(format!("the cache cannot be written ({error})")),
                Err(error) => {
                    let cause = anyhow!(error).root_cause().to_string();
                    self.offline = Some(format!("the hub is unreachable ({cause}); check the network and HF_ENDPOINT"));
                }
            }
        }
        Ok(self.download(file, Source::Cache, None).ok())
    }

    fn not_found(&self) -> anyhow::Error {
        let what = if self.kind == Kind::Model { "neither a folder nor a model" } else { "not a data set" };
        bad_input!("{} is {what} on the hub: check the name, and HF_TOKEN if it is private", self.id)
    }

    fn lacks(&self, file: &str) -> anyhow::Error {
        match &self.offline {
            Some(reason) => anyhow!("{file} of {} is not in the Hugging Face cache, and {reason}", self.id),
            None => bad_input!("{} on the hub has no file {file}", self.id),
        }
    }

    fn download(&self, file: &str, source: Source, progress: Option<Progress>) -> HFResult<PathBuf> {
        let (owner, name) = hf_hub::split_id(&self.id);
        // The two kinds of repository are different types with no common trait.
        macro_rules! download_from {
            ($repository:expr) => {
                $repository
                    .download_file()
                    .filename(file)
                    .revision(&self.revision)
                    .local_files_only(source == Source::Cache)
                    .force_download(source == Source::HubAfresh)
                    .maybe_progress(progress)
                    .send()
            };
        }
        match self.kind {
            Kind::Model => download_from!(self.client.model(owner, name)),
            Kind::Dataset => download_from!(self.client.dataset(owner, name)),
        }
    }

    /// Shows progress, and gives up on a hub that has gone silent: hf-hub itself would wait for ever.
    fn download_watched(&self, file: &str, source: Source) -> HFResult<PathBuf> {
        let (sender, events) = mpsc::channel();
        let (repository, wanted) = (self.clone(), file.to_owned());
        thread::spawn(move || {
            let result = repository.download(&wanted, source, Some(Progress::new(Forward(sender.clone()))));
            sender.send(Event::Done(result)).ok();
        });

        let mut patience = seconds_from_env("HF_HUB_ETAG_TIMEOUT", 20);
        let (mut bar, mut announced) = (ProgressBar::hidden(), 0);
        let result = loop {
            match events.recv_timeout(patience) {
                Ok(Event::Started(bytes)) => {
                    announced = bytes;
                    patience = seconds_from_env("HF_HUB_DOWNLOAD_TIMEOUT", 120);
                    if bytes >= ANNOUNCED_BYTES {
                        console::note(format!("Downloading {file} of {} ({})", self.id, HumanBytes(bytes)));
                        let style = ProgressStyle::with_template("{wide_bar} {bytes} {bytes_per_sec} {eta} left");
                        bar = ProgressBar::new(bytes).with_style(style.expect("the template is valid"));
                    }
                }
                Ok(Event::Received(bytes)) => bar.set_position(bytes),
                Ok(Event::Done(result)) => break result,
                Err(RecvTimeoutError::Timeout) => {
                    break Err(HFError::Other(format!("no answer for {} s", patience.as_secs())));
                }
                Err(RecvTimeoutError::Disconnected) => break Err(HFError::Other("the download failed".to_owned())),
            }
        };
        bar.finish_and_clear();
        result.and_then(|path| discard_unless_whole(path, announced))
    }
}

/// hf-hub stores whatever a download sends, even an error page, and would serve it from the cache ever after.
fn discard_unless_whole(path: PathBuf, announced: u64) -> HFResult<PathBuf> {
    let received = fs::metadata(&path)?.len();
    if announced == 0 || received == announced {
        return Ok(path);
    }
    fs::remove_file(fs::canonicalize(&path)?)?;
    fs::remove_file(&path).ok();
    Err(HFError::Other(format!("it sent {received} bytes for a file of {announced}")))
}

fn seconds_from_env(variable: &str, default: u64) -> Duration {
    Duration::from_secs(env::var(variable).ok().and_then(|value| value.parse().ok()).unwrap_or(default))
}

enum Event {
    Started(u64),
    Received(u64),
    Done(HFResult<PathBuf>),
}

struct Forward(mpsc::Sender<Event>);

impl ProgressHandler for Forward {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let event = match event {
            DownloadEvent::Start { total_bytes, .. } => Event::Started(*total_bytes),
            DownloadEvent::Progress { files } => Event::Received(files.iter().map(|file| file.bytes_completed).sum()),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => Event::Received(*bytes_completed),
            DownloadEvent::Complete => return,
        };
        self.0.send(event).ok();
    }
}

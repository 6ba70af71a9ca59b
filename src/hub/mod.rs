//! Models and data files from the Hugging Face hub, through the cache that Python's `huggingface_hub` keeps.

mod api;
mod cache;
mod dataset;
mod download;
mod environment;
mod http;
mod in_place;
mod name;
mod repository;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::error::bad_input;
use crate::model::ADAPTER_CONFIG;
pub use dataset::DatasetUrl;
use in_place::{Seekable, open_on_disk};
pub use name::{DATASET_PREFIX, at_commit, split_commit, split_revision};
use name::{Name, stays_inside};
use repository::{Probe, Repository, Snapshot};

const OPTIONAL_MODEL_FILES: [&str; 3] = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"];
/// Training never reads these, but without them an export could not be shown an image.
const VISION_FILES: [&str; 3] = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

pub struct Fetched {
    pub path: PathBuf,
    /// The hub's commit; `None` for a local folder.
    pub revision: Option<String>,
}

/// `name` is a folder, or a hub id with an optional `@REVISION`. A cached commit needs no network.
pub fn model_folder(name: &str) -> Result<Fetched> {
    fetch_model(name, |repository| repository.fetch(Probe::File("config.json"), model_files))
}

/// Only the config and the tokenizer are sure to be there.
pub fn model_folder_without_weights(name: &str) -> Result<Fetched> {
    fetch_model(name, |repository| repository.for_a_part().fetch(Probe::File("config.json"), small_files))
}

/// `name` is a file, or `OWNER/NAME/FILE` with an optional `@REVISION` after the name. `parts_of` lists the files
/// that belong with it.
pub fn model_file(name: &str, parts_of: fn(&str) -> Vec<String>) -> Result<Fetched> {
    if Path::new(name).is_file() {
        return Ok(Fetched { path: name.into(), revision: None });
    }
    let (repository, file) = parse_model_file(name)?;
    let gather = |snapshot: &Snapshot| {
        for part in parts_of(file) {
            snapshot.require(&part)?;
        }
        snapshot.require(file)
    };
    let (path, commit) = Repository::open(repository)?.fetch(Probe::File(file), gather)?;
    Ok(Fetched { path, revision: Some(commit) })
}

/// A file, with what messages call it.
pub type NamedFile = (String, Box<dyn Seekable>);

/// The files of `model_file` and their commit, with no download: what the cache lacks is read from the hub.
pub fn model_file_in_place(name: &str, parts_of: fn(&str) -> Vec<String>) -> Result<(Vec<NamedFile>, Option<String>)> {
    let names = parts_of(name).into_iter();
    if Path::new(name).is_file() {
        let files = names.map(|name| open_on_disk(name.as_ref()).map(|file| (name, file)));
        return Ok((files.collect::<Result<_>>()?, None));
    }
    let (repository, file) = parse_model_file(name)?;
    let gather = |snapshot: &Snapshot| parts_of(file).iter().map(|part| snapshot.open_in_place(part)).collect();
    let (files, commit): (Vec<_>, _) = Repository::open(repository)?.for_a_part().fetch(Probe::File(file), gather)?;
    Ok((names.zip(files).collect(), Some(commit)))
}

fn parse_model_file(name: &str) -> Result<(Name, &str)> {
    Name::of_model_file(name).ok_or_else(|| {
        bad_input!("there is no file {name}; one on the hub is named as in Qwen/Qwen3-0.6B-GGUF/Qwen3-0.6B-Q8_0.gguf")
    })
}

fn fetch_model(name: &str, fetch: impl FnOnce(Repository) -> Result<(PathBuf, String)>) -> Result<Fetched> {
    if Path::new(name).is_dir() {
        return Ok(Fetched { path: name.into(), revision: None });
    }
    if Path::new(name).exists() {
        return Err(bad_input!("the model {name} is a file; name the folder that holds config.json, or a GGUF"));
    }
    let name = Name::of_model(name)
        .ok_or_else(|| bad_input!("the model {name} is neither a folder nor a hub id such as Qwen/Qwen3-0.6B"))?;
    let (path, commit) = fetch(Repository::open(name)?)?;
    Ok(Fetched { path, revision: Some(commit) })
}

fn small_files(snapshot: &Snapshot) -> Result<PathBuf> {
    let config = snapshot.require("config.json")?;
    snapshot.require("tokenizer.json")?;
    // Nearly every model has this file, so even offline its absence from the cache is not taken on trust.
    snapshot.find("tokenizer_config.json")?;
    snapshot.find_optional(&OPTIONAL_MODEL_FILES)?;
    if fs::read_to_string(&config).is_ok_and(|text| text.contains("\"vision_config\"")) {
        snapshot.find_optional(&VISION_FILES)?;
    }
    Ok(config.with_file_name(""))
}

fn model_files(snapshot: &Snapshot) -> Result<PathBuf> {
    let folder = small_files(snapshot)?;
    // It only earns a warning, so a hub that cannot tell is no reason to stop.
    snapshot.find(ADAPTER_CONFIG).ok();
    if snapshot.has_cached(WEIGHTS_INDEX) || snapshot.find(WEIGHTS)?.is_none() {
        let index = snapshot.find(WEIGHTS_INDEX)?.ok_or_else(|| snapshot.lacks(WEIGHTS))?;
        for shard in shards(&index)? {
            snapshot.require(&shard)?;
        }
    }
    Ok(folder)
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

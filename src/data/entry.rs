//! Finds the files of one entry of `data.train` or `data.eval`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::file::{self, BUILTIN_PREFIX};
use super::settings::{DataSettings, Split};
use super::{pattern, splits};
use crate::error::bad_input;
use crate::hub::{self, DatasetUrl};

/// Whether `entry` is a path on disk, and so relative to the recipe.
pub fn is_local(entry: &str) -> bool {
    !entry.starts_with(BUILTIN_PREFIX) && !entry.contains("://")
}

/// Whether `entry` is a data set on the hub as `load_dataset` names it, with configs and splits.
pub fn has_splits(entry: &str) -> bool {
    DatasetUrl::parse(entry).is_ok_and(|url| url.path.is_empty())
}

#[derive(Default)]
pub struct Found {
    /// What messages call each file, and where it is. Never empty.
    pub files: Vec<(String, PathBuf)>,
    /// The hub's commit, for files from there.
    pub revision: Option<String>,
    pub warnings: Vec<String>,
}

pub fn find(entry: &str, settings: &DataSettings, split: Split) -> Result<Found> {
    let mut found = if entry.contains("://") { on_the_hub(entry, settings, split)? } else { on_disk(entry)? };
    let has_name = |start: &str| found.files.iter().any(|(name, _)| file_name(name).starts_with(start));
    if has_name("train") && (has_name("test") || has_name("val")) {
        found.warnings.push(format!("{entry} has files of several splits, and all are read. A pattern picks one"));
    }
    Ok(found)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn on_disk(entry: &str) -> Result<Found> {
    let path = Path::new(entry);
    let unreadable = |error: std::io::Error| bad_input!("{entry}: {error}");
    let paths = if path.is_dir() {
        file::refuse_saved_dataset(path)?;
        let names = pattern::names_in(path).map_err(unreadable)?;
        let files = names.iter().map(String::as_str).filter(|name| !path.join(name).is_dir());
        in_folder(entry, files)?.into_iter().map(|name| path.join(name)).collect()
    } else if entry.contains('*') && !path.exists() {
        pattern::on_disk(entry).map_err(unreadable)?
    } else {
        vec![path.to_owned()]
    };
    if paths.is_empty() {
        return Err(bad_input!("the pattern {entry} matches no file"));
    }
    Ok(Found { files: paths.into_iter().map(|path| (path.display().to_string(), path)).collect(), ..Found::default() })
}

/// The data among the `files` directly in a folder. Packed files count, so that no shard is passed over in silence.
fn in_folder<'a>(entry: &str, files: impl Iterator<Item = &'a str>) -> Result<Vec<&'a str>> {
    let data: Vec<_> = files.filter(|path| file::is_data(file_name(path))).collect();
    if data.is_empty() {
        let below = format!("{}/**/*.parquet", entry.trim_end_matches('/'));
        return Err(bad_input!(
            "the folder {entry} holds no {}. A pattern reaches further, as in {below}",
            file::KINDS
        ));
    }
    Ok(data)
}

fn on_the_hub(entry: &str, settings: &DataSettings, split: Split) -> Result<Found> {
    let url = DatasetUrl::parse(entry)?;
    let (id, path) = (url.id().to_owned(), url.path);
    let named = |file: &str| format!("{}{id}/{file}", hub::DATASET_PREFIX);
    if !path.contains('*') && file::is_readable(path) {
        let fetched = url.fetch_file()?;
        return Ok(Found { files: vec![(entry.into(), fetched.path)], revision: fetched.revision, ..Found::default() });
    }
    let (files, commit) = url.fetch_files(|listing| {
        let chosen = match path {
            "" => splits::files(listing, settings, split).map_err(|fault| bad_input!("{entry}: {fault}"))?,
            _ => among(entry, path, listing)?,
        };
        // Before any is downloaded.
        chosen.iter().try_for_each(|file| file::check_name(&named(file)))?;
        Ok(chosen)
    })?;
    let is_partial = path.is_empty() && files.iter().any(|(file, _)| splits::is_partial(file));
    let warning = is_partial.then(|| format!("{entry}: the hub's Parquet copy has only the first part of this split"));
    let files = files.into_iter().map(|(file, path)| (named(&file), path)).collect();
    Ok(Found { files, revision: Some(commit), warnings: Vec::from_iter(warning) })
}

/// The files of a repository that `path`, a pattern or a folder, means.
fn among<'a>(entry: &str, path: &str, listing: &'a [String]) -> Result<Vec<&'a str>> {
    let matching = |pattern: &str| -> Vec<_> {
        listing.iter().map(String::as_str).filter(|file| pattern::matches(pattern, file)).collect()
    };
    let files = matching(path);
    if !files.is_empty() {
        Ok(files)
    } else if !path.contains('*') && !matching(&format!("{path}/**")).is_empty() {
        in_folder(entry, matching(&format!("{path}/*")).into_iter())
    } else {
        let data = listing.iter().map(String::as_str).filter(|file| file::is_data(file_name(file)));
        Err(bad_input!("{entry} matches no file. The data set's files are {}", splits::list(data)))
    }
}

/// What `source/NAME` calls each entry: the shortest end of its path that tells it from the others.
pub fn short_names(entries: &[String]) -> Vec<String> {
    let paths: Vec<_> = entries.iter().map(|entry| telling_parts(entry)).collect();
    let ends = |length: usize| paths.iter().map(move |parts| parts[parts.len().saturating_sub(length)..].join("/"));
    let distinct = |length| ends(length).collect::<HashSet<_>>().len();
    let longest = paths.iter().map(Vec::len).max().unwrap_or(0);
    ends((1..longest).find(|&length| distinct(length) == distinct(longest)).unwrap_or(longest)).collect()
}

/// Without a revision, which a resumed run sets, an extension, or wildcards.
fn telling_parts(entry: &str) -> Vec<String> {
    if let Some(name) = entry.strip_prefix(BUILTIN_PREFIX) {
        return vec![name.to_owned()];
    }
    let path = DatasetUrl::parse(entry).map_or(entry.to_owned(), |url| format!("{}/{}", url.id(), url.path));
    let stem = path.rsplit_once('.').filter(|_| file::is_readable(&path)).map_or(&*path, |(stem, _)| stem);
    let parts = stem.split('/').map(|part| part.replace('*', "").trim_matches(['-', '_', '.']).to_owned());
    parts.filter(|part| !part.is_empty()).collect()
}

#[test]
fn entries_are_named_by_what_tells_them_apart() {
    let names = |entries: &[&str]| short_names(&Vec::from_iter(entries.iter().map(ToString::to_string)));
    let mixed = ["/d/easy.jsonl", "/d/hard/*.csv", "/d/v1.5", "builtin:sums/train", "hf://datasets/o/n@abc"];
    assert_eq!(names(&mixed), ["easy", "hard", "v1.5", "sums/train", "n"]);
    assert_eq!(names(&["/d/a/train.csv", "hf://datasets/o/b@v2/train-*.parquet"]), ["a/train", "b/train"]);
}

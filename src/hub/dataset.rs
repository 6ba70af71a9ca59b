//! A data set's files: one by its name, or those that are chosen from the list of them all.

use std::path::PathBuf;

use anyhow::Result;

use super::Fetched;
use super::name::{DATASET_PREFIX, Name, PARQUET_COPY};
use super::repository::{Probe, Repository};
use crate::error::bad_input;

/// `hf://datasets/OWNER/NAME`, with an optional `@REVISION` and `/PATH`.
pub struct DatasetUrl<'url> {
    name: Name,
    /// Empty for the data set as a whole.
    pub path: &'url str,
}

impl<'url> DatasetUrl<'url> {
    pub fn parse(url: &'url str) -> Result<Self> {
        let (mut name, path) = Name::of_dataset(url).ok_or_else(|| {
            bad_input!("{url} does not have the form {DATASET_PREFIX}OWNER/NAME or {DATASET_PREFIX}OWNER/NAME/FILE")
        })?;
        if path.is_empty() && name.revision == "main" {
            name.revision = PARQUET_COPY.into();
        }
        Ok(Self { name, path })
    }

    /// `OWNER/NAME`.
    pub fn id(&self) -> &str {
        &self.name.id
    }

    pub fn fetch_file(self) -> Result<Fetched> {
        let repository = Repository::open(self.name)?;
        let (path, commit) = repository.fetch(Probe::File(self.path), |snapshot| snapshot.require(self.path))?;
        Ok(Fetched { path, revision: Some(commit) })
    }

    /// The files that `choose` takes from the sorted list of them all, each with its place on disk; and their commit.
    pub fn fetch_files(
        self,
        choose: impl Fn(&[String]) -> Result<Vec<&str>>,
    ) -> Result<(Vec<(String, PathBuf)>, String)> {
        Repository::open(self.name)?.fetch(Probe::Listing, |snapshot| {
            let listing = snapshot.listing()?;
            choose(&listing)?.into_iter().map(|file| Ok((file.to_owned(), snapshot.require(file)?))).collect()
        })
    }
}

//! The rows of all the files of `data.train`, or of `data.eval`.

use anyhow::Result;

use super::one_or_many::OneOrMany;
use super::row::{Format, HeaderFit, Row};
use super::settings::{DataSettings, Split};
use super::{entry, file};
use crate::error::bad_input;

pub struct Collection {
    /// What messages call it.
    pub name: String,
    /// Never empty, and in the order of the entries.
    pub files: Vec<DataFile>,
    /// The hub's commit, for each entry from there.
    pub revisions: OneOrMany<Option<String>>,
    pub warnings: Vec<String>,
}

pub struct DataFile {
    pub name: String,
    /// Which entry of the list it belongs to.
    pub entry: usize,
    /// That entry's short name, if there are several.
    pub source: Option<String>,
    /// Never empty.
    pub rows: Vec<Row>,
    pub format: Format,
    first_number: usize,
}

impl Collection {
    pub fn read(settings: &DataSettings, split: Split, header_fit: HeaderFit<'_>) -> Result<Self> {
        let entries = settings.entries(split);
        let (mut files, mut revisions, mut warnings) = (Vec::<DataFile>::new(), Vec::new(), Vec::new());
        for (entry, (text, short_name)) in entries.iter().zip(entry::short_names(&entries)).enumerate() {
            let found = entry::find(text, settings, split)?;
            for (name, path) in found.files {
                let (rows, format) = file::read(&name, &path, header_fit)?;
                let first_number = files.last().map_or(1, |last| last.first_number + last.rows.len());
                let source = (entries.len() > 1).then(|| short_name.clone());
                // Programs that write shards leave some empty.
                if !rows.is_empty() {
                    files.push(DataFile { name, entry, source, rows, format, first_number });
                }
            }
            if files.last().is_none_or(|last| last.entry != entry) {
                return Err(bad_input!("{text}: it has no rows"));
            }
            revisions.push(found.revision);
            warnings.extend(found.warnings);
        }
        Ok(Self { name: entries.join(", "), files, revisions: revisions.into(), warnings })
    }

    pub fn rows(&self) -> usize {
        self.files.iter().map(|file| file.rows.len()).sum()
    }
}

impl DataFile {
    /// Numbers count from 1, and on through all the files.
    pub fn numbered(&self) -> impl Iterator<Item = (usize, &Row)> {
        (self.first_number..).zip(&self.rows)
    }
}

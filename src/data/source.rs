//! Finds a data file and reads its rows, by the format that its name gives.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::row::{Format, HeaderFit, Row};
use super::{json, parquet, table};
use crate::error::bad_input;
use crate::hub;

const BUILTIN: [(&str, &str); 2] = [
    ("builtin:sums/train", include_str!("../../data/sums/train.jsonl")),
    ("builtin:sums/test", include_str!("../../data/sums/test.jsonl")),
];

/// Whether `source` is a path on disk, and so relative to the recipe.
pub fn is_local(source: &str) -> bool {
    !source.starts_with("builtin:") && !source.contains("://")
}

pub struct DataFile {
    pub name: String,
    /// Never empty.
    pub rows: Vec<Row>,
    pub format: Format,
    /// The hub's commit, for a file from there.
    pub revision: Option<String>,
}

pub fn read(source: &str, header_fit: HeaderFit<'_>) -> Result<DataFile> {
    let ((mut rows, format), revision) = read_rows(source, header_fit)?;
    rows.retain(|row| !row.cells.is_blank());
    if rows.is_empty() {
        return Err(bad_input!("{source}: the file has no rows"));
    }
    Ok(DataFile { name: source.to_owned(), rows, format, revision })
}

fn read_rows(source: &str, header_fit: HeaderFit<'_>) -> Result<((Vec<Row>, Format), Option<String>)> {
    let named = |fault: String| bad_input!("{source}: {fault}");
    let from_json = |text: &str| json::rows(text, header_fit).map(|rows| (rows, Format::Json));
    if source.starts_with("builtin:") {
        let (_, text) = BUILTIN
            .iter()
            .find(|(name, _)| *name == source)
            .ok_or_else(|| named(format!("the built-in data are {} and {}", BUILTIN[0].0, BUILTIN[1].0)))?;
        return Ok((from_json(text).map_err(named)?, None));
    }
    let extension = Path::new(source).extension().unwrap_or_default().to_ascii_lowercase();
    let mut revision = None;
    let mut path = || -> Result<PathBuf> {
        if is_local(source) {
            return Ok(source.into());
        }
        let fetched = hub::dataset_file(source)?;
        revision = fetched.revision;
        Ok(fetched.path)
    };
    let rows = match extension.to_str() {
        Some("jsonl" | "ndjson" | "json") => read_text(&path()?).and_then(|text| from_json(&text)),
        Some("csv" | "tsv" | "txt") => read_text(&path()?).and_then(|text| table::rows(&text, header_fit)),
        Some("parquet") => parquet::rows(&path()?).map(|rows| (rows, Format::Parquet)),
        other => Err(unknown_format(Path::new(source), other.unwrap_or_default())),
    };
    Ok((rows.map_err(named)?, revision))
}

fn unknown_format(path: &Path, extension: &str) -> String {
    let saved_by_datasets = ["state.json", "dataset_dict.json"].iter().any(|file| path.join(file).exists());
    let cure = match extension {
        _ if saved_by_datasets => {
            ". Convert a split with datasets.load_from_disk(ITS_FOLDER).to_parquet(\"train.parquet\")"
        }
        "arrow" | "feather" | "ipc" => {
            ". Convert an Arrow file with datasets.Dataset.from_file(FILE).to_parquet(\"train.parquet\"), or, if it is \
             in the Feather form, with pandas.read_feather(FILE).to_parquet(\"train.parquet\")"
        }
        "gz" | "zst" | "bz2" | "xz" | "zip" => ". Unpack this one first",
        "xlsx" | "xls" | "ods" => ". Save the sheet as CSV in UTF-8",
        _ => "",
    };
    format!("name one file that ends in .jsonl, .json, .parquet, .csv or .tsv{cure}")
}

pub fn read_json(path: &Path) -> Result<Vec<Row>, String> {
    json::rows(&read_text(path)?, &|_| 0)
}

fn read_text(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (text, _, true) => {
            let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
            Err(format!("line {line} is not UTF-8; save the file with that encoding"))
        }
    }
}

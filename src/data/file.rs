//! Reads one file's rows, by the format that its name gives.

use std::path::Path;

use anyhow::Result;

use super::row::{Format, HeaderFit, Row};
use super::{json, parquet, table};
use crate::error::bad_input;

pub const BUILTIN_PREFIX: &str = "builtin:";
pub const KINDS: &str = "file that ends in .jsonl, .json, .parquet, .csv or .tsv";
const BUILTIN: [(&str, &str); 2] = [
    ("builtin:sums/train", include_str!("../../data/sums/train.jsonl")),
    ("builtin:sums/test", include_str!("../../data/sums/test.jsonl")),
];
/// What `datasets` writes beside the rows.
const NOTES: [&str; 3] = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json"];

enum Kind {
    Json,
    Table,
    Parquet,
}

/// The error says how to convert the file, if its format is a known one.
fn kind(name: &str) -> Result<Kind, Option<&'static str>> {
    match Path::new(name).extension().unwrap_or_default().to_ascii_lowercase().to_str().unwrap_or_default() {
        "jsonl" | "ndjson" | "json" => Ok(Kind::Json),
        "csv" | "tsv" | "txt" => Ok(Kind::Table),
        "parquet" => Ok(Kind::Parquet),
        "arrow" | "feather" | "ipc" => Err(Some(
            ". Convert an Arrow file with datasets.Dataset.from_file(FILE).to_parquet(\"train.parquet\"), or, if it is \
             in the Feather form, with pandas.read_feather(FILE).to_parquet(\"train.parquet\")",
        )),
        "gz" | "zst" | "bz2" | "xz" | "zip" => Err(Some(". Unpack this one first")),
        "xlsx" | "xls" | "ods" => Err(Some(". Save the sheet as CSV in UTF-8")),
        _ => Err(None),
    }
}

fn readable_kind(name: &str) -> Result<Kind> {
    const FROM_HUB: &str = ". A data set on the hub is hf://datasets/OWNER/NAME";
    kind(name).map_err(|cure| bad_input!("{name}: name a folder, or a {KINDS}{}", cure.unwrap_or(FROM_HUB)))
}

pub fn check_name(name: &str) -> Result<()> {
    readable_kind(name).map(drop)
}

pub fn is_readable(name: &str) -> bool {
    kind(name).is_ok()
}

/// Whether a file in a folder holds rows, to judge by its name: a text file there is more often a licence.
pub fn is_data(name: &str) -> bool {
    let is_aside = name.starts_with(['.', '_', '~']) || name.to_lowercase().ends_with(".txt") || NOTES.contains(&name);
    let unpacked = [".gz", ".zst", ".bz2", ".xz"].iter().find_map(|ending| name.strip_suffix(ending));
    !is_aside && is_readable(unpacked.unwrap_or(name))
}

pub fn refuse_saved_dataset(folder: &Path) -> Result<()> {
    if ["state.json", "dataset_dict.json"].iter().any(|file| folder.join(file).exists()) {
        return Err(bad_input!(
            "{} holds Arrow files. Convert a split with datasets.load_from_disk(ITS_FOLDER).to_parquet(\"train.parquet\")",
            folder.display()
        ));
    }
    Ok(())
}

/// The rows that are not blank. `name` is what the user calls the file at `path`.
pub fn read(name: &str, path: &Path, header_fit: HeaderFit<'_>) -> Result<(Vec<Row>, Format)> {
    let from_json = |text: &str| json::rows(text, header_fit).map(|rows| (rows, Format::Json));
    let rows = if name.starts_with(BUILTIN_PREFIX) {
        let found = BUILTIN.iter().find(|(known, _)| *known == name);
        let found = found.ok_or_else(|| format!("the built-in data are {} and {}", BUILTIN[0].0, BUILTIN[1].0));
        found.and_then(|(_, text)| from_json(text))
    } else {
        match readable_kind(name)? {
            Kind::Json => read_text(path).and_then(|text| from_json(&text)),
            Kind::Table => read_text(path).and_then(|text| table::rows(&text, header_fit)),
            Kind::Parquet => parquet::rows(path).map(|rows| (rows, Format::Parquet)),
        }
    };
    let (mut rows, format) = rows.map_err(|fault| bad_input!("{name}: {fault}"))?;
    rows.retain(|row| !row.cells.is_blank());
    Ok((rows, format))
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

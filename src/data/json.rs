//! JSON Lines and JSON arrays. The content tells which, since people save both under either extension.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::value::RawValue;

use super::cell::Cell;
use super::document;
use super::row::{HeaderFit, LineCounter, Place, Row, check_size};
use crate::console::excerpt;

pub fn rows(text: &str, header_fit: HeaderFit<'_>) -> Result<Vec<Row>, String> {
    let text = &*without_python_floats(text);
    if text.trim_start().starts_with('{')
        && let Ok(object) = serde_json::from_str(text)
        && let Some(rows) = document::rows(object, header_fit)?
    {
        return rows
            .into_iter()
            .zip(1..)
            .map(|(members, number)| row_of_members(members, Place::Row(number)))
            .collect();
    }
    let mut rows = Vec::new();
    let mut lines = LineCounter::new(text);
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    loop {
        let place = lines.at(values.byte_offset());
        let invalid = |error: serde_json::Error| {
            let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
            let near = &line[line.floor_char_boundary(error.column().saturating_sub(30))..];
            format!("not valid JSON from {place} on: {error}, near {}", excerpt(near))
        };
        let Some(value) = values.next().transpose().map_err(invalid)? else { return Ok(rows) };
        if value.get().starts_with('[') {
            for item in serde_json::from_str::<Vec<&RawValue>>(value.get()).map_err(invalid)? {
                rows.push(row(item, Place::Row(rows.len() + 1))?);
            }
        } else {
            rows.push(row(value, place)?);
        }
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become `null`, as they do from Parquet.
fn without_python_floats(text: &str) -> Cow<'_, str> {
    // Strings are matched only to be passed over.
    static STRING_OR_FLOAT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid"));
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }
    STRING_OR_FLOAT.replace_all(
        text,
        |found: &Captures<'_>| {
            if found[0].starts_with('"') { found[0].to_owned() } else { "null".to_owned() }
        },
    )
}

fn row(json: &RawValue, place: Place) -> Result<Row, String> {
    check_size(place, json.get().len())?;
    match Cell::from_json(json).map_err(|fault| format!("{place}: {fault}"))? {
        cells @ Cell::Record(_) => Ok(Row { place, cells }),
        _ => Err(format!(r#"{place} is not a JSON object such as {{"question": "...", "answer": "..."}}"#)),
    }
}

fn row_of_members(members: Vec<(String, &RawValue)>, place: Place) -> Result<Row, String> {
    check_size(place, members.iter().map(|(_, json)| json.get().len()).sum())?;
    let cells = members.into_iter().map(|(name, json)| Ok((name, Cell::from_json(json)?)));
    let cells = cells.collect::<Result<_, String>>().map_err(|fault| format!("{place}: {fault}"))?;
    Ok(Row { place, cells: Cell::Record(cells) })
}

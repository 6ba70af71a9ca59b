//! A JSON file that is one object around all its rows, as pandas' `to_json` and many published sets have it.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::cell::members;
use super::row::HeaderFit;
use crate::console::excerpt;

type Members<'json> = Vec<(String, &'json RawValue)>;

/// Each row's members. `None` if the object is itself a row.
pub fn rows<'json>(object: &'json RawValue, header_fit: HeaderFit<'_>) -> Result<Option<Vec<Members<'json>>>, String> {
    let Some(outer) = members(object).filter(|outer| !outer.is_empty()) else { return Ok(None) };
    let fit = |members: &Members<'_>| header_fit(&members.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>());
    if let Some(rows) = from_split(&outer) {
        return Ok(Some(rows));
    }
    // Notes may stand beside the columns, but not one of the wanted fields.
    let records: Members<'_> = outer.iter().filter(|(_, value)| value.get().starts_with('{')).cloned().collect();
    if !records.is_empty() && (records.len() == outer.len() || (fit(&outer) > 0 && fit(&records) == fit(&outer))) {
        let inner: Vec<_> = records.iter().filter_map(|(_, value)| members(value)).collect();
        let is_numbered = |members: &Members<'_>| members.iter().all(|(name, _)| name.parse::<i64>().is_ok());
        if inner.iter().all(is_numbered) || (fit(&records) > 1 && have_one_index(&inner)) {
            return from_columns(&records, &inner).map(Some);
        }
        // `orient="index"`, or rows by their ids.
        if is_numbered(&outer) || (inner.len() > 1 && fit(&outer) == 0 && fit(&inner[0]) > 0) {
            return Ok(Some(inner));
        }
    }
    if fit(&outer) > 0 {
        return Ok(from_lists(&outer));
    }
    let list_of_rows = |(name, value): &(String, &'json RawValue)| {
        let rows: Vec<_> = items(value)?.into_iter().map(members).collect::<Option<_>>()?;
        (name == "data" || fit(rows.first()?) > 0).then(|| (excerpt(name), rows))
    };
    let (names, mut lists): (Vec<_>, Vec<_>) = outer.iter().filter_map(list_of_rows).unzip();
    if lists.len() > 1 {
        return Err(format!("it holds several lists of rows, {}: save each as a file of its own", names.join(", ")));
    }
    Ok(lists.pop())
}

fn items(json: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(json.get()).ok()
}

fn have_one_index(columns: &[Members<'_>]) -> bool {
    columns.iter().all(|column| column.iter().map(|(label, _)| label).eq(columns[0].iter().map(|(label, _)| label)))
}

/// pandas' default: `{"question": {"0": ..., "1": ...}, "answer": {"0": ..., "1": ...}}`.
fn from_columns<'json>(outer: &Members<'_>, columns: &[Members<'json>]) -> Result<Vec<Members<'json>>, String> {
    let mut rows: Vec<Members<'_>> = Vec::new();
    let mut places = HashMap::new();
    for ((name, _), column) in outer.iter().zip(columns) {
        for (label, value) in column {
            let place = *places.entry(label).or_insert(rows.len());
            if place == rows.len() {
                rows.push(Vec::new());
            }
            if rows[place].last().is_some_and(|(last, _)| last == name) {
                return Err(format!("the column {} has two rows with the index {}", excerpt(name), excerpt(label)));
            }
            rows[place].push((name.clone(), value));
        }
    }
    Ok(rows)
}

/// `orient="split"`: `{"columns": ["question", "answer"], "data": [[..., ...], ...]}`.
fn from_split<'json>(outer: &Members<'json>) -> Option<Vec<Members<'json>>> {
    let member = |wanted| outer.iter().find(|(name, _)| name == wanted).map(|&(_, value)| value);
    let names: Vec<String> = serde_json::from_str(member("columns")?.get()).ok()?;
    let row = |values| Some(names.iter().cloned().zip(items(values).filter(|all| all.len() == names.len())?).collect());
    items(member("data")?)?.into_iter().map(row).collect()
}

/// `Dataset.to_dict`: `{"question": [...], "answer": [...]}`. A list of messages is one row's, and no column.
fn from_lists<'json>(outer: &Members<'json>) -> Option<Vec<Members<'json>>> {
    let columns: Vec<_> = outer.iter().map(|(_, value)| items(value)).collect::<Option<_>>()?;
    let names_a_speaker = |keys: Members<'_>| keys.iter().any(|(key, _)| key == "role" || key == "from");
    let is_message = |item: &&RawValue| members(item).is_some_and(names_a_speaker);
    if columns.iter().any(|column| column.len() != columns[0].len() || column.first().is_some_and(is_message)) {
        return None;
    }
    let row = |place| outer.iter().zip(&columns).map(move |((name, _), column)| (name.clone(), column[place]));
    Some((0..columns[0].len()).map(|place: usize| row(place).collect()).collect())
}

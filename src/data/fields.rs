//! Which fields of a row hold the prompt and the reference answer.

use super::cell::{Cell, alike};
use super::row::Row;
use super::settings::DataSettings;
use crate::console::excerpt;

/// Each in order of preference.
const PROMPT_NAMES: [&str; 5] = ["prompt", "question", "problem", "query", "messages"];
/// Sets of conversations often repeat the first question as `prompt`.
const CONVERSATION_NAMES: [&str; 8] =
    ["messages", "conversations", "conversation", "chat", "prompt", "question", "problem", "query"];
const ANSWER_NAMES: [&str; 8] = [
    "reward_model.ground_truth",
    "ground_truth",
    "final_answer",
    "expected_answer",
    "answer",
    "solution",
    "target",
    "label",
];
const MOST_NAMES_SHOWN: usize = 40;

pub struct Field<'settings> {
    /// The recipe key that names it.
    key: &'static str,
    names: Vec<&'settings str>,
    /// Whether the recipe named it.
    pub chosen: bool,
}

impl<'settings> Field<'settings> {
    pub fn prompt(settings: &'settings DataSettings) -> Self {
        Self::new("data.prompt_field", settings.prompt_field.as_deref(), &PROMPT_NAMES)
    }

    /// The prompt's field, where it must hold the replies too.
    pub fn conversation(settings: &'settings DataSettings) -> Self {
        Self::new("data.prompt_field", settings.prompt_field.as_deref(), &CONVERSATION_NAMES)
    }

    pub fn completion(chosen: Option<&'settings str>) -> Self {
        Self::new("sft.completion_field", chosen, &["completion"])
    }

    pub fn answer(settings: &'settings DataSettings) -> Self {
        Self::new("data.answer_field", settings.answer_field.as_deref(), &ANSWER_NAMES)
    }

    pub fn source(settings: &'settings DataSettings) -> Self {
        Self::new("data.source_field", settings.source_field.as_deref(), &["data_source"])
    }

    fn new(key: &'static str, chosen: Option<&'settings str>, usual: &[&'static str]) -> Self {
        Self { key, names: chosen.map_or_else(|| usual.to_vec(), |name| vec![name]), chosen: chosen.is_some() }
    }

    pub fn is_among(&self, columns: &[&str]) -> bool {
        columns.iter().any(|column| self.names.iter().any(|name| alike(column, name)))
    }

    /// The first of its names under which some row has a value: an empty column is never taken.
    pub fn locate(&self, rows: &[Row]) -> Result<&'settings str, String> {
        let filled =
            |name, row: &Row| row.cells.field(name).map_or(true, |cell| cell.is_some_and(|cell| !cell.is_blank()));
        self.names.iter().copied().find(|name| rows.iter().any(|row| filled(name, row))).ok_or_else(|| {
            let (names, key) = (self.names.join("`, `"), self.key);
            let wanted = if self.chosen { format!("`{names}`") } else { format!("any of `{names}`") };
            format!("no row has a value in {wanted}. {} Set {key} to the right one", list_columns(rows))
        })
    }
}

/// The answers in the field `name`: one value, or a list of accepted ones, which may be padded with empty members.
pub fn references(name: &str, cell: &Cell) -> Result<Vec<String>, String> {
    if let Some(text) = cell.as_text() {
        return Ok(vec![text.to_owned()]);
    }
    let Cell::List(members) = cell else {
        let keys: Vec<_> = cell.members().iter().take(MOST_NAMES_SHOWN).map(|(key, _)| excerpt(key)).collect();
        return Err(format!(
            "`{name}` is a record with the keys {}. Name the one that holds the answer: data.answer_field = \"{name}.KEY\"",
            keys.join(", ")
        ));
    };
    let texts = members.iter().filter(|member| !member.is_blank()).map(|member| member.as_text().map(str::to_owned));
    texts.collect::<Option<_>>().ok_or_else(|| {
        format!(
            "`{name}` is a list of accepted answers, so each member must be one string or number. Dots reach inside \
             one, as in data.answer_field = \"{name}.0.KEY\""
        )
    })
}

/// A sentence that lists the first row's columns.
pub fn list_columns(rows: &[Row]) -> String {
    fn collect(prefix: &str, record: &Cell, paths: &mut Vec<String>) {
        for (name, cell) in record.members() {
            match cell.members() {
                [] => paths.push(excerpt(&format!("{prefix}{name}"))),
                _ => collect(&format!("{prefix}{name}."), cell, paths),
            }
        }
    }
    let mut paths = Vec::new();
    collect("", &rows[0].cells, &mut paths);
    paths.truncate(MOST_NAMES_SHOWN);
    format!("The columns are {}.", paths.join(", "))
}

//! A row's reference answer.

use std::borrow::Cow;

use super::cell::Cell;
use super::load::RowRules;
use super::problem::CheckReference;
use super::row::Format;
use super::{fields, table};
use crate::console::excerpt;

/// As `Problem::answer` and `Problem::accepted`.
#[derive(Default)]
pub struct Answer {
    pub text: Option<String>,
    pub accepted: Vec<String>,
}

/// Reads the answers of one file's rows.
pub struct AnswerReader<'run> {
    pub field: &'run str,
    pub format: Format,
    pub row_rules: RowRules,
    /// Set where a reward needs a reference. Otherwise the answer may be anything, or missing.
    pub check: Option<CheckReference>,
}

impl AnswerReader<'_> {
    pub fn read(&self, row: &Cell) -> Result<Answer, String> {
        let name = self.field;
        let cell = row.field(name)?.filter(|cell| !cell.is_blank());
        let Some(check) = self.check else { return Ok(Answer { text: cell.map(text_of), accepted: Vec::new() }) };
        let cell = self.with_list_decoded(cell.ok_or_else(|| format!("it has nothing in `{name}`"))?)?;
        let is_one_value = cell.as_text().is_some();
        if self.row_rules == RowRules::Version1 && !is_one_value {
            return Err(format!("`{name}` must be one string or number"));
        }
        let references = fields::references(name, &cell)?;
        for text in &references {
            if let Format::Table { separator } = self.format {
                table::check_answer(text, separator).map_err(|fault| self.refusal(text, &fault))?;
            }
            check(text).map_err(|fault| self.refusal(text, &fault))?;
        }
        Ok(Answer { text: Some(text_of(&cell)), accepted: if is_one_value { Vec::new() } else { references } })
    }

    /// A table can hold a list of accepted answers only as text.
    fn with_list_decoded<'row>(&self, cell: &'row Cell) -> Result<Cow<'row, Cell>, String> {
        if let (Cell::Text(text), Format::Table { .. }, RowRules::Current) = (cell, self.format, self.row_rules)
            && let Some(list) = table::python_list(text).map_err(|fault| self.refusal(text, &fault))?
        {
            return Ok(Cow::Owned(list));
        }
        Ok(Cow::Borrowed(cell))
    }

    fn refusal(&self, text: &str, fault: &str) -> String {
        format!("the {} {} {fault}", self.field, excerpt(text))
    }
}

/// A list or a record becomes JSON.
fn text_of(cell: &Cell) -> String {
    cell.as_text().map_or_else(|| cell.to_json().to_string(), str::to_owned)
}

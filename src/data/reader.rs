//! From one row to one problem.

use anyhow::Result;

use super::cell::{self, Cell};
use super::fields::{self, Field};
use super::problem::{CheckReference, Needs, Problem};
use super::row::{Row, Rows};
use super::settings::DataSettings;
use super::template::Template;
use super::{prompt, source, table};
use crate::console::excerpt;
use crate::error::bad_input;
use crate::model::{Message, Tokenizer};

/// No tokenizer averages this many bytes a token, so a longer prompt is too long without being tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;

enum PromptSource<'settings> {
    Field(&'settings str),
    Template(Box<Template>),
}

/// Makes problems of one file's rows.
pub struct RowReader<'run> {
    settings: &'run DataSettings,
    tokenizer: &'run Tokenizer,
    needs: Needs,
    prompt: PromptSource<'run>,
    answer_field: Option<&'run str>,
    source_field: Option<&'run str>,
    separator: Option<u8>,
    pub revision: Option<String>,
}

impl<'run> RowReader<'run> {
    pub fn open(
        source: &str,
        settings: &'run DataSettings,
        tokenizer: &'run Tokenizer,
        needs: Needs,
    ) -> Result<(Self, Vec<Row>)> {
        let named = |fault: String| bad_input!("{source}: {fault}");
        let template = settings.template.as_deref().map(Template::new).transpose()?;
        let (prompt, answer) = (Field::prompt(settings), Field::answer(settings));
        let header_fit = |columns: &[&str]| {
            let in_header = |field: &&String| columns.iter().any(|column| cell::alike(column, field));
            let for_prompt = match &template {
                Some(template) => template.fields.iter().filter(in_header).count(),
                None => usize::from(prompt.is_among(columns)),
            };
            for_prompt + usize::from(answer.is_among(columns))
        };
        let (Rows { mut rows, separator }, revision) = source::read(source, &header_fit)?;
        rows.retain(|row| !row.cells.is_blank());
        if rows.is_empty() {
            return Err(named("the file has no rows".to_owned()));
        }

        let prompt = match template {
            Some(template) => match template.render(&rows[0].cells) {
                Err(fault) if rows.iter().all(|row| template.render(&row.cells).is_err()) => {
                    return Err(named(format!("{fault}. {}", fields::list_columns(&rows))));
                }
                _ => PromptSource::Template(Box::new(template)),
            },
            None => PromptSource::Field(prompt.locate(&rows).map_err(named)?),
        };
        let answer_field = match answer.locate(&rows) {
            Err(fault) if needs.reference.is_some() || answer.chosen => return Err(named(fault)),
            found => found.ok(),
        };
        let source_field = Field::source(settings);
        let source_field = match source_field.locate(&rows) {
            Err(fault) if source_field.chosen => return Err(named(fault)),
            found => found.ok(),
        };
        Ok((Self { settings, tokenizer, needs, prompt, answer_field, source_field, separator, revision }, rows))
    }

    /// `None` if the prompt is too long.
    pub fn problem(&self, row: &Cell, number: usize) -> Result<Option<Problem>, String> {
        let messages = self.messages(row)?;
        let answer = self.answer_field.map_or(Ok(None), |name| row.field(name))?.filter(|cell| !cell.is_blank());
        let accepted = match self.needs.reference {
            Some(check) => self.accepted(answer, check)?,
            None => Vec::new(),
        };

        let prompt = prompt::render(messages, self.settings, self.tokenizer)?;
        if prompt.len() / MAX_BYTES_PER_TOKEN > self.settings.max_prompt_tokens {
            return Ok(None);
        }
        // A chat template writes its own start token.
        let add_special_tokens = !prompt::uses_chat(self.settings, self.tokenizer);
        let prompt_ids = self.tokenizer.encode(&prompt, add_special_tokens).map_err(|error| format!("{error:#}"))?;
        if prompt_ids.is_empty() {
            return Err("the prompt has no tokens".to_owned());
        }
        Ok((prompt_ids.len() <= self.settings.max_prompt_tokens).then(|| Problem {
            number,
            source: self.source(row),
            prompt,
            prompt_ids,
            answer: answer.map(|cell| cell.as_text().map_or_else(|| cell.to_json().to_string(), str::to_owned)),
            accepted,
            row: self.needs.row.then(|| row.to_json()),
            demonstration: Vec::new(),
        }))
    }

    /// What in the settings or in this row has no effect on its prompt.
    pub fn warnings(&self, row: &Cell) -> Vec<String> {
        let messages = self.messages(row);
        messages.map(|messages| prompt::warnings(messages, self.settings, self.tokenizer)).unwrap_or_default()
    }

    fn source(&self, row: &Cell) -> Option<String> {
        let name = row.field(self.source_field?).ok()??.as_text()?.trim();
        (!name.is_empty()).then(|| name.to_owned())
    }

    fn messages(&self, row: &Cell) -> Result<Vec<Message>, String> {
        match &self.prompt {
            PromptSource::Field(name) => {
                prompt::from_cell(row.field(name)?.ok_or_else(|| format!("it has no `{name}`"))?)
            }
            PromptSource::Template(template) => prompt::from_text(&template.render(row)?),
        }
    }

    /// Checks the reference answer, and returns its members if it is a list of accepted answers.
    fn accepted(&self, answer: Option<&Cell>, check: CheckReference) -> Result<Vec<String>, String> {
        let name = self.answer_field.unwrap_or_default();
        let cell = answer.ok_or_else(|| format!("it has nothing in `{name}`"))?;
        let references = fields::references(name, cell)?;
        for text in &references {
            self.separator
                .map_or(Ok(()), |separator| table::check_answer(text, separator))
                .and_then(|()| check(text))
                .map_err(|fault| format!("the {name} {} {fault}", excerpt(text)))?;
        }
        Ok(if cell.as_text().is_some() { Vec::new() } else { references })
    }
}

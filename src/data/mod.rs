//! From a data file to tokenized problems. Whatever is wrong with a row is found here, before the first step.

mod cell;
mod fields;
mod json;
mod order;
mod parquet;
mod prompt;
mod row;
mod settings;
mod source;
mod table;
mod template;
#[cfg(test)]
mod tests;

use anyhow::Result;
use rayon::prelude::*;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::Xxh3;

pub use cell::Cell;
pub use order::problem_index;
pub use settings::DataSettings;
pub use source::{is_local, read_json};

use crate::console::excerpt;
use crate::error::bad_input;
use crate::model::Tokenizer;
use fields::Field;
use row::{Place, Row, Rows};
use template::Template;

/// No tokenizer averages this many bytes a token, so a longer prompt is too long without being tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;
const CHUNK_ROWS: usize = 512;
const FAULTS_SHOWN: usize = 5;

pub struct Dataset {
    /// Never empty.
    pub problems: Vec<Problem>,
    /// Covers what training sees of the problems, so the same rows saved another way keep their hash.
    pub hash: String,
    /// Rows left out for `data.max_prompt_tokens`.
    pub too_long: usize,
    /// What the user should hear, such as which rows were left out.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Problem {
    /// As the model sees it, chat template included.
    pub prompt: String,
    pub prompt_ids: Vec<u32>,
    /// The reference answer as the data has it.
    pub answer: Option<String>,
    /// The whole row, kept if a `command` reward needs it.
    pub row: Option<Box<RawValue>>,
}

/// What the rewards need of each row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// A reference answer that passes this check.
    pub reference: Option<CheckReference>,
    pub row: bool,
}

/// Its error finishes a sentence that starts with the text.
pub type CheckReference = fn(&str) -> Result<(), String>;

/// `source` is a file, `hf://datasets/OWNER/NAME/FILE` or `builtin:NAME`.
pub fn load(source: &str, settings: &DataSettings, tokenizer: &Tokenizer, needs: Needs) -> Result<Dataset> {
    let (reader, rows) = RowReader::open(source, settings, tokenizer, needs)?;
    let total = rows.len();
    let (mut problems, mut faults, mut too_long) = (Vec::with_capacity(total), Vec::new(), 0);
    // The workers' heaps must keep nothing: the tokenizer allocates for every word, and slows down as they fragment.
    // So this thread copies each outcome, and leaves it to the workers to free.
    for chunk in rows.chunks(CHUNK_ROWS) {
        let outcomes: Vec<_> = chunk.par_iter().map(|row| reader.problem(&row.cells)).collect();
        for (row, outcome) in chunk.iter().zip(&outcomes) {
            match outcome {
                Ok(Some(problem)) => problems.push(problem.clone()),
                Ok(None) => too_long += 1,
                Err(fault) => faults.push((row.place, fault.clone())),
            }
        }
        outcomes.into_par_iter().for_each(drop);
    }

    let mut warnings = Vec::new();
    if !faults.is_empty() {
        let report = format!("{source}: {} of {total} rows cannot be used:{}", faults.len(), list_faults(&faults));
        if faults.len() == total {
            return Err(bad_input!("{report}"));
        }
        if !settings.skip_bad_rows {
            return Err(bad_input!("{report}\nFix them, or leave them out with data.skip_bad_rows = true"));
        }
        warnings.push(format!("{report}\nThey are left out"));
    }
    let limit = format!("data.max_prompt_tokens = {}", settings.max_prompt_tokens);
    if problems.is_empty() {
        return Err(bad_input!("{source}: every prompt is longer than {limit}"));
    }
    if too_long > 0 {
        warnings.push(format!("{source}: {too_long} of {total} prompts are longer than {limit} and are left out"));
    }
    if !prompt::uses_chat(settings, tokenizer) && (settings.system.is_some() || settings.thinking.is_some()) {
        warnings.push("without a chat template, data.system and data.thinking have no effect".to_owned());
    }
    Ok(Dataset { hash: hash(&problems), problems, too_long, warnings })
}

enum PromptSource<'settings> {
    Field(&'settings str),
    Template(Box<Template>),
}

/// Makes problems of one file's rows.
struct RowReader<'run> {
    settings: &'run DataSettings,
    tokenizer: &'run Tokenizer,
    needs: Needs,
    prompt: PromptSource<'run>,
    answer_field: Option<&'run str>,
    separator: Option<u8>,
}

impl<'run> RowReader<'run> {
    fn open(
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
        let Rows { mut rows, separator } = source::read(source, &header_fit)?;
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
        Ok((Self { settings, tokenizer, needs, prompt, answer_field, separator }, rows))
    }

    /// `None` if the prompt is too long.
    fn problem(&self, row: &Cell) -> Result<Option<Problem>, String> {
        let messages = match &self.prompt {
            PromptSource::Field(name) => {
                prompt::from_cell(row.field(name)?.ok_or_else(|| format!("it has no `{name}`"))?)
            }
            PromptSource::Template(template) => prompt::from_text(&template.render(row)?),
        }?;
        let answer = self.answer_field.map_or(Ok(None), |name| row.field(name))?.filter(|cell| !cell.is_blank());
        if let Some(check) = self.needs.reference {
            self.check_reference(answer, check)?;
        }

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
            prompt,
            prompt_ids,
            answer: answer.map(|cell| cell.as_text().map_or_else(|| cell.to_json().to_string(), str::to_owned)),
            row: self.needs.row.then(|| row.to_json()),
        }))
    }

    fn check_reference(&self, answer: Option<&Cell>, check: CheckReference) -> Result<(), String> {
        let name = self.answer_field.unwrap_or_default();
        let cell = answer.ok_or_else(|| format!("it has nothing in `{name}`"))?;
        let text = cell.as_text().ok_or_else(|| format!("`{name}` must be one string or number"))?;
        self.separator
            .map_or(Ok(()), |separator| table::check_answer(text, separator))
            .and_then(|()| check(text))
            .map_err(|fault| format!("the {name} {} {fault}", excerpt(text)))
    }
}

fn list_faults(faults: &[(Place, String)]) -> String {
    let mut list: String =
        faults.iter().take(FAULTS_SHOWN).map(|(place, fault)| format!("\n  {place}: {fault}")).collect();
    if faults.len() > FAULTS_SHOWN {
        list += &format!("\n  and {} more", faults.len() - FAULTS_SHOWN);
    }
    list
}

fn hash(problems: &[Problem]) -> String {
    let mut hasher = Xxh3::new();
    for problem in problems {
        let answer = problem.answer.as_deref().unwrap_or_default();
        let row = problem.row.as_deref().map_or("", RawValue::get);
        for part in
            [problem.prompt.as_bytes(), bytemuck::cast_slice(&problem.prompt_ids), answer.as_bytes(), row.as_bytes()]
        {
            hasher.update(&(part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
    }
    format!("{:032x}", hasher.digest128())
}

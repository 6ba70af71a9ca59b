//! From a data file to tokenized problems. Whatever is wrong with a row is found here, before the first step.

mod cell;
mod demonstration;
mod document;
mod fields;
mod json;
mod messages;
mod order;
mod parquet;
mod problem;
mod prompt;
mod reader;
mod repeats;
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
pub use demonstration::Supervision;
pub use fields::references;
pub use order::problem_index;
pub use problem::{Needs, Problem};
pub use repeats::overlap_warning;
pub use settings::DataSettings;
pub use source::{is_local, read_json};

use crate::error::bad_input;
use crate::model::Tokenizer;
use crate::sequence::Transcript;
use fields::Field;
use reader::RowReader;
use row::Place;
use template::Template;

const CHUNK_ROWS: usize = 512;
const FAULTS_SHOWN: usize = 5;

pub struct Dataset {
    /// Never empty.
    pub problems: Vec<Problem>,
    /// Covers what training sees of the problems, so the same rows saved another way keep their hash.
    pub hash: String,
    /// The hub's commit, for a file from there.
    pub revision: Option<String>,
    /// Rows left out for `data.max_prompt_tokens`.
    pub too_long: usize,
    /// What the user should hear, such as which rows were left out.
    pub warnings: Vec<String>,
}

impl Dataset {
    /// Leaves out the problems that accept several answers, if the rest have `wanted_hash`. Returns how many.
    pub fn drop_answer_lists(&mut self, wanted_hash: &str) -> usize {
        let has_one_answer = |problem: &Problem| problem.accepted.is_empty();
        let lists = self.problems.iter().filter(|problem| !has_one_answer(problem)).count();
        if lists == 0 || hash(self.problems.iter().filter(|problem| has_one_answer(problem))) != wanted_hash {
            return 0;
        }
        self.problems.retain(has_one_answer);
        self.hash = wanted_hash.to_owned();
        lists
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Eval,
}

/// All that decides what becomes of a row.
pub struct Loader<'run> {
    pub settings: &'run DataSettings,
    pub tokenizer: &'run Tokenizer,
    pub needs: Needs,
    /// Under `[sft]`, training rows become demonstrations.
    pub supervision: Option<&'run Supervision<'run>>,
    /// Reads rows as version 1 did, for its runs: a message is its role and content, and a table's cell is text.
    pub as_version_1: bool,
}

impl Loader<'_> {
    /// `source` is a file, `hf://datasets/OWNER/NAME/FILE` or `builtin:NAME`.
    pub fn load(&self, source: &str, split: Split) -> Result<Dataset> {
        let settings = self.settings;
        let file = source::read(source, &self.header_fit()?)?;
        let (reader, rows) = (RowReader::new(self, split, &file)?, &file.rows);
        let total = rows.len();
        let (mut problems, mut faults, mut too_long) = (Vec::with_capacity(total), Vec::new(), 0);
        // The workers' heaps must keep nothing: the tokenizer allocates for every word, and slows down as they fragment.
        // So this thread copies each outcome, and leaves it to the workers to free.
        for (chunk, first) in rows.chunks(CHUNK_ROWS).zip((1..).step_by(CHUNK_ROWS)) {
            let outcomes: Vec<_> =
                chunk.par_iter().enumerate().map(|(index, row)| reader.problem(&row.cells, first + index)).collect();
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
            let most_are_bad = 2 * faults.len() > total;
            if faults.len() == total || (most_are_bad && !settings.skip_bad_rows) {
                // The cause is then likely to be the recipe, and leaving the rows out is no cure.
                return Err(bad_input!("{report}"));
            }
            if !settings.skip_bad_rows {
                return Err(bad_input!("{report}\nFix them, or leave them out with data.skip_bad_rows = true"));
            }
            warnings.push(format!("{report}\nThey are left out"));
        }
        let supervision = self.supervision.filter(|_| split == Split::Train);
        let mut limit = format!("data.max_prompt_tokens = {}", settings.max_prompt_tokens);
        if let Some(Supervision { max_tokens, .. }) = supervision {
            limit += &format!(", or with the replies than that and rollout.max_tokens together ({max_tokens}),");
        }
        if problems.is_empty() {
            return Err(bad_input!("{source}: every prompt is longer than {}", limit.trim_end_matches(',')));
        }
        if too_long > 0 {
            warnings.push(format!("{source}: {too_long} of {total} prompts are longer than {limit} and are left out"));
        }
        // Several replies to one prompt are no accident.
        if supervision.is_none() {
            warnings.extend(repeats::repeat_warning(source, &problems));
        }
        warnings.extend(reader.warnings(&rows[0].cells));
        Ok(Dataset { hash: hash(&problems), revision: file.revision, problems, too_long, warnings })
    }

    /// Counts the columns among some names that these settings would read.
    fn header_fit(&self) -> Result<impl Fn(&[&str]) -> usize> {
        let template = self.settings.template.as_deref().map(Template::new).transpose()?;
        let mut fields = vec![Field::answer(self.settings)];
        fields.extend(self.supervision.map(|supervision| Field::completion(supervision.completion_field)));
        let prompt = if self.supervision.is_some() { Field::conversation } else { Field::prompt };
        fields.extend(template.is_none().then(|| prompt(self.settings)));
        let printed = template.map(|template| template.fields).unwrap_or_default();
        Ok(move |columns: &[&str]| {
            let is_there = |name: &&String| columns.iter().any(|column| cell::alike(column, name));
            printed.iter().filter(is_there).count() + fields.iter().filter(|field| field.is_among(columns)).count()
        })
    }
}

/// A fault that many rows share is given once.
fn list_faults(faults: &[(Place, String)]) -> String {
    let (mut list, mut shown, mut listed) = (String::new(), Vec::new(), 0);
    for (place, fault) in faults {
        if shown.len() == FAULTS_SHOWN {
            break;
        }
        if shown.contains(&fault) {
            continue;
        }
        let count = faults.iter().filter(|(_, other)| other == fault).count();
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        list += &format!("\n  {place}{others}: {fault}");
        shown.push(fault);
        listed += count;
    }
    if listed < faults.len() {
        list += &format!("\n  and {} more", faults.len() - listed);
    }
    list
}

fn hash<'a>(problems: impl IntoIterator<Item = &'a Problem>) -> String {
    let mut hasher = Xxh3::new();
    let mut add = |part: &[u8]| {
        hasher.update(&(part.len() as u64).to_le_bytes());
        hasher.update(part);
    };
    for problem in problems {
        add(problem.prompt.as_bytes());
        add(bytemuck::cast_slice(&problem.prompt_ids));
        add(problem.answer.as_deref().unwrap_or_default().as_bytes());
        add(problem.row.as_deref().map_or("", RawValue::get).as_bytes());
        for Transcript { prompt, sequence } in &problem.demonstration {
            let spans: Vec<_> = sequence.sampled.iter().flat_map(|span| [span.start as u64, span.end as u64]).collect();
            add(bytemuck::cast_slice(prompt));
            add(bytemuck::cast_slice(&sequence.tokens));
            add(bytemuck::cast_slice(&spans));
        }
    }
    format!("{:032x}", hasher.digest128())
}

//! From a data file to tokenized problems. Whatever is wrong with a row is found here, before the first step.

mod cell;
mod fields;
mod json;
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
pub use fields::references;
pub use order::problem_index;
pub use problem::{Needs, Problem};
pub use repeats::overlap_warning;
pub use settings::DataSettings;
pub use source::{is_local, read_json};

use crate::error::bad_input;
use crate::model::Tokenizer;
use reader::RowReader;
use row::Place;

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

/// `source` is a file, `hf://datasets/OWNER/NAME/FILE` or `builtin:NAME`.
pub fn load(source: &str, settings: &DataSettings, tokenizer: &Tokenizer, needs: Needs) -> Result<Dataset> {
    let (reader, rows) = RowReader::open(source, settings, tokenizer, needs)?;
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
    let limit = format!("data.max_prompt_tokens = {}", settings.max_prompt_tokens);
    if problems.is_empty() {
        return Err(bad_input!("{source}: every prompt is longer than {limit}"));
    }
    if too_long > 0 {
        warnings.push(format!("{source}: {too_long} of {total} prompts are longer than {limit} and are left out"));
    }
    warnings.extend(repeats::repeat_warning(source, &problems));
    warnings.extend(reader.warnings(&rows[0].cells));
    Ok(Dataset { hash: hash(&problems), revision: reader.revision, problems, too_long, warnings })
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

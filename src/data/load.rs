//! From the files that a recipe names to its training set and its evaluation set.

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::dataset::Dataset;
use super::demonstration::Supervision;
use super::fields::Field;
use super::holdout::Holdout;
use super::problem::{Needs, Problem};
use super::reader::RowReader;
use super::row::{Place, Row};
use super::settings::{DataSettings, Split};
use super::source::{Collection, DataFile};
use super::template::Template;
use super::{cell, repeats};
use crate::error::bad_input;
use crate::model::Tokenizer;

const CHUNK_ROWS: usize = 512;
const FAULTS_SHOWN: usize = 5;

/// All that decides what becomes of a row.
pub struct Loader<'run> {
    pub settings: &'run DataSettings,
    pub tokenizer: &'run Tokenizer,
    pub needs: Needs,
    /// Under `[sft]`, training rows become demonstrations.
    pub supervision: Option<&'run Supervision<'run>>,
    pub row_rules: RowRules,
}

/// How rows are read. A run records this, so that its data keeps its hash after an upgrade.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RowRules {
    /// A row has no tools, a message is its role and content, and an answer is one value.
    #[serde(rename = "version-1")]
    Version1,
    #[default]
    #[serde(rename = "version-2")]
    Current,
}

impl Loader<'_> {
    /// The training set if it is wanted, and the evaluation set if there is one.
    pub fn load(&self, with_training_set: bool) -> Result<(Option<Dataset>, Option<Dataset>)> {
        let Some(count) = self.settings.holdout() else {
            let load = |split| self.load_split(split);
            let train = with_training_set.then(|| load(Split::Train)).transpose()?;
            return Ok((train, self.settings.has_eval().then(|| load(Split::Eval)).transpose()?));
        };
        let collection = self.collect(Split::Train)?;
        let holdout = Holdout::choose(count, &collection, &self.readers(&collection, Split::Eval)?, self.needs)?;
        let train = with_training_set.then(|| self.dataset(&collection, Split::Train, &holdout)).transpose()?;
        Ok((train, Some(Dataset::new(holdout.problems, &collection, None))))
    }

    pub(super) fn load_split(&self, split: Split) -> Result<Dataset> {
        self.dataset(&self.collect(split)?, split, &Holdout::default())
    }

    fn collect(&self, split: Split) -> Result<Collection> {
        Collection::read(self.settings, split, &self.header_fit()?)
    }

    /// One for each file.
    fn readers(&self, collection: &Collection, split: Split) -> Result<Vec<RowReader<'_>>> {
        // Only some entries of a list may have the column. The rest go by their own names.
        let source = Field::source(self.settings);
        if source.chosen
            && let Err(fault) = source.locate(&collection.files[0].rows)
            && collection.files.iter().all(|file| source.locate(&file.rows).is_err())
        {
            return Err(bad_input!("{}: {fault}", collection.files[0].name));
        }
        collection.files.iter().map(|file| RowReader::new(self, split, file)).collect()
    }

    fn dataset(&self, collection: &Collection, split: Split, holdout: &Holdout) -> Result<Dataset> {
        let name = &collection.name;
        let total = collection.rows();
        let mut reading = Reading { warnings: collection.warnings.clone(), ..Reading::default() };
        for (file, reader) in collection.files.iter().zip(self.readers(collection, split)?) {
            let faults = reading.add(file, &reader, holdout);
            reading.warnings.extend(self.judge(file, &faults)?);
            reading.warnings.extend(reader.warnings(&file.rows));
        }
        let Reading { mut problems, too_long, mut warnings } = reading;
        warnings.extend(holdout.remove_copies(&mut problems));

        let supervision = self.supervision.filter(|_| split == Split::Train);
        let mut limit = format!("data.max_prompt_tokens = {}", self.settings.max_prompt_tokens);
        if let Some(Supervision { max_tokens, .. }) = supervision {
            limit += &format!(" (or, with the replies, than that and rollout.max_tokens together, {max_tokens})");
        }
        if problems.is_empty() && !holdout.problems.is_empty() {
            return Err(bad_input!("{name}: data.holdout = {} leaves no row to train on", holdout.problems.len()));
        } else if problems.is_empty() {
            return Err(bad_input!("{name}: every prompt is longer than {limit}"));
        } else if too_long > 0 {
            warnings.push(format!("{name}: {too_long} of {total} prompts are longer than {limit} and are left out"));
        }
        // Several replies to one prompt are no accident, and an agent reads more of a row than its prompt.
        if supervision.is_none() && !self.needs.own_prompt {
            warnings.extend(repeats::repeat_warning(name, &problems));
        }
        let weights = self.settings.weights.as_deref().filter(|_| split == Split::Train);
        for (entry, (text, &weight)) in self.settings.train.iter().zip(weights.unwrap_or_default()).enumerate() {
            if weight > 0.0 && !problems.iter().any(|problem| problem.entry == entry) {
                return Err(bad_input!(
                    "{text} has a share in data.weights, but all its rows are left out or held out"
                ));
            }
        }
        Ok(Dataset { too_long, warnings, ..Dataset::new(problems, collection, weights) })
    }

    /// Refuses a file with faulty rows, or gives the warning that they are left out.
    fn judge(&self, file: &DataFile, faults: &[(Place, String)]) -> Result<Option<String>> {
        if faults.is_empty() {
            return Ok(None);
        }
        let total = file.rows.len();
        let may_skip = self.settings.skip_bad_rows;
        let report = format!("{}: {} of {total} rows cannot be used:{}", file.name, faults.len(), list_faults(faults));
        let most_are_bad = 2 * faults.len() > total;
        if faults.len() == total || (most_are_bad && !may_skip) {
            // The cause is then likely to be the recipe, and leaving the rows out is no cure.
            return Err(bad_input!("{report}"));
        }
        if !may_skip {
            return Err(bad_input!("{report}\nFix them, or leave them out with data.skip_bad_rows = true"));
        }
        Ok(Some(format!("{report}\nThey are left out")))
    }

    /// Counts the columns among some names that these settings would read.
    fn header_fit(&self) -> Result<impl Fn(&[&str]) -> usize> {
        let template = self.settings.template.as_deref().map(Template::new).transpose()?;
        let mut fields = vec![Field::answer(self.settings)];
        if let Some(supervision) = self.supervision {
            fields.push(Field::completion(supervision.completion_field));
        }
        if template.is_none() {
            let prompt = if self.supervision.is_some() { Field::conversation } else { Field::prompt };
            fields.push(prompt(self.settings));
        }
        let printed = template.map(|template| template.fields).unwrap_or_default();
        Ok(move |columns: &[&str]| {
            let is_there = |name: &&String| columns.iter().any(|column| cell::alike(column, name));
            printed.iter().filter(is_there).count() + fields.iter().filter(|field| field.is_among(columns)).count()
        })
    }
}

#[derive(Default)]
struct Reading {
    problems: Vec<Problem>,
    too_long: usize,
    warnings: Vec<String>,
}

impl Reading {
    /// Returns the faults of the rows that cannot be used.
    fn add(&mut self, file: &DataFile, reader: &RowReader<'_>, holdout: &Holdout) -> Vec<(Place, String)> {
        let rows: Vec<(usize, &Row)> = file.numbered().filter(|&(number, _)| !holdout.has(number)).collect();
        let mut faults = Vec::new();
        self.problems.reserve(rows.len());
        // The workers' heaps must keep nothing: the tokenizer allocates for every word, and slows down as they fragment.
        // So this thread copies each outcome, and leaves it to the workers to free.
        for chunk in rows.chunks(CHUNK_ROWS) {
            let outcomes: Vec<_> = chunk.par_iter().map(|(number, row)| reader.problem(&row.cells, *number)).collect();
            for ((_, row), outcome) in chunk.iter().zip(&outcomes) {
                match outcome {
                    Ok(Some(problem)) => self.problems.push(problem.clone()),
                    Ok(None) => self.too_long += 1,
                    Err(fault) => faults.push((row.place, fault.clone())),
                }
            }
            outcomes.into_par_iter().for_each(drop);
        }
        faults
    }
}

/// A fault that many rows share is given once.
fn list_faults(faults: &[(Place, String)]) -> String {
    let mut list = String::new();
    let mut shown = Vec::new();
    let mut listed = 0;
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

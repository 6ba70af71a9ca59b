//! `data.holdout`: training rows that become the evaluation set.

use std::collections::HashSet;

use anyhow::Result;

use super::problem::{Needs, Problem};
use super::reader::RowReader;
use super::source::Collection;
use crate::error::bad_input;
use crate::random::draw;

#[derive(Default)]
pub struct Holdout {
    /// In the order of choice, so that the first few are a fair sample too.
    pub problems: Vec<Problem>,
    numbers: HashSet<usize>,
    needs: Needs,
}

impl Holdout {
    /// The rows go by a shuffle of their numbers that no seed changes, so that runs can be compared, and RL is not
    /// evaluated on what its warm start learned. `readers` has one for each file.
    pub fn choose(count: usize, collection: &Collection, readers: &[RowReader<'_>], needs: Needs) -> Result<Self> {
        let files = collection.files.iter().zip(readers);
        let mut rows: Vec<_> = files.flat_map(|(file, reader)| file.numbered().map(move |row| (row, reader))).collect();
        rows.sort_by_key(|&((number, _), _)| draw(0, number as u64));

        let mut problems = Vec::new();
        let mut prompts = HashSet::new();
        let mut first_fault = None;
        for ((number, row), reader) in rows {
            match reader.problem(&row.cells, number) {
                Ok(Some(problem)) => {
                    let is_new = prompts.insert(question(&problem, needs).to_owned());
                    if is_new {
                        problems.push(problem);
                    }
                }
                Err(fault) if first_fault.is_none() => first_fault = Some(format!(" ({}: {fault})", row.place)),
                Ok(None) | Err(_) => {}
            }
            if problems.len() == count {
                return Ok(Self { numbers: problems.iter().map(|problem| problem.number).collect(), problems, needs });
            }
        }
        Err(bad_input!(
            "data.holdout is {count}, but {} has only {} different prompts that can be evaluated{}",
            collection.name,
            problems.len(),
            first_fault.unwrap_or_default()
        ))
    }

    pub fn has(&self, number: usize) -> bool {
        self.numbers.contains(&number)
    }

    /// Takes the other rows with a held-out prompt out of training. Returns a warning if there were any.
    pub fn remove_copies(&self, train: &mut Vec<Problem>) -> Option<String> {
        let held: HashSet<_> = self.problems.iter().map(|problem| question(problem, self.needs)).collect();
        let before = train.len();
        train.retain(|problem| !held.contains(question(problem, self.needs)));
        let copies = before - train.len();
        (copies > 0).then(|| format!("{copies} more rows have a prompt of data.holdout's, and are not trained on"))
    }
}

/// What tells one problem from another. An agent may give many rows one prompt.
fn question(problem: &Problem, needs: Needs) -> &str {
    match &problem.row {
        Some(row) if needs.own_prompt => row.get(),
        _ => problem.prompt.strip_suffix(&problem.prefill).unwrap_or(&problem.prompt),
    }
}

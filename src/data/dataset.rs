//! A set of problems, and the hash by which a run knows it again.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use xxhash_rust::xxh3::Xxh3;

use super::one_or_many::OneOrMany;
use super::problem::Problem;
use super::source::Collection;
use crate::sequence::Transcript;

pub struct Dataset {
    /// Never empty.
    pub problems: Vec<Problem>,
    /// Covers what training sees of the problems, so the same rows saved another way keep their hash.
    pub hash: String,
    /// The hub's commit, for each entry from there.
    pub revision: OneOrMany<Option<String>>,
    /// Rows left out for `data.max_prompt_tokens`.
    pub too_long: usize,
    /// What the user should hear, such as which rows were left out.
    pub warnings: Vec<String>,
}

impl Dataset {
    pub(super) fn new(problems: Vec<Problem>, from: &Collection, weights: Option<&[f64]>) -> Self {
        let mut hash = hash(&problems);
        // With weights, the order also depends on where each entry ends.
        for entry in 1..weights.unwrap_or_default().len() {
            hash += &format!("-{}", problems.partition_point(|problem| problem.entry < entry));
        }
        Self { problems, hash, revision: from.revisions.clone(), too_long: 0, warnings: Vec::new() }
    }

    /// How many problems each source has.
    pub fn by_source(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for source in self.problems.iter().filter_map(|problem| problem.source.as_deref()) {
            *counts.entry(source).or_default() += 1;
        }
        counts
    }
}

fn hash(problems: &[Problem]) -> String {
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

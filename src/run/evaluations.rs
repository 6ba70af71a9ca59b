//! A run's evaluations, of which only those made under the same conditions can be compared.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::origin::Origin;
use super::{RunFolder, logs};
use crate::recipe::Recipe;

/// A hash of what decides an accuracy, besides the weights and the number of problems.
pub fn conditions(recipe: &Recipe, origin: &Origin) -> Result<String> {
    const KEYS: [&str; 4] = ["rollout.max_tokens", "rollout.stop", "rollout.weights", "rollout.kv"];
    const FIRST_REWARD: [&str; 4] = ["reward.0.kind", "reward.0.pattern", "reward.0.soft_limit", "reward.0.command"];
    let values = recipe.effective_values()?;
    let settings: Vec<_> = KEYS.iter().chain(&FIRST_REWARD).map(|&key| values.get(key)).collect();
    Ok(format!("{:016x}", xxh3_64(&serde_json::to_vec(&(&origin.eval_hash, settings))?)))
}

/// Whether two lines of `eval.jsonl` can be ranked. Those of version 1 have no `conditions`.
pub fn are_alike(one: &Map<String, Value>, other: &Map<String, Value>) -> bool {
    ["problems", "conditions"].into_iter().all(|key| match (one.get(key), other.get(key)) {
        (Some(one), Some(other)) => one == other,
        _ => true,
    })
}

#[derive(Deserialize)]
pub struct Evaluated {
    pub step: u64,
    pub accuracy: f64,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Oldest first.
pub struct Evaluations(Vec<Evaluated>);

impl Evaluations {
    pub fn read(folder: &RunFolder) -> Self {
        Self(logs::whole_lines(&folder.evaluations()))
    }

    pub fn has(&self, step: u64) -> bool {
        self.0.iter().any(|line| line.step == step)
    }

    pub fn newest(&self) -> Option<&Evaluated> {
        self.0.last()
    }

    pub fn like<'a>(&'a self, other: &'a Evaluated) -> impl Iterator<Item = &'a Evaluated> {
        self.0.iter().filter(|line| are_alike(&line.fields, &other.fields))
    }

    /// Of the `saved` steps that were evaluated like the newest of them, the best.
    pub fn best(&self, saved: &[u64]) -> Option<&Evaluated> {
        self.best_like(self.0.iter().rfind(|line| saved.contains(&line.step))?, saved)
    }

    /// The best of the `saved` steps under each set of conditions, since none of those outranks another.
    pub fn best_of_each_kind(&self, saved: &[u64]) -> Vec<u64> {
        let candidates = self.0.iter().filter(|line| saved.contains(&line.step));
        candidates.filter_map(|line| self.best_like(line, saved)).map(|best| best.step).collect()
    }

    /// Of equals, the newest.
    fn best_like<'a>(&'a self, other: &'a Evaluated, saved: &[u64]) -> Option<&'a Evaluated> {
        self.like(other).filter(|line| saved.contains(&line.step)).max_by(|a, b| a.accuracy.total_cmp(&b.accuracy))
    }
}

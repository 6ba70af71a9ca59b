//! A run's evaluations, of which only those made under the same conditions can be compared.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::origin::Origin;
use super::{RunFolder, logs};
use crate::recipe::Recipe;
use crate::train::accuracy_reward;

/// What decides an accuracy, besides the weights and the number of problems.
#[derive(Serialize)]
pub struct Conditions {
    /// Those keys of `[eval]` that make it other than version 1's: one greedy answer, scored by the first reward.
    #[serde(skip_serializing_if = "Map::is_empty")]
    settings: Map<String, Value>,
    /// A hash of the rest.
    conditions: String,
}

impl Conditions {
    pub fn new(recipe: &Recipe, origin: &Origin, reward_names: &[String]) -> Result<Self> {
        const ENGINE: [&str; 3] = ["rollout.stop", "rollout.weights", "rollout.kv"];
        const AGENT: [&str; 6] = ["tools", "environment", "function", "command", "max_turns", "max_context"];
        const REWARD: [&str; 4] = ["kind", "pattern", "soft_limit", "command"];
        let mut settings = recipe.eval_sampling();
        let reward = accuracy_reward(recipe, reward_names)?;
        if reward > 0 {
            settings.insert("reward".into(), reward_names[reward].clone().into());
        }
        let values = recipe.effective_values()?;
        let max_tokens = toml::Value::try_from(recipe.eval_max_tokens())?;
        let mut hashed = vec![Some(&max_tokens)];
        hashed.extend(ENGINE.map(|key| values.get(key)));
        // An agent's own reward comes first, and has no table.
        let table = (reward + recipe.reward.len()).checked_sub(reward_names.len());
        let of_reward = |key| values.get(&format!("reward.{}.{key}", table?));
        hashed.extend(REWARD.map(of_reward));
        // Only where it is set, so that older hashes still hold.
        hashed.extend(of_reward("function").map(Some));
        hashed.extend(AGENT.iter().filter_map(|key| values.get(&format!("agent.{key}"))).map(Some));
        let hash = xxh3_64(&serde_json::to_vec(&(&origin.eval_hash, hashed))?);
        Ok(Self { settings, conditions: format!("{hash:016x}") })
    }
}

/// Whether two lines of `eval.jsonl` can be ranked. Those of version 1 have no `conditions`.
pub fn are_alike(one: &Map<String, Value>, other: &Map<String, Value>) -> bool {
    let agree_where_known = |key| one.get(key).zip(other.get(key)).is_none_or(|(one, other)| one == other);
    one.get("settings") == other.get("settings") && agree_where_known("problems") && agree_where_known("conditions")
}

#[derive(Deserialize)]
pub struct Evaluated {
    pub step: u64,
    pub accuracy: f64,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Oldest first.
pub struct Evaluations {
    steps: Vec<u64>,
    /// Those with an accuracy. There is none where the reward abstained throughout.
    scored: Vec<Evaluated>,
}

impl Evaluations {
    pub fn read(folder: &RunFolder) -> Self {
        let lines: Vec<Value> = logs::whole_lines(&folder.evaluations());
        Self {
            steps: lines.iter().filter_map(|line| line["step"].as_u64()).collect(),
            scored: lines.iter().filter_map(|line| Evaluated::deserialize(line).ok()).collect(),
        }
    }

    pub fn steps(&self) -> &[u64] {
        &self.steps
    }

    pub fn has(&self, step: u64) -> bool {
        self.steps.contains(&step)
    }

    pub fn newest(&self) -> Option<&Evaluated> {
        self.scored.last()
    }

    pub fn like<'a>(&'a self, other: &'a Evaluated) -> impl Iterator<Item = &'a Evaluated> {
        self.scored.iter().filter(|line| are_alike(&line.fields, &other.fields))
    }

    /// Of the `saved` steps that were evaluated like the newest of them, the best.
    pub fn best(&self, saved: &[u64]) -> Option<&Evaluated> {
        self.best_like(self.scored.iter().rfind(|line| saved.contains(&line.step))?, saved)
    }

    /// The best of the `saved` steps under each set of conditions, since none of those outranks another.
    pub fn best_of_each_kind(&self, saved: &[u64]) -> Vec<u64> {
        let candidates = self.scored.iter().filter(|line| saved.contains(&line.step));
        candidates.filter_map(|line| self.best_like(line, saved)).map(|best| best.step).collect()
    }

    /// Of equals, the newest.
    fn best_like<'a>(&'a self, other: &'a Evaluated, saved: &[u64]) -> Option<&'a Evaluated> {
        self.like(other).filter(|line| saved.contains(&line.step)).max_by(|a, b| a.accuracy.total_cmp(&b.accuracy))
    }
}

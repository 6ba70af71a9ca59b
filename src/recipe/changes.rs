//! How the recipe of a resumed run differs from the one that it was started with.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use toml::{Table, Value};

use super::keys::{PATHS, leaves};
use super::{Recipe, Schedule};

/// These do not change what is learned.
const FREE: [&str; 6] = ["device", "python", "memory", "log", "eval", "checkpoint"];

impl Recipe {
    /// One line for each difference that needs `--allow-changes`.
    pub fn changes_from(&self, earlier: &Self) -> Result<Vec<String>> {
        let (now, before) = (self.effective_values()?, earlier.effective_values()?);
        let is_free = |key: &str| {
            let table = key.split('.').next().unwrap_or(key);
            let is_of_processes = matches!(table, "reward" | "agent");
            FREE.contains(&table)
                // Files may move: a run guards the model and the data by their contents.
                || PATHS.contains(&key)
                || (is_of_processes && (key.ends_with(".workers") || key.ends_with(".timeout_s")))
                || (key == "steps" && self.optimizer.schedule == Schedule::Constant)
        };
        let show = |value: Option<&Value>| value.map_or("unset".into(), Value::to_string);
        let keys: BTreeSet<_> = now.keys().chain(before.keys()).collect();
        let changed = keys.into_iter().filter(|&key| !is_free(key) && now.get(key) != before.get(key));
        Ok(changed.map(|key| format!("{key}: was {}, now {}", show(before.get(key)), show(now.get(key)))).collect())
    }

    /// Writing a default out is no change.
    pub fn effective_values(&self) -> Result<BTreeMap<String, Value>> {
        let mut recipe = self.clone();
        recipe.rollout.matched = Some(self.matched());
        recipe.loss.clip_low = Some(self.loss.clip_low());
        recipe.loss.clip_high = Some(self.loss.clip_high());
        recipe.loss.scale = Some(self.loss.scale());
        if let Some(lora) = &mut recipe.lora {
            lora.alpha = self.lora().map(|lora| lora.alpha.into());
        }
        let mut table = Table::try_from(recipe)?;
        Ok(leaves(&mut table).into_iter().map(|(key, value)| (key, value.clone())).collect())
    }
}

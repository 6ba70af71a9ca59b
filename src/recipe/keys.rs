//! Dotted keys: which exist, and how `--set` reaches them.

use anyhow::Result;
use serde::de::{self, DeserializeOwned, Visitor};
use toml::{Table, Value};

use super::settings::*;
use super::suggest::suggest;
use super::{EvalSettings, SftSettings, TeacherSettings};
use crate::agent::AgentSettings;
use crate::backend::MemoryLimits;
use crate::data::DataSettings;
use crate::error::bad_input;
use crate::reward::RewardSettings;

/// The keys whose values may be paths.
pub const PATHS: [&str; 7] =
    ["model.name", "model.tokenizer", "lora.start", "teacher.name", "data.train", "data.eval", "reward_folder"];

/// The keys whose values are one of a few names.
pub const CHOICES: [&str; 12] = [
    "device",
    "memory.optimizer",
    "model.precision",
    "lora.base",
    "rollout.weights",
    "rollout.kv",
    "reward.kind",
    "teacher.weights",
    "loss.kind",
    "loss.scale",
    "optimizer.schedule",
    "log.tracker",
];

const NOT_A_LIST: &str = "`reward` must be a list of tables, each headed [[reward]]";

/// Every table's name and keys, the top level first.
fn tables() -> [(&'static str, &'static [&'static str]); 15] {
    [
        ("", fields::<Recipe>()),
        ("memory", fields::<MemoryLimits>()),
        ("model", fields::<ModelSettings>()),
        ("lora", fields::<LoraSettings>()),
        ("data", fields::<DataSettings>()),
        ("rollout", fields::<RolloutSettings>()),
        ("reward", fields::<RewardSettings>()),
        ("agent", fields::<AgentSettings>()),
        ("sft", fields::<SftSettings>()),
        ("teacher", fields::<TeacherSettings>()),
        ("loss", fields::<LossSettings>()),
        ("optimizer", fields::<OptimizerSettings>()),
        ("eval", fields::<EvalSettings>()),
        ("checkpoint", fields::<CheckpointSettings>()),
        ("log", fields::<LogSettings>()),
    ]
}

/// The fields that a struct asks serde for, so that the list of keys cannot fall behind the structs.
fn fields<T: DeserializeOwned>() -> &'static [&'static str] {
    struct Listener<'a>(&'a mut &'static [&'static str]);

    impl<'de> de::Deserializer<'de> for Listener<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("there is no input"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
            newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut fields: &[&str] = &[];
    let _ = T::deserialize(Listener(&mut fields));
    fields
}

fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.into() } else { format!("{table}.{key}") }
}

/// Every key and table name.
pub fn known() -> Vec<String> {
    tables().into_iter().flat_map(|(table, keys)| keys.iter().map(move |key| join(table, key))).collect()
}

/// Every value that is not a table, by its dotted key. Rewards are `reward.0.kind` and so on.
pub fn leaves(table: &mut Table) -> Vec<(String, &mut Value)> {
    fn walk<'a>(key: String, value: &'a mut Value, found: &mut Vec<(String, &'a mut Value)>) {
        let holds_tables = value.as_array().is_some_and(|items| items.iter().any(Value::is_table));
        if !holds_tables && !value.is_table() {
            found.push((key, value));
        } else if let Value::Table(table) = value {
            table.iter_mut().for_each(|(name, value)| walk(join(&key, name), value, found));
        } else if let Value::Array(items) = value {
            (0..).zip(items).for_each(|(index, value)| walk(format!("{key}.{index}"), value, found));
        }
    }
    let mut found = Vec::new();
    table.iter_mut().for_each(|(name, value)| walk(name.clone(), value, &mut found));
    found
}

/// Every string by its key, with those in a list of paths.
pub fn strings(table: &mut Table) -> Vec<(String, &mut String)> {
    let mut found = Vec::new();
    for (key, value) in leaves(table) {
        let values = if PATHS.contains(&key.as_str()) && value.is_array() {
            value.as_array_mut().map(Vec::as_mut_slice).unwrap_or_default()
        } else {
            std::slice::from_mut(value)
        };
        for value in values {
            if let Value::String(text) = value {
                found.push((key.clone(), text));
            }
        }
    }
    found
}

/// `reward.0.kind` becomes `reward.kind`.
pub fn without_index(key: &str) -> String {
    key.split('.').filter(|part| part.parse::<usize>().is_err()).collect::<Vec<_>>().join(".")
}

/// Refuses a key that no recipe has, and says what may have been meant.
pub fn check_known(table: &mut Table) -> Result<()> {
    let (known, names) = (known(), Vec::from_iter(table.keys().cloned()));
    let mut keys = leaves(table).into_iter().map(|(key, _)| without_index(&key)).chain(names);
    match keys.find(|key| !known.contains(key)) {
        Some(key) => Err(bad_input!("unknown key `{key}`; {}", suggest(&key, &known))),
        None => check_tables(table),
    }
}

/// Refuses a value where a table belongs, and one table where a list of them does.
fn check_tables(recipe: &Table) -> Result<()> {
    for (name, keys) in &tables()[1..] {
        match recipe.get(*name) {
            Some(value) if *name == "reward" && !value.is_array() => return Err(bad_input!("{NOT_A_LIST}")),
            Some(value) if *name != "reward" && !value.is_table() => {
                return Err(bad_input!("`{name}` must be a table, with keys such as `{name}.{}`", keys[0]));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Applies `key=value`, where the value is TOML or else a plain string.
pub fn set(recipe: &mut Table, assignment: &str) -> Result<()> {
    let (key, text) = assignment.split_once('=').ok_or_else(|| bad_input!("expected KEY=VALUE, as in steps=10"))?;
    let value = text.trim().parse().unwrap_or_else(|_| Value::String(text.into()));
    let (table, name) = match *key.split('.').map(str::trim).collect::<Vec<_>>() {
        ["reward", name] => (reward(recipe, None)?, name),
        ["reward", index, name] if index.parse::<usize>().is_ok() => (reward(recipe, index.parse().ok())?, name),
        [table, name] => {
            let entry = recipe.entry(table).or_insert_with(|| Table::new().into());
            (entry.as_table_mut().ok_or_else(|| bad_input!("`{table}` is not a table"))?, name)
        }
        _ => (recipe, key.trim()),
    };
    table.insert(name.into(), value);
    Ok(())
}

/// The recipe's only reward, or the one at `index`. The index after the last adds one.
fn reward(recipe: &mut Table, index: Option<usize>) -> Result<&mut Table> {
    let default = Value::from(vec![Table::new()]);
    let not_a_list = || bad_input!("{NOT_A_LIST}");
    let rewards = recipe.entry("reward").or_insert(default).as_array_mut().ok_or_else(not_a_list)?;
    let count = rewards.len();
    let index = index.or((count <= 1).then_some(0)).filter(|&index| index <= count).ok_or_else(|| {
        bad_input!("the recipe has {count} rewards: say which, counting from 0, as in reward.0.weight")
    })?;
    rewards.resize(count.max(index + 1), Table::new().into());
    rewards[index].as_table_mut().ok_or_else(not_a_list)
}

impl Recipe {
    /// This recipe with more `--set`s, none of which is a path.
    pub fn with(&self, assignments: &[String]) -> Result<Self> {
        let mut table = Table::try_from(self)?;
        assignments.iter().try_for_each(|assignment| set(&mut table, assignment))?;
        let recipe: Self = table.try_into()?;
        recipe.validate()?;
        Ok(recipe)
    }
}

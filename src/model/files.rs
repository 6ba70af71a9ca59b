//! A model's config and tokenizer files, held in memory so that what is written later is what was loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::error::bad_input;
use crate::files::{remove_file, replace_file};

const CONFIG: &str = "config.json";
/// These decide what the model computes, and what it is shown.
const READ_FILES: [&str; 6] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
/// Only other programs read these.
const CARRIED_FILES: [&str; 7] = [
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

#[derive(Clone, Default)]
pub struct ModelFiles(BTreeMap<&'static str, Vec<u8>>);

impl ModelFiles {
    pub fn known_names() -> impl Iterator<Item = &'static str> {
        READ_FILES.into_iter().chain(CARRIED_FILES)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for name in Self::known_names().filter(|name| folder.join(name).exists()) {
            let path = folder.join(name);
            files.insert(name, fs::read(&path).map_err(|cause| bad_input!("cannot read {}: {cause}", path.display()))?);
        }
        Ok(Self(files))
    }

    /// Replaces all but the files that describe the model itself.
    pub fn take_tokenizer(&mut self, other: Self) {
        let describes_the_model = |name: &str| name.ends_with(CONFIG) && name != "tokenizer_config.json";
        self.0.retain(|name, _| describes_the_model(name));
        self.0.extend(other.0.into_iter().filter(|(name, _)| !describes_the_model(name)));
    }

    pub fn names(&self) -> Vec<String> {
        self.0.keys().map(|&name| name.into()).collect()
    }

    /// `None` for a file that is absent, or is no JSON object.
    pub fn json(&self, name: &str) -> Option<Map<String, Value>> {
        serde_json::from_str(&self.text(name)?).ok()
    }

    pub fn set_json(&mut self, name: &'static str, keys: Map<String, Value>) {
        self.0.insert(name, format!("{:#}\n", Value::Object(keys)).into());
    }

    /// The config comes last, so that a folder with one is whole.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let (config, others): (Vec<_>, Vec<_>) = self.0.iter().partition(|(name, _)| **name == CONFIG);
        for (name, bytes) in others.into_iter().chain(config) {
            let path = folder.join(name);
            if !fs::read(&path).is_ok_and(|present| present == *bytes) {
                replace_file(&path, bytes)?;
            }
        }
        Ok(())
    }

    /// Removes what was written for an earlier model, where this one has no such file: a stale template would still be read.
    pub fn remove_stale(&self, folder: &Path, was_written: impl Fn(&str) -> bool) -> Result<()> {
        let is_stale = |name: &&str| !self.0.contains_key(name) && was_written(name);
        Self::known_names().filter(is_stale).try_for_each(|name| remove_file(&folder.join(name)))
    }

    /// One line for each difference that matters. Layout, the order of keys and line endings do not.
    pub fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for name in READ_FILES.into_iter().filter(|name| self.0.get(name) != earlier.0.get(name)) {
            if let (Some(before), Some(now)) = (earlier.json(name), self.json(name)) {
                changes.extend(changed_keys(&before, &now).into_iter().map(|change| format!("{name}: {change}")));
                continue;
            }
            match (earlier.text(name), self.text(name)) {
                (None, _) => changes.push(format!("{name} is new")),
                (_, None) => changes.push(format!("{name} is gone")),
                (before, now) if before != now => changes.push(format!("{name} has changed")),
                _ => {}
            }
        }
        changes
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.0.get(name)?).trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    }
}

fn changed_keys(before: &Map<String, Value>, now: &Map<String, Value>) -> Vec<String> {
    const LONGEST_SHOWN: usize = 80;
    let keys: BTreeSet<&String> = before.keys().chain(now.keys()).collect();
    let describe = |key: &String| {
        let [was, is] = [before, now].map(|keys| keys.get(key).map_or("unset".into(), Value::to_string));
        if was.len().max(is.len()) > LONGEST_SHOWN {
            format!("`{key}` has changed")
        } else {
            format!("`{key}` was {was}, now {is}")
        }
    };
    keys.into_iter().filter(|&key| before.get(key) != now.get(key)).map(describe).collect()
}

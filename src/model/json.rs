//! The JSON files of a model folder, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::bad_input;
use crate::files::read_text;

/// Whether an optional file is there. A link that leads nowhere is a file that was lost, as when a folder of the
/// hub's cache is copied without its blobs.
pub fn is_present(path: &Path) -> Result<bool> {
    match (path.exists(), path.read_link()) {
        (false, Ok(target)) => {
            Err(bad_input!("{} is a link to {}, which is missing", path.display(), target.display()))
        }
        (exists, _) => Ok(exists),
    }
}

pub struct JsonFile {
    path: PathBuf,
    /// Where `keys` stand in the file, such as `text_config.`.
    scope: String,
    pub keys: Map<String, Value>,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self> {
        let keys = serde_json::from_str(&read_text(path)?)
            .map_err(|error| bad_input!("{} is no JSON object: {error}", path.display()))?;
        Ok(Self { path: path.into(), scope: String::new(), keys })
    }

    /// A file that is not there has no keys.
    pub fn read_optional(path: &Path) -> Result<Self> {
        if is_present(path)? {
            Self::read(path)
        } else {
            Ok(Self { path: path.into(), scope: String::new(), keys: Map::new() })
        }
    }

    /// A config that no file holds.
    pub fn of(object: Value) -> Self {
        Self {
            path: "config.json".into(),
            scope: String::new(),
            keys: serde_json::from_value(object).unwrap_or_default(),
        }
    }

    /// Dots reach nested keys, and `null` counts as unset.
    pub fn value(&self, key: &str) -> Option<&Value> {
        let mut parts = key.split('.');
        let outer = self.keys.get(parts.next()?)?;
        parts.try_fold(outer, |value, part| value.get(part)).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.value(key).map(T::deserialize).transpose().map_err(|error| self.refuse(key, &error.to_string()))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| bad_input!("{} has no `{}{key}`", self.path.display(), self.scope))
    }

    /// Required, unless there is a default.
    pub fn require_or<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        match default {
            Some(default) => Ok(self.get(key)?.unwrap_or(default)),
            None => self.require(key),
        }
    }

    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let value = self.require_or(key, default)?;
        if value > 0.0 { Ok(value) } else { Err(self.refuse(key, "it must be above 0")) }
    }

    /// The object under `key`, as a file of its own.
    pub fn nested(&self, key: &str) -> Result<Self> {
        Ok(Self { path: self.path.clone(), scope: format!("{}{key}.", self.scope), keys: self.require(key)? })
    }

    pub fn refuse(&self, key: &str, reason: &str) -> Error {
        let short = self.value(key).map(Value::to_string).filter(|text| text.len() <= 60);
        let shown = short.map(|text| format!(" is {text}")).unwrap_or_default();
        bad_input!("{}: `{}{key}`{shown}: {reason}", self.path.display(), self.scope)
    }
}

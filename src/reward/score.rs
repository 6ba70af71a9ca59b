//! What one reward says of one answer.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Score {
    /// Unweighted. `None` abstains.
    pub value: Option<f64>,
    /// Other numbers, logged as `reward/NAME/KEY`.
    pub numbers: BTreeMap<String, f64>,
    /// Anything else for the answer's line of `samples.jsonl`.
    pub extra: Map<String, Value>,
}

impl From<f64> for Score {
    fn from(value: f64) -> Self {
        Self { value: Some(value), ..Self::default() }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value {
            Some(value) => write!(formatter, "{value}")?,
            None => formatter.write_str("abstains")?,
        }
        self.numbers.iter().try_for_each(|(key, number)| write!(formatter, ", {key} = {number}"))
    }
}

impl Score {
    /// Whether it is one number, and no more.
    pub fn is_plain(&self) -> bool {
        self.value.is_some() && self.numbers.is_empty()
    }

    /// From a worker's reply, less its `id`. `None` if its `reward` is neither a number nor null.
    pub fn from_reply(mut reply: Map<String, Value>) -> Option<Self> {
        let value = serde_json::from_value(reply.remove("reward")?).ok()?;
        let object = |key| reply.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        // Under `numbers`, a number may have any name, even `id`.
        let (extra, numbers) = (object("extra"), object("numbers"));
        let number = |(key, value): (String, Value)| Some((key, value.as_f64().or(value.as_bool().map(f64::from))?));
        Some(Self { value, numbers: reply.into_iter().chain(numbers).filter_map(number).collect(), extra })
    }
}

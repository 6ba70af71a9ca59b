//! The recipe's `[data]` table.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::entry::has_splits;
use super::one_or_many::OneOrMany;
use super::template::Template;
use crate::error::bad_input;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataSettings {
    pub train: OneOrMany<String>,
    pub eval: Option<OneOrMany<String>>,
    /// These three choose from a data set on the hub.
    pub config: Option<String>,
    pub train_split: Option<String>,
    pub eval_split: Option<String>,
    /// Each entry's share of the prompts.
    pub weights: Option<Vec<f64>>,
    /// So many training rows become the evaluation set.
    pub holdout: Option<usize>,
    pub prompt_field: Option<String>,
    pub answer_field: Option<String>,
    pub source_field: Option<String>,
    pub template: Option<String>,
    pub chat: bool,
    pub system: Option<String>,
    pub thinking: Option<bool>,
    pub prefill: Option<Prefill>,
    pub max_prompt_tokens: usize,
    /// Leave out the rows with no usable prompt or answer, instead of refusing the file.
    pub skip_bad_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Eval,
}

/// What the assistant's reply starts with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected text, or true")]
pub enum Prefill {
    Text(String),
    /// A row's last message, if that is the assistant's.
    LastMessage(bool),
}

impl Default for DataSettings {
    fn default() -> Self {
        Self {
            train: OneOrMany::default(),
            eval: None,
            config: None,
            train_split: None,
            eval_split: None,
            weights: None,
            holdout: None,
            prompt_field: None,
            answer_field: None,
            source_field: None,
            template: None,
            chat: true,
            system: None,
            thinking: None,
            prefill: None,
            max_prompt_tokens: 1024,
            skip_bad_rows: false,
        }
    }
}

impl DataSettings {
    pub fn has_train(&self) -> bool {
        !self.entries(Split::Train).is_empty()
    }

    pub fn has_eval(&self) -> bool {
        self.holdout().is_some() || !self.entries(Split::Eval).is_empty()
    }

    /// 0 is none, since `--set` cannot take a key away.
    pub fn holdout(&self) -> Option<usize> {
        self.holdout.filter(|&rows| rows > 0)
    }

    /// Without `data.eval`, an `eval_split` comes from the data sets of `data.train`.
    pub(super) fn entries(&self, split: Split) -> Vec<String> {
        let given = if split == Split::Train { Some(&*self.train) } else { self.eval.as_deref() };
        let entries: Vec<_> = given.into_iter().flatten().filter(|entry| !entry.is_empty()).cloned().collect();
        if split == Split::Eval && entries.is_empty() && self.eval_split.is_some() {
            return self.train.iter().filter(|entry| has_splits(entry)).cloned().collect();
        }
        entries
    }

    pub fn validate(&self) -> Result<()> {
        self.validate_entries()?;
        self.validate_weights()?;
        if self.max_prompt_tokens == 0 {
            return Err(bad_input!("data.max_prompt_tokens must be at least 1"));
        }
        if self.template.is_some() && self.prompt_field.is_some() {
            return Err(bad_input!("data.template and data.prompt_field both say what the prompt is; set only one"));
        }
        self.template.as_deref().map(Template::new).transpose().map(drop)
    }

    fn validate_entries(&self) -> Result<()> {
        let [train, eval] = [Split::Train, Split::Eval].map(|split| self.entries(split));
        if self.train.len() > train.len().max(1) {
            return Err(bad_input!("an entry of data.train is empty"));
        }
        let [in_train, in_eval] = [&train, &eval].map(|entries| entries.iter().any(|entry| has_splits(entry)));
        for (key, value, applies, entries) in [
            ("data.config", &self.config, in_train || in_eval, "data.train or data.eval"),
            ("data.train_split", &self.train_split, in_train, "data.train"),
            ("data.eval_split", &self.eval_split, in_eval, "data.eval (or, without that, data.train)"),
        ] {
            if value.is_some() && !applies {
                return Err(bad_input!("{key} needs hf://datasets/OWNER/NAME, with no file after it, in {entries}"));
            }
        }
        if self.holdout().is_some() && !eval.is_empty() {
            let other = if self.eval_split.is_some() { "data.eval_split" } else { "data.eval" };
            return Err(bad_input!(
                "data.holdout and {other} both say what is evaluated; set only one. `data.holdout = 0` or \
                 `data.eval = []` clears a recipe's own"
            ));
        }
        Ok(())
    }

    fn validate_weights(&self) -> Result<()> {
        let Some(weights) = &self.weights else { return Ok(()) };
        if weights.len() != self.train.len() {
            let (given, entries) = (weights.len(), self.train.len());
            return Err(bad_input!(
                "data.weights has {given} numbers, and needs one for each of data.train's {entries}"
            ));
        }
        if !(weights.iter().all(|&weight| weight >= 0.0) && weights.iter().sum::<f64>().is_normal()) {
            return Err(bad_input!("data.weights is {weights:?}, but must be finite, none below 0 and not all 0"));
        }
        Ok(())
    }
}

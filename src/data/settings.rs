//! The recipe's `[data]` table.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::template::Template;
use crate::error::bad_input;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataSettings {
    pub train: String,
    pub eval: Option<String>,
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
            train: String::new(),
            eval: None,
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
    pub fn validate(&self) -> Result<()> {
        if self.max_prompt_tokens == 0 {
            return Err(bad_input!("data.max_prompt_tokens must be at least 1"));
        }
        if self.template.is_some() && self.prompt_field.is_some() {
            return Err(bad_input!("data.template and data.prompt_field both say what the prompt is; set only one"));
        }
        self.template.as_deref().map(Template::new).transpose().map(drop)
    }
}

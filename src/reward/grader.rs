//! The math reward of one problem, which may accept several answers.

use std::borrow::Cow;

use super::math::{Reference, leaves_think_open};
use crate::console::excerpt;

pub struct MathGrader {
    references: Vec<Reference>,
    /// The prompt opened a think block.
    thinking: bool,
}

impl MathGrader {
    /// Whether a text can be a reference. The error finishes a sentence that starts with it.
    pub fn check(reference: &str) -> Result<(), String> {
        Reference::read(reference).map(drop)
    }

    pub fn new(prompt: &str, references: &[String]) -> Result<Self, String> {
        if references.is_empty() {
            return Err("the math reward needs a reference answer".to_owned());
        }
        let read =
            |text: &String| Reference::read(text).map_err(|fault| format!("the answer {} {fault}", excerpt(text)));
        let references = references.iter().map(read).collect::<Result<_, _>>()?;
        Ok(Self { references, thinking: leaves_think_open(&with_usual_tags(prompt)) })
    }

    /// `truncated` says that the completion hit `max_tokens`.
    pub fn accepts(&self, completion: &str, truncated: bool) -> bool {
        let completion = with_usual_tags(completion);
        self.references.iter().any(|reference| reference.accepts(&completion, self.thinking, truncated))
    }
}

/// Mistral's models spell the think tags in their own way.
fn with_usual_tags(text: &str) -> Cow<'_, str> {
    if text.contains("THINK]") {
        text.replace("[THINK]", "<think>").replace("[/THINK]", "</think>").into()
    } else {
        text.into()
    }
}

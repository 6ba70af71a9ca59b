//! A problem, as training and the rewards see it.

use serde_json::value::RawValue;

use crate::model::Message;
use crate::sequence::Transcript;

#[derive(Clone, Debug, Default)]
pub struct Problem {
    /// The row's number in the data, from 1. Rows that are left out count too.
    pub number: usize,
    /// Its entry's place in the list `data.train` or `data.eval`.
    pub entry: usize,
    /// What `source/NAME` calls the part of the data that it belongs to.
    pub source: Option<String>,
    /// As the model sees it, chat template included.
    pub prompt: String,
    pub prompt_ids: Vec<u32>,
    /// The start of the reply, with which the prompt ends.
    pub prefill: String,
    /// The reference answer as the data has it.
    pub answer: Option<String>,
    /// The members of `answer`, if it is a list of accepted answers and a `math` reward needs them.
    pub accepted: Vec<String>,
    /// The whole row, kept if the user's own code needs it.
    pub row: Option<Box<RawValue>>,
    /// The question with `data.system` and before any chat template, kept with `row`. Text is one message from the user.
    pub messages: Vec<Message>,
    /// Whether the row itself has a list of messages.
    pub is_conversation: bool,
    /// What `[sft]` learns from, with the assistant's tokens as the sampled ones.
    pub demonstration: Vec<Transcript>,
}

impl Problem {
    /// The tokens of each reply of the demonstration.
    pub fn replies(&self) -> impl Iterator<Item = &[u32]> {
        let sequences = self.demonstration.iter().map(|transcript| &transcript.sequence);
        sequences.flat_map(|sequence| sequence.sampled.iter().map(|span| &sequence.tokens[span.clone()]))
    }

    /// The answers of which any one counts as right.
    pub fn references(&self) -> &[String] {
        if self.accepted.is_empty() { self.answer.as_slice() } else { &self.accepted }
    }
}

/// What the rewards need of each row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// A reference answer that passes this check.
    pub reference: Option<CheckReference>,
    pub row: bool,
    /// An agent writes the prompt from the row, which therefore needs none.
    pub own_prompt: bool,
    /// An agent offers its own tools, and not the row's.
    pub own_tools: bool,
}

/// Its error finishes a sentence that starts with the text.
pub type CheckReference = fn(&str) -> Result<(), String>;

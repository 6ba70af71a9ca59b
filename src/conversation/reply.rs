//! From the text that the model sampled to an assistant's message.

use serde_json::Value;

use super::calls::{CallFormat, Found};
use crate::model::{Message, ToolCall};
use crate::random;

pub const THINK_TAGS: [(&str, &str); 2] = [("<think>", "</think>"), ("[THINK]", "[/THINK]")];
/// More than any tag or marker has.
const LONGEST_TAG_BYTES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub message: Message,
    /// One for each call that cannot be parsed. Its text stays in the content.
    pub faults: Vec<String>,
}

/// How one reply is read.
#[derive(Clone, Debug, Default)]
pub struct Reader {
    /// `None` where the request offers no tools.
    pub calls: Option<CallFormat>,
    /// Their schemas.
    pub tools: Vec<Value>,
    /// The tag that closes a think block which the prompt has opened.
    pub open_thought: Option<&'static str>,
    /// The reply ends before the first of these.
    pub stop_strings: Vec<String>,
}

impl Reader {
    pub fn thought_opened_by(prompt: &str) -> Option<&'static str> {
        THINK_TAGS.iter().find(|(open, _)| prompt.trim_end().ends_with(open)).map(|&(_, close)| close)
    }

    /// The calls' ids follow from `seed`.
    pub fn read(&self, text: &str, seed: u64) -> Reply {
        let (reasoning, answer) = self.split(text);
        let Found { content, calls, faults } = match self.calls {
            Some(format) => format.find(answer, &self.tools),
            None => Found { content: answer.to_owned(), ..Found::default() },
        };
        let content = if calls.is_empty() {
            Some(content)
        } else if content.trim_end().is_empty() {
            None
        } else {
            Some(content.trim_end().to_owned())
        };
        // Mistral's templates insist on nine characters.
        let id = |index| format!("{:09x}", random::draw(!seed, index) >> 28);
        let tool_calls = (0..).zip(calls).map(|(index, function)| ToolCall { id: Some(id(index)), function }).collect();
        let reasoning_content = reasoning.map(str::to_owned);
        let message =
            Message { role: "assistant".into(), content, reasoning_content, tool_calls, ..Message::default() };
        Reply { message, faults }
    }

    /// The reasoning and the content of an unfinished reply, as far as no later text can change them.
    pub fn settled<'text>(&self, text: &'text str) -> (&'text str, &'text str) {
        let held_back = self.stop_strings.iter().map(String::len).fold(LONGEST_TAG_BYTES, usize::max);
        let settle =
            |text: &'text str| text[..text.floor_char_boundary(text.len().saturating_sub(held_back))].trim_end();
        let (reasoning, answer) = self.split(text);
        let reasoning = reasoning.unwrap_or_default();
        if answer.is_empty() {
            return (settle(reasoning), "");
        }
        let first_call = self.calls.and_then(|format| format.next_call(answer));
        (reasoning, settle(&answer[..first_call.unwrap_or(answer.len())]))
    }

    /// The think block that the reply starts with, and the rest.
    fn split<'text>(&self, text: &'text str) -> (Option<&'text str>, &'text str) {
        let first_stop = self.stop_strings.iter().filter_map(|stop| text.find(stop)).min();
        let text = &text[..first_stop.unwrap_or(text.len())];
        let opened = THINK_TAGS.iter().find_map(|&(open, close)| Some((text.trim_start().strip_prefix(open)?, close)));
        let Some((thought, close)) = opened.or(self.open_thought.map(|close| (text, close))) else {
            return (None, text);
        };
        let (reasoning, answer) = thought.split_once(close).unwrap_or((thought, ""));
        (Some(reasoning.trim()), answer.trim_start())
    }
}

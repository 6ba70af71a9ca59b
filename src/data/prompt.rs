//! From a conversation to the text that the model sees.

use serde_json::Value as Json;

use super::messages::{Conversation, is_reply};
use super::settings::{DataSettings, Prefill};
use crate::console::excerpt;
use crate::model::{ChatOptions, Message, Tokenizer};

const THINK: &str = "<think>";

pub struct Prompt {
    pub text: String,
    /// The start of the reply, with which `text` ends.
    pub prefill: String,
}

/// The model's chat template, with the recipe's settings for it.
#[derive(Clone, Copy)]
pub struct Renderer<'run> {
    pub settings: &'run DataSettings,
    pub tokenizer: &'run Tokenizer,
}

impl Renderer<'_> {
    pub fn uses_chat(self) -> bool {
        self.settings.chat && self.tokenizer.has_chat_template()
    }

    /// Puts `data.system` in front of messages that have none of their own.
    pub fn add_system(self, messages: &mut Vec<Message>) {
        if let Some(system) = &self.settings.system
            && self.uses_chat()
        {
            Message::add_default_system(messages, system);
        }
    }

    pub fn render(self, messages: &[Message], tools: &[Json], add_generation_prompt: bool) -> Result<String, String> {
        let options = ChatOptions { tools, thinking: self.settings.thinking, add_generation_prompt };
        self.tokenizer.render_chat(messages, options).map_err(|error| format!("{error:#}"))
    }

    /// The prompt for the assistant's next reply, or for the rest of its last one.
    pub fn prompt(self, Conversation { messages, tools }: &Conversation) -> Result<Prompt, String> {
        let (question, begun) = match messages.split_last() {
            Some((last, earlier)) if is_reply(last) => (earlier, Some(last)),
            _ => (&messages[..], None),
        };
        let prefill = match (&self.settings.prefill, begun) {
            (Some(Prefill::LastMessage(true)), Some(begun)) => begun.text(),
            (_, Some(_)) => {
                return Err("the messages end with the assistant's, which would give the answer away. \
                            data.prefill = true continues that message, and [sft] learns from it"
                    .to_owned());
            }
            (Some(Prefill::Text(text)), None) => text,
            (_, None) => "",
        };
        let mut text = self.question(question, tools)?;
        if prefill.starts_with(THINK) && text.trim_end().ends_with(THINK) {
            // The template has opened the block already.
            text.truncate(text.trim_end().len() - THINK.len());
        }
        // Templates take a think block in a message for a finished one, and rewrite it.
        let continued =
            if begun.is_some() && !prefill.contains(THINK) { self.continued(messages, tools) } else { None };
        Ok(Prompt { text: continued.unwrap_or(text + prefill), prefill: prefill.to_owned() })
    }

    /// The text up to where the assistant answers.
    pub fn question(self, messages: &[Message], tools: &[Json]) -> Result<String, String> {
        if messages.last().is_none_or(|last| last.text().trim().is_empty() && last.role != "tool") {
            return Err("the prompt is empty".to_owned());
        }
        if !self.uses_chat() {
            return match messages {
                [only] => Ok(only.text().to_owned()),
                _ => Err("a prompt of several messages needs a chat template; data.template can join them".to_owned()),
            };
        }
        let prompt = self.render(messages, tools, true)?;
        let question = messages.iter().rposition(|message| message.role != "system").unwrap_or(messages.len() - 1);
        if self.leaves_out(messages, tools, &prompt, question) {
            return Err(format!(
                "the model's chat template leaves the question, a message with the role {}, out of the prompt. Mend \
                 the template or the role, or do without a template: data.chat = false",
                excerpt(&messages[question].role)
            ));
        }
        Ok(prompt)
    }

    /// The text up to the end of the last message's content, as transformers' `continue_final_message` gives it.
    fn continued(self, messages: &[Message], tools: &[Json]) -> Option<String> {
        const END: &str = "THE_REPLY_GOES_ON_HERE";
        if !self.uses_chat() {
            return None;
        }
        let mut marked = messages.to_vec();
        marked.last_mut()?.content.get_or_insert_default().push_str(END);
        let text = self.render(&marked, tools, false).ok()?;
        Some(text.rsplit_once(END)?.0.to_owned())
    }

    /// A template may trim or escape a message, so its text cannot be looked for. Instead it is changed.
    fn leaves_out(self, messages: &[Message], tools: &[Json], prompt: &str, index: usize) -> bool {
        let mut changed = messages.to_vec();
        changed[index].content.get_or_insert_default().push_str(" and more");
        self.render(&changed, tools, true).is_ok_and(|other| other == prompt)
    }

    /// The settings and messages that never reach the model, judged by one row.
    pub fn warnings(self, Conversation { messages, tools }: &Conversation) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.uses_chat() {
            if self.settings.system.is_some() || self.settings.thinking.is_some() {
                warnings.push("without a chat template, data.system and data.thinking have no effect".to_owned());
            }
            return warnings;
        }
        let asked = messages.iter().rposition(|message| !is_reply(message)).map_or(0, |last| last + 1);
        let messages = &messages[..asked];
        let Ok(prompt) = self.render(messages, tools, true) else { return warnings };
        let is_same_with = |tools, thinking| {
            let other = self.tokenizer.render_chat(messages, ChatOptions::prompt(tools, thinking));
            other.is_ok_and(|other| other == prompt)
        };
        if self.settings.thinking.is_some_and(|thinking| is_same_with(tools, Some(!thinking))) {
            warnings.push(
                "data.thinking has no effect: the chat template writes the same prompt with it on and off".to_owned(),
            );
        }
        if !tools.is_empty() && is_same_with(&[], self.settings.thinking) {
            warnings.push("the chat template leaves the `tools` column out of the prompt".to_owned());
        }
        let is_left_out =
            |&index: &usize| messages[index].tool_calls.is_empty() && self.leaves_out(messages, tools, &prompt, index);
        if let Some(index) = (0..messages.len()).find(is_left_out) {
            let role = excerpt(&messages[index].role);
            warnings.push(format!("the chat template leaves a message with the role {role} out of the prompt"));
        }
        warnings
    }
}

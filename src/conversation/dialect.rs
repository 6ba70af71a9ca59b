//! How one model is spoken to: messages to tokens, and tokens to text.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::calls::{CallFormat, MARKERS};
use super::reply::Reader;
use crate::error::bad_input;
use crate::model::{ChatOptions, Message, Model, Tokenizer};

/// Stands where the model's own reply does, while the template writes what follows it.
const STAND_IN: &str = "a0f3 the reply that was sampled 7c1e";

#[derive(Clone, Copy)]
pub struct Dialect<'model> {
    pub tokenizer: &'model Tokenizer,
    pub stop_ids: &'model [u32],
    pub calls: CallFormat,
    thinking: Option<bool>,
}

/// What the chat template wrote, up to where the assistant answers.
pub struct Rendered {
    pub tokens: Vec<u32>,
    pub open_thought: Option<&'static str>,
}

impl<'model> Dialect<'model> {
    pub fn new(model: &'model Model, thinking: Option<bool>) -> Result<Self> {
        let template = model.tokenizer.chat_template().ok_or_else(|| {
            let folder = model.folder.display();
            bad_input!("{folder} has no chat template, which conversations need: add a chat_template.jinja to it")
        })?;
        let calls = CallFormat::of_template(template);
        Ok(Self { tokenizer: &model.tokenizer, stop_ids: &model.stop_ids, calls, thinking })
    }

    pub fn render(&self, messages: &[Message], tools: &[Value]) -> Result<Rendered> {
        let rendered = self.encode(&self.write(messages, tools)?)?;
        ensure!(!rendered.tokens.is_empty(), "the messages have no tokens");
        Ok(rendered)
    }

    /// What follows `reply`, the tokens that were sampled for `messages[at]`. Templates rewrite earlier replies, so
    /// those are never rendered again. `None` where the template does not show where that reply ends.
    pub fn render_after(
        &self,
        messages: &[Message],
        tools: &[Value],
        at: usize,
        reply: &[u32],
    ) -> Result<Option<Rendered>> {
        let mut messages = messages.to_vec();
        messages[at] = Message::new("assistant", STAND_IN);
        let Ok(text) = self.write(&messages, tools) else { return Ok(None) };
        let [_, suffix] = text.split(STAND_IN).collect::<Vec<_>>()[..] else { return Ok(None) };
        let mut rendered = self.encode(suffix)?;
        // A reply that stopped by itself has closed its turn already.
        if reply.last().is_some_and(|last| self.stop_ids.contains(last))
            && let Some(end) = rendered.tokens.iter().position(|token| self.stop_ids.contains(token))
            && self.tokenizer.decode_with_special_tokens(&rendered.tokens[..end])?.trim().is_empty()
        {
            rendered.tokens.drain(..=end);
        }
        Ok(Some(rendered))
    }

    /// A reply's text, without its stop token.
    pub fn text(&self, reply: &[u32]) -> Result<String> {
        let stopped = reply.last().is_some_and(|last| self.stop_ids.contains(last));
        self.tokenizer.decode_keeping(&reply[..reply.len() - usize::from(stopped)], &MARKERS)
    }

    pub fn write(&self, messages: &[Message], tools: &[Value]) -> Result<String> {
        self.tokenizer.render_chat(messages, ChatOptions::prompt(tools, self.thinking))
    }

    fn encode(&self, text: &str) -> Result<Rendered> {
        Ok(Rendered { tokens: self.tokenizer.encode(text, false)?, open_thought: Reader::thought_opened_by(text) })
    }
}

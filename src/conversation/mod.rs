//! An episode's requests and replies, token for token. It knows neither the device nor HTTP.
//!
//! Turns form a tree. A request that holds one of our replies continues that turn's very tokens, a retry is a sibling,
//! and a rewritten history is another root.

mod calls;
mod dialect;
mod parameters;
mod reply;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde_json::Value;

pub use dialect::Dialect;
pub use reply::{Reader, Reply};

use crate::model::Message;
use crate::rollout::SampledTurn;
use crate::sequence::{Sequence, Transcript};
use dialect::Rendered;

/// A request, as tokens.
#[derive(Debug)]
pub struct Prompt {
    /// The turn that it continues.
    parent: Option<usize>,
    messages: Vec<Message>,
    tools: Vec<Value>,
    /// All tokens before the reply.
    pub context: Vec<u32>,
    /// So many of them belong to the first request of its branch.
    pub root_tokens: usize,
    pub open_thought: Option<&'static str>,
}

impl Prompt {
    pub fn message_count(&self) -> usize {
        self.messages.len()
    }
}

/// A request with the reply that it was sent.
#[derive(Debug)]
pub struct Exchange {
    pub prompt: Prompt,
    pub sampled: SampledTurn,
    /// Before it was parsed.
    pub text: String,
    pub reply: Reply,
}

#[derive(Debug, Default)]
pub struct Conversation {
    turns: Vec<Exchange>,
}

impl Conversation {
    pub fn prompt(&self, dialect: &Dialect<'_>, messages: Vec<Message>, tools: Vec<Value>) -> Result<Prompt> {
        let messages: Vec<Message> = messages.into_iter().map(for_template).collect();
        let continued = self.turns.iter().enumerate().filter(|(_, turn)| turn.is_continued_by(&messages, &tools));
        // Of equal turns, this is the newest.
        if let Some((index, turn)) = continued.max_by_key(|(_, turn)| turn.prompt.messages.len())
            && let Some(Rendered { tokens, open_thought }) =
                dialect.render_after(&messages, &tools, turn.prompt.messages.len(), &turn.sampled.tokens)?
        {
            let context = [&turn.prompt.context[..], &turn.sampled.tokens, &tokens].concat();
            let root_tokens = turn.prompt.root_tokens;
            return Ok(Prompt { parent: Some(index), messages, tools, context, root_tokens, open_thought });
        }
        let Rendered { tokens, open_thought } = dialect.render(&messages, &tools)?;
        Ok(Prompt { parent: None, messages, tools, root_tokens: tokens.len(), context: tokens, open_thought })
    }

    pub fn push(&mut self, exchange: Exchange) {
        self.turns.push(exchange);
    }

    /// The turns whose replies the agent can have used.
    pub fn used(&self) -> impl Iterator<Item = &Exchange> {
        (0..self.turns.len()).filter(|&index| self.is_used(index)).map(|index| &self.turns[index])
    }

    /// The last request's messages, and its reply.
    pub fn messages(&self) -> Vec<Message> {
        let Some(last) = self.used().last() else { return Vec::new() };
        last.prompt.messages.iter().cloned().chain([for_template(last.reply.message.clone())]).collect()
    }

    /// One for each branch. A turn that several branches share counts as sampled only in the first.
    pub fn transcripts(&self) -> Vec<Transcript> {
        let mut is_taken = vec![false; self.turns.len()];
        let leaves = (0..self.turns.len()).filter(|&index| self.is_used(index) && !self.is_continued(index));
        leaves.map(|leaf| self.transcript(leaf, &mut is_taken)).collect()
    }

    /// The branch that ends in `leaf`. Its turns that are not taken yet count as sampled, and are taken afterwards.
    fn transcript(&self, leaf: usize, is_taken: &mut [bool]) -> Transcript {
        let Exchange { prompt, sampled, .. } = &self.turns[leaf];
        let (root, given) = prompt.context.split_at(prompt.root_tokens);
        let after_root = [given, &sampled.tokens].concat();
        let leaf_to_root: Vec<_> =
            std::iter::successors(Some(leaf), |&index| self.turns[index].prompt.parent).collect();
        let mut sequence = Sequence::default();
        for index in leaf_to_root.into_iter().rev() {
            if is_taken[index] {
                continue;
            }
            is_taken[index] = true;
            let turn = &self.turns[index];
            let reply_start = turn.prompt.context.len() - root.len();
            sequence.tokens.extend(&after_root[sequence.tokens.len()..reply_start]);
            turn.sampled.push_to(&mut sequence);
        }
        Transcript { prompt: root.to_vec(), sequence }
    }

    fn is_continued(&self, index: usize) -> bool {
        self.turns.iter().any(|turn| turn.prompt.parent == Some(index))
    }

    /// Of the replies to one request, those that were continued are used, or else the last.
    fn is_used(&self, index: usize) -> bool {
        let is_sibling = |&other: &usize| self.turns[other].prompt.context == self.turns[index].prompt.context;
        let mut siblings = (0..self.turns.len()).filter(is_sibling);
        self.is_continued(index) || siblings.all(|other| other <= index && !self.is_continued(other))
    }
}

impl Exchange {
    fn is_continued_by(&self, messages: &[Message], tools: &[Value]) -> bool {
        let Prompt { messages: asked, tools: offered, .. } = &self.prompt;
        let Some(echo) = messages.get(asked.len()) else { return false };
        let replies = [for_template(self.reply.message.clone()), Message::new("assistant", &self.text)];
        offered == tools
            && replies.iter().any(|reply| say_the_same(reply, echo))
            && asked.iter().zip(messages).all(|(earlier, now)| say_the_same(earlier, now))
    }
}

/// Clients drop reasoning, trim replies, and write a call's arguments again with other spaces.
fn say_the_same(earlier: &Message, now: &Message) -> bool {
    if earlier.role != "assistant" || now.role != "assistant" {
        return earlier == now;
    }
    let functions = |message: &Message| message.tool_calls.iter().map(|call| call.function.clone()).collect::<Vec<_>>();
    let reasoning = earlier.reasoning_content.as_ref().zip(now.reasoning_content.as_ref());
    earlier.text().trim() == now.text().trim()
        && functions(earlier) == functions(now)
        && reasoning.is_none_or(|(earlier, now)| now.is_empty() || earlier.trim() == now.trim())
}

/// From OpenAI's form to transformers': templates expect text as the content, and an object as the arguments.
fn for_template(mut message: Message) -> Message {
    message.content.get_or_insert_default();
    for call in &mut message.tool_calls {
        if let Some(Ok(object @ Value::Object(_))) = call.function.arguments.as_str().map(serde_json::from_str) {
            call.function.arguments = object;
        }
    }
    message
}

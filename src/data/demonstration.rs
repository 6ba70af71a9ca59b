//! From a conversation to what `[sft]` learns from: its tokens, with the assistant's marked as sampled.

use std::ops::Range;

use anyhow::Result;
use serde_json::Value as Json;

use super::messages::{Conversation, is_reply};
use super::prompt::Renderer;
use crate::model::{Message, Model};
use crate::sequence::{Sequence, Transcript};

/// What reading rows under `[sft]` takes.
pub struct Supervision<'run> {
    pub completion_field: Option<&'run str>,
    /// The most tokens of one transcript, its prompt included.
    pub max_tokens: usize,
    /// The text of each token that ends a turn. The first ends those that the template leaves open.
    stops: Vec<String>,
}

/// A text, and the bytes of it that the assistant wrote.
pub struct Script {
    pub text: String,
    replies: Vec<Range<usize>>,
}

impl<'run> Supervision<'run> {
    pub fn new(model: &Model, completion_field: Option<&'run str>, max_tokens: usize) -> Result<Self> {
        let mut ids = model.stop_ids.clone();
        // The tokenizer's own end comes first.
        ids.sort_by_key(|&id| Some(id) != model.tokenizer.special_id("eos_token"));
        let stops = ids.iter().map(|&id| model.tokenizer.decode_with_special_tokens(&[id]));
        Ok(Self { completion_field, max_tokens, stops: stops.collect::<Result<_>>()? })
    }

    /// Each of the assistant's messages from number `first` on, after the prompt that a rollout would have there.
    /// Turns share a script for as long as the template leaves the earlier text as it was.
    pub fn scripts(
        &self,
        renderer: Renderer<'_>,
        Conversation { messages, tools }: &Conversation,
        first: usize,
    ) -> Result<Vec<Script>, String> {
        let mut scripts: Vec<Script> = Vec::new();
        // A greeting that nothing comes before has no prompt.
        for turn in (first.max(1)..messages.len()).filter(|&turn| is_learned(&messages[turn])) {
            let (text, start) = self.turn(renderer, &messages[..=turn], tools)?;
            let earlier = scripts.pop_if(|script| text[..start].starts_with(&script.text));
            let mut replies = earlier.map(|script| script.replies).unwrap_or_default();
            replies.push(start..text.len());
            scripts.push(Script { text, replies });
        }
        if scripts.is_empty() {
            return Err("it has no reply of the assistant's to learn from".to_owned());
        }
        Ok(scripts)
    }

    /// Whether some reply's reasoning is in none of the scripts.
    pub fn loses_reasoning(&self, renderer: Renderer<'_>, conversation: &Conversation, first: usize) -> bool {
        let Ok(scripts) = self.scripts(renderer, conversation, first) else { return false };
        let mut thoughts =
            conversation.messages[first..].iter().filter(|message| is_learned(message)).filter_map(|reply| {
                let in_content = || reply.text().split_once("</think>")?.0.rsplit("<think>").next();
                reply.reasoning_content.as_deref().or_else(in_content)
            });
        thoughts.any(|thought| !scripts.iter().any(|script| script.text.contains(thought.trim())))
    }

    /// The text up to the last message's stop token, and where that message starts in it.
    fn turn(&self, renderer: Renderer<'_>, messages: &[Message], tools: &[Json]) -> Result<(String, usize), String> {
        let (reply, earlier) = messages.split_last().expect("a turn has a message");
        if reply.text().trim().is_empty() && reply.tool_calls.is_empty() && reply.reasoning_content.is_none() {
            return Err("a reply of the assistant's is empty".to_owned());
        }
        if let Some(stop) = self.first_stop(reply.text()).filter(|stop| stop.end < reply.text().trim_end().len()) {
            return Err(format!("a reply goes on after {:?}, which ends the assistant's turn", &reply.text()[stop]));
        }
        // A reply that is only a tool call may stand before another.
        let prompt = match earlier.last() {
            Some(last) if is_reply(last) && renderer.uses_chat() => renderer.render(earlier, tools, true)?,
            _ => renderer.question(earlier, tools)?,
        };
        let (mut text, start) = if renderer.uses_chat() {
            templated_turn(renderer, messages, tools, prompt)?
        } else if reply.tool_calls.is_empty() {
            (format!("{prompt}{}", reply.text()), prompt.len())
        } else {
            return Err("tool calls need a chat template".to_owned());
        };
        match self.first_stop(&text[start..]) {
            Some(stop) => text.truncate(start + stop.end),
            None => {
                text.truncate(start + text[start..].trim_end().len());
                text += self.stops.first().map_or("", String::as_str);
            }
        }
        Ok((text, start))
    }

    fn first_stop(&self, text: &str) -> Option<Range<usize>> {
        let found = self.stops.iter().filter_map(|stop| text.find(stop.as_str()).map(|at| at..at + stop.len()));
        found.filter(|stop| !stop.is_empty()).min_by_key(|stop| stop.start)
    }
}

fn is_learned(message: &Message) -> bool {
    is_reply(message) && !message.is_masked
}

/// The conversation as the template writes it, and where its last message starts. `prompt` asks for that message.
fn templated_turn(
    renderer: Renderer<'_>,
    messages: &[Message],
    tools: &[Json],
    prompt: String,
) -> Result<(String, usize), String> {
    let (reply, earlier) = messages.split_last().expect("a turn has a message");
    let with_reply = |reply| renderer.render(&[earlier, &[reply]].concat(), tools, false);
    let whole = renderer.render(messages, tools, false)?;
    // A private-use character, which no real reply starts with.
    let other = with_reply(Message::new("assistant", "\u{e000}"))?;
    if other == whole {
        return Err("the model's chat template leaves the assistant's reply out".to_owned());
    }
    if !reply.tool_calls.is_empty()
        && with_reply(Message { tool_calls: Vec::new(), ..reply.clone() }).is_ok_and(|without| without == whole)
    {
        return Err("the model's chat template leaves `tool_calls` out. Write the calls into `content`, as the model \
                    is to write them"
            .to_owned());
    }
    // The prompt may end in more than a finished turn starts with, such as an empty think block.
    if whole.starts_with(&prompt) || whole.starts_with(&renderer.render(earlier, tools, false)?) {
        let start = shared_start(&whole, &prompt);
        return Ok((whole, start));
    }
    // The template writes earlier messages another way once a reply follows, as when it moves the system message.
    Ok((format!("{prompt}{}", &whole[shared_start(&whole, &other)..]), prompt.len()))
}

/// In bytes.
fn shared_start(first: &str, second: &str) -> usize {
    first.chars().zip(second.chars()).take_while(|(one, other)| one == other).map(|(one, _)| one.len_utf8()).sum()
}

impl Script {
    pub fn prompt(&self) -> &str {
        &self.text[..self.replies[0].start]
    }

    /// The text is tokenized whole, as transformers does it. A token that reaches into a reply belongs to it.
    pub fn transcript(&self, renderer: Renderer<'_>) -> Result<Transcript, String> {
        let encoded = renderer.tokenizer.encode_with_ends(&self.text, !renderer.uses_chat());
        let (mut prompt, ends) = encoded.map_err(|error| format!("{error:#}"))?;
        let span = |reply: &Range<usize>| {
            Some(ends.iter().position(|&end| end > reply.start)?..ends.iter().position(|&end| end >= reply.end)? + 1)
        };
        let spans: Vec<_> = self.replies.iter().map(span).collect::<Option<_>>().ok_or("a reply has no tokens")?;
        let (start, end) = (spans[0].start, spans[spans.len() - 1].end);
        if start == 0 {
            return Err("the prompt has no tokens".to_owned());
        }
        let tokens = prompt[start..end].to_vec();
        prompt.truncate(start);
        let sampled = spans.iter().map(|span| span.start - start..span.end - start).collect();
        Ok(Transcript { prompt, sequence: Sequence { tokens, sampled, logprobs: Vec::new() } })
    }
}

//! A request on its way through the scheduler: from a call to a turn, and from the sampled tokens to a response.

use anyhow::Result;

use super::response::Responder;
use super::{ApiError, Call};
use crate::backend::Sampling;
use crate::conversation::{Conversation, Dialect, Exchange, Prompt, Reader};
use crate::model::Tokenizer;
use crate::rollout::{SampledTurn, Turn};

/// What holds for every request.
pub struct Rules<'a> {
    pub dialect: Dialect<'a>,
    pub max_context: usize,
    /// Of one reply.
    pub max_tokens: usize,
    /// Unlike a request's own, these stay in the reply.
    pub stop_strings: &'a [String],
}

pub struct Pending {
    prompt: Prompt,
    reader: Reader,
    seed: u64,
    responder: Responder,
    /// The request's own `max_tokens` is below what the rules allow.
    pub limits_itself: bool,
}

/// Why a request was refused. The client has been sent the error already.
pub enum Refused {
    TooLong,
    Invalid,
}

impl Pending {
    pub fn start(
        Call { mut request, responder, .. }: Call,
        conversation: &Conversation,
        rules: &Rules<'_>,
        sampling: Sampling,
        seed: u64,
    ) -> Result<(Self, Turn), Refused> {
        let max_context = rules.max_context;
        let bytes = request.prompt_bytes();
        // Tokenizing megabytes takes seconds and gigabytes, while every other request waits.
        if bytes / Tokenizer::MAX_BYTES_PER_TOKEN > max_context {
            let message = format!("the messages have {bytes} bytes, and agent.max_context is {max_context} tokens");
            responder.refuse(ApiError::too_long(message));
            return Err(Refused::TooLong);
        }
        let calls = request.allows_calls().then_some(rules.dialect.calls);
        let messages = std::mem::take(&mut request.messages);
        let tools = request.tools.take().unwrap_or_default();
        let prompt = match conversation.prompt(&rules.dialect, messages, tools.clone()) {
            Ok(prompt) => prompt,
            Err(error) => {
                responder.refuse(ApiError::invalid(format!("{error:#}")));
                return Err(Refused::Invalid);
            }
        };
        let tokens = prompt.context.len();
        if tokens >= max_context {
            let message = format!("the messages have {tokens} tokens, and agent.max_context is {max_context}");
            responder.refuse(ApiError::too_long(message));
            return Err(Refused::TooLong);
        }
        let allowed = rules.max_tokens.min(max_context - tokens);
        let reader = Reader { calls, tools, open_thought: prompt.open_thought, stop_strings: request.stop_strings() };
        let turn = Turn {
            context: prompt.context.clone(),
            prompt_tokens: prompt.root_tokens,
            max_tokens: request.max_tokens().unwrap_or(allowed).min(allowed),
            sampling,
            seed,
            stop_strings: [rules.stop_strings, &reader.stop_strings].concat(),
        };
        Ok((Self { prompt, reader, seed, responder, limits_itself: turn.max_tokens < allowed }, turn))
    }

    pub fn has_hung_up(&self) -> bool {
        self.responder.has_hung_up()
    }

    /// Shows a client that streams what has been sampled so far.
    pub fn show(&mut self, dialect: &Dialect<'_>, tokens: &[u32]) -> Result<()> {
        if self.responder.streams {
            let text = dialect.text(tokens)?;
            let (reasoning, content) = self.reader.settled(&text);
            self.responder.stream(reasoning, content);
        }
        Ok(())
    }

    pub fn finish(self, dialect: &Dialect<'_>, sampled: SampledTurn) -> Result<Exchange> {
        let text = dialect.text(&sampled.tokens)?;
        let exchange = Exchange { prompt: self.prompt, sampled, reply: self.reader.read(&text, self.seed), text };
        self.responder.finish(&exchange);
        Ok(exchange)
    }
}

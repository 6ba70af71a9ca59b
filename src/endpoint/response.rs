//! A reply in OpenAI's format, whole or as a stream of server-sent events.

use std::time::SystemTime;

use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;

use super::{ApiError, ChatRequest};
use crate::conversation::Exchange;

/// What the connection's task is handed.
pub enum Piece {
    Refusal(ApiError),
    Whole(Value),
    /// The data of one event of a stream.
    Event(String),
}

/// The way back to one client.
pub struct Responder {
    pieces: UnboundedSender<Piece>,
    /// The fields that the response, or each of its chunks, starts with.
    head: Value,
    pub streams: bool,
    streams_usage: bool,
    /// `None` before the first chunk.
    streamed: Option<Streamed>,
}

/// The bytes of a reply that have been sent.
#[derive(Clone, Copy, Default)]
struct Streamed {
    reasoning: usize,
    content: usize,
}

impl Responder {
    pub fn new(pieces: UnboundedSender<Piece>, request: &ChatRequest, model: &str) -> Self {
        let streams = request.streams();
        let head = json!({
            "id": format!("chatcmpl-{:016x}", rand::random::<u64>()),
            "object": if streams { "chat.completion.chunk" } else { "chat.completion" },
            "created": now(),
            "model": model,
        });
        Self { pieces, head, streams, streams_usage: request.streams_usage(), streamed: None }
    }

    pub fn has_hung_up(&self) -> bool {
        self.pieces.is_closed()
    }

    pub fn refuse(self, error: ApiError) {
        self.send(Piece::Refusal(error));
    }

    /// Sends what is new of the reply's start.
    pub fn stream(&mut self, reasoning: &str, content: &str) {
        if self.streamed.is_none() {
            self.send_delta(json!({"role": "assistant", "content": ""}));
        }
        let mut streamed = self.streamed.unwrap_or_default();
        self.send_new_text("reasoning_content", reasoning, &mut streamed.reasoning);
        self.send_new_text("content", content, &mut streamed.content);
        self.streamed = Some(streamed);
    }

    fn send_new_text(&self, key: &str, text: &str, sent_bytes: &mut usize) {
        let new = text.get(*sent_bytes..).unwrap_or_default();
        if !new.is_empty() {
            self.send_delta(json!({ key: new }));
            *sent_bytes = text.len();
        }
    }

    pub fn finish(mut self, Exchange { prompt, sampled, reply, .. }: &Exchange) {
        let message = &reply.message;
        let usage = json!({
            "prompt_tokens": prompt.context.len(),
            "completion_tokens": sampled.tokens.len(),
            "total_tokens": prompt.context.len() + sampled.tokens.len(),
        });
        let reason = if sampled.truncated {
            "length"
        } else if message.tool_calls.is_empty() {
            "stop"
        } else {
            "tool_calls"
        };
        let mut choice = json!({"index": 0, "finish_reason": reason, "logprobs": null});
        if !reply.faults.is_empty() {
            choice["tool_call_errors"] = json!(reply.faults);
        }
        if !self.streams {
            choice["message"] = json!(message);
            return self.send(Piece::Whole(self.body(json!([choice]), usage)));
        }
        self.stream(message.reasoning_content.as_deref().unwrap_or_default(), message.text());
        for (index, call) in message.tool_calls.iter().enumerate() {
            let mut call = json!(call);
            call["index"] = index.into();
            self.send_delta(json!({"tool_calls": [call]}));
        }
        choice["delta"] = json!({});
        if self.streams_usage {
            self.send_chunk(json!([choice]), Value::Null);
            self.send_chunk(json!([]), usage);
        } else {
            self.send_chunk(json!([choice]), usage);
        }
        self.send(Piece::Event("[DONE]".into()));
    }

    fn send_delta(&self, delta: Value) {
        self.send_chunk(json!([{"index": 0, "delta": delta, "finish_reason": null}]), Value::Null);
    }

    fn send_chunk(&self, choices: Value, usage: Value) {
        self.send(Piece::Event(self.body(choices, usage).to_string()));
    }

    fn body(&self, choices: Value, usage: Value) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices;
        body["usage"] = usage;
        body
    }

    /// A client that has hung up is no fault.
    fn send(&self, piece: Piece) {
        self.pieces.send(piece).ok();
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

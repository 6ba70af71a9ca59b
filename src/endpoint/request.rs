//! A request for a chat completion, and the errors that refuse one.

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::backend::Sampling;
use crate::console::excerpt;
use crate::model::Message;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// Below it, logits overflow, and the likeliest token is all but certain.
const LOWEST_TEMPERATURE: f32 = 1e-3;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn too_long(message: String) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    pub fn wrong_key() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is not that of a running episode")
    }

    pub fn to_json(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
    }
}

/// Fields that are not listed are ignored.
#[derive(Debug, Deserialize)]
#[serde(expecting = "an object with `messages`")]
pub struct ChatRequest {
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    stop: Option<Stop>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    n: Option<i64>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    pub seed: Option<i64>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "`stop` must be text, or a list of texts")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Debug, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl ChatRequest {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let mut request: Self = serde_json::from_slice(body)
            .map_err(|error| ApiError::invalid(format!("the body is no chat completion request: {error}")))?;
        request.check().map_err(ApiError::invalid)?;
        let developers = request.messages.iter_mut().filter(|message| message.role == "developer");
        developers.for_each(|message| message.role = "system".into());
        Ok(request)
    }

    fn check(&self) -> Result<(), String> {
        let is_unnamed = |tool: &Value| !tool.get("function").unwrap_or(tool)["name"].is_string();
        let may_be_silent = |message: &Message| matches!(&*message.role, "assistant" | "tool");
        if self.messages.is_empty() {
            Err("`messages` is empty".into())
        } else if let Some(message) = self.messages.iter().find(|message| !ROLES.contains(&message.role.as_str())) {
            Err(format!("a message has the role {}; the roles are {}", excerpt(&message.role), ROLES.join(", ")))
        } else if self.messages.iter().any(|message| message.content.is_none() && !may_be_silent(message)) {
            Err("a message of the user or the system has no `content`".into())
        } else if self.tools.iter().flatten().any(is_unnamed) {
            Err("each of `tools` needs a `function` with a `name`".into())
        } else if self.max_completion_tokens.or(self.max_tokens).is_some_and(|tokens| tokens < 1) {
            Err("`max_tokens` must be at least 1".into())
        } else if self.n.is_some_and(|count| count != 1) {
            Err("`n` must be 1: send a request for each reply".into())
        } else {
            Ok(())
        }
    }

    /// Of the messages and the tools, as JSON.
    pub fn prompt_bytes(&self) -> usize {
        serde_json::to_vec(&(&self.messages, &self.tools)).map_or(0, |json| json.len())
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.max_completion_tokens.or(self.max_tokens).map(|tokens| tokens as usize)
    }

    pub fn default_to_max_tokens(&mut self, tokens: usize) {
        self.max_tokens.get_or_insert(tokens as i64);
    }

    pub fn stop_strings(&self) -> Vec<String> {
        let strings = match &self.stop {
            None => &[][..],
            Some(Stop::One(string)) => std::slice::from_ref(string),
            Some(Stop::Many(strings)) => strings,
        };
        strings.iter().filter(|string| !string.is_empty()).cloned().collect()
    }

    pub fn allows_calls(&self) -> bool {
        self.tools.as_ref().is_some_and(|tools| !tools.is_empty()) && self.tool_choice != Some("none".into())
    }

    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    /// As in vLLM, a `top_k` below 1 keeps every token.
    pub fn sampling(&self, default_temperature: f32) -> Result<Sampling, ApiError> {
        let temperature = self.temperature.unwrap_or(default_temperature);
        if !(0.0..=100.0).contains(&temperature) {
            return Err(ApiError::invalid(format!("`temperature` is {temperature}, but must be from 0 to 100")));
        } else if let Some(top_p) = self.top_p.filter(|top_p| !(0.0..=1.0).contains(top_p)) {
            return Err(ApiError::invalid(format!("`top_p` is {top_p}, but must be from 0 to 1")));
        } else if temperature < LOWEST_TEMPERATURE || self.top_p == Some(0.0) {
            return Ok(Sampling::GREEDY);
        }
        let top_k = self.top_k.filter(|&top_k| top_k > 0).map(|top_k| top_k.min(i32::MAX.into()) as usize);
        Ok(Sampling { temperature, top_k, top_p: self.top_p })
    }
}

//! A chat's messages, as OpenAI's API and transformers write them.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// A field that is null reads as one that is absent, since Parquet and OpenAI's clients write every field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    #[serde(default, deserialize_with = "text_or_parts")]
    pub content: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, deserialize_with = "list_or_null", skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The speaker or, in a tool's result, the tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// A reply with `"weight": 0`, which `[sft]` reads but does not learn.
    #[serde(skip)]
    pub is_masked: bool,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: Some(content.to_owned()), ..Self::default() }
    }

    /// Puts a system message in front of `messages`, unless they start with their own.
    pub fn add_default_system(messages: &mut Vec<Self>, system: &str) {
        if messages.first().is_some_and(|first| first.role != "system") {
            messages.insert(0, Self::new("system", system));
        }
    }

    /// The content, or nothing where it is null.
    pub fn text(&self) -> &str {
        self.content.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function", from = "WrittenCall")]
pub struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub function: FunctionCall,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionCall {
    pub name: String,
    /// An object in transformers, and its JSON text in OpenAI's API.
    #[serde(default)]
    pub arguments: Value,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a tool call needs a `function` with a `name` and `arguments`")]
enum WrittenCall {
    Wrapped { id: Option<String>, function: FunctionCall },
    Bare(FunctionCall),
}

impl From<WrittenCall> for ToolCall {
    fn from(call: WrittenCall) -> Self {
        match call {
            WrittenCall::Wrapped { id, function } => Self { id, function },
            WrittenCall::Bare(function) => Self { id: None, function },
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a message's `content` must be text, or a list of parts that each have a `text`")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    #[serde(rename = "type")]
    kind: Option<String>,
    text: Option<String>,
}

impl Part {
    fn into_text(self) -> Result<String, String> {
        self.text.ok_or_else(|| match self.kind.filter(|kind| kind != "text") {
            Some(kind) => unsupported_part("a message", &kind),
            None => "a part of a message's `content` has no `text`".to_owned(),
        })
    }
}

/// Why `holder`, whose content has a part of this `kind`, is refused.
pub fn unsupported_part(holder: &str, kind: &str) -> String {
    format!("{holder} has a part of type {kind:?}: images, video and audio are not supported")
}

fn text_or_parts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let text = Option::deserialize(deserializer)?.map(|content| match content {
        Content::Text(text) => Ok(text),
        Content::Parts(parts) => parts.into_iter().map(Part::into_text).collect(),
    });
    text.transpose().map_err(D::Error::custom)
}

fn list_or_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ToolCall>, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

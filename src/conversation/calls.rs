//! Finds the tool calls in a reply, as each family writes them.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::parameters;
use super::reply::THINK_TAGS;
use crate::model::FunctionCall;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const MISTRAL: &str = "[TOOL_CALLS]";
const MISTRAL_ID: &str = "[CALL_ID]";
const MISTRAL_ARGUMENTS: &str = "[ARGS]";
const GRANITE_3: &str = "<|tool_call|>";
/// Special tokens, which a reply's text must keep for its calls to be found.
pub const MARKERS: [&str; 4] = [MISTRAL, MISTRAL_ID, MISTRAL_ARGUMENTS, GRANITE_3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// JSON inside `<tool_call>`: Qwen, SmolLM and Granite 4.
    Tagged,
    /// A function and its parameters as tags inside `<tool_call>`: Qwen3.5.
    Parameters,
    /// This token, then a JSON list or `NAME[ARGS]{...}`: Mistral and Granite 3.
    Marked(&'static str),
    /// The whole reply is JSON: Llama 3.
    Bare,
}

#[derive(Debug, Default)]
pub struct Found {
    /// The text around the calls, with those that cannot be parsed.
    pub content: String,
    /// Their arguments are the model's own JSON text, so that no number is rounded.
    pub calls: Vec<FunctionCall>,
    /// Why each of the others cannot be parsed.
    pub faults: Vec<String>,
}

/// Calls, and the text after them.
type Parsed<'text> = Result<(Vec<FunctionCall>, &'text str), String>;

impl CallFormat {
    pub fn of_template(template: &str) -> Self {
        match [MISTRAL, GRANITE_3].into_iter().find(|marker| template.contains(marker)) {
            Some(marker) => Self::Marked(marker),
            None if template.contains("<|start_header_id|>") && !template.contains(OPEN) => Self::Bare,
            None if template.contains(parameters::PARAMETER) => Self::Parameters,
            None => Self::Tagged,
        }
    }

    /// Where the first call may start. One inside a think block is only a thought.
    pub fn next_call(self, text: &str) -> Option<usize> {
        let marker = match self {
            Self::Tagged | Self::Parameters => OPEN,
            Self::Marked(marker) => marker,
            Self::Bare => return text.trim_start().starts_with('{').then_some(0),
        };
        let is_thought = |before: &str| THINK_TAGS.iter().any(|(open, close)| before.rfind(open) > before.rfind(close));
        text.match_indices(marker).map(|(at, _)| at).find(|&at| !is_thought(&text[..at]))
    }

    pub fn find(self, mut text: &str, tools: &[Value]) -> Found {
        let mut found = Found::default();
        while let Some(start) = self.next_call(text) {
            found.content += &text[..start];
            text = &text[start..];
            match self.parse(text, tools) {
                Ok((calls, rest)) => {
                    found.calls.extend(calls);
                    text = rest;
                }
                // JSON that names nothing is an answer, not a call.
                Err(_) if self == Self::Bare && !text.contains("\"name\"") => break,
                Err(fault) => {
                    let (broken, rest) = text.split_at(self.broken_len(text));
                    found.content += broken;
                    found.faults.push(format!("the tool call cannot be parsed: {fault}"));
                    text = rest;
                }
            }
        }
        found.content += text;
        found
    }

    fn parse<'text>(self, text: &'text str, tools: &[Value]) -> Parsed<'text> {
        match self {
            Self::Tagged => {
                let (calls, rest) = json_calls(&text[OPEN.len()..])?;
                Ok((calls, after_close(rest, "its JSON")?))
            }
            Self::Parameters => {
                let (call, rest) = parameters::parse(&text[OPEN.len()..], tools)?;
                Ok((vec![call], after_close(rest, "its function")?))
            }
            Self::Marked(marker) => match text[marker.len()..].trim_start() {
                body if body.starts_with(['[', '{']) => json_calls(body),
                body => named_call(body),
            },
            Self::Bare => json_calls(text).map(|(calls, rest)| (calls, rest.strip_prefix(';').unwrap_or(rest))),
        }
    }

    /// How far a call reaches that cannot be parsed.
    fn broken_len(self, text: &str) -> usize {
        let end = match self {
            Self::Tagged | Self::Parameters => text.find(CLOSE).map(|at| at + CLOSE.len()),
            Self::Marked(marker) => text[marker.len()..].find(marker).map(|at| marker.len() + at),
            Self::Bare => None,
        };
        end.unwrap_or(text.len())
    }
}

/// A reply may end without closing its last call.
fn after_close<'text>(text: &'text str, body: &str) -> Result<&'text str, String> {
    match text.trim_start() {
        "" => Ok(""),
        rest => rest.strip_prefix(CLOSE).ok_or(format!("{CLOSE} must follow {body}")),
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct Written {
    name: String,
    #[serde(alias = "parameters")]
    arguments: Option<Box<RawValue>>,
}

/// The JSON value that `text` starts with, and the text after it.
fn leading_json<'text, T: Deserialize<'text>>(text: &'text str) -> Result<(T, &'text str), String> {
    let text = text.trim_start();
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next().ok_or("it is empty")?.map_err(|error| error.to_string())?;
    Ok((value, &text[values.byte_offset()..]))
}

/// One call, or a list of them.
fn json_calls(text: &str) -> Parsed<'_> {
    let (written, rest) = if text.trim_start().starts_with('[') {
        leading_json::<Vec<Written>>(text)?
    } else {
        let (only, rest) = leading_json(text)?;
        (vec![only], rest)
    };
    let calls = written.into_iter().map(|Written { name, arguments }| call(&name, arguments.as_deref()));
    Ok((calls.collect::<Result<_, _>>()?, rest))
}

fn named_call(text: &str) -> Parsed<'_> {
    let (head, rest) = text.split_once(MISTRAL_ARGUMENTS).ok_or(format!("it has no {MISTRAL_ARGUMENTS}"))?;
    let name = head.split_once(MISTRAL_ID).map_or(head, |(name, _)| name);
    let (arguments, rest) = leading_json(rest)?;
    Ok((vec![call(name.trim(), Some(arguments))?], rest))
}

fn call(name: &str, arguments: Option<&RawValue>) -> Result<FunctionCall, String> {
    let written = arguments.map_or("{}", RawValue::get);
    // Models that were trained on OpenAI's format write the object as a string.
    let json: String = serde_json::from_str(written).unwrap_or_else(|_| written.to_owned());
    serde_json::from_str::<Map<String, Value>>(&json).map_err(|_| "its arguments must be a JSON object")?;
    Ok(FunctionCall { name: name.to_owned(), arguments: json.into() })
}

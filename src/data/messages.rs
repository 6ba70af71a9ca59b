//! From a row's cells to a chat's messages and tools.

use std::borrow::Cow;

use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::cell::Cell;
use crate::model::Message;

/// What a chat template is given.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// JSON schemas.
    pub tools: Vec<Json>,
}

pub fn is_reply(message: &Message) -> bool {
    message.role == "assistant"
}

/// Whether the cell holds messages, and not the text of one.
pub fn is_list(cell: &Cell) -> bool {
    match cell {
        // A table can hold a message list only as text.
        Cell::Text(text) => text.starts_with("[{") && text.contains("role") && text.contains("content"),
        _ => matches!(cell, Cell::List(_)),
    }
}

/// A list of messages, or text that becomes one with this `role`. `what` names the cell in an error.
pub fn from_cell(cell: &Cell, role: &str, what: &str) -> Result<Vec<Message>, String> {
    if !is_list(cell) {
        let text = cell.as_text().ok_or_else(|| format!("{what} is neither text nor a list of messages"))?;
        return Ok(vec![Message::new(role, text)]);
    }
    decoded(cell, what)?.items().iter().map(|item| message(item, what)).collect()
}

/// A column that has this name and holds no schemas, such as a list of names, is left to the rewards.
pub fn tools(cell: &Cell) -> Result<Vec<Json>, String> {
    let is_record = |item: &Cell| matches!(item, Cell::Record(_));
    let opens_a_record = |rest: &str| rest.trim_start().starts_with('{');
    let holds_schemas = match cell {
        Cell::Text(text) => text.trim_start().strip_prefix('[').is_some_and(opens_a_record),
        _ => cell.items().iter().all(is_record),
    };
    if !holds_schemas {
        return Ok(Vec::new());
    }
    decoded(cell, "`tools`")?.items().iter().map(json).collect()
}

/// Text is read as JSON.
fn decoded<'cell>(cell: &'cell Cell, what: &str) -> Result<Cow<'cell, Cell>, String> {
    let Cell::Text(text) = cell else { return Ok(Cow::Borrowed(cell)) };
    let json: &RawValue = serde_json::from_str(text)
        .map_err(|_| format!("{what} looks like a list but is not JSON; write it with json.dumps"))?;
    Cell::from_json(json).map(Cow::Owned)
}

fn json<T: serde::de::DeserializeOwned>(cell: &Cell) -> Result<T, String> {
    let value: Json = serde_json::to_value(cell).map_err(|error| error.to_string())?;
    serde_json::from_value(value).map_err(|error| error.to_string())
}

fn message(cell: &Cell, what: &str) -> Result<Message, String> {
    let text = |cell: &Cell, name| cell.field(name).ok()??.as_text().map(str::to_owned);
    let filled = |cell: &Cell, name| text(cell, name).filter(|text| !text.is_empty());
    let tool_calls = match cell.field("tool_calls")?.filter(|calls| !calls.is_blank()) {
        Some(calls) => json(&*decoded(calls, "`tool_calls`")?)?,
        None => Vec::new(),
    };
    let content = match cell.field("content")? {
        Some(Cell::List(parts)) => parts.iter().map(|part| filled(part, "text")).collect(),
        None if !tool_calls.is_empty() => Some(String::new()),
        _ => text(cell, "content"),
    };
    let (Some(role), Some(_)) = (filled(cell, "role"), &content) else {
        return Err(format!("each message of {what} needs a `role`, and text as its `content`"));
    };
    Ok(Message {
        role: role.to_lowercase(),
        content,
        reasoning_content: filled(cell, "reasoning_content"),
        tool_calls,
        name: filled(cell, "name"),
        tool_call_id: filled(cell, "tool_call_id"),
    })
}

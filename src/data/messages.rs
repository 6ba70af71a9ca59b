//! From a row's cells to a chat's messages and tools.

use std::borrow::Cow;

use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::cell::Cell;
use crate::model::{Message, unsupported_part};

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

/// Templates tend to drop a message with any other, and `[sft]` does not learn it.
pub fn has_usual_role(message: &Message) -> bool {
    matches!(&*message.role, "system" | "developer" | "user" | "assistant" | "tool")
}

/// Whether the cell holds messages, and not the text of one.
pub fn is_list(cell: &Cell) -> bool {
    match cell {
        // A table can hold a message list only as text.
        Cell::Text(text) => {
            let has_all = |words: [&str; 2]| words.iter().all(|word| text.contains(word));
            opens_records(text) && (has_all(["role", "content"]) || has_all([r#""from""#, r#""human""#]))
        }
        _ => matches!(cell, Cell::List(_)),
    }
}

fn opens_record(text: &str) -> bool {
    text.trim_start().starts_with('{')
}

fn opens_records(text: &str) -> bool {
    text.trim_start().strip_prefix('[').is_some_and(opens_record)
}

/// A list of messages, or text that becomes one with this `role`. `what` names the cell in an error.
pub fn from_cell(cell: &Cell, role: &str, what: &str) -> Result<Vec<Message>, String> {
    if !is_list(cell) {
        let text = cell.as_text().ok_or_else(|| format!("{what} is neither text nor a list of messages"))?;
        return Ok(vec![Message::new(role, text)]);
    }
    decoded(cell, what)?.items().iter().map(|item| message(item, what)).collect()
}

/// A list of schemas, or one alone. The list or each schema may be JSON text. What holds no schemas, such as a list of
/// names, gives none.
pub fn tools(cell: &Cell) -> Result<Vec<Json>, String> {
    const WHAT: &str = "`tools`";
    let is_record = |cell: &Cell| match cell {
        Cell::Text(text) => opens_record(text),
        _ => matches!(cell, Cell::Record(_)),
    };
    match cell {
        Cell::List(items) if items.iter().all(is_record) => {
            items.iter().map(|item| json(&*decoded(item, WHAT)?)).collect()
        }
        Cell::Text(text) if opens_records(text) => tools(&*decoded(cell, WHAT)?),
        Cell::Text(text) if opens_record(text) => decoded(cell, WHAT).map_or(Ok(Vec::new()), |one| tools(&one)),
        Cell::Record(_) if cell.field("function.name")?.or(cell.field("name")?).is_some() => Ok(vec![json(cell)?]),
        _ => Ok(Vec::new()),
    }
}

/// Text is read as JSON.
fn decoded<'cell>(cell: &'cell Cell, what: &str) -> Result<Cow<'cell, Cell>, String> {
    let Cell::Text(text) = cell else { return Ok(Cow::Borrowed(cell)) };
    let json: &RawValue = serde_json::from_str(text)
        .map_err(|_| format!("{what} looks like JSON but is not; write it with json.dumps"))?;
    Cell::from_json(json).map(Cow::Owned)
}

fn json<T: serde::de::DeserializeOwned>(cell: &Cell) -> Result<T, String> {
    let value: Json = serde_json::to_value(cell).map_err(|error| error.to_string())?;
    serde_json::from_value(value).map_err(|error| error.to_string())
}

fn message(cell: &Cell, what: &str) -> Result<Message, String> {
    let text = |cell: &Cell, name| cell.field(name).ok()??.as_text().map(str::to_owned);
    let filled = |cell: &Cell, name| text(cell, name).filter(|text| !text.is_empty());
    let is_masked = text(cell, "weight").is_some_and(|weight| weight.parse() == Ok(0.0));
    if let (None, Some(speaker), Some(value)) = (cell.field("role")?, filled(cell, "from"), text(cell, "value")) {
        return Ok(Message { is_masked, ..Message::new(&share_gpt_role(&speaker), &value) });
    }
    let tool_calls = match cell.field("tool_calls")?.filter(|calls| !calls.is_blank()) {
        Some(calls) => json(&*decoded(calls, "`tool_calls`")?)?,
        None => Vec::new(),
    };
    let content = match cell.field("content")? {
        Some(Cell::List(parts)) => {
            if let Some(kind) = parts.iter().filter_map(|part| filled(part, "type")).find(|kind| is_media(kind)) {
                return Err(unsupported_part(what, &kind));
            }
            parts.iter().map(|part| filled(part, "text")).collect()
        }
        None if !tool_calls.is_empty() => Some(String::new()),
        _ => text(cell, "content"),
    };
    let (Some(role), Some(_)) = (filled(cell, "role"), &content) else {
        return Err(format!("each message of {what} needs a `role`, and text as its `content`"));
    };
    Ok(Message {
        role: role.to_lowercase(),
        content,
        reasoning_content: ["reasoning_content", "reasoning", "thinking"]
            .into_iter()
            .find_map(|name| filled(cell, name)),
        tool_calls,
        name: filled(cell, "name"),
        tool_call_id: filled(cell, "tool_call_id"),
        is_masked,
    })
}

fn is_media(kind: &str) -> bool {
    ["image", "video", "audio"].iter().any(|medium| kind.contains(medium))
}

fn share_gpt_role(speaker: &str) -> String {
    match &*speaker.to_lowercase() {
        "human" => "user".into(),
        "gpt" => "assistant".into(),
        other => other.into(),
    }
}

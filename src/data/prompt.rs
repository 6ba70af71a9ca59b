//! From a row's question, as text or as messages, to the text that the model sees.

use serde_json::value::RawValue;

use super::cell::Cell;
use super::settings::DataSettings;
use crate::model::{Message, Tokenizer};

pub fn from_text(text: &str) -> Result<Vec<Message>, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty".to_owned());
    }
    Ok(vec![Message { role: "user".to_owned(), content: text.to_owned() }])
}

pub fn from_cell(cell: &Cell) -> Result<Vec<Message>, String> {
    match cell {
        // A table can hold a message list only as text.
        Cell::Text(text) if text.starts_with("[{") && text.contains("role") && text.contains("content") => {
            let json: &RawValue = serde_json::from_str(text)
                .map_err(|_| "the prompt looks like a message list but is not JSON; write it with json.dumps")?;
            from_cell(&Cell::from_json(json)?)
        }
        Cell::List(items) => {
            let messages = items.iter().map(message).collect::<Result<Vec<_>, _>>()?;
            match messages.last() {
                Some(last) if last.role == "assistant" => {
                    Err("the messages end with the assistant's, which would give the answer away".to_owned())
                }
                Some(last) if !last.content.trim().is_empty() => Ok(messages),
                _ => Err("the prompt is empty".to_owned()),
            }
        }
        _ => from_text(cell.as_text().ok_or("the prompt is neither text nor a list of messages")?),
    }
}

fn message(cell: &Cell) -> Result<Message, String> {
    let text = |cell: &Cell, name| cell.field(name).ok()??.as_text().map(str::to_owned);
    let content = match cell.field("content")? {
        Some(Cell::List(parts)) => {
            parts.iter().map(|part| text(part, "text").filter(|text| !text.is_empty())).collect()
        }
        _ => text(cell, "content"),
    };
    match (text(cell, "role"), content) {
        (Some(role), Some(content)) if !role.is_empty() => Ok(Message { role: role.to_lowercase(), content }),
        _ => Err("each message of the prompt needs a `role`, and text as its `content`".to_owned()),
    }
}

pub fn uses_chat(settings: &DataSettings, tokenizer: &Tokenizer) -> bool {
    settings.chat && tokenizer.has_chat_template()
}

pub fn render(mut messages: Vec<Message>, settings: &DataSettings, tokenizer: &Tokenizer) -> Result<String, String> {
    if !uses_chat(settings, tokenizer) {
        return match <[Message; 1]>::try_from(messages) {
            Ok([only]) => Ok(only.content),
            Err(_) => Err("a prompt of several messages needs a chat template; data.template can join them".to_owned()),
        };
    }
    if let Some(system) = &settings.system
        && messages[0].role != "system"
    {
        messages.insert(0, Message { role: "system".to_owned(), content: system.clone() });
    }
    tokenizer.render_chat(&messages, settings.thinking).map_err(|error| format!("{error:#}"))
}

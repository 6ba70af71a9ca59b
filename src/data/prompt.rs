//! From a row's question, as text or as messages, to the text that the model sees.

use serde_json::value::RawValue;

use super::cell::Cell;
use super::settings::DataSettings;
use crate::console::excerpt;
use crate::model::{ChatOptions, Message, Tokenizer};

pub fn from_text(text: &str) -> Result<Vec<Message>, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty".to_owned());
    }
    Ok(vec![Message::new("user", text)])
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
                Some(last) if !last.text().trim().is_empty() => Ok(messages),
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
        (Some(role), Some(content)) if !role.is_empty() => Ok(Message::new(&role.to_lowercase(), &content)),
        _ => Err("each message of the prompt needs a `role`, and text as its `content`".to_owned()),
    }
}

pub fn uses_chat(settings: &DataSettings, tokenizer: &Tokenizer) -> bool {
    settings.chat && tokenizer.has_chat_template()
}

pub fn render(messages: Vec<Message>, settings: &DataSettings, tokenizer: &Tokenizer) -> Result<String, String> {
    if !uses_chat(settings, tokenizer) {
        return match <[Message; 1]>::try_from(messages) {
            Ok([only]) => Ok(only.content.unwrap_or_default()),
            Err(_) => Err("a prompt of several messages needs a chat template; data.template can join them".to_owned()),
        };
    }
    let chat = Chat::new(messages, settings, tokenizer)?;
    let question = chat.messages.iter().rposition(|message| message.role != "system");
    let question = question.unwrap_or(chat.messages.len() - 1);
    if chat.leaves_out(question) {
        return Err(format!(
            "the model's chat template leaves the question, a message with the role {}, out of the prompt. Mend the \
             template or the role, or do without a template: data.chat = false",
            excerpt(&chat.messages[question].role)
        ));
    }
    Ok(chat.prompt)
}

/// The settings and messages that never reach the model, judged by one row.
pub fn warnings(messages: Vec<Message>, settings: &DataSettings, tokenizer: &Tokenizer) -> Vec<String> {
    let mut warnings = Vec::new();
    if !uses_chat(settings, tokenizer) {
        if settings.system.is_some() || settings.thinking.is_some() {
            warnings.push("without a chat template, data.system and data.thinking have no effect".to_owned());
        }
        return warnings;
    }
    let Ok(chat) = Chat::new(messages, settings, tokenizer) else { return warnings };
    if settings.thinking.is_some_and(|thinking| chat.is_same_with(&chat.messages, Some(!thinking))) {
        warnings.push(
            "data.thinking has no effect: the chat template writes the same prompt with it on and off".to_owned(),
        );
    }
    if let Some(index) = (0..chat.messages.len()).find(|&index| chat.leaves_out(index)) {
        let role = excerpt(&chat.messages[index].role);
        warnings.push(format!("the chat template leaves a message with the role {role} out of the prompt"));
    }
    warnings
}

/// A conversation, and the prompt that the model's chat template makes of it.
struct Chat<'model> {
    messages: Vec<Message>,
    thinking: Option<bool>,
    tokenizer: &'model Tokenizer,
    prompt: String,
}

impl<'model> Chat<'model> {
    fn new(mut messages: Vec<Message>, settings: &DataSettings, tokenizer: &'model Tokenizer) -> Result<Self, String> {
        if let Some(system) = &settings.system
            && messages[0].role != "system"
        {
            messages.insert(0, Message::new("system", system));
        }
        let prompt = tokenizer
            .render_chat(&messages, ChatOptions::prompt(&[], settings.thinking))
            .map_err(|error| format!("{error:#}"))?;
        Ok(Self { messages, thinking: settings.thinking, tokenizer, prompt })
    }

    /// A template may trim or escape a message, so its text cannot be looked for. Instead it is changed.
    fn leaves_out(&self, index: usize) -> bool {
        let mut changed = self.messages.clone();
        changed[index].content.get_or_insert_default().push_str(" and more");
        self.is_same_with(&changed, self.thinking)
    }

    fn is_same_with(&self, messages: &[Message], thinking: Option<bool>) -> bool {
        self.tokenizer.render_chat(messages, ChatOptions::prompt(&[], thinking)).is_ok_and(|other| other == self.prompt)
    }
}

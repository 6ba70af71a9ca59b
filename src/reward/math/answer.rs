//! From the place of a final answer to its value.

use super::algebra::Budget;
use super::find::Final;
use super::prose;
use super::token::{Token, split, tokenize};
use super::value::Value;

const MAX_BYTES: usize = 1 << 20;

pub struct Answer<'text> {
    place: Final<'text>,
    tokens: Vec<Token>,
}

impl<'text> Answer<'text> {
    /// The error finishes a sentence that starts with the text.
    pub fn new(place: Final<'text>) -> Result<Self, String> {
        let mut tokens = match &place {
            Final::Exact(text) | Final::Tagged(text) | Final::Line(text) => bounded_tokens(text)?,
            Final::Boxes(parts) => bounded_tokens(&parts.join(" , "))?,
            Final::CutOff => return Err("is cut off".to_owned()),
        };
        if let Final::Line(line) = place {
            tokens.truncate(prose::answer_length(line, &tokens));
        }
        Ok(Self { place, tokens })
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub fn value(&self, budget: &mut Budget) -> Value {
        let value = Value::read(&self.tokens, budget);
        let other_reading = match &self.place {
            Final::Boxes(parts) => repeated_value(parts, budget),
            Final::Exact(text) => self.as_list(text, budget),
            _ => None,
        };
        value.or(other_reading)
    }

    /// The value of an answer that is put in words. A box may hold "the area is 12", but not "a factor of 12".
    pub fn value_in_sentence(&self, budget: &mut Budget) -> Option<Value> {
        let predicate = prose::without_subject(&self.tokens);
        let tokens = predicate.unwrap_or(&self.tokens);
        let bare = match self.place {
            Final::Tagged(_) | Final::Line(_) => prose::without_lead_in(tokens).or(predicate),
            _ => predicate,
        };
        Some(Value::read(bare?, budget))
    }

    /// `120,150` may be two numbers as well as one.
    fn as_list(&self, text: &str, budget: &mut Budget) -> Option<Value> {
        if !text.contains(',') || text.contains(",\\") || text.contains("{,}") {
            return None;
        }
        let tokens = tokenize(&text.replace(',', ", "));
        (split(&tokens, &[","]).len() > split(&self.tokens, &[","]).len()).then(|| Value::read(&tokens, budget))
    }
}

fn bounded_tokens(text: &str) -> Result<Vec<Token>, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("is longer than {} MiB", MAX_BYTES >> 20));
    }
    Ok(tokenize(text))
}

/// The value of boxes that all hold the same one, or round it.
fn repeated_value(parts: &[&str], budget: &mut Budget) -> Option<Value> {
    let parts: Vec<Vec<Token>> = parts.iter().map(|part| tokenize(part)).collect();
    Value::read_restated(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), budget)
}

//! The math reward: find the final answer, read its value, compare it with the reference.

mod arithmetic;
mod find;
mod number;
mod prose;
#[cfg(test)]
mod tests;
mod token;
mod value;

pub use find::leaves_think_open;

use find::Final;
use token::{Token, tokenize};
use value::Value;

const MAX_ANSWER_BYTES: usize = 1 << 20;
/// A reference with more words than this is a solution whose answer was not marked.
const MAX_REFERENCE_WORDS: usize = 12;

/// The right answer to a problem.
#[derive(Clone, Debug)]
pub struct Reference(Value);

impl Reference {
    /// Reads a value or a worked solution. The error finishes a sentence that starts with the text.
    pub fn read(text: &str) -> Result<Self, String> {
        let answer = find::marked(text, false).unwrap_or(Final::Exact(text));
        let tokens = tokens_of(answer).ok_or_else(|| match answer {
            Final::CutOff => "is cut off".to_owned(),
            _ => format!("is longer than {} MiB", MAX_ANSWER_BYTES >> 20),
        })?;
        let count = |symbol| tokens.iter().filter(|token| token.is(symbol)).count();
        if count("{") != count("}") {
            return Err("has unbalanced braces".to_owned());
        }
        let placeholder = text.trim().eq_ignore_ascii_case("n/a");
        if placeholder || tokens.iter().all(|token| token.is_any(&["{", "}", "-", "?", ".", "nan", "null"])) {
            return Err("holds no value".to_owned());
        }
        if tokens.iter().filter(|token| token.is_long_word()).count() > MAX_REFERENCE_WORDS {
            return Err("marks no final answer; put it in \\boxed{} or on a last line after ####".to_owned());
        }
        Ok(Self(Value::read(&tokens)))
    }

    /// `thinking` says that the prompt opened a think block, and `truncated` that the completion hit `max_tokens`.
    pub fn accepts(&self, completion: &str, thinking: bool, truncated: bool) -> bool {
        let Some(text) = find::after_thinking(completion, thinking) else { return false };
        let unmarked = || (!truncated).then(|| find::last_number(text)).flatten().map(Final::Exact);
        let Some(answer) = find::marked(text, truncated).or_else(unmarked) else { return false };
        let Some(tokens) = tokens_of(answer) else { return false };
        let in_words = || !matches!(answer, Final::Exact(_)) && Value::read(prose::without_lead_in(&tokens)) == self.0;
        Value::read(&tokens) == self.0 || in_words()
    }
}

fn tokens_of(answer: Final) -> Option<Vec<Token>> {
    let (Final::Exact(text) | Final::Tagged(text) | Final::Line(text)) = answer else { return None };
    let mut tokens = (text.len() <= MAX_ANSWER_BYTES).then(|| tokenize(text))?;
    if matches!(answer, Final::Line(_)) {
        tokens.truncate(prose::answer_length(&tokens));
    }
    Some(tokens)
}

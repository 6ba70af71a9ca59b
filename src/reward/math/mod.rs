//! The math reward: find the final answer, read its value, compare it with the reference.

mod algebra;
mod answer;
mod find;
mod prose;
#[cfg(test)]
mod tests;
mod token;
mod value;

pub use find::leaves_think_open;

use algebra::Budget;
use answer::Answer;
use find::Final;
use token::Token;
use value::Value;

/// A reference with more words than this is a solution whose answer was not marked.
const MAX_REFERENCE_WORDS: usize = 12;

/// The right answer to a problem.
#[derive(Clone, Debug)]
pub struct Reference {
    /// An answer that is spelled the same needs no reading.
    spelling: String,
    value: Value,
}

impl Reference {
    /// Reads a value or a worked solution. The error finishes a sentence that starts with the text.
    pub fn read(text: &str) -> Result<Self, String> {
        let answer = Answer::new(find::marked(text, false).unwrap_or(Final::Exact(text)))?;
        let tokens = answer.tokens();
        let count = |symbol| tokens.iter().filter(|token| token.is(symbol)).count();
        if count("{") != count("}") {
            return Err("has unbalanced braces".to_owned());
        }
        let is_filler = |token: &Token| token.is_any(&["{", "}", "-", "?", ".", "%", "nan", "null"]);
        if text.trim().eq_ignore_ascii_case("n/a") || tokens.iter().all(is_filler) {
            return Err("holds no value".to_owned());
        }
        if tokens.iter().filter(|token| token.is_prose()).count() > MAX_REFERENCE_WORDS {
            return Err("marks no final answer; put it in \\boxed{} or on a last line after ####".to_owned());
        }
        Ok(Self { spelling: token::spelling(tokens), value: answer.value(&mut Budget::new()) })
    }

    /// `thinking` says that the prompt opened a think block, and `truncated` that the completion hit `max_tokens`.
    pub fn accepts(&self, completion: &str, thinking: bool, truncated: bool) -> bool {
        let Some(text) = find::after_thinking(completion, thinking) else { return false };
        let unmarked = || (!truncated).then(|| find::unmarked(text)).flatten().map(Final::Exact);
        let Some(Ok(answer)) = find::marked(text, truncated).or_else(unmarked).map(Answer::new) else { return false };
        if token::spelling(answer.tokens()) == self.spelling {
            return true;
        }
        let budget = &mut Budget::new();
        self.value.accepts(&answer.value(budget), budget)
            || answer.value_in_sentence(budget).is_some_and(|value| self.value.accepts(&value, budget))
    }
}

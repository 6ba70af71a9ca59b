//! Matrices and vectors.

use super::Value;
use super::read::Reader;
use crate::reward::math::token::{Kind, Token, argument, bracketed, outside_brackets, split};

const ENVIRONMENTS: [&str; 5] = ["pmatrix", "bmatrix", "matrix", "smallmatrix", "array"];
const MAX_FACTOR_TOKENS: usize = 32;

impl Reader<'_> {
    /// A factor before the matrix multiplies each entry.
    pub fn matrix(&mut self, tokens: &[Token]) -> Option<Value> {
        let begin = tokens.iter().position(|token| token.is("\\begin"))?;
        let (factor, environment) = match begin.checked_sub(1).and_then(|open| bracketed(&tokens[open..])) {
            Some(("(" | "[", inside, _)) => (&tokens[..begin - 1], inside),
            _ => tokens.split_at(begin),
        };
        let is_sum = outside_brackets(factor).skip(1).any(|index| factor[index].is_any(&["+", "-"]));
        if is_sum || factor.len() > MAX_FACTOR_TOKENS {
            return None;
        }
        let rows = split(body(environment)?, &["\\\\"]).into_iter().filter(|row| !row.is_empty());
        let mut read_row = |row| split(row, &["&"]).iter().map(|entry| self.value(&scaled(factor, entry))).collect();
        Some(Value::Matrix(rows.map(&mut read_row).collect()))
    }
}

/// What stands between `\begin{pmatrix}` and `\end{pmatrix}`.
fn body(environment: &[Token]) -> Option<&[Token]> {
    let (inside, closing_name) = argument(environment)?;
    let ([name], body) = argument(inside)? else { return None };
    if !name.is_any(&ENVIRONMENTS) || bracketed(closing_name).is_none() {
        return None;
    }
    // An array starts with the alignment of its columns.
    if name.is("array") { Some(argument(body)?.1) } else { Some(body) }
}

fn scaled(factor: &[Token], entry: &[Token]) -> Vec<Token> {
    if factor.is_empty() {
        return entry.to_vec();
    }
    let [open, close] = ["{", "}"].map(|brace| [Token::new(Kind::Symbol, brace)]);
    [factor, &open, entry, &close].concat()
}

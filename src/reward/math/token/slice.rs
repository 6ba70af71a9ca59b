//! Runs of tokens: their brackets, their parts and their spelling.

use super::Token;

pub fn contains(tokens: &[Token], texts: &[&str]) -> bool {
    tokens.iter().any(|token| token.is_any(texts))
}

fn depth_change(token: &Token) -> isize {
    match token.text.as_str() {
        "(" | "[" | "{" | "\\{" | "\\begin" => 1,
        ")" | "]" | "}" | "\\}" | "\\end" => -1,
        _ => 0,
    }
}

/// The indices of the tokens that no bracket encloses. An opening bracket is among them.
pub fn outside_brackets(tokens: &[Token]) -> impl Iterator<Item = usize> {
    let mut depth = 0;
    (0..tokens.len()).filter(move |&index| {
        let outside = depth == 0;
        depth += depth_change(&tokens[index]);
        outside
    })
}

/// Splits at the separators outside all brackets.
pub fn split<'tokens>(tokens: &'tokens [Token], separators: &[&str]) -> Vec<&'tokens [Token]> {
    let mut depth = 0;
    let separates = |token: &Token| {
        depth += depth_change(token);
        depth == 0 && token.is_any(separators)
    };
    tokens.split(separates).collect()
}

/// The brackets and their content, if the first token closes only at the last.
pub fn bracketed(tokens: &[Token]) -> Option<(&str, &[Token], &str)> {
    let [open, inside @ .., close] = tokens else { return None };
    let (_, after) = argument(tokens)?;
    after.is_empty().then_some((&open.text, inside, &close.text))
}

/// The content of the brackets that `tokens` start with, or else the first token; then what follows.
pub fn argument(tokens: &[Token]) -> Option<(&[Token], &[Token])> {
    if depth_change(tokens.first()?) != 1 {
        return Some(tokens.split_at(1));
    }
    let mut depth = 0;
    let close = tokens.iter().position(|token| {
        depth += depth_change(token);
        depth == 0
    })?;
    Some((&tokens[1..close], &tokens[close + 1..]))
}

/// The text without spaces, braces around one number or letter, and multiplication signs that could be left out.
pub fn spelling(mut tokens: &[Token]) -> String {
    let mut text = String::new();
    loop {
        let token;
        (token, tokens) = match tokens {
            [] => break,
            [open, only, close, rest @ ..] if open.is("{") && close.is("}") && !only.is_long_word() => (only, rest),
            [times, next, rest @ ..] if times.is("*") && (next.is_word() || next.is("(")) => (next, rest),
            [first, rest @ ..] => (first, rest),
        };
        text += &token.cased;
        if !token.is_word() {
            text.push(' ');
        }
    }
    text.truncate(text.trim_end().len());
    text
}

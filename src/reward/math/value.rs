//! An answer's value, in a form where equal things are identical.

use super::arithmetic::{self, Budget};
use super::number::Number;
use super::prose;
use super::token::{FUNCTIONS, Kind, Token};

/// Longer answers, and parts nested deeper, compare as text.
const MAX_TOKENS: usize = 4096;
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Number(Number),
    /// Also an interval.
    Tuple {
        square_open: bool,
        items: Vec<Value>,
        square_close: bool,
    },
    /// Sorted. Also a bare list, so a hedge such as "5 or 6" equals neither number.
    Set(Vec<Value>),
    /// Sorted.
    Union(Vec<Value>),
    Text(String),
}

impl Value {
    pub fn read(mut tokens: &[Token]) -> Self {
        while let [first, rest @ ..] = tokens
            && first.is_any(&[":", "*", "_", "=", "usd", "eur"])
        {
            tokens = rest;
        }
        while let [rest @ .., last] = tokens
            && last.is_any(&[".", ",", "*", "_"])
        {
            tokens = rest;
        }
        if tokens.len() > MAX_TOKENS { text(tokens) } else { read(tokens, 0, &mut Budget::new()) }
    }
}

fn read(tokens: &[Token], depth: usize, budget: &mut Budget) -> Value {
    if depth > MAX_DEPTH {
        return text(tokens);
    }
    let mut each = |parts: &[&[Token]]| parts.iter().map(|part| read(part, depth + 1, budget)).collect::<Vec<_>>();

    let mut items = split(tokens, &[",", ";", "or", "and"]);
    if items.len() > 1 {
        items.retain(|item| !item.is_empty());
        // In "y = 2, x = 1" the names give the order.
        if items.iter().all(|item| item.len() > 2 && item[0].kind == Kind::Word && item[1].is("=")) {
            items.sort_by_key(|item| &item[0].text);
            if items.len() > 1 && items.windows(2).all(|pair| pair[0][0].text != pair[1][0].text) {
                return Value::Tuple { square_open: false, items: each(&items), square_close: false };
            }
        }
        return set(each(&items), tokens);
    }

    let mut sides = split(tokens, &["=", "\\in"]);
    if sides.len() > 1 {
        if is_name(sides[0]) {
            sides.remove(0);
        }
        let mut values = each(&sides);
        values.dedup();
        return <[Value; 1]>::try_from(values).map_or_else(|_| text(tokens), |[value]| value);
    }

    let parts = split(tokens, &["\\cup"]);
    if parts.len() > 1 {
        return Value::Union(sorted(each(&parts)));
    }

    if let Some((open, inside, close)) = bracketed(tokens) {
        let items = if inside.is_empty() { Vec::new() } else { split(inside, &[","]) };
        match (open, close, items.len()) {
            ("\\{", "\\}", _) => return set(each(&items), tokens),
            ("(" | "[", ")" | "]", 2..) => {
                return Value::Tuple { square_open: open == "[", items: each(&items), square_close: close == "]" };
            }
            ("(", ")", 1) | ("{", "}", 1..) => return read(inside, depth + 1, budget),
            _ => {}
        }
    }

    match tokens {
        [only] if only.is("\\emptyset") => Value::Set(Vec::new()),
        [plus, infinity] if plus.is("+") && infinity.is("\\infty") => text(&tokens[1..]),
        [choice, close] if choice.kind == Kind::Word && close.is(")") => text(&tokens[..1]),
        _ if tokens.iter().any(|token| token.is("\\pm")) => {
            Value::Set(sorted(["+", "-"].map(|sign| scalar(&with_sign(tokens, sign), budget)).into()))
        }
        _ => scalar(tokens, budget),
    }
}

fn scalar(tokens: &[Token], budget: &mut Budget) -> Value {
    match arithmetic::evaluate(tokens, budget) {
        Some((number, rest)) if prose::is_unit(&tokens[tokens.len() - rest.len() - 1], rest) => Value::Number(number),
        _ => text(tokens),
    }
}

fn with_sign(tokens: &[Token], sign: &str) -> Vec<Token> {
    let signed = |token: &Token| Token { text: if token.is("\\pm") { sign } else { &token.text }.to_owned(), ..*token };
    tokens.iter().map(signed).collect()
}

/// An item with a plus-or-minus sign stands for two members.
fn set(items: Vec<Value>, tokens: &[Token]) -> Value {
    let has_pairs = tokens.iter().any(|token| token.is("\\pm"));
    let members = items.into_iter().flat_map(|item| match item {
        Value::Set(pair) if has_pairs => pair,
        item => vec![item],
    });
    Value::Set(sorted(members.collect()))
}

fn sorted(mut values: Vec<Value>) -> Vec<Value> {
    values.sort();
    values
}

/// The left side of `x = 5`, `a_1 = 5`, `f(2) = 5`, `\angle A = 5`, `total cost = 5` or `(x, y) = (1, 2)`.
fn is_name(tokens: &[Token]) -> bool {
    let names = |token: &Token| match token.kind {
        Kind::Word => !token.is_any(&FUNCTIONS),
        _ => token.text.starts_with('\\') && !token.is_any(&["\\frac", "\\sqrt", "\\pi", "\\pm"]),
    };
    if let Some((_, inside, _)) = bracketed(tokens) {
        return inside.iter().all(|token| names(token) || token.is(","));
    }
    match tokens.split_at(tokens.iter().take_while(|token| names(token)).count()) {
        ([], _) => false,
        (_, []) => true,
        (_, [mark, _]) if mark.is("_") => true,
        (_, [mark, rest @ ..]) if mark.is("_") => bracketed(rest).is_some(),
        (_, rest) => bracketed(rest).is_some(),
    }
}

fn depth_change(token: &Token) -> isize {
    match token.text.as_str() {
        "(" | "[" | "{" | "\\{" => 1,
        ")" | "]" | "}" | "\\}" => -1,
        _ => 0,
    }
}

/// Splits at the separators outside all brackets.
fn split<'tokens>(tokens: &'tokens [Token], separators: &[&str]) -> Vec<&'tokens [Token]> {
    let mut depth = 0;
    let separates = |token: &Token| {
        depth += depth_change(token);
        depth == 0 && token.is_any(separators)
    };
    tokens.split(separates).collect()
}

/// The brackets and their content, if the first token closes only at the last.
fn bracketed(tokens: &[Token]) -> Option<(&str, &[Token], &str)> {
    let [open, inside @ .., close] = tokens else { return None };
    let depth_inside =
        inside.iter().try_fold(0, |depth, token| Some(depth + depth_change(token)).filter(|&depth| depth >= 0));
    (depth_change(open) == 1 && depth_change(close) == -1 && depth_inside == Some(0)).then_some((
        &open.text,
        inside,
        &close.text,
    ))
}

/// Without spaces, braces around single tokens, and multiplication signs that could be left out.
fn text(mut tokens: &[Token]) -> Value {
    let mut text = String::new();
    loop {
        let token;
        (token, tokens) = match tokens {
            [] => return Value::Text(text),
            [open, only, close, rest @ ..] if open.is("{") && close.is("}") => (only, rest),
            [times, next, rest @ ..] if times.is("*") && (next.kind == Kind::Word || next.is("(")) => (next, rest),
            [first, rest @ ..] => (first, rest),
        };
        text += &token.text;
        if token.kind != Kind::Word {
            text.push(' ');
        }
    }
}

//! Reads a value, from its loosest structure to its tightest: lists, relations, brackets, quantities.

use super::Value;
use crate::reward::math::algebra::Budget;
use crate::reward::math::prose;
use crate::reward::math::token::{Token, bracketed, split};

/// Longer answers, and parts nested deeper, compare as text.
const MAX_TOKENS: usize = 4096;
const MAX_DEPTH: usize = 16;
/// A `\pm` reads its tokens twice, and may do so again at each level.
const MAX_TOKENS_READ: usize = 16 * MAX_TOKENS;
const LEADING_FILLERS: [&str; 9] = [":", "*", "_", "=", "\\approx", "approximately", "about", "usd", "eur"];

pub struct Reader<'budget> {
    pub budget: &'budget mut Budget,
    depth: usize,
    tokens_read: usize,
}

impl Value {
    pub fn read(mut tokens: &[Token], budget: &mut Budget) -> Self {
        while let [first, rest @ ..] = tokens
            && first.is_any(&LEADING_FILLERS)
        {
            tokens = rest;
        }
        while let [rest @ .., last] = tokens
            && last.is_any(&[".", ",", "*", "_"])
        {
            tokens = rest;
        }
        Reader::new(budget).value(tokens)
    }

    /// The value of parts that all say the same.
    pub fn read_restated(parts: &[&[Token]], budget: &mut Budget) -> Option<Self> {
        Reader::new(budget).restated(parts, false).ok()
    }
}

impl<'budget> Reader<'budget> {
    fn new(budget: &'budget mut Budget) -> Self {
        Self { budget, depth: 0, tokens_read: 0 }
    }

    pub fn value(&mut self, tokens: &[Token]) -> Value {
        self.tokens_read += tokens.len();
        if tokens.len() > MAX_TOKENS || self.depth > MAX_DEPTH || self.tokens_read > MAX_TOKENS_READ {
            return Value::text(tokens);
        }
        let forms = [
            Self::labelled_choice,
            Self::with_range,
            Self::list,
            Self::both_signs,
            Self::equation,
            Self::inequality,
            Self::union,
            Self::ratio,
            Self::matrix,
            Self::in_brackets,
            Self::named_set,
            Self::in_base,
            Self::quantity,
        ];
        self.depth += 1;
        let value = forms.iter().find_map(|form| form(self, tokens));
        self.depth -= 1;
        value.unwrap_or_else(|| Value::text(tokens))
    }

    pub fn values(&mut self, parts: &[&[Token]]) -> Vec<Value> {
        parts.iter().map(|part| self.value(part)).collect()
    }

    /// `(C) 18` is 18, or else the choice C.
    fn labelled_choice(&mut self, tokens: &[Token]) -> Option<Value> {
        let (letter, rest) = match tokens {
            [open, letter, close, rest @ ..] if open.is("(") && close.is(")") => (letter, rest),
            [letter, close, rest @ ..] if close.is_any(&[")", "."]) => (letter, rest),
            _ => return None,
        };
        let is_choice = |token: &Token| matches!(token.cased.as_str(), "A" | "B" | "C" | "D" | "E");
        let Some(first) = rest.first() else {
            return letter.is_letter().then(|| self.value(std::slice::from_ref(letter)));
        };
        let names_one = is_choice(letter) && !rest.iter().any(|token| is_choice(token) || prose::is_hedge(token));
        if !names_one || !(first.spaced || first.is_number()) || first.is_any(&["+", "*", "/", "^", "=", ","]) {
            return None;
        }
        Some(self.value(rest).or(Some(self.value(std::slice::from_ref(letter)))))
    }

    /// "for all x" says nothing more. "for x > 0" does, but only if the other answer has such a clause too.
    fn with_range(&mut self, tokens: &[Token]) -> Option<Value> {
        let (value, clause) = prose::split_off_range(tokens)?;
        let value = self.value(value);
        let Some(bound) = clause.iter().position(Token::is_number) else { return Some(value) };
        let terms = vec![value.clone(), Value::text(&clause[bound - 1..=bound])];
        Some(Value::Chain { signs: "for".to_owned(), terms }.or(Some(value)))
    }

    fn in_brackets(&mut self, tokens: &[Token]) -> Option<Value> {
        match bracketed(tokens)? {
            ("\\{", inside, "\\}") => Some(self.set_builder(inside).unwrap_or_else(|| self.set(inside))),
            ("{", inside, "}") | ("(", inside, ")") if split(inside, &[","]).len() == 1 => Some(self.value(inside)),
            ("{", inside, "}") => Some(self.set(inside)),
            (open @ ("(" | "["), inside, close @ (")" | "]")) => self.tuple(inside, [open == "[", close == "]"]),
            _ => None,
        }
    }
}

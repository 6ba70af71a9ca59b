//! Evaluates an expression of numbers exactly.

use super::number::Number;
use super::token::{Kind, Token};

const MAX_DEPTH: usize = 64;
const SCALES: [(&str, &str); 5] = [
    ("hundred", "100"),
    ("thousand", "1000"),
    ("million", "1000000"),
    ("billion", "1000000000"),
    ("trillion", "1000000000000"),
];

/// The bits of intermediate results that one answer may still use. It bounds the work with no timer.
pub struct Budget(u64);

impl Budget {
    pub fn new() -> Self {
        Self(1 << 18)
    }

    /// An operation that failed may have worked up to the largest size first.
    fn pay(&mut self, operation: impl FnOnce() -> Option<Number>) -> Option<Number> {
        let result = (self.0 > 0).then(operation)?;
        self.0 = self.0.saturating_sub(result.as_ref().map_or(Number::MAX_BITS, Number::bits));
        result
    }
}

/// The value of the expression that `tokens` start with, and the tokens after it.
pub fn evaluate<'tokens>(tokens: &'tokens [Token], budget: &mut Budget) -> Option<(Number, &'tokens [Token])> {
    let mut parser = Parser { rest: tokens, budget, depth: 0 };
    Some((parser.sum()?, parser.rest))
}

struct Parser<'tokens, 'budget> {
    rest: &'tokens [Token],
    budget: &'budget mut Budget,
    depth: usize,
}

impl Parser<'_, '_> {
    fn sum(&mut self) -> Option<Number> {
        let mut sum = self.product()?;
        // The sign is left for the next term to read.
        while self.rest.first().is_some_and(|next| next.is_any(&["+", "-"])) {
            let term = self.product()?;
            sum = self.budget.pay(|| sum.plus(&term))?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<Number> {
        let mut product = self.signed()?;
        loop {
            let ahead = self.rest;
            let factor = match ahead {
                // A unit: "5 / hour", "5 (apples)".
                [next, word, ..] if next.is_any(&["/", "("]) && word.kind == Kind::Word => return Some(product),
                _ if self.eat("*") => self.signed()?,
                _ if self.eat("/") => {
                    let divisor = self.signed()?;
                    self.budget.pay(|| divisor.inverse())?
                }
                [next, ..] if next.is_any(&["(", "\\frac", "\\sqrt", "\\pi"]) => self.signed()?,
                _ => match SCALES.iter().find(|(word, _)| self.eat(word)) {
                    Some((_, scale)) => Number::from_decimal(scale)?,
                    None => return Some(product),
                },
            };
            product = self.budget.pay(|| product.times(&factor))?;
        }
    }

    fn signed(&mut self) -> Option<Number> {
        if self.eat("-") {
            return self.nested(Self::signed).map(Number::negated);
        }
        self.eat("+");
        if let Some(mixed) = self.mixed_number() {
            return Some(mixed);
        }
        let base = self.nested(Self::atom)?;
        if !self.eat("^") {
            return Some(base);
        }
        let exponent = self.nested(Self::exponent)?;
        self.budget.pay(|| base.power(&exponent))
    }

    /// Unlike `signed`, it leaves the fraction in `2^3\frac{1}{2}` alone.
    fn exponent(&mut self) -> Option<Number> {
        match self.rest {
            [number, next, ..] if number.kind == Kind::Number && !next.is("^") => self.atom(),
            _ => self.signed(),
        }
    }

    /// `3\frac{1}{4}` or `3 1/4`.
    fn mixed_number(&mut self) -> Option<Number> {
        let (whole, above, below, rest) = match self.rest {
            [whole, frac, rest @ ..] if frac.is("\\frac") => {
                let (above, rest) = lone_argument(rest)?;
                let (below, rest) = lone_argument(rest)?;
                (whole, above, below, rest)
            }
            [whole, above, slash, below, rest @ ..] if slash.is("/") => (whole, above, below, rest),
            _ => return None,
        };
        if [whole, above, below].iter().any(|token| token.kind != Kind::Number || token.text.contains('.')) {
            return None;
        }
        let read = |token: &Token| Number::from_decimal(&token.text);
        let mixed = self.budget.pay(|| read(above)?.times(&read(below)?.inverse()?)?.plus(&read(whole)?))?;
        self.rest = rest;
        Some(mixed)
    }

    fn atom(&mut self) -> Option<Number> {
        let (token, rest) = self.rest.split_first()?;
        self.rest = rest;
        match token.text.as_str() {
            digits if token.kind == Kind::Number => self.budget.pay(|| Number::from_decimal(digits)),
            "\\pi" => Some(Number::pi()),
            "(" => self.closed_by(")"),
            "{" => self.closed_by("}"),
            "\\frac" => {
                let (above, below) = (self.nested(Self::atom)?, self.nested(Self::atom)?);
                self.budget.pay(|| above.times(&below.inverse()?))
            }
            "\\sqrt" => {
                let degree = if self.eat("[") { self.closed_by("]")? } else { Number::from_decimal("2")? };
                let radicand = self.nested(Self::atom)?;
                self.budget.pay(|| radicand.power(&degree.inverse()?))
            }
            _ => None,
        }
    }

    fn closed_by(&mut self, close: &str) -> Option<Number> {
        self.sum().filter(|_| self.eat(close))
    }

    fn nested(&mut self, rule: fn(&mut Self) -> Option<Number>) -> Option<Number> {
        self.depth += 1;
        let number = if self.depth > MAX_DEPTH { None } else { rule(self) };
        self.depth -= 1;
        number
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.split_first().filter(|(next, _)| next.is(text)).inspect(|(_, rest)| self.rest = rest).is_some()
    }
}

/// A command's argument of one token, with or without braces.
fn lone_argument(tokens: &[Token]) -> Option<(&Token, &[Token])> {
    match tokens {
        [open, only, close, rest @ ..] if open.is("{") && close.is("}") => Some((only, rest)),
        _ => tokens.split_first(),
    }
}

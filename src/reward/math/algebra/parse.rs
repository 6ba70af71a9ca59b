//! Parses tokens into an expression.

use super::expression::{Constant, Expression, Function};
use super::function;
use super::letter::{self, ACCENTS, with_letters_apart};
use crate::reward::math::token::{Token, argument};

const MAX_DEPTH: usize = 64;
/// `\tan x` holds `x` twice, so nested calls double in size with each level.
const MAX_NESTED_CALLS: usize = 3;
const SCALES: [(&str, &str); 5] = [
    ("hundred", "100"),
    ("thousand", "1000"),
    ("million", "1000000"),
    ("billion", "1000000000"),
    ("trillion", "1000000000000"),
];
const OF_TWO: [&str; 4] = ["\\max", "\\min", "gcd", "lcm"];
/// What starts a factor, besides a letter, an accent or a function.
const OPENERS: [&str; 11] =
    ["(", "[", "{", "\\frac", "\\sqrt", "\\pi", "\\binom", "\\lfloor", "\\lceil", "\\max", "\\min"];

/// `None` unless all of `tokens` make one expression.
pub fn parse(tokens: &[Token]) -> Option<Expression> {
    let tokens = with_letters_apart(tokens);
    let mut parser = Parser { rest: &tokens, depth: 0, calls: 0, in_bars: false };
    parser.group().filter(|_| parser.rest.is_empty())
}

/// A word such as "million".
pub fn is_scale(token: &Token) -> bool {
    SCALES.iter().any(|(word, _)| token.is(word))
}

struct Parser<'tokens> {
    rest: &'tokens [Token],
    depth: usize,
    /// How many named functions enclose this place.
    calls: usize,
    /// Whether the next `|` closes an absolute value.
    in_bars: bool,
}

impl Parser<'_> {
    /// All that stands between two brackets.
    fn group(&mut self) -> Option<Expression> {
        let first = self.sum()?;
        Some(if self.eat("\\over") {
            first.over(self.sum()?)
        } else if self.eat("\\choose") {
            function::binomial(first, self.sum()?)
        } else {
            first
        })
    }

    fn sum(&mut self) -> Option<Expression> {
        let mut terms = vec![self.product()?];
        // The sign is left for the next term to read.
        while self.sees(&["+", "-"]) {
            terms.push(self.product()?);
        }
        Some(Expression::sum(terms))
    }

    fn product(&mut self) -> Option<Expression> {
        let mut factors = vec![self.signed()?];
        loop {
            let factor = if self.eat("*") {
                self.signed()?
            } else if self.eat("/") {
                self.divisor()?.inverse()
            } else if self.sees_factor() || self.rest.first().is_some_and(Token::is_function) {
                self.power()?
            } else if let Some((_, scale)) = SCALES.iter().find(|(word, _)| self.eat(word)) {
                Expression::number(scale)
            } else {
                return Some(Expression::product(factors));
            };
            factors.push(factor);
        }
    }

    /// `E/kT` divides by both letters, while `1/2x` is half of x.
    fn divisor(&mut self) -> Option<Expression> {
        let sees_letter = |parser: &Self| parser.rest.first().is_some_and(Token::is_letter);
        let of_letters = sees_letter(self);
        let mut factors = vec![self.signed()?];
        while of_letters && sees_letter(self) {
            factors.push(self.power()?);
        }
        Some(Expression::product(factors))
    }

    /// Whether a factor follows with no sign before it. A number does only as a base, as in `n 2^n`.
    fn sees_factor(&self) -> bool {
        match self.rest {
            [number, next, ..] if number.is_number() => next.is("^"),
            [bar, ..] if bar.is("|") => !self.in_bars,
            [next, ..] => next.is_letter() || next.is_any(&OPENERS) || next.is_any(&ACCENTS),
            [] => false,
        }
    }

    fn signed(&mut self) -> Option<Expression> {
        if self.eat("-") {
            return self.nested(Self::signed).map(Expression::negated);
        }
        if self.eat("+") {
            return self.nested(Self::signed);
        }
        match self.mixed_number() {
            Some(mixed) => self.with_suffixes(mixed),
            None => self.power(),
        }
    }

    fn power(&mut self) -> Option<Expression> {
        let base = self.nested(Self::atom)?;
        self.with_suffixes(base)
    }

    fn with_suffixes(&mut self, mut base: Expression) -> Option<Expression> {
        if self.eat("!") {
            base = base.through(Function::Factorial);
        } else if self.eat("°") {
            base = Expression::product(vec![base, Expression::Constant(Constant::Pi)]).over(Expression::number("180"));
        } else if self.eat("%") {
            base = base.over(Expression::number("100"));
        }
        Some(if self.eat("^") { base.power(self.nested(Self::exponent)?) } else { base })
    }

    /// Unlike `signed`, it leaves the fraction in `2^3\frac{1}{2}` alone.
    fn exponent(&mut self) -> Option<Expression> {
        if self.eat("-") {
            return self.power().map(Expression::negated);
        }
        self.eat("+");
        self.power()
    }

    /// `3\frac{1}{4}` or `3 1/4`.
    fn mixed_number(&mut self) -> Option<Expression> {
        let (whole, above, below, rest) = match self.rest {
            [whole, frac, rest @ ..] if whole.is_number() && frac.is("\\frac") => {
                let ([above], rest) = argument(rest)? else { return None };
                let ([below], rest) = argument(rest)? else { return None };
                (whole, above, below, rest)
            }
            [whole, above, slash, below, rest @ ..] if slash.is("/") => (whole, above, below, rest),
            _ => return None,
        };
        if [whole, above, below].iter().any(|token| !token.is_number() || token.text.contains('.')) {
            return None;
        }
        self.rest = rest;
        let [whole, above, below] = [whole, above, below].map(|token| Expression::number(&token.text));
        Some(Expression::sum(vec![whole, above.over(below)]))
    }

    fn atom(&mut self) -> Option<Expression> {
        if let Some((named, rest)) = letter::read(self.rest) {
            self.rest = rest;
            return Some(named);
        }
        let (token, rest) = self.rest.split_first()?;
        self.rest = rest;
        match token.text.as_str() {
            digits if token.is_number() => Some(Expression::number(digits)),
            name if token.is_function() || token.is_any(&OF_TWO) => self.call(name),
            "\\pi" => Some(Expression::Constant(Constant::Pi)),
            "(" => self.closed_by(")"),
            "{" => self.closed_by("}"),
            "[" => self.closed_by("]").map(in_square_brackets),
            "|" => Some(self.closed_by("|")?.through(Function::Abs)),
            "\\lfloor" => Some(self.closed_by("\\rfloor")?.through(Function::Floor)),
            "\\lceil" => self.closed_by("\\rceil").map(function::ceiling),
            "\\frac" => Some(self.nested(Self::atom)?.over(self.nested(Self::atom)?)),
            "\\binom" => Some(function::binomial(self.nested(Self::atom)?, self.nested(Self::atom)?)),
            "\\sqrt" => {
                let degree = if self.eat("[") { self.closed_by("]")? } else { Expression::number("2") };
                Some(self.nested(Self::atom)?.power(degree.inverse()))
            }
            _ => None,
        }
    }

    /// What follows a function's name.
    fn call(&mut self, name: &str) -> Option<Expression> {
        if self.calls == MAX_NESTED_CALLS {
            return None;
        }
        self.calls += 1;
        let result = if OF_TWO.contains(&name) { self.call_of_two(name) } else { self.call_of_one(name) };
        self.calls -= 1;
        result
    }

    fn call_of_one(&mut self, name: &str) -> Option<Expression> {
        let base = if name == "log" && self.eat("_") { Some(self.nested(Self::atom)?) } else { None };
        let exponent = if self.eat("^") { Some(self.nested(Self::exponent)?) } else { None };
        let argument = self.nested(Self::call_argument)?;
        match (base, exponent) {
            (Some(base), None) => Some(function::logarithm(base, argument)),
            (Some(base), Some(exponent)) => Some(function::logarithm(base, argument).power(exponent)),
            (None, exponent) => function::named(name, exponent, argument),
        }
    }

    /// Without brackets it runs up to the next sign, bracket or function, as in `\sin 2x \cos x`.
    fn call_argument(&mut self) -> Option<Expression> {
        if self.sees(&["(", "{", "["]) {
            return self.atom();
        }
        let mut factors = vec![self.signed()?];
        while self.sees_factor() && !self.sees(&["(", "["]) {
            factors.push(self.power()?);
        }
        Some(Expression::product(factors))
    }

    /// `(a, b)` or `\{a, b\}`.
    fn call_of_two(&mut self, name: &str) -> Option<Expression> {
        let (_, close) = [("(", ")"), ("\\{", "\\}")].into_iter().find(|(open, _)| self.eat(open))?;
        function::of_two(name, self.closed_by(",")?, self.closed_by(close)?)
    }

    fn closed_by(&mut self, close: &str) -> Option<Expression> {
        let outer = std::mem::replace(&mut self.in_bars, close == "|");
        let inside = self.group();
        self.in_bars = outer;
        inside.filter(|_| self.eat(close))
    }

    fn nested(&mut self, rule: fn(&mut Self) -> Option<Expression>) -> Option<Expression> {
        self.depth += 1;
        let expression = if self.depth > MAX_DEPTH { None } else { rule(self) };
        self.depth -= 1;
        expression
    }

    fn sees(&self, texts: &[&str]) -> bool {
        self.rest.first().is_some_and(|next| next.is_any(texts))
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.split_first().filter(|(next, _)| next.is(text)).inspect(|(_, rest)| self.rest = rest).is_some()
    }
}

/// Around a quotient, as in `[n/2]`, they are the older sign for the floor.
fn in_square_brackets(inside: Expression) -> Expression {
    match &inside {
        Expression::Product(factors) if factors.iter().any(Expression::is_inverse) => inside.through(Function::Floor),
        _ => inside,
    }
}

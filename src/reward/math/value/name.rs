//! The left side of `x = 5`, `a_1 = 5`, `f(2) = 5`, `|AB| = 5`, `total cost = 5` or `(x, y) = (1, 2)`.

use crate::reward::math::token::{Token, argument, spelling};

/// These make no difference to what is named.
const DECORATIONS: [&str; 8] = ["{", "}", "\\angle", "\\triangle", "\\overline", "\\vec", "\\frac", "/"];
const OPERATIONS: [&str; 3] = ["+", "-", "\\sqrt"];

#[derive(Clone, Debug)]
pub struct Name {
    /// `a` in `a_1`, and `f` in `f(2)`.
    pub stem: String,
    /// The subscripts and arguments.
    detail: String,
    /// Whether it is in words, which may describe any variable.
    is_phrase: bool,
    is_compound: bool,
}

impl Name {
    /// `None` if it has no letter, or has a number that is no subscript, exponent or argument.
    pub fn read(tokens: &[Token]) -> Option<Self> {
        let is_phrase = tokens.first()?.is_prose() && tokens[0].cased.chars().any(char::is_lowercase);
        let mut name = Self { stem: String::new(), detail: String::new(), is_phrase, is_compound: false };
        // `|AB|` is the length AB, but `|x|` is not x.
        let names_points = tokens.iter().any(Token::is_long_word);
        let mut rest = tokens;
        while let [token, after @ ..] = rest {
            let is_call = token.is_word() && after.first().is_some_and(|next| next.is("("));
            rest = after;
            if token.is_any(&["^", "_"]) || is_call {
                let inside;
                (inside, rest) = argument(after)?;
                name.add(token, inside);
            } else if token.is_number() && !is_phrase {
                return None;
            } else if !(token.is_any(&DECORATIONS) || (token.is("|") && names_points)) {
                name.stem += &token.text;
                name.is_compound |= token.is_any(&OPERATIONS) && !is_phrase;
            }
        }
        let has_letter = tokens.iter().any(|token| token.is_letter() || (token.is_word() && !token.is_function()));
        has_letter.then_some(name)
    }

    /// Adds an exponent, a subscript, or a function with its argument.
    fn add(&mut self, mark: &Token, inside: &[Token]) {
        if mark.is("^") {
            // `x^*` and `f^{-1}` are names of their own.
            self.is_compound |= inside.first().is_some_and(|first| !first.is_any(&["*", "-"]));
            self.stem += &format!("^{}", spelling(inside));
            return;
        }
        self.detail += &spelling(inside);
        if !mark.is("_") {
            self.stem += &mark.text;
            // `x(x + 1)` is a product.
            self.is_compound |= inside.iter().skip(1).any(|token| token.is_any(&OPERATIONS));
        }
    }

    /// Whether it is worked out from variables, as `x + y` is. Then the equation may be a curve, and no value.
    pub fn is_compound(&self) -> bool {
        self.is_compound
    }

    /// Whether both may stand for the same thing, as `k` and `k_{max}` or `y` and `f(x)` may, but not `x` and `y`.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let is_graph = |y: &Self, function: &Self| y.stem == "y" && y.detail.is_empty() && function.detail == "x";
        let details_agree = self.detail == other.detail || self.detail.is_empty() || other.detail.is_empty();
        (self.stem == other.stem && details_agree && self.is_compound == other.is_compound)
            || self.is_phrase != other.is_phrase
            || is_graph(self, other)
            || is_graph(other, self)
    }
}

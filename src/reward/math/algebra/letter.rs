//! Letters, which name variables and constants.

use super::expression::{Constant, Expression};
use crate::reward::math::token::{Kind, Token, argument, contains, spelling};

pub const ACCENTS: [&str; 7] = ["\\vec", "\\hat", "\\bar", "\\overline", "\\tilde", "\\dot", "\\ddot"];

/// `xy` becomes `x` and `y`. So does a short word with no space before it, as in `2axy`.
pub fn with_letters_apart(tokens: &[Token]) -> Vec<Token> {
    let mut apart = Vec::with_capacity(tokens.len());
    for token in tokens {
        let glued = token.text.len() == 3 && token.text.is_ascii() && !token.spaced && !token.upright;
        if token.is_long_word() && !token.is_function() && (glued || !token.is_prose()) {
            apart.extend(token.cased.chars().map(|letter| Token::new(Kind::Word, &letter.to_string())));
        } else {
            apart.push(token.clone());
        }
    }
    apart
}

/// The constant or variable that `tokens` start with, and the tokens after it. A variable's name holds its accent,
/// subscript, primes and argument: `\vec{v}`, `a_{n+1}`, `y'`, `I(0)`.
pub fn read(tokens: &[Token]) -> Option<(Expression, &[Token])> {
    let mut rest = match tokens {
        [letter, rest @ ..] if letter.is_letter() => rest,
        [accent, rest @ ..] if accent.is_any(&ACCENTS) => argument(rest)?.1,
        // As in `{n}_{i}`.
        [open, letter, close, mark, ..] if open.is("{") && letter.is_letter() && close.is("}") && mark.is("_") => {
            &tokens[3..]
        }
        _ => return None,
    };
    let mut name = spelling(&tokens[..tokens.len() - rest.len()]);
    if let [mark, after @ ..] = rest
        && mark.is("_")
    {
        let subscript;
        (subscript, rest) = argument(after)?;
        // `v_{\max}` is `v_{max}`.
        name += &format!("_{}", spelling(subscript).replace('\\', ""));
    }
    while let [prime, after @ ..] = rest
        && prime.is("'")
    {
        name.push('\'');
        rest = after;
    }
    match name.as_str() {
        "e" => return Some((Expression::Constant(Constant::E), rest)),
        "i" => return Some((Expression::Constant(Constant::I), rest)),
        _ => {}
    }
    // `f(2)` and `f(x, y)` are values of a function, while `n(n + 1)` is a product.
    if rest.first().is_some_and(|open| open.is("("))
        && let Some((inside, after)) = argument(rest)
        && (inside.len() == 1 || contains(inside, &[","]))
    {
        name += &format!("({})", spelling(inside));
        rest = after;
    }
    Some((Expression::Variable(name), rest))
}

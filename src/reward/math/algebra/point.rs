//! The fixed points at which expressions are evaluated.

use super::expression::{Expression, Function};
use crate::random::draw;

/// A prime, so that any stride visits them all.
const SMALL_NUMBERS: u64 = 23;
const POINTS: u64 = 2 * SMALL_NUMBERS;
/// These count things, so `\lceil n/2 \rceil` equals `\lfloor (n+1)/2 \rfloor`.
const WHOLE_VARIABLES: [&str; 4] = ["n", "m", "k", "N"];
/// A prime, so that other variables are neither whole nor simple fractions.
const DENOMINATOR: i64 = 997;

/// A value for every variable. Later points have larger values.
#[derive(Clone, Copy)]
pub struct Point {
    index: u64,
    signed: bool,
}

impl Point {
    /// Variables are positive, as in `\sqrt{a^2 b} = a \sqrt b`, unless an expression is about signs.
    pub fn all(expressions: [&Expression; 2]) -> impl Iterator<Item = Self> {
        let signed = expressions.iter().any(|expression| calls(expression, &[Function::Abs, Function::Max]));
        (0..POINTS).map(move |index| Self { index, signed })
    }

    /// The variable's numerator and denominator.
    pub fn value(self, variable: &str) -> (i64, i64) {
        let bits = variable.bytes().fold(self.index, |seed, byte| draw(seed, byte.into()));
        let (negative, random) = (self.signed && bits & 1 == 1, (bits >> 1) as i64);
        let sign = if negative { -1 } else { 1 };
        let scale = 1 << (self.index / 2);
        if WHOLE_VARIABLES.contains(&variable) {
            let whole = if self.index.is_multiple_of(2) { random % (16 * scale) } else { self.small_number(variable) };
            return (sign * (2 + whole), 1);
        }
        let whole = (random >> 32) % (2 * scale);
        (sign * (whole * DENOMINATOR + 1 + random % (DENOMINATOR - 1)), DENOMINATOR)
    }

    /// Every second point takes a variable through all the small numbers, each variable in an order of its own.
    /// Formulas such as `\lceil \log_2 n \rceil` and `\lfloor \log_2 n \rfloor + 1` differ at few others.
    fn small_number(self, variable: &str) -> i64 {
        let stride = 1 + u64::from(variable.as_bytes()[0]) % (SMALL_NUMBERS - 1);
        ((self.index / 2 + 1) * stride % SMALL_NUMBERS) as i64
    }
}

/// False for an expression that can agree with another at many points and still differ: one with jumps or corners,
/// or one that repeats over the whole numbers, as `(-1)^n` and `\sin(n \pi / 2)` do.
pub fn few_suffice(expression: &Expression) -> bool {
    let mut is_irregular = |part: &Expression| match part {
        Expression::Call(Function::Abs | Function::Floor | Function::Max | Function::Gcd | Function::Binomial, _) => {
            true
        }
        Expression::Call(Function::Sin | Function::Cos, _) => has_whole_variable(part),
        Expression::Power(parts) => {
            !matches!(parts[0], Expression::Number(_) | Expression::Variable(_)) && has_whole_variable(&parts[1])
        }
        _ => false,
    };
    !expression.any(&mut is_irregular)
}

fn has_whole_variable(expression: &Expression) -> bool {
    expression.any(&mut |part| matches!(part, Expression::Variable(name) if WHOLE_VARIABLES.contains(&name.as_str())))
}

fn calls(expression: &Expression, functions: &[Function]) -> bool {
    expression.any(&mut |part| matches!(part, Expression::Call(function, _) if functions.contains(function)))
}

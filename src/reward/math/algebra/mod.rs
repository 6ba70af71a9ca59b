//! Expressions, and whether two are equal: they are if they have the same values at fixed points.

mod budget;
mod evaluate;
mod exact;
mod expression;
mod float;
mod function;
mod letter;
mod parse;
mod point;
mod rational;
mod term;

pub use budget::Budget;
pub use expression::{Constant, Expression};
pub use parse::{is_scale, parse};

use evaluate::evaluate;
use exact::Exact;
use float::Float;
use point::Point;

/// Agreement at this many points shows that two expressions without jumps or corners are equal.
const ENOUGH_POINTS: usize = 4;
/// Other expressions are tried at every point, and this many must be in the domain of both.
const FEWEST_POINTS: usize = 3;

/// An expression, with its exact value if it has one.
#[derive(Clone, Debug)]
pub struct Formula {
    pub expression: Expression,
    exact: Option<Exact>,
}

impl Formula {
    pub fn new(expression: Expression, budget: &mut Budget) -> Self {
        let exact = evaluate(&expression, None, budget);
        Self { expression, exact }
    }

    pub fn equals(&self, other: &Self, budget: &mut Budget) -> bool {
        if let (Some(own), Some(others)) = (&self.exact, &other.exact) {
            return own == others;
        }
        let (left, right) = (&self.expression, &other.expression);
        if left == right {
            return true;
        }
        if left.is_constant() && right.is_constant() {
            return floats_agree((left, None), (right, None), budget) == Some(true);
        }
        holds_everywhere([left, right], |point| agree((left, Some(point)), (right, Some(point)), budget))
    }

    /// Whether this is `exact` to some number of significant digits, rounded or cut.
    pub fn rounds(&self, exact: &Self, budget: &mut Budget) -> bool {
        let mut real = |formula: &Self| evaluate::<Float>(&formula.expression, None, budget)?.real();
        let (Some(rounded), Some(exact)) = (real(self), real(exact)) else { return false };
        (0..9).any(|digits| {
            let step = 10_f64.powf(exact.abs().log10().floor() - f64::from(digits));
            [(exact / step).round(), (exact / step).trunc()].iter().any(|steps| (rounded / step - steps).abs() < 1e-5)
        })
    }
}

/// Whether one expression is a constant multiple of the other, so that both are 0 in the same places.
pub fn proportional(left: &Expression, right: &Expression, budget: &mut Budget) -> bool {
    let ratio = left.clone().over(right.clone());
    let zero = Expression::number("0");
    let mut first = None;
    holds_everywhere([left, right], |point| {
        if agree((&ratio, Some(point)), (&zero, None), budget)? {
            return Some(false);
        }
        agree((&ratio, Some(point)), (&ratio, Some(*first.get_or_insert(point))), budget)
    })
}

/// `test` gives `None` at a point that shows nothing, such as one outside an expression's domain.
fn holds_everywhere(expressions: [&Expression; 2], mut test: impl FnMut(Point) -> Option<bool>) -> bool {
    let smooth = expressions.into_iter().all(point::few_suffice);
    let mut passed = 0;
    for point in Point::all(expressions) {
        match test(point) {
            Some(false) => return false,
            Some(true) => passed += 1,
            None => {}
        }
        if smooth && passed == ENOUGH_POINTS {
            break;
        }
    }
    passed >= FEWEST_POINTS
}

type At<'expression> = (&'expression Expression, Option<Point>);

/// Exact values decide wherever both sides have one.
fn agree(left: At, right: At, budget: &mut Budget) -> Option<bool> {
    if let Some(left) = evaluate::<Exact>(left.0, left.1, budget)
        && let Some(right) = evaluate::<Exact>(right.0, right.1, budget)
    {
        return Some(left == right);
    }
    floats_agree(left, right, budget)
}

fn floats_agree(left: At, right: At, budget: &mut Budget) -> Option<bool> {
    evaluate::<Float>(left.0, left.1, budget)?.agrees_with(evaluate(right.0, right.1, budget)?)
}

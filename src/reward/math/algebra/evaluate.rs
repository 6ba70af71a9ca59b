//! Evaluates an expression in either kind of number.

use super::budget::Budget;
use super::expression::{Constant, Expression, Function};
use super::point::Point;

/// An operation gives `None` where its result is undefined, or is beyond this kind of number.
pub trait Arithmetic: Sized {
    fn from_decimal(digits: &str) -> Option<Self>;
    fn from_ratio(above: i64, below: i64) -> Option<Self>;
    fn constant(constant: Constant) -> Self;
    fn plus(&self, other: &Self) -> Option<Self>;
    fn times(&self, other: &Self) -> Option<Self>;
    fn power(&self, exponent: &Self) -> Option<Self>;
    fn call(function: Function, arguments: &[Self]) -> Option<Self>;
    fn is_real(&self) -> bool;

    /// Runs `operation` if the budget allows, and charges for it.
    fn charged(budget: &mut Budget, operation: impl FnOnce() -> Option<Self>) -> Option<Self>;
}

/// Without a point, only an expression with no variable has a value.
pub fn evaluate<T: Arithmetic>(expression: &Expression, point: Option<Point>, budget: &mut Budget) -> Option<T> {
    budget.step()?;
    match expression {
        Expression::Number(digits) => T::charged(budget, || T::from_decimal(digits)),
        Expression::Constant(constant) => Some(T::constant(*constant)),
        Expression::Variable(name) => {
            let (above, below) = point?.value(name);
            T::from_ratio(above, below)
        }
        Expression::Sum(terms) => combine(terms, T::plus, point, budget),
        Expression::Product(factors) => combine(factors, T::times, point, budget),
        Expression::Power(operands) => apply(operands.as_slice(), |both: &[T]| both[0].power(&both[1]), point, budget),
        Expression::Call(function, arguments) => apply(arguments, |values| T::call(*function, values), point, budget),
    }
}

fn combine<T: Arithmetic>(
    operands: &[Expression],
    operation: fn(&T, &T) -> Option<T>,
    point: Option<Point>,
    budget: &mut Budget,
) -> Option<T> {
    let (first, others) = operands.split_first()?;
    let mut result = evaluate(first, point, budget)?;
    for operand in others {
        let value = evaluate(operand, point, budget)?;
        result = T::charged(budget, || operation(&result, &value))?;
    }
    Some(result)
}

fn apply<T: Arithmetic>(
    operands: &[Expression],
    operation: impl FnOnce(&[T]) -> Option<T>,
    point: Option<Point>,
    budget: &mut Budget,
) -> Option<T> {
    let values: Vec<T> = operands.iter().map(|operand| evaluate(operand, point, budget)).collect::<Option<_>>()?;
    let result = T::charged(budget, || operation(&values))?;
    // `\sqrt{1 - x}` is not meant for x = 2, where its usual rearrangements have another sign.
    let leaves_domain = !result.is_real() && values.iter().all(T::is_real) && !operands[0].is_constant();
    (!leaves_domain).then_some(result)
}

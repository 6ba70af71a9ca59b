//! What an answer says: a quantity, a collection of values, or a statement about them.

mod collection;
mod compare;
mod equation;
mod inequality;
mod matrix;
mod name;
mod quantity;
mod read;
mod unit;

use super::algebra::{Budget, Expression, Formula};
use super::token::{Token, spelling};
use name::Name;
use unit::Unit;

#[derive(Clone, Debug)]
pub enum Value {
    Quantity(Formula, Unit),
    /// In round brackets. A pair may also be an open interval.
    Tuple(Vec<Value>),
    /// Joined by commas or "and", with no brackets. It may stand for a set or for a tuple.
    List(Vec<Value>),
    /// In braces, or joined by "or" or `\cup`. So a hedge such as "5 or 6" equals neither number.
    Set(Vec<Value>),
    Interval {
        ends: Vec<Value>,
        closed: [bool; 2],
    },
    /// By rows.
    Matrix(Vec<Vec<Value>>),
    /// Terms with signs between them, such as `1:2:3` or `a < b \le c`.
    Chain {
        signs: String,
        terms: Vec<Value>,
    },
    /// `x = 5`, `x \in [1, 2]` or `x > 3`. An equation also has its left side less its right side.
    Named {
        name: Name,
        value: Box<Value>,
        difference: Option<Expression>,
    },
    /// An equation that names no value, as its left side less its right side.
    Equation(Expression),
    /// The main reading of an ambiguous text, and another: `50\%` is 50, or else 0.5.
    Readings(Box<[Value; 2]>),
    /// Anything else, without case, spaces or layout.
    Text(String),
}

impl Value {
    /// This value, with another reading if there is one.
    pub fn or(self, other: Option<Self>) -> Self {
        match other {
            Some(other) => Self::Readings(Box::new([self, other])),
            None => self,
        }
    }

    /// The one value that all of `values` are; or else `values` again.
    fn common(mut values: Vec<Self>, budget: &mut Budget) -> Result<Self, Vec<Self>> {
        match values.as_slice() {
            [first, others @ ..] if others.iter().all(|other| first.accepts(other, budget)) => Ok(values.remove(0)),
            _ => Err(values),
        }
    }

    fn text(tokens: &[Token]) -> Self {
        Self::Text(spelling(tokens).to_lowercase())
    }

    /// The formula of a quantity, in its main reading.
    fn formula(&self) -> Option<&Formula> {
        match self {
            Self::Quantity(formula, _) => Some(formula),
            Self::Readings(readings) => readings[0].formula(),
            _ => None,
        }
    }

    fn has_variables(&self) -> bool {
        self.formula().is_some_and(|formula| !formula.expression.is_constant())
    }
}

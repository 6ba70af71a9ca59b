//! Whether an answer's value is the reference's.

use std::collections::BTreeSet;

use super::Value;
use crate::reward::math::algebra::{Budget, Constant, Expression, proportional};

impl Value {
    /// `self` is the reference. The order matters only where one side says more than the other.
    pub fn accepts(&self, answer: &Self, budget: &mut Budget) -> bool {
        use Value::{Chain, Equation, Interval, List, Matrix, Named, Quantity, Readings, Set, Text, Tuple};
        if budget.step().is_none() {
            return false;
        }
        match (self, answer) {
            // Two answers with the same kind of ambiguity are read the same way: `50\%` is not `0.5\%`.
            (Readings(ours), Readings(theirs)) => ours[0].accepts(&theirs[0], budget),
            (Named { .. } | Equation(_), Named { .. } | Equation(_)) => same_statement(self, answer, budget),
            (Named { name, value, .. }, _) if !is_statement(answer) => {
                !name.is_compound() && value.accepts(answer, budget)
            }
            (_, Named { value, .. }) if !is_statement(self) => self.accepts(value, budget),
            (Readings(ours), _) => ours.iter().any(|reading| reading.accepts(answer, budget)),
            (_, Readings(theirs)) => theirs.iter().any(|reading| self.accepts(reading, budget)),

            (Quantity(ours, unit), Quantity(theirs, their_unit)) => {
                let is_equal = same_choice(&ours.expression, &theirs.expression) || ours.equals(theirs, budget);
                is_equal && unit.agrees_with(their_unit)
            }
            (Text(ours), Text(theirs)) => ours == theirs,
            (Chain { signs, terms }, Chain { signs: their_signs, terms: theirs }) => {
                signs == their_signs && in_order(terms, theirs, budget)
            }
            (Interval { ends, closed }, Interval { ends: theirs, closed: their_closed }) => {
                closed == their_closed && in_order(ends, theirs, budget)
            }
            (Interval { ends: ours, closed: [false, false] }, Tuple(theirs))
            | (Tuple(ours), Interval { ends: theirs, closed: [false, false] } | Tuple(theirs)) => {
                in_order(ours, theirs, budget)
            }
            (Matrix(ours), Matrix(theirs)) => {
                ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(row, other)| in_order(row, other, budget))
            }
            (Matrix(rows), Tuple(theirs) | List(theirs)) => {
                is_vector(rows) && in_order(rows.iter().flatten(), as_tuple(theirs), budget)
            }
            (Tuple(ours) | List(ours), Matrix(rows)) => {
                is_vector(rows) && in_order(as_tuple(ours), rows.iter().flatten(), budget)
            }
            (Tuple(ours), List(theirs)) => in_order(ours, as_tuple(theirs), budget),
            (List(ours), Tuple(theirs)) => in_order(as_tuple(ours), theirs, budget),
            (List(ours) | Set(ours), List(theirs) | Set(theirs)) => same_members(ours, theirs, budget),
            _ => false,
        }
    }
}

fn is_statement(value: &Value) -> bool {
    match value {
        Value::Named { .. } | Value::Equation(_) => true,
        Value::Readings(readings) => readings.iter().any(is_statement),
        _ => false,
    }
}

/// The same value under the same name, or the same curve.
fn same_statement(reference: &Value, answer: &Value, budget: &mut Budget) -> bool {
    if let (Value::Named { name, value, .. }, Value::Named { name: their_name, value: theirs, .. }) =
        (reference, answer)
        && name.agrees_with(their_name)
        && value.accepts(theirs, budget)
    {
        return true;
    }
    match (curve(reference), curve(answer)) {
        (Some(ours), Some(theirs)) => proportional(ours, theirs, budget),
        _ => false,
    }
}

/// An equation's left side less its right side. `x = 6` has none, as `2x = 12` is still to be solved.
fn curve(statement: &Value) -> Option<&Expression> {
    match statement {
        Value::Equation(difference) => Some(difference),
        Value::Named { name, difference: Some(difference), .. } => {
            (name.is_compound() || difference.variable_count() > 1).then_some(difference)
        }
        _ => None,
    }
}

/// The letter of a choice has no case.
fn same_choice(reference: &Expression, answer: &Expression) -> bool {
    let choice = |expression: &Expression| match expression {
        Expression::Variable(name) => ["a", "b", "c", "d", "e"].into_iter().find(|c| name.eq_ignore_ascii_case(c)),
        _ => (*expression == Expression::Constant(Constant::E)).then_some("e"),
    };
    choice(reference).is_some() && choice(reference) == choice(answer)
}

fn is_vector(rows: &[Vec<Value>]) -> bool {
    rows.len() == 1 || rows.iter().all(|row| row.len() == 1)
}

fn in_order<'values>(
    reference: impl IntoIterator<Item = &'values Value>,
    answer: impl IntoIterator<Item = &'values Value>,
    budget: &mut Budget,
) -> bool {
    let mut answer = answer.into_iter();
    reference.into_iter().all(|ours| answer.next().is_some_and(|theirs| ours.accepts(theirs, budget)))
        && answer.next().is_none()
}

/// In any order, unless one side gives values to several variables and the other leaves out the names.
fn same_members(reference: &[Value], answer: &[Value], budget: &mut Budget) -> bool {
    if reference.len() != answer.len() {
        return false;
    }
    if is_assignment(reference) != is_assignment(answer) {
        return in_order(as_tuple(reference), as_tuple(answer), budget);
    }
    let mut unmatched: Vec<&Value> = answer.iter().collect();
    reference.iter().all(|ours| {
        let found = unmatched.iter().position(|theirs| ours.accepts(theirs, budget));
        found.map(|index| unmatched.remove(index)).is_some()
    })
}

/// Whether the items give values to different variables, as in `a = 6, b = -1`.
pub fn is_assignment(items: &[Value]) -> bool {
    let stems: BTreeSet<&str> = items.iter().filter_map(stem).collect();
    items.len() > 1 && stems.len() == items.len()
}

/// The items as written, except that `y = 2, x = 1` is put in the usual order.
fn as_tuple(items: &[Value]) -> Vec<&Value> {
    let mut ordered: Vec<&Value> = items.iter().collect();
    let all_among = |letters: &[&str]| items.iter().all(|item| stem(item).is_some_and(|stem| letters.contains(&stem)));
    if all_among(&["x", "y", "z"]) || all_among(&["a", "b", "c", "d"]) {
        ordered.sort_by_key(|item| stem(item));
    }
    ordered
}

fn stem(item: &Value) -> Option<&str> {
    if let Value::Named { name, .. } = item { Some(&name.stem) } else { None }
}

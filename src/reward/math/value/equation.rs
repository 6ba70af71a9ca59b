//! Equations, named values and ratios.

use super::Value;
use super::name::Name;
use super::read::Reader;
use super::unit::Unit;
use crate::reward::math::algebra::{Expression, Formula};
use crate::reward::math::prose::changes_meaning;
use crate::reward::math::token::{Token, contains, split};

/// How many variables `x = y = z = 2` may have.
const MAX_SHARING: usize = 8;

impl Reader<'_> {
    pub fn equation(&mut self, tokens: &[Token]) -> Option<Value> {
        let parts = split(tokens, &["=", "\\approx", "\\in"]);
        if parts.len() < 2 {
            return None;
        }
        let approximate = contains(tokens, &["\\approx"]);
        let sides = match self.restated(&parts, approximate) {
            Ok(value) => return Some(value),
            Err(sides) => sides,
        };
        if let Some(list) = shared_value(&parts, &sides) {
            return Some(list);
        }
        let difference = difference(&sides);
        if let Some(name) = Name::read(parts[0])
            && let Some(value) = self.named_value(&parts[1..], approximate)
            && (!name.is_compound() || may_be_asked_for(&value, difference.as_ref()))
        {
            return Some(Value::Named { name, value: Box::new(value), difference });
        }
        Some(difference.map_or(Value::Chain { signs: "=".to_owned(), terms: sides }, Value::Equation))
    }

    /// `4:7` is a ratio, or else a fraction. Two ratios compare term by term, since they may be times of day.
    /// After words, as in "Maximum: 5", a colon only leads to the value.
    pub fn ratio(&mut self, tokens: &[Token]) -> Option<Value> {
        let parts = split(tokens, &[":"]);
        if parts.len() < 2 {
            return None;
        }
        if let [label, value] = parts[..]
            && label.iter().all(|word| word.is_prose() && !changes_meaning(word))
        {
            return Some(self.value(value));
        }
        let terms = self.values(&parts);
        let fraction = match &terms[..] {
            [Value::Quantity(above, _), Value::Quantity(below, _)] => {
                let quotient = above.expression.clone().over(below.expression.clone());
                Some(Value::Quantity(Formula::new(quotient, self.budget), Unit::default()))
            }
            _ => None,
        };
        Some(Value::Chain { signs: ":".to_owned(), terms }.or(fraction))
    }

    /// The value of sides that all say the same, as in `3 + 4 = 7` or `1/3 \approx 0.33`; or else each side's value.
    pub fn restated(&mut self, parts: &[&[Token]], approximate: bool) -> Result<Value, Vec<Value>> {
        let mut sides = match Value::common(self.values(parts), self.budget) {
            Ok(value) => return Ok(value),
            Err(sides) => sides,
        };
        let constants: Option<Vec<&Formula>> =
            sides.iter().map(|side| side.formula().filter(|_| !side.has_variables())).collect();
        let Some([first, .., last]) = constants.as_deref() else { return Err(sides) };
        let ends_in_decimals = parts[parts.len() - 1].iter().any(|token| token.is_number() && token.text.contains('.'));
        let rounded = if (approximate || ends_in_decimals) && last.rounds(first, self.budget) {
            sides.pop()
        } else if approximate {
            // Any other number than a rounding would be a second guess.
            None
        } else {
            return Err(sides);
        };
        Ok(sides.remove(0).or(rounded))
    }

    /// The value of the sides after a name. Formulas may come first, as in `A = \pi r^2 = 9\pi`.
    fn named_value(&mut self, parts: &[&[Token]], approximate: bool) -> Option<Value> {
        match self.restated(parts, approximate) {
            Ok(value) => Some(value),
            Err(sides) => {
                let formulas = sides.iter().take_while(|side| side.has_variables()).count();
                self.restated(&parts[formulas..], approximate).ok()
            }
        }
    }
}

/// A problem may ask for `a + b`, so `a + b = 7` gives 7. `x^2 + x = 2` and `x^2 - y = 0` are still to be solved.
fn may_be_asked_for(value: &Value, difference: Option<&Expression>) -> bool {
    let is_zero = value.formula().is_some_and(|formula| formula.expression == Expression::number("0"));
    !value.has_variables() && !is_zero && difference.is_none_or(|difference| difference.variable_count() > 1)
}

/// `x = y = 2` gives a value to each variable.
fn shared_value(parts: &[&[Token]], sides: &[Value]) -> Option<Value> {
    let (names, value) = (&parts[..parts.len() - 1], sides.last()?);
    let are_letters = names.iter().all(|name| matches!(name, [letter] if letter.is_letter()));
    if !(2..=MAX_SHARING).contains(&names.len()) || !are_letters || value.formula().is_none() {
        return None;
    }
    let named = |name| Some(Value::Named { name: Name::read(name)?, value: Box::new(value.clone()), difference: None });
    names.iter().copied().map(named).collect::<Option<_>>().map(Value::List)
}

fn difference(sides: &[Value]) -> Option<Expression> {
    let [left, right] = sides else { return None };
    let difference = left.formula()?.expression.clone().minus(right.formula()?.expression.clone());
    (!difference.is_constant()).then_some(difference)
}

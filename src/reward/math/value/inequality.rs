//! Inequalities, which are intervals where they bound one variable.

use super::Value;
use super::collection::is_reals;
use super::name::Name;
use super::read::Reader;
use crate::reward::math::prose;
use crate::reward::math::token::{Token, contains, outside_brackets, split};

const ASCENDING: [&str; 2] = ["<", "\\le"];
const DESCENDING: [&str; 2] = [">", "\\ge"];
const SIGNS: [&str; 5] = ["<", "\\le", ">", "\\ge", "\\ne"];
const INFINITIES: [&str; 2] = ["- \\infty", "\\infty"];

impl Reader<'_> {
    pub fn inequality(&mut self, tokens: &[Token]) -> Option<Value> {
        let tokens = prose::without_range_lead(tokens);
        let mut parts = split(tokens, &SIGNS);
        if parts.len() < 2 {
            return None;
        }
        let mut signs: Vec<&Token> =
            outside_brackets(tokens).map(|i| &tokens[i]).filter(|t| t.is_any(&SIGNS)).collect();
        if let ([sign], [variable, excluded]) = (&signs[..], &parts[..])
            && sign.is("\\ne")
        {
            return Some(named(variable_name(variable)?, reals_without(self.value(excluded))?));
        }
        if signs.iter().all(|sign| sign.is_any(&DESCENDING)) {
            parts.reverse();
            signs.reverse();
        } else if !signs.iter().all(|sign| sign.is_any(&ASCENDING)) {
            return None;
        }
        let closed: Vec<bool> = signs.iter().map(|sign| sign.is_any(&["\\le", "\\ge"])).collect();
        Some(self.bounds(&parts, &closed).unwrap_or_else(|| {
            let signs = closed.iter().map(|&closed| if closed { '≤' } else { '<' }).collect();
            Value::Chain { signs, terms: self.values(&parts) }
        }))
    }

    /// The inside of `\{x \mid 1 \le x < 4\}` or `\{x \in \mathbb{R} : x > 0\}`.
    pub fn set_builder(&mut self, inside: &[Token]) -> Option<Value> {
        let bar = outside_brackets(inside).find(|&index| inside[index].is_any(&["|", ":"]))?;
        let over_reals = match &inside[..bar] {
            [variable] => variable.is_letter(),
            [variable, member, set @ ..] => variable.is_letter() && member.is("\\in") && is_reals(set),
            [] => false,
        };
        over_reals.then(|| self.value(&inside[bar + 1..]))
    }

    /// `parts` ascend, and `closed` says which of the signs between them allow equality.
    fn bounds(&mut self, parts: &[&[Token]], closed: &[bool]) -> Option<Value> {
        let (name, ends, closed) = match (parts, closed) {
            ([low, variable, high], &[from, to]) => (variable_name(variable)?, self.values(&[low, high]), [from, to]),
            ([left, right], &[closed]) => match variable_name(left) {
                Some(name) => (name, vec![infinity(0), self.value(right)], [false, closed]),
                None => (variable_name(right)?, vec![self.value(left), infinity(1)], [closed, false]),
            },
            _ => return None,
        };
        Some(named(name, interval(ends, closed)))
    }
}

/// An infinite end is open, however it is written.
pub fn interval(ends: Vec<Value>, closed: [bool; 2]) -> Value {
    let is_infinite = |end: &Value| matches!(end, Value::Text(text) if INFINITIES.contains(&text.as_str()));
    let closed = [0, 1].map(|side| closed[side] && !is_infinite(&ends[side]));
    Value::Interval { ends, closed }
}

pub fn all_reals() -> Value {
    interval(vec![infinity(0), infinity(1)], [false; 2])
}

/// `None` unless it is one quantity.
pub fn reals_without(excluded: Value) -> Option<Value> {
    excluded.formula()?;
    let halves = [vec![infinity(0), excluded.clone()], vec![excluded, infinity(1)]];
    Some(Value::Set(halves.map(|ends| interval(ends, [false; 2])).into()))
}

/// At the lower end of an interval, which is 0, or at the upper end.
fn infinity(end: usize) -> Value {
    Value::Text(INFINITIES[end].to_owned())
}

fn variable_name(tokens: &[Token]) -> Option<Name> {
    let is_variable = tokens.first()?.is_letter() && !tokens[0].is("e") && !contains(tokens, &["/"]);
    Name::read(tokens).filter(|name| is_variable && !name.is_compound())
}

fn named(name: Name, value: Value) -> Value {
    Value::Named { name, value: Box::new(value), difference: None }
}

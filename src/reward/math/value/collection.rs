//! Lists, sets, tuples and unions.

use super::Value;
use super::compare::is_assignment;
use super::inequality::{all_reals, interval, reals_without};
use super::read::Reader;
use crate::reward::math::token::{Kind, Token, contains, outside_brackets, spelling, split};

const SIGN_PAIRS: [&str; 2] = ["\\pm", "\\mp"];

impl Reader<'_> {
    /// "or" and semicolons join more loosely than commas: `x = 1, y = 2 or x = 2, y = 1` has two members.
    pub fn list(&mut self, tokens: &[Token]) -> Option<Value> {
        if split(tokens, &["or"]).len() > 1 {
            let members = self.members(tokens, &["or", ";"]);
            return Some(Value::common(members, self.budget).unwrap_or_else(Value::Set));
        }
        let separators = [&[";"][..], &[",", "and"]].into_iter().find(|signs| split(tokens, signs).len() > 1)?;
        Some(unless_single(self.members(tokens, separators), Value::List))
    }

    /// An item with `\pm` stands for two, and one with two of them for four.
    pub fn both_signs(&mut self, tokens: &[Token]) -> Option<Value> {
        if !has_sign_pair(tokens) {
            return None;
        }
        let choices = [["+", "-"], ["-", "+"]].map(|signs| with_signs(tokens, signs));
        Some(Value::Set(choices.iter().flat_map(|choice| self.members(choice, &[])).collect()))
    }

    pub fn set(&mut self, inside: &[Token]) -> Value {
        unless_single(self.members(inside, &[",", ";", "and"]), Value::Set)
    }

    /// `closed` says which brackets are square.
    pub fn tuple(&mut self, inside: &[Token], closed: [bool; 2]) -> Option<Value> {
        let parts = split(inside, &[",", ";"]);
        let is_interval = parts.len() == 2 && (closed != [false; 2] || contains(inside, &["\\infty"]));
        if parts.len() < 2 || (!is_interval && closed[0] != closed[1]) {
            return None;
        }
        let items = self.values(&parts);
        Some(if is_interval { interval(items, closed) } else { Value::Tuple(items) })
    }

    pub fn union(&mut self, tokens: &[Token]) -> Option<Value> {
        let parts = split(tokens, &["\\cup"]);
        if parts.len() < 2 {
            return None;
        }
        let members = self.values(&parts).into_iter().flat_map(|part| match part {
            Value::Set(members) => members,
            // In a union a pair is no point.
            Value::Tuple(ends) if ends.len() == 2 => vec![interval(ends, [false; 2])],
            part => vec![part],
        });
        Some(Value::Set(members.collect()))
    }

    /// The empty set, the reals, and the reals without one number.
    pub fn named_set(&mut self, tokens: &[Token]) -> Option<Value> {
        if let [whole, without] = split(tokens, &["\\setminus"])[..] {
            return reals_without(self.value(without)).filter(|_| is_reals(whole));
        }
        if tokens.first()?.is_number() {
            return None;
        }
        let is_empty =
            ["\\emptyset", "nosolution", "nosolutions", "emptyset"].contains(&&*spelling(tokens).to_lowercase());
        if is_empty { Some(Value::Set(Vec::new())) } else { is_reals(tokens).then(all_reals) }
    }

    /// The values between the separators. An inner list is merged in, unless it gives values to several variables.
    fn members(&mut self, tokens: &[Token], separators: &[&str]) -> Vec<Value> {
        let mut members = Vec::new();
        for part in split(tokens, separators).into_iter().filter(|part| !part.is_empty()) {
            let is_bare = outside_brackets(part).any(|index| part[index].is_any(&[",", "and"]));
            match self.value(part) {
                Value::Set(pair) if has_sign_pair(part) => members.extend(pair),
                Value::List(items) if is_bare && !is_assignment(&items) => members.extend(items),
                member => members.push(member),
            }
        }
        members
    }
}

pub fn is_reals(tokens: &[Token]) -> bool {
    ["\\mathbb r", "ℝ", "allrealnumbers", "allreals"].contains(&spelling(tokens).to_lowercase().as_str())
}

fn unless_single(mut members: Vec<Value>, collection: fn(Vec<Value>) -> Value) -> Value {
    if members.len() == 1 { members.remove(0) } else { collection(members) }
}

/// One inside a set's braces belongs to a member of that set.
fn has_sign_pair(tokens: &[Token]) -> bool {
    contains(tokens, &SIGN_PAIRS) && !contains(tokens, &["\\{"])
}

/// Chooses the first `\pm`. A `\mp` ties all of them together, so then they are all chosen.
fn with_signs(tokens: &[Token], signs: [&str; 2]) -> Vec<Token> {
    let tied = contains(tokens, &["\\mp"]);
    let mut signed = tokens.to_vec();
    for token in signed.iter_mut().filter(|token| token.is_any(&SIGN_PAIRS)) {
        *token = Token::new(Kind::Symbol, if token.is("\\pm") { signs[0] } else { signs[1] });
        if !tied {
            break;
        }
    }
    signed
}

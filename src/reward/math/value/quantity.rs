//! A single number or expression, with its unit.

use super::Value;
use super::read::Reader;
use super::unit::{self, Unit};
use crate::reward::math::algebra::{Expression, Formula, parse};
use crate::reward::math::token::{Token, argument, bracketed, spelling};

const NUMBER_WORDS: [&str; 13] =
    ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];

impl Reader<'_> {
    pub fn quantity(&mut self, tokens: &[Token]) -> Option<Value> {
        match tokens {
            [plus, infinity] if plus.is("+") && infinity.is("\\infty") => return Some(Value::text(&tokens[1..])),
            [word] if word.is_any(&NUMBER_WORDS) => {
                let number = NUMBER_WORDS.iter().position(|number| word.is(number))?;
                return Some(self.of_expression(Expression::number(&number.to_string()), Unit::default()));
            }
            _ if is_only_words(tokens) => return None,
            _ => {}
        }
        let Some((amount, unit)) = unit::split_off(tokens) else { return self.amount(tokens, &Unit::default()) };
        let quantity = self.amount(amount, &unit);
        // `2 m` may be twice the variable m. That reading comes first, to keep `2 m` apart from `2 m^2`.
        let has_words = tokens[amount.len()..].iter().any(Token::is_prose);
        match parse(tokens).filter(|_| !has_words) {
            Some(product) => Some(self.of_expression(product, Unit::default()).or(quantity)),
            None => quantity,
        }
    }

    /// `314_5` is that numeral in base 5, or else its digits alone, since the problem names the base.
    pub fn in_base(&mut self, tokens: &[Token]) -> Option<Value> {
        let (numeral, subscript) = tokens.split_at(tokens.iter().position(|token| token.is("_"))?);
        let (base, []) = argument(&subscript[1..])? else { return None };
        let (numeral, base) = (unbracketed(numeral), unbracketed(base));
        let digits = numeral.iter().skip_while(|token| token.is("-")).collect::<Vec<_>>();
        let [base] = base else { return None };
        // `2a_3` is a product, and `2A_{12}` a numeral.
        let allows_letters = base.text.parse().is_ok_and(|base: u32| base > 10);
        let is_digits = |token: &&Token| token.is_number() || (token.is_word() && allows_letters);
        if !base.is_number() || !digits.iter().any(|token| token.is_number()) || !digits.iter().all(is_digits) {
            return None;
        }
        let with_base = Value::Text(format!("{} in base {}", spelling(numeral).to_lowercase(), base.text));
        Some(with_base.or(Some(self.value(numeral))))
    }

    /// A percent or degree sign is a unit, or else a factor: `90^\circ` is 90, or else `\pi/2`.
    fn amount(&mut self, tokens: &[Token], unit: &Unit) -> Option<Value> {
        let is_sign = |token: &Token| token.is_any(&["%", "°"]);
        let with_factors = self.of_expression(parse(tokens)?, unit.clone());
        if !tokens.iter().any(is_sign) || tokens.iter().any(Token::is_function) {
            return Some(with_factors);
        }
        let without_signs: Vec<Token> = tokens.iter().filter(|token| !is_sign(token)).cloned().collect();
        Some(self.of_expression(parse(&without_signs)?, unit.with_signs(tokens)).or(Some(with_factors)))
    }

    fn of_expression(&mut self, expression: Expression, unit: Unit) -> Value {
        Value::Quantity(Formula::new(expression, self.budget), unit)
    }
}

/// Read as products, "east" would equal "seat", and the sequence HHT would equal HTH.
fn is_only_words(tokens: &[Token]) -> bool {
    let is_sequence = |token: &Token| token.text.len() > 2 && token.cased.bytes().all(|byte| byte.is_ascii_uppercase());
    tokens.iter().all(|token| token.is_word() && !token.is_function())
        && tokens.iter().any(|token| token.is_prose() || is_sequence(token))
}

fn unbracketed(tokens: &[Token]) -> &[Token] {
    bracketed(tokens).map_or(tokens, |(_, inside, _)| inside)
}

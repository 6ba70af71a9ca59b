//! The unit after an amount. It may be left out, but two different ones do not agree.

use std::collections::BTreeSet;

use crate::reward::math::algebra::is_scale;
use crate::reward::math::prose::changes_meaning;
use crate::reward::math::token::{Token, listed, outside_brackets};

/// Each measure's spellings. A plural's "s" is left out, and a single letter has its case.
#[rustfmt::skip]
const MEASURES: [&str; 63] = [
    "mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre", "nm nanometer",
    "in inch inches", "ft foot feet", "yd yard", "mi mile", "angstrom", "au", "pc parsec", "kpc", "mpc",
    "mg milligram", "g gram", "kg kilogram", "oz ounce", "lb pound", "ton tonne", "mol mole",
    "ml milliliter millilitre", "l L liter litre", "gal gallon", "qt quart", "pint", "cup",
    "ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "am", "pm",
    "dollar usd", "cent", "% percent", "° degree deg", "rad radian", "C celsius", "F fahrenheit", "K kelvin",
    "N newton", "J joule", "kj", "ev", "kev", "mev", "erg", "W watt", "kw", "V volt", "A amp ampere", "T tesla",
    "hz hertz", "pa pascal", "north", "south", "east", "west",
];
/// Abbreviations of units that agree with any other.
const OTHER_ABBREVIATIONS: &str = "mph kph rpm sq cu gb mb kwh khz mhz ghz st nd rd th";
const ORDINAL_ENDINGS: [&str; 4] = ["st", "nd", "rd", "th"];
/// What may come before a unit's first word, as in `/hour`, `(apples)`, `\mu m` and `^{th}`.
const LEADS: [&str; 6] = ["(", "/", "{", "^", "\\frac", "\\mu"];
const SIGNS: &str = "^ / * . - ' ( ) { } % ° \\frac \\mu \\Omega _ \\odot";

/// The measures that a unit names, as indices into `MEASURES`.
#[derive(Clone, Debug, Default)]
pub struct Unit(BTreeSet<usize>);

impl Unit {
    /// With the percent and degree signs among `tokens` too.
    pub fn with_signs(&self, tokens: &[Token]) -> Self {
        let signs = tokens.iter().filter(|token| !token.is_word()).filter_map(measure);
        Self(self.0.iter().copied().chain(signs).collect())
    }

    /// One may say more than the other, as "miles per hour" says more than "miles".
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0) || other.0.is_subset(&self.0)
    }
}

/// The amount and its unit, if `tokens` end in one.
pub fn split_off(tokens: &[Token]) -> Option<(&[Token], Unit)> {
    let start = outside_brackets(tokens).skip(1).find(|&index| starts_unit(&tokens[..index], &tokens[index..]))?;
    let (amount, unit) = tokens.split_at(start);
    let names_measure = |token: &&Token| !token.is("in") || unit.iter().filter(|token| token.is_word()).count() == 1;
    only_says_what_is_counted(unit)
        .then(|| (amount, Unit(unit.iter().filter(names_measure).filter_map(measure).collect())))
}

fn starts_unit(amount: &[Token], rest: &[Token]) -> bool {
    let previous = &amount[amount.len() - 1];
    let ends_amount =
        previous.is_number() || previous.is_word() || previous.is_letter() || previous.is_in(") } \\pi % ° !");
    let (lead, rest) = rest.split_at(rest.iter().take(3).take_while(|token| token.is_any(&LEADS)).count());
    let Some(word) = rest.first().filter(|_| ends_amount && !previous.is_function()) else { return false };
    if lead.first().is_some_and(|first| first.is("^")) {
        return word.is_any(&ORDINAL_ENDINGS) && previous.is_number();
    }
    if word.is("\\Omega") {
        return word.spaced && previous.is_number() && rest.len() == 1;
    }
    if !word.is_word() || is_scale(word) {
        return false;
    }
    let is_known = measure(word).is_some() || word.is_in(OTHER_ABBREVIATIONS);
    if word.is_prose() {
        return is_known || word.spaced || !word.text.is_ascii() || word.text.len() > 3;
    }
    if word.upright && word.spaced {
        return is_known || word.is_any(&["m", "u", "k"]);
    }
    let is_in_suns = rest.iter().take(4).any(|token| token.is("\\odot"));
    if is_in_suns || (word.is("a") && rest.get(1).is_some_and(Token::is_prose)) {
        return true;
    }
    is_known && lead.iter().all(|prefix| prefix.is("\\mu")) && bare_letters_are_a_unit(amount, rest)
}

/// In `5 cm`, `14 N` and `3 m/s` they are. In `2m`, `\frac{1}{2} m`, `x m` and `8 m^2 n` they are variables.
fn bare_letters_are_a_unit(amount: &[Token], letters: &[Token]) -> bool {
    let is_scientific = amount.windows(2).any(|pair| pair[0].is("10") && pair[1].is("^"));
    let ends_in_digits = is_scientific || amount.last().is_some_and(Token::is_number);
    let stands_apart = letters[0].is_long_word() || (letters[0].spaced && ends_in_digits);
    let is_variable = |pair: &[Token]| match &pair[1] {
        letter if letter.is_letter() => !(pair[0].is("/") && measure(letter).is_some()),
        _ => false,
    };
    let takes_argument = letters[0].is("sec") && letters.get(1).is_some_and(|next| !next.is_prose());
    stands_apart && !takes_argument && !amount.iter().any(Token::is_letter) && !letters.windows(2).any(is_variable)
}

fn only_says_what_is_counted(unit: &[Token]) -> bool {
    if unit.windows(2).any(|pair| pair[0].is("times") && pair[1].is_any(&["the", "that", "its"])) {
        return false;
    }
    let mut in_exponent = false;
    unit.iter().all(|token| {
        in_exponent = token.is("^") || (in_exponent && !token.is_word());
        if token.is_word() {
            !changes_meaning(token) || token.is("sec")
        } else if token.is_number() {
            in_exponent && token.is_any(&["1", "2", "3", "4"])
        } else {
            token.is_in(SIGNS)
        }
    })
}

fn measure(token: &Token) -> Option<usize> {
    let word = if token.is_long_word() { &token.text } else { &token.cased };
    let find = |word: &str| MEASURES.iter().position(|spellings| listed(spellings, word));
    find(word).or_else(|| find(word.strip_suffix('s').filter(|singular| singular.len() > 1)?))
}

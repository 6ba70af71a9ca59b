//! The answer of a text with no marker.

use std::sync::LazyLock;

use regex::Regex;

const MAX_FORMULA_BYTES: usize = 400;

/// The last number, or the formula that it is part of: `$(7, 6)$` does not answer 6.
pub fn unmarked(text: &str) -> Option<&str> {
    let last_digit = text.rfind(|letter: char| letter.is_ascii_digit())?;
    formula_around(text, last_digit).or_else(|| last_number(text, last_digit))
}

/// What stands between math delimiters around `index`, after its last equals sign.
fn formula_around(text: &str, index: usize) -> Option<&str> {
    // A dollar sign is also money, so a formula has no words, and its opening sign follows no amount.
    static FORMULA: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)^.*(?:(?:^|[^0-9\\])\$|\\\(|\\\[)([^$]*)$").expect("the pattern is valid"));
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)\s[a-zA-Z]{3}|<<").expect("the pattern is valid"));
    let after = &text[index..text.floor_char_boundary(index + MAX_FORMULA_BYTES)];
    let end = index + ["$", "\\)", "\\]"].iter().filter_map(|close| after.find(close)).min()?;
    let before = &text[text.floor_char_boundary(index.saturating_sub(MAX_FORMULA_BYTES))..end];
    let formula = FORMULA.captures(before)?.get(1)?.as_str();
    let value = match formula.rsplit_once('=') {
        Some((left, value)) if !left.ends_with(['<', '>', '!']) => value,
        _ => formula,
    };
    (!WORD.is_match(formula) && value.len() >= end - index).then_some(value)
}

/// The last number, with its sign, and whole if it is a fraction, a power or a root.
fn last_number(text: &str, last_digit: usize) -> Option<&str> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let digits = r"(?:[0-9]{1,3}(?:(?:,|\{,\}|\\,)[0-9]{3})+(?-u:\b)|[0-9]+)";
        let exponent = r"\^(?:\{-?[0-9]+\}|-?[0-9]+)";
        let plain = format!(r"(?:{digits}(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+|{exponent})?");
        let group = r"\{(?:[^{}]|\{[^{}]*\})*\}";
        let symbolic = format!(r"(?:\\[dt]?frac{group}{group}|\\sqrt{group}|√[0-9]+|\\pi|π)");
        let term = format!("(?:{plain}{symbolic}*|{symbolic}+)");
        // The first two choices are no numbers: they use up an ellipsis, and the exponent of a unit.
        let pattern =
            format!(r"\.\.+|[a-zA-Z}}]{exponent}|[0-9]+ [0-9]+/[0-9]+|{term}(?:/{term})?(?: (?:thousand|[mb]illion))?");
        Regex::new(&pattern).expect("the pattern is valid")
    });
    // Only the surroundings of the last digit are searched, which keeps the work linear.
    let from = text[..text.floor_char_boundary(last_digit.saturating_sub(100))]
        .trim_end_matches(|letter: char| letter.is_ascii_digit() || ",.".contains(letter))
        .len();
    let window = &text[from..text.ceil_char_boundary(last_digit + 16)];
    let is_number = |found: &regex::Match| {
        let text = found.as_str();
        !text.starts_with("..") && !text.starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '}')
    };
    let number = NUMBER.find_iter(window).filter(is_number).last()?;

    // A dash right after a word or a number is a hyphen or a subtraction.
    let before = window[..number.start()].trim_end_matches(['$', '\\', '€', '£']);
    let signed =
        before.strip_suffix(['-', '−', '–']).filter(|rest| !rest.ends_with(|c: char| c.is_alphanumeric() || c == ')'));
    Some(&window[signed.map_or(number.start(), str::len)..number.end()])
}

//! A number's digits: thousands separators, decimals, recurring digits and `e` notation.

const THOUSANDS_SEPARATORS: [&str; 13] =
    [",\\! ", ",\\!", "{,}", "\\,", "\\ ", " ", "\u{a0}", "\u{2009}", "\u{202f}", "'", ",\\,", ", ", ","];

/// Where the number stands, which decides whether it can have thousands separators.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Alone,
    /// In brackets or in a run such as `1,2,300`, where a comma separates elements.
    InList,
    /// After `_` or `^`, as the 2 in `\log_2 100`.
    InScript,
}

pub fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|letter: char| letter.is_ascii_digit())
}

/// Whether `text` starts with a decimal point and decimals.
pub fn starts_with_decimals(text: &str) -> bool {
    text.strip_prefix('.').is_some_and(|rest| starts_with_digit(rest) || recurring(rest).is_some())
}

/// The texts of the tokens for the number that `text` starts with, and the text after it.
pub fn read(text: &str, place: Place) -> (Vec<String>, &str) {
    let (first_group, mut rest) = digits(text);
    let mut whole = first_group.to_owned();
    if (1..=3).contains(&whole.len()) && !whole.starts_with('0') && place != Place::InScript {
        while let Some((group, after)) = thousands_group(rest, place) {
            whole += group;
            rest = after;
        }
    }
    let has_point = starts_with_decimals(rest);
    let (decimals, rest) = if has_point { digits(&rest[1..]) } else { ("", rest) };
    let number = plain(&whole, decimals);

    let owned = |texts: &[&str]| texts.iter().map(|&text| text.to_owned()).collect();
    if has_point && let Some((period, rest)) = recurring(rest) {
        let below = "9".repeat(period.len()) + &"0".repeat(decimals.len());
        return (owned(&["{", &number, "+", &plain(period, ""), "/", &below, "}"]), rest);
    }
    if let Some((sign, exponent, rest)) = exponent(rest) {
        return (owned(&["{", &number, "*", "10", "^", sign, &plain(exponent, ""), "}"]), rest);
    }
    (vec![number], rest)
}

fn digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// Without needless zeros.
fn plain(whole: &str, decimals: &str) -> String {
    let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
    match decimals.trim_end_matches('0') {
        "" => whole.to_owned(),
        decimals => format!("{whole}.{decimals}"),
    }
}

fn thousands_group(text: &str, place: Place) -> Option<(&str, &str)> {
    let separator = THOUSANDS_SEPARATORS.into_iter().find(|separator| text.starts_with(separator))?;
    let (group, rest) = digits(&text[separator.len()..]);
    let groups_digits = match separator {
        // No element of a list starts with a zero.
        "," => place == Place::Alone || group.starts_with('0'),
        ", " | ",\\," => group.starts_with('0'),
        // `1 100/3` is a mixed number.
        " " => !rest.starts_with('/'),
        _ => true,
    };
    (group.len() == 3 && groups_digits).then_some((group, rest))
}

/// The digits of `\overline{36}`, `\bar3` or `\dot{3}`.
fn recurring(text: &str) -> Option<(&str, &str)> {
    let rest = ["\\overline", "\\bar", "\\dot"].iter().find_map(|mark| text.strip_prefix(mark))?.trim_start();
    let (period, rest) = match rest.strip_prefix('{').map(digits) {
        Some((period, after)) => (period, after.strip_prefix('}')?),
        None => digits(rest),
    };
    (!period.is_empty()).then_some((period, rest))
}

/// The sign and digits of `e-5`.
fn exponent(text: &str) -> Option<(&str, &str, &str)> {
    let signed = text.strip_prefix(['e', 'E'])?;
    let (exponent, rest) = digits(signed.strip_prefix(['-', '+']).unwrap_or(signed));
    (!exponent.is_empty()).then_some((if signed.starts_with('-') { "-" } else { "+" }, exponent, rest))
}

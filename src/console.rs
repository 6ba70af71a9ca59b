//! Results go to standard output; progress and warnings to standard error.

use std::fmt::Display;
use std::io::Write;

use anyhow::{Context, Result};

pub fn result(text: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write to standard output")
}

/// A closed or full standard error is no reason to lose a run, so a failed write is ignored.
pub fn note(text: impl Display) {
    let line = printable(&text.to_string()) + "\n";
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// Messages quote users' and models' text, which must not drive the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => safe.push(character),
            _ if character.is_control() => safe.extend(character.escape_default()),
            _ => safe.push(character),
        }
    }
    safe
}

/// The start of someone's text, quoted, and with its control characters escaped so that a terminal only shows them.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// The last so many characters.
pub fn ending(text: &str, length: usize) -> String {
    let cut = text.char_indices().nth_back(length);
    cut.map_or(text.into(), |(index, character)| format!("…{}", &text[index + character.len_utf8()..]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_are_shown_as_text() {
        assert_eq!(super::printable("a\x1b[2J\r\né"), "a\\u{1b}[2J\\r\né");
    }
}

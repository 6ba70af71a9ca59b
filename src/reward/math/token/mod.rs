//! An answer as tokens, with one spelling for whatever LaTeX, Unicode and plain text write in several ways.

mod lexer;
mod numeral;
mod slice;
mod vocabulary;

pub use lexer::tokenize;
pub use slice::{argument, bracketed, contains, outside_brackets, spelling, split};

use vocabulary::{FUNCTIONS, LETTER_COMMANDS, SHORT_WORDS};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Decimal digits with no separators and no needless zeros.
    Number,
    /// Letters.
    Word,
    /// Any other character, or a LaTeX command with its backslash.
    Symbol,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub kind: Kind,
    /// A word is in lower case here.
    pub text: String,
    /// A word as it was written, since `r` and `R` are two variables.
    pub cased: String,
    /// Whether space comes before it.
    pub spaced: bool,
    /// Whether it stands in a `\text{}` or follows a degree sign, where letters are words or units.
    pub upright: bool,
}

impl Token {
    pub fn new(kind: Kind, text: &str) -> Self {
        let lower = if kind == Kind::Word { text.to_lowercase() } else { text.to_owned() };
        Self { kind, text: lower, cased: text.to_owned(), spaced: false, upright: false }
    }

    pub fn is(&self, text: &str) -> bool {
        self.text == text
    }

    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.contains(&self.text.as_str())
    }

    /// Whether it is one of the words of `list`, which has spaces between them.
    pub fn is_in(&self, list: &str) -> bool {
        listed(list, &self.text)
    }

    pub fn is_number(&self) -> bool {
        self.kind == Kind::Number
    }

    pub fn is_word(&self) -> bool {
        self.kind == Kind::Word
    }

    pub fn is_long_word(&self) -> bool {
        self.is_word() && self.text.chars().nth(1).is_some()
    }

    /// One Latin or Greek letter.
    pub fn is_letter(&self) -> bool {
        match self.text.strip_prefix('\\') {
            Some(command) => listed(LETTER_COMMANDS, command),
            None => self.is_word() && self.text.len() == 1,
        }
    }

    pub fn is_function(&self) -> bool {
        self.is_long_word() && self.is_in(FUNCTIONS)
    }

    /// A word of a language, as opposed to a product of variables such as `xy`, `abc`, `mgh` or `RaT`.
    pub fn is_prose(&self) -> bool {
        if !self.is_word() || self.is_letter() || self.is_function() {
            return false;
        }
        if self.upright || !self.text.is_ascii() || self.is_in(SHORT_WORDS) {
            return true;
        }
        let usual_case = self.cased[1..] == self.text[1..] || self.cased == self.text.to_ascii_uppercase();
        let has_vowel = self.text.contains(['a', 'e', 'i', 'o', 'u']);
        self.text.len() > 2 && has_vowel && usual_case && !"abcdef".starts_with(&self.text)
    }
}

/// Whether `word` is one of the words of `list`, which has spaces between them.
pub fn listed(list: &str, word: &str) -> bool {
    list.as_bytes().split(|&byte| byte == b' ').any(|entry| entry == word.as_bytes())
}

//! Splits a text into tokens.

use super::numeral::{self, Place, starts_with_decimals, starts_with_digit};
use super::vocabulary::{
    DEGREE_SIGNS, FUNCTIONS, IGNORED_COMMANDS, IGNORED_SIGNS, MATH_WRAPPERS, TEXT_WRAPPERS, VULGAR_FRACTIONS, synonym,
};
use super::{Kind, Token, listed};

/// Several characters that make one token.
const LIGATURES: [(&str, &str); 7] = [
    ("<=", "\\le"),
    (">=", "\\ge"),
    ("a.m.", "am"),
    ("p.m.", "pm"),
    ("A.M.", "am"),
    ("P.M.", "pm"),
    ("^{\\prime}", "'"),
];

pub fn tokenize(text: &str) -> Vec<Token> {
    let text: String = text.chars().map(narrow).collect();
    let mut lexer = Lexer { rest: &text, ..Lexer::default() };
    while let Some(letter) = lexer.rest.chars().next() {
        lexer.step(letter);
    }
    lexer.tokens
}

/// Full-width forms, as East Asian keyboards type them, become ASCII.
fn narrow(letter: char) -> char {
    match letter {
        '！'..='～' => char::from((u32::from(letter) - 0xfee0) as u8),
        '。' => '.',
        _ => letter,
    }
}

/// What an open brace belongs to. A wrapper's braces make no tokens.
#[derive(Clone, Copy, PartialEq)]
enum Brace {
    Group,
    TextWrapper,
    MathWrapper,
}

#[derive(Default)]
struct Lexer<'text> {
    rest: &'text str,
    tokens: Vec<Token>,
    spaced: bool,
    braces: Vec<Brace>,
    /// How many brackets are open. Inside them a comma separates elements: `(1,200)` is a pair.
    brackets: usize,
    /// In a run such as `1,2,300`, whose commas are known to separate elements.
    in_list: bool,
}

impl<'text> Lexer<'text> {
    fn step(&mut self, letter: char) {
        let after_operand =
            !self.spaced && self.tokens.last().is_some_and(|last| last.kind != Kind::Symbol || last.is(")"));
        if letter.is_ascii_digit() || (!after_operand && starts_with_decimals(self.rest)) {
            return self.number();
        }
        self.in_list &= letter == ',';
        if let Some((_, token)) = LIGATURES.iter().find(|(spelling, _)| self.eat(spelling)) {
            return self.push(token);
        }
        // NumPy's `np.sqrt(2)` is `sqrt(2)`.
        if self.eat("np.") {
            return;
        }
        if joins_a_word(letter) {
            let word = self.take_while(joins_a_word);
            return self.push(word);
        }
        if DEGREE_SIGNS.iter().any(|degrees| self.eat(degrees)) {
            return self.push("°");
        }
        if self.eat("**") {
            // Python's power, or else Markdown's bold.
            if after_operand && starts_with_digit(self.rest) {
                self.push("^");
            }
            return;
        }
        let (text, rest) = self.rest.split_at(letter.len_utf8());
        self.rest = rest;
        match letter {
            '\\' => self.command(),
            '{' => {
                self.braces.push(Brace::Group);
                self.push("{");
            }
            '}' if self.braces.pop().is_some_and(|brace| brace != Brace::Group) => {}
            '²' => self.push_all(&["^", "2"]),
            '³' => self.push_all(&["^", "3"]),
            _ if letter.is_whitespace() || letter == '~' => self.spaced = true,
            _ if IGNORED_SIGNS.contains(letter) => {}
            _ => match VULGAR_FRACTIONS.iter().find(|(fraction, ..)| *fraction == letter) {
                Some((_, above, below)) => self.push_all(&["\\frac", above, below]),
                None => self.push(text),
            },
        }
    }

    fn command(&mut self) {
        let mut name = self.take_while(|letter| letter.is_ascii_alphabetic());
        if name.is_empty() {
            (name, self.rest) = self.rest.split_at(self.rest.ceil_char_boundary(1));
        }
        if listed(TEXT_WRAPPERS, name) {
            self.open_wrapper(Brace::TextWrapper);
        } else if listed(MATH_WRAPPERS, name) {
            self.open_wrapper(Brace::MathWrapper);
        } else if listed(IGNORED_COMMANDS, name) || name.trim().is_empty() {
            self.spaced |= name != "$";
            if name == "left" || name == "right" {
                // A dot stands for no bracket.
                self.eat(".");
            }
        } else if listed(FUNCTIONS, name) {
            self.push(name);
        } else {
            self.push(&format!("\\{name}"));
            if name == "\\" {
                self.skip_row_spacing();
            } else if name.ends_with("frac") || name.ends_with("binom") {
                self.bare_digit();
                self.bare_digit();
            }
        }
    }

    fn open_wrapper(&mut self, brace: Brace) {
        self.rest = self.rest.trim_start();
        if self.eat("{") {
            self.braces.push(brace);
        }
        self.spaced = true;
    }

    /// The `[6pt]` of `\\[6pt]`.
    fn skip_row_spacing(&mut self) {
        let Some(length) = self.rest.strip_prefix('[') else { return };
        let unit = length.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        if let Some(rest) = ["pt]", "mm]", "cm]", "em]", "ex]"].iter().find_map(|end| unit.strip_prefix(end)) {
            self.rest = rest;
        }
    }

    /// `\frac56` takes one digit for each argument.
    fn bare_digit(&mut self) {
        if starts_with_digit(self.rest.trim_start()) {
            let (digit, rest) = self.rest.trim_start().split_at(1);
            self.rest = rest;
            self.push(digit);
        }
    }

    fn number(&mut self) {
        let place = if self.follows(&["_", "^"]) {
            Place::InScript
        } else if self.brackets > 0 || self.in_list {
            Place::InList
        } else {
            Place::Alone
        };
        let (texts, rest) = numeral::read(self.rest, place);
        self.rest = rest;
        self.in_list = rest.starts_with(',');
        for text in texts {
            self.push(&text);
        }
    }

    fn push_all(&mut self, texts: &[&str]) {
        for text in texts {
            self.push(text);
        }
    }

    fn push(&mut self, text: &str) {
        let mut token = Token::new(kind_of(text), text);
        if let Some(kept) = synonym(text).or_else(|| synonym(&token.text).filter(|_| text.is_ascii())) {
            token = Token::new(kind_of(kept), kept);
        }
        match token.text.as_str() {
            "(" | "[" | "\\{" => self.brackets += 1,
            ")" | "]" | "\\}" => self.brackets = self.brackets.saturating_sub(1),
            _ => {}
        }
        let after_degrees = self.follows(&["°"]);
        token.spaced = std::mem::take(&mut self.spaced) || (after_degrees && token.is_word());
        token.upright = after_degrees || self.braces.last() == Some(&Brace::TextWrapper);
        self.tokens.push(token);
    }

    fn follows(&self, texts: &[&str]) -> bool {
        self.tokens.last().is_some_and(|last| last.is_any(texts))
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'text str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|letter| !wanted(letter)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}

fn kind_of(text: &str) -> Kind {
    if starts_with_digit(text) {
        Kind::Number
    } else if text.starts_with(char::is_alphabetic) {
        Kind::Word
    } else {
        Kind::Symbol
    }
}

/// A letter such as `π` or `或` is a token of its own, even with no space around it.
fn joins_a_word(letter: char) -> bool {
    letter.is_ascii_alphabetic() || (letter.is_alphabetic() && synonym(letter.encode_utf8(&mut [0; 4])).is_none())
}

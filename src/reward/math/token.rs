//! Splits an answer into tokens, with one spelling for whatever LaTeX, Unicode and plain text write in several ways.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Decimal digits with no separators and no needless zeros.
    Number,
    /// Letters, in lower case.
    Word,
    /// Any other character, or a LaTeX command with its backslash.
    Symbol,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub kind: Kind,
    pub text: String,
    /// Whether space comes before it.
    pub spaced: bool,
    /// Whether it starts a `\text{}` or follows a degree sign, where a letter is a unit and not a variable.
    pub upright: bool,
}

impl Token {
    pub fn is(&self, text: &str) -> bool {
        self.text == text
    }

    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.contains(&self.text.as_str())
    }

    /// A word, and not a variable's letter.
    pub fn is_long_word(&self) -> bool {
        self.kind == Kind::Word && self.text.chars().nth(1).is_some()
    }
}

/// Commands whose argument counts as if it stood alone.
const WRAPPERS: &str = "text textbf textit textrm textnormal texttt mathrm mathbf mathit \
                        mathsf boldsymbol mbox boxed fbox operatorname";
/// Commands that only set the layout, and the signs of currency, percent and degrees.
const IGNORED: &str = "left right big Big bigg Bigg bigl bigr Bigl Bigr displaystyle textstyle quad qquad , ; : ! ( ) [ ] $ % \
                       degree euro pounds yen";
const IGNORED_LETTERS: &str = "$€£¥₹¢%`\"“”\u{200b}\u{feff}";
/// Each spelling, then the one that we keep.
const SYNONYMS: [(&[&str], &str); 19] = [
    (&["\\dfrac", "\\tfrac", "\\cfrac"], "\\frac"),
    (&["\\times", "\\cdot", "×", "·", "⋅"], "*"),
    (&["\\div", "÷", "⁄"], "/"),
    (&["−", "–", "negative", "minus"], "-"),
    (&["π", "pi"], "\\pi"),
    (&["√", "sqrt"], "\\sqrt"),
    (&["∞", "inf", "infinity"], "\\infty"),
    (&["∪"], "\\cup"),
    (&["∈"], "\\in"),
    (&["±"], "\\pm"),
    (&["\\leq", "\\leqslant", "≤"], "\\le"),
    (&["\\geq", "\\geqslant", "≥"], "\\ge"),
    (&["\\neq", "≠"], "\\ne"),
    (&["\\lt"], "<"),
    (&["\\gt"], ">"),
    (&["\\lbrace"], "\\{"),
    (&["\\rbrace"], "\\}"),
    (&["\\varnothing", "∅"], "\\emptyset"),
    (&["’"], "'"),
];
/// Functions, which are the same with a backslash and without.
pub const FUNCTIONS: [&str; 12] =
    ["sin", "cos", "tan", "cot", "sec", "csc", "log", "ln", "exp", "arcsin", "arccos", "arctan"];
const VULGAR_FRACTIONS: [(char, &str, &str); 6] =
    [('½', "1", "2"), ('⅓', "1", "3"), ('⅔', "2", "3"), ('¼', "1", "4"), ('¾', "3", "4"), ('⅛', "1", "8")];

pub fn tokenize(text: &str) -> Vec<Token> {
    let text: String = text.chars().map(narrow).collect();
    let mut lexer = Lexer {
        rest: &text,
        tokens: Vec::new(),
        spaced: false,
        upright: false,
        braces: Vec::new(),
        brackets: 0,
        in_list: false,
    };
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

struct Lexer<'text> {
    rest: &'text str,
    tokens: Vec<Token>,
    spaced: bool,
    upright: bool,
    /// For each open brace, whether it belongs to a wrapper and so makes no token.
    braces: Vec<bool>,
    /// Inside brackets a comma separates elements: `(1,200)` is a pair.
    brackets: usize,
    /// In a run such as `1,2,300`, whose commas are known to separate elements.
    in_list: bool,
}

impl<'text> Lexer<'text> {
    fn step(&mut self, letter: char) {
        let after_operand =
            !self.spaced && self.tokens.last().is_some_and(|last| last.kind != Kind::Symbol || last.is(")"));
        if letter.is_ascii_digit() || (letter == '.' && !after_operand && starts_with_digit(&self.rest[1..])) {
            return self.number();
        }
        self.in_list &= letter == ',';
        if is_letter(letter) {
            let word = self.take_while(is_letter).to_lowercase();
            return self.push(Kind::Word, &word);
        }
        if ["^\\circ", "^{\\circ}", "^°", "°"].iter().any(|degrees| self.eat(degrees)) {
            self.upright = true;
            return;
        }
        if self.eat("**") {
            // Python's power, or else Markdown's bold.
            if after_operand && starts_with_digit(self.rest) {
                self.symbols(&["^"]);
            }
            return;
        }
        if let Some((_, symbol)) = [("<=", "\\le"), (">=", "\\ge")].iter().find(|(spelling, _)| self.eat(spelling)) {
            return self.symbols(&[symbol]);
        }
        let (text, rest) = self.rest.split_at(letter.len_utf8());
        self.rest = rest;
        match letter {
            '\\' => self.command(),
            '{' => {
                self.braces.push(false);
                self.symbols(&["{"]);
            }
            '}' if self.braces.pop() == Some(true) => {}
            '²' | '³' => self.symbols(&["^", if letter == '²' { "2" } else { "3" }]),
            _ if letter.is_whitespace() || letter == '~' => self.spaced = true,
            _ if IGNORED_LETTERS.contains(letter) => {}
            _ => match VULGAR_FRACTIONS.iter().find(|(fraction, ..)| *fraction == letter) {
                Some((_, above, below)) => self.symbols(&["\\frac", above, below]),
                None => self.push(Kind::Symbol, text),
            },
        }
    }

    fn command(&mut self) {
        let mut name = self.take_while(|letter| letter.is_ascii_alphabetic());
        if name.is_empty() {
            (name, self.rest) = self.rest.split_at(self.rest.ceil_char_boundary(1));
        }
        let listed = |list: &str| list.split(' ').any(|entry| entry == name);
        if listed(WRAPPERS) {
            self.rest = self.rest.trim_start();
            if self.eat("{") {
                self.braces.push(true);
            }
            self.spaced = true;
            self.upright = ["text", "textrm", "mathrm", "mbox"].contains(&name);
        } else if listed(IGNORED) || name.trim().is_empty() {
            self.spaced |= !"$%".contains(name);
        } else if FUNCTIONS.contains(&name) {
            self.push(Kind::Word, name);
        } else {
            self.push(Kind::Symbol, &format!("\\{name}"));
            if name.ends_with("frac") {
                self.bare_digit();
                self.bare_digit();
            }
        }
    }

    /// `\frac56` takes one digit for each argument.
    fn bare_digit(&mut self) {
        if starts_with_digit(self.rest.trim_start()) {
            let (digit, rest) = self.rest.trim_start().split_at(1);
            self.rest = rest;
            self.push(Kind::Number, digit);
        }
    }

    fn number(&mut self) {
        let mut whole = self.take_while(|letter| letter.is_ascii_digit()).to_owned();
        if (1..=3).contains(&whole.len()) && !whole.starts_with('0') {
            while let Some(group) = self.thousands_group() {
                whole += group;
            }
        }
        self.in_list = self.rest.starts_with(',');
        let mut decimals = "";
        if self.rest.strip_prefix('.').is_some_and(starts_with_digit) {
            self.eat(".");
            decimals = self.take_while(|letter| letter.is_ascii_digit()).trim_end_matches('0');
        }
        let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
        let number = if decimals.is_empty() { whole.to_owned() } else { format!("{whole}.{decimals}") };

        let exponent =
            self.rest.strip_prefix(['e', 'E']).map(|rest| (rest, rest.strip_prefix(['-', '+']).unwrap_or(rest)));
        match exponent.filter(|(_, digits)| starts_with_digit(digits)) {
            Some((signed, digits)) => {
                self.rest = digits;
                let digits = self.take_while(|letter| letter.is_ascii_digit());
                self.symbols(&[
                    "{",
                    &number,
                    "*",
                    "10",
                    "^",
                    if signed.starts_with('-') { "-" } else { "+" },
                    digits,
                    "}",
                ]);
            }
            None => self.push(Kind::Number, &number),
        }
    }

    fn thousands_group(&mut self) -> Option<&'text str> {
        let separators = [",\\!", "{,}", "\\,", "\\ ", " ", "\u{a0}", "\u{2009}", "\u{202f}", "'", ","];
        let separator = separators.into_iter().find(|separator| self.rest.starts_with(separator))?;
        let (group, rest) = self.rest[separator.len()..].split_at_checked(3)?;
        let is_element = separator == "," && (self.brackets > 0 || self.in_list) && !group.starts_with('0');
        let is_mixed_number = separator == " " && rest.starts_with('/');
        if is_element || is_mixed_number || !group.bytes().all(|byte| byte.is_ascii_digit()) || starts_with_digit(rest)
        {
            return None;
        }
        self.rest = rest;
        Some(group)
    }

    fn symbols(&mut self, texts: &[&str]) {
        for text in texts {
            self.push(if starts_with_digit(text) { Kind::Number } else { Kind::Symbol }, text);
        }
    }

    fn push(&mut self, kind: Kind, text: &str) {
        let synonym = SYNONYMS.iter().find(|(spellings, _)| spellings.contains(&text));
        let (kind, text) = synonym.map_or((kind, text), |(_, kept)| (Kind::Symbol, kept));
        match text {
            "(" | "[" | "\\{" => self.brackets += 1,
            ")" | "]" | "\\}" => self.brackets = self.brackets.saturating_sub(1),
            _ => {}
        }
        let (spaced, upright) = (std::mem::take(&mut self.spaced), std::mem::take(&mut self.upright));
        self.tokens.push(Token { kind, text: text.to_owned(), spaced, upright });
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

fn is_letter(letter: char) -> bool {
    letter.is_alphabetic() && letter != 'π'
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|letter: char| letter.is_ascii_digit())
}

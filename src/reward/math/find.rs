//! Where in a text its final answer stands.

use std::sync::LazyLock;

use regex::Regex;

#[derive(Clone, Copy)]
pub enum Final<'text> {
    /// The answer and nothing else.
    Exact(&'text str),
    /// Between `<answer>` tags, where it may be put in words.
    Tagged(&'text str),
    /// The rest of a line, which may go on past the answer.
    Line(&'text str),
    CutOff,
}

/// Whether the completion starts inside a think block. A prompt that only mentions the tag opens none.
pub fn leaves_think_open(prompt: &str) -> bool {
    let Some((before, after)) = prompt.rsplit_once("<think>") else { return false };
    let starts_a_turn = before.trim_end_matches(' ').ends_with(['\n', '>']) || before.trim_end().ends_with("ssistant:");
    !after.contains("</think>") && (after.trim().is_empty() || starts_a_turn)
}

/// `None` while a think block is open.
pub fn after_thinking(completion: &str, thinking: bool) -> Option<&str> {
    let text = match completion.rsplit_once("</think>") {
        Some((_, text)) => text,
        None if thinking => return None,
        None => completion,
    };
    (!text.contains("<think>")).then_some(text)
}

static MARKER: LazyLock<Regex> = LazyLock::new(|| {
    let phrase = r"\b(?:the|my|our|final|correct) answer[*_]{0,3} is\b|\banswer[*_ ]{0,3}:";
    Regex::new(&format!(r"(?-u)\\boxed\b|\\fbox\b|####+|(?i:<answer>|{phrase})")).expect("the pattern is valid")
});
static TAG_END: LazyLock<Regex> = LazyLock::new(|| Regex::new("(?i-u)</answer>").expect("the pattern is valid"));

/// What the last marker points at; `None` if there is no marker.
pub fn marked(text: &str, truncated: bool) -> Option<Final<'_>> {
    let (mut last, mut last_box, mut last_tag) = (None, None, None);
    for marker in MARKER.find_iter(text) {
        match marker.as_str().as_bytes()[0] {
            b'\\' => last_box = Some(marker),
            b'<' => last_tag = Some(marker),
            b'#' if marker.len() > 4 || is_heading(&text[marker.end()..]) => continue,
            _ => {}
        }
        last = Some(marker);
    }
    let last = last?;

    // A phrase inside a box is part of the box's content.
    if let Some(marker) = last_box {
        match box_content(&text[marker.end()..]) {
            Some(content) if marker == last => return Some(Final::Exact(content)),
            Some(content) if last.start() <= marker.end() + content.len() => return Some(Final::Tagged(content)),
            None if marker == last => return Some(Final::CutOff),
            _ => {}
        }
    }
    let (mut rest, mut truncated) = (&text[last.end()..], truncated);
    if let Some(marker) = last_tag {
        match TAG_END.find_at(text, marker.end()) {
            Some(end) if marker == last => return Some(Final::Tagged(&text[marker.end()..end.start()])),
            Some(end) if last.end() <= end.start() => (rest, truncated) = (&text[last.end()..end.start()], false),
            None if marker == last => return Some(Final::CutOff),
            _ => {}
        }
    }
    if !last.as_str().starts_with('#') {
        rest = skip_lead_lines(rest);
    }
    Some(match rest.split_once('\n') {
        Some((line, _)) => Final::Line(line),
        // "12" may be the start of "125". Only a finished sentence is safe.
        None if truncated => rest.rsplit_once(". ").map_or(Final::CutOff, |(sentences, _)| Final::Line(sentences)),
        None => Final::Line(rest),
    })
}

/// `####` also starts a Markdown heading.
fn is_heading(rest: &str) -> bool {
    static HEADING: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?i-u)^[ *]{0,4}(?:(?:step|case|part) [0-9]|[0-9]{1,2}\. [*a-z]{3}|(?:[a-z ]{3,60}:|(?:final )?answer|solution)[* \r]{0,4}\n)";
        Regex::new(pattern).expect("the pattern is valid")
    });
    HEADING.is_match(rest)
}

/// After a phrase, the value may stand on a line of its own, in display math.
fn skip_lead_lines(mut rest: &str) -> &str {
    while let Some((line, after)) = rest.split_once('\n')
        && line.chars().all(|letter| letter.is_whitespace() || r":*_$\[".contains(letter))
    {
        rest = after;
    }
    rest
}

/// `None` if the box never closes.
fn box_content(rest: &str) -> Option<&str> {
    let rest = rest.trim_start_matches(' ');
    let Some(inside) = rest.strip_prefix('{') else {
        // TeX allows `$\boxed 5$`.
        return rest.split_once('$').map(|(content, _)| content);
    };
    let (mut depth, mut escaped) = (0_usize, false);
    for (index, byte) in inside.bytes().enumerate() {
        match byte {
            b'{' if !escaped => depth += 1,
            b'}' if !escaped && depth == 0 => return Some(&inside[..index]),
            b'}' if !escaped => depth -= 1,
            _ => {}
        }
        escaped = byte == b'\\' && !escaped;
    }
    None
}

/// The last number, with its sign, and whole if it is a fraction, a power or a root.
pub fn last_number(text: &str) -> Option<&str> {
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
    let last_digit = text.rfind(|letter: char| letter.is_ascii_digit())?;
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

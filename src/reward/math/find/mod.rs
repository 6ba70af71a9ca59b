//! Where in a text its final answer stands.

mod boxes;
mod remark;
mod think;
mod unmarked;

pub use think::{after_thinking, leaves_think_open};
pub use unmarked::unmarked;

use std::sync::LazyLock;

use regex::{Match, Regex};

pub enum Final<'text> {
    /// The answer and nothing else.
    Exact(&'text str),
    /// The parts of one answer, each in a box.
    Boxes(Vec<&'text str>),
    /// Between `<answer>` tags, where it may be put in words.
    Tagged(&'text str),
    /// The rest of a line, which may go on past the answer.
    Line(&'text str),
    CutOff,
}

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    Box,
    Tag,
    Hashes,
    Phrase,
}

/// What the last marker points at; `None` if there is no marker.
pub fn marked(text: &str, truncated: bool) -> Option<Final<'_>> {
    static TAG_END: LazyLock<Regex> = LazyLock::new(|| Regex::new("(?i-u)</answer>").expect("the pattern is valid"));
    let markers = markers(text);
    let &(kind, last) = markers.last()?;
    let all = |wanted| markers.iter().filter(move |(kind, _)| *kind == wanted).map(|&(_, found)| found);

    if kind == Marker::Box {
        return Some(match boxes::last_run(text, &all(Marker::Box).collect::<Vec<_>>()) {
            Some(run) if run.len() == 1 => Final::Exact(run[0]),
            Some(run) => Final::Boxes(run),
            None => Final::CutOff,
        });
    }
    // A phrase inside a box is part of the box's content.
    if let Some(command) = all(Marker::Box).next_back()
        && let Some((content, after)) = boxes::content(&text[command.end()..])
        && last.start() < text.len() - after.len()
    {
        return Some(Final::Tagged(content));
    }
    let tag_end = all(Marker::Tag).next_back().and_then(|tag| TAG_END.find_at(text, tag.end()));
    Some(match (kind, tag_end) {
        (Marker::Tag, Some(end)) => Final::Tagged(&text[last.end()..end.start()]),
        (Marker::Tag, None) => Final::CutOff,
        (_, Some(end)) if last.end() <= end.start() => line(kind, &text[last.end()..end.start()], false),
        _ => line(kind, &text[last.end()..], truncated),
    })
}

/// Without what only looks like a marker: a heading, hashes that close a line, and a remark on an answer given before.
fn markers(text: &str) -> Vec<(Marker, Match<'_>)> {
    static MARKER: LazyLock<Regex> = LazyLock::new(|| {
        let phrase = r"\b(?:the|my|our|final|correct) answer[*_]{0,3} is\b|\banswer[*_ ]{0,3}:";
        Regex::new(&format!(r"(?-u)\\boxed\b|\\fbox\b|####+|(?i:<answer>|{phrase})")).expect("the pattern is valid")
    });
    let mut markers: Vec<(Marker, Match)> = Vec::new();
    for found in MARKER.find_iter(text) {
        let (before, after) = (&text[..found.start()], &text[found.end()..]);
        let kind = match found.as_str().as_bytes()[0] {
            b'\\' => Marker::Box,
            b'<' => Marker::Tag,
            b'#' => Marker::Hashes,
            _ => Marker::Phrase,
        };
        let counts = match (kind, markers.last()) {
            (Marker::Hashes, _) if found.len() > 4 || is_heading(after) => false,
            (Marker::Hashes, Some((Marker::Hashes, opening))) => {
                before[opening.end()..].rfind('\n').is_some() || !ends_line(after)
            }
            (Marker::Phrase, Some((earlier, _))) => !remark::is_remark(before, after, *earlier != Marker::Phrase),
            _ => true,
        };
        if counts {
            markers.push((kind, found));
        }
    }
    markers
}

fn ends_line(rest: &str) -> bool {
    rest.trim_start_matches([' ', '\r']).chars().next().is_none_or(|next| next == '\n')
}

/// The line that `rest` starts with, after a marker of this kind.
fn line(kind: Marker, rest: &str, truncated: bool) -> Final<'_> {
    let rest = if kind == Marker::Phrase { skip_lead_lines(rest) } else { rest };
    let line = match rest.split_once('\n') {
        Some((line, _)) => Some(line),
        // "12" may be the start of "125". Only a finished sentence is safe.
        None if truncated => rest.rsplit_once(". ").map(|(sentences, _)| sentences),
        None => Some(rest),
    };
    line.map_or(Final::CutOff, |line| Final::Line(line.trim_end().trim_end_matches('#')))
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

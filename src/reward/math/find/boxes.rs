//! The content of a box, and answers that take several boxes.

use std::sync::LazyLock;

use regex::{Match, Regex};

const MAX_BOXES: usize = 64;
const MAX_GAP_BYTES: usize = 100;

/// The content of the box whose command ends where `rest` starts, and the text after it. `None` if it never closes.
pub fn content(rest: &str) -> Option<(&str, &str)> {
    let rest = rest.trim_start_matches(' ');
    let Some(inside) = rest.strip_prefix('{') else {
        // TeX allows `$\boxed 5$`.
        return rest.split_once('$');
    };
    let (mut depth, mut escaped) = (0_usize, false);
    for (index, byte) in inside.bytes().enumerate() {
        match byte {
            b'{' if !escaped => depth += 1,
            b'}' if !escaped && depth == 0 => return Some((&inside[..index], &inside[index + 1..])),
            b'}' if !escaped => depth -= 1,
            _ => {}
        }
        escaped = byte == b'\\' && !escaped;
    }
    None
}

/// The contents of the last box and of those that are listed with it, in order. `None` if the last never closes.
pub fn last_run<'text>(text: &'text str, commands: &[Match]) -> Option<Vec<&'text str>> {
    let mut run = vec![content(&text[commands.last()?.end()..])?.0];
    for pair in commands.windows(2).rev().take(MAX_BOXES) {
        match content(&text[pair[0].end()..pair[1].start()]) {
            Some((earlier, gap)) if !earlier.trim().is_empty() && continues_a_list(gap) => run.push(earlier),
            _ => break,
        }
    }
    run.reverse();
    Some(run)
}

/// Whether the text between two boxes joins them, as "and" does, or starts anew, as a correction or a next step does.
fn continues_a_list(gap: &str) -> bool {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        let layout = r"[\s$,;*{}&-]|\\[\[\]()\\,; ]|\\q?quad|\\text|\\displaystyle|\\approx|\n[0-9]{1,2}[.)] ";
        let name = r"(?:\\?[a-z]+(?:_\{?[0-9a-z]+\}?)?(?:\([a-z, ]+\))?|\([a-z, ]+\)) ?=";
        let only_layout = format!("^(?:{layout}|{name})*$");
        let joins = r"\b(?:and|or)\b";
        let starts_anew = r"[.!?]\s|\b(?:but|wait|actually|so|thus|hence|therefore|then|finally|answer|correct|get)\b";
        [&only_layout, joins, starts_anew].map(|pattern| Regex::new(&format!("(?i-u){pattern}")).expect("it is valid"))
    });
    let [only_layout, joins, starts_anew] = &*PATTERNS;
    gap.len() <= MAX_GAP_BYTES && (only_layout.is_match(gap) || (joins.is_match(gap) && !starts_anew.is_match(gap)))
}

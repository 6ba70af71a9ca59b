//! CSV and TSV, as people and spreadsheets save them.

use std::sync::LazyLock;

use csv::StringRecord;
use regex::Regex;

use super::cell::{Cell, alike};
use super::row::{Format, HeaderFit, LineCounter, Row, check_size};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down the header may be.
const MAX_TITLE_ROWS: usize = 50;

pub fn rows(text: &str, header_fit: HeaderFit<'_>) -> Result<(Vec<Row>, Format), String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let Some(Header { separator, names, end }) = find_header(&text, header_fit) else {
        return Ok((Vec::new(), Format::Table { separator: SEPARATORS[0] }));
    };
    let well_quoted = quoting_rule(separator);
    let mut lines = LineCounter::new(&text);
    let mut rows = Vec::new();
    for (record, span) in records(&text, separator).skip_while(|(_, span)| span.start < end) {
        let cells: Vec<&str> = record.iter().map(str::trim).collect();
        let repeats_header =
            cells.len() == names.len() && cells.iter().zip(&names).all(|(cell, name)| alike(cell, name));
        if cells.iter().all(|cell| cell.is_empty()) || repeats_header {
            continue;
        }
        let place = lines.at(span.start);
        check_size(place, span.len())?;
        if text[span.clone()].contains('"') && !well_quoted.is_match(&text[span]) {
            return Err(format!(
                "{place} has a stray or unclosed quote. \
                 A quoted cell has its quotes right at its ends, and \"\" for each one inside"
            ));
        }
        // Only leading columns may lack a name: pandas saves its index that way.
        let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if cells.iter().skip(named).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "{place} has more cells than the header's {named}. Put quotes around a cell that holds {:?}",
                char::from(separator)
            ));
        }
        let cells = cells.into_iter().chain(std::iter::repeat(""));
        let members = names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        let cells = Cell::Record(members.map(|(name, cell)| (name.clone(), Cell::Text(cell.to_owned()))).collect());
        rows.push(Row { place, cells });
    }
    Ok((rows, Format::Table { separator }))
}

struct Header {
    separator: u8,
    names: Vec<String>,
    /// The byte after it.
    end: usize,
}

/// The earliest row with the most wanted columns, under any separator. Among equals, a wider row goes before a title.
fn find_header(text: &str, header_fit: HeaderFit<'_>) -> Option<Header> {
    let candidates = SEPARATORS.into_iter().flat_map(|separator| {
        records(text, separator).take(MAX_TITLE_ROWS).map(move |(record, span)| (separator, record, span))
    });
    let ranked = candidates.filter_map(|(separator, record, span)| {
        let names: Vec<&str> = record.iter().map(|name| name.trim().trim_matches('"')).collect();
        let width = names.iter().filter(|name| !name.is_empty()).count();
        let rank = std::cmp::Reverse((header_fit(&names), width > 1, std::cmp::Reverse(span.start), width));
        let names = names.into_iter().map(str::to_owned).collect();
        (width > 0).then_some((rank, Header { separator, names, end: span.end }))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, header)| header)
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = (StringRecord, std::ops::Range<usize>)> {
    let mut reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    std::iter::from_fn(move || {
        let (mut record, start) = (StringRecord::new(), reader.position().byte() as usize);
        let found = reader.read_record(&mut record).expect("a flexible reader accepts all text in memory");
        found.then(|| (record, start..reader.position().byte() as usize))
    })
}

/// The csv crate accepts any quoting, and an unclosed quote would silently swallow the rows after it.
fn quoting_rule(separator: u8) -> Regex {
    let separator = format!(r"\x{separator:02x}");
    let cell = format!(r#"(?:"(?:[^"]|"")*" *| *(?:[^ "\n{separator}][^\n{separator}]*)?)"#);
    Regex::new(&format!(r"^\n*{cell}(?:{separator}{cell})*\n*$")).expect("the pattern is valid")
}

/// Says so if a reference answer looks rewritten by a spreadsheet, or depends on its locale.
pub fn check_answer(answer: &str, separator: u8) -> Result<(), String> {
    static SUSPECTS: LazyLock<[(Regex, &str); 6]> = LazyLock::new(|| {
        [
            (
                r"^-?(0,\d+|[\d. ]+,(\d{1,2}|\d{4,}))$",
                "may have a decimal comma: write 2.5 for a number, or 2, 5 for a list",
            ),
            (r"^-?\d{1,3}(\.\d{3}){2,}$", "has points between its thousands: write it without them"),
            (r"^-?\d\.\d{1,5}E\+(1[1-9]|[2-9]\d)$", "may have lost digits in a spreadsheet: format the column as text"),
            (
                r"^\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)$",
                "looks like a fraction that a spreadsheet made a date: format the column as text",
            ),
            (r"^(\(\d+(\.\d+)?\)|[\d.,]+-)$", "may be a negative number: write the minus sign first"),
            (r"^(#[A-Z/0]+[!?]?|NA)$", "stands for a missing value"),
        ]
        .map(|(pattern, fault)| (Regex::new(pattern).expect("the pattern is valid"), fault))
    });
    static ONE_GROUP: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^-?[1-9]\d{0,2}[.,]\d{3}$").expect("the pattern is valid"));

    if separator == b';' && ONE_GROUP.is_match(answer) {
        return Err("is ambiguous in a file with semicolons: write 1234 for thousands, or 1.2340 for a decimal".into());
    }
    match SUSPECTS.iter().find(|(pattern, _)| pattern.is_match(answer)) {
        Some((_, fault)) => Err((*fault).to_owned()),
        None => Ok(()),
    }
}

/// A list of strings as Python or NumPy prints it, and so as pandas saves it. Numbers alone, `[2, 3]`, are an interval.
pub fn python_list(cell: &str) -> Result<Option<Cell>, String> {
    static MEMBER: LazyLock<Regex> = LazyLock::new(|| {
        let quoted = |quote: char| format!(r#"{quote}((?:[^{quote}\\]|\\[\\'"nt])*){quote}"#);
        let (single, double) = (quoted('\''), quoted('"'));
        Regex::new(&format!(r"^(?:{single}|{double}|(-?\d[\d.e+-]*)|None|nan)(?:\s*,\s*|\s+|$)"))
            .expect("the pattern is valid")
    });
    let Some(inside) = cell.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) else { return Ok(None) };
    let mut rest = inside.trim();
    let mut members = Vec::new();
    let mut has_strings = false;
    while let Some(found) = MEMBER.captures(rest) {
        let string = found.get(1).or(found.get(2));
        has_strings |= string.is_some();
        members.extend(string.or(found.get(3)).map(|text| Cell::Text(unescape(text.as_str()))));
        rest = &rest[found[0].len()..];
    }
    if !rest.is_empty() && (has_strings || rest.starts_with(['\'', '"'])) {
        return Err("looks like a list, but not one of plain strings and numbers: save the data as JSON Lines".into());
    }
    if !has_strings && rest.is_empty() && members.len() > 1 && !inside.contains(',') {
        return Err("may be a NumPy array: write ['7', '8'] for accepted answers, or (7, 8) for one vector".into());
    }
    Ok(has_strings.then_some(Cell::List(members)))
}

fn unescape(string: &str) -> String {
    let between_backslashes = |part: &str| part.replace(r"\n", "\n").replace(r"\t", "\t").replace('\\', "");
    string.split(r"\\").map(between_backslashes).collect::<Vec<_>>().join(r"\")
}

//! What the reader of each format gives: rows, with their places in the file.

use std::fmt;

use super::cell::Cell;

const MAX_ROW_BYTES: usize = 16 << 20;

pub struct Row {
    pub place: Place,
    /// Always a record.
    pub cells: Cell,
}

/// Where a person finds the row, counting from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Line(usize),
    Row(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Json,
    Parquet,
    /// CSV or TSV, whose cells a spreadsheet may have rewritten.
    Table {
        separator: u8,
    },
}

/// Counts the wanted columns among some names, to tell a header from titles, and rows from what is around them.
pub type HeaderFit<'a> = &'a dyn Fn(&[&str]) -> usize;

pub fn check_size(place: Place, bytes: usize) -> Result<(), String> {
    if bytes > MAX_ROW_BYTES {
        return Err(format!("{place} has {bytes} bytes; a row may have {} MiB", MAX_ROW_BYTES >> 20));
    }
    Ok(())
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(formatter, "line {line}"),
            Self::Row(row) => write!(formatter, "row {row}"),
        }
    }
}

/// Turns rising byte offsets into line numbers.
pub struct LineCounter<'text> {
    text: &'text [u8],
    offset: usize,
    line: usize,
}

impl<'text> LineCounter<'text> {
    pub fn new(text: &'text str) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: 1 }
    }

    /// The line of the first visible character from `offset` on.
    pub fn at(&mut self, offset: usize) -> Place {
        let start = self.text.len() - self.text[offset..].trim_ascii_start().len();
        self.line += self.text[self.offset..start].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = start;
        Place::Line(self.line)
    }
}

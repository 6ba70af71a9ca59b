//! Strings that end an answer.

use anyhow::Result;

use crate::model::Tokenizer;

#[derive(Clone, Copy)]
pub struct StopStrings<'a> {
    tokenizer: &'a Tokenizer,
    strings: &'a [String],
}

impl<'a> StopStrings<'a> {
    /// `None` if there are no strings to look for.
    pub fn new(tokenizer: &'a Tokenizer, strings: &'a [String]) -> Option<Self> {
        (!strings.is_empty()).then_some(Self { tokenizer, strings })
    }

    /// The answer's length up to the token that completes a stop string. Its first `checked` tokens complete none.
    pub(super) fn end(&self, tokens: &[u32], checked: usize) -> Result<Option<usize>> {
        // A token has at least one byte, so a string reaches back no more tokens than it has bytes.
        let start = checked.saturating_sub(self.strings.iter().map(String::len).max().unwrap_or(0));
        let stops_by = |end: usize| {
            let text = self.tokenizer.decode_with_special_tokens(&tokens[start..end]);
            text.map(|text| self.strings.iter().any(|string| text.contains(string)))
        };
        if !stops_by(tokens.len())? {
            return Ok(None);
        }
        let mut end = checked + 1;
        while !stops_by(end)? {
            end += 1;
        }
        Ok(Some(end))
    }
}

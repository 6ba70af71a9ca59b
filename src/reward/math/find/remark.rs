//! Tells a remark on an answer, such as "so our answer is correct", from a new answer.

use crate::reward::math::token::listed;

const MAX_SENTENCE_BYTES: usize = 200;
/// "We check our answer: ..."
const CHECKS: &str = "check checking verify verifying confirm confirming test testing";
/// "The answer is rounded to 2 places."
const DESCRIPTIONS: &str = "correct right valid verified confirmed consistent reasonable plausible unique already \
                            in rounded given expressed written simplified boxed within";
/// These describe an answer only if no number follows.
const SIGNS: &str = "positive negative";
const RETRACTIONS: &str = "not no wrong incorrect impossible none actually instead but or";

/// `before` and `after` surround a phrase such as "the answer is". `follows_mark` says that a box, a tag or hashes gave
/// the answer before it, which a sentence with no value in it does not undo.
pub fn is_remark(before: &str, after: &str, follows_mark: bool) -> bool {
    let lead_in = &before[before.floor_char_boundary(before.len().saturating_sub(20))..];
    let mut earlier_words = lead_in.rsplit(' ').filter(|word| !listed(" the our my this final", word));
    if earlier_words.next().is_some_and(|word| listed(CHECKS, &word.to_lowercase())) {
        return true;
    }

    let line = after[..after.floor_char_boundary(MAX_SENTENCE_BYTES)].lines().next().unwrap_or_default();
    let sentence = line.split_once(". ").map_or(line, |(sentence, _)| sentence).to_lowercase();
    let words: Vec<&str> = sentence.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let Some(first) = words.iter().find(|word| !listed("indeed therefore thus also", word)) else { return false };
    if words.iter().any(|word| listed(RETRACTIONS, word)) {
        return false;
    }
    let holds_value = sentence.contains(|letter: char| letter.is_numeric() || "$\\=".contains(letter));
    let ends_in_lead = sentence.trim_end().ends_with(':');
    listed(DESCRIPTIONS, first)
        || (follows_mark && !holds_value && !ends_in_lead && (words.len() > 2 || listed(SIGNS, first)))
}

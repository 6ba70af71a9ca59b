//! The words around a value: which can go, and which change what is meant.

use super::token::{FUNCTIONS, Kind, Token};

const HEDGES: [&str; 7] = ["or", "maybe", "perhaps", "possibly", "either", "alternatively", "unless"];
/// With one of these beside it, a number is not the value that is meant.
const MODIFIERS: &str = "not no never isn than least most between plus twice double half halves thirds quarter \
                         fourths fifths tenths hundredths root squared cubed factorial power below above under over \
                         hundred thousand million billion trillion mod";
/// What follows these explains the answer.
const REASONS: [&str; 6] = ["because", "since", "which", "as", "so", "where"];
/// What follows these may describe the answer, as in "18 dollars for 9 eggs".
const PREPOSITIONS: [&str; 10] = ["for", "in", "after", "per", "when", "with", "from", "at", "on", "("];
/// Any other word this short is taken for variables, as in `2 xy`.
const SHORT_UNITS: &str =
    "m g s h l cm mm km kg mg ml ft in yd mi lb oz hr ms sq cu am pm st nd rd th kw hz gb mb of to is";

/// How many of a line's tokens state the answer.
pub fn answer_length(tokens: &[Token]) -> usize {
    let ends_sentence = |index: usize| {
        let stops = tokens[index].is_any(&[".", "!"]) && tokens.get(index + 1).is_none_or(|next| next.spaced);
        stops || (index > 0 && tokens[index].is_any(&REASONS))
    };
    let sentence = &tokens[..(0..tokens.len()).find(|&index| ends_sentence(index)).unwrap_or(tokens.len())];

    let ends_in_words = sentence.iter().rfind(|token| !token.is_any(&[")", ","])).is_some_and(Token::is_long_word);
    let first_number = sentence.iter().position(|token| token.kind == Kind::Number);
    let (Some(first_number), true, false) = (first_number, ends_in_words, sentence.iter().any(is_hedge)) else {
        return sentence.len();
    };
    let starts_description = |rest: &[Token]| match rest {
        [comma, first, second, ..] if comma.is(",") => first.is_long_word() && second.kind == Kind::Word,
        _ => rest[0].spaced && rest[0].is_any(&PREPOSITIONS) && !rest.get(1).is_some_and(changes_meaning),
    };
    (first_number..sentence.len()).find(|&index| starts_description(&sentence[index..])).unwrap_or(sentence.len())
}

/// "Janet makes 18 dollars" without "Janet makes".
pub fn without_lead_in(tokens: &[Token]) -> &[Token] {
    let harmless =
        |token: &&Token| (token.kind == Kind::Word && !changes_meaning(token)) || token.is_any(&[":", "'", ","]);
    let (lead_in, rest) = tokens.split_at(tokens.iter().take_while(harmless).count());
    let ends_in_a_word = lead_in.last().is_some_and(|last| last.is_long_word() || last.is(":"));
    if ends_in_a_word && !rest.is_empty() { rest } else { tokens }
}

/// Whether `tokens`, which follow a value that ends in `previous`, only say what it counts.
pub fn is_unit(previous: &Token, tokens: &[Token]) -> bool {
    let Some(first) = tokens.iter().find(|token| !token.is_any(&["(", "/"])) else { return tokens.is_empty() };
    let known = listed(SHORT_UNITS, first);
    let letters = first.text.chars().count();
    let in_another_script = first.text.chars().all(|letter| ('\u{400}'..'\u{1d400}').contains(&letter));
    let starts_well = match letters {
        _ if in_another_script => true,
        _ if first.upright => !first.is_any(&["i", "e"]),
        1 if first.is("a") => tokens.get(1).is_some_and(Token::is_long_word),
        1 => known && first.spaced && previous.kind == Kind::Number,
        2 => known,
        _ => first.spaced || first.is_any(&["min", "mph", "lbs"]),
    };
    let mut in_exponent = false;
    let belongs = |token: &Token| {
        in_exponent = token.is("^") || (in_exponent && token.kind != Kind::Word);
        match token.kind {
            Kind::Word => !changes_meaning(token) || token.is("sec"),
            Kind::Number => in_exponent && token.is_any(&["1", "2", "3"]),
            Kind::Symbol => token.is_any(&["^", "/", ".", "-", "'", "(", ")", "{", "}"]),
        }
    };
    first.kind == Kind::Word && starts_well && tokens.iter().all(belongs) && !(first.is("sec") && tokens.len() > 1)
}

fn is_hedge(token: &Token) -> bool {
    token.is_any(&HEDGES)
}

fn changes_meaning(token: &Token) -> bool {
    is_hedge(token) || listed(MODIFIERS, token) || token.is_any(&FUNCTIONS)
}

fn listed(words: &str, token: &Token) -> bool {
    words.split(' ').any(|word| token.is(word))
}

//! The words around a value: which can go, and which change what is meant.

use super::token::{Token, contains, outside_brackets};

const HEDGES: [&str; 7] = ["or", "maybe", "perhaps", "possibly", "either", "alternatively", "unless"];
/// With one of these beside it, a number is not the value that is meant.
const MODIFIERS: &str = "not no never isn than least most between plus twice double half halves thirds quarter \
                         fourths fifths tenths hundredths root squared cubed factorial power below above under over \
                         hundred thousand million billion trillion mod multiple multiples divisible except \
                         if otherwise";
/// What follows these explains the answer.
const REASONS: [&str; 6] = ["because", "since", "which", "as", "so", "where"];
/// What follows these may describe the answer, as in "18 dollars for 9 eggs".
const PREPOSITIONS: [&str; 10] = ["for", "in", "after", "per", "when", "with", "from", "at", "on", "("];
/// All the words of a clause that only says what the variables range over.
const RANGE_WORDS: &str = "for where with all any every each some is are an and in of the arbitrary fixed constant \
                           constants real positive natural number numbers integer integers value values";

/// How many of the tokens of `line` state the answer.
pub fn answer_length(line: &str, tokens: &[Token]) -> usize {
    let closes_math = |rest: &str| ["$", "\\)", "\\]"].iter().any(|delimiter| rest.contains(delimiter));
    let has_factorial = line.split_once('!').is_some_and(|(_, rest)| closes_math(rest));
    let stops: &[&str] = if has_factorial { &["."] } else { &[".", "!"] };
    let ends_sentence = |index: usize| {
        let is_stop = tokens[index].is_any(stops) && tokens.get(index + 1).is_none_or(|next| next.spaced);
        is_stop || (index > 0 && tokens[index].is_any(&REASONS))
    };
    let sentence = &tokens[..(0..tokens.len()).find(|&index| ends_sentence(index)).unwrap_or(tokens.len())];

    let ends_in_words = sentence.iter().rfind(|token| !token.is_any(&[")", ","])).is_some_and(Token::is_long_word);
    let first_number = sentence.iter().position(|token| token.is_number());
    let (Some(first_number), true, false) = (first_number, ends_in_words, sentence.iter().any(is_hedge)) else {
        return sentence.len();
    };
    let starts_description = |rest: &[Token]| match rest {
        [comma, first, second, ..] if comma.is(",") => first.is_long_word() && second.is_word(),
        _ => rest[0].spaced && rest[0].is_any(&PREPOSITIONS) && !rest.get(1).is_some_and(changes_meaning),
    };
    (first_number..sentence.len()).find(|&index| starts_description(&sentence[index..])).unwrap_or(sentence.len())
}

/// "Janet makes 18 dollars" without "Janet makes".
pub fn without_lead_in(tokens: &[Token]) -> Option<&[Token]> {
    let harmless = |token: &&Token| (token.is_word() && !changes_meaning(token)) || token.is_any(&[":", "'", ","]);
    let (lead_in, rest) = tokens.split_at(tokens.iter().take_while(harmless).count());
    let ends_in_a_word = lead_in.last().is_some_and(|last| last.is_long_word() || last.is(":"));
    (ends_in_a_word && !rest.is_empty()).then_some(rest)
}

/// "The least value of 2x is 18" from "18" on, if it is one statement with no hedge.
pub fn without_subject(tokens: &[Token]) -> Option<&[Token]> {
    let mut clauses = tokens.split(|token| token.is_any(&["is", "are"]));
    let (subject, value) = (clauses.next()?, clauses.next()?);
    let is_plain = !subject.iter().any(is_hedge) && !contains(subject, &["not", "no", "if", "one", "other", "=", ","]);
    (subject.iter().find(|token| !token.is(":"))?.is_prose() && is_plain && clauses.next().is_none()).then_some(value)
}

/// `f(x) = x` and the clause after it, such as "for all real x", "where c is a constant" or `, k \in \mathbb{Z}`.
pub fn split_off_range(tokens: &[Token]) -> Option<(&[Token], &[Token])> {
    let starts_clause = |index: usize| {
        let opens = tokens[index].is_any(&[",", "("]);
        match &tokens[index + usize::from(opens)..] {
            [letter, member, set, ..] if opens && letter.is_letter() && member.is("\\in") => set.is("\\mathbb"),
            [word, _, ..] => word.is_any(&["for", "where", "with", "\\forall"]),
            _ => false,
        }
    };
    let (value, clause) = tokens.split_at(outside_brackets(tokens).skip(1).find(|&index| starts_clause(index))?);
    let comparisons = ["<", ">", "\\le", "\\ge", "\\ne"];
    let belongs = |pair: &[Token]| match &pair[1] {
        number if number.is_number() => pair[0].is_any(&comparisons),
        word if word.is_word() => word.is_letter() || word.is_in(RANGE_WORDS),
        sign => sign.is_letter() || sign.is_any(&comparisons) || sign.is_in("\\forall \\in \\mathbb { } ^ + * , )"),
    };
    // In `x > 0, x \in \mathbb{Z}` the clause narrows the answer.
    (clause.windows(2).all(belongs) && !contains(value, &comparisons)).then_some((value, clause))
}

/// "all integers n > 2" from "n" on.
pub fn without_range_lead(tokens: &[Token]) -> &[Token] {
    &tokens[tokens.iter().take_while(|token| token.is_in(RANGE_WORDS) && !token.is("positive")).count()..]
}

pub fn is_hedge(token: &Token) -> bool {
    token.is_any(&HEDGES)
}

pub fn changes_meaning(token: &Token) -> bool {
    is_hedge(token) || token.is_in(MODIFIERS) || token.is_function()
}

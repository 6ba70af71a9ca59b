//! The text that a burst's drafts come from, as one array of tokens.
//!
//! Each group has a run of it: its prompt, and then each answer behind the prompt's last few tokens, so that an
//! answer's start matches too. A `GAP` ends each piece, and a running answer has one for each token that it may add.

use super::LONGEST_MATCH;
use crate::backend::{MOST_ROW_STEPS, Row, Workload};

pub const GAP: u32 = u32::MAX;
/// Only so many of a piece's last tokens count, which bounds the search.
const WINDOW: usize = 2048;

/// What a row may draft from. Neighbouring rows with the same prompt are a group.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    pub prompt: &'a [u32],
    /// All that follows it, up to and with `Row::token`.
    pub own: &'a [u32],
    /// The group's answers that have ended.
    pub finished: &'a [&'a [u32]],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cursor {
    /// The run of the row's group.
    pub begin: usize,
    pub end: usize,
    /// Where its next token goes.
    pub at: usize,
}

pub struct Corpus {
    pub tokens: Vec<u32>,
    /// One for each row.
    pub cursors: Vec<Cursor>,
}

impl Corpus {
    /// The most tokens that a corpus of so many rows has: for each a prompt, itself, and a finished answer's worth.
    pub fn capacity(workload: Workload, rows: usize) -> usize {
        let longest = (workload.longest_prompt + workload.longest_decode()).min(WINDOW);
        let piece = longest + LONGEST_MATCH + MOST_ROW_STEPS + 1;
        1 + 3 * rows * piece
    }

    /// `None` unless every row has its text. Finished answers are left out as far as `capacity` asks.
    pub fn new(rows: &[Row<'_>], capacity: usize) -> Option<Self> {
        let texts: Vec<(Text<'_>, usize)> =
            rows.iter().map(|row| Some((row.text?, row.steps))).collect::<Option<_>>()?;
        let mut corpus = Self { tokens: vec![GAP], cursors: Vec::new() };
        let mut room_for_finished = capacity / 3;
        for group in texts.chunk_by(|(left, _), (right, _)| left.prompt == right.prompt) {
            let (begin, Text { prompt, finished, .. }) = (corpus.tokens.len(), group[0].0);
            corpus.push(&[], prompt, 0);
            for answer in finished.iter().filter(|answer| !answer.is_empty()) {
                let Some(room) = room_for_finished.checked_sub(answer.len().min(WINDOW) + LONGEST_MATCH + 1) else {
                    break;
                };
                room_for_finished = room;
                corpus.push(prompt, answer, 0);
            }
            let ends: Vec<usize> = group.iter().map(|&(text, steps)| corpus.push(prompt, text.own, steps)).collect();
            corpus.cursors.extend(ends.into_iter().map(|at| Cursor { begin, end: corpus.tokens.len(), at }));
        }
        Some(corpus)
    }

    /// Returns where the piece's tokens end.
    fn push(&mut self, before: &[u32], piece: &[u32], room: usize) -> usize {
        let tail = |tokens: &[u32], most: usize| tokens.len().saturating_sub(most)..;
        if piece.len() <= WINDOW {
            self.tokens.extend_from_slice(&before[tail(before, LONGEST_MATCH)]);
        }
        self.tokens.extend_from_slice(&piece[tail(piece, WINDOW)]);
        let end = self.tokens.len();
        self.tokens.resize(end + room + 1, GAP);
        end
    }

    pub fn add(&mut self, row: usize, token: u32) {
        let at = &mut self.cursors[row].at;
        self.tokens[*at] = token;
        *at += 1;
    }
}

#[test]
fn the_capacity_holds_the_longest_answers_of_training_and_evaluation() {
    use crate::backend::Sampling;

    const ROWS: usize = 4;
    for (max_tokens, eval_max_tokens) in [(16, 0), (16, 2000), (16, 5000), (5000, 16)] {
        let workload =
            Workload { prompts: ROWS, answers_per_prompt: 1, longest_prompt: 20, max_tokens, eval_max_tokens };
        let answer = vec![7; workload.longest_decode()];
        let (prompts, finished) = ([0, 1, 2, 3].map(|token| [token; 20]), [&answer[..]; 7]);
        let rows: [Row<'_>; ROWS] = prompts.each_ref().map(|prompt| Row {
            text: Some(Text { prompt, own: &answer, finished: &finished }),
            steps: MOST_ROW_STEPS,
            ..Row::starting(Sampling::GREEDY, 0, 0)
        });
        let capacity = Corpus::capacity(workload, ROWS);
        assert!(Corpus::new(&rows, capacity).unwrap().tokens.len() <= capacity, "{workload:?}");
    }
}

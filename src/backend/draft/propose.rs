//! Guesses a row's next tokens. `propose` in kernels/draft.cu does the same, to the bit.
//!
//! Each earlier place where the row's last tokens occur votes for what followed there, by the square of the match's
//! length. On SmolLM2's answers to GSM8K, a token's share of the votes is close to its chance of being sampled.

use super::{Corpus, Cursor, GAP};

pub const LONGEST_MATCH: usize = 8;
/// A warp's lanes. Each keeps the best match among the offsets of its residue.
pub const VOTERS: usize = 32;
/// Stand for a token that follows no match.
pub const UNSEEN_VOTES: usize = 6;
/// A chance of 1, in fixed point.
pub const CERTAIN: usize = 1024;
pub const LEVELS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draft {
    pub token: u32,
    /// The chance that it and all before it hold, in `LEVELS` steps and at least 1.
    pub level: usize,
}

/// The longer is the better, and then the later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    length: usize,
    last: usize,
}

impl Corpus {
    pub fn propose(&self, row: usize, most: usize) -> Vec<Draft> {
        let (mut voters, mut drafts, mut chance) = (self.matches(self.cursors[row]), Vec::new(), CERTAIN);
        for depth in 0..most {
            let next = |voter: &Match| self.tokens[voter.last + 1 + depth];
            let weight = |voter: &Match| (voter.length + depth).min(LONGEST_MATCH).pow(2);
            voters.retain(|voter| next(voter) != GAP);
            let votes_for = |token| voters.iter().filter(|voter| next(voter) == token).map(weight).sum::<usize>();
            let Some(token) = voters.iter().map(next).max_by_key(|&token| votes_for(token)) else { break };
            chance = chance * votes_for(token) / (voters.iter().map(weight).sum::<usize>() + UNSEEN_VOTES);
            let level = chance * LEVELS / CERTAIN;
            if level == 0 {
                break;
            }
            drafts.push(Draft { token, level });
            voters.retain(|voter| next(voter) == token);
        }
        drafts
    }

    fn matches(&self, Cursor { begin, end, at }: Cursor) -> Vec<Match> {
        let backwards = |last: usize| self.tokens[..=last].iter().rev().take_while(|&&token| token != GAP);
        let mut best = [None; VOTERS];
        for last in
            (begin..end).filter(|&last| self.tokens[last] == self.tokens[at - 1] && self.tokens[last + 1] != GAP)
        {
            let length = backwards(last).zip(backwards(at - 1)).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
            let voter = &mut best[(last - begin) % VOTERS];
            *voter = (*voter).max(Some(Match { length, last }));
        }
        best.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::Text;
    use super::*;
    use crate::backend::{Row, Sampling};

    fn guesses(texts: &[Text<'_>], capacity: usize) -> Vec<u32> {
        let row = |&text| Row { text: Some(text), ..Row::starting(Sampling::GREEDY, 0, 0) };
        let corpus = Corpus::new(&texts.iter().map(row).collect::<Vec<_>>(), capacity).unwrap();
        corpus.propose(0, 3).iter().map(|draft| draft.token).collect()
    }

    #[test]
    fn the_longest_and_commonest_match_wins() {
        let text = |own, finished| Text { prompt: &[1, 2, 3, 4], own, finished };
        assert_eq!(guesses(&[text(&[1, 2], &[])], 999), [3, 4, 1]);
        assert_eq!(guesses(&[text(&[], &[&[5, 6, 7, 8]])], 999), [5, 6, 7]);
        assert_eq!(guesses(&[text(&[5, 6], &[&[9, 6, 1], &[9, 6, 1], &[5, 6, 7]])], 999), [7]);
        assert_eq!(guesses(&[text(&[5], &[&[5, 6]]), text(&[5, 7], &[]), text(&[5, 7], &[])], 999), [7]);
    }

    #[test]
    fn other_groups_and_answers_beyond_the_capacity_are_not_seen() {
        let other = Text { prompt: &[2], own: &[5, 6, 7], finished: &[] };
        assert_eq!(guesses(&[Text { prompt: &[1], own: &[5, 6], finished: &[&[5, 6, 7]] }, other], 30), [0; 0]);
    }
}

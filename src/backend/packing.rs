//! Lays sequences out as the rows of one micro-batch, with no padding, and names the rows that are scored.
//!
//! A row is a token that is fed, and predicts the token after it. All prefixes come first, each once: a prefix is a
//! prompt without its last token. Every sequence then starts with that token, so that it predicts its own first.

use std::ops::Range;

use crate::sequence::Sequence;

/// A prompt, with sequences that continue it.
#[derive(Clone, Debug)]
pub struct SharedPrompt<'a> {
    pub prompt: &'a [u32],
    pub sequences: Vec<&'a Sequence>,
}

/// Rows with consecutive positions. Each attends to all of `prefix`, and to the segment up to itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    pub rows: Range<usize>,
    pub prefix: Range<usize>,
    /// The rows that have this segment as their prefix.
    pub followers: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Packed {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// They cover the rows in order.
    pub segments: Vec<Segment>,
    /// The rows that predict a sampled token, in runs that are as long as can be.
    pub scored: Vec<Range<usize>>,
    /// What each scored row predicts: the sampled tokens, in the order of prompts and sequences.
    pub targets: Vec<u32>,
}

impl Packed {
    pub fn new(prompts: &[SharedPrompt<'_>]) -> Self {
        let mut packed = Self::of_prefixes(prompts.iter().map(|shared| &shared.prompt[..shared.prompt.len() - 1]));
        for (index, shared) in prompts.iter().enumerate() {
            let (prefix, first_follower) = (packed.segments[index].rows.clone(), packed.rows());
            for sequence in &shared.sequences {
                packed.push_sequence(prefix.clone(), shared.prompt[prefix.len()], sequence);
            }
            packed.segments[index].followers = first_follower..packed.rows();
        }
        packed
    }

    /// Independent runs of tokens, with nothing scored.
    pub fn of_prefixes<'a>(prefixes: impl Iterator<Item = &'a [u32]>) -> Self {
        let mut packed = Self::default();
        prefixes.for_each(|tokens| packed.push_segment(0..0, tokens));
        packed
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    fn push_sequence(&mut self, prefix: Range<usize>, first_token: u32, sequence: &Sequence) {
        let first_row = self.rows();
        let mut fed = [&[first_token], &sequence.tokens[..]].concat();
        fed.truncate(sequence.scored_len());
        self.push_segment(prefix, &fed);
        for span in &sequence.sampled {
            let rows = first_row + span.start..first_row + span.end;
            match self.scored.last_mut() {
                Some(run) if run.end == rows.start => run.end = rows.end,
                _ => self.scored.push(rows),
            }
            self.targets.extend(&sequence.tokens[span.clone()]);
        }
    }

    fn push_segment(&mut self, prefix: Range<usize>, tokens: &[u32]) {
        let rows = self.rows()..self.rows() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend((prefix.len() as u32..).take(tokens.len()));
        self.segments.push(Segment { rows, prefix, followers: 0..0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_is_packed_once_and_linked_to_its_sequences() {
        let [first, second, third] = [&[4, 5][..], &[6], &[8, 9]].map(Sequence::of);
        let packed = Packed::new(&[
            SharedPrompt { prompt: &[1, 2, 3], sequences: vec![&first, &second] },
            SharedPrompt { prompt: &[7], sequences: vec![&third] },
        ]);
        assert_eq!(packed.tokens, [1, 2, 3, 4, 3, 7, 8]);
        assert_eq!(packed.positions, [0, 1, 2, 3, 2, 0, 1]);
        assert_eq!(packed.targets, [4, 5, 6, 8, 9]);
        assert!(packed.scored.len() == 1 && packed.scored[0] == (2..7));
        let links: Vec<_> = packed.segments.into_iter().map(|at| (at.rows, at.prefix, at.followers)).collect();
        assert_eq!(
            links,
            [(0..2, 0..0, 2..5), (2..2, 0..0, 5..7), (2..4, 0..2, 0..0), (4..5, 0..2, 0..0), (5..7, 2..2, 0..0)]
        );
    }

    #[test]
    fn only_rows_that_predict_a_sampled_token_are_scored() {
        let sequence = Sequence { tokens: vec![3, 4, 5, 6, 7, 8], sampled: vec![0..1, 3..5], logprobs: Vec::new() };
        let packed = Packed::new(&[SharedPrompt { prompt: &[1, 2], sequences: vec![&sequence] }]);
        assert_eq!(packed.tokens, [1, 2, 3, 4, 5, 6]);
        assert_eq!((packed.scored, packed.targets), (vec![1..2, 4..6], vec![3, 6, 7]));
    }
}

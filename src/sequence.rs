//! The tokens that follow a prompt, and which of them the model chose.

use std::ops::Range;

use serde::{Serialize, Serializer};
use serde_json::json;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// The spans of `tokens` that the model sampled: ascending, and none empty. Only these are scored and trained.
    pub sampled: Vec<Range<usize>>,
    /// The engine's log-prob of each sampled token. A demonstration, whose replies stand in for samples, has none.
    pub logprobs: Vec<f32>,
}

impl Sequence {
    pub fn push_sampled(&mut self, token: u32, logprob: f32) {
        let index = self.tokens.len();
        match self.sampled.last_mut() {
            Some(span) if span.end == index => span.end += 1,
            _ => self.sampled.push(index..index + 1),
        }
        self.tokens.push(token);
        self.logprobs.push(logprob);
    }

    /// Keeps the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.sampled.retain_mut(|span| {
            span.end = span.end.min(len);
            span.start < span.end
        });
        self.logprobs.truncate(self.sampled_tokens());
    }

    pub fn sampled_tokens(&self) -> usize {
        self.sampled.iter().map(Range::len).sum()
    }

    /// The tokens up to the last sampled one. Those after it affect no log-prob.
    pub fn scored_len(&self) -> usize {
        self.sampled.last().map_or(0, |span| span.end)
    }

    /// As if the model had sampled every token, each with a log-prob of -1.
    #[cfg(test)]
    pub fn of(tokens: &[u32]) -> Self {
        let mut sequence = Self::default();
        tokens.iter().for_each(|&token| sequence.push_sampled(token, -1.0));
        sequence
    }
}

/// A sequence with the prompt that it continues.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    pub prompt: Vec<u32>,
    pub sequence: Sequence,
}

/// As an entry of `sequences` in `samples.jsonl`.
impl Serialize for Transcript {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { prompt, sequence } = self;
        let token_ids = [&prompt[..], &sequence.tokens].concat();
        let mut sampled = vec![0; token_ids.len()];
        sequence.sampled.iter().for_each(|span| sampled[prompt.len()..][span.clone()].fill(1));
        json!({ "token_ids": token_ids, "sampled": sampled, "logprobs": sequence.logprobs }).serialize(serializer)
    }
}

#[test]
fn spans_and_log_probs_follow_the_tokens() {
    let mut sequence = Sequence::of(&[1, 2]);
    sequence.tokens.extend([3, 4]);
    sequence.push_sampled(5, -5.0);
    sequence.push_sampled(6, -6.0);
    assert_eq!((&sequence.sampled[..], sequence.sampled_tokens()), (&[0..2, 4..6][..], 4));
    sequence.truncate(5);
    assert_eq!(sequence.logprobs, [-1.0, -1.0, -5.0]);
    sequence.truncate(3);
    assert_eq!((sequence.tokens.len(), sequence.scored_len(), sequence.logprobs.len()), (3, 2, 2));
}

//! Speculative decoding with no draft model: what is common to both back ends.
//!
//! A group's answers repeat each other and their prompt, so a row's next tokens are guessed from those. One pass then
//! feeds the guesses too, and samples after each. Token `n` is a function of its logits and `draw(seed, n)` alone, so
//! keeping samples while they equal the guesses gives just the tokens of plain decoding.

mod budget;
mod corpus;
mod propose;

use serde::{Deserialize, Serialize};

pub use budget::{Budget, Counts, PassCost};
pub use corpus::{Corpus, Cursor, GAP, Text};
pub use propose::{CERTAIN, Draft, LEVELS, LONGEST_MATCH, UNSEEN_VOTES, VOTERS};

/// The recipe's `rollout.draft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "\"auto\", or a number of tokens from 0 to 15")]
pub enum DraftLimit {
    Auto,
    #[serde(untagged)]
    Tokens(usize),
}

impl DraftLimit {
    pub const MOST: usize = 15;

    pub fn tokens(self) -> usize {
        match self {
            // With its newest token a row then fills attention's eight slots, and longer drafts seldom hold.
            Self::Auto => 7,
            Self::Tokens(tokens) => tokens,
        }
    }
}

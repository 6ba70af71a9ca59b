//! What the rollout scheduler asks of a device.

use anyhow::Result;

use super::draft::Text;

/// Tokens in one KV page.
pub const PAGE_TOKENS: usize = 16;
/// The most decode steps that the device takes before the host looks in.
pub const BURST_STEPS: usize = 16;
/// The most tokens that a row with drafts can sample in one burst.
pub const MOST_ROW_STEPS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// KV pages are numbered from 0 to `pages - 1`.
    pub pages: usize,
    /// State slots, numbered from 0, or `None` for a model without recurrent layers. There are at least 2.
    pub slots: Option<usize>,
    /// The most rows in one `decode` call.
    pub batch: usize,
    /// The most tokens in one `append` call; never less than the longest prompt.
    pub append_tokens: usize,
    /// Whether it has use for `Row::text`.
    pub drafts: bool,
}

/// The keys and values of `tokens` tokens, from the start of the first page on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Paged<'a> {
    pub tokens: usize,
    pub pages: &'a [u32],
    /// Holds each recurrent layer's state and convolution window as they are after the last of those tokens. It can
    /// only go on from there. With no tokens, it holds nothing.
    pub slot: u32,
}

/// What a sequence has cached.
#[derive(Clone, Copy, Debug, Default)]
pub struct KvCache<'a> {
    /// Shared with other sequences and only read. It has no spare page, and the rest of its last stays unused.
    pub prefix: Paged<'a>,
    /// What follows. Its pages also have room for all that the call adds.
    pub own: Paged<'a>,
}

impl KvCache<'_> {
    /// Also the position of the next token.
    pub fn tokens(&self) -> usize {
        self.prefix.tokens + self.own.tokens
    }

    /// The slot whose state the next token follows, or `None` for a state of zeros. Results go to `own.slot`.
    pub fn state_source(&self) -> Option<u32> {
        [self.own, self.prefix].iter().find(|paged| paged.tokens > 0).map(|paged| paged.slot)
    }

    /// The same cache, `tokens` tokens later.
    pub fn advanced(mut self, tokens: usize) -> Self {
        self.own.tokens += tokens;
        self
    }
}

/// Tokens that are given, not sampled. With an empty cache this is a prefill.
#[derive(Clone, Copy, Debug)]
pub struct Append<'a> {
    pub cache: KvCache<'a>,
    pub tokens: &'a [u32],
}

/// One running sequence at the start of a burst.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub cache: KvCache<'a>,
    /// The sequence's newest token, which is not cached yet.
    pub token: u32,
    /// The most tokens to sample, from 1 to `BURST_STEPS` or, with `text`, to `MOST_ROW_STEPS`. A stop id ends the row
    /// sooner.
    pub steps: usize,
    pub sampling: Sampling,
    pub seed: u64,
    /// Tokens that the sequence has sampled so far. The next takes `random::draw(seed, sampled)`.
    pub sampled: usize,
    /// Where all rows have it, the engine may draft, and may end the burst once each row has one token.
    pub text: Option<Text<'a>>,
    /// For benchmarks: the next tokens, each of which replaces the one that is sampled.
    pub forced: &'a [u32],
}

impl Row<'_> {
    /// With nothing cached, for a whole burst.
    #[cfg(test)]
    pub fn starting(sampling: Sampling, seed: u64, sampled: usize) -> Self {
        Self {
            cache: KvCache::default(),
            token: 0,
            steps: BURST_STEPS,
            sampling,
            seed,
            sampled,
            text: None,
            forced: &[],
        }
    }
}

/// How a token is chosen. Its log-prob is that in the distribution which it was drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy, with log-probs at temperature 1.
    pub temperature: f32,
    /// Keeps only so many of the likeliest tokens, at least 1, and those that tie with the last.
    pub top_k: Option<usize>,
    /// Of those, keeps the fewest whose share of the probability reaches this. It is above 0, and at most 1.
    pub top_p: Option<f32>,
}

impl Sampling {
    pub const GREEDY: Self = Self::at(0.0);

    /// From the whole distribution.
    pub const fn at(temperature: f32) -> Self {
        Self { temperature, top_k: None, top_p: None }
    }

    pub fn is_truncated(&self) -> bool {
        !self.is_greedy() && (self.top_k.is_some() || self.top_p.is_some_and(|top_p| top_p < 1.0))
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// The temperature at which log-probs are taken.
    pub fn softmax_temperature(&self) -> f32 {
        if self.is_greedy() { 1.0 } else { self.temperature }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampled {
    pub token: u32,
    pub logprob: f32,
}

#[derive(Clone, Debug, Default)]
pub struct Burst {
    /// Each row's new tokens. A stop id is included, and is the last. The cache grows by as many.
    pub rows: Vec<Vec<Sampled>>,
    pub graph_replays: usize,
    pub eager_steps: usize,
    /// Each saved its row a pass.
    pub accepted_drafts: usize,
}

/// The engine's turn on the arena. KV pages and state slots keep their contents for as long as it lives.
pub trait Engine {
    fn capacity(&self) -> Capacity;

    /// Adds tokens to their sequences' caches. No list of tokens is empty, and no append reads what another in the
    /// same call writes.
    fn append(&mut self, appends: &[Append<'_>]) -> Result<()>;

    /// Samples until each row has taken its steps or stopped, unless `Row::text` lets it end sooner.
    fn decode(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst>;
}

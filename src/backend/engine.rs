//! What the rollout scheduler asks of a device.

use anyhow::Result;

/// Tokens in one KV page, and the most steps in one burst: a running answer takes one new page a burst.
pub const PAGE_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// KV pages are numbered from 0 to `pages - 1`.
    pub pages: usize,
    /// The most rows in one `decode` call.
    pub batch: usize,
    /// The most tokens in one `prefill` call; never less than the longest prompt.
    pub prefill_tokens: usize,
}

/// A prompt without its last token, stored once for all its answers. Each answer feeds that last token itself.
#[derive(Clone, Copy, Debug)]
pub struct Prefix<'a> {
    pub tokens: &'a [u32],
    /// `tokens.len().div_ceil(PAGE_TOKENS)` pages. Answers leave the rest of the last one unused.
    pub pages: &'a [u32],
}

/// One running answer at the start of a burst.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub prefix: Prefix<'a>,
    /// The token to feed: the prompt's last, or the answer's newest.
    pub token: u32,
    /// Tokens generated so far, a multiple of `PAGE_TOKENS`. `token` takes position `prefix.tokens.len() + generated`.
    pub generated: usize,
    /// The answer's own pages, `generated / PAGE_TOKENS + 1` of them.
    pub pages: &'a [u32],
    /// The row ends when it has generated this many tokens, or a stop id.
    pub limit: usize,
    /// Token number `n` of the answer is sampled with `random::draw(seed, n)`.
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Sampling<'a> {
    /// 0 is greedy, with log-probs at temperature 1.
    pub temperature: f32,
    pub stop_ids: &'a [u32],
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampled {
    pub token: u32,
    pub logprob: f32,
}

#[derive(Clone, Debug, Default)]
pub struct Burst {
    /// For each row, up to `PAGE_TOKENS` new tokens. A stop id is included, and is the last.
    pub rows: Vec<Vec<Sampled>>,
    pub graph_replays: usize,
    pub eager_steps: usize,
}

/// KV pages share memory with the learner: any `Learner` call voids them, and any `Engine` call voids gradients.
pub trait Engine {
    fn capacity(&self) -> Capacity;

    /// Fills the prefixes' pages. None is empty.
    fn prefill(&mut self, prefixes: &[Prefix<'_>]) -> Result<()>;

    /// Runs `PAGE_TOKENS` decode steps, or fewer if every row's limit comes first.
    fn decode(&mut self, rows: &[Row<'_>], sampling: Sampling<'_>) -> Result<Burst>;
}

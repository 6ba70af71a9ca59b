//! Runs the turns of many conversations, and keeps each one's KV cache for its next.
//!
//! A conversation that waits for a tool holds pages for as long as it likes, so none can be promised in advance.
//! Instead the oldest turn goes first, and pre-empts younger conversations, whose caches are recomputed later. The
//! oldest thus always runs, and no pool that holds one sequence can deadlock. Nothing here looks at a clock.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::caches::{Caches, Prefix};
use super::{Decoding, StopStrings};
use crate::backend::draft::Text;
use crate::backend::{Append, BURST_STEPS, Capacity, Engine, Row, Sampling};
use crate::model::Tokenizer;
use crate::sequence::Sequence;

/// A turn that needs a prefill leaves so many pages for each older one to grow into, or it would be pre-empted at once.
const HEADROOM_PAGES: usize = 2;

/// A reply to sample.
#[derive(Clone, Debug)]
pub struct Turn {
    /// All tokens before the reply. There is at least one.
    pub context: Vec<u32>,
    /// So many of them are the conversation's first prompt, which others may have too.
    pub prompt_tokens: usize,
    /// At least 1.
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub seed: u64,
    pub stop_strings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SampledTurn {
    /// With the stop id, or the token that completed a stop string.
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    /// It reached `max_tokens` without stopping.
    pub truncated: bool,
}

impl SampledTurn {
    pub fn push_to(&self, sequence: &mut Sequence) {
        self.tokens.iter().zip(&self.logprobs).for_each(|(&token, &logprob)| sequence.push_sampled(token, logprob));
    }
}

struct Running {
    /// Its context grows by each sampled token.
    turn: Turn,
    /// One for each sampled token.
    logprobs: Vec<f32>,
    /// So many sampled tokens are known to complete no stop string.
    checked: usize,
    stopped: bool,
}

/// An owner is a conversation's number. A lower one is older.
pub struct TurnScheduler<'a> {
    engine: &'a mut dyn Engine,
    capacity: Capacity,
    tokenizer: &'a Tokenizer,
    stop_ids: &'a [u32],
    caches: Caches,
    turns: BTreeMap<usize, Running>,
    /// The turns that ran in the last burst, and did not end in it.
    pub unfinished_rows: usize,
    /// The last burst had no rows left for some turns.
    pub was_full: bool,
    pub sampled_tokens: usize,
    pub decoding: Decoding,
}

impl<'a> TurnScheduler<'a> {
    pub fn new(engine: &'a mut dyn Engine, tokenizer: &'a Tokenizer, stop_ids: &'a [u32]) -> Self {
        let capacity = engine.capacity();
        Self {
            engine,
            capacity,
            tokenizer,
            stop_ids,
            caches: Caches::new(capacity),
            turns: BTreeMap::new(),
            unfinished_rows: 0,
            was_full: false,
            sampled_tokens: 0,
            decoding: Decoding::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.turns.is_empty()
    }

    /// An owner has one turn at a time. Its cache is reused as far as it agrees with the turn's context.
    pub fn submit(&mut self, owner: usize, turn: Turn) {
        let running = Running { turn, logprobs: Vec::new(), checked: 0, stopped: false };
        self.caches.rewind(owner, running.cacheable());
        self.turns.insert(owner, running);
    }

    /// Drops the owner's cache, and any turn.
    pub fn forget(&mut self, owner: usize) {
        self.turns.remove(&owner);
        self.caches.release(owner);
    }

    /// What the owner's turn has sampled so far.
    pub fn reply(&self, owner: usize) -> &[u32] {
        self.turns.get(&owner).map_or(&[], Running::reply)
    }

    /// Runs one burst, and returns the turns that ended in it, with their owners.
    pub fn advance(&mut self) -> Result<Vec<(usize, SampledTurn)>> {
        let (owners, new_prefixes) = self.choose_rows()?;
        self.was_full = owners.len() == self.capacity.batch && self.turns.len() > owners.len();
        self.prefill(&owners, &new_prefixes)?;
        self.decode(&owners)?;
        self.turns.par_iter_mut().try_for_each(|(_, running)| running.cut_at_stop_string(self.tokenizer))?;
        let ended = self.turns.extract_if(.., |_, running| running.stopped || running.steps() == 0);
        let ended: Vec<_> = ended.map(|(owner, running)| (owner, running.into_sampled())).collect();
        self.unfinished_rows = owners.len() - ended.len();
        Ok(ended)
    }

    /// The oldest turns, as far as each finds pages and slots for a burst.
    fn choose_rows(&mut self) -> Result<(Vec<usize>, Vec<Rc<Prefix>>)> {
        let (mut owners, mut new_prefixes) = (Vec::new(), Vec::new());
        for (&owner, running) in self.turns.iter().take(self.capacity.batch) {
            let prefix = running.prefix();
            let cacheable = running.cacheable().len();
            let tokens = cacheable + running.steps();
            let is_cached = self.caches.cached_tokens(owner) == Some(cacheable);
            let headroom = if is_cached { 0 } else { HEADROOM_PAGES * owners.len() };
            while !self.caches.has_room(owner, prefix, tokens, headroom) {
                self.decoding.queued = true;
                let mut victim = self.caches.youngest(owner + 1..);
                if victim.is_none() && owners.is_empty() {
                    // Older conversations that are between turns lose their pages only if nothing else could run.
                    victim = self.caches.youngest(..owner);
                }
                let Some(victim) = victim else {
                    let pages = self.capacity.pages;
                    ensure!(!owners.is_empty(), "{pages} KV pages cannot hold a sequence of {tokens} tokens");
                    return Ok((owners, new_prefixes));
                };
                self.caches.release(victim);
            }
            new_prefixes.extend(self.caches.reserve(owner, prefix, tokens));
            owners.push(owner);
        }
        Ok((owners, new_prefixes))
    }

    fn prefill(&mut self, owners: &[usize], new_prefixes: &[Rc<Prefix>]) -> Result<()> {
        append_in_chunks(self.engine, new_prefixes.iter().map(|prefix| prefix.prefill()))?;
        let uncached = owners.iter().map(|owner| {
            let cache = self.caches.view(*owner);
            Append { cache, tokens: &self.turns[owner].cacheable()[cache.tokens()..] }
        });
        append_in_chunks(self.engine, uncached)?;
        owners.iter().for_each(|owner| self.caches.record(*owner, self.turns[owner].cacheable()));
        Ok(())
    }

    fn decode(&mut self, owners: &[usize]) -> Result<()> {
        let row = |owner: &usize| {
            let running = &self.turns[owner];
            let (prompt, own) = running.turn.context.split_at(running.turn.prompt_tokens);
            Row {
                cache: self.caches.view(*owner),
                token: running.turn.context[running.cacheable().len()],
                steps: running.steps(),
                sampling: running.turn.sampling,
                seed: running.turn.seed,
                sampled: running.logprobs.len(),
                text: self.capacity.drafts.then_some(Text { prompt, own, finished: &[] }),
                forced: &[],
            }
        };
        let burst = self.engine.decode(&owners.iter().map(row).collect::<Vec<_>>(), self.stop_ids)?;
        self.decoding.count(&burst);
        ensure!(burst.rows.len() == owners.len(), "the engine decoded {} of {} rows", burst.rows.len(), owners.len());
        for (owner, sampled) in owners.iter().zip(burst.rows) {
            let running = self.turns.get_mut(owner).expect("it was chosen from them");
            running.stopped = sampled.last().is_some_and(|step| self.stop_ids.contains(&step.token));
            let due = if self.capacity.drafts { 1 } else { running.steps() };
            ensure!(running.stopped || sampled.len() >= due, "the engine ended a reply for no reason");
            running.turn.context.extend(sampled.iter().map(|step| step.token));
            running.logprobs.extend(sampled.iter().map(|step| step.logprob));
            self.caches.record(*owner, running.cacheable());
            self.sampled_tokens += sampled.len();
        }
        Ok(())
    }
}

/// Fills each call, so that a long span is spread over several.
fn append_in_chunks<'a>(engine: &mut dyn Engine, appends: impl Iterator<Item = Append<'a>>) -> Result<()> {
    let most = engine.capacity().append_tokens;
    let mut call = Vec::new();
    let mut room = most;
    for Append { mut cache, mut tokens } in appends {
        while !tokens.is_empty() {
            let (now, later) = tokens.split_at(tokens.len().min(room));
            call.push(Append { cache, tokens: now });
            cache = cache.advanced(now.len());
            tokens = later;
            room -= now.len();
            if room == 0 {
                engine.append(&call)?;
                call.clear();
                room = most;
            }
        }
    }
    if call.is_empty() { Ok(()) } else { engine.append(&call) }
}

impl Running {
    /// The prompt without its last token, which each conversation feeds itself.
    fn prefix(&self) -> &[u32] {
        &self.turn.context[..self.turn.prompt_tokens - 1]
    }

    /// All tokens but the newest, which the next decode step feeds.
    fn cacheable(&self) -> &[u32] {
        &self.turn.context[..self.turn.context.len() - 1]
    }

    fn reply(&self) -> &[u32] {
        &self.turn.context[self.turn.context.len() - self.logprobs.len()..]
    }

    fn steps(&self) -> usize {
        (self.turn.max_tokens - self.logprobs.len()).min(BURST_STEPS)
    }

    fn cut_at_stop_string(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        if self.checked == self.logprobs.len() {
            return Ok(());
        }
        let Some(strings) = StopStrings::new(tokenizer, &self.turn.stop_strings) else { return Ok(()) };
        if let Some(end) = strings.end(self.reply(), self.checked)? {
            self.turn.context.truncate(self.turn.context.len() - self.logprobs.len() + end);
            self.logprobs.truncate(end);
            self.stopped = true;
        }
        self.checked = self.logprobs.len();
        Ok(())
    }

    fn into_sampled(self) -> SampledTurn {
        SampledTurn { tokens: self.reply().to_vec(), logprobs: self.logprobs, truncated: !self.stopped }
    }
}

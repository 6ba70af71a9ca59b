//! Decides which answers decode when, and which KV pages they hold. It knows no device.

mod caches;
mod pages;
mod scheduler;
mod slots;
mod stop;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod turn_tests;
mod turns;

use std::ops::AddAssign;
use std::time::Duration;

use anyhow::Result;

use crate::agent::Episode;
use crate::backend::{Burst, Engine, Sampling};
use crate::sequence::Sequence;
pub use scheduler::Scheduler;
pub use stop::StopStrings;
pub use turns::{SampledTurn, Turn, TurnScheduler};

/// One prompt, and an answer to it for each seed.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    pub prompt: &'a [u32],
    pub seeds: Vec<u64>,
    /// For benchmarks, one for each seed.
    pub scripts: Option<&'a [Script]>,
}

/// What an answer will be. The scheduler and the drafter work without knowing, as they must in a real run.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub length: usize,
    /// They replace the sampled ones, as far as they go.
    pub tokens: Vec<u32>,
}

#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub stop_ids: &'a [u32],
    pub stop_text: Option<StopStrings<'a>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// With the stop id, or the token that completed a stop string.
    pub sequence: Sequence,
    /// It reached `max_tokens` without stopping.
    pub truncated: bool,
    /// Set if an agent played it. `sequence` is then only its last reply.
    pub episode: Option<Box<Episode>>,
}

impl Answer {
    /// What is trained, each with the prompt that it continues. `prompt` is the problem's.
    pub fn sequences<'a>(&'a self, prompt: &'a [u32]) -> impl Iterator<Item = (&'a [u32], &'a Sequence)> {
        let transcripts = self.episode.iter().flat_map(|episode| &episode.transcripts);
        let plain = self.episode.is_none().then_some((prompt, &self.sequence));
        transcripts.map(|transcript| (&transcript.prompt[..], &transcript.sequence)).chain(plain)
    }

    /// The sampled tokens of all its sequences.
    pub fn sampled_ids(&self) -> impl Iterator<Item = u32> {
        let sequences = self.sequences(&[]).map(|(_, sequence)| sequence);
        sequences.flat_map(|sequence| sequence.sampled.iter().flat_map(|span| &sequence.tokens[span.clone()])).copied()
    }
}

/// All answers to one request, in the order of its seeds.
#[derive(Debug)]
pub struct Finished {
    pub request: usize,
    pub answers: Vec<Answer>,
}

#[derive(Clone, Debug, Default)]
pub struct Rollout {
    /// In the order of requests and seeds.
    pub groups: Vec<Vec<Answer>>,
    pub decoding: Decoding,
}

/// How the engine was used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decoding {
    pub graph_replays: usize,
    pub eager_steps: usize,
    pub tokens: usize,
    pub accepted_drafts: usize,
    /// Some answers had to wait for KV pages or state slots, so a larger pool would have been quicker.
    pub queued: bool,
    /// How long the engine stood still for an agent.
    pub agent_wait: Duration,
}

impl Decoding {
    fn count(&mut self, burst: &Burst) {
        self.graph_replays += burst.graph_replays;
        self.eager_steps += burst.eager_steps;
        self.tokens += burst.rows.iter().map(Vec::len).sum::<usize>();
        self.accepted_drafts += burst.accepted_drafts;
    }

    /// What an answer gains, on average, from a pass that it runs in.
    pub fn tokens_per_pass(&self) -> f64 {
        self.tokens.max(1) as f64 / (self.tokens - self.accepted_drafts).max(1) as f64
    }
}

impl AddAssign for Decoding {
    fn add_assign(&mut self, other: Self) {
        self.graph_replays += other.graph_replays;
        self.eager_steps += other.eager_steps;
        self.tokens += other.tokens;
        self.accepted_drafts += other.accepted_drafts;
        self.queued |= other.queued;
        self.agent_wait += other.agent_wait;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub finished: usize,
    pub answers: usize,
    /// Generated so far.
    pub tokens: usize,
}

/// Answers every request. `watch` is called after each burst, and an error from it cancels the rollout.
pub fn generate(
    engine: &mut dyn Engine,
    requests: &[Request<'_>],
    options: &Options<'_>,
    watch: &mut dyn FnMut(Progress) -> Result<()>,
) -> Result<Rollout> {
    generate_each(engine, requests, options, watch, &mut |_| Ok(()))
}

/// As `generate`, and shows each group to `on_finished` in the burst that finishes it.
pub fn generate_each(
    engine: &mut dyn Engine,
    requests: &[Request<'_>],
    options: &Options<'_>,
    watch: &mut dyn FnMut(Progress) -> Result<()>,
    on_finished: &mut dyn FnMut(&Finished) -> Result<()>,
) -> Result<Rollout> {
    let mut scheduler = Scheduler::new(engine, requests, options)?;
    let mut groups = vec![Vec::new(); requests.len()];
    while !scheduler.is_done() {
        for finished in scheduler.advance()? {
            on_finished(&finished)?;
            groups[finished.request] = finished.answers;
        }
        watch(scheduler.progress)?;
    }
    Ok(Rollout { groups, decoding: scheduler.decoding })
}

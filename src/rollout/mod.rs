//! Decides which answers decode when, and which KV pages they hold. It knows no device.

mod pages;
mod scheduler;
mod stop;
#[cfg(test)]
mod tests;

use std::ops::AddAssign;

use anyhow::Result;

use crate::backend::{Engine, Sampling};
use crate::sequence::Sequence;
pub use scheduler::Scheduler;
pub use stop::StopStrings;

/// One prompt, and an answer to it for each seed.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    pub prompt: &'a [u32],
    pub seeds: Vec<u64>,
    /// For benchmarks: where each answer ends. The scheduler plans without knowing, as it must in a real run.
    pub forced_lengths: Option<&'a [usize]>,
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
    /// Some answers had to wait for KV pages, so a larger pool would have been quicker.
    pub queued: bool,
}

impl AddAssign for Decoding {
    fn add_assign(&mut self, other: Self) {
        self.graph_replays += other.graph_replays;
        self.eager_steps += other.eager_steps;
        self.queued |= other.queued;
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

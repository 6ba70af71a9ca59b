//! Decides which answers decode when, and which KV pages they hold. It knows no device.

mod pages;
mod scheduler;
mod stop;
#[cfg(test)]
mod tests;

use anyhow::Result;

use crate::backend::Engine;
use scheduler::Scheduler;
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
    /// 0 is greedy.
    pub temperature: f32,
    pub stop_ids: &'a [u32],
    pub stop_text: Option<StopStrings<'a>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// With the stop id, or the token that completed a stop string.
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    /// It reached `max_tokens` without stopping.
    pub truncated: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Rollout {
    /// In the order of requests and seeds.
    pub groups: Vec<Vec<Answer>>,
    pub graph_replays: usize,
    pub eager_steps: usize,
    /// Some answers had to wait for KV pages, so a larger pool would have been quicker.
    pub queued: bool,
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
    let mut scheduler = Scheduler::new(engine.capacity(), requests, options)?;
    while !scheduler.is_done() {
        scheduler.admit(engine)?;
        scheduler.decode(engine)?;
        watch(scheduler.progress)?;
    }
    Ok(scheduler.rollout)
}

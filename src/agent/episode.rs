//! A finished episode, and what a step's episodes add to its metrics.

use anyhow::{Result, bail};
use serde::Serialize;

use crate::model::Message;
use crate::reward::Score;
use crate::sequence::Transcript;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    /// What is trained: one for each history that the agent built. None if it never called the model.
    pub transcripts: Vec<Transcript>,
    /// The first one's prompt as text, with the tools.
    pub prompt: Option<String>,
    /// The last request's messages, and its reply.
    pub messages: Vec<Message>,
    /// So many of them count as the prompt.
    pub prompt_messages: usize,
    /// The agent's own reward.
    pub score: Score,
    /// Why it did not come to its end.
    pub failure: Option<String>,
    pub turns: usize,
    /// This and `tool_errors` include the calls that could not be parsed.
    pub tool_calls: usize,
    pub tool_errors: usize,
}

impl Episode {
    /// Whether it ran to its end and called the model. Any other's rewards say nothing of the model, so it is left out
    /// of its group.
    pub fn counts(&self) -> bool {
        self.failure.is_none() && !self.transcripts.is_empty()
    }

    pub fn to_log(&self, with_sequences: bool) -> LoggedEpisode<'_> {
        let sequences = with_sequences.then_some(&self.transcripts[..]);
        LoggedEpisode { messages: &self.messages, error: self.failure.as_deref(), sequences }
    }
}

/// What an episode adds to its line of `samples.jsonl`.
#[derive(Serialize)]
pub struct LoggedEpisode<'a> {
    messages: &'a [Message],
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sequences: Option<&'a [Transcript]>,
}

#[derive(Clone, Debug, Serialize)]
pub struct EpisodeMetrics {
    turns: f64,
    tool_calls: f64,
    /// A share of the calls.
    tool_errors: f64,
    episodes_failed: usize,
}

impl EpisodeMetrics {
    /// `None` if there are no episodes.
    pub fn of<'a>(episodes: impl Iterator<Item = &'a Episode>) -> Option<Self> {
        let episodes: Vec<_> = episodes.collect();
        if episodes.is_empty() {
            return None;
        }
        let sum = |count: fn(&Episode) -> usize| episodes.iter().map(|episode| count(episode)).sum::<usize>();
        let tool_calls = sum(|episode| episode.tool_calls);
        Some(Self {
            turns: sum(|episode| episode.turns) as f64 / episodes.len() as f64,
            tool_calls: tool_calls as f64 / episodes.len() as f64,
            tool_errors: sum(|episode| episode.tool_errors) as f64 / tool_calls.max(1) as f64,
            episodes_failed: episodes.iter().filter(|episode| episode.failure.is_some()).count(),
        })
    }
}

/// Fails, with the first one's cause, if there are episodes and all of them failed.
pub fn ensure_one_succeeded<'a>(episodes: impl Iterator<Item = &'a Episode>) -> Result<()> {
    let mut failures = Vec::new();
    for episode in episodes {
        let Some(failure) = &episode.failure else { return Ok(()) };
        failures.push(failure);
    }
    match failures.first() {
        Some(first) => bail!("all {} episodes failed; the first, {first}", failures.len()),
        None => Ok(()),
    }
}

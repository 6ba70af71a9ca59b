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
    /// With those that could not be parsed.
    pub tool_calls: usize,
    pub tool_errors: usize,
}

impl Episode {
    /// Otherwise its rewards say nothing of the model, and it is left out of its group.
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
        let sum = |count: fn(&Episode) -> usize| episodes.iter().map(|episode| count(episode)).sum::<usize>();
        let (calls, all) = (sum(|episode| episode.tool_calls), episodes.len() as f64);
        (!episodes.is_empty()).then(|| Self {
            turns: sum(|episode| episode.turns) as f64 / all,
            tool_calls: calls as f64 / all,
            tool_errors: sum(|episode| episode.tool_errors) as f64 / calls.max(1) as f64,
            episodes_failed: sum(|episode| episode.failure.is_some().into()),
        })
    }
}

/// Fails, with the first one's cause, if there are episodes and all of them failed.
pub fn ensure_one_succeeded<'a>(episodes: impl Iterator<Item = &'a Episode>) -> Result<()> {
    let failures: Option<Vec<&str>> = episodes.map(|episode| episode.failure.as_deref()).collect();
    match failures.as_deref() {
        Some(all @ [first, ..]) => bail!("all {} episodes failed; the first, {first}", all.len()),
        _ => Ok(()),
    }
}

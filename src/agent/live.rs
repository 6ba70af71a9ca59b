//! One episode while it is played.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Episode;
use super::protocol::Ending;
use crate::backend::Sampling;
use crate::conversation::{Conversation, Dialect};
use crate::endpoint::{ApiError, Call, Pending, Refused, Rules};
use crate::random;
use crate::reward::Score;
use crate::rollout::{Answer, SampledTurn, Turn};
use crate::sequence::Sequence;

/// Among an agent's numbers, this one counts the calls that its tools failed on.
const TOOL_ERRORS: &str = "tool_errors";

pub struct Live {
    pub ticket: u64,
    pub key: String,
    seed: u64,
    conversation: Conversation,
    /// The request that is being answered. Others wait their turn.
    pending: Option<Pending>,
    queued: VecDeque<Call>,
    pub ending: Option<Ending>,
    /// Replies that were started, whether or not the agent used them.
    replies: usize,
    /// The number of bursts that had run when the agent was last answered.
    pub answered_at: u64,
    /// What was left of `agent.timeout_s` at `clock_started`.
    time_left: Duration,
    /// When the agent was last answered. Its clock runs only while the next move is its own.
    clock_started: Instant,
    /// A request was refused for `max_turns` or `max_context`.
    hit_limit: bool,
    /// The newest reply ran into `rollout.max_tokens` or `max_context`.
    was_cut: bool,
}

impl Live {
    pub fn new(ticket: u64, key: String, seed: u64, timeout: Duration, bursts: u64) -> Self {
        Self {
            ticket,
            key,
            seed,
            conversation: Conversation::default(),
            pending: None,
            queued: VecDeque::new(),
            ending: None,
            replies: 0,
            answered_at: bursts,
            time_left: timeout,
            clock_started: Instant::now(),
            hit_limit: false,
            was_cut: false,
        }
    }

    pub fn is_between_turns(&self) -> bool {
        self.pending.is_none()
    }

    /// The next move is the agent's.
    pub fn is_silent(&self) -> bool {
        self.pending.is_none() && self.queued.is_empty() && self.ending.is_none()
    }

    pub fn has_called(&self) -> bool {
        self.replies > 0 || !self.queued.is_empty()
    }

    /// Only silence counts, or one episode that hangs would use up the time of those that are held back for it.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.is_silent() && now.saturating_duration_since(self.clock_started) > self.time_left
    }

    pub fn receive(&mut self, call: Call) {
        if self.is_silent() {
            let taken = call.arrived.saturating_duration_since(self.clock_started);
            self.time_left = self.time_left.saturating_sub(taken);
        }
        self.queued.push_back(call);
    }

    /// Takes up the oldest request. `None` if there is none, or it was refused.
    pub fn start_turn(&mut self, rules: &Rules<'_>, max_turns: usize, sampling: Sampling, bursts: u64) -> Option<Turn> {
        let call = self.queued.pop_front()?;
        let started = if self.replies == max_turns {
            call.responder.refuse(ApiError::too_long(format!("the episode has had its agent.max_turns = {max_turns}")));
            Err(Refused::TooLong)
        } else {
            Pending::start(call, &self.conversation, rules, sampling, random::draw(self.seed, self.replies as u64))
        };
        match started {
            Ok((pending, turn)) => {
                self.pending = Some(pending);
                self.replies += 1;
                Some(turn)
            }
            Err(refused) => {
                self.hit_limit |= matches!(refused, Refused::TooLong);
                self.mark_answered(bursts);
                None
            }
        }
    }

    pub fn end_turn(&mut self, dialect: &Dialect<'_>, sampled: SampledTurn, bursts: u64) -> Result<()> {
        let pending = self.pending.take().expect("a turn ends after it starts");
        self.mark_answered(bursts);
        // A reply that never reached the agent had no part in its reward.
        if !pending.has_hung_up() && self.ending.is_none() {
            self.was_cut = sampled.truncated && !pending.limits_itself;
            self.conversation.push(pending.finish(dialect, sampled)?);
        }
        Ok(())
    }

    fn mark_answered(&mut self, bursts: u64) {
        self.answered_at = bursts;
        self.clock_started = Instant::now();
    }

    /// Its `sequence` is the last reply, which is what most rewards read.
    pub fn into_answer(self, dialect: &Dialect<'_>) -> Answer {
        self.queued.into_iter().for_each(|call| call.responder.refuse(ApiError::wrong_key()));
        let (mut score, failure) = match self.ending.expect("it has ended") {
            Ok(score) => (score, None),
            Err(cause) => (Score::default(), Some(cause)),
        };
        let turns: Vec<_> = self.conversation.used().collect();
        let messages = self.conversation.messages();
        let unparsed: usize = turns.iter().map(|turn| turn.reply.faults.len()).sum();
        let parsed: usize = turns.iter().map(|turn| turn.reply.message.tool_calls.len()).sum();
        let failed = (score.numbers.remove(TOOL_ERRORS).unwrap_or_default() as usize).min(parsed);
        let transcripts = self.conversation.transcripts();
        let episode = Episode {
            prompt: transcripts
                .first()
                .and_then(|first| dialect.tokenizer.decode_with_special_tokens(&first.prompt).ok()),
            transcripts,
            prompt_messages: turns.first().map_or(0, |first| first.prompt.message_count().min(messages.len() - 1)),
            messages,
            score,
            failure,
            turns: turns.len(),
            tool_calls: parsed + unparsed,
            tool_errors: failed + unparsed,
        };
        let mut sequence = Sequence::default();
        if let Some(last) = turns.last() {
            last.sampled.push_to(&mut sequence);
        }
        Answer { sequence, truncated: self.hit_limit || self.was_cut, episode: Some(Box::new(episode)) }
    }
}

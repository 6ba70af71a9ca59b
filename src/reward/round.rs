//! The answers of one rollout, as the rewards see them.

use std::collections::BTreeMap;

use super::score::Score;
use crate::data::Problem;
use crate::model::Message;

#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub completion: String,
    /// All that followed the prompt, if it is an episode.
    pub messages: Vec<Message>,
    /// The sampled tokens, with the one that stopped it.
    pub ids: Vec<u32>,
    /// So many of those came before an episode's last reply.
    pub earlier_ids: usize,
    /// Whether it ran into `max_tokens`.
    pub truncated: bool,
    pub agents_score: Score,
}

/// A group: one problem, and every answer to it.
#[derive(Clone, Debug)]
pub struct Attempts {
    pub problem: Problem,
    pub answers: Vec<Attempt>,
}

impl Attempts {
    /// Rewards judge the whole reply, of which `data.prefill` wrote the start.
    pub(super) fn with_prefill(mut self) -> Self {
        self.answers.iter_mut().for_each(|answer| answer.completion.insert_str(0, &self.problem.prefill));
        self
    }
}

#[derive(Debug, Default)]
pub struct Round {
    /// The step that is being trained, from 1, or the one that is being evaluated.
    pub step: u64,
    pub is_evaluation: bool,
    /// Every column that some row has.
    pub columns: Vec<String>,
    /// The groups of this step's earlier rounds.
    pub earlier_groups: usize,
    /// Those that have finished so far, by their places in the rollout. All are of one size.
    pub groups: BTreeMap<usize, Attempts>,
    /// No more groups will come.
    pub is_complete: bool,
}

impl Round {
    pub fn begin(&mut self, step: u64, is_evaluation: bool) {
        *self = Self { step, is_evaluation, columns: std::mem::take(&mut self.columns), ..Self::default() };
    }

    /// Makes way for another round of the same step.
    pub fn end(&mut self) {
        self.earlier_groups += std::mem::take(&mut self.groups).len();
        self.is_complete = false;
    }

    /// How many steps the weights have been trained for.
    pub fn finished_steps(&self) -> u64 {
        if self.is_evaluation { self.step } else { self.step.saturating_sub(1) }
    }
}

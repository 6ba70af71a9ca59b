//! A warm start's step: the data's own replies take the place of collecting and weighing.

use anyhow::Result;

use super::learn::Learning;
use super::minibatch::{Minibatch, Weighted, WeightedPrompt};
use super::monitor::{Monitor, Observer};
use super::task::{ProblemSet, Task};
use super::{Metrics, State, Trainer};
use crate::data::Problem;
use crate::sequence::Transcript;

impl Trainer<'_> {
    /// As `step`, on the next `rows` problems' demonstrations. It returns those problems.
    pub fn supervised_step<'a>(
        &mut self,
        set: &ProblemSet<'a>,
        rows: usize,
        observer: &dyn Observer,
    ) -> Result<(Vec<&'a Problem>, Metrics)> {
        let Self { recipe, micro_batch_tokens, .. } = *self;
        let monitor = &Monitor::new(observer, &self.interrupt);
        let positions = self.state.prompts_drawn..self.state.prompts_drawn + rows as u64;
        let mut state = State { step: self.state.step + 1, prompts_drawn: positions.end, ..self.state };

        let problems: Vec<_> = positions.map(|position| &set.problems[set.problem_at(position)]).collect();
        let minibatch = minibatch(problems.iter().flat_map(|problem| &problem.demonstration));
        let learning = Learning { recipe, micro_batch_tokens, monitor };
        let updates = learning.learn(&mut *self.backend, &[minibatch], &mut state)?;

        self.state = state;
        let metrics = Metrics::of_updates(state.step, &updates);
        Ok((
            problems,
            Metrics { times: monitor.times(), peak_memory_bytes: self.backend.peak_memory_bytes(), ..metrics },
        ))
    }
}

/// Every assistant token counts the same.
fn minibatch<'a>(transcripts: impl Iterator<Item = &'a Transcript> + Clone) -> Minibatch<'a> {
    let tokens = transcripts.clone().map(|transcript| transcript.sequence.sampled_tokens()).sum();
    let weighted = |Transcript { prompt, sequence }: &'a Transcript| {
        let advantages = vec![1.0; sequence.sampled_tokens()];
        WeightedPrompt { prompt, sequences: vec![Weighted { sequence, advantages, divisor: tokens as f64 }] }
    };
    Minibatch { prompts: transcripts.map(weighted).collect(), tokens, is_sound: true }
}

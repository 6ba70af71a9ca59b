//! The algorithm. Nothing here knows the device, or the run folder.

mod batch;
mod evaluate;
mod loss;
mod metrics;
mod optimizer;
mod pack;
mod task;
mod trace;
mod update;

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use batch::{Batch, Group, Sample};
pub use evaluate::{Evaluation, evaluate};
pub use metrics::{Metrics, Times, timed};
pub use optimizer::start_adapter;
pub use task::{ProblemSet, RewardFailed};
pub use trace::Trace;

use crate::backend::Backend;
use crate::interrupt::Interrupt;
use crate::progress::Progress;
use crate::random;
use crate::recipe::Recipe;
use optimizer::LossScale;
use task::{Draw, Task};

/// With the weights and Adam's moments, all that the next step depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Whole steps so far.
    pub step: u64,
    pub prompts_drawn: u64,
    /// Adam updates that were applied.
    pub updates: u64,
    /// The newest updates whose gradient was not finite.
    pub skipped_in_a_row: u32,
    pub loss_scale: LossScale,
}

pub struct Trainer<'r> {
    pub recipe: &'r Recipe,
    pub backend: Box<dyn Backend>,
    pub micro_batch_tokens: usize,
    pub interrupt: Interrupt,
    pub state: State,
}

impl Trainer<'_> {
    /// After a signal or a failed reward, the weights and `self.state` are still those of the last whole step.
    pub fn step(&mut self, task: &mut dyn Task, progress: &Progress) -> Result<(Batch, Metrics)> {
        let (recipe, start, mut times) = (self.recipe, Instant::now(), Times::default());
        let mut state = State { step: self.state.step + 1, ..self.state };

        let mut batch = Batch::default();
        for round in 0..=recipe.rollout.refill {
            let missing = recipe.rollout.prompts - batch.groups.iter().filter(|group| group.has_signal()).count();
            if missing == 0 {
                break;
            }
            let draws = self.draw_prompts(task, missing, &mut state);
            let rollout = timed(&mut times.rollout, || {
                task.roll_out(&mut *self.backend, &draws, &mut progress.watch("rollout", &self.interrupt))
            })?;
            batch.count_decoding(&rollout);
            progress.begin("reward");
            let groups = timed(&mut times.reward, || task.score(&draws, rollout.groups))?;
            if round == 0 { batch.groups = groups } else { batch.refill(groups) }
        }
        batch.assign_advantages(recipe.loss.scale());

        progress.begin("log-probs");
        let mut updates = Vec::new();
        for part in self.prepare(&batch.groups, &mut times)? {
            updates.push(self.update(&part, &mut state, &mut times, progress)?);
            timed(&mut times.update_weights, || self.backend.update_weights())?;
        }
        self.state = state;

        let metrics = Metrics::new(state.step, &batch, &task.reward_names(), &updates);
        times.step = start.elapsed().as_secs_f64();
        Ok((batch, Metrics { times, peak_memory_bytes: self.backend.peak_memory_bytes(), ..metrics }))
    }

    /// The next prompts of the run. Each answer's randomness follows from the seed and its prompt's place in the run.
    fn draw_prompts(&self, task: &dyn Task, count: usize, state: &mut State) -> Vec<Draw> {
        let positions = state.prompts_drawn..state.prompts_drawn + count as u64;
        state.prompts_drawn = positions.end;
        let draw = |position| {
            let group_seed = random::draw(Stream::Answers.seed(self.recipe.seed), position);
            let seeds = (0..self.recipe.rollout.answers as u64).map(|answer| random::draw(group_seed, answer));
            Draw { problem: task.problem_at(position), seeds: seeds.collect() }
        };
        positions.map(draw).collect()
    }
}

/// The independent uses of a recipe's seed.
#[derive(Clone, Copy)]
enum Stream {
    Order,
    Answers,
    Adapter,
    TracePrompts,
}

impl Stream {
    fn seed(self, recipe_seed: u64) -> u64 {
        random::draw(recipe_seed, self as u64)
    }
}

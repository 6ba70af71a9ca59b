//! The algorithm: collect, weigh, learn. Nothing here knows the device, or the run folder.

mod batch;
mod collect;
mod evaluate;
mod learn;
mod loss;
mod metrics;
mod minibatch;
mod monitor;
mod optimizer;
mod pack;
mod state;
mod statistics;
mod supervised;
mod task;
mod trace;
mod weigh;

use anyhow::Result;

pub use batch::Batch;
pub use evaluate::{Evaluation, Graded, accuracy_reward, evaluate};
pub use metrics::{Metrics, RolloutMetrics};
pub use monitor::{Observer, timed};
pub use optimizer::start_adapter;
pub use state::State;
pub use task::{ProblemSet, RewardFailed};
pub use trace::Trace;

use crate::backend::Backend;
use crate::interrupt::Interrupt;
use crate::recipe::Recipe;
use collect::collect;
use learn::Learning;
use monitor::Monitor;
use task::Task;
use weigh::weigh;

pub struct Trainer<'r> {
    pub recipe: &'r Recipe,
    pub backend: Box<dyn Backend>,
    pub micro_batch_tokens: usize,
    pub interrupt: Interrupt,
    pub state: State,
}

impl Trainer<'_> {
    /// After a signal or a failed reward, the weights and `self.state` are still those of the last whole step.
    pub fn step(&mut self, task: &mut dyn Task, observer: &dyn Observer) -> Result<(Batch, Metrics)> {
        let Self { recipe, micro_batch_tokens, .. } = *self;
        let monitor = &Monitor::new(observer, &self.interrupt);
        let mut state = State { step: self.state.step + 1, ..self.state };

        let mut batch = collect(&mut *self.backend.engine(), task, recipe, &mut state, monitor)?;
        let minibatches = weigh(&mut batch.groups, recipe);
        let learning = Learning { recipe, micro_batch_tokens, monitor };
        let updates = learning.learn(&mut *self.backend, &minibatches, &mut state)?;

        self.state = state;
        let metrics = Metrics::new(state.step, &batch, &task.reward_names(), &updates);
        Ok((batch, Metrics { times: monitor.times(), peak_memory_bytes: self.backend.peak_memory_bytes(), ..metrics }))
    }
}

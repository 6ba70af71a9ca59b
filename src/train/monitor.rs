//! A step's clock, its progress and its check for signals, kept apart so that the step reads as the algorithm.

use std::cell::Cell;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::interrupt::Interrupt;
use crate::rollout;

/// Whoever shows a step's progress.
pub trait Observer {
    fn begin(&self, stage: &'static str);

    /// The stage is at `done` of `total`, and has handled `tokens`.
    fn advance(&self, tokens: usize, done: usize, total: usize);
}

#[derive(Clone, Copy)]
pub enum Stage {
    Rollout,
    Reward,
    LogProbs,
    Gradient,
    Optimizer,
    UpdateWeights,
}

pub struct Monitor<'a> {
    pub observer: &'a dyn Observer,
    pub interrupt: &'a Interrupt,
    start: Instant,
    times: Cell<Times>,
}

impl<'a> Monitor<'a> {
    pub fn new(observer: &'a dyn Observer, interrupt: &'a Interrupt) -> Self {
        Self { observer, interrupt, start: Instant::now(), times: Cell::default() }
    }

    /// Shows the stage, and times it.
    pub fn run<T>(&self, stage: Stage, work: impl FnOnce() -> T) -> T {
        self.observer.begin(self.times.get().stages()[stage as usize].0);
        self.time(stage, work)
    }

    /// For stages that alternate too quickly to be shown.
    pub fn time<T>(&self, stage: Stage, work: impl FnOnce() -> T) -> T {
        let mut times = self.times.get();
        let result = timed(times.of(stage), work);
        self.times.set(times);
        result
    }

    /// After each burst, where a signal can cancel the rollout.
    pub fn decoded(&self, progress: rollout::Progress) -> Result<()> {
        self.observer.advance(progress.tokens, progress.finished, progress.answers);
        self.interrupt.check()
    }

    pub fn times(&self) -> Times {
        Times { step: self.start.elapsed().as_secs_f64(), ..self.times.get() }
    }
}

/// Seconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Times {
    #[serde(rename = "rollout_time_s")]
    pub rollout: f64,
    #[serde(rename = "reward_time_s")]
    pub reward: f64,
    #[serde(rename = "log_probs_time_s")]
    pub log_probs: f64,
    #[serde(rename = "gradient_time_s")]
    pub gradient: f64,
    #[serde(rename = "optimizer_time_s")]
    pub optimizer: f64,
    #[serde(rename = "update_weights_time_s")]
    pub update_weights: f64,
    #[serde(rename = "step_time_s")]
    pub step: f64,
    #[serde(rename = "eval_time_s")]
    pub eval: Option<f64>,
    #[serde(rename = "checkpoint_time_s")]
    pub checkpoint: Option<f64>,
}

impl Times {
    fn of(&mut self, stage: Stage) -> &mut f64 {
        match stage {
            Stage::Rollout => &mut self.rollout,
            Stage::Reward => &mut self.reward,
            Stage::LogProbs => &mut self.log_probs,
            Stage::Gradient => &mut self.gradient,
            Stage::Optimizer => &mut self.optimizer,
            Stage::UpdateWeights => &mut self.update_weights,
        }
    }

    /// In the order of `Stage`, by the names that people read.
    pub fn stages(&self) -> [(&'static str, f64); 6] {
        [
            ("rollout", self.rollout),
            ("reward", self.reward),
            ("log-probs", self.log_probs),
            ("gradient", self.gradient),
            ("optimizer", self.optimizer),
            ("weights", self.update_weights),
        ]
    }

    /// Evaluation and checkpoints, where they ran.
    pub fn extras(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        [("eval", self.eval), ("checkpoint", self.checkpoint)]
            .into_iter()
            .filter_map(|(name, time)| Some((name, time?)))
    }
}

/// Runs `work`, and adds its seconds to `total`.
pub fn timed<T>(total: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed().as_secs_f64();
    result
}

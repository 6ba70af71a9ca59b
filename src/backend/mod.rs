//! The only part of the program that knows the device.

mod choose;
mod contract;
pub mod cpu;
pub mod cuda;
pub mod draft;
mod engine;
pub mod host;
mod learner;
mod packing;
pub mod self_test;
mod setup;

use std::fmt;

use anyhow::Result;
use indicatif::HumanBytes;

pub use choose::{DeviceChoice, open, open_beside};
pub use engine::{
    Append, BURST_STEPS, Burst, Capacity, Engine, KvCache, MOST_ROW_STEPS, PAGE_TOKENS, Paged, Row, Sampled, Sampling,
};
pub use learner::{AdamStep, Backward, Learner, Scorer, Scores};
pub use packing::{Packed, Segment, SharedPrompt};
pub use setup::{
    KvFormat, Lora, MemoryLimits, MemoryPlan, OptimizerPlace, Precision, Setup, TeacherSetup, Training, Workload,
};

use crate::model::WeightSource;

/// A model on a device. KV pages, activations and the gradient share one arena, so whoever uses it borrows the whole
/// back end: nothing can run between two calls that rely on its contents.
pub trait Backend {
    fn engine(&mut self) -> Box<dyn Engine + '_>;

    /// Fails if the back end was built without `Setup::training`, as the calls below do.
    fn learner(&mut self) -> Result<Box<dyn Learner + '_>>;

    /// Brings the weights that the engine and the learner read up to date, after `apply_gradient` or `write_state`.
    fn update_weights(&mut self) -> Result<()>;

    /// Loads the model of `Setup::teacher`, which the plan has left room for.
    fn load_teacher(&mut self, weights: &dyn WeightSource) -> Result<()>;

    /// As `Learner::score`, in a turn of the teacher's own.
    fn score_by_teacher(&mut self, batch: &Packed, temperature: f32) -> Result<Scores>;

    fn read_state(&mut self, part: StatePart, into: &mut [f32]) -> Result<()>;

    /// Overwrites `part` from element `offset` on.
    fn write_state(&mut self, part: StatePart, offset: usize, values: &[f32]) -> Result<()>;

    /// The most device memory held so far, where the device can tell.
    fn peak_memory_bytes(&self) -> Option<u64>;
}

/// The f32 arrays that a checkpoint holds, each laid out as `Setup::trained_layout`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    Weights,
    FirstMoment,
    SecondMoment,
}

const ONLY_EVALUATES: &str = "this back end was built for evaluation only";
const NO_TEACHER: &str = "this back end has no teacher";
const NO_REFERENCE: &str = "the starting weights were not kept";

/// A device that has been found, with nothing loaded on it yet.
pub trait Device {
    /// `cpu`, or the card's name.
    fn name(&self) -> String;

    fn is_gpu(&self) -> bool;

    /// Lines for `grpo check`: the card, and the libraries that were found.
    fn details(&self) -> Vec<String>;

    /// Fits the work into memory, or refuses it with `DoesNotFit`. Allocates nothing.
    fn plan(&self, setup: &Setup) -> Result<Planned>;

    /// Loads the weights. The back end is ready to roll out.
    fn load(&self, setup: &Setup, plan: MemoryPlan, weights: &dyn WeightSource) -> Result<Box<dyn Backend>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Planned {
    pub plan: MemoryPlan,
    /// The device memory that the plan takes, where that is known.
    pub bytes: Option<u64>,
    /// The least host memory that it needs, if the optimizer's state is there.
    pub host_bytes: Option<u64>,
}

impl fmt::Display for Planned {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MemoryPlan { micro_batch_tokens, kv_tokens, recompute, .. } = self.plan;
        let activations = if recompute { "recomputed" } else { "kept" };
        write!(formatter, "micro-batches of {micro_batch_tokens} tokens, activations {activations}, ")?;
        write!(formatter, "a KV pool of {kv_tokens} tokens")?;
        if self.plan.state_slots > 0 {
            write!(formatter, " and {} state slots", self.plan.state_slots)?;
        }
        if self.plan.unmerged {
            write!(formatter, ", the adapter unmerged")?;
        }
        if let Some(bytes) = self.bytes {
            write!(formatter, ", {} in all", HumanBytes(bytes))?;
        }
        if let Some(bytes) = self.host_bytes {
            write!(formatter, "; the optimizer's state is on the host, which needs {}", HumanBytes(bytes))?;
        }
        Ok(())
    }
}

/// A refusal for want of memory, with the numbers. `fit::plan` adds what to change.
#[derive(Debug)]
pub struct DoesNotFit {
    pub message: String,
    /// The least that `memory.gib` must allow, if the device has that much.
    pub sufficient_limit: Option<usize>,
}

impl fmt::Display for DoesNotFit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for DoesNotFit {}

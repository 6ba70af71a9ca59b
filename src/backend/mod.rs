//! The only part of the program that knows the device.

mod choose;
pub mod cpu;
pub mod cuda;
mod engine;
mod learner;
mod setup;

use anyhow::Result;

pub use choose::{open, open_beside, plan_aloud};
pub use engine::{Burst, Capacity, Engine, PAGE_TOKENS, Prefix, Row, Sampled, Sampling};
pub use learner::{AdamStep, Learner, PackedGroup, Pass, Scores, StatePart};
pub use setup::{KvFormat, Lora, MemoryLimits, MemoryPlan, Precision, Setup, Training, Workload};

use crate::model::WeightSource;

/// An engine and a learner that take turns on one device.
pub trait Backend: Engine + Learner {
    /// The most device memory held so far, where the device can tell.
    fn peak_memory_bytes(&self) -> Option<u64>;
}

/// A device that has been found, with nothing loaded on it yet.
pub trait Device {
    /// `cpu`, or the card's name.
    fn name(&self) -> String;

    fn is_gpu(&self) -> bool;

    /// Lines for `grpo check`: the card, and the libraries that were found.
    fn details(&self) -> Vec<String>;

    /// Fits the work into memory, or refuses it with the numbers. Allocates nothing.
    fn plan(&self, setup: &Setup) -> Result<Planned>;

    /// Loads the weights. The back end is ready to roll out.
    fn load(&self, setup: &Setup, plan: MemoryPlan, weights: &dyn WeightSource) -> Result<Box<dyn Backend>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Planned {
    pub plan: MemoryPlan,
    /// The device memory that the plan takes, where that is known.
    pub bytes: Option<u64>,
}

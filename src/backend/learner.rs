//! What the training step asks of a device.

use anyhow::Result;

/// A prompt with some of its answers. It packs into `prompt.len() - 1` rows, and one more for each answer token.
#[derive(Clone, Debug)]
pub struct PackedGroup<'a> {
    pub prompt: &'a [u32],
    /// None is empty.
    pub answers: Vec<&'a [u32]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// The current weights, keeping what `backward` needs.
    Train,
    /// The current weights, with the same bits as `Train`, keeping nothing.
    Score,
    /// The starting weights. Needs `Training::reference`.
    Reference,
}

/// One value for each answer token, in the order of groups, answers and tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    pub logprobs: Vec<f32>,
    pub entropies: Vec<f32>,
}

/// One AdamW update, as in PyTorch. Vectors do not decay.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// Counts applied updates from 1, for the bias correction.
    pub count: u64,
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first: clipping and the inverse of the loss scale.
    pub gradient_scale: f64,
}

/// The f32 arrays that a checkpoint holds, each laid out as `Setup::trained_layout`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    Weights,
    FirstMoment,
    SecondMoment,
}

/// Every call returns when the device has finished, so that the host's clock times each stage.
pub trait Learner {
    /// Log-probs at `temperature` of a micro-batch of at most `MemoryPlan::micro_batch_tokens` rows.
    fn forward(&mut self, batch: &[PackedGroup<'_>], pass: Pass, temperature: f32) -> Result<Scores>;

    /// Adds to the gradient, given the loss's derivative by each log-prob of the `Pass::Train` just before.
    fn backward(&mut self, derivatives: &[f32]) -> Result<()>;

    /// The norm of the gradient so far: 0 before any `backward`, and possibly not finite.
    fn gradient_norm(&mut self) -> Result<f64>;

    /// Applies the gradient, even a zero one, and clears it. `None` only clears it.
    fn apply_gradient(&mut self, step: Option<AdamStep>) -> Result<()>;

    /// Brings the weights that the engine and `forward` read up to date, after `apply_gradient` or `write_state`.
    fn update_weights(&mut self) -> Result<()>;

    fn read_state(&mut self, part: StatePart, into: &mut [f32]) -> Result<()>;

    /// Overwrites `part` from element `offset` on.
    fn write_state(&mut self, part: StatePart, offset: usize, values: &[f32]) -> Result<()>;
}

//! What the training step asks of a device.

use anyhow::Result;

use super::Packed;

/// The weights that take a log-prob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scorer {
    /// The current weights.
    Policy,
    /// The starting weights. Needs `Training::reference`.
    Reference,
}

/// One value for each of `Packed::targets`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    pub logprobs: Vec<f32>,
    pub entropies: Vec<f32>,
}

/// Adds to the gradient, given the loss's gradient by each log-prob. It holds its forward pass's activations, so the
/// learner can do nothing else until it is called or dropped.
pub type Backward<'a> = Box<dyn FnOnce(&[f32]) -> Result<()> + 'a>;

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

/// The learner's turn on the arena. Its gradient starts at zero, and is gone when it is dropped.
///
/// Every call returns when the device has finished, so that the host's clock times each stage.
pub trait Learner {
    /// Log-probs at `temperature` of at most `MemoryPlan::micro_batch_tokens` rows.
    fn score(&mut self, scorer: Scorer, batch: &Packed, temperature: f32) -> Result<Scores>;

    /// The same bits as the policy's `score`, with the backward pass that belongs to them.
    fn forward<'a>(&'a mut self, batch: &'a Packed, temperature: f32) -> Result<(Scores, Backward<'a>)>;

    /// Possibly not finite.
    fn gradient_norm(&mut self) -> Result<f64>;

    /// Changes the f32 weights, even by a zero gradient. `Backend::update_weights` then publishes them.
    fn apply_gradient(self: Box<Self>, step: AdamStep) -> Result<()>;
}

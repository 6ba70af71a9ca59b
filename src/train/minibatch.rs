//! What one update learns from: sequences with a weight for each token. No group or reward is left in it.

use crate::sequence::Sequence;

#[derive(Debug, Default)]
pub struct Minibatch<'a> {
    /// Only the sequences that have a gradient.
    pub prompts: Vec<WeightedPrompt<'a>>,
    /// The sampled tokens that count in the loss, whether or not they have a gradient.
    pub tokens: usize,
    /// The engine's log-probs were all finite. Weights that have blown up give equal rewards, and so a zero gradient
    /// that would hide the fault.
    pub is_sound: bool,
}

/// Sequences that continue one prompt, which they can then share in a micro-batch.
#[derive(Debug)]
pub struct WeightedPrompt<'a> {
    pub prompt: &'a [u32],
    pub sequences: Vec<Weighted<'a>>,
}

#[derive(Debug)]
pub struct Weighted<'a> {
    pub sequence: &'a Sequence,
    /// One for each sampled token.
    pub advantages: Vec<f64>,
    /// Divides each of its terms in the loss.
    pub divisor: f64,
}

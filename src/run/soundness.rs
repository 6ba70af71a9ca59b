//! Keeps diverged weights out of checkpoints and exported models.

use anyhow::{Result, ensure};
use half::{bf16, f16};
use rayon::prelude::*;

use crate::backend::{Learner, Packed, SharedPrompt};
use crate::model::{Blocks, Stored, StoredType, TensorSpec, WeightSource};
use crate::sequence::Sequence;

/// Whether the current weights give a finite log-prob and gradient for one token after `prompt`.
///
/// Only the next step would otherwise try a step's update, and by then it has been saved.
pub fn gives_finite_gradient(learner: &mut dyn Learner, prompt: &[u32]) -> Result<bool> {
    // Far below any loss scale, so that sound weights cannot overflow fp16.
    const LOGPROB_GRADIENT: f32 = 1.0 / 65536.0;
    let mut answer = Sequence::default();
    answer.push_sampled(prompt[0], 0.0);
    let batch = Packed::new(&[SharedPrompt { prompt, sequences: vec![&answer] }]);
    let (scores, backward) = learner.forward(&batch, 1.0)?;
    backward(&[LOGPROB_GRADIENT])?;
    Ok(scores.logprobs[0].is_finite() && learner.gradient_norm()?.is_finite())
}

/// Passes on only tensors whose values are all finite in `dtype`.
pub struct Finite<'a> {
    pub weights: &'a dyn WeightSource,
    pub dtype: StoredType,
}

impl WeightSource for Finite<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        const PIECE_BYTES: usize = 1 << 18;
        let (largest, type_name) = match self.dtype {
            StoredType::Bf16 => (bf16::MAX.to_f32(), "bf16"),
            StoredType::F16 => (f16::MAX.to_f32(), "f16"),
            StoredType::F32 => (f32::MAX, "f32"),
        };
        let stored = self.weights.tensor(spec)?;
        let fits = stored.bytes.par_chunks(PIECE_BYTES).all(|piece| {
            Stored { dtype: stored.dtype, bytes: piece.into() }.to_f32().iter().all(|value| value.abs() <= largest)
        });
        ensure!(fits, "the weights have diverged: `{}` has values that are not finite in {type_name}", spec.name);
        Ok(stored)
    }

    fn blocks(&self, spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        self.weights.blocks(spec)
    }
}

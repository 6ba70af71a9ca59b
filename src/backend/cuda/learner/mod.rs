//! The learner: a forward pass, its hand-written backward pass, and AdamW. Each block has both passes in one file.
//!
//! `d_x` is the loss's gradient by `x`.

mod attention;
mod buffers;
mod delta_net;
mod head;
mod linear;
mod mlp;
mod pass;

use anyhow::{Context as _, Result, ensure};

pub use self::buffers::LearnerBuffers;
use self::pass::Pass;
use super::Context;
use super::network::Network;
use super::offload::HostState;
use super::ops::AdamW;
use super::runtime::Compiler;
use super::weights::Trained;
use crate::backend::{AdamStep, Backward, Learner, NO_REFERENCE, Packed, Scorer, Scores};

/// What the learner keeps from turn to turn.
pub struct LearnerParts {
    pub trained: Trained,
    pub host_state: HostState,
    buffers: LearnerBuffers,
    adamw: AdamW,
}

pub struct CudaLearner<'a> {
    context: &'a Context,
    parts: &'a LearnerParts,
    policy: &'a Network,
    reference: Option<&'a Network>,
}

impl LearnerParts {
    pub fn new(compiler: &Compiler, trained: Trained, host_state: HostState, buffers: LearnerBuffers) -> Self {
        Self { trained, host_state, buffers, adamw: AdamW::new(compiler) }
    }

    pub(super) fn take_turn<'a>(
        &'a self,
        context: &'a Context,
        policy: &'a Network,
        reference: Option<&'a Network>,
    ) -> Result<CudaLearner<'a>> {
        context.gpu.clear(self.buffers.gradient)?;
        Ok(CudaLearner { context, parts: self, policy, reference })
    }
}

/// A forward pass that no backward pass follows.
pub(super) fn score(
    context: &Context,
    network: &Network,
    buffers: &LearnerBuffers,
    batch: &Packed,
    temperature: f32,
) -> Result<Scores> {
    let pass = Pass::upload(context, network, buffers, batch, temperature)?;
    pass.forward(false)?;
    pass.download_scores()
}

impl Learner for CudaLearner<'_> {
    fn score(&mut self, scorer: Scorer, batch: &Packed, temperature: f32) -> Result<Scores> {
        let network = match scorer {
            Scorer::Policy => self.policy,
            Scorer::Reference => self.reference.context(NO_REFERENCE)?,
        };
        score(self.context, network, &self.parts.buffers, batch, temperature)
    }

    fn forward<'a>(&'a mut self, batch: &'a Packed, temperature: f32) -> Result<(Scores, Backward<'a>)> {
        let pass = Pass::upload(self.context, self.policy, &self.parts.buffers, batch, temperature)?;
        pass.forward(true)?;
        // Sorted here, while the card is busy.
        pass.upload_token_index(&batch.tokens)?;
        let scores = pass.download_scores()?;
        let backward = move |d_logprobs: &[f32]| {
            ensure!(d_logprobs.len() == batch.targets.len(), "a backward pass needs one gradient for each log-prob");
            pass.backward(d_logprobs)?;
            pass.gpu.synchronize()
        };
        Ok((scores, Box::new(backward)))
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        let LearnerParts { adamw, buffers, .. } = self.parts;
        adamw.norm(&self.context.gpu, buffers.gradient, buffers.partials)
    }

    fn apply_gradient(self: Box<Self>, step: AdamStep) -> Result<()> {
        let LearnerParts { adamw, buffers, trained, host_state } = self.parts;
        host_state.update(&self.context.gpu, adamw, trained.adam, buffers.staging, buffers.gradient, step)?;
        self.context.gpu.synchronize()
    }
}

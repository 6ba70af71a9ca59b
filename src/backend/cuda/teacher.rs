//! A second, frozen model. It scores packed rows by the learner's forward pass, in a turn of its own on the arena.

use anyhow::{Context as _, Result, ensure};

use super::Context;
use super::learner::{self, LearnerBuffers};
use super::network::Network;
use super::runtime::{Buffer, Carver, Compiler, Gpu};
use super::transfer::{Transfer, TransferBuffers};
use super::weights::RunWeights;
use crate::backend::{MemoryPlan, NO_TEACHER, Packed, Scores, Setup};
use crate::model::WeightSource;

pub struct Teacher {
    network: Network,
    buffers: LearnerBuffers,
    awaiting_weights: Option<Transfer>,
}

/// Here `setup` is always the teacher's own: `Setup::of_teacher`.
impl Teacher {
    pub fn weight_bytes(setup: &Setup) -> usize {
        Carver::measure(|carver| RunWeights::carve(carver, setup))
    }

    pub fn arena_bytes(setup: &Setup, plan: MemoryPlan) -> usize {
        let (weights, _) = Carver::dry_run(|carver| RunWeights::carve(carver, setup));
        let loading = Carver::measure(|carver| TransferBuffers::carve(carver, &weights.policy));
        loading.max(Carver::measure(|carver| LearnerBuffers::carve(carver, setup, plan)))
    }

    pub fn new(gpu: &Gpu, compiler: &Compiler, setup: &Setup, plan: MemoryPlan, arena: Buffer<u8>) -> Result<Self> {
        let turn = || Carver::new(arena);
        let weights = gpu.carve(|carver| RunWeights::carve(carver, setup))?.policy;
        Ok(Self {
            awaiting_weights: Some(Transfer::new(compiler, setup, TransferBuffers::carve(&mut turn(), &weights))),
            network: Network::new(compiler, &setup.config, weights),
            buffers: LearnerBuffers::carve(&mut turn(), setup, plan),
        })
    }

    pub fn load(&mut self, gpu: &Gpu, source: &dyn WeightSource) -> Result<()> {
        self.awaiting_weights.take().context("the teacher is loaded already")?.load(gpu, &self.network, source)
    }

    pub fn score(&self, context: &Context, batch: &Packed, temperature: f32) -> Result<Scores> {
        ensure!(self.awaiting_weights.is_none(), NO_TEACHER);
        learner::score(context, &self.network, &self.buffers, batch, temperature)
    }
}

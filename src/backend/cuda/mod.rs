//! The CUDA back end.

mod bench;
mod device;
mod engine;
mod learner;
mod matrix;
mod network;
mod offload;
mod ops;
mod plan;
mod room;
mod runtime;
mod teacher;
#[cfg(test)]
mod tests;
mod tiles;
mod transfer;
mod waves;
mod weights;

use std::rc::Rc;

use anyhow::{Context as _, Result};

pub use self::bench::KernelBench;
pub use self::device::Cuda;
use self::engine::{EngineBuffers, EngineParts};
use self::learner::{LearnerBuffers, LearnerParts};
use self::network::Network;
use self::offload::HostState;
use self::ops::Workspace;
pub use self::plan::plan_for_size;
use self::runtime::{Blas, Card, Carver, Compiler, Gpu};
use self::teacher::Teacher;
use self::transfer::{Transfer, TransferBuffers};
use self::weights::RunWeights;
use super::{Backend, Engine, Learner, MemoryPlan, NO_TEACHER, ONLY_EVALUATES, Packed, Scores, Setup, StatePart};
use crate::model::WeightSource;

/// What every network needs of the card, whichever has the turn.
struct Context {
    gpu: Gpu,
    blas: Blas,
    workspace: Workspace,
}

struct CudaBackend {
    engine: EngineParts,
    learner: Option<LearnerParts>,
    transfer: Transfer,
    policy: Network,
    reference: Option<Network>,
    teacher: Option<Teacher>,
    /// Last, as it frees the memory and the modules that the others point to.
    context: Context,
}

impl CudaBackend {
    fn load(card: &Card, setup: &Setup, plan: MemoryPlan, source: &dyn WeightSource) -> Result<Self> {
        let (gpu, setup) = (Gpu::new(card)?, &plan::as_planned(setup, plan));
        let host_state = HostState::pin(&gpu, setup)?;
        let RunWeights { trained, policy, reference } = gpu.carve(|carver| RunWeights::carve(carver, setup))?;
        let workspace = gpu.carve(|carver| Workspace::carve(carver, card.target))?;
        let arena = gpu.allocate(plan::arena_bytes(setup, &policy, plan))?;
        let turn = || Carver::new(arena);

        // Kernels compile in the background, in the order in which they are asked for here.
        let compiler = Rc::new(Compiler::new(card.target, setup.precision)?);
        let transfer = Transfer::new(&compiler, setup, TransferBuffers::carve(&mut turn(), &policy))
            .with_host_weights(host_state.part(StatePart::Weights));
        let policy = Network::new(&compiler, &setup.config, policy);
        let engine =
            EngineParts::new(&compiler, setup, &policy, EngineBuffers::carve(&mut turn(), setup, plan.kv_tokens));
        let learner = trained.map(|trained| {
            LearnerParts::new(&compiler, trained, host_state, LearnerBuffers::carve(&mut turn(), setup, plan))
        });
        let blas = Blas::new(&gpu, setup.precision)?;

        transfer.load(&gpu, &policy, source)?;
        if let Some(reference) = &reference {
            Transfer::keep_starting_values(&gpu, &policy.weights, reference)?;
        }
        let reference = reference.map(|weights| policy.with_weights(weights));
        let teacher = setup.of_teacher().map(|setup| Teacher::new(&gpu, &compiler, &setup, plan, arena)).transpose()?;
        Ok(Self { engine, learner, transfer, policy, reference, teacher, context: Context { gpu, blas, workspace } })
    }

    fn learner_parts(&self) -> Result<&LearnerParts> {
        self.learner.as_ref().context(ONLY_EVALUATES)
    }
}

impl Backend for CudaBackend {
    fn engine(&mut self) -> Box<dyn Engine + '_> {
        Box::new(self.engine.take_turn(&self.context, &self.policy))
    }

    fn learner(&mut self) -> Result<Box<dyn Learner + '_>> {
        Ok(Box::new(self.learner_parts()?.take_turn(&self.context, &self.policy, self.reference.as_ref())?))
    }

    fn update_weights(&mut self) -> Result<()> {
        self.transfer.update(&self.context.gpu, self.learner_parts()?.trained, &self.policy)
    }

    fn load_teacher(&mut self, weights: &dyn WeightSource) -> Result<()> {
        self.teacher.as_mut().context(NO_TEACHER)?.load(&self.context.gpu, weights)
    }

    fn score_by_teacher(&mut self, batch: &Packed, temperature: f32) -> Result<Scores> {
        self.teacher.as_ref().context(NO_TEACHER)?.score(&self.context, batch, temperature)
    }

    fn read_state(&mut self, part: StatePart, into: &mut [f32]) -> Result<()> {
        let LearnerParts { trained, host_state, .. } = self.learner_parts()?;
        host_state.read(&self.context.gpu, trained.adam, part, into)
    }

    fn write_state(&mut self, part: StatePart, offset: usize, values: &[f32]) -> Result<()> {
        let LearnerParts { trained, host_state, .. } = self.learner_parts()?;
        host_state.write(&self.context.gpu, trained.adam, part, offset, values)
    }

    /// Nothing is freed during a run, so what the card has in use is the peak.
    fn peak_memory_bytes(&self) -> Option<u64> {
        self.context.gpu.card.memory().ok().map(|(free, total)| (total - free) as u64)
    }
}

//! The CUDA back end.

mod bench;
mod device;
mod engine;
mod learner;
mod ops;
mod packing;
mod places;
mod plan;
mod runtime;
#[cfg(test)]
mod tests;
mod transfer;
mod weights;

use std::rc::Rc;

use anyhow::{Context, Result};

pub use self::bench::KernelBench;
pub use self::device::Cuda;
use self::engine::{CudaEngine, EngineBuffers};
use self::learner::{CudaLearner, LearnerBuffers, LearnerKernels};
use self::ops::{AdamState, Spill};
use self::places::Places;
use self::runtime::{Blas, Buffer, Card, Carver, Compiler, Gpu};
use self::transfer::{Transfer, TransferBuffers};
use self::weights::Weights;
use super::{
    AdamStep, Backend, Burst, Capacity, Engine, Learner, MemoryPlan, PackedGroup, Pass, Prefix, Row, Sampling, Scores,
    Setup, StatePart,
};
use crate::model::WeightSource;

/// What stays on the card while the engine and the learner take turns on the arena.
struct Resident {
    gpu: Gpu,
    setup: Setup,
    places: Places,
    weights: Weights,
    spill: Spill,
    blas: Blas,
}

impl Resident {
    fn trained(&self) -> Result<AdamState> {
        self.weights.trained.context(ONLY_EVALUATES)
    }

    fn state(&self, part: StatePart) -> Result<Buffer<f32>> {
        self.trained().map(|state| match part {
            StatePart::Weights => state.weights,
            StatePart::FirstMoment => state.first_moment,
            StatePart::SecondMoment => state.second_moment,
        })
    }
}

const ONLY_EVALUATES: &str = "this back end was built for evaluation only";

struct CudaBackend {
    engine: CudaEngine,
    learner: Option<CudaLearner>,
    transfer: Transfer,
    resident: Resident,
}

impl CudaBackend {
    fn load(card: &Card, setup: &Setup, plan: MemoryPlan, source: &dyn WeightSource) -> Result<Self> {
        let (gpu, places) = (Gpu::new(card)?, Places::new(setup));
        let weights = gpu.carve(|carver| Weights::carve(carver, setup, &places))?;
        let spill = gpu.carve(|carver| Spill::carve(carver, card.target))?;
        let arena = gpu.allocate(plan::arena_bytes(setup, &places, plan))?;
        let turn = || Carver::new(arena);

        let compiler = Rc::new(Compiler::new(card.target, setup.precision)?);
        let transfer = Transfer::new(&compiler, setup, TransferBuffers::carve(&mut turn(), setup, &places));
        let engine =
            CudaEngine::new(&compiler, setup, &places, EngineBuffers::carve(&mut turn(), setup, plan.kv_tokens));
        let learner = setup.training.map(|_| {
            CudaLearner::new(
                LearnerKernels::new(&compiler, &setup.config),
                LearnerBuffers::carve(&mut turn(), setup, plan),
            )
        });

        let blas = Blas::new(&gpu, setup.precision)?;
        let resident = Resident { blas, gpu, setup: setup.clone(), places, weights, spill };
        transfer.load(&resident, source)?;
        Ok(Self { engine, learner, transfer, resident })
    }

    fn learner(&mut self) -> Result<(&mut CudaLearner, &Resident)> {
        Ok((self.learner.as_mut().context(ONLY_EVALUATES)?, &self.resident))
    }

    fn take_arena_from_learner(&mut self) {
        self.learner.iter_mut().for_each(CudaLearner::vacate);
    }
}

impl Engine for CudaBackend {
    fn capacity(&self) -> Capacity {
        self.engine.capacity()
    }

    fn prefill(&mut self, prefixes: &[Prefix<'_>]) -> Result<()> {
        self.take_arena_from_learner();
        self.engine.prefill(&self.resident, prefixes)
    }

    fn decode(&mut self, rows: &[Row<'_>], sampling: Sampling<'_>) -> Result<Burst> {
        self.take_arena_from_learner();
        self.engine.decode(&self.resident, rows, sampling)
    }
}

impl Learner for CudaBackend {
    fn forward(&mut self, batch: &[PackedGroup<'_>], pass: Pass, temperature: f32) -> Result<Scores> {
        let (learner, resident) = self.learner()?;
        learner.forward(resident, batch, pass, temperature)
    }

    fn backward(&mut self, derivatives: &[f32]) -> Result<()> {
        let (learner, resident) = self.learner()?;
        learner.backward(resident, derivatives)
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        let (learner, resident) = self.learner()?;
        learner.gradient_norm(&resident.gpu)
    }

    fn apply_gradient(&mut self, step: Option<AdamStep>) -> Result<()> {
        let (learner, resident) = self.learner()?;
        learner.apply_gradient(resident, step)
    }

    fn update_weights(&mut self) -> Result<()> {
        self.take_arena_from_learner();
        self.transfer.update(&self.resident)
    }

    fn read_state(&mut self, part: StatePart, into: &mut [f32]) -> Result<()> {
        self.resident.gpu.download_into(self.resident.state(part)?, into)
    }

    fn write_state(&mut self, part: StatePart, offset: usize, values: &[f32]) -> Result<()> {
        self.resident.gpu.upload(values, self.resident.state(part)?.skip(offset)).map(drop)
    }
}

impl Backend for CudaBackend {
    /// Nothing is freed during a run, so what the card has in use is the peak.
    fn peak_memory_bytes(&self) -> Option<u64> {
        self.resident.gpu.card.memory().ok().map(|(free, total)| (total - free) as u64)
    }
}

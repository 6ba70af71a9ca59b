//! The learner: a forward pass, its hand-written backward pass, and AdamW.

mod backward;
mod buffers;
mod forward;

use anyhow::{Context, Result, ensure};

use self::buffers::Batch;
pub use self::buffers::LearnerBuffers;
use super::Resident;
use super::ops::{AdamW, Attention, LogSoftmax, Lookup, RmsNorm, Rope, RowScores, SwiGlu};
use super::packing::Packed;
use super::runtime::{Blas, Compiler, Gpu};
use super::weights::View;
use crate::backend::{AdamStep, PackedGroup, Pass, Scores};
use crate::model::Config;

pub struct LearnerKernels {
    lookup: Lookup,
    norm: RmsNorm,
    rope: Rope,
    attention: Attention,
    swiglu: SwiGlu,
    softmax: LogSoftmax,
    adamw: AdamW,
}

impl LearnerKernels {
    pub fn new(compiler: &Compiler, config: &Config) -> Self {
        Self {
            lookup: Lookup::new(compiler, config.hidden),
            norm: RmsNorm::new(compiler, config),
            rope: Rope::new(compiler, config),
            attention: Attention::new(compiler, config),
            swiglu: SwiGlu::new(compiler, config.intermediate),
            softmax: LogSoftmax::new(compiler, config),
            adamw: AdamW::new(compiler),
        }
    }
}

pub struct CudaLearner {
    kernels: LearnerKernels,
    buffers: LearnerBuffers,
    /// The micro-batch whose activations await `backward`.
    pending: Option<Batch>,
    /// Otherwise the gradient's memory holds whatever the arena was last used for.
    has_gradient: bool,
}

/// One micro-batch on its way through one set of weights.
struct Walk<'a> {
    resident: &'a Resident,
    gpu: &'a Gpu,
    kernels: &'a LearnerKernels,
    blas: &'a Blas,
    buffers: &'a LearnerBuffers,
    view: &'a View,
    batch: Batch,
}

impl CudaLearner {
    pub fn new(kernels: LearnerKernels, buffers: LearnerBuffers) -> Self {
        Self { kernels, buffers, pending: None, has_gradient: false }
    }

    /// Notes that something else is using the arena.
    pub fn vacate(&mut self) {
        (self.pending, self.has_gradient) = (None, false);
    }

    fn walk<'a>(&'a self, resident: &'a Resident, view: &'a View, batch: Batch) -> Walk<'a> {
        Walk {
            resident,
            gpu: &resident.gpu,
            kernels: &self.kernels,
            blas: &resident.blas,
            buffers: &self.buffers,
            view,
            batch,
        }
    }

    pub fn forward(
        &mut self,
        resident: &Resident,
        groups: &[PackedGroup<'_>],
        pass: Pass,
        temperature: f32,
    ) -> Result<Scores> {
        let (gpu, packed, room) = (&resident.gpu, Packed::of_groups(groups), self.buffers.batch);
        let targets = gpu.upload(&packed.targets, room.scores.targets)?;
        let batch = Batch {
            tokens: gpu.upload(&packed.tokens, room.tokens)?,
            positions: gpu.upload(&packed.positions, room.positions)?,
            query_tiles: gpu.upload(&packed.query_tiles, room.query_tiles)?,
            key_tiles: gpu.upload(&packed.key_tiles, room.key_tiles)?,
            scores: RowScores { targets, ..room.scores }.slice(0, targets.len()),
            temperature,
            ..room
        };
        let view = match pass {
            Pass::Reference => resident.weights.reference.as_ref().context("the starting weights were not kept")?,
            Pass::Train | Pass::Score => &resident.weights.current,
        };
        self.walk(resident, view, batch).forward(pass == Pass::Train)?;
        self.pending = (pass == Pass::Train).then_some(batch);
        if pass == Pass::Train {
            // Sorted here, while the card is busy.
            gpu.upload(&Lookup::index(&packed.tokens), batch.token_index)?;
        }
        Ok(Scores { logprobs: gpu.download(batch.scores.logprobs)?, entropies: gpu.download(batch.scores.entropies)? })
    }

    pub fn backward(&mut self, resident: &Resident, derivatives: &[f32]) -> Result<()> {
        let batch = self.pending.take().context("a backward pass needs a training forward pass just before it")?;
        ensure!(derivatives.len() == batch.answer_rows(), "a backward pass needs one derivative for each answer token");
        self.ensure_gradient(&resident.gpu)?;
        self.walk(resident, &resident.weights.current, batch).backward(derivatives)?;
        resident.gpu.synchronize()
    }

    fn ensure_gradient(&mut self, gpu: &Gpu) -> Result<()> {
        if std::mem::replace(&mut self.has_gradient, true) { Ok(()) } else { gpu.clear(self.buffers.gradient) }
    }

    pub fn gradient_norm(&mut self, gpu: &Gpu) -> Result<f64> {
        self.ensure_gradient(gpu)?;
        self.kernels.adamw.norm(gpu, self.buffers.gradient, self.buffers.partials)
    }

    pub fn apply_gradient(&mut self, resident: &Resident, step: Option<AdamStep>) -> Result<()> {
        if let Some(step) = step {
            self.ensure_gradient(&resident.gpu)?;
            self.kernels.adamw.update(&resident.gpu, resident.trained()?, self.buffers.gradient, step)?;
        }
        self.vacate();
        resident.gpu.synchronize()
    }
}

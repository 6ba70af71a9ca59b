//! DeltaNet in the engine: given tokens take the learner's chunked scan, and sampled ones a kernel of their own.

use anyhow::{Context, Result};

use super::CudaEngine;
use crate::backend::cuda::ops::{
    Chunked, Convert, DecodeBatch, DeltaDecode, DeltaLayer, DeltaPass, DeltaRows, StatePool, logits_stride,
};
use crate::backend::cuda::runtime::{Carver, Compiler};
use crate::backend::cuda::waves::Waves;
use crate::backend::{Append, Capacity, Row, Setup};

pub struct DeltaNetBuffers {
    pub pool: StatePool,
    /// A decode step uses only `gated`.
    pub rows: DeltaRows,
    chunked: Chunked,
    /// Of `EngineBuffers::projected`.
    pub stride: usize,
}

pub struct DeltaNetKernels {
    decode: DeltaDecode,
    convert: Convert,
}

impl DeltaNetBuffers {
    /// `None` for a model without such layers.
    pub fn carve(carver: &mut Carver, setup: &Setup, capacity: Capacity, rows: usize) -> Option<Self> {
        let (spec, slots) = setup.config.delta_net().zip(capacity.slots)?;
        let layers = setup.config.delta_net_layers();
        let stride = logits_stride(spec.projected_width());
        Some(Self {
            pool: StatePool::carve(carver, spec, [layers, slots, capacity.batch], setup.draft),
            rows: DeltaRows::carve(carver, spec, rows, stride),
            chunked: Chunked::carve(carver, rows),
            stride,
        })
    }
}

impl DeltaNetKernels {
    pub fn new(compiler: &Compiler, setup: &Setup) -> Option<Self> {
        let decode = DeltaDecode::new(compiler, setup.config.delta_net()?, setup.config.norm_eps, setup.draft);
        Some(Self { decode, convert: Convert::new(compiler) })
    }
}

const NO_DELTA_NET: &str = "the model has no DeltaNet";

impl CudaEngine<'_> {
    pub(super) fn delta_net(&self) -> Result<(&DeltaNetKernels, &DeltaNetBuffers)> {
        self.parts.delta_net.as_ref().zip(self.parts.buffers.delta_net.as_ref()).context(NO_DELTA_NET)
    }

    /// Returns the `Recur` for these tokens.
    pub(super) fn scan_given(&self, appends: &[Append<'_>]) -> Result<impl Fn(DeltaLayer) -> Result<()>> {
        let (gpu, room) = (&self.context.gpu, self.parts.buffers.delta_net.as_ref());
        let chunked = room.map(|room| room.chunked.upload(gpu, Waves::of_appends(appends))).transpose()?;
        let rows: usize = appends.iter().map(|append| append.tokens.len()).sum();
        Ok(move |layer: DeltaLayer| {
            let (kernels, buffers) = self.delta_net()?;
            let (scan, chunked) =
                self.network.kernels.delta_net.as_ref().zip(chunked.as_ref()).context(NO_DELTA_NET)?;
            let projected = self.parts.buffers.projected.first(rows * buffers.stride);
            kernels.convert.to_nearest_half(gpu, projected, buffers.rows.projected)?;
            scan.append(gpu, DeltaPass { chunked, weights: layer.weights, rows: buffers.rows }, layer.states)
        })
    }

    pub(super) fn step_states(&self, batch: DecodeBatch, layer: DeltaLayer) -> Result<()> {
        let (kernels, buffers) = self.delta_net()?;
        kernels.decode.step(&self.context.gpu, self.parts.buffers.projected, batch, layer, buffers.rows.gated)
    }

    /// Before a burst.
    pub(super) fn name_slots(&self, rows: &[Row<'_>], batch: DecodeBatch) -> Result<()> {
        let Ok((_, buffers)) = self.delta_net() else { return Ok(()) };
        buffers.pool.start_burst(&self.context.gpu, rows.iter().map(|row| row.cache), batch.rows.len())
    }

    /// After it.
    pub(super) fn fold_states(&self, rows: usize, batch: DecodeBatch) -> Result<()> {
        let Ok((kernels, buffers)) = self.delta_net() else { return Ok(()) };
        kernels.decode.fold(&self.context.gpu, batch.rows.first(rows), buffers.pool)
    }
}

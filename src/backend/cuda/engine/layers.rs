//! The model as the engine runs it. A layer is four products and its mixer's kernel: each norm is folded into the
//! product that writes the stream and the one that reads it (see folded_norm.cuh).

use anyhow::Result;

use super::CudaEngine;
use super::buffers::MixerCache;
use crate::backend::cuda::ops::{DeltaLayer, Output, PagedLayer, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Operand, Product};
use crate::model::{Key, Param};

/// Above this, cuBLASLt multiplies by a 16-bit head faster than our kernel does.
const LARGEST_OWN_HEAD_BATCH: usize = 128;

/// Takes `EngineBuffers::projected` to `attended`, and caches the new keys and values.
pub(super) type Attend<'a> = &'a dyn Fn(PagedLayer) -> Result<()>;
/// Takes `EngineBuffers::projected` to DeltaNet's output, and moves the states on.
pub(super) type Recur<'a> = &'a dyn Fn(DeltaLayer) -> Result<()>;

impl CudaEngine<'_> {
    pub(super) fn run_layers(&self, tokens: Buffer<u32>, attend: Attend<'_>, recur: Recur<'_>) -> Result<()> {
        let (buffers, weights, rows) = (&self.parts.buffers, &self.network.weights, tokens.len());
        let embedding = weights.matrix(Key::EMBEDDING).for_engine();
        self.parts.embed.run(&self.context.gpu, embedding, tokens, self.norm_before(0), buffers.stream)?;
        for (layer, cache) in buffers.caches.iter().enumerate() {
            match cache {
                MixerCache::Attention { spec, pages } => {
                    let paged = PagedLayer { pages: *pages, rotation: weights.rotation(layer, spec) };
                    self.attention_block(layer, rows, || attend(paged))?;
                }
                MixerCache::DeltaNet { index } => self.delta_net_block(layer, *index, rows, recur)?,
            }
            self.mlp_block(layer, rows)?;
        }
        Ok(())
    }

    fn attention_block(&self, layer: usize, rows: usize, attend: impl FnOnce() -> Result<()>) -> Result<()> {
        let buffers = &self.parts.buffers;
        self.multiply(Param::Qkv.of_layer(layer), rows, Output::Store(buffers.projected))?;
        attend()?;
        let next_norm = self.network.weights.vector(Param::MlpNorm.of_layer(layer)).values;
        self.multiply(
            Param::AttentionOut.of_layer(layer),
            rows,
            Output::Residual { input: buffers.attended, next_norm },
        )
    }

    fn delta_net_block(&self, layer: usize, index: usize, rows: usize, recur: Recur<'_>) -> Result<()> {
        let (weights, (_, buffers)) = (&self.network.weights, self.delta_net()?);
        self.multiply(Param::DeltaIn.of_layer(layer), rows, Output::Store(self.parts.buffers.projected))?;
        recur(buffers.pool.layer(index, weights.delta_vectors(layer).map(|vector| vector.values)))?;
        let next_norm = weights.vector(Param::MlpNorm.of_layer(layer)).values;
        self.multiply(Param::DeltaOut.of_layer(layer), rows, Output::Residual { input: buffers.rows.gated, next_norm })
    }

    fn mlp_block(&self, layer: usize, rows: usize) -> Result<()> {
        let (activated, next_norm) = (self.parts.buffers.activated, self.norm_before(layer + 1));
        self.multiply(Param::GateUp.of_layer(layer), rows, Output::SwiGlu(activated))?;
        self.multiply(Param::Down.of_layer(layer), rows, Output::Residual { input: activated, next_norm })
    }

    /// Fills `DecodeBuffers::logits`.
    pub(super) fn run_head(&self, rows: usize) -> Result<()> {
        let (gpu, config) = (&self.context.gpu, &self.network.config);
        let (stream, logits) = (self.parts.buffers.stream, self.parts.buffers.decode.logits);
        let head = self.network.weights.matrix(config.head());
        if head.is_quantized() || rows <= LARGEST_OWN_HEAD_BATCH {
            return self.multiply(config.head(), rows, Output::Store(logits));
        }
        let (residual, normed) = (stream.residual.first(rows * config.hidden), stream.weighted);
        self.network.kernels.norm.forward(gpu, residual, self.norm_before(config.layers.len()), normed)?;
        let product = Product::of(Operand::new(normed, rows, config.hidden), head.operand().transposed());
        let logits = Operand::new(logits, rows, logits_stride(config.vocab)).columns(0, config.vocab);
        self.context.blas.run(gpu, product, logits)
    }

    /// The weight of a layer's first norm or, past the last layer, of the final one.
    fn norm_before(&self, layer: usize) -> Buffer<f32> {
        let is_past_last = layer == self.network.config.layers.len();
        self.network
            .weights
            .vector(if is_past_last { Key::FINAL_NORM } else { Param::MixerNorm.of_layer(layer) })
            .values
    }

    fn multiply(&self, key: Key, rows: usize, output: Output) -> Result<()> {
        let (gpu, buffers, matrix) = (&self.context.gpu, &self.parts.buffers, self.network.weights.matrix(key));
        let (mut weights, columns) = (matrix.for_engine(), matrix.shape.columns);
        if let Some((shrink, adapters)) = self.parts.lora_shrink.as_ref().zip(matrix.unmerged_adapters()) {
            let ends: Vec<usize> = adapters.each.iter().map(|adapter| adapter.rows.end).collect();
            let input = output.input(buffers.stream).first(rows * columns);
            weights.low_rank = shrink.run(gpu, adapters.factors, &ends, input, columns, buffers.shrunk)?;
        }
        weights.prefetch = self.prefetch_during(key, rows).unwrap_or_default();
        self.parts.matmul.run(gpu, weights, rows, buffers.stream, output, self.context.workspace)
    }
}

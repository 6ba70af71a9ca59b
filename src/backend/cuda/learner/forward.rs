//! From tokens to log-probs.

use anyhow::Result;

use super::Walk;
use crate::backend::cuda::ops::{Attended, logits_stride};
use crate::backend::cuda::places::Places;
use crate::backend::cuda::runtime::{Buffer, Half, Operand, Product};

/// Some answer rows, which the head takes together.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub start: usize,
    pub rows: usize,
}

impl Walk<'_> {
    pub(super) fn forward(&self, for_backward: bool) -> Result<()> {
        let Self { gpu, kernels, buffers, view, resident, .. } = *self;
        let places = &resident.places;
        kernels.lookup.forward(gpu, view.matrices[Places::EMBEDDING], self.batch.tokens, buffers.residuals[0])?;
        for (index, layer) in places.layers.iter().enumerate() {
            self.activate_layer(index)?;
            let kept = buffers.layers[index];
            self.project(layer.down, kept.activated, Some(kept.middle), buffers.residuals[index + 1])?;
        }
        kernels.norm.forward(gpu, self.final_residual(), view.vector(&places.final_norm), buffers.head_input)?;
        self.chunks().try_for_each(|chunk| self.score(chunk, for_backward && !buffers.recompute))
    }

    /// All of a layer but its last product, which the backward pass does not need.
    pub(super) fn activate_layer(&self, index: usize) -> Result<()> {
        let Self { gpu, kernels, view, batch, .. } = *self;
        let (layer, kept) = (&self.resident.places.layers[index], self.buffers.layers[index]);
        let input = self.buffers.residuals[index];
        kernels.norm.forward(gpu, self.stream(input), view.vector(&layer.attention_norm), kept.attention_input)?;
        self.project(layer.qkv, kept.attention_input, None, kept.projected)?;
        kernels.rope.forward(gpu, kept.projected, batch.positions, view.rotation(layer), kept.qkv)?;
        kernels.attention.forward(gpu, self.attended(index))?;
        self.project(layer.out, kept.attended, Some(input), kept.middle)?;
        kernels.norm.forward(gpu, self.stream(kept.middle), view.vector(&layer.mlp_norm), kept.mlp_input)?;
        self.project(layer.gate_up, kept.mlp_input, None, kept.gate_up)?;
        kernels.swiglu.forward(gpu, self.gate_up(index), kept.activated)
    }

    fn project<T>(
        &self,
        matrix: usize,
        input: Buffer<Half>,
        addend: Option<Buffer<T>>,
        output: Buffer<T>,
    ) -> Result<()> {
        let shape = self.resident.places.matrices[matrix].shape;
        let product = Product::of(self.operand(input, shape.columns), self.matrix(matrix).transposed());
        let product = match addend {
            Some(addend) => product.plus(self.operand(addend, shape.rows)),
            None => product,
        };
        self.blas.run(self.gpu, product, self.operand(output, shape.rows))
    }

    pub(super) fn score(&self, chunk: Chunk, with_slopes: bool) -> Result<()> {
        let Self { gpu, buffers, batch, .. } = *self;
        let head = self.matrix(self.resident.places.head);
        let product = Product::of(self.chunk_of(buffers.head_input, chunk), head.transposed());
        self.blas.run(gpu, product, self.vocabulary_wide(buffers.logits, chunk))?;
        let scores = batch.scores.slice(chunk.start, chunk.rows);
        self.kernels.softmax.score(
            gpu,
            buffers.logits,
            batch.temperature,
            scores,
            with_slopes.then(|| self.slopes(chunk)),
        )
    }

    /// Of about equal size, so that none is too short to fill the card.
    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk> + use<> {
        let total = self.batch.answer_rows();
        let rows = total.div_ceil(total.div_ceil(self.buffers.chunk_rows)).next_multiple_of(128);
        (0..total).step_by(rows).map(move |start| Chunk { start, rows: rows.min(total - start) })
    }

    pub(super) fn chunk_of(&self, hidden_wide: Buffer<Half>, chunk: Chunk) -> Operand<Half> {
        let hidden = self.resident.setup.config.hidden;
        Operand::new(hidden_wide.skip(chunk.start * hidden), chunk.rows, hidden)
    }

    pub(super) fn vocabulary_wide<T>(&self, buffer: Buffer<T>, chunk: Chunk) -> Operand<T> {
        let vocab = self.resident.setup.config.vocab;
        Operand::new(buffer, chunk.rows, logits_stride(vocab)).columns(0, vocab)
    }

    pub(super) fn slopes(&self, chunk: Chunk) -> Buffer<Half> {
        let start = if self.buffers.recompute { 0 } else { chunk.start };
        self.buffers.slopes.skip(start * logits_stride(self.resident.setup.config.vocab))
    }

    pub(super) fn operand<T>(&self, buffer: Buffer<T>, columns: usize) -> Operand<T> {
        Operand::new(buffer, self.batch.rows(), columns)
    }

    pub(super) fn matrix(&self, index: usize) -> Operand<Half> {
        let shape = self.resident.places.matrices[index].shape;
        Operand::new(self.view.matrices[index], shape.rows, shape.columns)
    }

    pub(super) fn stream<T>(&self, buffer: Buffer<T>) -> Buffer<T> {
        buffer.first(self.batch.rows() * self.resident.setup.config.hidden)
    }

    pub(super) fn answer_stream<T>(&self, buffer: Buffer<T>) -> Buffer<T> {
        self.stream(buffer).skip(self.batch.prefix_rows() * self.resident.setup.config.hidden)
    }

    pub(super) fn final_residual(&self) -> Buffer<f32> {
        self.answer_stream(self.buffers.residuals[self.buffers.layers.len()])
    }

    pub(super) fn gate_up(&self, layer: usize) -> Buffer<Half> {
        self.buffers.layers[layer].gate_up.first(self.batch.rows() * 2 * self.resident.setup.config.intermediate)
    }

    pub(super) fn attended(&self, layer: usize) -> Attended {
        let (kept, query_tiles) = (self.buffers.layers[layer], self.batch.query_tiles);
        Attended { rows: self.batch.rows(), query_tiles, qkv: kept.qkv, output: kept.attended, log_sums: kept.log_sums }
    }
}

//! From the loss's derivative by each log-prob to the weights' gradient: forward.rs, in reverse.

use std::ops::Range;

use anyhow::Result;

use super::Walk;
use crate::backend::Lora;
use crate::backend::cuda::ops::{LogSoftmax, ResidualGradient, VectorGradient};
use crate::backend::cuda::places::{Matrix, Places};
use crate::backend::cuda::runtime::{Buffer, Half, Operand, Product};

impl Walk<'_> {
    pub(super) fn backward(&self, derivatives: &[f32]) -> Result<()> {
        let Self { gpu, buffers, batch, .. } = *self;
        self.head_backward(derivatives)?;
        for index in (0..buffers.layers.len()).rev() {
            if buffers.recompute {
                self.activate_layer(index)?;
            }
            self.layer_backward(index)?;
        }
        let Some(embedding) = self.matrix_gradient(Places::EMBEDDING) else { return Ok(()) };
        self.kernels.lookup.backward(gpu, buffers.residual_gradient.wide, batch.tokens, batch.token_index, embedding)
    }

    fn head_backward(&self, derivatives: &[f32]) -> Result<()> {
        let Self { gpu, kernels, buffers, resident, .. } = *self;
        let (places, config) = (&resident.places, &resident.setup.config);
        let divisor = self.batch.temperature * LogSoftmax::SLOPE_SCALE;
        let factors = gpu.upload(
            &derivatives.iter().map(|derivative| derivative / divisor).collect::<Vec<_>>(),
            buffers.derivatives,
        )?;
        for chunk in self.chunks() {
            if buffers.recompute {
                self.score(chunk, true)?;
            }
            let slopes = self.vocabulary_wide(self.slopes(chunk), chunk);
            self.blas.run(
                gpu,
                Product::of(slopes, self.matrix(places.head)),
                self.chunk_of(buffers.normed_gradient, chunk),
            )?;
            if let Some(gradient) = self.matrix_gradient(places.head) {
                let inputs = buffers.head_input.skip(chunk.start * config.hidden);
                kernels.softmax.scale_rows(gpu, inputs, factors.slice(chunk.start, chunk.rows))?;
                let product = Product::of(slopes.transposed(), self.chunk_of(buffers.head_input, chunk));
                self.accumulate(product, Operand::new(gradient, config.vocab, config.hidden))?;
            }
        }
        kernels.softmax.scale_rows(gpu, buffers.normed_gradient, factors)?;

        let ResidualGradient { wide, narrow } = buffers.residual_gradient;
        gpu.clear(self.stream(wide))?;
        gpu.clear(narrow.first(self.batch.prefix_rows() * config.hidden))?;
        let of_answers = ResidualGradient { wide: self.answer_stream(wide), narrow: self.answer_stream(narrow) };
        self.norm_backward(self.final_residual(), &places.final_norm, of_answers)
    }

    fn layer_backward(&self, index: usize) -> Result<()> {
        let Self { gpu, kernels, buffers, batch, .. } = *self;
        let (layer, kept) = (&self.resident.places.layers[index], buffers.layers[index]);
        let (stream, inner, qkv) = (buffers.residual_gradient, buffers.inner_gradient, buffers.qkv_gradient);
        self.project_backward(layer.down, kept.activated, stream.narrow, inner)?;
        kernels.swiglu.backward(gpu, self.gate_up(index), inner)?;
        self.project_backward(layer.gate_up, kept.mlp_input, kept.gate_up, buffers.normed_gradient)?;
        self.norm_backward(self.stream(kept.middle), &layer.mlp_norm, stream)?;

        self.project_backward(layer.out, kept.attended, stream.narrow, inner)?;
        kernels.attention.backward(gpu, self.attended(index), batch.key_tiles, inner, buffers.baselines, qkv)?;
        let head_vectors = self.vector_gradient(&layer.head_vectors);
        kernels.rope.backward(gpu, kept.projected, batch.positions, self.view.rotation(layer), qkv, head_vectors)?;
        self.project_backward(layer.qkv, kept.attention_input, qkv, buffers.normed_gradient)?;
        self.norm_backward(self.stream(buffers.residuals[index]), &layer.attention_norm, stream)
    }

    fn norm_backward(&self, residual: Buffer<f32>, weight: &Range<usize>, stream: ResidualGradient) -> Result<()> {
        let (values, gradient) = (self.view.vector(weight), self.vector_gradient(weight));
        self.kernels.norm.backward(self.gpu, residual, values, self.buffers.normed_gradient, stream, gradient)
    }

    fn project_backward(
        &self,
        index: usize,
        input: Buffer<Half>,
        output_gradient: Buffer<Half>,
        input_gradient: Buffer<Half>,
    ) -> Result<()> {
        let matrix = &self.resident.places.matrices[index];
        let (rows, columns) = (matrix.shape.rows, matrix.shape.columns);
        let (input, slopes) = (self.operand(input, columns), self.operand(output_gradient, rows));
        if let Some(lora) = self.resident.setup.lora() {
            self.factors_backward(lora, matrix, input, slopes)?;
        }
        if let Some(gradient) = self.matrix_gradient(index) {
            self.accumulate(Product::of(slopes.transposed(), input), Operand::new(gradient, rows, columns))?;
        }
        self.blas.run(self.gpu, Product::of(slopes, self.matrix(index)), self.operand(input_gradient, columns))
    }

    /// Goes through products of `rank` columns, and never forms the whole matrix's gradient.
    fn factors_backward(&self, lora: Lora, matrix: &Matrix, input: Operand<Half>, slopes: Operand<Half>) -> Result<()> {
        let (low_rank, scale) = (self.operand(self.buffers.low_rank, lora.rank), lora.alpha / lora.rank as f32);
        for (tensor, factors) in matrix.tensors.iter().zip(&matrix.factors) {
            let [(a, a_gradient), (b, b_gradient)] = factors.each_ref().map(|factor| {
                let (rows, columns) = (factor.shape[0], factor.shape[1]);
                let values = Operand::new(self.resident.weights.adapter.skip(factor.offset), rows, columns);
                (values, Operand::new(self.buffers.gradient.skip(factor.offset), rows, columns))
            });
            let slopes = slopes.columns((tensor.offset - matrix.offset()) / matrix.shape.columns, tensor.shape[0]);
            self.blas.run(self.gpu, Product::of(input, a.transposed()), low_rank)?;
            self.accumulate(Product::of(slopes.transposed(), low_rank).times(scale), b_gradient)?;
            self.blas.run(self.gpu, Product::of(slopes, b), low_rank)?;
            self.accumulate(Product::of(low_rank.transposed(), input).times(scale), a_gradient)?;
        }
        Ok(())
    }

    fn accumulate(&self, product: Product<f32>, gradient: Operand<f32>) -> Result<()> {
        self.blas.run(self.gpu, product.plus(gradient), gradient)
    }

    /// `None` where LoRA freezes the model's own weights.
    fn model_gradient(&self, start: usize, len: usize) -> Option<Buffer<f32>> {
        self.resident.setup.lora().is_none().then(|| self.buffers.gradient.slice(start, len))
    }

    fn matrix_gradient(&self, index: usize) -> Option<Buffer<f32>> {
        let matrix = &self.resident.places.matrices[index];
        self.model_gradient(matrix.offset(), matrix.elements())
    }

    fn vector_gradient(&self, vector: &Range<usize>) -> VectorGradient {
        let total = self.model_gradient(self.resident.places.vectors_start + vector.start, vector.len());
        VectorGradient { partials: self.buffers.partials, total }
    }
}

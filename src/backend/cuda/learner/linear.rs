//! A linear layer over all rows, through cuBLASLt.

use anyhow::Result;

use super::pass::Pass;
use crate::backend::cuda::matrix::{Adapter, Matrix, MatrixTraining, Storage};
use crate::backend::cuda::runtime::{Buffer, Half, Operand, Product};
use crate::model::Key;

impl Pass<'_> {
    /// `output = input W'`
    pub fn linear(&self, key: Key, input: Buffer<Half>, output: Buffer<Half>) -> Result<()> {
        let matrix = self.weights.matrix(key);
        self.blas.run(self.gpu, self.product(matrix, input)?, self.operand(output, matrix.shape.rows))
    }

    /// A block's last product: `output = stream + multiplier input W'`.
    pub fn add_to_stream(&self, key: Key, input: Buffer<Half>, stream: Buffer<f32>, output: Buffer<f32>) -> Result<()> {
        let [stream, output] = [stream, output].map(|buffer| self.operand(buffer, self.config.hidden));
        let product = self.product(self.weights.matrix(key), input)?.times(self.config.multipliers.residual);
        self.blas.run(self.gpu, product.plus(stream), output)
    }

    pub fn add_to_stream_backward(&self, key: Key, input: Buffer<Half>, d_input: Buffer<Half>) -> Result<()> {
        let (d_output, multiplier) = (self.buffers.d_stream.half, self.config.multipliers.residual);
        self.product_backward(self.weights.matrix(key), multiplier, input, d_output, d_input)
    }

    pub fn linear_backward(
        &self,
        key: Key,
        input: Buffer<Half>,
        d_output: Buffer<Half>,
        d_input: Buffer<Half>,
    ) -> Result<()> {
        self.product_backward(self.weights.matrix(key), 1.0, input, d_output, d_input)
    }

    /// Of `output = multiplier input W'`. Writes `d_input`, and adds to the gradient of the matrix or of its adapters.
    fn product_backward(
        &self,
        matrix: &Matrix,
        multiplier: f32,
        input: Buffer<Half>,
        d_output: Buffer<Half>,
        d_input: Buffer<Half>,
    ) -> Result<()> {
        let (rows, columns) = (matrix.shape.rows, matrix.shape.columns);
        let (input, d_output) = (self.operand(input, columns), self.operand(d_output, rows));
        if let MatrixTraining::Lora { scale, adapters, .. } = &matrix.training {
            adapters
                .iter()
                .try_for_each(|adapter| self.adapter_backward(adapter, multiplier * scale, input, d_output))?;
        }
        if let Some(d_matrix) = self.d_matrix(matrix) {
            self.accumulate(
                Product::of(d_output.transposed(), input).times(multiplier),
                Operand::new(d_matrix, rows, columns),
            )?;
        }
        self.blas.run(
            self.gpu,
            Product::of(d_output, self.weights_of(matrix)?).times(multiplier),
            self.operand(d_input, columns),
        )
    }

    /// Goes through products of `rank` columns, and never forms the whole matrix's gradient.
    fn adapter_backward(
        &self,
        adapter: &Adapter,
        scale: f32,
        input: Operand<Half>,
        d_output: Operand<Half>,
    ) -> Result<()> {
        let Adapter { rows, a, b } = adapter;
        let (gradient, low_rank) = (self.buffers.gradient, self.operand(self.buffers.low_rank, a.rows));
        let d_output = d_output.columns(rows.start, rows.len());
        self.blas.run(self.gpu, Product::of(input, a.operand().transposed()), low_rank)?;
        self.accumulate(Product::of(d_output.transposed(), low_rank).times(scale), b.gradient(gradient))?;
        self.blas.run(self.gpu, Product::of(d_output, b.operand()), low_rank)?;
        self.accumulate(Product::of(low_rank.transposed(), input).times(scale), a.gradient(gradient))
    }

    /// `None` unless the matrix itself is trained.
    pub fn d_matrix(&self, matrix: &Matrix) -> Option<Buffer<f32>> {
        let is_trained = matches!(matrix.training, MatrixTraining::Full { .. });
        is_trained.then(|| self.buffers.gradient.slice(matrix.offset, matrix.elements()))
    }

    pub fn accumulate(&self, product: Product<f32>, total: Operand<f32>) -> Result<()> {
        self.blas.run(self.gpu, product.plus(total), total)
    }

    fn product<T>(&self, matrix: &Matrix, input: Buffer<Half>) -> Result<Product<T>> {
        Ok(Product::of(self.operand(input, matrix.shape.columns), self.weights_of(matrix)?.transposed()))
    }

    pub fn weights_of(&self, matrix: &Matrix) -> Result<Operand<Half>> {
        Ok(Operand::new(self.in_16_bits(matrix)?, matrix.shape.rows, matrix.shape.columns))
    }

    /// A matrix that is held only quantized is dequantized into scratch memory, which the next such call overwrites.
    pub fn in_16_bits(&self, matrix: &Matrix) -> Result<Buffer<Half>> {
        let Storage::Quantized(_) = matrix.storage else { return Ok(matrix.half()) };
        let scratch = self.buffers.dequantized.first(matrix.elements());
        self.kernels.quantizers[&matrix.shape.format].dequantize(self.gpu, matrix.for_engine(), scratch)?;
        Ok(scratch)
    }

    fn operand<T>(&self, buffer: Buffer<T>, columns: usize) -> Operand<T> {
        Operand::new(buffer, self.rows(), columns)
    }
}

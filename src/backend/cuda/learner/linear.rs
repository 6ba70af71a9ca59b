//! A linear layer over all rows, through cuBLASLt.

use std::ops::Range;

use anyhow::Result;

use super::buffers::vocabulary_slice_rows;
use super::pass::Pass;
use crate::backend::cuda::matrix::{Adapter, Matrix, MatrixTraining, Storage};
use crate::backend::cuda::ops::EngineMatrix;
use crate::backend::cuda::runtime::{Buffer, Half, Operand, Product};
use crate::model::Key;

impl Pass<'_> {
    /// `output = input W'`
    pub fn linear(&self, key: Key, input: Buffer<Half>, output: Buffer<Half>) -> Result<()> {
        let matrix = self.weights.matrix(key);
        self.product(matrix, 1.0, input, None, self.operand(output, matrix.shape.rows))
    }

    /// A block's last product: `output = stream + multiplier input W'`.
    pub fn add_to_stream(&self, key: Key, input: Buffer<Half>, stream: Buffer<f32>, output: Buffer<f32>) -> Result<()> {
        let [stream, output] = [stream, output].map(|buffer| self.operand(buffer, self.config.hidden));
        self.product(self.weights.matrix(key), self.config.multipliers.residual, input, Some(stream), output)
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

    /// `output = multiplier input W' + addend`
    fn product<T>(
        &self,
        matrix: &Matrix,
        multiplier: f32,
        input: Buffer<Half>,
        mut addend: Option<Operand<T>>,
        output: Operand<T>,
    ) -> Result<()> {
        let input = self.operand(input, matrix.shape.columns);
        // The adapters' small term goes first: added to a rounded output, it would be rounded away.
        if let Some(adapters) = matrix.unmerged_adapters() {
            for adapter @ Adapter { rows, b, .. } in &adapters.each {
                let own_columns = |all: Operand<T>| all.columns(rows.start, rows.len());
                let term = Product::of(self.shrink(adapter, input)?, b.operand().transposed());
                let term = term.times(multiplier * adapters.scale).plus(addend.map(own_columns));
                self.blas.run(self.gpu, term, own_columns(output))?;
            }
            addend = Some(output);
        }
        let product = Product::of(input, self.weights_of(matrix)?.transposed());
        self.blas.run(self.gpu, product.times(multiplier).plus(addend), output)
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
        let (input, d_input) = (self.operand(input, columns), self.operand(d_input, columns));
        let (d_output, mut through_adapters) = (self.operand(d_output, rows), None);
        if let MatrixTraining::Merged { adapters, .. } | MatrixTraining::Unmerged(adapters) = &matrix.training {
            let scale = multiplier * adapters.scale;
            for adapter in &adapters.each {
                let d_shrunk = self.adapter_backward(adapter, scale, input, d_output)?;
                if matrix.unmerged_adapters().is_some() {
                    let term = Product::of(d_shrunk, adapter.a.operand()).times(scale);
                    self.blas.run(self.gpu, term.plus(through_adapters), d_input)?;
                    through_adapters = Some(d_input);
                }
            }
        }
        if let Some(d_matrix) = self.d_matrix(matrix) {
            self.accumulate(
                Product::of(d_output.transposed(), input).times(multiplier),
                Operand::new(d_matrix, rows, columns),
            )?;
        }
        let product = Product::of(d_output, self.weights_of(matrix)?).times(multiplier);
        self.blas.run(self.gpu, product.plus(through_adapters), d_input)
    }

    /// `input A'`, until the next use of `LearnerBuffers::low_rank`.
    fn shrink(&self, adapter: &Adapter, input: Operand<Half>) -> Result<Operand<Half>> {
        let shrunk = self.operand(self.buffers.low_rank, adapter.a.rows);
        self.blas.run(self.gpu, Product::of(input, adapter.a.operand().transposed()), shrunk)?;
        Ok(shrunk)
    }

    /// Goes through products of `rank` columns, and never forms the whole matrix's gradient. Returns `d_output B`.
    fn adapter_backward(
        &self,
        adapter: &Adapter,
        scale: f32,
        input: Operand<Half>,
        d_output: Operand<Half>,
    ) -> Result<Operand<Half>> {
        let Adapter { rows, a, b } = adapter;
        let (gradient, d_output) = (self.buffers.gradient, d_output.columns(rows.start, rows.len()));
        let shrunk = self.shrink(adapter, input)?;
        self.accumulate(Product::of(d_output.transposed(), shrunk).times(scale), b.gradient(gradient))?;
        let d_shrunk = shrunk;
        self.blas.run(self.gpu, Product::of(d_output, b.operand()), d_shrunk)?;
        self.accumulate(Product::of(d_shrunk.transposed(), input).times(scale), a.gradient(gradient))?;
        Ok(d_shrunk)
    }

    /// `None` unless the matrix itself is trained.
    pub fn d_matrix(&self, matrix: &Matrix) -> Option<Buffer<f32>> {
        let is_trained = matches!(matrix.training, MatrixTraining::Full { .. });
        is_trained.then(|| self.buffers.gradient.slice(matrix.offset, matrix.elements()))
    }

    pub fn accumulate(&self, product: Product<f32>, total: Operand<f32>) -> Result<()> {
        self.blas.run(self.gpu, product.plus(total), total)
    }

    /// A matrix that is held only quantized is dequantized into scratch memory, which the next such call overwrites.
    fn weights_of(&self, matrix: &Matrix) -> Result<Operand<Half>> {
        let Storage::Quantized(_) = matrix.storage else { return Ok(matrix.operand()) };
        Ok(Operand::new(self.dequantize(matrix.for_engine())?, matrix.shape.rows, matrix.shape.columns))
    }

    /// Hands `work` the embedding or the head in 16 bits, with the ids of those rows. One that is held only quantized
    /// comes in slices, as it is several times the size of any other matrix.
    pub fn for_vocabulary_slices(
        &self,
        matrix: &Matrix,
        work: impl Fn(Range<usize>, Buffer<Half>) -> Result<()>,
    ) -> Result<()> {
        let (vocab, most) = (matrix.shape.rows, vocabulary_slice_rows(matrix.shape.columns));
        let Storage::Quantized(_) = matrix.storage else { return work(0..vocab, matrix.half()) };
        (0..vocab).step_by(most).try_for_each(|first| {
            let ids = first..vocab.min(first + most);
            work(ids.clone(), self.dequantize(matrix.for_engine().rows(first, ids.len()))?)
        })
    }

    fn dequantize(&self, matrix: EngineMatrix) -> Result<Buffer<Half>> {
        let scratch = self.buffers.dequantized.first(matrix.shape.rows * matrix.shape.columns);
        self.kernels.quantize.dequantize(self.gpu, matrix, scratch)?;
        Ok(scratch)
    }

    fn operand<T>(&self, buffer: Buffer<T>, columns: usize) -> Operand<T> {
        Operand::new(buffer, self.rows(), columns)
    }
}

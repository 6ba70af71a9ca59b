//! Brings weights to the copies that the engine and the learner read: from the files once, then after each update.

use std::ops::Range;

use anyhow::Result;

use super::matrix::{Matrix, MatrixTraining, Storage};
use super::network::Network;
use super::ops::{Convert, LoraMerge, Rows};
use super::runtime::{Buffer, Carver, Compiler, Gpu, HostBuffer};
use super::weights::{Trained, Weights};
use crate::backend::{Precision, Setup};
use crate::model::{Joined, Layout, Role, Rotary, Stored, StoredType, TensorSpec, WeightSource, kept_blocks};

/// A matrix loads in chunks of about this size, so that a quantized one is never on the card unquantized.
const CHUNK_ELEMENTS: usize = if cfg!(test) { 1 << 14 } else { 1 << 24 };

#[derive(Clone, Copy)]
pub struct TransferBuffers {
    /// A chunk, or a whole matrix that is being merged or has come from the host.
    values: Buffer<f32>,
    /// A chunk as its file has it, or the rows being quantized as ggml's blocks.
    bytes: Buffer<u8>,
}

impl TransferBuffers {
    pub fn carve(carver: &mut Carver, weights: &Weights) -> Self {
        let (mut values, mut bytes) = (0, 0);
        for matrix in weights.matrices.values() {
            let (all_rows, columns) = (matrix.shape.rows, matrix.shape.columns);
            let chunk_rows = all_rows.min(chunk_rows(columns));
            let stored_rows = if matrix.changes() { all_rows } else { chunk_rows };
            if !matches!(matrix.training, MatrixTraining::Full { master: Some(_) }) {
                values = values.max(stored_rows * columns);
            }
            let quantized = matrix.parts.iter().filter(|_| matrix.is_quantized());
            let row_bytes = quantized.map(|rows| rows.format.row_bytes(columns)).max().unwrap_or(0);
            bytes = bytes.max(stored_rows * row_bytes).max(2 * chunk_rows * columns);
        }
        Self { values: carver.take(values), bytes: carver.take(bytes) }
    }
}

/// The rows that go to the card at once. They are whole bands, which are quantized together.
fn chunk_rows(columns: usize) -> usize {
    (CHUNK_ELEMENTS / columns).next_multiple_of(64).max(64)
}

pub struct Transfer {
    convert: Convert,
    merge: Option<LoraMerge>,
    buffers: TransferBuffers,
    /// The f32 weights of the matrices whose master is not on the card.
    host_weights: HostBuffer,
}

impl Transfer {
    pub fn new(compiler: &Compiler, setup: &Setup, buffers: TransferBuffers) -> Self {
        let merge = setup.lora().filter(|lora| lora.merged).map(|lora| LoraMerge::new(compiler, lora));
        Self { convert: Convert::new(compiler), merge, buffers, host_weights: HostBuffer::default() }
    }

    pub fn with_host_weights(self, host_weights: HostBuffer) -> Self {
        Self { host_weights, ..self }
    }

    pub fn load(&self, gpu: &Gpu, network: &Network, source: &dyn WeightSource) -> Result<()> {
        let Network { config, weights, .. } = network;
        let rotary_dim = config.heads().rotary_dim;
        for &(rotary, table) in &weights.cos_sin {
            gpu.upload(&rotary.cos_sin(rotary_dim, 0..table.len() / Rotary::width(rotary_dim)), table)?;
        }
        for parameter in Layout::model(config).parameters() {
            if parameter.role() == Role::Vector {
                self.load_vector(gpu, source, parameter, weights.vector(parameter.key()).values)?;
                continue;
            }
            let matrix = weights.matrix(parameter.key());
            parameter.tensors.iter().try_for_each(|tensor| self.load_tensor(gpu, network, source, matrix, tensor))?;
            if matrix.changes() {
                self.publish(gpu, network, matrix)?;
            } else {
                Self::match_engine(gpu, network, matrix)?;
            }
        }
        gpu.synchronize()
    }

    /// Fills the buffers that `reference` does not share with `policy`, before that is trained.
    pub fn keep_starting_values(gpu: &Gpu, policy: &Weights, reference: &Weights) -> Result<()> {
        for (&key, matrix) in policy.matrices.iter().filter(|(_, matrix)| matrix.starting_storage().is_none()) {
            gpu.copy(matrix.half(), reference.matrix(key).half())?;
        }
        for (&key, vector) in policy.vectors.iter().filter(|(_, vector)| vector.trained_at.is_some()) {
            gpu.copy(vector.values, reference.vector(key).values)?;
        }
        gpu.synchronize()
    }

    /// Vectors need nothing: a trained one is read where Adam keeps it.
    pub fn update(&self, gpu: &Gpu, trained: Trained, network: &Network) -> Result<()> {
        if let Some(factors) = trained.factors {
            self.convert.to_half(gpu, trained.adam.weights, 0, factors)?;
        }
        for matrix in network.weights.matrices.values().filter(|matrix| matrix.changes()) {
            self.publish(gpu, network, matrix)?;
        }
        gpu.synchronize()
    }

    fn load_vector(&self, gpu: &Gpu, source: &dyn WeightSource, parameter: Joined<'_>, to: Buffer<f32>) -> Result<()> {
        parameter.tensors.iter().try_for_each(|tensor| {
            let to = to.skip(tensor.offset - parameter.range().start);
            self.upload(gpu, &source.tensor(tensor)?, 0..tensor.elements(), to)
        })
    }

    /// Of a matrix that changes, this fills only what `publish` starts from.
    fn load_tensor(
        &self,
        gpu: &Gpu,
        network: &Network,
        source: &dyn WeightSource,
        matrix: &Matrix,
        tensor: &TensorSpec,
    ) -> Result<()> {
        let (columns, all) = (matrix.shape.columns, matrix.rows_of(tensor));
        let chunks = all.range.clone().step_by(chunk_rows(columns));
        let chunks = chunks.map(|first| Rows { range: first..all.range.end.min(first + chunk_rows(columns)), ..all });
        let within_tensor = |rows: &Rows, row_size: usize| {
            (rows.range.start - all.range.start) * row_size..(rows.range.end - all.range.start) * row_size
        };
        if matches!(matrix.storage, Storage::Quantized(_))
            && let Some(blocks) = kept_blocks(source, tensor, all.format)?
        {
            return chunks.into_iter().try_for_each(|rows| {
                let blocks =
                    gpu.upload(&blocks[within_tensor(&rows, all.format.row_bytes(columns))], self.buffers.bytes)?;
                network.kernels.quantize.pack(gpu, &rows, blocks, matrix.for_engine())
            });
        }
        let stored = source.tensor(tensor)?;
        for rows in chunks {
            let (start, elements) = (rows.range.start * columns, within_tensor(&rows, columns));
            if let MatrixTraining::Full { master: Some(master) } = matrix.training {
                self.upload(gpu, &stored, elements, master.skip(start))?;
                continue;
            }
            let values = self.buffers.values.first(elements.len());
            self.upload(gpu, &stored, elements, values)?;
            match matrix.training {
                MatrixTraining::Full { .. } => {
                    gpu.copy_to_host(values, self.host_weights.slice(matrix.offset + start, values.len()))?;
                }
                MatrixTraining::Merged { base, .. } => {
                    self.convert.to_half(gpu, values, matrix.offset + start, base.skip(start))?;
                }
                _ => self.store(gpu, network, matrix, &rows, values)?,
            }
        }
        Ok(())
    }

    fn upload(&self, gpu: &Gpu, stored: &Stored<'_>, elements: Range<usize>, to: Buffer<f32>) -> Result<()> {
        let bytes = |size: usize| &stored.bytes[elements.start * size..elements.end * size];
        let widen =
            |precision| self.convert.to_f32(gpu, gpu.upload(bytes(2), self.buffers.bytes)?.cast(), precision, to);
        match stored.dtype {
            StoredType::F32 => gpu.upload(bytes(4), to.cast()).map(drop),
            StoredType::Bf16 => widen(Precision::Bf16),
            StoredType::F16 => widen(Precision::Fp16),
        }
    }

    /// From a changing matrix's f32 values, which LoRA first merges, to its storage.
    fn publish(&self, gpu: &Gpu, network: &Network, matrix: &Matrix) -> Result<()> {
        let columns = matrix.shape.columns;
        let values = match (&matrix.training, &self.merge) {
            (MatrixTraining::Full { master: Some(master) }, _) => *master,
            (MatrixTraining::Full { master: None }, _) => {
                gpu.copy_from_host(self.host_weights.slice(matrix.offset, matrix.elements()), self.buffers.values)?;
                self.buffers.values
            }
            (MatrixTraining::Merged { base, adapters }, Some(merge)) => {
                for adapter in &adapters.each {
                    let (start, to) = (adapter.rows.start * columns, self.buffers.values);
                    merge.run(gpu, base.skip(start), adapter.a.master, adapter.b.master, to.skip(start))?;
                }
                self.buffers.values
            }
            _ => unreachable!("this matrix never changes"),
        };
        for rows in &matrix.parts {
            self.store(
                gpu,
                network,
                matrix,
                rows,
                values.slice(rows.range.start * columns, rows.range.len() * columns),
            )?;
        }
        Self::match_engine(gpu, network, matrix)
    }

    /// `values` has only these rows.
    fn store(&self, gpu: &Gpu, network: &Network, matrix: &Matrix, rows: &Rows, values: Buffer<f32>) -> Result<()> {
        if matrix.is_quantized() {
            network.kernels.quantize.run(gpu, values, rows, self.buffers.bytes, matrix.for_engine())?;
        }
        if let Storage::Half(half) | Storage::Both { half, matched: false, .. } = matrix.storage {
            let start = rows.range.start * matrix.shape.columns;
            self.convert.to_half(gpu, values, matrix.offset + start, half.skip(start))?;
        }
        Ok(())
    }

    /// Under matched training, once all rows are stored.
    fn match_engine(gpu: &Gpu, network: &Network, matrix: &Matrix) -> Result<()> {
        let Storage::Both { half, matched: true, .. } = matrix.storage else { return Ok(()) };
        network.kernels.quantize.dequantize(gpu, matrix.for_engine(), half)
    }
}

//! Brings weights to the copies that the engine and the learner read: from the files once, then after each update.

use anyhow::Result;

use super::matrix::{Matrix, MatrixTraining, Storage};
use super::network::Network;
use super::ops::{Convert, LoraMerge, Quantize};
use super::runtime::{Buffer, Carver, Compiler, Gpu};
use super::weights::{Trained, Weights};
use crate::backend::{Precision, Setup};
use crate::model::{Joined, Layout, Role, Rotary, StoredType, WeightSource};

#[derive(Clone, Copy)]
pub struct TransferBuffers {
    /// One matrix that has no f32 copy of its own.
    values: Buffer<f32>,
    /// A tensor as its file has it, or a matrix as ggml's blocks.
    bytes: Buffer<u8>,
}

impl TransferBuffers {
    pub fn carve(carver: &mut Carver, weights: &Weights) -> Self {
        let matrices = || weights.matrices.values();
        let without_master = matrices().filter(|matrix| !matches!(matrix.training, MatrixTraining::Full { .. }));
        let bytes = matrices().map(|matrix| Quantize::block_bytes(matrix.shape).max(2 * matrix.elements()));
        Self {
            values: carver.take(without_master.map(Matrix::elements).max().unwrap_or(0)),
            bytes: carver.take(bytes.max().unwrap_or(0)),
        }
    }
}

pub struct Transfer {
    convert: Convert,
    merge: Option<LoraMerge>,
    buffers: TransferBuffers,
}

impl Transfer {
    pub fn new(compiler: &Compiler, setup: &Setup, buffers: TransferBuffers) -> Self {
        let merge = setup.lora().map(|lora| LoraMerge::new(compiler, lora));
        Self { convert: Convert::new(compiler), merge, buffers }
    }

    pub fn load(&self, gpu: &Gpu, network: &Network, source: &dyn WeightSource) -> Result<()> {
        let Network { config, weights, .. } = network;
        let head_dim = config.heads().dim;
        for &(rotary, table) in &weights.cos_sin {
            gpu.upload(&rotary.cos_sin(head_dim, 0..table.len() / Rotary::width(head_dim)), table)?;
        }
        for parameter in Layout::model(config).parameters() {
            if parameter.role() == Role::Vector {
                self.upload(gpu, source, parameter, weights.vector(parameter.key()).values)?;
                continue;
            }
            let matrix = weights.matrix(parameter.key());
            self.upload(gpu, source, parameter, self.f32_values(matrix))?;
            if let MatrixTraining::Lora { base, .. } = matrix.training {
                self.convert.to_half(gpu, self.f32_values(matrix), matrix.offset, base)?;
            }
            self.publish(gpu, network, matrix)?;
        }
        gpu.synchronize()
    }

    /// Fills the buffers that `reference` does not share with `policy`, before that is trained.
    pub fn keep_starting_values(gpu: &Gpu, policy: &Weights, reference: &Weights) -> Result<()> {
        for (&key, matrix) in policy.matrices.iter().filter(|(_, matrix)| matrix.starting_values().is_none()) {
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
        let matrices = network.weights.matrices.values();
        for matrix in matrices.filter(|matrix| !matches!(matrix.training, MatrixTraining::Frozen)) {
            self.publish(gpu, network, matrix)?;
        }
        gpu.synchronize()
    }

    fn f32_values(&self, matrix: &Matrix) -> Buffer<f32> {
        match matrix.training {
            MatrixTraining::Full { master } => master,
            MatrixTraining::Frozen | MatrixTraining::Lora { .. } => self.buffers.values.first(matrix.elements()),
        }
    }

    fn upload(&self, gpu: &Gpu, source: &dyn WeightSource, parameter: Joined<'_>, to: Buffer<f32>) -> Result<()> {
        for tensor in parameter.tensors {
            let (stored, to) = (source.tensor(tensor)?, to.skip(tensor.offset - parameter.range().start));
            let widen = |precision| {
                self.convert.to_f32(gpu, gpu.upload(&stored.bytes, self.buffers.bytes)?.cast(), precision, to)
            };
            match stored.dtype {
                StoredType::F32 => gpu.upload(&stored.bytes, to.cast()).map(drop),
                StoredType::Bf16 => widen(Precision::Bf16),
                StoredType::F16 => widen(Precision::Fp16),
            }?;
        }
        Ok(())
    }

    /// From a matrix's f32 values, which LoRA first merges, to its storage.
    fn publish(&self, gpu: &Gpu, network: &Network, matrix: &Matrix) -> Result<()> {
        let values = self.f32_values(matrix);
        if let (MatrixTraining::Lora { base, adapters, .. }, Some(merge)) = (&matrix.training, &self.merge) {
            for adapter in adapters {
                let start = adapter.rows.start * matrix.shape.columns;
                merge.run(gpu, base.skip(start), adapter.a.master, adapter.b.master, values.skip(start))?;
            }
        }
        let quantizer = || &network.kernels.quantizers[&matrix.shape.format];
        let quantize = || quantizer().run(gpu, values, self.buffers.bytes, matrix.for_engine());
        let round = |half| self.convert.to_half(gpu, values, matrix.offset, half);
        match matrix.storage {
            Storage::Half(half) => round(half),
            Storage::Quantized(_) => quantize(),
            Storage::Both { half, matched, .. } => {
                quantize()?;
                if matched { quantizer().dequantize(gpu, matrix.for_engine(), half) } else { round(half) }
            }
        }
    }
}

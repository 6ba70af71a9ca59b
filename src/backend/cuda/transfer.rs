//! Brings weights to the copies that the engine and the learner read: from the files once, then after each update.

use anyhow::Result;

use super::Resident;
use super::ops::{Convert, LoraMerge, Quantize, Rope};
use super::places::{Matrix, Places};
use super::runtime::{Buffer, Carver, Compiler};
use crate::backend::{Precision, Setup};
use crate::model::{Role, StoredType, TensorSpec, WeightSource};
use crate::quant::Format;

#[derive(Clone, Copy)]
pub struct TransferBuffers {
    /// One matrix that has no f32 copy of its own.
    wide: Buffer<f32>,
    /// A tensor as its file has it, or a matrix as ggml's blocks.
    bytes: Buffer<u8>,
}

impl TransferBuffers {
    pub fn carve(carver: &mut Carver, setup: &Setup, places: &Places) -> Self {
        let largest = |size: fn(&Matrix) -> usize| places.matrices.iter().map(size).max().unwrap_or(0);
        let has_wide_copies = setup.training.is_some() && setup.lora().is_none();
        Self {
            wide: carver.take(if has_wide_copies { 0 } else { largest(Matrix::elements) }),
            bytes: carver.take(largest(|matrix| Quantize::block_bytes(matrix.shape).max(2 * matrix.elements()))),
        }
    }
}

pub struct Transfer {
    convert: Convert,
    merge: Option<LoraMerge>,
    quantizers: Vec<(Format, Quantize)>,
    buffers: TransferBuffers,
}

impl Transfer {
    pub fn new(compiler: &Compiler, setup: &Setup, buffers: TransferBuffers) -> Self {
        let formats =
            [setup.weights, setup.weights.for_vocabulary()].into_iter().filter(|&format| format != Format::Native);
        Self {
            convert: Convert::new(compiler),
            merge: setup.lora().map(|lora| LoraMerge::new(compiler, lora)),
            quantizers: formats.map(|format| (format, Quantize::new(compiler, format))).collect(),
            buffers,
        }
    }

    pub fn load(&self, resident: &Resident, source: &dyn WeightSource) -> Result<()> {
        let Resident { gpu, setup, places, weights, .. } = resident;
        let current = &weights.current;
        gpu.upload(&Rope::turns(&setup.config, current.turns.len() / setup.config.head_dim), current.turns)?;
        for vector in places.layout.tensors.iter().filter(|tensor| tensor.role == Role::Vector) {
            self.upload(resident, source, vector, current.vectors.skip(vector.offset - places.vectors_start))?;
        }
        for (index, matrix) in places.matrices.iter().enumerate() {
            let wide = self.wide(resident, matrix);
            for tensor in &matrix.tensors {
                self.upload(resident, source, tensor, wide.skip(tensor.offset - matrix.offset()))?;
            }
            if !matrix.factors.is_empty() {
                self.convert.narrow(gpu, wide, matrix.offset(), weights.base[index])?;
            }
            self.publish(resident, index)?;
        }
        if let Some(reference) = &weights.reference {
            gpu.copy(current.vectors, reference.vectors)?;
            let copies = current.matrices.iter().zip(&reference.matrices);
            copies.filter(|(from, to)| from != to).try_for_each(|(&from, &to)| gpu.copy(from, to))?;
        }
        gpu.synchronize()
    }

    pub fn update(&self, resident: &Resident) -> Result<()> {
        let Resident { gpu, places, weights, .. } = resident;
        if self.merge.is_some() {
            self.convert.narrow(gpu, resident.trained()?.weights, 0, weights.adapter)?;
        }
        for (index, matrix) in places.matrices.iter().enumerate() {
            if self.merge.is_none() || !matrix.factors.is_empty() {
                self.publish(resident, index)?;
            }
        }
        gpu.synchronize()
    }

    fn wide(&self, resident: &Resident, matrix: &Matrix) -> Buffer<f32> {
        match resident.weights.trained {
            Some(state) if self.merge.is_none() => state.weights.slice(matrix.offset(), matrix.elements()),
            _ => self.buffers.wide.first(matrix.elements()),
        }
    }

    fn upload(
        &self,
        resident: &Resident,
        source: &dyn WeightSource,
        tensor: &TensorSpec,
        to: Buffer<f32>,
    ) -> Result<()> {
        let (gpu, stored) = (&resident.gpu, source.tensor(tensor)?);
        let precision = match stored.dtype {
            StoredType::F32 => return gpu.upload(&stored.bytes, to.cast()).map(drop),
            StoredType::Bf16 => Precision::Bf16,
            StoredType::F16 => Precision::Fp16,
        };
        self.convert.widen(gpu, gpu.upload(&stored.bytes, self.buffers.bytes)?.cast(), precision, to)
    }

    /// From a matrix's f32 values, merged first if it has factors, to the engine and the learner.
    fn publish(&self, resident: &Resident, index: usize) -> Result<()> {
        let Resident { gpu, setup, places, weights, .. } = resident;
        let (matrix, engine, narrow) =
            (&places.matrices[index], weights.engine[index], weights.current.matrices[index]);
        let wide = self.wide(resident, matrix);
        if let Some(merge) = &self.merge {
            let trained = resident.trained()?.weights;
            for (tensor, factors) in matrix.tensors.iter().zip(&matrix.factors) {
                let [a, b] = factors.each_ref().map(|factor| trained.slice(factor.offset, factor.elements()));
                let start = tensor.offset - matrix.offset();
                merge.run(gpu, weights.base[index].skip(start), a, b, wide.skip(start))?;
            }
        }
        if let Some((_, quantizer)) = self.quantizers.iter().find(|(format, _)| *format == matrix.shape.format) {
            quantizer.run(gpu, wide, self.buffers.bytes, engine)?;
            match setup.training {
                None => return Ok(()),
                Some(training) if training.matched => return quantizer.dequantize(gpu, engine, narrow),
                Some(_) => {}
            }
        }
        self.convert.narrow(gpu, wide, matrix.offset(), narrow)
    }
}

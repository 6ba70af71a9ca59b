//! One matrix on the card: the copies that are multiplied by, and where its new values come from.

use std::ops::Range;

use super::ops::{EngineMatrix, Epilogue, MatrixShape};
use super::runtime::{Buffer, Half, Operand};
use crate::model::{Joined, Param};
use crate::quant::Format;

pub struct Matrix {
    /// With the engine's format.
    pub shape: MatrixShape,
    /// Its place in `Layout::model`.
    pub offset: usize,
    pub storage: Storage,
    pub training: MatrixTraining,
}

#[derive(Clone, Copy)]
pub enum Storage {
    /// One row-major copy, for the engine and the learner alike.
    Half(Buffer<Half>),
    /// For a model that is not trained. The learner's passes dequantize it each time.
    Quantized(Buffer<u8>),
    /// The engine's copy and the learner's. If `matched`, the second is the first, dequantized.
    Both { quantized: Buffer<u8>, half: Buffer<Half>, matched: bool },
}

pub enum MatrixTraining {
    Frozen,
    /// `master` is its part of Adam's f32 weights. Its gradient stands at the matrix's `offset`.
    Full {
        master: Buffer<f32>,
    },
    /// The storage holds `base + scale B A`, merged anew after each update.
    Lora {
        base: Buffer<Half>,
        scale: f32,
        adapters: Vec<Adapter>,
    },
}

/// LoRA's factors for one of the tensors that a matrix joins.
pub struct Adapter {
    pub rows: Range<usize>,
    /// `[rank, columns]`
    pub a: Factor,
    /// `[rows, rank]`
    pub b: Factor,
}

pub struct Factor {
    /// Its place in `Layout::adapter`, and so in the gradient.
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
    pub master: Buffer<f32>,
    pub half: Buffer<Half>,
}

/// The engine folds into each product what the layer does with it next.
pub fn matrix_shape(matrix: Joined<'_>, format: Format) -> MatrixShape {
    let epilogue = match matrix.key().param {
        Param::AttentionOut | Param::Down => Epilogue::Residual,
        Param::GateUp => Epilogue::SwiGlu,
        _ => Epilogue::Store,
    };
    MatrixShape { format, epilogue, rows: matrix.rows(), columns: matrix.columns() }
}

impl Matrix {
    pub fn elements(&self) -> usize {
        self.shape.rows * self.shape.columns
    }

    pub fn for_engine(&self) -> EngineMatrix {
        let bytes = match self.storage {
            Storage::Half(half) => half.cast(),
            Storage::Quantized(quantized) | Storage::Both { quantized, .. } => quantized,
        };
        EngineMatrix { shape: self.shape, bytes }
    }

    pub fn half(&self) -> Buffer<Half> {
        match self.storage {
            Storage::Half(half) | Storage::Both { half, .. } => half,
            Storage::Quantized(_) => unreachable!("this matrix has no 16-bit copy"),
        }
    }

    /// For cuBLASLt.
    pub fn operand(&self) -> Operand<Half> {
        Operand::new(self.half(), self.shape.rows, self.shape.columns)
    }

    /// A buffer that holds the learner's starting values for the whole run, if one does anyway.
    pub fn starting_values(&self) -> Option<Buffer<Half>> {
        match (&self.training, self.storage) {
            (MatrixTraining::Frozen, _) => Some(self.half()),
            (MatrixTraining::Full { .. }, _) | (_, Storage::Both { matched: true, .. }) => None,
            (MatrixTraining::Lora { base, .. }, _) => Some(*base),
        }
    }
}

impl Factor {
    pub fn operand(&self) -> Operand<Half> {
        Operand::new(self.half, self.rows, self.columns)
    }

    /// Its part of the whole `gradient`.
    pub fn gradient(&self, gradient: Buffer<f32>) -> Operand<f32> {
        Operand::new(gradient.skip(self.offset), self.rows, self.columns)
    }
}

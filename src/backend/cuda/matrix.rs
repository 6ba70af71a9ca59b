//! One matrix on the card: the copies that are multiplied by, and where its new values come from.

use std::ops::Range;

use super::ops::{EngineMatrix, Epilogue, MatrixShape, Rows, UnitFormat};
use super::runtime::{Buffer, Half, Operand};
use crate::model::{Formats, Joined, Param, TensorSpec};

pub struct Matrix {
    /// With the engine's format.
    pub shape: MatrixShape,
    /// Its place in `Layout::model`.
    pub offset: usize,
    /// All its rows, in runs of one format.
    pub parts: Vec<Rows>,
    pub storage: Storage,
    pub training: MatrixTraining,
}

#[derive(Clone, Copy)]
pub enum Storage {
    /// One row-major copy, for the engine and the learner alike.
    Half(Buffer<Half>),
    /// For weights that never change. The learner's passes dequantize it each time.
    Quantized(Buffer<u8>),
    /// The engine's copy and the learner's. If `matched`, the second is the first, dequantized.
    Both { quantized: Buffer<u8>, half: Buffer<Half>, matched: bool },
}

pub enum MatrixTraining {
    Frozen,
    /// `master` is its part of Adam's f32 weights, unless they are on the host. Its gradient stands at its `offset`.
    Full {
        master: Option<Buffer<f32>>,
    },
    /// The storage holds `base + scale B A`, merged anew after each update.
    Merged {
        base: Buffer<Half>,
        adapters: Adapters,
    },
    /// The storage holds the base, and each product adds the adapters' term.
    Unmerged(Adapters),
}

pub struct Adapters {
    pub scale: f32,
    /// Together they cover the matrix's rows.
    pub each: Vec<Adapter>,
    /// All their factors in 16 bits, one after another.
    pub factors: Buffer<Half>,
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
pub fn matrix_shape(matrix: Joined<'_>, formats: &Formats) -> MatrixShape {
    let epilogue = match matrix.key().param {
        Param::AttentionOut | Param::DeltaOut | Param::Down => Epilogue::Residual,
        Param::GateUp => Epilogue::SwiGlu,
        _ => Epilogue::Store,
    };
    let format = UnitFormat::holding(matrix.tensors.iter().map(|tensor| formats.of(tensor)));
    MatrixShape { format, epilogue, rows: matrix.rows(), columns: matrix.columns() }
}

pub fn matrix_parts(matrix: Joined<'_>, formats: &Formats) -> Vec<Rows> {
    let part = |tensors: &[TensorSpec]| {
        let first = (tensors[0].offset - matrix.range().start) / matrix.columns();
        Rows { range: first..first + Joined { tensors }.rows(), format: formats.of(&tensors[0]) }
    };
    matrix.tensors.chunk_by(|left, right| formats.of(left) == formats.of(right)).map(part).collect()
}

impl Matrix {
    pub fn elements(&self) -> usize {
        self.shape.rows * self.shape.columns
    }

    pub fn is_quantized(&self) -> bool {
        self.shape.format != UnitFormat::NATIVE
    }

    /// Whether an update changes its storage.
    pub fn changes(&self) -> bool {
        matches!(self.training, MatrixTraining::Full { .. } | MatrixTraining::Merged { .. })
    }

    pub fn unmerged_adapters(&self) -> Option<&Adapters> {
        if let MatrixTraining::Unmerged(adapters) = &self.training { Some(adapters) } else { None }
    }

    /// One of the tensors that it joins.
    pub fn rows_of(&self, tensor: &TensorSpec) -> Rows {
        let first = (tensor.offset - self.offset) / self.shape.columns;
        let part = self.parts.iter().find(|part| part.range.contains(&first)).expect("the parts cover the matrix");
        Rows { range: first..first + tensor.shape[0], format: part.format }
    }

    /// Without any adapter that is not merged into it.
    pub fn for_engine(&self) -> EngineMatrix {
        let bytes = match self.storage {
            Storage::Half(half) => half.cast(),
            Storage::Quantized(quantized) | Storage::Both { quantized, .. } => quantized,
        };
        EngineMatrix::new(self.shape, bytes)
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

    /// What holds the learner's starting values for the whole run, if something does anyway.
    pub fn starting_storage(&self) -> Option<Storage> {
        match (&self.training, self.storage) {
            (MatrixTraining::Frozen | MatrixTraining::Unmerged(_), storage) => Some(storage),
            (MatrixTraining::Full { .. }, _) | (_, Storage::Both { matched: true, .. }) => None,
            (MatrixTraining::Merged { base, .. }, _) => Some(Storage::Half(*base)),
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

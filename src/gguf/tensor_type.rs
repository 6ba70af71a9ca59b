//! The types of tensor that are read from a GGUF or written to one.

use std::fmt;

use half::{bf16, f16};

use crate::model::StoredType;
use crate::quant::{self, Format};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TensorType {
    Plain(StoredType),
    Blocks(Format),
}

/// By ggml's number.
const TYPES: [(u32, TensorType); 14] = [
    (0, TensorType::Plain(StoredType::F32)),
    (1, TensorType::Plain(StoredType::F16)),
    (30, TensorType::Plain(StoredType::Bf16)),
    (8, TensorType::Blocks(Format::Q8_0)),
    (6, TensorType::Blocks(Format::Q5_0)),
    (7, TensorType::Blocks(Format::Q5_1)),
    (2, TensorType::Blocks(Format::Q4_0)),
    (3, TensorType::Blocks(Format::Q4_1)),
    (10, TensorType::Blocks(Format::Q2K)),
    (11, TensorType::Blocks(Format::Q3K)),
    (12, TensorType::Blocks(Format::Q4K)),
    (13, TensorType::Blocks(Format::Q5K)),
    (14, TensorType::Blocks(Format::Q6K)),
    (15, TensorType::Blocks(Format::Q8K)),
];
/// Known only by name, for refusals.
const OTHERS: [(u32, &str); 18] = [
    (9, "Q8_1"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
];

impl TensorType {
    pub const F32: Self = Self::Plain(StoredType::F32);

    pub fn of_id(id: u32) -> Option<Self> {
        TYPES.iter().find(|(known, _)| *known == id).map(|&(_, kind)| kind)
    }

    pub fn id(self) -> u32 {
        TYPES.iter().find(|(_, known)| *known == self).expect("native weights are plain").0
    }

    pub fn name_of_other(id: u32) -> String {
        OTHERS.iter().find(|(known, _)| *known == id).map_or_else(|| format!("type {id}"), |&(_, name)| name.into())
    }

    pub fn all_names() -> String {
        TYPES.map(|(_, kind)| kind.to_string()).join(", ")
    }

    pub fn block_weights(self) -> usize {
        match self {
            Self::Plain(_) => 1,
            Self::Blocks(format) => format.block_weights(),
        }
    }

    /// `elements` are whole blocks.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Plain(StoredType::F32) => 4 * elements,
            Self::Plain(_) => 2 * elements,
            Self::Blocks(format) => format.row_bytes(elements),
        }
    }

    pub fn is_finite(self, bytes: &[u8]) -> bool {
        let pairs = || bytes.as_chunks().0.iter();
        match self {
            Self::Plain(StoredType::F32) => {
                bytes.as_chunks().0.iter().all(|&word| f32::from_le_bytes(word).is_finite())
            }
            Self::Plain(StoredType::F16) => pairs().all(|&pair| f16::from_le_bytes(pair).is_finite()),
            Self::Plain(StoredType::Bf16) => pairs().all(|&pair| bf16::from_le_bytes(pair).is_finite()),
            Self::Blocks(format) => bytes.chunks(format.block_bytes()).all(|block| quant::is_finite(format, block)),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => formatter.write_str(&format!("{dtype:?}").to_uppercase()),
            Self::Blocks(format) => formatter.write_str(&format.to_string().to_uppercase()),
        }
    }
}

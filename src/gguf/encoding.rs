//! The GGUF type that a tensor takes, and its bytes in that type.

use half::f16;
use rayon::prelude::*;

use super::tensor_type::TensorType;
use crate::model::{Stored, StoredType};
use crate::quant::{self, Block, Format};

const SHORT_BLOCK: usize = Format::SHORT_BLOCK;

/// Every quantized encoding starts from the engine's blocks, so that the file is as near to the trained model as the
/// type allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Plain(StoredType),
    /// The engine's blocks as they are.
    Blocks(Format),
    /// For `q8_k`, and for rows that do not divide by 256: GGUF cannot pad them.
    ShortBlocks(Format),
    /// For rows that do not divide by 32 either.
    Dequantized(Format),
}

impl Encoding {
    /// A block must lie within a `run` of columns, which is as a rule the whole row.
    pub fn of_matrix(format: Format, run: usize, dtype: StoredType) -> Self {
        match format {
            Format::Native => Self::Plain(dtype),
            _ if format != Format::Q8K && run.is_multiple_of(Format::BLOCK) => Self::Blocks(format),
            _ if run.is_multiple_of(SHORT_BLOCK) => Self::ShortBlocks(format),
            _ => Self::Dequantized(format),
        }
    }

    /// Whether a reader gets the very values that the engine ran.
    pub fn is_exact(self) -> bool {
        matches!(self, Self::Plain(_) | Self::Blocks(_) | Self::ShortBlocks(Format::Q8K))
    }

    pub fn tensor_type(self) -> TensorType {
        match self {
            Self::Plain(dtype) => TensorType::Plain(dtype),
            Self::Dequantized(_) => TensorType::Plain(StoredType::F16),
            Self::ShortBlocks(Format::Q4K) => TensorType::Blocks(Format::Q4_1),
            Self::ShortBlocks(Format::Q5K) => TensorType::Blocks(Format::Q5_1),
            Self::ShortBlocks(_) => TensorType::Blocks(Format::Q8_0),
            Self::Blocks(format) => TensorType::Blocks(format),
        }
    }

    pub fn encode(self, stored: Stored, offset: usize, columns: usize) -> Vec<u8> {
        match self {
            Self::Plain(dtype) => stored.converted(dtype, offset).bytes.into_owned(),
            Self::Blocks(format) => quant::quantize(format, &stored.to_f32(), columns),
            Self::ShortBlocks(format) => {
                let blocks = quant::quantize(format, &stored.to_f32(), columns);
                let rows = blocks.par_chunks(format.row_bytes(columns));
                rows.map(|row| short_blocks(format, row, columns)).collect::<Vec<_>>().concat()
            }
            Self::Dequantized(format) => {
                let blocks = quant::quantize(format, &stored.to_f32(), columns);
                quant::dequantize(format, &blocks, columns).into_iter().flat_map(half_bytes).collect()
            }
        }
    }
}

fn half_bytes(value: f32) -> [u8; 2] {
    f16::from_f32(value).to_le_bytes()
}

fn short_blocks(format: Format, row: &[u8], columns: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (first_column, packed) in (0..).step_by(Format::BLOCK).zip(row.chunks(format.block_bytes())) {
        let block = Block::unpack(format, packed);
        let values = block.values();
        for start in (0..Format::BLOCK.min(columns - first_column)).step_by(SHORT_BLOCK) {
            let (group, codes) = (start / format.group(), &block.codes[start..][..SHORT_BLOCK]);
            match format {
                Format::Q8K => {
                    bytes.extend(half_bytes(block.scale(group)));
                    bytes.extend(codes.iter().map(|code| code ^ 0x80));
                }
                // Q5_1 and Q4_1 have the same grid; only its scale and min are rounded, to f16.
                Format::Q5K | Format::Q4K => {
                    bytes.extend([block.scale(group), -block.min(group)].map(half_bytes).as_flattened());
                    if format == Format::Q5K {
                        let fifth_bits = codes.iter().rev().fold(0, |bits, code| bits << 1 | u32::from(code >> 4));
                        bytes.extend(fifth_bits.to_le_bytes());
                    }
                    bytes.extend((0..16).map(|index| codes[index] & 15 | codes[index + 16] << 4));
                }
                // No short type has a scale for each 16 weights, so a finer grid stands in.
                _ => {
                    let values = &values[start..][..SHORT_BLOCK];
                    let scale = f16::from_f32(values.iter().map(|value| value.abs()).fold(0.0, f32::max) / 127.0);
                    let level = |value: &f32| (value / scale.to_f32()).round().clamp(-127.0, 127.0) as i8;
                    bytes.extend(scale.to_le_bytes());
                    bytes.extend(values.iter().map(|value| level(value).cast_unsigned()));
                }
            }
        }
    }
    bytes
}

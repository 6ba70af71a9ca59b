//! The GGUF type that a tensor takes, and its bytes in that type.

use half::f16;
use rayon::prelude::*;

use crate::model::{Stored, StoredType};
use crate::quant::{self, Block, Format};

/// Weights in a block of Q8_0, Q5_1 or Q4_1.
const SHORT_BLOCK: usize = 32;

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
    pub fn of_matrix(format: Format, columns: usize, dtype: StoredType) -> Self {
        match format {
            Format::Native => Self::Plain(dtype),
            _ if format != Format::Q8K && columns.is_multiple_of(Format::BLOCK) => Self::Blocks(format),
            _ if columns.is_multiple_of(SHORT_BLOCK) => Self::ShortBlocks(format),
            _ => Self::Dequantized(format),
        }
    }

    /// Whether a reader gets the very values that the engine ran.
    pub fn is_exact(self) -> bool {
        matches!(self, Self::Plain(_) | Self::Blocks(_) | Self::ShortBlocks(Format::Q8K))
    }

    pub fn ggml_type(self) -> GgmlType {
        let (name, id, block, block_bytes) = match self {
            Self::Plain(StoredType::F32) => ("F32", 0, 1, 4),
            Self::Plain(StoredType::F16) | Self::Dequantized(_) => ("F16", 1, 1, 2),
            Self::Plain(StoredType::Bf16) => ("BF16", 30, 1, 2),
            Self::ShortBlocks(Format::Q4K) => ("Q4_1", 3, SHORT_BLOCK, 20),
            Self::ShortBlocks(Format::Q5K) => ("Q5_1", 7, SHORT_BLOCK, 24),
            Self::ShortBlocks(_) => ("Q8_0", 8, SHORT_BLOCK, 34),
            Self::Blocks(format) => {
                let rank = format.bits() - 2;
                (["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"][rank], 10 + rank as u32, Format::BLOCK, format.block_bytes())
            }
        };
        GgmlType { name, id, block, block_bytes }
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

pub struct GgmlType {
    pub name: &'static str,
    pub id: u32,
    block: usize,
    block_bytes: usize,
}

impl GgmlType {
    pub fn bytes(&self, elements: usize) -> usize {
        elements / self.block * self.block_bytes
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

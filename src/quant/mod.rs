//! K-quant formats, in ggml's block layouts.

mod block;
mod format;
mod quantization;
mod search;
#[cfg(test)]
pub mod tests;

use rayon::prelude::*;

pub use block::{Block, is_finite};
pub use format::Format;
pub use quantization::Quantization;

/// Rows of `columns` values as ggml blocks, each row padded with zeros to whole blocks. `format` is a K-quant.
pub fn quantize(format: Format, values: &[f32], columns: usize) -> Vec<u8> {
    let row_bytes = format.row_bytes(columns);
    let mut blocks = vec![0; values.len() / columns * row_bytes];
    blocks.par_chunks_mut(row_bytes).zip(values.par_chunks(columns)).for_each(|(blocks, row)| {
        for (bytes, values) in blocks.chunks_mut(format.block_bytes()).zip(row.chunks(Format::BLOCK)) {
            let mut padded = [0.0; Format::BLOCK];
            padded[..values.len()].copy_from_slice(values);
            search::fit(format, &padded).pack(bytes);
        }
    });
    blocks
}

/// The rows that blocks stand for, without their padding.
pub fn dequantize(format: Format, blocks: &[u8], columns: usize) -> Vec<f32> {
    let row_bytes = format.row_bytes(columns);
    let mut values = vec![0.0; blocks.len() / row_bytes * columns];
    values.par_chunks_mut(columns).zip(blocks.par_chunks(row_bytes)).for_each(|(row, blocks)| {
        for (values, bytes) in row.chunks_mut(format.block_weights()).zip(blocks.chunks(format.block_bytes())) {
            if format.is_k_quant() {
                values.copy_from_slice(&Block::unpack(format, bytes).values()[..values.len()]);
            } else {
                values.copy_from_slice(&block::short_block_values(format, bytes)[..values.len()]);
            }
        }
    });
    values
}

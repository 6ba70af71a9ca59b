//! One launcher an operation. Making one starts its kernels compiling; running it checks its buffers' lengths.

mod adamw;
mod attention;
mod convert;
mod decode_attention;
mod embed;
mod log_softmax;
mod lookup;
mod lora_merge;
mod matmul;
mod quantize;
mod rms_norm;
mod rope;
mod sample;
mod sum_rows;
mod swiglu;
mod teams;
mod tiling;

pub use adamw::{AdamState, AdamW};
pub use attention::{Attended, Attention, AttentionTile};
pub use convert::Convert;
pub use decode_attention::{DecodeAttention, DecodeBatch, DecodeRow, PagedLayer, layer_page_bytes};
pub use embed::Embed;
pub use log_softmax::{LogSoftmax, RowScores};
pub use lookup::Lookup;
pub use lora_merge::LoraMerge;
pub use matmul::{EngineMatrix, Epilogue, FoldedStream, Matmul, MatrixShape, Output, Spill};
pub use quantize::Quantize;
pub use rms_norm::{ResidualGradient, RmsNorm};
pub use rope::{Rope, Rotation};
pub use sample::{Sample, SampleBuffers};
pub use sum_rows::{SumRows, VectorGradient};
pub use swiglu::SwiGlu;
pub use teams::Teams;
pub use tiling::Tiling;

use super::runtime::Source;
use crate::model::Heads;

/// Rows of logits are padded, so that any vocabulary keeps them aligned.
pub fn logits_stride(vocab: usize) -> usize {
    vocab.next_multiple_of(64)
}

fn with_heads(source: Source, heads: Heads) -> Source {
    source
        .define("HEADS", heads.query)
        .define("KV_HEADS", heads.kv)
        .define("HEAD_DIM", heads.dim)
        .define("QK_NORM", u8::from(heads.qk_norm))
        .define("QKV_BIAS", u8::from(heads.qkv_bias))
}

//! One launcher an operation. Making one starts its kernels compiling; running it checks its buffers' lengths.
//!
//! A size that both sides need is set here, and reaches the kernel as a macro. Where a kernel's design fixes it, the
//! kernel asserts its value.

mod adamw;
mod attention;
mod cascade;
mod convert;
mod decode_attention;
mod decode_blocks;
mod delta_buffers;
mod delta_decode;
mod delta_net;
mod draft;
mod embed;
mod folded_stream;
mod log_softmax;
mod lookup;
mod lora_merge;
mod lora_shrink;
mod matmul;
mod matrix;
mod paged_prefill;
mod pages;
mod quantize;
mod rms_norm;
mod rope;
mod sample;
mod sum_rows;
mod swiglu;
mod tiling;
mod workspace;

pub use adamw::{AdamState, AdamW};
pub use attention::{Attended, Attention, AttentionTile};
pub use cascade::Cascades;
pub use convert::Convert;
pub use decode_attention::{DecodeAttention, DecodeBatch, DecodeRow, Fed, SlotSpan};
#[cfg(test)]
pub use decode_blocks::{Block, Division};
pub use delta_buffers::{
    Chunked, DeltaChunk, DeltaRows, DeltaScratch, DeltaSegment, DeltaVectors, DeltaWeights, layer_state_bytes,
};
pub use delta_decode::{DeltaDecode, DeltaLayer, StatePool};
pub use delta_net::{DeltaNet, DeltaPass};
pub use draft::{DraftBuffers, Drafter};
pub use embed::Embed;
pub use folded_stream::FoldedStream;
pub use log_softmax::{LogSoftmax, RowScores};
pub use lookup::Lookup;
pub use lora_merge::LoraMerge;
pub use lora_shrink::{LoraShrink, LowRankTerm};
pub use matmul::{Matmul, Output, Prefetch};
pub use matrix::{EngineMatrix, Epilogue, MatrixShape, UnitFormat};
pub use paged_prefill::{PagedPrefill, PagedRows, PagedTile};
pub use pages::{PagedLayer, StoreKv, layer_page_bytes};
pub use quantize::{Quantize, Rows};
pub use rms_norm::{ResidualGradient, RmsNorm};
pub use rope::{Rope, Rotation};
pub use sample::{Sample, SampleBuffers};
pub use sum_rows::{SumRows, VectorGradient};
pub use swiglu::SwiGlu;
pub use tiling::Tiling;
pub use workspace::Workspace;

use super::runtime::{Half, Variant};
use crate::model::Heads;

const WARPGROUP_THREADS: usize = 128;
/// The tensor cores read tiles in slabs of this many columns; see warpgroup.cuh.
const SLAB_WIDTH: usize = 64;
const SLAB_ROW_BYTES: usize = SLAB_WIDTH * size_of::<Half>();
/// The channels of a head that one thread holds; see head_vector.cuh.
const LANE_CHANNELS: usize = 16;
const LOGITS_ALIGNMENT: usize = 64;

/// Rows of logits are padded, so that any vocabulary keeps them aligned.
pub fn logits_stride(vocab: usize) -> usize {
    vocab.next_multiple_of(LOGITS_ALIGNMENT)
}

/// Such heads leave attention less room, in registers and in shared memory, and take leaner tilings on every card.
pub fn are_wide(heads: Heads) -> bool {
    heads.dim > 128
}

fn with_heads(variant: Variant, heads: Heads) -> Variant {
    variant
        .define("HEADS", heads.query)
        .define("KV_HEADS", heads.kv)
        .define("HEAD_DIM", heads.dim)
        .define("ROTARY_DIM", heads.rotary_dim)
        .flag("WIDE_HEADS", are_wide(heads))
        .flag("GATED", heads.gated)
        .flag("QK_NORM", heads.qk_norm)
        .flag("ZERO_CENTERED_NORMS", heads.zero_centered_norms)
        .flag("QKV_BIAS", heads.qkv_bias)
        .define("LANE_CHANNELS", LANE_CHANNELS)
}

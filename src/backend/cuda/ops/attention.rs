//! FlashAttention over packed rows, forward and backward.

use anyhow::Result;

use super::{SLAB_WIDTH, WARPGROUP_THREADS, are_wide, with_heads};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, device_struct, kernels};
use crate::model::Heads;

kernels! {
    "attention_forward.cu";
    attention_forward(AttentionForwardParams {
        qkv: Buffer<Half>,
        tiles: Buffer<AttentionTile>,
        out: Buffer<Half>,
        lse: Buffer<f32>,
        rows: usize,
    });
}

kernels! {
    "attention_backward.cu";
    attention_backward_dq(AttentionDqParams {
        qkv: Buffer<Half>,
        tiles: Buffer<AttentionTile>,
        out: Buffer<Half>,
        d_out: Buffer<Half>,
        lse: Buffer<f32>,
        delta: Buffer<f32>,
        d_qkv: Buffer<Half>,
        rows: usize,
    });
    attention_backward_dk_dv(AttentionDkDvParams {
        qkv: Buffer<Half>,
        tiles: Buffer<AttentionTile>,
        d_out: Buffer<Half>,
        lse: Buffer<f32>,
        delta: Buffer<f32>,
        d_qkv: Buffer<Half>,
        rows: usize,
    });
}

device_struct! {
    /// Up to `ROWS` rows of one segment; see attention_tile.cuh.
    pub struct AttentionTile {
        pub segment: u32,
        pub segment_rows: u32,
        pub offset: u32,
        /// For queries, the prefix that they attend to. For a prefix's keys, the answers that attend to them.
        pub linked: u32,
        pub linked_rows: u32,
    }
}

impl AttentionTile {
    pub const ROWS: usize = 64;
}

/// The forward pass's buffers, all of which the backward pass reads.
#[derive(Clone, Copy)]
pub struct Attended {
    pub rows: usize,
    pub query_tiles: Buffer<AttentionTile>,
    /// `[rows, qkv_width]`
    pub qkv: Buffer<Half>,
    /// `[rows, q_width]`, after any gate.
    pub output: Buffer<Half>,
    /// `[heads, rows]`: the log-sum-exp of each row's scores.
    pub lse: Buffer<f32>,
}

fn tile_bytes(heads: Heads) -> usize {
    AttentionTile::ROWS * heads.dim * size_of::<Half>()
}

/// Shared memory has the staged tiles, and then what a block keeps throughout; see attention_tile.cuh.
fn variant(heads: Heads, warpgroups: usize, staged_tiles: usize, kept_bytes: usize) -> Variant {
    Variant::new(warpgroups * WARPGROUP_THREADS)
        .shared_bytes(staged_tiles * tile_bytes(heads) + kept_bytes)
        .define("STAGED_TILES", staged_tiles)
        .define("TILE", AttentionTile::ROWS)
        .define("SLAB_WIDTH", SLAB_WIDTH)
}

/// Query heads that one forward block serves from one copy of their keys.
pub(super) fn forward_block_heads(heads: Heads) -> usize {
    if heads.group().is_multiple_of(2) && !are_wide(heads) { 2 } else { 1 }
}

/// For the kernels of flash_forward.cuh.
pub(super) fn forward_variant(heads: Heads) -> Variant {
    let (block_heads, staged_tiles) = (forward_block_heads(heads), if are_wide(heads) { 2 } else { 4 });
    variant(heads, block_heads, staged_tiles, block_heads * tile_bytes(heads))
}

fn backward_variant(heads: Heads) -> Variant {
    const STAGED_STATISTICS_BYTES: usize = 4 * AttentionTile::ROWS * size_of::<f32>();
    let staged_tiles = if are_wide(heads) { 1 } else { 4 };
    variant(heads, 1, staged_tiles, 2 * tile_bytes(heads) + STAGED_STATISTICS_BYTES)
}

pub struct Attention {
    forward: Kernel<AttentionForwardParams>,
    backward_dq: Kernel<AttentionDqParams>,
    backward_dk_dv: Kernel<AttentionDkDvParams>,
    heads: Heads,
}

impl Attention {
    pub fn new(compiler: &Compiler, heads: Heads) -> Self {
        let backward = with_heads(backward_variant(heads), heads);
        Self {
            forward: compiler.kernel(&with_heads(forward_variant(heads), heads)),
            backward_dq: compiler.kernel(&backward),
            backward_dk_dv: compiler.kernel(&backward),
            heads,
        }
    }

    pub fn forward(&self, gpu: &Gpu, pass: Attended) -> Result<()> {
        let (heads, rows) = (self.heads, pass.rows);
        let params = AttentionForwardParams {
            qkv: pass.qkv.first(rows * heads.qkv_width()),
            tiles: pass.query_tiles,
            out: pass.output.first(rows * heads.q_width()),
            lse: pass.lse.first(rows * heads.query),
            rows,
        };
        self.forward.launch(
            gpu,
            Grid::new([heads.query / forward_block_heads(heads), pass.query_tiles.len(), 1]),
            params,
        )
    }

    /// `delta` is scratch, of the size of `lse`. With an output gate, `d_out` is overwritten.
    pub fn backward(
        &self,
        gpu: &Gpu,
        pass: Attended,
        key_tiles: Buffer<AttentionTile>,
        d_out: Buffer<Half>,
        delta: Buffer<f32>,
        d_qkv: Buffer<Half>,
    ) -> Result<()> {
        let heads = self.heads;
        let Attended { rows, query_tiles, qkv, output, lse } = pass;
        let d_out = d_out.first(rows * heads.q_width());
        let delta = delta.first(rows * heads.query);
        let d_qkv = d_qkv.first(rows * heads.qkv_width());
        let params = AttentionDqParams { qkv, tiles: query_tiles, out: output, d_out, lse, delta, d_qkv, rows };
        self.backward_dq.launch(gpu, Grid::new([heads.query, query_tiles.len(), 1]), params)?;
        let params = AttentionDkDvParams { qkv, tiles: key_tiles, d_out, lse, delta, d_qkv, rows };
        let blocks_per_head = if are_wide(heads) { 2 } else { 1 };
        self.backward_dk_dv.launch(gpu, Grid::new([blocks_per_head * heads.kv, key_tiles.len(), 1]), params)
    }
}

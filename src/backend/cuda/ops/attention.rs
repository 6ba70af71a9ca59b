use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::with_heads;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};
use crate::model::Heads;

/// Up to `ROWS` rows of one segment. Mirrors `Tile` in attention_tile.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionTile {
    pub segment: u32,
    pub segment_rows: u32,
    pub offset: u32,
    /// For queries, the prefix that they attend to. For a prefix's keys, the answers that attend to them.
    pub linked: u32,
    pub linked_rows: u32,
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
    /// `[rows, q_width]`
    pub output: Buffer<Half>,
    /// `[heads, rows]`
    pub log_sums: Buffer<f32>,
}

pub struct Attention {
    forward: Kernel,
    backward_queries: Kernel,
    backward_keys: Kernel,
    /// Query heads that one forward block serves from one copy of their keys.
    block_heads: usize,
    heads: Heads,
}

impl Attention {
    pub fn new(compiler: &Compiler, heads: Heads) -> Self {
        let tile_bytes = AttentionTile::ROWS * heads.dim * size_of::<Half>();
        let block_heads = if heads.group().is_multiple_of(2) { 2 } else { 1 };
        let forward =
            Source::new("attention_forward.cu", 128 * block_heads).shared_bytes((block_heads + 4) * tile_bytes);
        let backward = with_heads(Source::new("attention_backward.cu", 128).shared_bytes(6 * tile_bytes + 1024), heads);
        Self {
            forward: compiler.kernel(&with_heads(forward, heads), "attention_forward"),
            backward_queries: compiler.kernel(&backward, "attention_backward_queries"),
            backward_keys: compiler.kernel(&backward, "attention_backward_keys"),
            block_heads,
            heads,
        }
    }

    pub fn forward(&self, gpu: &Gpu, pass: Attended) -> Result<()> {
        let (heads, rows) = (self.heads, pass.rows);
        let arguments = arguments![
            pass.qkv.first(rows * heads.qkv_width()),
            pass.query_tiles,
            pass.output.first(rows * heads.q_width()),
            pass.log_sums.first(rows * heads.query),
            rows,
        ];
        self.forward.launch(gpu, Grid::new([heads.query / self.block_heads, pass.query_tiles.len(), 1]), arguments)
    }

    /// `baselines` is scratch, of the size of `log_sums`.
    pub fn backward(
        &self,
        gpu: &Gpu,
        pass: Attended,
        key_tiles: Buffer<AttentionTile>,
        output_gradient: Buffer<Half>,
        baselines: Buffer<f32>,
        qkv_gradient: Buffer<Half>,
    ) -> Result<()> {
        let (heads, Attended { rows, query_tiles, qkv, output, log_sums }) = (self.heads, pass);
        let slopes = output_gradient.first(rows * heads.q_width());
        let (baselines, to) = (baselines.first(rows * heads.query), qkv_gradient.first(rows * heads.qkv_width()));
        let arguments = arguments![qkv, query_tiles, output, slopes, log_sums, baselines, to, rows];
        self.backward_queries.launch(gpu, Grid::new([heads.query, query_tiles.len(), 1]), arguments)?;
        let arguments = arguments![qkv, key_tiles, slopes, log_sums, baselines, to, rows];
        self.backward_keys.launch(gpu, Grid::new([heads.kv, key_tiles.len(), 1]), arguments)
    }
}

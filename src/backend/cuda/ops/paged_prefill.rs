//! Flash attention for tokens that follow cached ones.

use std::cmp::Reverse;

use anyhow::Result;

use super::attention::{forward_block_heads, forward_variant};
use super::pages::with_pages;
use super::{AttentionTile, PagedLayer};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, device_struct, kernels};
use crate::backend::{Append, KvCache, KvFormat};
use crate::model::Heads;

kernels! {
    "paged_prefill.cu";
    paged_prefill(PagedPrefillParams {
        qkv: Buffer<Half>,
        tiles: Buffer<PagedTile>,
        page_tables: Buffer<u32>,
        pages: Buffer<u8>,
        norms_or_bias: Buffer<f32>,
        out: Buffer<Half>,
    });
}

device_struct! {
    pub struct PagedTile {
        start: u32,
        rows: u32,
        prefix_tokens: u32,
        own_tokens: u32,
        table: u32,
    }
}

/// Appended tokens, one a row, as the kernel takes them.
#[derive(Clone, Copy)]
pub struct PagedRows {
    rows: usize,
    tiles: Buffer<PagedTile>,
    tables: Buffer<u32>,
}

impl PagedRows {
    /// The two buffers are room for the tiles, and for every sequence's page numbers.
    pub fn upload(
        gpu: &Gpu,
        appends: &[Append<'_>],
        tile_room: Buffer<PagedTile>,
        table_room: Buffer<u32>,
    ) -> Result<Self> {
        let (mut rows, mut tiles, mut tables) = (0, Vec::new(), Vec::new());
        for &Append { cache: KvCache { prefix, own }, tokens } in appends {
            tiles.extend((0..tokens.len()).step_by(AttentionTile::ROWS).map(|offset| PagedTile {
                start: (rows + offset) as u32,
                rows: (tokens.len() - offset).min(AttentionTile::ROWS) as u32,
                prefix_tokens: prefix.tokens as u32,
                own_tokens: (own.tokens + offset) as u32,
                table: tables.len() as u32,
            }));
            tables.extend(prefix.pages.iter().chain(own.pages).copied());
            rows += tokens.len();
        }
        // The longest work first, so that the card's last blocks are short.
        tiles.sort_by_key(|tile| Reverse(tile.prefix_tokens + tile.own_tokens));
        Ok(Self { rows, tiles: gpu.upload(&tiles, tile_room)?, tables: gpu.upload(&tables, table_room)? })
    }
}

pub struct PagedPrefill {
    kernel: Kernel<PagedPrefillParams>,
    heads: Heads,
}

impl PagedPrefill {
    pub fn new(compiler: &Compiler, heads: Heads, kv: KvFormat) -> Self {
        Self { kernel: compiler.kernel(&with_pages(forward_variant(heads), heads, kv)), heads }
    }

    /// The rows' own keys and values must be in their pages.
    pub fn attend(
        &self,
        gpu: &Gpu,
        qkv: Buffer<Half>,
        batch: PagedRows,
        layer: PagedLayer,
        output: Buffer<Half>,
    ) -> Result<()> {
        let (heads, PagedRows { rows, tiles, tables }) = (self.heads, batch);
        let params = PagedPrefillParams {
            qkv: qkv.first(rows * heads.qkv_width()),
            tiles,
            page_tables: tables,
            pages: layer.pages,
            norms_or_bias: layer.rotation.norms_or_bias,
            out: output.first(rows * heads.q_width()),
        };
        self.kernel.launch(gpu, Grid::new([heads.query / forward_block_heads(heads), tiles.len(), 1]), params)
    }
}

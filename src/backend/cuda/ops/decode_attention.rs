//! Paged attention for decoding.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::cascade::CascadeMember;
use super::decode_blocks::{Block, Blocks, Division};
use super::pages::with_pages;
use super::{Cascades, PagedLayer, Workspace};
use crate::backend::KvFormat;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, device_struct, kernels};
use crate::model::Heads;

kernels! {
    "decode_attention.cu";
    decode_attention(DecodeAttentionParams {
        qkv: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        batch: usize,
        page_tables: Buffer<u32>,
        pages: Buffer<u8>,
        cos_sin: Buffer<f32>,
        norms_or_bias: Buffer<f32>,
        eps: f32,
        out: Buffer<Half>,
        workspace: Buffer<f32>,
        arrivals: Buffer<u32>,
        cascade: Buffer<CascadeMember>,
        spans: Buffer<SlotSpan>,
    });
}

/// The queries that one block can hold.
pub(super) const MAX_SLOTS: usize = 8;

device_struct! {
    /// See decode_row.cuh. All zeros is a padding row.
    #[derive(Default)]
    pub struct DecodeRow {
        pub prefix_tokens: u32,
        pub own_tokens: u32,
        pub steps_left: u32,
        pub table: u32,
    }
}

#[derive(Clone, Copy)]
pub struct DecodeBatch {
    pub rows: Buffer<DecodeRow>,
    /// Each row's page numbers: its prefix's, then its own.
    pub tables: Buffer<u32>,
    pub fed: Fed,
}

/// The tokens that a batch feeds, and how they share their keys.
#[derive(Clone, Copy)]
pub enum Fed {
    /// One token a row, and each row reads its own keys.
    Alone,
    /// One token a row, and neighbours divide their prompt's keys among them.
    InCascades(Cascades),
    /// Each row has a span of the slots.
    WithDrafts { spans: Buffer<SlotSpan>, slots: usize },
}

device_struct! {
    pub struct SlotSpan {
        pub first: u32,
        pub count: u32,
    }
}

/// One split's result for one query: its output, row max and row sum, padded to whole 16 bytes.
pub(super) fn partial_width(heads: Heads) -> usize {
    (heads.dim + 2).next_multiple_of(4)
}

/// As many of a row's tokens as fill a block's slots with their queries.
fn tile_positions(heads: Heads, max_fed: usize) -> usize {
    (MAX_SLOTS / heads.group()).clamp(1, max_fed)
}

pub struct DecodeAttention {
    pub blocks: Blocks,
    alone: HashMap<Block, Kernel<DecodeAttentionParams>>,
    in_cascades: Option<Kernel<DecodeAttentionParams>>,
    with_drafts: HashMap<Block, Kernel<DecodeAttentionParams>>,
    /// The most tokens that a row feeds.
    max_fed: usize,
    heads: Heads,
    norm_eps: f32,
}

impl DecodeAttention {
    pub fn new(
        compiler: &Compiler,
        heads: Heads,
        norm_eps: f32,
        kv: KvFormat,
        longest_prefix: usize,
        draft: usize,
    ) -> Self {
        let multiprocessors = compiler.target.multiprocessors;
        let blocks = Blocks::new(heads, kv, multiprocessors);
        let kernel = |block: Block, cascade_rows: usize, max_fed: usize| {
            let variant = with_pages(Variant::new(32 * block.warps), heads, kv)
                .define("BLOCK_ROWS", block.rows)
                .define("RESIDENT_WARPS", blocks.resident_warps)
                .define("EARLY_BLOCKS", 8 * multiprocessors / block.warps)
                .define("CASCADE_ROWS", cascade_rows)
                .define("MAX_FED", max_fed)
                .define("POSITIONS", tile_positions(heads, max_fed))
                .define("MAX_SLOTS", MAX_SLOTS)
                .define("PARTIAL_WIDTH", partial_width(heads));
            compiler.kernel(&variant)
        };
        let each_block = |max_fed| blocks.kinds.iter().map(|&block| (block, kernel(block, 1, max_fed))).collect();
        Self {
            alone: each_block(1),
            in_cascades: Cascades::can_form(heads, longest_prefix)
                .then(|| kernel(Block::USUAL, Cascades::max_rows(heads), 1)),
            with_drafts: if draft > 0 { each_block(1 + draft) } else { HashMap::new() },
            max_fed: 1 + draft,
            blocks,
            heads,
            norm_eps,
        }
    }

    /// A batch too small to fill the card gains more from split-KV than from cascades.
    pub fn suits_cascades(&self, rows: usize) -> bool {
        self.blocks.split(Block::USUAL, rows).splits == 1
    }

    fn divide(&self, batch: DecodeBatch) -> Division {
        let (blocks, rows) = (&self.blocks, batch.rows.len());
        match batch.fed {
            Fed::Alone => blocks.side_by_side(rows).unwrap_or_else(|| blocks.fullest(rows)),
            Fed::InCascades(_) => Division { block: Block::USUAL, splits: 1 },
            Fed::WithDrafts { slots, .. } => {
                let tiles = rows.max(slots / tile_positions(self.heads, self.max_fed));
                blocks.side_by_side(rows).unwrap_or_else(|| blocks.split(Block::USUAL, tiles))
            }
        }
    }

    pub fn attend(
        &self,
        gpu: &Gpu,
        projected: Buffer<f32>,
        batch: DecodeBatch,
        layer: PagedLayer,
        output: Buffer<Half>,
        workspace: Workspace,
    ) -> Result<()> {
        self.attend_divided(gpu, projected, (batch, self.divide(batch)), layer, output, workspace)
    }

    /// With a division that need not be the rule's for this batch.
    pub fn attend_divided(
        &self,
        gpu: &Gpu,
        projected: Buffer<f32>,
        (batch, Division { block, splits }): (DecodeBatch, Division),
        layer: PagedLayer,
        output: Buffer<Half>,
        workspace: Workspace,
    ) -> Result<()> {
        let (heads, rows) = (self.heads, batch.rows.len());
        let mut params = DecodeAttentionParams {
            qkv: projected,
            rows: batch.rows,
            batch: rows,
            page_tables: batch.tables,
            pages: layer.pages,
            cos_sin: layer.rotation.cos_sin,
            norms_or_bias: layer.rotation.norms_or_bias,
            eps: self.norm_eps,
            out: output,
            workspace: workspace.partials,
            arrivals: workspace.arrivals,
            cascade: Buffer::default(),
            spans: Buffer::default(),
        };
        let (mut tokens, mut blocks_per_row, mut partials) = (rows, self.blocks.head_blocks, splits);
        let kernel = match batch.fed {
            Fed::Alone => self.alone.get(&block),
            Fed::InCascades(Cascades { members, workspace }) => {
                (params.workspace, params.arrivals) = (workspace.partials, workspace.arrivals);
                params.cascade = members.first(rows);
                // A cascade's members are its splits.
                partials = Cascades::max_rows(heads);
                self.in_cascades.as_ref()
            }
            Fed::WithDrafts { spans, slots } => {
                (params.spans, tokens) = (spans.first(rows), slots);
                blocks_per_row *= self.max_fed.div_ceil(tile_positions(heads, self.max_fed));
                self.with_drafts.get(&block)
            }
        };
        params.qkv = params.qkv.first(tokens * heads.qkv_width());
        params.out = params.out.first(tokens * heads.q_width());
        if partials > 1 {
            params.workspace = params.workspace.first(tokens * heads.query * partials * partial_width(heads));
            params.arrivals = params.arrivals.first(rows * blocks_per_row);
        }
        let kernel = kernel.context("decode attention was not built for such a batch")?;
        kernel.launch(gpu, Grid::new([blocks_per_row, rows.div_ceil(block.rows), splits]).dependent(), params)
    }
}

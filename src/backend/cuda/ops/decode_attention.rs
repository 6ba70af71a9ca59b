//! Paged attention for decoding.

use anyhow::{Context, Result};

use super::cascade::CascadeMember;
use super::pages::with_pages;
use super::{Cascades, LANE_CHANNELS, PagedLayer, Workspace, are_wide};
use crate::backend::KvFormat;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, device_struct, kernels};
use crate::model::Heads;

kernels! {
    "decode_attention.cu";
    decode_attention(DecodeAttentionParams {
        qkv: Buffer<f32>,
        rows: Buffer<DecodeRow>,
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
const MAX_SPLITS: usize = 32;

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

/// The kernel for rows alone, at one size of block.
struct BlockSize {
    kernel: Kernel<DecodeAttentionParams>,
    /// The blocks that the card runs at once.
    wave: usize,
}

pub struct DecodeAttention {
    /// The largest first.
    alone: Vec<BlockSize>,
    in_cascades: Option<Kernel<DecodeAttentionParams>>,
    with_drafts: Option<Kernel<DecodeAttentionParams>>,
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
        // int8 pages take fewer registers, and go by so fast that smaller blocks pay, as their starts overlap better.
        let (resident_warps, block_warps): (usize, &[usize]) = match kv {
            _ if are_wide(heads) => (8, &[4]),
            KvFormat::Native => (12, &[4]),
            KvFormat::Int8 => (16, &[4, 2]),
        };
        let multiprocessors = compiler.target.multiprocessors;
        let kernel = |warps: usize, cascade_rows: usize, max_fed: usize| {
            let variant = with_pages(Variant::new(32 * warps), heads, kv)
                .define("RESIDENT_WARPS", resident_warps)
                .define("EARLY_BLOCKS", 8 * multiprocessors / warps)
                .define("CASCADE_ROWS", cascade_rows)
                .define("MAX_FED", max_fed)
                .define("POSITIONS", tile_positions(heads, max_fed))
                .define("MAX_SLOTS", MAX_SLOTS)
                .define("PARTIAL_WIDTH", partial_width(heads));
            compiler.kernel(&variant)
        };
        // A smaller block pays only if it prepares its queries, the new key and the new value all at once.
        let head_lanes = heads.dim / LANE_CHANNELS;
        let min_threads = ((heads.group().min(MAX_SLOTS) + 2) * head_lanes).min(32 * block_warps[0]);
        let block_size =
            |&warps| BlockSize { kernel: kernel(warps, 1, 1), wave: resident_warps / warps * multiprocessors };
        Self {
            alone: block_warps.iter().filter(|&warps| 32 * warps >= min_threads).map(block_size).collect(),
            in_cascades: Cascades::can_form(heads, longest_prefix).then(|| kernel(4, Cascades::max_rows(heads), 1)),
            with_drafts: (draft > 0).then(|| kernel(4, 1, 1 + draft)),
            max_fed: 1 + draft,
            heads,
            norm_eps,
        }
    }

    fn blocks_per_row(&self) -> usize {
        self.heads.kv * self.heads.group().div_ceil(MAX_SLOTS)
    }

    /// The splits of each row's pages that fill a wave of blocks. Only a small batch has more than one.
    fn splits(&self, rows: usize, size: &BlockSize) -> usize {
        (size.wave / (rows * self.blocks_per_row())).clamp(1, MAX_SPLITS)
    }

    /// The size whose waves of blocks are fullest.
    fn best_block_size(&self, rows: usize) -> &BlockSize {
        let percent_full = |size: &&BlockSize| {
            let blocks = rows * self.blocks_per_row() * self.splits(rows, size);
            100 * blocks / blocks.next_multiple_of(size.wave)
        };
        self.alone.iter().max_by_key(percent_full).expect("four warps serve every model")
    }

    /// A batch too small to fill the card gains more from split-KV than from cascades.
    pub fn suits_cascades(&self, rows: usize) -> bool {
        self.splits(rows, &self.alone[0]) == 1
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
        let (heads, rows) = (self.heads, batch.rows.len());
        let mut params = DecodeAttentionParams {
            qkv: projected,
            rows: batch.rows,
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
        let (mut tokens, mut blocks_per_row) = (rows, self.blocks_per_row());
        let (kernel, splits) = match batch.fed {
            Fed::Alone => {
                let size = self.best_block_size(rows);
                (Some(&size.kernel), self.splits(rows, size))
            }
            Fed::InCascades(Cascades { members, workspace }) => {
                (params.workspace, params.arrivals) = (workspace.partials, workspace.arrivals);
                params.cascade = members.first(rows);
                (self.in_cascades.as_ref(), Cascades::max_rows(heads))
            }
            Fed::WithDrafts { spans, slots } => {
                let positions = tile_positions(heads, self.max_fed);
                (params.spans, tokens) = (spans.first(rows), slots);
                blocks_per_row *= self.max_fed.div_ceil(positions);
                (self.with_drafts.as_ref(), self.splits(rows.max(slots / positions), &self.alone[0]))
            }
        };
        params.qkv = params.qkv.first(tokens * heads.qkv_width());
        params.out = params.out.first(tokens * heads.q_width());
        if splits > 1 {
            params.workspace = params.workspace.first(tokens * heads.query * splits * partial_width(heads));
            params.arrivals = params.arrivals.first(rows * blocks_per_row);
        }
        // A cascade's members are its splits.
        let depth = if matches!(batch.fed, Fed::InCascades(_)) { 1 } else { splits };
        let kernel = kernel.context("decode attention was not built for such a batch")?;
        kernel.launch(gpu, Grid::new([blocks_per_row, rows, depth]).dependent(), params)
    }
}

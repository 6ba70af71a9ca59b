use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};

use super::{Rotation, Spill, Teams, with_heads};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};
use crate::backend::{KvFormat, PAGE_TOKENS};
use crate::model::Heads;

/// Mirrors `DecodeRow` in decode_row.cuh. All zeros is a padding row.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct DecodeRow {
    pub prefix_tokens: u32,
    pub own_tokens: u32,
    pub steps_left: u32,
    pub table: u32,
}

#[derive(Clone, Copy)]
pub struct DecodeBatch {
    pub rows: Buffer<DecodeRow>,
    /// Each row's page numbers: its prefix's, then its own.
    pub tables: Buffer<u32>,
    pub teams: Option<Teams>,
}

#[derive(Clone, Copy)]
pub struct PagedLayer {
    pub pages: Buffer<u8>,
    pub rotation: Rotation,
}

/// One page of one layer; see kv_page.cuh.
pub fn layer_page_bytes(heads: Heads, kv: KvFormat) -> usize {
    let vector_bytes = match kv {
        KvFormat::Native => heads.dim * size_of::<Half>(),
        KvFormat::Int8 => heads.dim + size_of::<f32>(),
    };
    2 * PAGE_TOKENS * heads.kv * vector_bytes
}

pub struct DecodeAttention {
    /// Each with the number of its blocks that the card runs at once.
    attend: Vec<(usize, Kernel)>,
    attend_in_teams: Option<Kernel>,
    store_prefix: Kernel,
    heads: Heads,
    norm_eps: f32,
}

impl DecodeAttention {
    const MAX_SHARES: usize = 32;

    pub fn new(compiler: &Compiler, heads: Heads, norm_eps: f32, kv: KvFormat, longest_prefix: usize) -> Self {
        let paged = |file, threads| {
            with_heads(Source::new(file, threads), heads).define("INT8", u8::from(kv == KvFormat::Int8))
        };
        // int8 pages take fewer registers, and go by so fast that smaller blocks pay, which overlap their starts better.
        let (resident_warps, block_warps) = if kv == KvFormat::Int8 { (16, &[4, 2][..]) } else { (12, &[4][..]) };
        let preparing_threads = (heads.group().min(8) + 2) * heads.dim / 16;
        let multiprocessors = compiler.target.multiprocessors;
        let kernel = |warps: usize, team_rows| {
            let source = paged("decode_attention.cu", 32 * warps)
                .define("RESIDENT_WARPS", resident_warps)
                .define("EARLY_BLOCKS", 8 * multiprocessors / warps)
                .define("TEAM_ROWS", team_rows);
            compiler.kernel(&source, "decode_attention")
        };
        let block_warps = block_warps.iter().filter(|&warps| 32 * warps >= preparing_threads);
        Self {
            attend: block_warps.map(|&warps| (resident_warps / warps * multiprocessors, kernel(warps, 1))).collect(),
            attend_in_teams: Teams::can_form(heads, longest_prefix).then(|| kernel(4, Teams::most_rows(heads))),
            store_prefix: compiler.kernel(&paged("store_prefix.cu", heads.kv_width() / 8), "store_prefix"),
            heads,
            norm_eps,
        }
    }

    /// A block takes up to eight of a KV head's queries.
    fn row_blocks(&self) -> usize {
        self.heads.kv * self.heads.group().div_ceil(8)
    }

    /// The shares of each row's pages that fill a wave of blocks. Only a small batch has more than one.
    fn shares(&self, rows: usize, wave: usize) -> usize {
        (wave / (rows * self.row_blocks())).clamp(1, Self::MAX_SHARES)
    }

    /// The kernel whose last wave of blocks is fullest, and its shares.
    fn choose(&self, rows: usize) -> (&Kernel, usize) {
        let choices = self.attend.iter().map(|(wave, kernel)| {
            let (blocks, shares) = (rows * self.row_blocks(), self.shares(rows, *wave));
            (100 * blocks * shares / (blocks * shares).next_multiple_of(*wave), kernel, shares)
        });
        let (_, kernel, shares) = choices.max_by_key(|choice| choice.0).expect("four warps serve every model");
        (kernel, shares)
    }

    /// A batch too small to fill the card gains more from splitting each row than from teams.
    pub fn suits_teams(&self, rows: usize) -> bool {
        self.shares(rows, self.attend[0].0) == 1
    }

    /// `slots` holds each row's place, as `PAGE_TOKENS * page + token`.
    pub fn store_prefix(&self, gpu: &Gpu, qkv: Buffer<Half>, slots: Buffer<u32>, layer: PagedLayer) -> Result<()> {
        let qkv = qkv.first(slots.len() * self.heads.qkv_width());
        self.store_prefix.launch(
            gpu,
            Grid::line(slots.len()),
            arguments![qkv, slots, layer.rotation.vectors, layer.pages],
        )
    }

    pub fn attend(
        &self,
        gpu: &Gpu,
        projected: Buffer<f32>,
        batch: DecodeBatch,
        layer: PagedLayer,
        output: Buffer<Half>,
        spill: Spill,
    ) -> Result<()> {
        let (heads, rows, row_blocks) = (self.heads, batch.rows.len(), self.row_blocks());
        let (kernel, depth, shares, spill, seats) = match batch.teams {
            Some(teams) => {
                let kernel = self.attend_in_teams.as_ref().context("no prefix is long enough for teams")?;
                (kernel, 1, Teams::most_rows(heads), teams.spill, teams.seats.first(rows))
            }
            None => {
                let (kernel, shares) = self.choose(rows);
                (kernel, shares, shares, spill, Buffer::default())
            }
        };
        let spilled_rows = if shares > 1 { rows } else { 0 };
        let arguments = arguments![
            projected.first(rows * heads.qkv_width()),
            batch.rows,
            batch.tables,
            layer.pages,
            layer.rotation.cos_sin,
            layer.rotation.vectors,
            self.norm_eps,
            output.first(rows * heads.q_width()),
            spill.sums.first(spilled_rows * heads.query * shares * (heads.dim + 4)),
            spill.arrivals.first(spilled_rows * row_blocks),
            seats,
        ];
        kernel.launch(gpu, Grid::new([row_blocks, rows, depth]).early(), arguments)
    }
}

//! A layer's KV pages; see kv_page.cuh.

use anyhow::Result;

use super::{LANE_CHANNELS, Rotation, with_heads};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};
use crate::backend::{KvFormat, PAGE_TOKENS};
use crate::model::Heads;

kernels! {
    "store_kv.cu";
    store_kv(StoreKvParams { qkv: Buffer<Half>, slots: Buffer<u32>, norms_or_bias: Buffer<f32>, pages: Buffer<u8> });
}

#[derive(Clone, Copy)]
pub struct PagedLayer {
    pub pages: Buffer<u8>,
    pub rotation: Rotation,
}

/// One KV head's part of a page.
fn page_head_bytes(heads: Heads, kv: KvFormat) -> usize {
    let vector_bytes = match kv {
        KvFormat::Native => heads.dim * size_of::<Half>(),
        KvFormat::Int8 => heads.dim + size_of::<f32>(),
    };
    2 * PAGE_TOKENS * vector_bytes
}

/// One page of one layer.
pub fn layer_page_bytes(heads: Heads, kv: KvFormat) -> usize {
    heads.kv * page_head_bytes(heads, kv)
}

pub(super) fn with_pages(variant: Variant, heads: Heads, kv: KvFormat) -> Variant {
    with_heads(variant, heads)
        .flag("INT8", kv == KvFormat::Int8)
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("PAGE_HEAD_BYTES", page_head_bytes(heads, kv))
}

pub struct StoreKv {
    kernel: Kernel<StoreKvParams>,
    heads: Heads,
}

impl StoreKv {
    pub fn new(compiler: &Compiler, heads: Heads, kv: KvFormat) -> Self {
        let threads = 2 * heads.kv * heads.dim / LANE_CHANNELS;
        Self { kernel: compiler.kernel(&with_pages(Variant::new(threads), heads, kv)), heads }
    }

    /// `slots` holds each row's place, as `PAGE_TOKENS * page + token`.
    pub fn run(&self, gpu: &Gpu, qkv: Buffer<Half>, slots: Buffer<u32>, layer: PagedLayer) -> Result<()> {
        let params = StoreKvParams {
            qkv: qkv.first(slots.len() * self.heads.qkv_width()),
            slots,
            norms_or_bias: layer.rotation.norms_or_bias,
            pages: layer.pages,
        };
        self.kernel.launch(gpu, Grid::line(slots.len()), params)
    }
}

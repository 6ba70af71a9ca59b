//! What the engine keeps in the arena during a rollout.

use super::delta_net::DeltaNetBuffers;
use crate::backend::cuda::ops::{
    AttentionTile, Cascades, DecodeRow, DraftBuffers, FoldedStream, LoraShrink, PagedTile, SampleBuffers,
    layer_page_bytes, logits_stride,
};
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::backend::{Capacity, PAGE_TOKENS, Setup};
use crate::model::{AttentionSpec, LayerSpec, Mixer};

/// A batch is padded to one of these sizes, with graphs or without, so that both give the same bits.
pub fn bucket(rows: usize) -> usize {
    match rows {
        0..=16 => rows.next_power_of_two(),
        17..=64 => rows.next_multiple_of(8),
        65..=256 => rows.next_multiple_of(16),
        _ => rows.next_multiple_of(64),
    }
}

pub fn capacity(setup: &Setup, kv_tokens: usize) -> Capacity {
    let answers = setup.workload.prompts * setup.workload.answers_per_prompt;
    Capacity {
        pages: kv_tokens / PAGE_TOKENS,
        slots: setup.config.delta_net().map(|_| setup.workload.state_slots(kv_tokens)),
        // Evaluation has more prompts than a small step, and past 1,024 rows a batch gains no speed.
        batch: bucket(answers.clamp(256, 1024)),
        append_tokens: setup.workload.longest_prompt.max(4096),
        drafts: setup.draft > 0,
    }
}

/// The most tokens that a decode pass feeds. Past some hundreds the products are bound by arithmetic, and a draft costs
/// what it could save.
pub fn most_slots(setup: &Setup) -> usize {
    capacity(setup, 0).batch.max(if setup.draft > 0 { 512 } else { 0 })
}

/// The most pages that one sequence reads.
pub fn pages_per_row(setup: &Setup) -> usize {
    setup.workload.longest_prompt.div_ceil(PAGE_TOKENS) + setup.workload.longest_decode().div_ceil(PAGE_TOKENS)
}

/// A layer's mixer, with what it remembers of earlier tokens.
pub enum MixerCache {
    Attention {
        spec: AttentionSpec,
        pages: Buffer<u8>,
    },
    /// Its place among the layers of the `StatePool`.
    DeltaNet {
        index: usize,
    },
}

pub struct EngineBuffers {
    pub capacity: Capacity,
    /// In all layers together.
    pub kv_token_bytes: usize,
    /// One for each layer.
    pub caches: Vec<MixerCache>,
    pub delta_net: Option<DeltaNetBuffers>,
    /// `[rows, hidden]`
    pub stream: FoldedStream,
    /// `[rows, width]`: the output of a mixer's first product.
    pub projected: Buffer<f32>,
    /// `[rows, q_width]`
    pub attended: Buffer<Half>,
    /// `[rows, intermediate]`
    pub activated: Buffer<Half>,
    /// `[rows, LoraShrink::width]`, where adapters are not merged.
    pub shrunk: Buffer<Half>,
    pub decode: DecodeBuffers,
    pub prefill: PrefillBuffers,
}

pub struct DecodeBuffers {
    /// `[batch]`
    pub rows: Buffer<DecodeRow>,
    /// `[batch, pages_per_row]`
    pub tables: Buffer<u32>,
    pub cascades: Option<Cascades>,
    /// `[slots, logits_stride]`
    pub logits: Buffer<f32>,
    pub sample: SampleBuffers,
    pub drafts: Option<DraftBuffers>,
}

impl DecodeBuffers {
    fn carve(carver: &mut Carver, setup: &Setup, batch: usize) -> Self {
        let (config, heads, slots) = (&setup.config, setup.config.heads(), most_slots(setup));
        let sample = SampleBuffers::carve(carver, batch, config.vocab);
        Self {
            rows: carver.take(batch),
            tables: carver.take(batch * pages_per_row(setup)),
            cascades: Cascades::can_form(heads, setup.workload.longest_prompt)
                .then(|| Cascades::carve(carver, heads, batch)),
            logits: carver.take(slots * logits_stride(config.vocab)),
            sample,
            drafts: (setup.draft > 0).then(|| DraftBuffers::carve(carver, setup, sample, slots)),
        }
    }
}

pub struct PrefillBuffers {
    pub tokens: Buffer<u32>,
    pub positions: Buffer<u32>,
    /// Each row's place in the KV pool, as `PAGE_TOKENS * page + token`.
    pub slots: Buffer<u32>,
    pub tiles: Buffer<AttentionTile>,
    pub paged_tiles: Buffer<PagedTile>,
    /// `[rows, qkv_width]`, after RoPE.
    pub qkv: Buffer<Half>,
    /// `[query heads, rows]`
    pub lse: Buffer<f32>,
}

impl EngineBuffers {
    pub fn carve(carver: &mut Carver, setup: &Setup, kv_tokens: usize) -> Self {
        let (config, heads, capacity) = (&setup.config, setup.config.heads(), capacity(setup, kv_tokens));
        let (batch, rows) = (capacity.batch, capacity.append_tokens.max(capacity.batch));
        let caches = config.layers.iter().enumerate().map(|(index, layer)| match layer.mixer {
            Mixer::Attention(spec) => {
                MixerCache::Attention { spec, pages: carver.take(capacity.pages * layer_page_bytes(heads, setup.kv)) }
            }
            Mixer::DeltaNet(_) => {
                MixerCache::DeltaNet { index: config.layers[..index].iter().filter_map(LayerSpec::delta_net).count() }
            }
        });
        let caches = caches.collect();
        let delta_net = DeltaNetBuffers::carve(carver, setup, capacity, rows);
        let delta_stride = delta_net.as_ref().map_or(0, |buffers| buffers.stride);
        Self {
            capacity,
            kv_token_bytes: config.attention_layers() * layer_page_bytes(heads, setup.kv) / PAGE_TOKENS,
            caches,
            delta_net,
            stream: FoldedStream::carve(carver, rows * config.hidden),
            projected: carver.take(rows * heads.qkv_width().max(delta_stride)),
            attended: carver.take(rows * heads.q_width()),
            activated: carver.take(rows * config.intermediate()),
            shrunk: carver.take(rows * setup.unmerged_lora().map_or(0, |lora| LoraShrink::width(lora.rank))),
            decode: DecodeBuffers::carve(carver, setup, batch),
            prefill: PrefillBuffers {
                tokens: carver.take(rows),
                positions: carver.take(rows),
                slots: carver.take(rows),
                tiles: carver.take(rows),
                paged_tiles: carver.take(rows),
                qkv: carver.take(rows * heads.qkv_width()),
                lse: carver.take(rows * heads.query),
            },
        }
    }
}

//! DeltaNet's decode step, and the fold that ends a burst; see delta_burst.cuh.

use anyhow::{Context, Result};

use super::delta_net::{output_norm_eps, with_delta_net};
use super::{
    DecodeBatch, DecodeRow, DeltaNet, DeltaSegment, DeltaWeights, Fed, SlotSpan, layer_state_bytes, logits_stride,
};
use crate::backend::cuda::runtime::{
    Buffer, Carver, Compiler, Gpu, Grid, Half, Kernel, Variant, device_struct, kernels,
};
use crate::backend::{BURST_STEPS, KvCache, MOST_ROW_STEPS};
use crate::model::DeltaNetSpec;

kernels! {
    "delta_decode.cu";
    delta_decode(DeltaDecodeParams {
        projected: Buffer<f32>,
        conv_weights: Buffer<f32>,
        decay_weights: Buffer<f32>,
        norm_weight: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        delta_rows: Buffer<DeltaRow>,
        spans: Buffer<SlotSpan>,
        states: Buffer<u8>,
        pending: Buffer<u8>,
        gated: Buffer<Half>,
        stride: usize,
        eps: f32,
    });
}

kernels! {
    "delta_fold.cu";
    delta_fold(DeltaFoldParams {
        rows: Buffer<DecodeRow>,
        delta_rows: Buffer<DeltaRow>,
        states: Buffer<u8>,
        pending: Buffer<u8>,
        slots: usize,
        pending_rows: usize,
    });
}

device_struct! {
    #[derive(Default)]
    struct DeltaRow {
        source: u32,
        target: u32,
        first_own_token: u32,
    }
}

/// The most tokens that a row feeds.
#[derive(Clone, Copy)]
struct Feeding {
    in_pass: usize,
    in_burst: usize,
}

impl Feeding {
    fn new(draft: usize) -> Self {
        Self { in_pass: draft + 1, in_burst: if draft > 0 { MOST_ROW_STEPS } else { BURST_STEPS } }
    }

    /// `Pending`, for one head.
    fn pending_bytes(self) -> usize {
        let heads = 2 * self.in_burst + 3 * (DeltaNet::TAPS - 1 + self.in_pass);
        heads * DeltaNet::HEAD_DIM * size_of::<Half>() + self.in_burst * size_of::<f32>()
    }

    /// `Shared` in delta_decode.cu, with room for its padding.
    fn shared_bytes(self) -> usize {
        let tile_rows = 2 * self.in_burst + (2 * self.in_pass).next_multiple_of(16);
        let floats = self.in_pass * (4 * DeltaNet::HEAD_DIM + 2 * self.in_burst + 1) + self.in_burst;
        (tile_rows * (DeltaNet::HEAD_DIM + 8) * size_of::<Half>() + floats * size_of::<f32>()).next_multiple_of(16)
    }
}

/// All that the engine's DeltaNet layers remember.
#[derive(Clone, Copy)]
pub struct StatePool {
    layers: usize,
    slots: usize,
    /// The most rows that run at once.
    pending_rows: usize,
    /// `[layers, slots, layer_state_bytes]`
    states: Buffer<u8>,
    /// `[layers, pending_rows, value_heads, pending_bytes]`
    pending: Buffer<u8>,
    /// `[batch]`
    rows: Buffer<DeltaRow>,
}

/// One layer's weights, and its part of the pool.
#[derive(Clone, Copy)]
pub struct DeltaLayer {
    pub weights: DeltaWeights,
    pub states: Buffer<u8>,
    pending: Buffer<u8>,
    rows: Buffer<DeltaRow>,
}

impl StatePool {
    /// For `rows` rows of a batch, with drafts of up to `draft` tokens.
    pub fn carve(carver: &mut Carver, spec: DeltaNetSpec, [layers, slots, rows]: [usize; 3], draft: usize) -> Self {
        let pending_rows = rows.min(slots);
        Self {
            layers,
            slots,
            pending_rows,
            states: carver.take(layers * slots * layer_state_bytes(spec)),
            pending: carver.take(layers * pending_rows * spec.value_heads * Feeding::new(draft).pending_bytes()),
            rows: carver.take(rows),
        }
    }

    /// `index` counts only DeltaNet's layers.
    pub fn layer(self, index: usize, weights: DeltaWeights) -> DeltaLayer {
        let part = |all: Buffer<u8>| all.slice(index * (all.len() / self.layers), all.len() / self.layers);
        DeltaLayer { weights, states: part(self.states), pending: part(self.pending), rows: self.rows }
    }

    /// What a decode step moves for one row: half of its slot, and its share of the fold's read and write.
    pub fn row_step_bytes(self) -> usize {
        let slot_bytes = self.states.len() / self.slots;
        slot_bytes / 2 + 2 * slot_bytes / BURST_STEPS
    }

    /// For a batch that is padded to `padded` rows.
    pub fn start_burst<'a>(self, gpu: &Gpu, caches: impl Iterator<Item = KvCache<'a>>, padded: usize) -> Result<()> {
        let row = |cache: KvCache<'_>| DeltaRow {
            source: cache.state_source().unwrap_or(DeltaSegment::NONE),
            target: cache.own.slot,
            first_own_token: cache.own.tokens as u32,
        };
        let mut rows: Vec<DeltaRow> = caches.map(row).collect();
        assert!(rows.len() <= self.pending_rows && rows.iter().all(|row| (row.target as usize) < self.slots));
        rows.resize(padded, DeltaRow::default());
        gpu.upload(&rows, self.rows).map(drop)
    }
}

pub struct DeltaDecode {
    plain: Kernel<DeltaDecodeParams>,
    with_drafts: Option<Kernel<DeltaDecodeParams>>,
    fold: Kernel<DeltaFoldParams>,
    spec: DeltaNetSpec,
    eps: f32,
}

impl DeltaDecode {
    /// `draft` is that of the pool.
    pub fn new(compiler: &Compiler, spec: DeltaNetSpec, norm_eps: f32, draft: usize) -> Self {
        let most = Feeding::new(draft);
        let variant = |threads| {
            with_delta_net(Variant::new(threads), spec)
                .define("BURST", most.in_burst)
                .define("MOST_FED", most.in_pass)
                .define("PENDING_BYTES", most.pending_bytes())
        };
        let step = |in_pass| {
            let shared_bytes = Feeding { in_pass, ..most }.shared_bytes();
            compiler.kernel(&variant(DeltaNet::HEAD_DIM).define("MAX_FED", in_pass).shared_bytes(shared_bytes))
        };
        Self {
            plain: step(1),
            with_drafts: (draft > 0).then(|| step(most.in_pass)),
            fold: compiler.kernel(&variant(256)),
            spec,
            eps: output_norm_eps(norm_eps),
        }
    }

    /// Takes `projected`, `[tokens, logits_stride(projected_width)]`, to `gated`, `[tokens, value_width]`.
    pub fn step(
        &self,
        gpu: &Gpu,
        projected: Buffer<f32>,
        batch: DecodeBatch,
        layer: DeltaLayer,
        gated: Buffer<Half>,
    ) -> Result<()> {
        let (rows, stride) = (batch.rows.len(), logits_stride(self.spec.projected_width()));
        let (kernel, spans, tokens) = match batch.fed {
            Fed::Alone | Fed::InCascades(_) => (&self.plain, Buffer::default(), rows),
            Fed::WithDrafts { spans, slots } => {
                (self.with_drafts.as_ref().context("DeltaNet was not built for drafts")?, spans.first(rows), slots)
            }
        };
        let params = DeltaDecodeParams {
            projected: projected.first(tokens * stride),
            conv_weights: layer.weights.conv,
            decay_weights: layer.weights.decay,
            norm_weight: layer.weights.norm,
            rows: batch.rows,
            delta_rows: layer.rows.first(rows),
            spans,
            states: layer.states,
            pending: layer.pending,
            gated: gated.first(tokens * self.spec.value_width()),
            stride,
            eps: self.eps,
        };
        kernel.launch(gpu, Grid::new([self.spec.value_heads, rows, 1]).dependent(), params)
    }

    /// Ends the burst in all layers. `rows` has no padding, and each has fed a token.
    pub fn fold(&self, gpu: &Gpu, rows: Buffer<DecodeRow>, pool: StatePool) -> Result<()> {
        let StatePool { layers, slots, pending_rows, states, pending, .. } = pool;
        let params =
            DeltaFoldParams { rows, delta_rows: pool.rows.first(rows.len()), states, pending, slots, pending_rows };
        self.fold.launch(gpu, Grid::new([self.spec.value_heads, rows.len(), layers]), params)
    }
}

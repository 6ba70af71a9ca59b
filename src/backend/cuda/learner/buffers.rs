//! What the learner keeps in the arena during an update.

use super::attention::{AttentionActivations, AttentionScratch};
use super::delta_net::{DeltaNetActivations, DeltaNetBuffers};
use super::head::HeadBuffers;
use super::mlp::MlpActivations;
use crate::backend::cuda::matrix::matrix_shape;
use crate::backend::cuda::offload::Staging;
use crate::backend::cuda::ops::{AttentionTile, ResidualGradient, RowScores, SumRows, UnitFormat};
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::backend::{MemoryPlan, Setup};
use crate::model::{Joined, LayerSpec, Layout, Mixer, Role};

/// A `Packed` micro-batch on the device.
#[derive(Clone, Copy)]
pub struct Batch {
    pub tokens: Buffer<u32>,
    pub positions: Buffer<u32>,
    /// From `Lookup::index`.
    pub token_index: Buffer<u32>,
    pub query_tiles: Buffer<AttentionTile>,
    pub key_tiles: Buffer<AttentionTile>,
    /// One for each scored row.
    pub scores: RowScores,
}

pub enum MixerActivations {
    Attention(AttentionActivations),
    DeltaNet(DeltaNetActivations),
}

/// What one layer's forward pass leaves for its backward pass.
pub struct LayerActivations {
    pub mixer: MixerActivations,
    /// `[rows, hidden]`: the residual stream between the mixer and the MLP.
    pub middle: Buffer<f32>,
    pub mlp: MlpActivations,
}

pub struct LearnerBuffers {
    /// Laid out as `Setup::trained_layout`.
    pub gradient: Buffer<f32>,
    pub staging: Staging,
    pub batch: Batch,
    /// `[rows, hidden]` each: the residual stream before each layer, and after the last.
    pub residuals: Vec<Buffer<f32>>,
    /// With `recompute` they all lie in the same bytes, and the backward pass fills each in again.
    pub layers: Vec<LayerActivations>,
    pub recompute: bool,
    pub head: HeadBuffers,
    /// `[rows, hidden]`
    pub d_stream: ResidualGradient,
    /// `[rows, hidden]`: by a norm's output.
    pub d_normed: Buffer<Half>,
    /// `[rows, q_width, value_width or intermediate]`: by the input of a block's last product.
    pub d_inner: Buffer<Half>,
    pub attention: AttentionScratch,
    pub delta_net: Option<DeltaNetBuffers>,
    /// For a vector's gradient, and the gradient's norm.
    pub partials: Buffer<f32>,
    /// `[rows, LoRA's rank]`
    pub low_rank: Buffer<Half>,
    /// One matrix that has no 16-bit copy of its own, while it is multiplied by.
    pub dequantized: Buffer<Half>,
}

impl LayerActivations {
    fn carve(carver: &mut Carver, spec: &LayerSpec, rows: usize, hidden: usize) -> Self {
        let mixer = match spec.mixer {
            Mixer::Attention(spec) => {
                MixerActivations::Attention(AttentionActivations::carve(carver, spec, rows, hidden))
            }
            Mixer::DeltaNet(spec) => MixerActivations::DeltaNet(DeltaNetActivations::carve(carver, spec, rows, hidden)),
        };
        Self { mixer, middle: carver.take(rows * hidden), mlp: MlpActivations::carve(carver, spec.mlp, rows, hidden) }
    }
}

impl LearnerBuffers {
    /// Without `Setup::training` they serve forward passes only, and keep nothing from layer to layer.
    pub fn carve(carver: &mut Carver, setup: &Setup, plan: MemoryPlan) -> Self {
        let trains = setup.training.is_some();
        let plan = MemoryPlan { recompute: plan.recompute || !trains, ..plan };
        let (config, heads, rows) = (&setup.config, setup.config.heads(), plan.micro_batch_tokens);
        let backward_rows = if trains { rows } else { 0 };
        let d_stream = backward_rows * config.hidden;
        let value_width = config.delta_net().map_or(0, |spec| spec.value_width());
        let layer = |carver: &mut Carver, spec| LayerActivations::carve(carver, spec, rows, config.hidden);
        let layers = if plan.recompute {
            let sizes = config.layers.iter().map(|spec| Carver::measure(|carver| layer(carver, spec)));
            let shared = carver.take(sizes.max().unwrap_or(0));
            config.layers.iter().map(|spec| layer(&mut Carver::new(shared), spec)).collect()
        } else {
            config.layers.iter().map(|spec| layer(carver, spec)).collect()
        };
        Self {
            gradient: carver.take(if trains { setup.trained_layout().elements() } else { 0 }),
            staging: Staging::carve(carver, setup),
            batch: Batch {
                tokens: carver.take(rows),
                positions: carver.take(rows),
                token_index: carver.take(2 * rows),
                query_tiles: carver.take(rows),
                key_tiles: carver.take(rows),
                scores: RowScores {
                    targets: carver.take(rows),
                    logprobs: carver.take(rows),
                    entropies: carver.take(rows),
                },
            },
            residuals: if trains {
                (0..=config.layers.len()).map(|_| carver.take(rows * config.hidden)).collect()
            } else {
                vec![carver.take(rows * config.hidden); config.layers.len() + 1]
            },
            layers,
            recompute: plan.recompute,
            head: HeadBuffers::carve(carver, config, plan),
            d_stream: ResidualGradient { f32: carver.take(d_stream), half: carver.take(d_stream) },
            d_normed: carver.take(d_stream),
            d_inner: carver.take(backward_rows * heads.q_width().max(value_width).max(config.intermediate())),
            attention: AttentionScratch::carve(carver, heads, rows),
            delta_net: config.delta_net().map(|spec| DeltaNetBuffers::carve(carver, spec, rows, backward_rows)),
            partials: carver.take(SumRows::MAX_ROWS * config.hidden.max(heads.qkv_width())),
            low_rank: carver.take(rows * setup.lora().map_or(0, |lora| lora.rank)),
            dequantized: carver.take(largest_quantized_only(setup)),
        }
    }
}

/// The most rows of a quantized embedding or head that are dequantized at once. Each slice starts aligned.
pub fn vocabulary_slice_rows(hidden: usize) -> usize {
    const SLICE_ELEMENTS: usize = if cfg!(test) { 1 << 14 } else { 1 << 28 };
    (SLICE_ELEMENTS / hidden / 128).max(1) * 128
}

/// The most elements that are dequantized at once, from matrices in `Storage::Quantized`.
fn largest_quantized_only(setup: &Setup) -> usize {
    let elements = |parameter: Joined<'_>| {
        let shape = matrix_shape(parameter, &setup.weights);
        let most_rows =
            if parameter.role() == Role::Vocabulary { vocabulary_slice_rows(shape.columns) } else { shape.rows };
        let is_quantized_only = shape.format != UnitFormat::NATIVE && setup.holds_weights_once();
        is_quantized_only.then_some(shape.rows.min(most_rows) * shape.columns)
    };
    Layout::model(&setup.config).parameters().filter_map(elements).max().unwrap_or(0)
}

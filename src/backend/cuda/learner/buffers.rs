//! What the learner keeps in the arena during an update.

use super::attention::{AttentionActivations, AttentionScratch};
use super::head::HeadBuffers;
use super::mlp::MlpActivations;
use crate::backend::cuda::ops::{AttentionTile, ResidualGradient, RowScores, SumRows};
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::backend::{MemoryPlan, Setup};
use crate::model::{LayerSpec, Mixer};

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
    /// `[rows, q_width or intermediate]`: by the input of a block's last product.
    pub d_inner: Buffer<Half>,
    pub attention: AttentionScratch,
    /// For a vector's gradient, and the gradient's norm.
    pub partials: Buffer<f32>,
    /// `[rows, LoRA's rank]`
    pub low_rank: Buffer<Half>,
}

impl LayerActivations {
    fn carve(carver: &mut Carver, spec: &LayerSpec, rows: usize, hidden: usize) -> Self {
        let mixer = match spec.mixer {
            Mixer::Attention(spec) => {
                MixerActivations::Attention(AttentionActivations::carve(carver, spec, rows, hidden))
            }
        };
        Self { mixer, middle: carver.take(rows * hidden), mlp: MlpActivations::carve(carver, spec.mlp, rows, hidden) }
    }
}

impl LearnerBuffers {
    pub fn carve(carver: &mut Carver, setup: &Setup, plan: MemoryPlan) -> Self {
        let (config, heads, rows) = (&setup.config, setup.config.heads(), plan.micro_batch_tokens);
        let stream = rows * config.hidden;
        let layer = |carver: &mut Carver, spec| LayerActivations::carve(carver, spec, rows, config.hidden);
        let layers = if plan.recompute {
            let sizes = config.layers.iter().map(|spec| Carver::measure(|carver| layer(carver, spec)));
            let shared = carver.take(sizes.max().unwrap_or(0));
            config.layers.iter().map(|spec| layer(&mut Carver::new(shared), spec)).collect()
        } else {
            config.layers.iter().map(|spec| layer(carver, spec)).collect()
        };
        Self {
            gradient: carver.take(setup.trained_layout().elements()),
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
            residuals: (0..=config.layers.len()).map(|_| carver.take(stream)).collect(),
            layers,
            recompute: plan.recompute,
            head: HeadBuffers::carve(carver, config, plan),
            d_stream: ResidualGradient { f32: carver.take(stream), half: carver.take(stream) },
            d_normed: carver.take(stream),
            d_inner: carver.take(rows * heads.q_width().max(config.intermediate())),
            attention: AttentionScratch::carve(carver, heads, rows),
            partials: carver.take(SumRows::MAX_ROWS * config.hidden.max(heads.qkv_width())),
            low_rank: carver.take(rows * setup.lora().map_or(0, |lora| lora.rank)),
        }
    }
}

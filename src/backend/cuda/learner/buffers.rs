//! What the learner keeps in the arena during an update.

use crate::backend::cuda::ops::{AttentionTile, ResidualGradient, RowScores, SumRows, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::backend::{MemoryPlan, Setup};

/// One layer's forward pass, each as `[rows, width]`.
#[derive(Clone, Copy)]
pub struct Activations {
    pub attention_input: Buffer<Half>,
    pub projected: Buffer<Half>,
    pub qkv: Buffer<Half>,
    pub log_sums: Buffer<f32>,
    pub attended: Buffer<Half>,
    /// The residual stream between attention and the MLP.
    pub middle: Buffer<f32>,
    pub mlp_input: Buffer<Half>,
    pub gate_up: Buffer<Half>,
    pub activated: Buffer<Half>,
}

/// A `Packed` micro-batch on the device.
#[derive(Clone, Copy)]
pub struct Batch {
    pub tokens: Buffer<u32>,
    pub positions: Buffer<u32>,
    /// From `Lookup::index`.
    pub token_index: Buffer<u32>,
    pub query_tiles: Buffer<AttentionTile>,
    pub key_tiles: Buffer<AttentionTile>,
    /// For the answer rows, which are the last.
    pub scores: RowScores,
    pub temperature: f32,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    pub fn answer_rows(&self) -> usize {
        self.scores.targets.len()
    }

    pub fn prefix_rows(&self) -> usize {
        self.rows() - self.answer_rows()
    }
}

pub struct LearnerBuffers {
    /// Laid out as `Setup::trained_layout`.
    pub gradient: Buffer<f32>,
    pub batch: Batch,
    /// The stream before each layer, and after the last.
    pub residuals: Vec<Buffer<f32>>,
    /// With `recompute`, all layers have the same.
    pub layers: Vec<Activations>,
    pub recompute: bool,
    pub head_input: Buffer<Half>,
    /// The head takes this many rows at a time.
    pub chunk_rows: usize,
    pub logits: Buffer<f32>,
    /// Of all rows or, with `recompute`, of one chunk.
    pub slopes: Buffer<Half>,
    pub derivatives: Buffer<f32>,
    pub residual_gradient: ResidualGradient,
    pub normed_gradient: Buffer<Half>,
    /// By attention's output, or by the MLP's activation.
    pub inner_gradient: Buffer<Half>,
    pub qkv_gradient: Buffer<Half>,
    pub baselines: Buffer<f32>,
    pub partials: Buffer<f32>,
    pub low_rank: Buffer<Half>,
}

impl LearnerBuffers {
    pub fn carve(carver: &mut Carver, setup: &Setup, plan: MemoryPlan) -> Self {
        let (config, rows, recompute) = (&setup.config, plan.micro_batch_tokens, plan.recompute);
        let (stream, qkv) = (rows * config.hidden, rows * config.qkv_width());
        let chunk_rows = (rows / 4).clamp(1, 4096).next_multiple_of(128);
        let activations = |_| Activations {
            attention_input: carver.take(stream),
            projected: carver.take(qkv),
            qkv: carver.take(qkv),
            log_sums: carver.take(rows * config.heads),
            attended: carver.take(rows * config.q_width()),
            middle: carver.take(stream),
            mlp_input: carver.take(stream),
            gate_up: carver.take(rows * 2 * config.intermediate),
            activated: carver.take(rows * config.intermediate),
        };
        let kept: Vec<Activations> = (0..if recompute { 1 } else { config.layers }).map(activations).collect();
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
                temperature: 1.0,
            },
            residuals: (0..=config.layers).map(|_| carver.take(stream)).collect(),
            layers: kept.into_iter().cycle().take(config.layers).collect(),
            recompute,
            head_input: carver.take(stream),
            chunk_rows,
            logits: carver.take(chunk_rows * logits_stride(config.vocab)),
            slopes: carver.take(if recompute { chunk_rows } else { rows } * logits_stride(config.vocab)),
            derivatives: carver.take(rows),
            residual_gradient: ResidualGradient { wide: carver.take(stream), narrow: carver.take(stream) },
            normed_gradient: carver.take(stream),
            inner_gradient: carver.take(rows * config.q_width().max(config.intermediate)),
            qkv_gradient: carver.take(qkv),
            baselines: carver.take(rows * config.heads),
            partials: carver.take(SumRows::MAX_ROWS * config.hidden.max(config.qkv_width())),
            low_rank: carver.take(rows * setup.lora().map_or(0, |lora| lora.rank)),
        }
    }
}

//! The attention block, forward and backward.

use anyhow::Result;

use super::pass::Pass;
use crate::backend::cuda::ops::Attended;
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::model::{AttentionSpec, Heads, Param};

pub struct AttentionActivations {
    spec: AttentionSpec,
    /// `[rows, hidden]`
    normed: Buffer<Half>,
    /// `[rows, qkv_width]`, before the bias, the q/k norm and RoPE.
    projected: Buffer<Half>,
    /// `[rows, qkv_width]`, after them.
    qkv: Buffer<Half>,
    /// `[query heads, rows]`
    lse: Buffer<f32>,
    /// `[rows, q_width]`
    attended: Buffer<Half>,
}

/// For the backward pass of whichever layer.
pub struct AttentionScratch {
    /// `[rows, qkv_width]`
    d_qkv: Buffer<Half>,
    /// `[query heads, rows]`: FlashAttention's sum of the output times its gradient.
    delta: Buffer<f32>,
}

impl AttentionActivations {
    pub fn carve(carver: &mut Carver, spec: AttentionSpec, rows: usize, hidden: usize) -> Self {
        Self {
            spec,
            normed: carver.take(rows * hidden),
            projected: carver.take(rows * spec.heads.qkv_width()),
            qkv: carver.take(rows * spec.heads.qkv_width()),
            lse: carver.take(rows * spec.heads.query),
            attended: carver.take(rows * spec.heads.q_width()),
        }
    }
}

impl AttentionScratch {
    pub fn carve(carver: &mut Carver, heads: Heads, rows: usize) -> Self {
        Self { d_qkv: carver.take(rows * heads.qkv_width()), delta: carver.take(rows * heads.query) }
    }
}

impl Pass<'_> {
    pub fn attention_forward(
        &self,
        layer: usize,
        kept: &AttentionActivations,
        stream: Buffer<f32>,
        output: Buffer<f32>,
    ) -> Result<()> {
        let Self { gpu, kernels, batch, .. } = *self;
        self.norm(Param::MixerNorm.of_layer(layer), stream, &(0..self.rows()), kept.normed)?;
        self.linear(Param::Qkv.of_layer(layer), kept.normed, kept.projected)?;
        kernels.rope.forward(
            gpu,
            kept.projected,
            batch.positions,
            self.weights.rotation(layer, &kept.spec),
            kept.qkv,
        )?;
        kernels.attention.forward(gpu, self.attended(kept))?;
        self.add_to_stream(Param::AttentionOut.of_layer(layer), kept.attended, stream, output)
    }

    pub fn attention_backward(&self, layer: usize, kept: &AttentionActivations, stream: Buffer<f32>) -> Result<()> {
        let Self { gpu, kernels, batch, buffers, weights, .. } = *self;
        let (d_attended, AttentionScratch { d_qkv, delta }) = (buffers.d_inner, &buffers.attention);
        self.add_to_stream_backward(Param::AttentionOut.of_layer(layer), kept.attended, d_attended)?;
        kernels.attention.backward(gpu, self.attended(kept), batch.key_tiles, d_attended, *delta, *d_qkv)?;
        let (rotation, d_vectors) = (weights.rotation(layer, &kept.spec), self.d_vector(weights.head_vectors(layer)));
        kernels.rope.backward(gpu, kept.projected, batch.positions, rotation, *d_qkv, d_vectors)?;
        self.linear_backward(Param::Qkv.of_layer(layer), kept.normed, *d_qkv, buffers.d_normed)?;
        self.norm_backward(Param::MixerNorm.of_layer(layer), stream, &(0..self.rows()), buffers.d_normed)
    }

    fn attended(&self, kept: &AttentionActivations) -> Attended {
        let query_tiles = self.batch.query_tiles;
        Attended { rows: self.rows(), query_tiles, qkv: kept.qkv, output: kept.attended, lse: kept.lse }
    }
}

//! One micro-batch on its way through one network, forward and back.

use std::ops::Range;

use anyhow::Result;

use super::buffers::{Batch, LearnerBuffers, MixerActivations};
use super::delta_net::DeltaNetBuffers;
use crate::backend::cuda::Context;
use crate::backend::cuda::network::{Kernels, Network};
use crate::backend::cuda::ops::{Lookup, ResidualGradient, RowScores, VectorGradient};
use crate::backend::cuda::runtime::{Blas, Buffer, Gpu, Half};
use crate::backend::cuda::tiles::Tiles;
use crate::backend::cuda::weights::{Vector, Weights};
use crate::backend::{Packed, Scores};
use crate::model::{Config, Key};

pub struct Pass<'a> {
    pub gpu: &'a Gpu,
    pub blas: &'a Blas,
    pub config: &'a Config,
    pub weights: &'a Weights,
    pub kernels: &'a Kernels,
    pub buffers: &'a LearnerBuffers,
    /// Each buffer is as long as this micro-batch needs.
    pub batch: Batch,
    pub delta_net: Option<DeltaNetBuffers>,
    /// `Packed::scored`
    pub scored: &'a [Range<usize>],
    /// All that divides the logits: the sampling temperature, and the model's own divisor.
    pub temperature: f32,
}

impl<'a> Pass<'a> {
    pub fn upload(
        context: &'a Context,
        network: &'a Network,
        buffers: &'a LearnerBuffers,
        packed: &'a Packed,
        temperature: f32,
    ) -> Result<Self> {
        let (Context { gpu, blas, .. }, Network { config, weights, kernels }) = (context, network);
        let (room, tiles) = (buffers.batch, Tiles::new(&packed.segments));
        let targets = gpu.upload(&packed.targets, room.scores.targets)?;
        let batch = Batch {
            tokens: gpu.upload(&packed.tokens, room.tokens)?,
            positions: gpu.upload(&packed.positions, room.positions)?,
            token_index: room.token_index,
            query_tiles: gpu.upload(&tiles.queries, room.query_tiles)?,
            key_tiles: gpu.upload(&tiles.keys, room.key_tiles)?,
            scores: RowScores { targets, ..room.scores }.slice(0, targets.len()),
        };
        let delta_net = buffers.delta_net.as_ref().map(|room| room.upload(gpu, &packed.segments)).transpose()?;
        let temperature = temperature * config.multipliers.logits_divisor;
        Ok(Self { gpu, blas, config, weights, kernels, buffers, batch, delta_net, scored: &packed.scored, temperature })
    }

    /// Only the backward pass reads it.
    pub fn upload_token_index(&self, tokens: &[u32]) -> Result<()> {
        self.gpu.upload(&Lookup::index(tokens), self.batch.token_index).map(drop)
    }

    pub fn download_scores(&self) -> Result<Scores> {
        let RowScores { logprobs, entropies, .. } = self.batch.scores;
        Ok(Scores { logprobs: self.gpu.download(logprobs)?, entropies: self.gpu.download(entropies)? })
    }

    pub fn forward(&self, for_backward: bool) -> Result<()> {
        let LearnerBuffers { residuals, layers, .. } = self.buffers;
        self.for_vocabulary_slices(self.weights.matrix(Key::EMBEDDING), |ids, embedding| {
            self.kernels.lookup.forward(self.gpu, embedding, ids.start, self.batch.tokens, residuals[0])
        })?;
        for (layer, kept) in layers.iter().enumerate() {
            self.activate_layer(layer)?;
            self.mlp_output(layer, &kept.mlp, kept.middle, residuals[layer + 1])?;
        }
        self.head_forward(for_backward)
    }

    /// All of a layer but its last product, whose result the backward pass does not need.
    fn activate_layer(&self, layer: usize) -> Result<()> {
        let (input, kept) = (self.buffers.residuals[layer], &self.buffers.layers[layer]);
        match &kept.mixer {
            MixerActivations::Attention(attention) => self.attention_forward(layer, attention, input, kept.middle)?,
            MixerActivations::DeltaNet(delta_net) => self.delta_net_forward(layer, delta_net, input, kept.middle)?,
        }
        self.mlp_activate(layer, &kept.mlp, kept.middle)
    }

    /// Each block adds the gradient by its input to `d_stream`, which it finds holding that by its output.
    pub fn backward(&self, d_logprobs: &[f32]) -> Result<()> {
        let Self { gpu, buffers, batch, .. } = *self;
        self.head_backward(d_logprobs)?;
        for (layer, kept) in buffers.layers.iter().enumerate().rev() {
            if buffers.recompute {
                self.activate_layer(layer)?;
            }
            self.mlp_backward(layer, &kept.mlp, kept.middle)?;
            let input = buffers.residuals[layer];
            match &kept.mixer {
                MixerActivations::Attention(attention) => self.attention_backward(layer, attention, input)?,
                MixerActivations::DeltaNet(delta_net) => self.delta_net_backward(layer, delta_net, input)?,
            }
        }
        let Some(d_embedding) = self.d_matrix(self.weights.matrix(Key::EMBEDDING)) else { return Ok(()) };
        self.kernels.lookup.backward(gpu, buffers.d_stream.f32, batch.tokens, batch.token_index, d_embedding)
    }

    pub fn rows(&self) -> usize {
        self.batch.tokens.len()
    }

    /// Some rows of a buffer that is `hidden` wide.
    pub fn stream_rows<T>(&self, buffer: Buffer<T>, rows: &Range<usize>) -> Buffer<T> {
        buffer.slice(rows.start * self.config.hidden, rows.len() * self.config.hidden)
    }

    pub fn norm(&self, weight: Key, stream: Buffer<f32>, rows: &Range<usize>, normed: Buffer<Half>) -> Result<()> {
        self.kernels.norm.forward(self.gpu, self.stream_rows(stream, rows), self.weights.vector(weight).values, normed)
    }

    /// Adds to those rows of `d_stream`, and to the weight's gradient.
    pub fn norm_backward(
        &self,
        key: Key,
        stream: Buffer<f32>,
        rows: &Range<usize>,
        d_normed: Buffer<Half>,
    ) -> Result<()> {
        let (weight, all) = (self.weights.vector(key), self.buffers.d_stream);
        let d_stream =
            ResidualGradient { f32: self.stream_rows(all.f32, rows), half: self.stream_rows(all.half, rows) };
        let (stream, d_weight) = (self.stream_rows(stream, rows), self.d_vector(Some(weight)));
        self.kernels.norm.backward(self.gpu, stream, weight.values, d_normed, d_stream, d_weight)
    }

    pub fn d_vector(&self, vector: Option<Vector>) -> VectorGradient {
        let total =
            vector.and_then(|vector| Some(self.buffers.gradient.slice(vector.trained_at?, vector.values.len())));
        VectorGradient { partials: self.buffers.partials, total }
    }
}

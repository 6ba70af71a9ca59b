//! The Gated DeltaNet block, forward and backward.

use anyhow::{Context, Result};

use super::pass::Pass;
use crate::backend::Segment;
use crate::backend::cuda::ops::{Chunked, DeltaNet, DeltaPass, DeltaRows, DeltaScratch};
use crate::backend::cuda::runtime::{Buffer, Carver, Gpu, Half};
use crate::backend::cuda::waves::Waves;
use crate::model::{DeltaNetSpec, Param};

pub struct DeltaNetActivations {
    /// `[rows, hidden]`
    normed: Buffer<Half>,
    rows: DeltaRows,
}

/// For whichever layer.
pub struct DeltaNetBuffers {
    chunked: Chunked,
    scratch: DeltaScratch,
}

impl DeltaNetActivations {
    pub fn carve(carver: &mut Carver, spec: DeltaNetSpec, rows: usize, hidden: usize) -> Self {
        Self { normed: carver.take(rows * hidden), rows: DeltaRows::carve(carver, spec, rows, spec.projected_width()) }
    }
}

impl DeltaNetBuffers {
    pub fn carve(carver: &mut Carver, spec: DeltaNetSpec, rows: usize, backward_rows: usize) -> Self {
        // One wave then holds a micro-batch of long answers, and a wave of short ones still fills the card.
        let slots = (rows / 256).clamp(9, 64);
        Self { chunked: Chunked::carve(carver, rows), scratch: DeltaScratch::carve(carver, spec, slots, backward_rows) }
    }

    /// The same buffers, with one micro-batch's segments in them.
    pub fn upload(&self, gpu: &Gpu, segments: &[Segment]) -> Result<Self> {
        Ok(Self { chunked: self.chunked.upload(gpu, Waves::new(segments, self.scratch.slots))?, scratch: self.scratch })
    }
}

impl Pass<'_> {
    pub fn delta_net_forward(
        &self,
        layer: usize,
        kept: &DeltaNetActivations,
        stream: Buffer<f32>,
        output: Buffer<f32>,
    ) -> Result<()> {
        let (kernels, pass, scratch) = self.delta_pass(layer, kept)?;
        self.norm(Param::MixerNorm.of_layer(layer), stream, &(0..self.rows()), kept.normed)?;
        self.linear(Param::DeltaIn.of_layer(layer), kept.normed, kept.rows.projected)?;
        kernels.forward(self.gpu, pass, scratch)?;
        self.add_to_stream(Param::DeltaOut.of_layer(layer), kept.rows.gated, stream, output)
    }

    pub fn delta_net_backward(&self, layer: usize, kept: &DeltaNetActivations, stream: Buffer<f32>) -> Result<()> {
        let (kernels, pass, scratch) = self.delta_pass(layer, kept)?;
        let (d_gated, d_projected, d_normed) = (self.buffers.d_inner, kept.rows.projected, self.buffers.d_normed);
        let d_vectors = self.weights.delta_vectors(layer).map(|vector| self.d_vector(Some(vector)).total);
        self.add_to_stream_backward(Param::DeltaOut.of_layer(layer), kept.rows.gated, d_gated)?;
        kernels.backward(self.gpu, pass, d_gated, scratch, d_vectors)?;
        self.linear_backward(Param::DeltaIn.of_layer(layer), kept.normed, d_projected, d_normed)?;
        self.norm_backward(Param::MixerNorm.of_layer(layer), stream, &(0..self.rows()), d_normed)
    }

    fn delta_pass(&self, layer: usize, kept: &DeltaNetActivations) -> Result<(&DeltaNet, DeltaPass<'_>, DeltaScratch)> {
        let (kernels, buffers) =
            self.kernels.delta_net.as_ref().zip(self.delta_net.as_ref()).context("the model has no DeltaNet")?;
        let weights = self.weights.delta_vectors(layer).map(|vector| vector.values);
        Ok((kernels, DeltaPass { chunked: &buffers.chunked, weights, rows: kept.rows }, buffers.scratch))
    }
}

//! The SwiGLU block, forward and backward.

use anyhow::Result;

use super::pass::Pass;
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::model::{MlpSpec, Param};

pub struct MlpActivations {
    spec: MlpSpec,
    /// `[rows, hidden]`
    normed: Buffer<Half>,
    /// `[rows, 2 intermediate]`. The backward pass overwrites it with its gradient.
    gate_up: Buffer<Half>,
    /// `[rows, intermediate]`
    activated: Buffer<Half>,
}

impl MlpActivations {
    pub fn carve(carver: &mut Carver, spec: MlpSpec, rows: usize, hidden: usize) -> Self {
        Self {
            spec,
            normed: carver.take(rows * hidden),
            gate_up: carver.take(rows * 2 * spec.intermediate),
            activated: carver.take(rows * spec.intermediate),
        }
    }

    fn gate_up(&self, rows: usize) -> Buffer<Half> {
        self.gate_up.first(rows * 2 * self.spec.intermediate)
    }
}

impl Pass<'_> {
    pub fn mlp_activate(&self, layer: usize, kept: &MlpActivations, stream: Buffer<f32>) -> Result<()> {
        self.norm(Param::MlpNorm.of_layer(layer), stream, &(0..self.rows()), kept.normed)?;
        self.linear(Param::GateUp.of_layer(layer), kept.normed, kept.gate_up)?;
        self.kernels.swiglu[layer].forward(self.gpu, kept.gate_up(self.rows()), kept.activated)
    }

    pub fn mlp_output(
        &self,
        layer: usize,
        kept: &MlpActivations,
        stream: Buffer<f32>,
        output: Buffer<f32>,
    ) -> Result<()> {
        self.add_to_stream(Param::Down.of_layer(layer), kept.activated, stream, output)
    }

    pub fn mlp_backward(&self, layer: usize, kept: &MlpActivations, stream: Buffer<f32>) -> Result<()> {
        let buffers = self.buffers;
        let (d_activated, d_gate_up) = (buffers.d_inner, kept.gate_up(self.rows()));
        self.add_to_stream_backward(Param::Down.of_layer(layer), kept.activated, d_activated)?;
        self.kernels.swiglu[layer].backward(self.gpu, d_gate_up, d_activated)?;
        self.linear_backward(Param::GateUp.of_layer(layer), kept.normed, d_gate_up, buffers.d_normed)?;
        self.norm_backward(Param::MlpNorm.of_layer(layer), stream, &(0..self.rows()), buffers.d_normed)
    }
}

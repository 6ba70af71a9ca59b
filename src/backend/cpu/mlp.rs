//! The SwiGLU block.

use candle_core::{Result, Tensor};

use super::graph::{linear, norm, piecewise, row_pieces};
use super::parameters::{Loader, Parameter};
use crate::model::Param;

#[derive(Clone)]
pub struct Mlp {
    eps: f32,
    norm: Parameter,
    gate_up: Parameter,
    down: Parameter,
}

impl Mlp {
    pub fn new(loader: &Loader<'_>, layer: usize, eps: f32) -> anyhow::Result<Self> {
        let load = |param: Param| loader.load(param.of_layer(layer));
        Ok(Self { eps, norm: load(Param::MlpNorm)?, gate_up: load(Param::GateUp)?, down: load(Param::Down)? })
    }

    pub fn parameters(&self) -> Vec<&Parameter> {
        vec![&self.norm, &self.gate_up, &self.down]
    }

    pub fn forward(&self, stream: &Tensor) -> Result<Tensor> {
        let gate_up = linear(&norm(stream, &self.norm.values()?, self.eps)?, &self.gate_up.variable)?;
        let activated = piecewise(&gate_up, None, &row_pieces(&gate_up)?, |_, rows, _| candle_nn::ops::swiglu(rows))?;
        linear(&activated, &self.down.variable)
    }
}

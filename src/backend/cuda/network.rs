//! A model that can take a turn on the card: its shape, its weights, and the kernels that were compiled for that shape.

use std::rc::Rc;

use super::ops::{Attention, DeltaNet, LogSoftmax, Lookup, Quantize, RmsNorm, Rope, SwiGlu};
use super::runtime::Compiler;
use super::weights::Weights;
use crate::model::Config;

pub struct Network {
    pub config: Config,
    pub weights: Weights,
    pub kernels: Rc<Kernels>,
}

/// For packed rows: the learner's passes, and prefill. The engine has those for decoding.
pub struct Kernels {
    pub lookup: Lookup,
    pub norm: RmsNorm,
    pub rope: Rope,
    pub attention: Attention,
    pub delta_net: Option<DeltaNet>,
    /// One for each layer.
    pub swiglu: Vec<SwiGlu>,
    pub softmax: LogSoftmax,
    pub quantize: Quantize,
}

impl Network {
    pub fn new(compiler: &Compiler, config: &Config, weights: Weights) -> Self {
        let matrices = weights.matrices.values();
        let formats = matrices.flat_map(|matrix| matrix.parts.iter().map(|rows| (rows.format, matrix.shape.format)));
        let kernels = Kernels {
            quantize: Quantize::new(compiler, formats),
            norm: RmsNorm::new(compiler, config),
            rope: Rope::new(compiler, config.heads(), config.norm_eps),
            attention: Attention::new(compiler, config.heads()),
            delta_net: config.delta_net().map(|spec| DeltaNet::new(compiler, spec, config.norm_eps)),
            lookup: Lookup::new(compiler, config.hidden, config.multipliers.embedding),
            swiglu: config.layers.iter().map(|layer| SwiGlu::new(compiler, layer.mlp.intermediate)).collect(),
            softmax: LogSoftmax::new(compiler, config),
        };
        Self { config: config.clone(), weights, kernels: Rc::new(kernels) }
    }

    /// Another network of the same shape.
    pub fn with_weights(&self, weights: Weights) -> Self {
        Self { config: self.config.clone(), weights, kernels: self.kernels.clone() }
    }
}

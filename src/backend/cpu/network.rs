//! The transformer, in candle operations that autograd can differentiate. Activations are `[rows, features]`.

use candle_core::{Device, Result, Tensor};

use super::attention::Attention;
use super::context::Context;
use super::delta_net::DeltaNet;
use super::graph::{linear, norm};
use super::mlp::Mlp;
use super::parameters::{Loader, Parameter};
use crate::model::{self, Config, Key, Layout, WeightSource};

/// A clone shares the weights.
#[derive(Clone)]
pub struct Network {
    pub embedding: Parameter,
    pub embedding_multiplier: f64,
    pub layers: Vec<Layer>,
    pub head: Head,
}

#[derive(Clone)]
pub struct Layer {
    pub mixer: Mixer,
    mlp: Mlp,
    residual_multiplier: f64,
}

#[derive(Clone)]
pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

#[derive(Clone)]
pub struct Head {
    eps: f32,
    logits_divisor: f64,
    norm: Parameter,
    matrix: Parameter,
}

impl Network {
    pub fn new(config: &Config, weights: &dyn WeightSource) -> anyhow::Result<Self> {
        let loader = Loader { layout: Layout::model(config), weights };
        let mut layers = Vec::new();
        for (index, spec) in config.layers.iter().enumerate() {
            let mixer = match spec.mixer {
                model::Mixer::Attention(spec) => {
                    Mixer::Attention(Attention::new(&loader, index, spec, config.norm_eps)?)
                }
                model::Mixer::DeltaNet(spec) => Mixer::DeltaNet(DeltaNet::new(&loader, index, spec, config.norm_eps)?),
            };
            let mlp = Mlp::new(&loader, index, config.norm_eps)?;
            layers.push(Layer { mixer, mlp, residual_multiplier: config.multipliers.residual.into() });
        }
        let embedding = loader.load(Key::EMBEDDING)?;
        let matrix = if config.tied { embedding.clone() } else { loader.load(Key::HEAD)? };
        let logits_divisor = config.multipliers.logits_divisor.into();
        let head = Head { eps: config.norm_eps, logits_divisor, norm: loader.load(Key::FINAL_NORM)?, matrix };
        Ok(Self { embedding, embedding_multiplier: config.multipliers.embedding.into(), layers, head })
    }

    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        self.embedding.variable.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)?.detach()
            * self.embedding_multiplier
    }
}

impl Layer {
    pub fn parameters(&self) -> Vec<&Parameter> {
        let of_mixer = match &self.mixer {
            Mixer::Attention(attention) => attention.parameters(),
            Mixer::DeltaNet(delta_net) => delta_net.parameters(),
        };
        [of_mixer, self.mlp.parameters()].concat()
    }

    /// Over packed rows, with nothing cached.
    pub fn forward(&self, stream: &Tensor, context: &Context) -> Result<Tensor> {
        let mixed = match &self.mixer {
            Mixer::Attention(attention) => attention.forward(stream, context)?,
            Mixer::DeltaNet(delta_net) => delta_net.forward(stream, context)?,
        };
        self.finish(stream, &mixed)
    }

    /// Adds the mixer's output to the stream, and then the MLP's.
    pub fn finish(&self, stream: &Tensor, mixed: &Tensor) -> Result<Tensor> {
        let stream = (stream + mixed * self.residual_multiplier)?;
        &stream + self.mlp.forward(&stream)? * self.residual_multiplier
    }
}

impl Head {
    pub fn parameters(&self) -> Vec<&Parameter> {
        vec![&self.norm, &self.matrix]
    }

    pub fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        linear(&(norm(stream, &self.norm.values()?, self.eps)? / self.logits_divisor)?, &self.matrix.variable)
    }
}

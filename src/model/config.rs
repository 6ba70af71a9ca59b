//! The shape of a model. Nothing that reads it needs to know the model's family.

use std::path::Path;

use anyhow::Result;

use super::json::JsonFile;
use super::{DeltaNetSpec, Family, Heads, Key, LayerSpec, Param, family};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub family: Family,
    /// The checkpoint holds this text model beside a vision tower.
    pub wrapped: bool,
    pub vocab: usize,
    pub hidden: usize,
    /// The head is the embedding.
    pub tied: bool,
    pub norm_eps: f32,
    /// RMSNorms multiply by `1 + w`, but for a DeltaNet's own. The parameter is `w` all the same.
    pub zero_centered_norms: bool,
    pub multipliers: Multipliers,
    /// The longest text that the model was made for, where its config says.
    pub max_positions: Option<usize>,
    pub layers: Vec<LayerSpec>,
}

/// The constants of a model that was trained with maximal update parametrization. That of attention is in `Rotary`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    pub embedding: f32,
    /// Of each block's output, as it is added to the residual stream.
    pub residual: f32,
    pub logits_divisor: f32,
}

impl Multipliers {
    pub const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits_divisor: 1.0 };
}

impl Config {
    pub fn read(config_json: &Path) -> Result<Self> {
        Self::parse(&JsonFile::read(config_json)?)
    }

    pub fn parse(file: &JsonFile) -> Result<Self> {
        family::parse(file)
    }

    pub fn head(&self) -> Key {
        if self.tied { Key::EMBEDDING } else { Key::HEAD }
    }

    /// Every attention layer of a model has the same heads, so one set of kernels and one kind of KV page serve all.
    pub fn heads(&self) -> Heads {
        self.layers.iter().find_map(LayerSpec::attention).expect("every family has attention").heads
    }

    /// The layers that keep keys and values.
    pub fn attention_layers(&self) -> usize {
        self.layers.iter().filter_map(LayerSpec::attention).count()
    }

    /// Every DeltaNet layer of a model has the same shape.
    pub fn delta_net(&self) -> Option<DeltaNetSpec> {
        self.layers.iter().find_map(LayerSpec::delta_net)
    }

    /// The layers that keep a recurrent state.
    pub fn delta_net_layers(&self) -> usize {
        self.layers.iter().filter_map(LayerSpec::delta_net).count()
    }

    /// Whether the model computes with 1 more than this parameter holds.
    pub fn is_zero_centered(&self, param: Param) -> bool {
        self.zero_centered_norms
            && matches!(param, Param::MixerNorm | Param::QkNorm | Param::MlpNorm | Param::FinalNorm)
    }

    /// The widest MLP.
    pub fn intermediate(&self) -> usize {
        self.layers.iter().map(|layer| layer.mlp.intermediate).max().unwrap_or(0)
    }
}

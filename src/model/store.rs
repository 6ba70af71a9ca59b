//! The files that a model's weights are in.

use std::path::Path;

use anyhow::{Result, bail};

use super::shards::Shards;
use super::{Config, Stored, TensorSpec};
use crate::gguf;

pub enum Store {
    Safetensors(Shards),
    Gguf(gguf::Weights),
    /// For a model that is only planned.
    Absent,
}

impl Store {
    /// `path` is a folder, or one file.
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        if gguf::is_gguf(path) {
            gguf::Weights::open(path, config).map(Self::Gguf)
        } else {
            Shards::open(path, config).map(Self::Safetensors)
        }
    }

    pub fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        match self {
            Self::Safetensors(shards) => shards.tensor(&spec.name),
            Self::Gguf(weights) => weights.tensor(spec),
            Self::Absent => bail!("the model was opened without its weights"),
        }
    }

    pub fn shards(&self) -> Option<&Shards> {
        if let Self::Safetensors(shards) = self { Some(shards) } else { None }
    }

    pub fn gguf(&self) -> Option<&gguf::Weights> {
        if let Self::Gguf(weights) = self { Some(weights) } else { None }
    }

    pub fn hash(&self) -> u64 {
        match self {
            Self::Safetensors(shards) => shards.hash(),
            Self::Gguf(weights) => weights.hash(),
            Self::Absent => 0,
        }
    }

    pub fn is_whole(&self) -> bool {
        match self {
            Self::Safetensors(shards) => shards.are_whole(),
            Self::Gguf(weights) => weights.are_whole(),
            Self::Absent => false,
        }
    }
}

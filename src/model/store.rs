//! The files that a model's weights are in.

use std::path::Path;

use anyhow::{Result, bail};

use super::shards::Shards;
use super::{Config, Stored, TensorSpec};

pub enum Store {
    Safetensors(Shards),
    /// For a model that is only planned.
    Absent,
}

impl Store {
    /// `path` is a folder, or one file.
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        Ok(Self::Safetensors(Shards::open(path, config)?))
    }

    pub fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        match self {
            Self::Safetensors(shards) => shards.tensor(&spec.name),
            Self::Absent => bail!("the model was opened without its weights"),
        }
    }

    pub fn shards(&self) -> Option<&Shards> {
        if let Self::Safetensors(shards) = self { Some(shards) } else { None }
    }

    pub fn hash(&self) -> u64 {
        match self {
            Self::Safetensors(shards) => shards.hash(),
            Self::Absent => 0,
        }
    }

    pub fn is_whole(&self) -> bool {
        match self {
            Self::Safetensors(shards) => shards.are_whole(),
            Self::Absent => false,
        }
    }
}

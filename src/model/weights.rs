//! Where a back end gets a model's starting weights.

use std::borrow::Cow;

use anyhow::Result;
use half::{bf16, f16};
use rayon::prelude::*;

use super::{Role, TensorSpec};
use crate::random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredType {
    Bf16,
    F16,
    F32,
}

impl StoredType {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A tensor's little-endian bytes, unconverted so that a GPU can take them as they are.
pub struct Stored<'a> {
    pub dtype: StoredType,
    pub bytes: Cow<'a, [u8]>,
}

impl Stored<'_> {
    pub fn to_f32(&self) -> Vec<f32> {
        let pairs = || self.bytes.as_chunks().0.iter();
        match self.dtype {
            StoredType::Bf16 => pairs().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            StoredType::F16 => pairs().map(|&pair| f16::from_le_bytes(pair).to_f32()).collect(),
            StoredType::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
        }
    }

    /// The same values in another type, rounded to the nearest.
    pub fn converted(self, dtype: StoredType) -> Self {
        if dtype == self.dtype {
            return self;
        }
        let values = self.to_f32();
        let narrowed = |round: fn(f32) -> [u8; 2]| values.par_iter().map(|&value| round(value)).collect::<Vec<_>>();
        let bytes = match dtype {
            StoredType::Bf16 => narrowed(|value| bf16::from_f32(value).to_le_bytes()).into_flattened(),
            StoredType::F16 => narrowed(|value| f16::from_f32(value).to_le_bytes()).into_flattened(),
            StoredType::F32 => bytemuck::cast_slice(&values).to_vec(),
        };
        Self { dtype, bytes: bytes.into() }
    }
}

pub trait WeightSource {
    /// A tensor of `Layout::model`.
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>>;
}

/// Seeded bf16 weights, for benchmarks and tests: matrices around 0 and vectors around 1.
pub struct RandomWeights {
    pub seed: u64,
    pub deviation: f32,
}

impl WeightSource for RandomWeights {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        const CHUNK: usize = 1 << 16;
        let mean = if spec.role == Role::Vector { 1.0 } else { 0.0 };
        let mut bytes = vec![0; 2 * spec.elements()];
        bytes.as_chunks_mut().0.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, pairs)| {
            for (index, pair) in (spec.offset + chunk * CHUNK..).zip(pairs) {
                let value = mean + self.deviation * random::bell(random::draw(self.seed, index as u64));
                *pair = bf16::from_f32(value).to_le_bytes();
            }
        });
        Ok(Stored { dtype: StoredType::Bf16, bytes: bytes.into() })
    }
}

//! Where a back end gets a model's starting weights.

use std::borrow::Cow;

use anyhow::Result;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{Formats, Role, TensorKind, TensorSpec};
use crate::quant::Format;
use crate::random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredType {
    Bf16,
    F16,
    F32,
}

impl StoredType {
    /// The error finishes a sentence that starts with the tensor's name.
    pub(super) fn from_safetensors(dtype: Dtype) -> Result<Self, String> {
        match dtype {
            Dtype::BF16 => Ok(Self::Bf16),
            Dtype::F16 => Ok(Self::F16),
            Dtype::F32 => Ok(Self::F32),
            other => Err(format!("is stored as {other}; only BF16, F16 and F32 are read")),
        }
    }
}

/// A tensor's little-endian bytes, unconverted so that a GPU can take them as they are.
pub struct Stored<'a> {
    pub dtype: StoredType,
    pub bytes: Cow<'a, [u8]>,
}

/// A tensor's rows as ggml's blocks.
pub struct Blocks<'a> {
    pub format: Format,
    pub bytes: Cow<'a, [u8]>,
}

impl Stored<'_> {
    pub fn of_f32(values: &[f32]) -> Self {
        Self { dtype: StoredType::F32, bytes: bytemuck::cast_slice(values).to_vec().into() }
    }

    pub fn into_owned(self) -> Stored<'static> {
        Stored { dtype: self.dtype, bytes: self.bytes.into_owned().into() }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let pairs = || self.bytes.as_chunks().0.iter();
        match self.dtype {
            StoredType::Bf16 => pairs().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            StoredType::F16 => pairs().map(|&pair| f16::from_le_bytes(pair).to_f32()).collect(),
            StoredType::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
        }
    }

    /// The same values in another type. `offset` is the tensor's place in its layout, which decides how each is rounded.
    pub fn converted(self, dtype: StoredType, offset: usize) -> Self {
        if dtype == self.dtype {
            return self;
        }
        let values = self.to_f32();
        let narrowed = |dropped_bits, to_bytes: fn(f32) -> [u8; 2]| {
            let rounded =
                values.par_iter().enumerate().map(|(index, &value)| dither(value, offset + index, dropped_bits));
            rounded.map(to_bytes).collect::<Vec<_>>()
        };
        let bytes = match dtype {
            StoredType::Bf16 => narrowed(16, |value| bf16::from_f32(value).to_le_bytes()).into_flattened(),
            StoredType::F16 => narrowed(13, |value| f16::from_f32(value).to_le_bytes()).into_flattened(),
            StoredType::F32 => bytemuck::cast_slice(&values).to_vec(),
        };
        Self { dtype, bytes: bytes.into() }
    }
}

/// Rounds up or down by a threshold that is fixed for each place in the model and spread evenly over places.
///
/// A model starts on the 16-bit grid, and RL moves most weights by less than half a step of it. Rounding to the nearest
/// would undo all those updates; this keeps them on average, and leaves a value on the grid as it is.
fn dither(value: f32, place: usize, dropped_bits: u32) -> f32 {
    // The carry would turn a NaN into 0 or an infinity.
    if value.is_nan() {
        return value;
    }
    let threshold = (place as u32).wrapping_mul(0x9e37_79b9) >> (32 - dropped_bits);
    f32::from_bits(value.to_bits().wrapping_add(threshold) >> dropped_bits << dropped_bits)
}

pub trait WeightSource {
    /// A tensor of `Layout::model`.
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>>;

    /// The same tensor's blocks, if it is stored quantized.
    fn blocks(&self, _spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        Ok(None)
    }

    /// The formats of those blocks, if any tensor has them.
    fn stored_formats(&self) -> Option<Formats> {
        None
    }
}

impl WeightSource for &dyn WeightSource {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        (**self).tensor(spec)
    }

    fn blocks(&self, spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        (**self).blocks(spec)
    }

    fn stored_formats(&self) -> Option<Formats> {
        (**self).stored_formats()
    }
}

/// Seeded bf16 weights, for benchmarks and tests: matrices around 0 and vectors around what changes little.
pub struct RandomWeights {
    pub seed: u64,
    pub deviation: f32,
}

impl WeightSource for RandomWeights {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        const CHUNK: usize = 1 << 16;
        let mean = match spec.kind {
            // A state then lasts for some tens of tokens.
            TensorKind::DeltaALog => -4.0,
            TensorKind::DeltaConv => 0.25,
            _ if spec.role == Role::Vector && !spec.zero_centered => 1.0,
            _ => 0.0,
        };
        let mut bytes = vec![0; 2 * spec.elements()];
        bytes.as_chunks_mut().0.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, pairs)| {
            let seed = random::draw(self.seed, (spec.offset + chunk * CHUNK) as u64);
            for (pair, value) in pairs.iter_mut().zip(random::normal(seed, self.deviation)) {
                *pair = bf16::from_f32(mean + value).to_le_bytes();
            }
        });
        Ok(Stored { dtype: StoredType::Bf16, bytes: bytes.into() })
    }
}

#[test]
fn updates_below_half_a_step_survive_in_16_bits_on_average() {
    for dtype in [StoredType::Bf16, StoredType::F16] {
        let mean = |value: f32| {
            let wide = Stored { dtype: StoredType::F32, bytes: bytemuck::pod_collect_to_vec(&[value; 10_000]).into() };
            wide.converted(dtype, 77).to_f32().into_iter().map(f64::from).sum::<f64>() / 1e4
        };
        assert_eq!(mean(-0.25), -0.25);
        assert!((mean(0.25 + 5e-5) - 0.25 - 5e-5).abs() < 1e-6 && (mean(-0.25 + 5e-5) + 0.25 - 5e-5).abs() < 1e-6);
    }
}

#[test]
fn rounding_to_16_bits_keeps_every_nan() {
    for dtype in [StoredType::Bf16, StoredType::F16] {
        let nans = [0x7fff_ffff_u32, 0xffff_ffff, 0x7f80_0001, 0x7fc0_0000].repeat(100);
        let wide = Stored { dtype: StoredType::F32, bytes: bytemuck::cast_slice(&nans).into() };
        assert!(wide.converted(dtype, 0).to_f32().iter().all(|value| value.is_nan()));
    }
}

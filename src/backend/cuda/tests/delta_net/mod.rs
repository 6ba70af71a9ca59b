//! DeltaNet's kernels, against the recurrence that defines it.

mod decode;
mod packed;
mod reference;

use candle_core::{Device, Tensor};

use super::{BF16_ROUNDING, Checks, FP16_ROUNDING, Rig, noise};
use crate::backend::Precision;
use crate::backend::cuda::ops::DeltaVectors;
use crate::model::DeltaNetSpec;

const DIM: usize = 128;
const SPEC: DeltaNetSpec = DeltaNetSpec { key_heads: 2, value_heads: 8, key_dim: DIM, value_dim: DIM, conv_taps: 4 };
/// Near the outputs' mean square, so that it matters. With a smaller one, the norm would magnify without bound the
/// rounding of a token whose query happens to be orthogonal to its key.
const EPS: f32 = 1e-4;

/// The heads range from one that forgets nothing in these tests to one that keeps little of the last token.
fn weights() -> DeltaVectors<Vec<f32>> {
    let a_log = [-9.0, -6.0, -4.0, -3.0, -2.0, -1.0, 0.5, 2.0];
    DeltaVectors {
        conv: noise(1, SPEC.conv_width() * SPEC.conv_taps, 0.5),
        decay: [&a_log[..], &noise(2, SPEC.value_heads, 0.5)].concat(),
        norm: noise(3, DIM, 0.2).iter().map(|value| 1.0 + value).collect(),
    }
}

fn tensor(values: &[f32]) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

/// As a share of the result's norm, for a chain of so many independent roundings. Each costs at most a unit roundoff
/// over the root of 3.
fn tolerance(rig: &Rig, roundings: f32) -> f32 {
    (roundings / 3.0).sqrt() * if rig.precision == Precision::Fp16 { FP16_ROUNDING } else { BF16_ROUNDING }
}

/// Queries, keys, values, the state, P, T, W, U twice, the output twice, and the engine's input.
const FORWARD_ROUNDINGS: f32 = 12.0;

/// Each head's columns of `[rows, heads, width]` by themselves, since their sizes differ.
fn close_by_head(checks: &Checks, what: &str, [actual, expected]: [&[f32]; 2], [heads, width]: [usize; 2], bound: f32) {
    for head in 0..heads {
        let of_head = |all: &[f32]| Vec::from_iter(all.chunks(width).skip(head).step_by(heads).flatten().copied());
        checks.close(format!("{what}, head {head}"), &of_head(actual), &of_head(expected), bound);
    }
}

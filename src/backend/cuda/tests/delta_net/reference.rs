//! Gated DeltaNet token by token in f32, as its definition reads. Candle's autograd gives its gradients.

use candle_core::{DType, Device, Result, Tensor};

use super::{DIM, EPS, SPEC};
use crate::backend::cuda::ops::DeltaVectors;
use crate::model::DeltaNetSpec;

#[derive(Clone)]
pub struct Memory {
    /// `[value_heads, key_dim, value_dim]`
    state: Tensor,
    /// `[taps - 1, conv_width]`
    window: Tensor,
}

fn sigmoid(values: &Tensor) -> Result<Tensor> {
    (values.neg()?.exp()? + 1.0)?.recip()
}

impl Memory {
    pub fn empty() -> Self {
        let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, &Device::Cpu).unwrap();
        Self { state: zeros(&[SPEC.value_heads, DIM, DIM]), window: zeros(&[SPEC.conv_taps - 1, SPEC.conv_width()]) }
    }

    /// From `[rows, projected_width]` to `[rows, value_width]`. The weights are flat.
    pub fn feed(&mut self, projected: &Tensor, weights: &DeltaVectors<Tensor>) -> Result<Tensor> {
        let (rows, heads) = (projected.dim(0)?, SPEC.value_heads);
        let [queries, keys, values] = self.convolve(&projected.narrow(1, 0, SPEC.conv_width())?, &weights.conv)?;
        let z = projected.narrow(1, SPEC.conv_width(), SPEC.value_width())?.reshape((rows, heads, DIM))?;
        let b_at = SPEC.conv_width() + SPEC.value_width();
        let beta = sigmoid(&projected.narrow(1, b_at, heads)?)?.reshape((rows, heads, 1, 1))?;
        let a = projected.narrow(1, b_at + heads, heads)?.broadcast_add(&weights.decay.narrow(0, heads, heads)?)?;
        let rate = (a.exp()? + 1.0)?.log()?.broadcast_mul(&weights.decay.narrow(0, 0, heads)?.exp()?)?;
        let decay = rate.neg()?.exp()?.reshape((rows, heads, 1, 1))?;
        let mut out = Vec::new();
        for row in 0..rows {
            let (key, decayed) = (keys.get(row)?, self.state.broadcast_mul(&decay.get(row)?)?);
            let update = (values.get(row)? - key.matmul(&decayed)?)?.broadcast_mul(&beta.get(row)?)?;
            self.state = (decayed + key.reshape((heads, DIM, 1))?.matmul(&update)?)?;
            out.push(queries.get(row)?.matmul(&self.state)?.squeeze(1)?);
        }
        let out = (Tensor::stack(&out, 0)? / (DIM as f64).sqrt())?;
        let normed = out.broadcast_div(&(out.sqr()?.mean_keepdim(2)? + f64::from(EPS))?.sqrt()?)?;
        (normed.broadcast_mul(&weights.norm)? * z.silu()?)?.flatten_from(1)
    }

    /// Queries, keys and values, each `[rows, value_heads, 1, DIM]`.
    fn convolve(&mut self, inputs: &Tensor, weights: &Tensor) -> Result<[Tensor; 3]> {
        let (rows, taps) = (inputs.dim(0)?, weights.reshape(((), SPEC.conv_taps))?.t()?);
        let (all, mut sum) = (Tensor::cat(&[&self.window, inputs], 0)?, inputs.zeros_like()?);
        for tap in 0..SPEC.conv_taps {
            sum = (sum + all.narrow(0, tap, rows)?.broadcast_mul(&taps.get(tap)?)?)?;
        }
        self.window = all.narrow(0, rows, SPEC.conv_taps - 1)?;
        let heads = sum.silu()?.reshape((rows, (), 1, DIM))?;
        let unit = |first| {
            let part = heads.narrow(1, first, SPEC.key_heads)?;
            let length = (part.sqr()?.sum_keepdim(3)? + f64::from(DeltaNetSpec::L2_EPS))?.sqrt()?;
            part.broadcast_div(&length)?.repeat((1, 1, SPEC.group(), 1))?.reshape((rows, SPEC.value_heads, 1, DIM))
        };
        Ok([unit(0)?, unit(SPEC.key_heads)?, heads.narrow(1, 2 * SPEC.key_heads, SPEC.value_heads)?.contiguous()?])
    }
}

//! The Gated DeltaNet block, a chunk of tokens at a time. `DeltaNetSpec` has the recurrence that the chunks unroll.

use std::ops::Range;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, sigmoid};

use super::context::Context;
use super::graph::{linear, norm, piecewise};
use super::parameters::{Loader, Parameter};
use crate::model::{DeltaNetSpec, Param};

const CHUNK_TOKENS: usize = 32;

#[derive(Clone)]
pub struct DeltaNet {
    spec: DeltaNetSpec,
    eps: f32,
    norm: Parameter,
    input: Parameter,
    conv: Parameter,
    decay: Parameter,
    output_norm: Parameter,
    out: Parameter,
}

/// All that a layer keeps of a sequence's tokens.
#[derive(Clone)]
pub struct Memory {
    /// `[conv_taps - 1, conv_width]`
    window: Tensor,
    /// `[value_heads, key_dim, value_dim]`
    state: Tensor,
}

/// What lies between the block's two products.
pub struct Recurrence {
    spec: DeltaNetSpec,
    eps: f32,
    /// `[conv_taps, conv_width]`
    taps: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    output_norm: Tensor,
}

/// Each is `[value_heads, tokens, its width]`.
struct Inputs {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor,
}

impl DeltaNet {
    pub fn new(loader: &Loader<'_>, layer: usize, spec: DeltaNetSpec, eps: f32) -> anyhow::Result<Self> {
        let load = |param: Param| loader.load(param.of_layer(layer));
        Ok(Self {
            spec,
            eps,
            norm: load(Param::MixerNorm)?,
            input: load(Param::DeltaIn)?,
            conv: load(Param::DeltaConv)?,
            decay: load(Param::DeltaDecay)?,
            output_norm: load(Param::DeltaNorm)?,
            out: load(Param::DeltaOut)?,
        })
    }

    pub fn parameters(&self) -> Vec<&Parameter> {
        vec![&self.norm, &self.input, &self.conv, &self.decay, &self.output_norm, &self.out]
    }

    /// Each segment runs through its prefix again, from an empty memory, so that it can read no other's state.
    pub fn forward(&self, stream: &Tensor, context: &Context) -> Result<Tensor> {
        let (spec, eps) = (self.spec, self.eps);
        let run = move |rows: Range<usize>, projected: &Tensor, vectors: &Tensor| {
            let recurrence = Recurrence::new(spec, eps, vectors)?;
            let (mixed, _) = recurrence.run(projected, &recurrence.empty_memory()?)?;
            mixed.narrow(0, mixed.dim(0)? - rows.len(), rows.len())
        };
        self.project_out(&piecewise(&self.project(stream)?, Some(&self.vectors()?), &context.segments, run)?)
    }

    pub fn project(&self, stream: &Tensor) -> Result<Tensor> {
        linear(&norm(stream, &self.norm.values()?, self.eps)?, &self.input.variable)
    }

    /// For the engine, which needs no gradients.
    pub fn recurrence(&self) -> Result<Recurrence> {
        Recurrence::new(self.spec, self.eps, &self.vectors()?.detach())
    }

    pub fn project_out(&self, mixed: &Tensor) -> Result<Tensor> {
        linear(mixed, &self.out.variable)
    }

    fn vectors(&self) -> Result<Tensor> {
        Tensor::cat(&[&self.conv.variable, &self.decay.variable, &self.output_norm.variable], 0)
    }
}

impl Recurrence {
    fn new(spec: DeltaNetSpec, eps: f32, vectors: &Tensor) -> Result<Self> {
        let sizes = [spec.conv_width() * spec.conv_taps, spec.value_heads, spec.value_heads, spec.value_dim];
        let [conv, a_log, dt_bias, output_norm] = split(vectors, sizes)?;
        let taps = conv.reshape(((), spec.conv_taps))?.t()?.contiguous()?;
        Ok(Self { spec, eps, taps, a_log, dt_bias, output_norm })
    }

    pub fn empty_memory(&self) -> Result<Memory> {
        let spec = self.spec;
        Ok(Memory {
            window: Tensor::zeros((spec.conv_taps - 1, spec.conv_width()), DType::F32, &Device::Cpu)?,
            state: Tensor::zeros((spec.value_heads, spec.key_dim, spec.value_dim), DType::F32, &Device::Cpu)?,
        })
    }

    /// From `[tokens, projected_width]` of one sequence to `[tokens, value_width]`, and the memory after them.
    pub fn run(&self, projected: &Tensor, memory: &Memory) -> Result<(Tensor, Memory)> {
        let (spec, tokens) = (self.spec, projected.dim(0)?);
        let [qkv, z, b, a] =
            split(projected, [spec.conv_width(), spec.value_width(), spec.value_heads, spec.value_heads])?;
        let unconvolved = Tensor::cat(&[&memory.window, &qkv], 0)?;
        let window = unconvolved.narrow(0, tokens, spec.conv_taps - 1)?.force_contiguous()?;
        let inputs = self.inputs(&self.convolve(&unconvolved)?.silu()?, &b, &a)?;

        let (mut state, mut outputs) = (memory.state.clone(), Vec::new());
        for start in (0..tokens).step_by(CHUNK_TOKENS) {
            outputs.push(inputs.narrow(start, CHUNK_TOKENS.min(tokens - start))?.delta_rule(&mut state)?);
        }
        let normed = rms_norm_slow(&Tensor::cat(&outputs, 1)?, &self.output_norm, self.eps)?;
        let mixed = (normed.transpose(0, 1)?.contiguous()?.flatten_from(1)? * z.silu()?)?;
        Ok((mixed, Memory { window, state }))
    }

    /// The causal convolution of all `rows` but the first `conv_taps - 1`, which are only read.
    fn convolve(&self, rows: &Tensor) -> Result<Tensor> {
        let tokens = rows.dim(0)? + 1 - self.spec.conv_taps;
        let term = |tap| rows.narrow(0, tap, tokens)?.broadcast_mul(&self.taps.get(tap)?);
        (1..self.spec.conv_taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)
    }

    fn inputs(&self, qkv: &Tensor, b: &Tensor, a: &Tensor) -> Result<Inputs> {
        let (spec, tokens) = (self.spec, qkv.dim(0)?);
        let by_head = |x: &Tensor, heads| x.reshape((tokens, heads, ()))?.transpose(0, 1)?.contiguous();
        let l2_normalized = |x: &Tensor| {
            let x = by_head(x, spec.key_heads)?;
            let length = (x.sqr()?.sum_keepdim(D::Minus1)? + f64::from(DeltaNetSpec::L2_EPS))?.sqrt()?;
            let shared = (spec.key_heads, spec.group(), tokens, spec.key_dim);
            x.broadcast_div(&length)?.unsqueeze(1)?.broadcast_as(shared)?.reshape((spec.value_heads, tokens, ()))
        };
        let [q, k, v] = split(qkv, [spec.key_width(), spec.key_width(), spec.value_width()])?;
        let log_decay = softplus(&a.broadcast_add(&self.dt_bias)?)?.broadcast_mul(&self.a_log.exp()?.neg()?)?;
        Ok(Inputs {
            q: (l2_normalized(&q)? / (spec.key_dim as f64).sqrt())?,
            k: l2_normalized(&k)?,
            v: by_head(&v, spec.value_heads)?,
            beta: by_head(&sigmoid(b)?, spec.value_heads)?,
            log_decay: by_head(&log_decay, spec.value_heads)?,
        })
    }
}

impl Inputs {
    fn narrow(&self, start: usize, tokens: usize) -> Result<Self> {
        let part = |x: &Tensor| x.narrow(1, start, tokens)?.contiguous();
        Ok(Self {
            q: part(&self.q)?,
            k: part(&self.k)?,
            v: part(&self.v)?,
            beta: part(&self.beta)?,
            log_decay: part(&self.log_decay)?,
        })
    }

    /// The outputs of one chunk, in the WY form of the chunked delta rule. It also advances `state` past the chunk.
    fn delta_rule(&self, state: &mut Tensor) -> Result<Tensor> {
        let Self { q, k, v, beta, log_decay } = self;
        let tokens = q.dim(1)?;
        let (lower, strictly_lower) = (mask(tokens, |i, j| j <= i)?, mask(tokens, |i, j| j < i)?);
        // Row i has the terms up to token i. Summing those after j keeps digits that a difference of sums would lose.
        let terms = log_decay.t()?.broadcast_mul(&lower)?;
        // The decay from the chunk's start to token i, `[heads, tokens, 1]`, and from j to i, `[heads, tokens, tokens]`.
        let since_start = terms.sum_keepdim(D::Minus1)?.exp()?;
        let between = terms.broadcast_matmul(&strictly_lower)?.exp()?.broadcast_mul(&lower)?;
        let recalled = |by: &Tensor| by.matmul(state)?.broadcast_mul(&since_start);
        let overlaps = |by: &Tensor| by.matmul(&k.t()?)? * &between;

        // Each token's update corrects for those before it in the chunk: a triangular system.
        let errors = (v - recalled(k)?)?.broadcast_mul(beta)?;
        let updates = unit_lower_inverse(&overlaps(k)?.broadcast_mul(beta)?)?.matmul(&errors)?;
        let outputs = (recalled(q)? + overlaps(q)?.matmul(&updates)?)?;

        let [whole, until_end] = [&since_start, &between].map(|decay| decay.narrow(1, tokens - 1, 1));
        let written = k.broadcast_mul(&until_end?.t()?)?.t()?.matmul(&updates)?;
        *state = (state.broadcast_mul(&whole?)? + written)?;
        Ok(outputs)
    }
}

/// The inverse of the identity plus the strictly lower part of each matrix. Each round joins pairs of inverted blocks
/// on the diagonal. A power series would be shorter, but cancels badly where keys repeat.
fn unit_lower_inverse(matrices: &Tensor) -> Result<Tensor> {
    let size = matrices.dim(D::Minus1)?;
    let mut inverse = mask(size, |i, j| i == j)?.broadcast_as(matrices.shape())?.contiguous()?;
    for level in 0..size.next_power_of_two().ilog2() {
        let corners = matrices.broadcast_mul(&mask(size, |i, j| j < i && (i ^ j) >> level == 1)?)?;
        inverse = (&inverse - inverse.matmul(&corners)?.matmul(&inverse)?)?;
    }
    Ok(inverse)
}

fn mask(size: usize, keeps: impl Fn(usize, usize) -> bool) -> Result<Tensor> {
    let values = (0..size * size).map(|at| f32::from(keeps(at / size, at % size)));
    Tensor::from_vec(values.collect(), (size, size), &Device::Cpu)
}

fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?
}

/// Along the last axis.
fn split<const N: usize>(x: &Tensor, sizes: [usize; N]) -> Result<[Tensor; N]> {
    let mut parts = std::array::from_fn(|_| x.clone());
    let mut start = 0;
    for (part, size) in parts.iter_mut().zip(sizes) {
        *part = x.narrow(D::Minus1, start, size)?.contiguous()?;
        start += size;
    }
    Ok(parts)
}

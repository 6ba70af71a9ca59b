//! The attention block.

use candle_core::{D, Device, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, sigmoid, softmax};
use candle_nn::rotary_emb::rope_slow;

use super::context::Context;
use super::graph::{linear, norm, piecewise, row_pieces};
use super::parameters::{Loader, Parameter};
use crate::model::{AttentionSpec, Heads, Param};

#[derive(Clone)]
pub struct Attention {
    spec: AttentionSpec,
    eps: f32,
    norm: Parameter,
    qkv: Parameter,
    qkv_bias: Option<Parameter>,
    /// The queries' weights, then the keys'.
    pub qk_norm: Option<Parameter>,
    out: Parameter,
}

impl Attention {
    pub fn new(loader: &Loader<'_>, layer: usize, spec: AttentionSpec, eps: f32) -> anyhow::Result<Self> {
        let load = |param: Param| loader.load(param.of_layer(layer));
        Ok(Self {
            spec,
            eps,
            norm: load(Param::MixerNorm)?,
            qkv: load(Param::Qkv)?,
            qkv_bias: spec.heads.qkv_bias.then(|| load(Param::QkvBias)).transpose()?,
            qk_norm: spec.heads.qk_norm.then(|| load(Param::QkNorm)).transpose()?,
            out: load(Param::AttentionOut)?,
        })
    }

    pub fn parameters(&self) -> Vec<&Parameter> {
        [&self.norm, &self.qkv, &self.out].into_iter().chain(&self.qkv_bias).chain(&self.qk_norm).collect()
    }

    pub fn forward(&self, stream: &Tensor, context: &Context) -> Result<Tensor> {
        let (qkv, gate) = self.project(stream, &context.positions)?;
        self.project_out(&self.attend(&qkv, context)?, gate)
    }

    /// Each row's queries, keys and values, after RoPE, and its gate.
    pub fn project(&self, stream: &Tensor, positions: &[usize]) -> Result<(Tensor, Option<Tensor>)> {
        let heads = self.spec.heads;
        let projected = linear(&norm(stream, &self.norm.values()?, self.eps)?, &self.qkv.variable)?;
        if !heads.gated {
            return Ok((self.prepare_heads(&projected, positions)?, None));
        }
        let pairs = projected.narrow(1, 0, 2 * heads.q_width())?.reshape(((), heads.query, 2, heads.dim))?;
        let part = |index| pairs.narrow(2, index, 1)?.flatten_from(1);
        let kv = projected.narrow(1, 2 * heads.q_width(), 2 * heads.kv_width())?;
        let qkv = Tensor::cat(&[part(0)?, kv], 1)?.contiguous()?;
        Ok((self.prepare_heads(&qkv, positions)?, Some(part(1)?.contiguous()?)))
    }

    /// Bias, q/k norm and RoPE.
    fn prepare_heads(&self, qkv: &Tensor, positions: &[usize]) -> Result<Tensor> {
        let (AttentionSpec { heads, rotary }, eps) = (self.spec, self.eps);
        let cos_sin = rotary.cos_sin(heads.rotary_dim, positions.iter().copied());
        let cos_sin = Tensor::from_vec(cos_sin, (positions.len(), 4, heads.rotary_dim / 2), &Device::Cpu)?;
        // No family has both.
        let weights = self.qkv_bias.as_ref().or(self.qk_norm.as_ref()).map(Parameter::values).transpose()?;
        piecewise(qkv, weights.as_ref(), &row_pieces(qkv)?, move |rows, qkv, weights| {
            let qkv = if heads.qkv_bias { qkv.broadcast_add(weights)? } else { qkv.clone() };
            let [mut q, mut k, v] = split_heads(&qkv, heads)?;
            if heads.qk_norm {
                q = rms_norm_slow(&q, &weights.narrow(0, 0, heads.dim)?, eps)?;
                k = rms_norm_slow(&k, &weights.narrow(0, heads.dim, heads.dim)?, eps)?;
            }
            let table = |index| cos_sin.narrow(0, rows.start, rows.len())?.get_on_dim(1, index);
            let rotate = |x: &Tensor, cos, sin| rotate_first_channels(x, &table(cos)?, &table(sin)?);
            join_heads(&Tensor::cat(&[rotate(&q, 0, 1)?, rotate(&k, 2, 3)?, v], 0)?)
        })
    }

    /// Each row attends to its piece's context, and to the piece's rows up to itself.
    pub fn attend(&self, qkv: &Tensor, context: &Context) -> Result<Tensor> {
        let heads = self.spec.heads;
        piecewise(qkv, None, &context.query_pieces, move |rows, qkv, _| {
            let (queries, keys) = (rows.len(), qkv.dim(0)?);
            let [q, k, v] = split_heads(qkv, heads)?;
            // The query heads of one KV head stand below each other: `[kv heads, group * queries, dim]`.
            let q = (q.narrow(1, keys - queries, queries)? / (heads.dim as f64).sqrt())?;
            let scores = q.reshape((heads.kv, (), heads.dim))?.matmul(&k.t()?)?;
            let mask = causal_mask(queries, keys).repeat(heads.query);
            let scores = (&scores + Tensor::from_vec(mask, scores.shape(), &Device::Cpu)?)?;
            join_heads(&softmax(&scores, D::Minus1)?.matmul(&v)?.reshape((heads.query, queries, heads.dim))?)
        })
    }

    pub fn project_out(&self, attended: &Tensor, gate: Option<Tensor>) -> Result<Tensor> {
        match gate {
            Some(gate) => linear(&(attended * sigmoid(&gate)?)?, &self.out.variable),
            None => linear(attended, &self.out.variable),
        }
    }
}

/// RoPE of `[heads, rows, dim]`, on as many pairs as the tables have.
fn rotate_first_channels(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (turned, dim) = (2 * cos.dim(1)?, x.dim(2)?);
    let rotated = rope_slow(&x.narrow(2, 0, turned)?.unsqueeze(0)?, cos, sin)?.squeeze(0)?;
    if turned == dim { Ok(rotated) } else { Tensor::cat(&[rotated, x.narrow(2, turned, dim - turned)?], 2) }
}

/// `[queries, keys]`, where the queries are the last of the keys.
fn causal_mask(queries: usize, keys: usize) -> Vec<f32> {
    let of_query = |own: usize| (0..keys).map(move |key| if key > own { f32::NEG_INFINITY } else { 0.0 });
    (keys - queries..keys).flat_map(of_query).collect()
}

/// From `[rows, qkv_width]` to queries, keys and values, each `[its heads, rows, dim]`.
fn split_heads(qkv: &Tensor, heads: Heads) -> Result<[Tensor; 3]> {
    let all = qkv.reshape((qkv.dim(0)?, (), heads.dim))?.transpose(0, 1)?;
    let part = |start, count| all.narrow(0, start, count)?.contiguous();
    Ok([part(0, heads.query)?, part(heads.query, heads.kv)?, part(heads.query + heads.kv, heads.kv)?])
}

/// From `[heads, rows, dim]` to `[rows, heads * dim]`.
fn join_heads(heads: &Tensor) -> Result<Tensor> {
    heads.transpose(0, 1)?.contiguous()?.flatten_from(1)
}

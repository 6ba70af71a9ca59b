//! The attention block.

use std::sync::Arc;

use candle_core::{D, Device, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;

use super::graph::{Piece, linear, norm, piecewise, row_pieces};
use super::parameters::{Loader, Parameter};
use crate::backend::Packed;
use crate::model::{AttentionSpec, Heads, Param};

/// Queries in a piece of attention: few enough to stay in a core's cache.
const PIECE_QUERIES: usize = 64;

/// Where packed rows stand, and which others each may read.
pub struct Context {
    pub positions: Vec<usize>,
    pieces: Arc<[Piece]>,
}

impl Context {
    pub fn new(packed: &Packed) -> Self {
        let pieces = packed.segments.iter().flat_map(|segment| {
            Piece::cover(segment.rows.clone(), PIECE_QUERIES)
                .map(|piece| Piece { context: [segment.prefix.clone(), segment.rows.start..piece.rows.start], ..piece })
        });
        Self {
            positions: packed.positions.iter().map(|&position| position as usize).collect(),
            pieces: pieces.collect(),
        }
    }
}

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
        self.project_out(&self.attend(&self.project_qkv(stream, &context.positions)?, context)?)
    }

    /// Each row's queries, keys and values, after RoPE.
    pub fn project_qkv(&self, stream: &Tensor, positions: &[usize]) -> Result<Tensor> {
        let (AttentionSpec { heads, rotary }, eps) = (self.spec, self.eps);
        let qkv = linear(&norm(stream, &self.norm.variable, eps)?, &self.qkv.variable)?;
        let cos_sin = rotary.cos_sin(heads.dim, positions.iter().copied());
        let cos_sin = Tensor::from_vec(cos_sin, (positions.len(), 4, heads.dim / 2), &Device::Cpu)?;
        // No family has both.
        let weights = self.qkv_bias.as_ref().or(self.qk_norm.as_ref()).map(|parameter| &parameter.variable);
        piecewise(&qkv, weights, &row_pieces(&qkv)?, move |rows, qkv, weights| {
            let qkv = if heads.qkv_bias { qkv.broadcast_add(weights)? } else { qkv.clone() };
            let [mut q, mut k, v] = split_heads(&qkv, heads)?;
            if heads.qk_norm {
                q = rms_norm_slow(&q, &weights.narrow(0, 0, heads.dim)?, eps)?;
                k = rms_norm_slow(&k, &weights.narrow(0, heads.dim, heads.dim)?, eps)?;
            }
            let table = |index| cos_sin.narrow(0, rows.start, rows.len())?.get_on_dim(1, index);
            let rotate = |x: &Tensor, cos, sin| rope_slow(&x.unsqueeze(0)?, &table(cos)?, &table(sin)?)?.squeeze(0);
            join_heads(&Tensor::cat(&[rotate(&q, 0, 1)?, rotate(&k, 2, 3)?, v], 0)?)
        })
    }

    /// Each row attends to its piece's context, and to the piece's rows up to itself.
    pub fn attend(&self, qkv: &Tensor, context: &Context) -> Result<Tensor> {
        let heads = self.spec.heads;
        piecewise(qkv, None, &context.pieces, move |rows, qkv, _| {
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

    pub fn project_out(&self, attended: &Tensor) -> Result<Tensor> {
        linear(attended, &self.out.variable)
    }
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

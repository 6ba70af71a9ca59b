//! The transformer, in candle operations that autograd can differentiate. Activations are `[rows, features]`.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{D, Device, Result, Tensor};

use super::graph::{Piece, linear, piecewise};
use super::parameters::{Loader, Parameter};
use crate::model::{Config, Layout, WeightSource};
use crate::quant::Format;

/// Rows in a piece of element-wise work, and of attention: few enough to stay in a core's cache.
const PIECE_ROWS: usize = 16;
const PIECE_QUERIES: usize = 64;

/// A clone shares the weights.
#[derive(Clone)]
pub struct Network {
    pub embedding: Parameter,
    pub layers: Vec<Layer>,
    pub head: Head,
}

#[derive(Clone)]
pub struct Layer {
    config: Arc<Config>,
    attention_norm: Parameter,
    qkv: Parameter,
    qkv_bias: Option<Parameter>,
    /// The queries' weights, then the keys'.
    pub qk_norm: Option<Parameter>,
    output: Parameter,
    mlp_norm: Parameter,
    gate_up: Parameter,
    down: Parameter,
}

#[derive(Clone)]
pub struct Head {
    eps: f32,
    norm: Parameter,
    matrix: Parameter,
}

impl Network {
    pub fn new(config: &Config, weights: &dyn WeightSource, format: Format) -> anyhow::Result<Self> {
        let loader = Loader { layout: Layout::model(config), weights, format };
        let shared_config = Arc::new(config.clone());
        let layer = |index| {
            let load = |names: &[&str]| loader.load(&format!("model.layers.{index}."), names);
            let attention = |names: &[&str]| loader.load(&format!("model.layers.{index}.self_attn."), names);
            let bias = config.has_qkv_bias().then(|| attention(&["q_proj.bias", "k_proj.bias", "v_proj.bias"]));
            anyhow::Ok(Layer {
                config: shared_config.clone(),
                attention_norm: load(&["input_layernorm.weight"])?,
                qkv: attention(&["q_proj.weight", "k_proj.weight", "v_proj.weight"])?,
                qkv_bias: bias.transpose()?,
                qk_norm: config.has_qk_norm().then(|| attention(&["q_norm.weight", "k_norm.weight"])).transpose()?,
                output: attention(&["o_proj.weight"])?,
                mlp_norm: load(&["post_attention_layernorm.weight"])?,
                gate_up: load(&["mlp.gate_proj.weight", "mlp.up_proj.weight"])?,
                down: load(&["mlp.down_proj.weight"])?,
            })
        };
        let embedding = loader.load("model.", &["embed_tokens.weight"])?;
        let matrix = if config.tied { embedding.clone() } else { loader.load("", &["lm_head.weight"])? };
        let head = Head { eps: config.norm_eps, norm: loader.load("model.", &["norm.weight"])?, matrix };
        Ok(Self { embedding, layers: (0..config.layers).map(layer).collect::<anyhow::Result<_>>()?, head })
    }

    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(self.embedding.variable.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)?.detach())
    }
}

impl Layer {
    pub fn parameters(&self) -> Vec<&Parameter> {
        let always = [&self.attention_norm, &self.qkv, &self.output, &self.mlp_norm, &self.gate_up, &self.down];
        always.into_iter().chain(&self.qkv_bias).chain(&self.qk_norm).collect()
    }

    pub fn forward(&self, stream: &Tensor, rotary: &Rotary, sequences: &Arc<[Piece]>) -> Result<Tensor> {
        self.finish(stream, &self.attend(&self.project(stream, rotary)?, sequences)?)
    }

    /// Each row's queries, keys and values, after RoPE.
    pub fn project(&self, stream: &Tensor, rotary: &Rotary) -> Result<Tensor> {
        let qkv = linear(&norm(stream, &self.attention_norm, self.config.norm_eps)?, &self.qkv.variable)?;
        let weights = self.qkv_bias.as_ref().or(self.qk_norm.as_ref()).map(|parameter| &parameter.variable);
        let (config, rotary) = (self.config.clone(), rotary.clone());
        piecewise(&qkv, weights, &row_pieces(&qkv)?, move |rows, qkv, weights| {
            let qkv = if config.has_qkv_bias() { qkv.broadcast_add(weights)? } else { qkv.clone() };
            let [mut q, mut k, v] = split_heads(&qkv, &config)?;
            if config.has_qk_norm() {
                q = rms_norm(&q, &weights.narrow(0, 0, config.head_dim)?, config.norm_eps)?;
                k = rms_norm(&k, &weights.narrow(0, config.head_dim, config.head_dim)?, config.norm_eps)?;
            }
            Tensor::cat(&[rotary.turn(&Tensor::cat(&[q, k], 1)?, rows)?, v], 1)?.flatten_from(1)
        })
    }

    /// Each row attends to its piece's context, and to the piece's rows up to itself.
    pub fn attend(&self, qkv: &Tensor, sequences: &Arc<[Piece]>) -> Result<Tensor> {
        let config = self.config.clone();
        piecewise(qkv, None, sequences, move |rows, qkv, _| {
            let (queries, keys, group) = (rows.len(), qkv.dim(0)?, config.heads / config.kv_heads);
            let [q, k, v] = split_heads(qkv, &config)?;
            let by_kv_head = |x: &Tensor| {
                x.reshape((x.dim(0)?, config.kv_heads, ()))?.transpose(0, 1)?.contiguous()?.reshape((
                    config.kv_heads,
                    (),
                    config.head_dim,
                ))
            };
            let q = (q.narrow(0, keys - queries, queries)? / (config.head_dim as f64).sqrt())?;
            let hides = |line: usize, key| if key > keys - queries + line / group { f32::NEG_INFINITY } else { 0.0 };
            let lines = 0..config.heads * queries;
            let mask = lines.flat_map(|line| (0..keys).map(move |key| hides(line % (queries * group), key))).collect();
            let scores = by_kv_head(&q)?.matmul(&by_kv_head(&k)?.t()?)?;
            let scores = (&scores + Tensor::from_vec::<_, f32>(mask, scores.shape(), &Device::Cpu)?)?;
            let weights = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
            let mixed = weights.matmul(&by_kv_head(&v)?)?.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
            mixed.reshape((config.kv_heads, queries, ()))?.transpose(0, 1)?.contiguous()?.flatten_from(1)
        })
    }

    /// Adds attention's result to the stream, and then the MLP's.
    pub fn finish(&self, stream: &Tensor, attended: &Tensor) -> Result<Tensor> {
        let stream = (stream + linear(attended, &self.output.variable)?)?;
        let gate_up = linear(&norm(&stream, &self.mlp_norm, self.config.norm_eps)?, &self.gate_up.variable)?;
        let activated = piecewise(&gate_up, None, &row_pieces(&gate_up)?, |_, gate_up, _| {
            let halves = gate_up.chunk(2, 1)?;
            halves[0].contiguous()?.silu()? * halves[1].contiguous()?
        })?;
        stream + linear(&activated, &self.down.variable)?
    }
}

impl Head {
    pub fn parameters(&self) -> Vec<&Parameter> {
        vec![&self.norm, &self.matrix]
    }

    pub fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        linear(&norm(stream, &self.norm, self.eps)?, &self.matrix.variable)
    }
}

/// Attention's pieces for a run of `rows` that continues the rows `prefix`.
pub fn sequence(prefix: Range<usize>, rows: Range<usize>) -> impl Iterator<Item = Piece> {
    let pieces = Piece::cover(rows.clone(), PIECE_QUERIES);
    pieces.map(move |piece| Piece { context: [prefix.clone(), rows.start..piece.rows.start], ..piece })
}

/// RoPE's factors for each row of a batch, `[rows, 1, head_dim]`. Channel `c` is paired with `c + head_dim / 2`.
#[derive(Clone)]
pub struct Rotary {
    cos: Tensor,
    signed_sin: Tensor,
}

impl Rotary {
    pub fn new(config: &Config, positions: &[usize]) -> Result<Self> {
        let pairs = &config.rope_frequencies;
        let angles =
            positions.iter().flat_map(|&position| pairs.iter().map(move |frequency| position as f32 * frequency));
        let angles = Tensor::from_vec(angles.collect(), (positions.len(), 1, pairs.len()), &Device::Cpu)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        Ok(Self { cos: Tensor::cat(&[&cos, &cos], 2)?, signed_sin: Tensor::cat(&[&sin.neg()?, &sin], 2)? })
    }

    fn turn(&self, heads: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        let halves = heads.chunk(2, 2)?;
        let partners = Tensor::cat(&[halves[1].contiguous()?, halves[0].contiguous()?], 2)?;
        let factors =
            |table: &Tensor| table.narrow(0, rows.start, rows.len())?.broadcast_as(heads.shape())?.contiguous();
        (heads * factors(&self.cos)?)? + (partners * factors(&self.signed_sin)?)?
    }
}

/// Queries, keys and values, each `[rows, its heads, head_dim]`.
fn split_heads(qkv: &Tensor, config: &Config) -> Result<[Tensor; 3]> {
    let all = qkv.reshape((qkv.dim(0)?, (), config.head_dim))?;
    let (heads, kv_heads) = (config.heads, config.kv_heads);
    let part = |start, count| all.narrow(1, start, count)?.contiguous();
    Ok([part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?])
}

fn row_pieces(input: &Tensor) -> Result<Arc<[Piece]>> {
    Ok(Piece::cover(0..input.dim(0)?, PIECE_ROWS).collect())
}

fn norm(stream: &Tensor, weights: &Parameter, eps: f32) -> Result<Tensor> {
    piecewise(stream, Some(&weights.variable), &row_pieces(stream)?, move |_, rows, weights| {
        rms_norm(rows, weights, eps)
    })
}

fn rms_norm(input: &Tensor, weights: &Tensor, eps: f32) -> Result<Tensor> {
    let root = (input.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?;
    input.broadcast_mul(&root.recip()?)?.broadcast_mul(weights)
}

//! Plain attention on the host, with the most that the cache's format may move each output.

use candle_core::{Device as Host, Result};

use super::super::*;
use super::scene::{Row, Scene};

/// `[queries, head_dim]` each.
pub struct Expected {
    pub output: Vec<f32>,
    pub bounds: Vec<f32>,
    /// The output if each query's target were left out.
    pub without_target: Vec<f32>,
}

/// `queries` are prepared ones of the row's newest token, each with the position of the key that it is aimed at.
/// They go through the group's heads in turn.
pub fn attend(
    scene: &Scene,
    (row, kv_head): (&Row, usize),
    queries: &[(Vec<f32>, usize)],
    (kv, precision): (KvFormat, Precision),
) -> Result<Expected> {
    let cached = |head| (0..row.tokens()).map(|position| scene.cached(row, position, head)).collect::<Vec<_>>();
    let (keys, values) = (cached(scene.key_head(kv_head)), cached(scene.value_head(kv_head)));
    let (queries, targets): (Vec<_>, Vec<_>) = queries.iter().cloned().unzip();
    let (q, k, v) = (matrix(&queries)?, matrix(&keys)?, matrix(&values)?);
    let scale = 1.0 / (scene.heads.dim as f64).sqrt();
    let scores = (q.matmul(&k.t()?)? * scale)?;
    let probabilities = softmax(&scores)?;
    let output = probabilities.matmul(&v)?;

    let mut mask = vec![vec![0.0; keys.len()]; queries.len()];
    mask.iter_mut().zip(targets).for_each(|(mask, target)| mask[target] = -1e4);
    let without_target = softmax(&(&scores + matrix(&mask)?)?)?.matmul(&v)?;

    // Sums of the squared bounds of independent roundings. Queries, keys, probabilities and values are each rounded
    // to 16 bits, and in int8 a key or a value is also off by up to half a step.
    let two_roundings = 2.0 * f64::from(half_rounding(precision, 1.0)).powi(2);
    let mut score_errors = (q.sqr()?.matmul(&k.sqr()?.t()?)? * two_roundings)?;
    let mut value_errors = (v.sqr()? * two_roundings)?;
    if kv == KvFormat::Int8 {
        let half_step = |vector: &Vec<f32>| vec![largest_magnitude(vector) / 254.0];
        let key_steps: Vec<_> = keys.iter().map(|key| half_step(&hadamard(balanced(scene, key, 1.0)))).collect();
        let lengths: Vec<_> = queries.iter().map(|query| vec![l2_norm(&balanced(scene, query, -1.0))]).collect();
        score_errors = (score_errors + matrix(&lengths)?.broadcast_mul(&matrix(&key_steps)?.t()?)?.sqr()?)?;
        value_errors =
            value_errors.broadcast_add(&matrix(&values.iter().map(half_step).collect::<Vec<_>>())?.sqr()?)?;
    }
    let independent = f64::from(INDEPENDENT_ROUNDINGS);
    // A score that is off by e changes its key's weight by a share of exp(e) - 1, and pulls the output to its value.
    let weight_errors = (((score_errors.sqrt()? * (independent * scale))?.exp()? - 1.0)? * &probabilities)?.sqr()?;
    let squared_distances = (weight_errors.matmul(&v.sqr()?)? - (weight_errors.matmul(&v)? * &output)? * 2.0)?
        + output.sqr()?.broadcast_mul(&weight_errors.sum_keepdim(1)?)?;
    let from_values = probabilities.sqr()?.matmul(&value_errors)? * independent.powi(2);
    let spreads = (squared_distances?.abs()? + from_values?)?.sqrt()?;

    let group = scene.heads.group();
    let gate = |query: usize| match scene.gate(row, row.tokens() - 1, kv_head * group + query % group) {
        Some(gate) => gate.iter().map(|gate| 1.0 / (1.0 + (-gate).exp())).collect(),
        None => vec![1.0; scene.heads.dim],
    };
    let gates = matrix(&(0..queries.len()).map(gate).collect::<Vec<_>>())?;
    let (spreads, without_target) = (flat(&(spreads * &gates)?), flat(&(without_target * &gates)?));
    let (output, arithmetic) = (flat(&(output * gates)?), F32_ARITHMETIC * largest_magnitude(&flat(&v)));
    let bound = |(spread, &value)| spread + half_rounding(precision, value) + arithmetic;
    let bounds = spreads.into_iter().zip(&output).map(bound).collect();
    Ok(Expected { output, bounds, without_target })
}

fn matrix(rows: &[Vec<f32>]) -> Result<Tensor> {
    Tensor::from_vec(rows.concat(), (rows.len(), rows[0].len()), &Host::Cpu)
}

/// With `power` 1 a key, and with -1 a query, as they would be if the two norms' weights were equally large.
fn balanced(scene: &Scene, vector: &[f32], power: f32) -> Vec<f32> {
    if !scene.heads.qk_norm {
        return vector.to_vec();
    }
    let half = scene.heads.rotary_dim / 2;
    let of_pair = |head, channel: usize| {
        let (weights, partner) = (scene.weights(head), if channel < 2 * half { channel ^ half } else { channel });
        weights[channel].abs().max(weights[partner].abs())
    };
    let ratio = |channel| of_pair(0, channel) / of_pair(scene.key_head(0), channel);
    vector.iter().enumerate().map(|(channel, value)| value * ratio(channel).powf(power / 2.0)).collect()
}

/// The orthonormal Walsh-Hadamard transform.
fn hadamard(vector: Vec<f32>) -> Vec<f32> {
    if vector.len() == 1 {
        return vector;
    }
    let (first, second) = vector.split_at(vector.len() / 2);
    let combined = |sign: f32| first.iter().zip(second).map(|(a, b)| (a + sign * b) / 2f32.sqrt()).collect();
    [hadamard(combined(1.0)), hadamard(combined(-1.0))].concat()
}

//! The learner's small kernels, each against candle and its autograd.

use candle_core::{Device as Host, Result, Var};

use super::super::ops::{
    LogSoftmax, Lookup, ResidualGradient, RmsNorm, Rope, Rotation, RowScores, SumRows, SwiGlu, VectorGradient,
    logits_stride,
};
use super::*;
use crate::model::Rotary;

/// More than a backward kernel has blocks.
const ROWS: usize = SumRows::MAX_ROWS + 76;
/// Large enough that leaving it out would show.
const NORM_EPS: f32 = 0.25;

/// A function's value, and its inputs' gradients when `d_out` is that of the value.
pub fn differentiate<const N: usize>(
    inputs: [&[f32]; N],
    d_out: &[f32],
    function: impl Fn([&Tensor; N]) -> Result<Tensor>,
) -> (Vec<f32>, [Vec<f32>; N]) {
    let inputs = inputs.map(|values| Var::new(values, &Host::Cpu).unwrap());
    let value = function(inputs.each_ref().map(Var::as_tensor)).unwrap().flatten_all().unwrap();
    let gradients = (&value * Tensor::new(d_out, &Host::Cpu).unwrap()).unwrap().sum_all().unwrap().backward().unwrap();
    (flat(&value), inputs.map(|input| gradients.get(&input).map(flat).unwrap_or_default()))
}

fn normalised(values: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let rms = (values.sqr()?.mean_keepdim(D::Minus1)? + f64::from(NORM_EPS))?.sqrt()?;
    values.broadcast_div(&rms)?.broadcast_mul(weight)
}

fn sum(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

/// Starts at `earlier`, to which a backward pass must add.
fn vector_gradient(rig: &Rig, earlier: &[f32]) -> VectorGradient {
    VectorGradient { partials: rig.poisoned(SumRows::MAX_ROWS * earlier.len()), total: Some(rig.put(earlier)) }
}

#[test]
#[ignore = "needs a GPU"]
fn rms_norm() {
    let (checks, rigs) = (Checks::default(), Rig::each());
    for config in configs().map(|config| Config { norm_eps: NORM_EPS, ..config }) {
        let (hidden, len) = (config.hidden, ROWS * config.hidden);
        let (input, weight, d_out) = (noise(1, len, 3.0), noise(2, hidden, 1.0), noise(3, len, 1.0));
        let (value, [d_input, d_weight]) =
            differentiate([&input, &weight], &d_out, |[input, weight]| normalised(&input.reshape((ROWS, ()))?, weight));
        let earlier = noise(4, len, 0.3);
        let (d_input, d_weight) = (sum(&d_input, &earlier), sum(&d_weight, &earlier));
        for rig in &rigs {
            let (norm, what) = (RmsNorm::new(&rig.compiler, &config), |name| format!("{name} of {hidden}, {rig}"));
            let (input, weight, out) =
                (rig.put(&input), rig.put(&norm_weights(&weight, config.zero_centered_norms)), rig.poisoned(len));
            let d_residual = ResidualGradient { f32: rig.put(&earlier), half: rig.poisoned(len) };
            let gradient = vector_gradient(rig, &earlier[..hidden]);
            norm.forward(&rig.gpu, input, weight, out).unwrap();
            norm.backward(&rig.gpu, input, weight, rig.put_half(&d_out), d_residual, gradient).unwrap();
            checks.rounded(what("value"), &rig.get_half(out), &value, BF16_ROUNDING);
            checks.rounded(what("d_input"), &rig.get(d_residual.f32), &d_input, F32_ROUNDING);
            checks.rounded(what("d_input in 16 bits"), &rig.get_half(d_residual.half), &d_input, BF16_ROUNDING);
            checks.rounded(what("d_weight"), &rig.get(gradient.total.unwrap()), &d_weight, F32_ROUNDING);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn swiglu() {
    const WIDTH: usize = 320;
    let (input, d_out) = (noise(1, ROWS * 2 * WIDTH, 2.0), noise(2, ROWS * WIDTH, 1.0));
    let (value, [d_input]) = differentiate([&input], &d_out, |[input]| {
        let halves = input.reshape((ROWS, 2 * WIDTH))?.chunk(2, 1)?;
        halves[0].silu()? * &halves[1]
    });
    let checks = Checks::default();
    for rig in Rig::each() {
        let swiglu = SwiGlu::new(&rig.compiler, WIDTH);
        let (gate_up, out) = (rig.put_half(&input), rig.poisoned(d_out.len()));
        swiglu.forward(&rig.gpu, gate_up, out).unwrap();
        swiglu.backward(&rig.gpu, gate_up, rig.put_half(&d_out)).unwrap();
        checks.rounded(format!("value, {rig}"), &rig.get_half(out), &value, BF16_ROUNDING);
        checks.rounded(format!("d_input, {rig}"), &rig.get_half(gate_up), &d_input, BF16_ROUNDING);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lookup() {
    let (checks, rigs) = (Checks::default(), Rig::each());
    // The wider row takes a block more than one round.
    for (hidden, multiplier) in [(192, 1.0), (4160, 12.0)] {
        let (ids, table, d_out) = (tokens(1, ROWS), noise(2, 203 * hidden, 1.0), noise(3, ROWS * hidden, 1.0));
        let (value, [d_table]) = differentiate([&table], &d_out, |[table]| {
            table.reshape((203, hidden))?.index_select(&Tensor::new(&ids[..], &Host::Cpu)?, 0)? * f64::from(multiplier)
        });
        let earlier = noise(4, table.len(), 1.0);
        for rig in &rigs {
            let lookup = Lookup::new(&rig.compiler, hidden, multiplier);
            let (rows, gradient, index) = (rig.poisoned(d_out.len()), rig.put(&earlier), Lookup::index(&ids));
            lookup.forward(&rig.gpu, rig.put_half(&table), 0, rig.put(&ids), rows).unwrap();
            lookup.backward(&rig.gpu, rig.put(&d_out), rig.put(&ids), rig.put(&index), gradient).unwrap();
            checks.equal(format!("rows of {hidden}, {rig}"), &rig.get(rows), &value);
            let expected = sum(&d_table, &earlier);
            checks.rounded(format!("d_table of {hidden}, {rig}"), &rig.get(gradient), &expected, F32_ROUNDING);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn log_softmax_and_its_gradient() {
    const TEMPERATURE: f32 = 0.7;
    let (checks, rigs) = (Checks::default(), Rig::each());
    for vocab in [20_011, 128] {
        let (targets, stride) = ([0, 1, 8, 63, 64, 100, vocab as u32 - 1], logits_stride(vocab));
        let logits = noise(1, targets.len() * stride, 3.0);
        // In f64, as a long sum in f32 would cost the reference more than it costs the kernel.
        let (mut logprobs, mut entropies, mut d_logits, mut arithmetic) = (vec![], vec![], vec![], vec![]);
        for (row, target) in logits.chunks(stride).zip(targets) {
            let scaled = || row[..vocab].iter().map(|&logit| f64::from(logit) / f64::from(TEMPERATURE));
            let lse = scaled().map(f64::exp).sum::<f64>().ln();
            let all: Vec<f64> = scaled().map(|logit| logit - lse).collect();
            logprobs.push(all[target as usize] as f32);
            entropies.push(-all.iter().map(|logprob| logprob.exp() * logprob).sum::<f64>() as f32);
            for (token, logprob) in all.iter().enumerate() {
                let (one_hot, probability) = (f32::from(token == target as usize), logprob.exp() as f32);
                d_logits.push(LogSoftmax::D_LOGITS_SCALE * (one_hot - probability));
                // The exponent's own error grows with the logits' range.
                arithmetic.push(LogSoftmax::D_LOGITS_SCALE * F32_ARITHMETIC * (one_hot + 4.0 * probability));
            }
        }
        for rig in &rigs {
            let softmax = LogSoftmax::new(&rig.compiler, &Config { vocab, ..configs()[0].clone() });
            let (rows, what) = (targets.len(), |name| format!("{name} among {vocab}, {rig}"));
            let scores =
                RowScores { targets: rig.put(&targets), logprobs: rig.poisoned(rows), entropies: rig.poisoned(rows) };
            let gradient = rig.poisoned(logits.len());
            softmax.score(&rig.gpu, rig.put(&logits), TEMPERATURE, scores, Some(gradient)).unwrap();
            checks.rounded(what("log-probs"), &rig.get(scores.logprobs), &logprobs, F32_ROUNDING);
            checks.rounded(what("entropies"), &rig.get(scores.entropies), &entropies, F32_ROUNDING);
            let actual: Vec<f32> =
                rig.get_half(gradient).chunks(stride).flat_map(|row| row[..vocab].to_vec()).collect();
            checks
                .within(what("d_logits"), &actual, &d_logits, |at| BF16_ROUNDING * d_logits[at].abs() + arithmetic[at]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn scale_rows() {
    let (checks, config) = (Checks::default(), &configs()[1]);
    let (matrix, factors) = (noise(1, ROWS * config.hidden, 1.0), noise(2, ROWS, 1.0));
    let expected: Vec<f32> = (0..matrix.len()).map(|at| matrix[at] * factors[at / config.hidden]).collect();
    for rig in Rig::each() {
        let scaled = rig.put_half(&matrix);
        LogSoftmax::new(&rig.compiler, config).scale_rows(&rig.gpu, scaled, rig.put(&factors)).unwrap();
        checks.within(&rig, &rig.get_half(scaled), &expected, |at| BF16_ROUNDING * expected[at].abs());
    }
}

/// Bias, q/k norm and RoPE. `cos_sin` is `[ROWS, 2, head_dim]`.
fn prepare_heads(heads: Heads, projected: &Tensor, norms_or_bias: &Tensor, cos_sin: &Tensor) -> Result<Tensor> {
    let mut all = gates_last(projected, heads)?;
    if heads.qkv_bias {
        all = all.broadcast_add(&norms_or_bias.reshape(((), heads.dim))?)?;
    }
    let is_key = Tensor::from_iter((0..heads.query + heads.kv).map(|head| u32::from(head >= heads.query)), &Host::Cpu)?;
    let mut rotated = all.narrow(1, 0, heads.query + heads.kv)?;
    if heads.qk_norm {
        rotated = normalised(&rotated, &norms_or_bias.reshape((2, heads.dim))?.index_select(&is_key, 0)?)?;
    }
    let unturned = rotated.narrow(2, heads.rotary_dim, heads.dim - heads.rotary_dim)?;
    let (x, cos_sin) =
        (rotated.narrow(2, 0, heads.rotary_dim)?.chunk(2, 2)?, cos_sin.index_select(&is_key, 1)?.chunk(2, 2)?);
    let first = ((&x[0] * &cos_sin[0])? - (&x[1] * &cos_sin[1])?)?;
    let second = ((&x[1] * &cos_sin[0])? + (&x[0] * &cos_sin[1])?)?;
    let values_and_gates = all.narrow(1, heads.query + heads.kv, heads.kv + heads.gate_width() / heads.dim)?;
    gates_interleaved(&Tensor::cat(&[Tensor::cat(&[first, second, unturned], 2)?, values_and_gates], 1)?, heads)
}

#[test]
#[ignore = "needs a GPU"]
fn rope() {
    let (checks, rigs) = (Checks::default(), Rig::each());
    for config in configs() {
        let (heads, positions) = (config.heads(), tokens(4, ROWS));
        // The queries' rows of the table then differ from the keys'.
        let rotary = Rotary { query_scale: 1.25, ..config.layers.last().unwrap().attention().unwrap().rotary };
        let of_rows = rotary.cos_sin(heads.rotary_dim, positions.iter().map(|&position| position as usize));
        let of_rows = Tensor::from_vec(of_rows, (ROWS, 2, heads.rotary_dim), &Host::Cpu).unwrap();
        let len = ROWS * heads.qkv_width();
        let (input, d_out) = (noise(1, len, 1.0), noise(3, len, 1.0));
        let weights = noise(2, if heads.qk_norm { 2 * heads.dim } else { heads.qkv_width() }, 1.0);
        let (value, [d_input, d_weights]) = differentiate([&input, &weights], &d_out, |[input, weights]| {
            prepare_heads(heads, input, weights, &of_rows)
        });
        // Without a norm or a bias there are none.
        let weights = &weights[..d_weights.len()];
        for rig in &rigs {
            let (rope, what) = (Rope::new(&rig.compiler, heads, NORM_EPS), |name| format!("{name}, {heads:?}, {rig}"));
            let rotation = Rotation {
                cos_sin: rig.put(&rotary.cos_sin(heads.rotary_dim, 0..203)),
                norms_or_bias: rig.put(&norm_weights(weights, heads.zero_centered_norms)),
            };
            let (positions, from_f32, from_half) = (rig.put(&positions), rig.poisoned(len), rig.poisoned(len));
            rope.forward(&rig.gpu, rig.put(&input), positions, rotation, from_f32).unwrap();
            rope.forward(&rig.gpu, rig.put_half(&input), positions, rotation, from_half).unwrap();
            checks.rounded(what("from f32"), &rig.get_half(from_f32), &value, BF16_ROUNDING);
            checks.rounded(what("from 16 bits"), &rig.get_half(from_half), &value, BF16_ROUNDING);

            let (d_qkv, gradient) = (rig.put_half(&d_out), vector_gradient(rig, weights));
            rope.backward(&rig.gpu, rig.put_half(&input), positions, rotation, d_qkv, gradient).unwrap();
            checks.rounded(what("d_input"), &rig.get_half(d_qkv), &d_input, BF16_ROUNDING);
            if !weights.is_empty() {
                let actual = rig.get(gradient.total.unwrap());
                checks.rounded(what("d_weights"), &actual, &sum(&d_weights, weights), F32_ROUNDING);
            }
        }
    }
}

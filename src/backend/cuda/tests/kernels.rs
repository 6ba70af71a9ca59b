//! The learner's kernels, each against candle and its autograd.

use candle_core::{D, Device as Host, Result, Tensor, Var};

use super::super::ops::{
    Attended, Attention, LogSoftmax, Lookup, ResidualGradient, RmsNorm, Rope, Rotation, RowScores, SumRows, SwiGlu,
    VectorGradient, logits_stride,
};
use super::super::tiles::Tiles;
use super::*;
use crate::backend::{Packed, SharedPrompt};
use crate::sequence::Sequence;

const ROWS: usize = 1100;

fn flat(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// A function's value, and its inputs' gradients when `slopes` is that of the value.
fn differentiate<const N: usize>(
    inputs: [&[f32]; N],
    slopes: &[f32],
    function: impl Fn([&Tensor; N]) -> Result<Tensor>,
) -> (Vec<f32>, [Vec<f32>; N]) {
    let inputs = inputs.map(|values| Var::new(values, &Host::Cpu).unwrap());
    let value = function(inputs.each_ref().map(Var::as_tensor)).unwrap().flatten_all().unwrap();
    let gradients = (&value * Tensor::new(slopes, &Host::Cpu).unwrap()).unwrap().sum_all().unwrap().backward().unwrap();
    (flat(&value), inputs.map(|input| gradients.get(&input).map(flat).unwrap_or_default()))
}

fn normalised(values: &Tensor, weight: &Tensor) -> Result<Tensor> {
    values.broadcast_div(&(values.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?.broadcast_mul(weight)
}

fn log_softmax(scores: &Tensor) -> Result<Tensor> {
    scores.broadcast_sub(&scores.exp()?.sum_keepdim(D::Minus1)?.log()?)
}

fn vector_gradient(rig: &Rig, len: usize) -> VectorGradient {
    VectorGradient { partials: rig.poisoned(SumRows::MAX_ROWS * len), total: Some(rig.gpu.allocate(len).unwrap()) }
}

#[test]
#[ignore = "needs a GPU"]
fn rms_norm() {
    for (rig, config) in Rig::each().zip(configs()) {
        let (norm, len) = (RmsNorm::new(&rig.compiler, &config), ROWS * config.hidden);
        let (input, weight, slopes) = (noise(1, len, 3.0), noise(2, config.hidden, 1.0), noise(3, len, 1.0));
        let (value, [by_input, by_weight]) = differentiate([&input, &weight], &slopes, |[input, weight]| {
            normalised(&input.reshape((ROWS, ()))?, weight)
        });
        let (input, weight, normed) = (rig.put(&input), rig.put(&weight), rig.poisoned(len));
        let stream = ResidualGradient { wide: rig.gpu.allocate(len).unwrap(), narrow: rig.poisoned(len) };
        let gradient = vector_gradient(&rig, config.hidden);
        norm.forward(&rig.gpu, input, weight, normed).unwrap();
        norm.backward(&rig.gpu, input, weight, rig.put_narrow(&slopes), stream, gradient).unwrap();
        assert_close("value", &rig.get_narrow(normed), &value, BF16_ERROR);
        assert_close("input", &rig.get(stream.wide), &by_input, 1e-5);
        assert_close("narrow", &rig.get_narrow(stream.narrow), &by_input, BF16_ERROR);
        assert_close("weight", &rig.get(gradient.total.unwrap()), &by_weight, 1e-5);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn swiglu() {
    let (input, slopes) = (noise(1, ROWS * 640, 2.0), noise(2, ROWS * 320, 1.0));
    let (value, [by_input]) = differentiate([&input], &slopes, |[input]| {
        let halves = input.reshape((ROWS, 640))?.chunk(2, 1)?;
        halves[0].silu()? * &halves[1]
    });
    for rig in Rig::each() {
        let (swiglu, gate_up, activated) =
            (SwiGlu::new(&rig.compiler, 320), rig.put_narrow(&input), rig.poisoned(slopes.len()));
        swiglu.forward(&rig.gpu, gate_up, activated).unwrap();
        swiglu.backward(&rig.gpu, gate_up, rig.put_narrow(&slopes)).unwrap();
        assert_close("value", &rig.get_narrow(activated), &value, BF16_ERROR);
        assert_close("input", &rig.get_narrow(gate_up), &by_input, BF16_ERROR);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lookup() {
    let (ids, table, slopes) = (tokens(1, ROWS), noise(2, 203 * 192, 1.0), noise(3, ROWS * 192, 1.0));
    let (value, [by_table]) = differentiate([&table], &slopes, |[table]| {
        table.reshape((203, 192))?.index_select(&Tensor::new(&ids[..], &Host::Cpu)?, 0)
    });
    for rig in Rig::each() {
        let (lookup, rows, gradient) =
            (Lookup::new(&rig.compiler, 192, 1.0), rig.poisoned(slopes.len()), rig.gpu.allocate(table.len()).unwrap());
        lookup.forward(&rig.gpu, rig.put_narrow(&table), rig.put(&ids), rows).unwrap();
        lookup.backward(&rig.gpu, rig.put(&slopes), rig.put(&ids), rig.put(&Lookup::index(&ids)), gradient).unwrap();
        assert_eq!(rig.get(rows), value);
        assert_close("table", &rig.get(gradient), &by_table, 1e-6);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn log_softmax_and_its_slopes() {
    for (rig, vocab) in Rig::each().zip([20_011, 128]) {
        let (rows, stride, temperature) = (9, logits_stride(vocab), 0.7);
        let (logits, targets) =
            (noise(1, rows * stride, 3.0), tokens(2, rows).iter().map(|id| id % 128).collect::<Vec<_>>());
        let all = |logits: &Tensor| log_softmax(&(logits.reshape((rows, stride))?.narrow(1, 0, vocab)? / temperature)?);
        let scale = vec![temperature as f32 * LogSoftmax::SLOPE_SCALE; rows];
        let (logprobs, [by_logits]) = differentiate([&logits], &scale, |[logits]| {
            all(logits)?.gather(&Tensor::from_slice(&targets, (rows, 1), &Host::Cpu)?, 1)
        });
        let (entropies, _) =
            differentiate([&logits], &scale, |[logits]| (all(logits)?.exp()? * all(logits)?)?.sum(1)?.neg());
        let scores =
            RowScores { targets: rig.put(&targets), logprobs: rig.poisoned(rows), entropies: rig.poisoned(rows) };
        let (config, slopes) = (Config { vocab, ..configs()[0].clone() }, rig.gpu.allocate(logits.len()).unwrap());
        LogSoftmax::new(&rig.compiler, &config)
            .score(&rig.gpu, rig.put(&logits), temperature as f32, scores, Some(slopes))
            .unwrap();
        assert_close("log-probs", &rig.get(scores.logprobs), &logprobs, 1e-5);
        assert_close("entropies", &rig.get(scores.entropies), &entropies, 1e-4);
        assert_close("slopes", &rig.get_narrow(slopes), &by_logits, BF16_ERROR);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rope() {
    let rig = Rig::each().next().unwrap();
    for config in configs() {
        let (size, len, rotated) =
            (config.heads().dim, ROWS * config.heads().qkv_width(), config.heads().query + config.heads().kv);
        let vector_len = if config.heads().qk_norm { 2 * size } else { config.heads().qkv_width() };
        let (input, vectors, slopes) = (noise(1, len, 1.0), noise(2, vector_len, 1.0), noise(3, len, 1.0));
        let (positions, turns) = (tokens(4, ROWS), cos_sin(&config, 203));
        let (value, [by_input, by_vectors]) = differentiate([&input, &vectors], &slopes, |[input, vectors]| {
            let mut heads = input.reshape((ROWS, (), size))?;
            if config.heads().qkv_bias {
                heads = heads.broadcast_add(&vectors.reshape(((), size))?)?;
            }
            let mut turned = heads.narrow(1, 0, rotated)?;
            if config.heads().qk_norm {
                let which: Vec<u32> = (0..rotated).map(|head| u32::from(head >= config.heads().query)).collect();
                turned = normalised(
                    &turned,
                    &vectors.reshape((2, size))?.index_select(&Tensor::new(which, &Host::Cpu)?, 0)?,
                )?;
            }
            let turns = Tensor::from_slice(&turns, (203, 2, size), &Host::Cpu)?.narrow(1, 0, 1)?.contiguous()?;
            let (turn, x) =
                (turns.index_select(&Tensor::new(&positions[..], &Host::Cpu)?, 0)?.chunk(2, 2)?, turned.chunk(2, 2)?);
            let first = (x[0].broadcast_mul(&turn[0])? - x[1].broadcast_mul(&turn[1])?)?;
            let second = (x[1].broadcast_mul(&turn[0])? + x[0].broadcast_mul(&turn[1])?)?;
            Tensor::cat(&[Tensor::cat(&[first, second], 2)?, heads.narrow(1, rotated, config.heads().kv)?], 1)
        });
        let (rope, positions) = (Rope::new(&rig.compiler, config.heads(), config.norm_eps), rig.put(&positions));
        let rotation = Rotation { cos_sin: rig.put(&turns), vectors: rig.put(&vectors[..by_vectors.len()]) };
        let (prepared, gradient, vector) =
            (rig.poisoned(len), rig.put_narrow(&slopes), vector_gradient(&rig, by_vectors.len()));
        rope.forward(&rig.gpu, rig.put(&input), positions, rotation, prepared).unwrap();
        rope.backward(&rig.gpu, rig.put_narrow(&input), positions, rotation, gradient, vector).unwrap();
        assert_close("value", &rig.get_narrow(prepared), &value, BF16_ERROR);
        assert_close("input", &rig.get_narrow(gradient), &by_input, BF16_ERROR);
        if !by_vectors.is_empty() {
            assert_close("vectors", &rig.get(vector.total.unwrap()), &by_vectors, 1e-5);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention() {
    // Each token names its segment: answer 10 n + k attends to prompt n.
    let (prompts, answers) = (
        [vec![1; 131], vec![2; 1], vec![3; 65]],
        [[11; 200].to_vec(), vec![12; 64], vec![21; 5], vec![31; 1]].map(|tokens| Sequence::of(&tokens)),
    );
    let groups = [(0, 0..2), (1, 2..3), (2, 3..4)]
        .map(|(prompt, own)| SharedPrompt { prompt: &prompts[prompt], sequences: answers[own].iter().collect() });
    let packed = Packed::new(&groups);
    let tiles = Tiles::new(&packed.segments);
    let segments = [&prompts[0][1..], &prompts[2][1..], &packed.targets].concat();
    let rows = segments.len();
    let visible = |query: usize, key: usize| {
        segments[key] == segments[query] / 10 || segments[key] == segments[query] && key <= query
    };
    let mask: Vec<f32> = (0..rows * rows).map(|at| if visible(at / rows, at % rows) { 0.0 } else { -80.0 }).collect();
    for config in configs() {
        let (qkv, slopes) =
            (noise(1, rows * config.heads().qkv_width(), 1.0), noise(2, rows * config.heads().q_width(), 1.0));
        let (value, [by_qkv]) = differentiate([&qkv], &slopes, |[qkv]| {
            let heads = qkv.reshape((rows, (), config.heads().dim))?.transpose(0, 1)?.contiguous()?;
            let shared = |first: usize| {
                let which = (0..config.heads().query)
                    .map(|head| (first + head * config.heads().kv / config.heads().query) as u32);
                heads.index_select(&Tensor::from_iter(which, &Host::Cpu)?, 0)
            };
            let scores = (heads.narrow(0, 0, config.heads().query)?.matmul(&shared(config.heads().query)?.t()?)?
                / (config.heads().dim as f64).sqrt())?;
            let weights =
                log_softmax(&scores.broadcast_add(&Tensor::from_slice(&mask, (rows, rows), &Host::Cpu)?)?)?.exp()?;
            weights.matmul(&shared(config.heads().query + config.heads().kv)?)?.transpose(0, 1)
        });
        for rig in Rig::each() {
            let (attention, what) = (
                Attention::new(&rig.compiler, config.heads()),
                format!("{} heads, {:?}", config.heads().query, rig.compiler.target),
            );
            let pass = Attended {
                rows,
                query_tiles: rig.put(&tiles.queries),
                qkv: rig.put_narrow(&qkv),
                output: rig.poisoned(slopes.len()),
                log_sums: rig.poisoned(rows * config.heads().query),
            };
            let (baselines, gradient) = (rig.poisoned(rows * config.heads().query), rig.poisoned(qkv.len()));
            attention.forward(&rig.gpu, pass).unwrap();
            attention
                .backward(&rig.gpu, pass, rig.put(&tiles.keys), rig.put_narrow(&slopes), baselines, gradient)
                .unwrap();
            assert_close(&format!("value, {what}"), &rig.get_narrow(pass.output), &value, BF16_ERROR);
            assert_close(&format!("qkv, {what}"), &rig.get_narrow(gradient), &by_qkv, BF16_ERROR);
        }
    }
}

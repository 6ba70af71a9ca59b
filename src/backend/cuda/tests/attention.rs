//! FlashAttention over packed rows, against candle and its autograd.

use candle_core::{Device as Host, Result};

use super::super::ops::{Attended, Attention};
use super::super::tiles::Tiles;
use super::kernels::differentiate;
use super::*;
use crate::backend::{Packed, SharedPrompt};
use crate::sequence::Sequence;

/// From `[rows, qkv_width]`: queries, keys, values and what the output is multiplied by, each `[query heads, rows, dim]`.
fn split_heads(qkv: &Tensor, heads: Heads) -> Result<[Tensor; 4]> {
    let all = gates_last(qkv, heads)?.transpose(0, 1)?.contiguous()?;
    let shared = |first: usize| {
        let which = (0..heads.query).map(|head| (first + head / heads.group()) as u32);
        all.index_select(&Tensor::from_iter(which, &Host::Cpu)?, 0)
    };
    let queries = all.narrow(0, 0, heads.query)?;
    let gate = if heads.gated {
        (all.narrow(0, heads.query + 2 * heads.kv, heads.query)?.neg()?.exp()? + 1.0)?.recip()?
    } else {
        queries.ones_like()?
    };
    Ok([queries, shared(heads.query)?, shared(heads.query + heads.kv)?, gate])
}

fn probabilities(q: &Tensor, k: &Tensor, mask: &Tensor) -> Result<Tensor> {
    softmax(&(q.matmul(&k.t()?)? / (q.dim(2)? as f64).sqrt())?.broadcast_add(mask)?)
}

/// For each element of the output and of `d_qkv`, the root of the sum of squares of the terms that are rounded to 16
/// bits on the way: P, dS and, by way of delta, the output. With a gate, so is dO.
fn rounded_terms(qkv: &[f32], d_out: &[f32], heads: Heads, mask: &Tensor) -> Result<[Vec<f32>; 2]> {
    let rows = mask.dim(0)?;
    let [q, k, v, gate] = split_heads(&Tensor::new(qkv, &Host::Cpu)?, heads)?;
    let d_out = Tensor::from_slice(d_out, (rows, heads.query, heads.dim), &Host::Cpu)?.transpose(0, 1)?.contiguous()?;
    let (d_out, p) = ((d_out * &gate)?, probabilities(&q, &k, mask)?);
    let (out, p_squared) = (p.matmul(&v)?, p.sqr()?);
    let delta = (&out * &d_out)?.sum_keepdim(2)?;
    let mut d_s_squared = (d_out.matmul(&v.t()?)?.broadcast_sub(&delta)? * &p)?.sqr()?;

    let of_out = p_squared.matmul(&v.sqr()?)?;
    let of_products = ((&of_out + out.sqr()?)? * d_out.sqr()?)?;
    let of_delta = of_products.sum_keepdim(2)?;
    let mut of_d_v = p_squared.t()?.matmul(&d_out.sqr()?)?;
    if heads.gated {
        d_s_squared = (d_s_squared + d_out.sqr()?.matmul(&v.sqr()?.t()?)? * &p_squared)?;
        of_d_v = (of_d_v * 2.0)?;
    }
    let of_d_q = (d_s_squared.matmul(&k.sqr()?)? + p.matmul(&k)?.sqr()?.broadcast_mul(&of_delta)?)?;
    let of_d_k = (d_s_squared + p_squared.broadcast_mul(&of_delta)?)?.t()?.matmul(&q.sqr()?)?;
    let over_group = |terms: Tensor| terms.reshape((heads.kv, heads.group(), rows, heads.dim))?.sum(1);
    let dim = heads.dim as f64;
    let mut of_d_qkv = vec![(of_d_q / dim)?, over_group((of_d_k / dim)?)?, over_group(of_d_v)?];
    if heads.gated {
        of_d_qkv.push((of_products * (1.0 - &gate)?.sqr()?)?);
    }
    let of_d_qkv = gates_interleaved(&Tensor::cat(&of_d_qkv, 0)?.transpose(0, 1)?, heads)?;
    Ok([flat(&(of_out.sqrt()? * gate)?.transpose(0, 1)?), flat(&of_d_qkv.sqrt()?)])
}

#[test]
#[ignore = "needs a GPU"]
fn packed_attention_and_its_gradient_match_the_host() {
    // Each token names its segment: answer 10 n + k attends to prompt n.
    let prompts = [vec![1; 131], vec![2; 1], vec![3; 65]];
    let answers = [vec![11; 200], vec![12; 64], vec![21; 5], vec![31; 1]].map(|tokens| Sequence::of(&tokens));
    let groups = [(0, 0..2), (1, 2..3), (2, 3..4)]
        .map(|(prompt, own)| SharedPrompt { prompt: &prompts[prompt], sequences: answers[own].iter().collect() });
    let packed = Packed::new(&groups);
    let tiles = Tiles::new(&packed.segments);
    let segments = [&prompts[0][1..], &prompts[2][1..], &packed.targets].concat();
    let rows = segments.len();
    let is_visible = |query: usize, key: usize| {
        segments[key] == segments[query] / 10 || segments[key] == segments[query] && key <= query
    };
    let mask = (0..rows * rows).map(|at| if is_visible(at / rows, at % rows) { 0f32 } else { -1e4 });
    let mask = Tensor::from_iter(mask, &Host::Cpu).unwrap().reshape((rows, rows)).unwrap();

    let (checks, rigs) = (Checks::default(), Rig::each_in_both_precisions());
    for rig in &rigs {
        configs().iter().for_each(|config| drop(Attention::new(&rig.compiler, config.heads())));
    }
    for heads in configs().map(|config| config.heads()) {
        let (qkv, d_out) = (noise(1, rows * heads.qkv_width(), 1.0), noise(2, rows * heads.q_width(), 1.0));
        let (out, [d_qkv]) = differentiate([&qkv], &d_out, |[qkv]| {
            let [q, k, v, gate] = split_heads(qkv, heads)?;
            (probabilities(&q, &k, &mask)?.matmul(&v)? * gate)?.transpose(0, 1)
        });
        let [out_terms, d_qkv_terms] = rounded_terms(&qkv, &d_out, heads, &mask).unwrap();
        for rig in &rigs {
            let attention = Attention::new(&rig.compiler, heads);
            let pass = Attended {
                rows,
                query_tiles: rig.put(&tiles.queries),
                qkv: rig.put_half(&qkv),
                output: rig.poisoned(out.len()),
                lse: rig.poisoned(rows * heads.query),
            };
            let (delta, gradient) = (rig.poisoned(rows * heads.query), rig.poisoned(qkv.len()));
            attention.forward(&rig.gpu, pass).unwrap();
            attention.backward(&rig.gpu, pass, rig.put(&tiles.keys), rig.put_half(&d_out), delta, gradient).unwrap();
            for (name, actual, expected, terms) in
                [("output", pass.output, &out, &out_terms), ("gradient", gradient, &d_qkv, &d_qkv_terms)]
            {
                let (what, actual) = (format!("{name}, {heads:?}, {rig}"), rig.get_half(actual));
                let rounding = |value| half_rounding(rig.precision, value);
                let arithmetic = F32_ARITHMETIC * largest_magnitude(expected);
                checks.within(&what, &actual, expected, |at| {
                    INDEPENDENT_ROUNDINGS * rounding(terms[at]) + rounding(expected[at]) + arithmetic
                });
                checks.in_norm(&what, &actual, expected, rounding(2.0));
            }
        }
    }
}

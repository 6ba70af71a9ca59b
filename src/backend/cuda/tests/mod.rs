//! The GPU against the CPU back end. Tests that need a card are ignored, and fail without one.

mod attention;
mod checks;
mod compile;
mod decode_attention;
mod delta_net;
mod draft;
mod embed;
mod engine;
mod kernels;
mod learner;
mod matmul;
mod plan;
mod rig;
mod sample;
mod tilings;
mod weights;

use candle_core::{D, Tensor};
use half::bf16;
use serde_json::{Value, json};

use self::checks::*;
use self::rig::Rig;
use super::room::Room;
use super::runtime::{Buffer, Card, Half};
use super::{Cuda, CudaBackend};
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Device, KvFormat, Lora, MemoryLimits, Precision, Setup, StatePart, Training, Workload};
use crate::model::{
    Config, Family, Formats, Heads, JsonFile, Prequantized, RandomWeights, Stored, StoredType, WeightSource,
};
use crate::quant::Format;
use crate::random;

/// Two roundings at their worst, or a few tens that are independent.
const BF16_ERROR: f32 = 2.0 * BF16_ROUNDING;
const FORMATS: [Format; 7] =
    [Format::Native, Format::Q8K, Format::Q6K, Format::Q5K, Format::Q4K, Format::Q3K, Format::Q2K];
/// Over a model's tensors, these give queries, keys and values, and also gate and up, different formats.
const MIXED: [Format; 11] = {
    use Format::*;
    [Q8_0, Q4K, Q5_0, Q6K, Q4_1, Q3K, Q5_1, Q4_0, Q2K, Native, Q5K]
};
const WEIGHTS: RandomWeights = RandomWeights { seed: 7, deviation: 0.05 };

/// The card with the baseline kernels and, on Hopper, with its own too.
fn cards() -> Vec<Card> {
    let card = Cuda::find(0).unwrap().expect("this test needs an NVIDIA GPU").card;
    let mut baseline = card.clone();
    baseline.target.hopper = false;
    if card.target.hopper { vec![card, baseline] } else { vec![baseline] }
}

fn config(family: Family, hidden: usize, heads: [usize; 3]) -> Config {
    config_with(family, hidden, heads, json!({}))
}

fn config_with(family: Family, hidden: usize, [heads, kv_heads, head_dim]: [usize; 3], more_keys: Value) -> Config {
    let mut keys = json!({
        "model_type": format!("{family:?}").to_lowercase(), "num_hidden_layers": 2, "vocab_size": 203,
        "hidden_size": hidden, "intermediate_size": 320, "tie_word_embeddings": family != Family::Llama,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim,
    });
    keys.as_object_mut().unwrap().extend(more_keys.as_object().unwrap().clone());
    Config::parse(&JsonFile::of(keys)).unwrap()
}

/// Qwen3.5 with attention in every layer.
fn gated_attention(heads: [usize; 3]) -> Config {
    config_with(Family::Qwen35, 256, heads, json!({"model_type": "qwen3_5_text", "full_attention_interval": 1}))
}

/// Qwen3.5 with one DeltaNet layer, and then one of attention.
fn hybrid() -> Config {
    hybrid_with(json!({}))
}

fn hybrid_with(changes: Value) -> Config {
    let mut keys = json!({
        "model_type": "qwen3_5_text", "full_attention_interval": 2,
        "linear_num_key_heads": 2, "linear_num_value_heads": 8,
    });
    keys.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config_with(Family::Qwen35, 256, [8, 2, 256], keys)
}

/// Every kind of arithmetic and head size, with 2, 7, 3, 9, 4, 1 and 4 query heads to a KV head.
fn configs() -> [Config; 7] {
    let multipliers = json!({
        "attention_multiplier": 0.07, "embedding_multiplier": 3, "residual_multiplier": 0.6, "logits_scaling": 1.5,
    });
    let yarn_in_one_layer = json!({
        "no_rope_layers": [0, 1],
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    });
    [
        config(Family::Qwen3, 256, [4, 2, 128]),
        config(Family::Qwen2, 448, [7, 1, 64]),
        config(Family::Llama, 192, [6, 2, 64]),
        config(Family::Qwen2, 128, [9, 1, 128]),
        config_with(Family::Granite, 256, [4, 1, 64], multipliers),
        config_with(Family::SmolLm3, 128, [2, 2, 128], yarn_in_one_layer),
        hybrid(),
    ]
}

fn setup(config: Config) -> Setup {
    Setup {
        config,
        precision: Precision::Bf16,
        weights: Format::Native.into(),
        kv: KvFormat::Native,
        max_graph_batch: 256,
        draft: 0,
        training: Some(Training::default()),
        workload: Workload {
            prompts: 4,
            answers_per_prompt: 4,
            longest_prompt: 600,
            max_tokens: 150,
            eval_max_tokens: 0,
        },
        memory: MemoryLimits { micro_batch_tokens: Some(4096), kv_tokens: Some(8192), ..MemoryLimits::default() },
        teacher: None,
        earlier_plan: None,
    }
}

fn on_gpu(card: &Card, setup: &Setup, weights: &dyn WeightSource) -> Box<dyn Backend> {
    let plan = super::plan::plan(setup, Room::on(card, setup).unwrap()).unwrap().plan;
    Box::new(CudaBackend::load(card, setup, plan, weights).unwrap())
}

/// Gives any adapter values that matter.
fn with_adapter(mut backend: Box<dyn Backend>, setup: &Setup) -> Box<dyn Backend> {
    if setup.lora().is_some() {
        backend.write_state(StatePart::Weights, 0, &noise(9, setup.trained_layout().elements(), 0.03)).unwrap();
        backend.update_weights().unwrap();
    }
    backend
}

fn unmerged(rank: usize) -> Training {
    Training { lora: Some(Lora { rank, alpha: 2.0 * rank as f32, merged: false }), ..Training::default() }
}

fn on_cpu(setup: &Setup, weights: &dyn WeightSource) -> Box<dyn Backend> {
    Cpu.load(setup, Cpu.plan(setup).unwrap().plan, weights).unwrap()
}

fn stored(values: &[f32]) -> Stored<'static> {
    Stored { dtype: StoredType::F32, bytes: bytemuck::pod_collect_to_vec(values).into() }
}

fn tokens(seed: u64, len: usize) -> Vec<u32> {
    (0..len as u64).map(|index| (random::draw(seed, index) % 203) as u32).collect()
}

/// Normal values that bf16 holds exactly.
fn noise(seed: u64, len: usize, deviation: f32) -> Vec<f32> {
    random::normal(seed, deviation).take(len).map(|value| bf16::from_f32(value).to_f32()).collect()
}

/// Where a head lies in a row of qkv, in heads. A query's gate comes after it.
fn head_place(heads: Heads, head: usize) -> usize {
    if heads.gated { head + head.min(heads.query) } else { head }
}

/// From `[rows, qkv_width]` to `[rows, heads, head_dim]` of queries, keys and values, and then of any gates.
fn gates_last(qkv: &Tensor, heads: Heads) -> candle_core::Result<Tensor> {
    let all = qkv.reshape(((), heads.qkv_width() / heads.dim, heads.dim))?;
    all.index_select(&places_with_gates_last(heads)?, 1)
}

/// The inverse of `gates_last`.
fn gates_interleaved(all: &Tensor, heads: Heads) -> candle_core::Result<Tensor> {
    all.contiguous()?.index_select(&places_with_gates_last(heads)?.arg_sort_last_dim(true)?, 1)
}

fn places_with_gates_last(heads: Heads) -> candle_core::Result<Tensor> {
    let gates = (0..heads.gate_width() / heads.dim).map(|head| head_place(heads, head) + 1);
    let places = (0..heads.query + 2 * heads.kv).map(|head| head_place(heads, head)).chain(gates);
    Tensor::from_iter(places.map(|place| place as u32), &candle_core::Device::Cpu)
}

/// For a norm whose gains these are, what the checkpoint holds.
fn norm_weights(gains: &[f32], zero_centered: bool) -> Vec<f32> {
    gains.iter().map(|&gain| if zero_centered { gain - 1.0 } else { gain }).collect()
}

fn flat(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn softmax(scores: &Tensor) -> candle_core::Result<Tensor> {
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)
}

fn mean_gap(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

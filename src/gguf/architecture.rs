//! A model's shape and tensors under llama.cpp's names and conventions.

use anyhow::Result;

use super::header::Header;
use crate::error::bad_input;
use crate::model::{Config, Family, Model, TensorSpec};

pub fn describe(model: &Model, header: &mut Header) {
    let config = &model.config;
    let family = match config.family {
        Family::Qwen3 => "qwen3",
        Family::Qwen2 => "qwen2",
        Family::Llama => "llama",
    };
    header.set("general.architecture", family);
    // What transformers assumes where the config is silent.
    let default_positions = if config.family == Family::Llama { 2048 } else { 32768 };
    for (key, size) in [
        ("vocab_size", config.vocab),
        ("context_length", model.max_positions.unwrap_or(default_positions)),
        ("block_count", config.layers),
        ("embedding_length", config.hidden),
        ("feed_forward_length", config.intermediate),
        ("attention.head_count", config.heads),
        ("attention.head_count_kv", config.kv_heads),
        ("attention.key_length", config.head_dim),
        ("attention.value_length", config.head_dim),
        ("rope.dimension_count", config.head_dim),
    ] {
        header.set(&format!("{family}.{key}"), size as u32);
    }
    header.set(&format!("{family}.attention.layer_norm_rms_epsilon"), config.norm_eps);
    header.set(&format!("{family}.rope.freq_base"), model.rope.theta as f32);
}

/// What `rope_freqs.weight` holds: the number that divides each pair's frequency. `None` without RoPE scaling.
pub fn rope_divisors(model: &Model) -> Result<Option<Vec<f32>>> {
    let config = &model.config;
    let plain = model.rope.unscaled().frequencies(config.head_dim);
    if plain == config.rope_frequencies {
        return Ok(None);
    }
    if config.family != Family::Llama {
        let folder = model.folder.display();
        return Err(bad_input!("{folder}: llama.cpp has llama3 RoPE scaling for Llama only; export a folder instead"));
    }
    Ok(Some(plain.iter().zip(&config.rope_frequencies).map(|(plain, scaled)| plain / scaled).collect()))
}

pub fn tensor_name(spec: &TensorSpec) -> String {
    const RENAMED: [(&str, &str); 15] = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("lm_head", "output"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.q_norm", "attn_q_norm"),
        ("self_attn.k_norm", "attn_k_norm"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.o_proj", "attn_output"),
        ("mlp.gate_proj", "ffn_gate"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
    ];
    RENAMED.iter().fold(spec.name.clone(), |name, (ours, theirs)| name.replace(ours, theirs))
}

/// llama.cpp's Llama rotates neighbours, where transformers pairs a head's two halves. Only whole rows move.
pub fn order_rows(config: &Config, spec: &TensorSpec, bytes: Vec<u8>) -> Vec<u8> {
    let rotated = spec.name.ends_with("q_proj.weight") || spec.name.ends_with("k_proj.weight");
    if config.family != Family::Llama || !rotated {
        return bytes;
    }
    let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / spec.shape[0]).collect();
    let half = config.head_dim / 2;
    let pairs = rows.chunks(config.head_dim).flat_map(|head| head[..half].iter().zip(&head[half..]));
    pairs.flat_map(|(&first, &second)| [first, second]).collect::<Vec<_>>().concat()
}

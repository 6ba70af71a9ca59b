//! A model's shape and tensors under llama.cpp's names and conventions.

use anyhow::Result;

use super::header::Header;
use crate::error::bad_input;
use crate::model::{Config, Family, LayerSpec, Model, Rope, RopeScaling, TensorKind, TensorSpec};

pub fn describe(model: &Model, header: &mut Header) -> Result<()> {
    let (config, heads) = (&model.config, model.config.heads());
    let family = match config.family {
        Family::Qwen3 => "qwen3",
        Family::Qwen2 => "qwen2",
        Family::Llama => "llama",
        other => return Err(bad_input!("a {other:?} model cannot be written as a GGUF; export a folder instead")),
    };
    if matches!(rope(config).scaling, RopeScaling::Yarn(_)) {
        return Err(bad_input!("a model with YaRN cannot be written as a GGUF; export a folder instead"));
    }
    header.set("general.architecture", family);
    // What transformers assumes where the config is silent.
    let default_positions = if config.family == Family::Llama { 2048 } else { 32768 };
    for (key, size) in [
        ("vocab_size", config.vocab),
        ("context_length", config.max_positions.unwrap_or(default_positions)),
        ("block_count", config.layers.len()),
        ("embedding_length", config.hidden),
        ("feed_forward_length", config.intermediate()),
        ("attention.head_count", heads.query),
        ("attention.head_count_kv", heads.kv),
        ("attention.key_length", heads.dim),
        ("attention.value_length", heads.dim),
        ("rope.dimension_count", heads.dim),
    ] {
        header.set(&format!("{family}.{key}"), size as u32);
    }
    header.set(&format!("{family}.attention.layer_norm_rms_epsilon"), config.norm_eps);
    header.set(&format!("{family}.rope.freq_base"), rope(config).theta as f32);
    Ok(())
}

/// What `rope_freqs.weight` holds: the number that divides each pair's frequency. `None` without RoPE scaling.
pub fn rope_divisors(model: &Model) -> Result<Option<Vec<f32>>> {
    let config = &model.config;
    let [plain, scaled] = [rope(config).unscaled(), rope(config)].map(|rope| rope.frequencies(config.heads().dim));
    if plain == scaled {
        return Ok(None);
    }
    if config.family != Family::Llama {
        let folder = model.folder.display();
        return Err(bad_input!("{folder}: llama.cpp has llama3 RoPE scaling for Llama only; export a folder instead"));
    }
    Ok(Some(plain.iter().zip(&scaled).map(|(plain, scaled)| plain / scaled).collect()))
}

fn rope(config: &Config) -> Rope {
    config
        .layers
        .iter()
        .find_map(LayerSpec::attention)
        .expect("every family has attention")
        .rotary
        .rope
        .expect("it has RoPE")
}

pub fn tensor_name(spec: &TensorSpec) -> String {
    spec.kind.gguf_names(spec.layer).swap_remove(0)
}

/// llama.cpp's Llama rotates neighbours, where transformers pairs a head's two halves. Only whole rows move.
pub fn order_rows(config: &Config, spec: &TensorSpec, bytes: Vec<u8>) -> Vec<u8> {
    let rotated = matches!(spec.kind, TensorKind::Query | TensorKind::Key);
    if config.family != Family::Llama || !rotated {
        return bytes;
    }
    let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / spec.shape[0]).collect();
    let half = config.heads().dim / 2;
    let pairs = rows.chunks(config.heads().dim).flat_map(|head| head[..half].iter().zip(&head[half..]));
    pairs.flat_map(|(&first, &second)| [first, second]).collect::<Vec<_>>().concat()
}

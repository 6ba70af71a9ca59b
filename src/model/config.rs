//! The shape of a model, from its `config.json`.

use std::path::Path;

use anyhow::Result;

use super::json::JsonFile;
use super::rope::Rope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Normalises each head's queries and keys.
    Qwen3,
    /// Adds a bias to queries, keys and values.
    Qwen2,
    Llama,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub family: Family,
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub tied: bool,
    pub norm_eps: f32,
    /// Radians per position for each of a head's `head_dim / 2` pairs, with any RoPE scaling applied.
    pub rope_frequencies: Vec<f32>,
}

impl Config {
    pub fn read(config_json: &Path) -> Result<Self> {
        Self::parse(&JsonFile::read(config_json)?)
    }

    pub(super) fn parse(file: &JsonFile) -> Result<Self> {
        let family = match file.require::<String>("model_type")?.as_str() {
            "qwen3" => Family::Qwen3,
            "qwen2" => Family::Qwen2,
            "llama" => Family::Llama,
            _ => return Err(file.refuse("model_type", "the supported architectures are qwen3, qwen2 and llama")),
        };
        refuse_other_arithmetic(file, family)?;
        let size = |key: &str, default: Option<usize>, most: usize| {
            let value = file.get(key)?.or(default).map_or_else(|| file.require(key), Ok)?;
            let in_range = (1..=most).contains(&value);
            if in_range { Ok(value) } else { Err(file.refuse(key, &format!("it must be from 1 to {most}"))) }
        };
        let hidden = size("hidden_size", None, 1 << 16)?;
        let heads = size("num_attention_heads", None, 1 << 10)?;
        let kv_heads = size("num_key_value_heads", Some(heads), heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(file.refuse("num_key_value_heads", &format!("it must divide num_attention_heads, {heads}")));
        }
        let head_dim = file.get("head_dim")?.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden / heads });
        if ![64, 128].contains(&head_dim) {
            return Err(
                file.refuse("head_dim", &format!("heads of size {head_dim} are not supported, only 64 and 128"))
            );
        }
        let norm_eps = file.get("rms_norm_eps")?.unwrap_or(1e-6);
        if !(norm_eps > 0.0 && norm_eps < 1.0) {
            return Err(file.refuse("rms_norm_eps", "it must be between 0 and 1"));
        }
        Ok(Self {
            family,
            layers: size("num_hidden_layers", None, 1 << 10)?,
            hidden,
            intermediate: size("intermediate_size", None, 1 << 18)?,
            heads,
            kv_heads,
            head_dim,
            vocab: size("vocab_size", None, 1 << 22)?,
            tied: file.get("tie_word_embeddings")?.unwrap_or(false),
            norm_eps,
            rope_frequencies: Rope::parse(file)?.frequencies(head_dim),
        })
    }

    pub fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    pub fn qkv_width(&self) -> usize {
        self.q_width() + 2 * self.kv_width()
    }

    pub fn has_qk_norm(&self) -> bool {
        self.family == Family::Qwen3
    }

    pub fn has_qkv_bias(&self) -> bool {
        self.family == Family::Qwen2
    }
}

/// Ignoring any of these keys would train another model than the one that the file describes.
fn refuse_other_arithmetic(file: &JsonFile, family: Family) -> Result<()> {
    let is_on = |key| file.get::<bool>(key).map(|value| value == Some(true));
    let is_partial = |key| file.get::<f64>(key).map(|share| share.is_some_and(|share| share != 1.0));
    let list = |key| file.get::<Vec<String>>(key).map(Option::unwrap_or_default);
    let other_head = list("architectures")?.iter().any(|name| !name.ends_with("ForCausalLM"));
    let other_layers = list("layer_types")?.iter().any(|kind| kind != "full_attention");
    let other_activation = file.get::<String>("hidden_act")?.is_some_and(|name| name != "silu" && name != "swish");
    for (key, asked, what) in [
        ("architectures", other_head, "an architecture that is no causal language model"),
        ("hidden_act", other_activation, "an activation other than SiLU"),
        ("use_sliding_window", is_on("use_sliding_window")?, "sliding window attention"),
        ("layer_types", other_layers, "a layer without full attention, such as a sliding window,"),
        ("attention_bias", family != Family::Qwen2 && is_on("attention_bias")?, "a bias on the attention's output"),
        ("mlp_bias", is_on("mlp_bias")?, "a bias in the MLP"),
        ("partial_rotary_factor", is_partial("partial_rotary_factor")?, "partial RoPE"),
        ("rope_parameters.partial_rotary_factor", is_partial("rope_parameters.partial_rotary_factor")?, "partial RoPE"),
        ("quantization_config", file.value("quantization_config").is_some(), "a model that is stored quantized"),
    ] {
        if asked {
            return Err(file.refuse(key, &format!("{what} is not supported")));
        }
    }
    Ok(())
}

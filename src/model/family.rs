//! From `config.json` to a `Config`. A family is Llama with other defaults and a few changes to its layers, and this is
//! the only place that knows which.

use anyhow::Result;

use super::json::JsonFile;
use super::rope::RopeKeys;
use super::{
    AttentionSpec, AttentionTemperature, Config, DeltaNetSpec, Heads, LayerSpec, Mixer, MlpSpec, Multipliers, Rope,
    Rotary,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Qwen3,
    Qwen35,
    Qwen2,
    Llama,
    SmolLm3,
    Mistral,
    Ministral3,
    Granite,
    /// Granite 4, where it has neither Mamba layers nor experts.
    GraniteHybrid,
}

/// By `model_type`.
const FAMILIES: [(&str, Family); 9] = [
    ("qwen3", Family::Qwen3),
    ("qwen3_5_text", Family::Qwen35),
    ("qwen2", Family::Qwen2),
    ("llama", Family::Llama),
    ("smollm3", Family::SmolLm3),
    ("mistral", Family::Mistral),
    ("ministral3", Family::Ministral3),
    ("granite", Family::Granite),
    ("granitemoehybrid", Family::GraniteHybrid),
];
/// Models that feed text to their `text_config`'s model unchanged, and keep a vision tower beside it.
const WRAPPERS: [&str; 2] = ["mistral3", "qwen3_5"];

/// What transformers assumes where a config is silent.
struct Defaults {
    /// `None` is one for each query head.
    kv_heads: Option<usize>,
    /// `None` is the hidden size over the query heads.
    head_dim: Option<usize>,
    tied: bool,
    norm_eps: f32,
    rope_theta: f64,
}

impl Family {
    fn defaults(self) -> Defaults {
        let llama = Defaults { kv_heads: None, head_dim: None, tied: false, norm_eps: 1e-6, rope_theta: 1e4 };
        match self {
            Self::Qwen3 => Defaults { head_dim: Some(128), ..llama },
            Self::Qwen35 => Defaults { kv_heads: Some(4), head_dim: Some(256), ..llama },
            Self::Qwen2 | Self::Llama | Self::Granite | Self::GraniteHybrid => llama,
            Self::SmolLm3 => Defaults { kv_heads: Some(4), tied: true, rope_theta: 2e6, ..llama },
            Self::Mistral => Defaults { kv_heads: Some(8), ..llama },
            Self::Ministral3 => Defaults { kv_heads: Some(8), head_dim: Some(128), norm_eps: 1e-5, ..llama },
        }
    }

    /// Turns the Llama that the common keys describe into this family's model.
    fn adapt(self, file: &JsonFile, config: &mut Config) -> Result<()> {
        match self {
            Self::Qwen3 => attention_specs(config).for_each(|attention| attention.heads.qk_norm = true),
            Self::Qwen35 => {
                config.zero_centered_norms = true;
                add_gates_and_partial_rope(file, config)?;
                add_delta_net_layers(file, config)?;
            }
            Self::Qwen2 => attention_specs(config).for_each(|attention| attention.heads.qkv_bias = true),
            Self::Llama => {}
            Self::SmolLm3 => drop_rope_from_some_layers(file, config)?,
            Self::Mistral => refuse_sliding_window(file, config, Some(4096))?,
            Self::Ministral3 => {
                refuse_sliding_window(file, config, None)?;
                add_attention_temperature(file, config)?;
            }
            Self::Granite => add_multipliers(file, config)?,
            Self::GraniteHybrid => {
                add_multipliers(file, config)?;
                keep_dense_attention_layers(file, config)?;
            }
        }
        Ok(())
    }
}

pub(super) fn parse(file: &JsonFile) -> Result<Config> {
    refuse_quantized(file)?;
    if !WRAPPERS.contains(&file.require::<String>("model_type")?.as_str()) {
        return parse_text_model(file);
    }
    let text = parse_text_model(&file.nested("text_config")?)?;
    Ok(Config { wrapped: true, tied: file.get("tie_word_embeddings")?.unwrap_or(text.tied), ..text })
}

fn parse_text_model(file: &JsonFile) -> Result<Config> {
    let model_type = file.require::<String>("model_type")?;
    let Some(&(_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        if model_type.starts_with("qwen3_5_moe") {
            return Err(file.refuse("model_type", "a mixture of experts is not supported, only dense Qwen3.5"));
        }
        let names: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).chain(WRAPPERS).collect();
        return Err(file.refuse("model_type", &format!("the supported architectures are {}", names.join(", "))));
    };
    refuse_other_arithmetic(file, family)?;
    let mut config = parse_as_llama(file, family)?;
    family.adapt(file, &mut config)?;
    Ok(config)
}

fn parse_as_llama(file: &JsonFile, family: Family) -> Result<Config> {
    let defaults = family.defaults();
    let hidden = size(file, "hidden_size", None, 1 << 16)?;
    let heads = parse_heads(file, hidden, family)?;
    let norm_eps = file.get("rms_norm_eps")?.unwrap_or(defaults.norm_eps);
    if !(norm_eps > 0.0 && norm_eps < 1.0) {
        return Err(file.refuse("rms_norm_eps", "it must be between 0 and 1"));
    }
    let rotary = Rotary::new(Rope::parse(file, defaults.rope_theta)?);
    let layer = LayerSpec {
        mixer: Mixer::Attention(AttentionSpec { heads, rotary }),
        mlp: MlpSpec { intermediate: size(file, "intermediate_size", None, 1 << 18)?, fused: false },
    };
    Ok(Config {
        family,
        wrapped: false,
        vocab: size(file, "vocab_size", None, 1 << 22)?,
        hidden,
        tied: file.get("tie_word_embeddings")?.unwrap_or(defaults.tied),
        norm_eps,
        zero_centered_norms: false,
        multipliers: Multipliers::NONE,
        max_positions: file.get("max_position_embeddings")?,
        layers: vec![layer; size(file, "num_hidden_layers", None, 1 << 10)?],
    })
}

fn parse_heads(file: &JsonFile, hidden: usize, family: Family) -> Result<Heads> {
    let defaults = family.defaults();
    let query = size(file, "num_attention_heads", None, 1 << 10)?;
    let kv = size(file, "num_key_value_heads", defaults.kv_heads.or(Some(query)), query)?;
    if !query.is_multiple_of(kv) {
        return Err(file.refuse("num_key_value_heads", &format!("it must divide num_attention_heads, {query}")));
    }
    let dim = file.get("head_dim")?.or(defaults.head_dim).unwrap_or(hidden / query);
    // Only Qwen3.5's attention has been built for heads of 256.
    if !matches!((dim, family), (64 | 128, _) | (256, Family::Qwen35)) {
        let reason = format!("heads of size {dim} are not supported, only 64 and 128, or 256 in Qwen3.5");
        return Err(file.refuse("head_dim", &reason));
    }
    Ok(Heads {
        query,
        kv,
        dim,
        rotary_dim: dim,
        gated: false,
        qk_norm: false,
        zero_centered_norms: false,
        qkv_bias: false,
    })
}

fn size(file: &JsonFile, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
    let value = file.require_or(key, default)?;
    if (1..=most).contains(&value) { Ok(value) } else { Err(file.refuse(key, &format!("it must be from 1 to {most}"))) }
}

fn attention_specs(config: &mut Config) -> impl Iterator<Item = &mut AttentionSpec> {
    config.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
        Mixer::Attention(attention) => Some(attention),
        Mixer::DeltaNet(_) => None,
    })
}

/// Qwen3.5 gives a token three positions, for images. In text they are equal, which makes its M-RoPE plain RoPE.
fn add_gates_and_partial_rope(file: &JsonFile, config: &mut Config) -> Result<()> {
    if file.get("attn_output_gate")? == Some(false) {
        return Err(file.refuse("attn_output_gate", "Qwen3.5 without its output gate is not supported"));
    }
    let keys = RopeKeys::of(file);
    let key = keys.first_set(&[&keys.key("partial_rotary_factor"), "partial_rotary_factor"]);
    let heads = config.heads();
    let rotary_dim = (heads.dim as f64 * file.positive(&key, Some(0.25))?) as usize;
    if !(16..=heads.dim).contains(&rotary_dim) || !rotary_dim.is_power_of_two() {
        let reason = format!("RoPE must turn a power of two of a head's {} channels, and at least 16", heads.dim);
        return Err(file.refuse(&key, &reason));
    }
    let heads = Heads { rotary_dim, gated: true, qk_norm: true, zero_centered_norms: true, ..heads };
    attention_specs(config).for_each(|attention| attention.heads = heads);
    Ok(())
}

fn add_delta_net_layers(file: &JsonFile, config: &mut Config) -> Result<()> {
    let spec = DeltaNetSpec {
        key_heads: size(file, "linear_num_key_heads", Some(16), 1 << 10)?,
        value_heads: size(file, "linear_num_value_heads", Some(32), 1 << 10)?,
        key_dim: size(file, "linear_key_head_dim", Some(128), 1 << 10)?,
        value_dim: size(file, "linear_value_head_dim", Some(128), 1 << 10)?,
        conv_taps: size(file, "linear_conv_kernel_dim", Some(4), 16)?,
    };
    if !spec.value_heads.is_multiple_of(spec.key_heads) {
        let reason = format!("it must divide linear_num_value_heads, {}", spec.value_heads);
        return Err(file.refuse("linear_num_key_heads", &reason));
    }
    let layers = config.layers.len();
    let interval = size(file, "full_attention_interval", Some(4), usize::MAX)?;
    let is_linear: Vec<bool> = match file.get::<Vec<String>>("layer_types")? {
        Some(kinds) => kinds.iter().map(|kind| kind == "linear_attention").collect(),
        None => (1..=layers).map(|layer| layer % interval != 0).collect(),
    };
    if is_linear.len() != layers || !is_linear.contains(&false) {
        let reason = format!("it must have an entry for each of the {layers} layers, and one must be full_attention");
        return Err(file.refuse("layer_types", &reason));
    }
    for (layer, is_linear) in config.layers.iter_mut().zip(is_linear) {
        if is_linear {
            layer.mixer = Mixer::DeltaNet(spec);
        }
    }
    Ok(())
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
fn drop_rope_from_some_layers(file: &JsonFile, config: &mut Config) -> Result<()> {
    let layers = config.layers.len();
    let interval = size(file, "no_rope_layer_interval", Some(4), usize::MAX)?;
    let by_interval = || (1..=layers).map(|layer| u8::from(layer % interval != 0)).collect();
    let uses_rope: Vec<u8> = file.get("no_rope_layers")?.unwrap_or_else(by_interval);
    if uses_rope.len() < layers {
        return Err(file.refuse("no_rope_layers", &format!("it must have an entry for each of the {layers} layers")));
    }
    for (attention, uses_rope) in attention_specs(config).zip(uses_rope) {
        if uses_rope == 0 {
            attention.rotary.rope = None;
        }
    }
    Ok(())
}

fn add_attention_temperature(file: &JsonFile, config: &mut Config) -> Result<()> {
    let keys = RopeKeys::of(file);
    let temperature = AttentionTemperature {
        beta: file.require(&keys.key("llama_4_scaling_beta"))?,
        period: size(file, &keys.key("original_max_position_embeddings"), None, usize::MAX)?,
    };
    attention_specs(config).for_each(|attention| attention.rotary.attention_temperature = Some(temperature));
    Ok(())
}

fn add_multipliers(file: &JsonFile, config: &mut Config) -> Result<()> {
    let multiplier = |key| file.positive(key, Some(1.0));
    config.multipliers = Multipliers {
        embedding: multiplier("embedding_multiplier")? as f32,
        residual: multiplier("residual_multiplier")? as f32,
        logits_divisor: multiplier("logits_scaling")? as f32,
    };
    let score_scale = multiplier("attention_multiplier")?;
    for attention in attention_specs(config) {
        attention.rotary.query_scale = (score_scale * (attention.heads.dim as f64).sqrt()) as f32;
    }
    Ok(())
}

/// Where their keys are absent, transformers gives Granite 4 experts, Mamba layers and no RoPE.
fn keep_dense_attention_layers(file: &JsonFile, config: &mut Config) -> Result<()> {
    if file.require::<usize>("num_local_experts")? > 0 {
        return Err(file.refuse("num_local_experts", "a mixture of experts is not supported"));
    }
    if file.require::<Vec<String>>("layer_types")?.len() != config.layers.len() {
        return Err(file.refuse("layer_types", "it must have an entry for each layer"));
    }
    if file.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        attention_specs(config).for_each(|attention| attention.rotary.rope = None);
    }
    let mlp = MlpSpec { intermediate: size(file, "shared_intermediate_size", Some(1024), 1 << 18)?, fused: true };
    config.layers.iter_mut().for_each(|layer| layer.mlp = mlp);
    Ok(())
}

/// Mistral's window needs no switch to be on. `null` turns it off, and `default` holds where the key is absent.
fn refuse_sliding_window(file: &JsonFile, config: &Config, default: Option<usize>) -> Result<()> {
    let window = if file.keys.contains_key("sliding_window") { file.get("sliding_window")? } else { default };
    match window.filter(|&window| config.max_positions.is_none_or(|positions| window < positions)) {
        Some(window) => Err(file.refuse(
            "sliding_window",
            &format!(
                "sliding window attention is not supported. If no prompt with its answer exceeds {window} tokens, \
                 setting it to null changes no result"
            ),
        )),
        None => Ok(()),
    }
}

fn refuse_quantized(file: &JsonFile) -> Result<()> {
    match file.value("quantization_config") {
        Some(_) => Err(file.refuse("quantization_config", "a model that is stored quantized is not supported")),
        None => Ok(()),
    }
}

/// Ignoring any of these keys would train another model than the one that the file describes.
fn refuse_other_arithmetic(file: &JsonFile, family: Family) -> Result<()> {
    let is_on = |key| file.get::<bool>(key).map(|value| value == Some(true));
    let is_qwen35 = family == Family::Qwen35;
    let is_partial = |key| file.get::<f64>(key).map(|share| !is_qwen35 && share.is_some_and(|share| share != 1.0));
    let list = |key| file.get::<Vec<String>>(key).map(Option::unwrap_or_default);
    let other_head = list("architectures")?.iter().any(|name| !name.ends_with("ForCausalLM"));
    let known_layers = ["full_attention", if is_qwen35 { "linear_attention" } else { "attention" }];
    let other_layers = list("layer_types")?.iter().any(|kind| !known_layers.contains(&kind.as_str()));
    let other_activation = file.get::<String>("hidden_act")?.is_some_and(|name| name != "silu" && name != "swish");
    for (key, asked, what) in [
        ("architectures", other_head, "an architecture that is no causal language model"),
        ("hidden_act", other_activation, "an activation other than SiLU"),
        ("use_sliding_window", is_on("use_sliding_window")?, "sliding window attention"),
        ("layer_types", other_layers, "a layer without full attention, such as a sliding window or Mamba,"),
        ("attention_bias", family != Family::Qwen2 && is_on("attention_bias")?, "a bias on the attention's output"),
        ("mlp_bias", is_on("mlp_bias")?, "a bias in the MLP"),
        ("partial_rotary_factor", is_partial("partial_rotary_factor")?, "partial RoPE"),
        ("rope_parameters.partial_rotary_factor", is_partial("rope_parameters.partial_rotary_factor")?, "partial RoPE"),
    ] {
        if asked {
            return Err(file.refuse(key, &format!("{what} is not supported")));
        }
    }
    Ok(())
}

//! The `config.json` that a GGUF's metadata stands for.

use std::f64::consts::TAU;

use anyhow::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::file::Metadata;
use super::parts::Parts;
use crate::error::bad_input;
use crate::gguf::positions::{BETA_FAST, BETA_SLOW};
use crate::gguf::tensor_type::TensorType;
use crate::model::Stored;

pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// llama.cpp's name, then transformers' `model_type` and class.
const ARCHITECTURES: [(&str, &str, &str); 7] = [
    ("qwen3", "qwen3", "Qwen3"),
    ("qwen35", "qwen3_5_text", "Qwen3_5"),
    ("qwen2", "qwen2", "Qwen2"),
    ("llama", "llama", "Llama"),
    ("smollm3", "smollm3", "SmolLM3"),
    ("mistral3", "ministral3", "Ministral3"),
    ("granite", "granite", "Granite"),
];

/// The keys that begin with the architecture's name.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a size, or one for each layer")]
enum Sizes {
    One(u32),
    ByLayer(Vec<u32>),
}

impl Keys<'_> {
    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.name(key))
    }

    fn refuse(&self, key: &str, reason: &str) -> Error {
        self.metadata.refuse(&self.name(key), reason)
    }

    /// llama.cpp takes 0 as unset.
    fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.get(key)?.filter(|&value| value != 0.0))
    }

    fn size(&self, key: &str, default: Option<u32>) -> Result<u32> {
        let sizes = match (self.get(key)?, default) {
            (Some(sizes), _) => sizes,
            (None, Some(default)) => Sizes::One(default),
            (None, None) => self.metadata.require(&self.name(key))?,
        };
        match sizes {
            Sizes::One(size @ 1..) => Ok(size),
            Sizes::ByLayer(sizes) if sizes.first() > Some(&0) && sizes.iter().all(|&size| size == sizes[0]) => {
                Ok(sizes[0])
            }
            _ => Err(self.refuse(key, "it must be above 0, and the same in every layer")),
        }
    }
}

pub fn describe(parts: &Parts) -> Result<Map<String, Value>> {
    let metadata = parts.metadata();
    if metadata.get::<String>("general.type")?.is_some_and(|kind| kind != "model") {
        return Err(metadata.refuse("general.type", "only a whole model can be trained"));
    }
    let architecture: &str = &metadata.require::<String>("general.architecture")?;
    let Some(&(_, model_type, class)) = ARCHITECTURES.iter().find(|(name, ..)| *name == architecture) else {
        if architecture == "qwen35moe" {
            return Err(metadata.refuse("general.architecture", "a mixture of experts is not supported"));
        }
        let names = ARCHITECTURES.map(|(name, ..)| name).join(", ");
        return Err(metadata.refuse("general.architecture", &format!("the supported architectures are {names}")));
    };
    let keys = Keys { metadata, architecture };
    if keys.nonzero("expert_count")?.is_some() {
        return Err(keys.refuse("expert_count", "a mixture of experts is not supported"));
    }
    let (hidden, heads) = (keys.size("embedding_length", None)?, keys.size("attention.head_count", None)?);
    let head_dim = keys.size("attention.key_length", Some(hidden / heads))?;
    let rotary_dim = keys.size("rope.dimension_count", Some(head_dim))?;
    if rotary_dim != head_dim && architecture != "qwen35" {
        return Err(keys.refuse("rope.dimension_count", "partial RoPE is not supported"));
    }
    let (_, embedding) = (parts.tensors.get("token_embd.weight"))
        .ok_or_else(|| bad_input!("{} has no `token_embd.weight`", metadata.path.display()))?;
    let theta = keys.get("rope.freq_base")?.unwrap_or(10_000.0);
    let layers = keys.size("block_count", None)?.saturating_sub(prediction_layers(metadata)?);
    let mut config = json!({
        "architectures": [format!("{class}ForCausalLM")],
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length", None)?,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", Some(heads))?,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length", None)?,
        "rms_norm_eps": metadata.require::<f64>(&keys.name("attention.layer_norm_rms_epsilon"))?,
        "tie_word_embeddings": !parts.tensors.contains_key("output.weight"),
        "rope_theta": theta,
        "rope_scaling": rope_scaling(&keys, parts, theta, rotary_dim)?,
        "bos_token_id": metadata.get::<u32>("tokenizer.ggml.bos_token_id")?,
        "eos_token_id": metadata.get::<u32>("tokenizer.ggml.eos_token_id")?,
        "pad_token_id": metadata.get::<u32>("tokenizer.ggml.padding_token_id")?,
    });
    match architecture {
        "granite" => add_multipliers(&keys, head_dim, &mut config)?,
        "mistral3" => add_attention_temperature(&keys, &mut config)?,
        "qwen35" => {
            config["partial_rotary_factor"] = (f64::from(rotary_dim) / f64::from(head_dim)).into();
            add_delta_net(&keys, &mut config)?;
        }
        _ => {}
    }
    Ok(serde_json::from_value(config)?)
}

/// The last of the file's blocks, which predict further tokens (MTP) and are not read.
pub fn prediction_layers(metadata: &Metadata) -> Result<u32> {
    let keys = Keys { metadata, architecture: &metadata.require::<String>("general.architecture")? };
    Ok(keys.get("nextn_predict_layers")?.unwrap_or(0))
}

fn add_delta_net(keys: &Keys<'_>, config: &mut Value) -> Result<()> {
    let value_heads = keys.size("ssm.time_step_rank", None)?;
    for (name, size) in [
        ("full_attention_interval", keys.size("full_attention_interval", Some(4))?),
        ("linear_conv_kernel_dim", keys.size("ssm.conv_kernel", None)?),
        ("linear_num_key_heads", keys.size("ssm.group_count", None)?),
        ("linear_num_value_heads", value_heads),
        ("linear_key_head_dim", keys.size("ssm.state_size", None)?),
        ("linear_value_head_dim", keys.size("ssm.inner_size", None)? / value_heads),
    ] {
        config[name] = size.into();
    }
    if let Some(recurrent) = keys.get::<Vec<bool>>("attention.recurrent_layers")? {
        let layers = config["num_hidden_layers"].as_u64().unwrap_or_default() as usize;
        let kind = |&is_recurrent: &bool| if is_recurrent { "linear_attention" } else { "full_attention" };
        config["layer_types"] = recurrent.iter().take(layers).map(kind).collect();
    }
    Ok(())
}

fn add_multipliers(keys: &Keys<'_>, head_dim: u32, config: &mut Value) -> Result<()> {
    // Despite its name, this is Granite's switch for RoPE.
    if keys.get("rope.scaling.finetuned")? == Some(false) {
        return Err(keys.refuse("rope.scaling.finetuned", "Granite without RoPE is read only from a folder"));
    }
    for (key, name, default) in [
        ("attention.scale", "attention_multiplier", f64::from(head_dim).powf(-0.5)),
        ("embedding_scale", "embedding_multiplier", 1.0),
        ("residual_scale", "residual_multiplier", 1.0),
        ("logit_scale", "logits_scaling", 1.0),
    ] {
        config[name] = keys.nonzero(key)?.unwrap_or(default).into();
    }
    Ok(())
}

fn add_attention_temperature(keys: &Keys<'_>, config: &mut Value) -> Result<()> {
    config["sliding_window"] = Value::Null;
    let Some(beta) = keys.nonzero("attention.temperature_scale")? else {
        (config["model_type"], config["architectures"]) = ("mistral".into(), json!(["MistralForCausalLM"]));
        return Ok(());
    };
    let scaling = &mut config["rope_scaling"];
    if scaling.is_null() {
        *scaling = json!({"rope_type": "default"});
    }
    scaling["llama_4_scaling_beta"] = beta.into();
    scaling["original_max_position_embeddings"] = original_context(keys)?.into();
    Ok(())
}

fn original_context(keys: &Keys<'_>) -> Result<u32> {
    keys.size("rope.scaling.original_context_length", Some(keys.size("context_length", None)?))
}

fn rope_scaling(keys: &Keys<'_>, parts: &Parts, theta: f64, head_dim: u32) -> Result<Value> {
    let (kind, divisors) = (keys.get::<String>("rope.scaling.type")?, parts.tensors.get(ROPE_DIVISORS));
    let factor = keys.nonzero("rope.scaling.factor")?.or(keys.nonzero("rope.scale_linear")?).unwrap_or(1.0);
    let amendment = keys.nonzero("rope.scaling.attn_factor")?.unwrap_or(1.0);
    if kind.as_deref() == Some("yarn") && divisors.is_none() {
        let magnitude = |multiplier: f64| 1.0 + 0.1 * multiplier * factor.max(1.0).ln();
        let log_multiplier = keys.get("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
        let mut yarn = json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_context(keys)?,
            "attention_factor": amendment * magnitude(1.0) / magnitude(log_multiplier),
        });
        // For its other architectures, llama.cpp keeps the usual ramp whatever the file says.
        if keys.architecture == "mistral3" {
            yarn["beta_fast"] = keys.nonzero("rope.scaling.yarn_beta_fast")?.unwrap_or(BETA_FAST).into();
            yarn["beta_slow"] = keys.nonzero("rope.scaling.yarn_beta_slow")?.unwrap_or(BETA_SLOW).into();
        }
        return Ok(yarn);
    }
    if factor != 1.0 && kind.as_deref() != Some("none") {
        return Err(keys.refuse("rope.scaling.type", "RoPE is scaled only as in YaRN or Llama 3"));
    }
    if amendment != 1.0 {
        return Err(keys.refuse("rope.scaling.attn_factor", "it is supported only with YaRN"));
    }
    let Some(placed) = divisors else { return Ok(Value::Null) };
    let divisors = match (placed.1.kind, parts.bytes(placed)) {
        (TensorType::Plain(dtype), Some(bytes)) => Stored { dtype, bytes: bytes.into() }.to_f32(),
        _ => Vec::new(),
    };
    llama3_scaling(&divisors, theta, head_dim).ok_or_else(|| {
        bad_input!("{}: `{ROPE_DIVISORS}` scales RoPE in another way than Llama 3's", keys.metadata.path.display())
    })
}

/// The settings that give these divisors of RoPE's frequencies. The share of a frequency that is kept rises in a
/// straight line with the turns that its pair makes, so two pairs on the ramp fix the ramp's ends.
fn llama3_scaling(divisors: &[f32], theta: f64, head_dim: u32) -> Option<Value> {
    /// Only its ratio to the ramp's ends matters. This is Llama 3's.
    const CONTEXT: f64 = 8192.0;
    const LLAMA_3S_RAMP: (f64, f64) = (1.0, 4.0);
    let factor = f64::from(*divisors.last().filter(|_| 2 * divisors.len() == head_dim as usize)?);
    let turns = |pair: usize| CONTEXT * theta.powf(-2.0 * pair as f64 / f64::from(head_dim)) / TAU;
    let kept = |pair: usize| (factor / f64::from(divisors[pair]) - 1.0) / (factor - 1.0);
    let explains = |&(low, high): &(f64, f64)| {
        divisors.iter().enumerate().all(|(pair, &divisor)| {
            let kept = ((turns(pair) - low) / (high - low)).clamp(0.0, 1.0);
            ((kept + (1.0 - kept) / factor) * f64::from(divisor) - 1.0).abs() < 1e-4
        })
    };
    let fitted = || {
        let mut on_ramp = (0..divisors.len()).filter(|&pair| (1e-4..1.0 - 1e-4).contains(&kept(pair)));
        let (first, last) = (on_ramp.next()?, on_ramp.next_back()?);
        let width = (turns(first) - turns(last)) / (kept(first) - kept(last));
        let low = turns(last) - kept(last) * width;
        Some((low, low + width))
    };
    let (low, high) = [Some(LLAMA_3S_RAMP), fitted()].into_iter().flatten().find(explains)?;
    Some(json!({
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": CONTEXT as u32,
    }))
}

//! A model's shape under llama.cpp's names.

use super::header::{Header, Value};
use crate::model::{Config, Family, LayerSpec, Rotary};

/// The code in llama.cpp that runs a family.
#[derive(Clone, Copy)]
pub struct Architecture {
    pub name: &'static str,
    /// Its RoPE pairs neighbouring channels, where transformers pairs a head's two halves.
    pub rotates_neighbours: bool,
    /// Its name for the norm before the MLP.
    pub mlp_norm: &'static str,
    /// It divides RoPE's frequencies by the tensor `rope_freqs.weight`.
    pub reads_rope_divisors: bool,
    /// What transformers assumes where the config is silent.
    default_context: usize,
}

impl Architecture {
    pub fn of(family: Family) -> Self {
        let llama = Self {
            name: "llama",
            rotates_neighbours: true,
            mlp_norm: "ffn_norm",
            reads_rope_divisors: true,
            default_context: 2048,
        };
        let qwen2 = Self {
            name: "qwen2",
            rotates_neighbours: false,
            reads_rope_divisors: false,
            default_context: 32768,
            ..llama
        };
        match family {
            Family::Qwen3 => Self { name: "qwen3", ..qwen2 },
            Family::Qwen35 => Self { name: "qwen35", mlp_norm: "post_attention_norm", ..qwen2 },
            Family::Qwen2 => qwen2,
            Family::Llama => llama,
            Family::SmolLm3 => Self { name: "smollm3", reads_rope_divisors: false, default_context: 32768, ..llama },
            Family::Mistral => Self { default_context: 131_072, ..llama },
            Family::Ministral3 => Self { name: "mistral3", default_context: 262_144, ..llama },
            // llama.cpp's `granitehybrid` is for models with Mamba layers.
            Family::Granite | Family::GraniteHybrid => Self { name: "granite", ..llama },
        }
    }

    /// Sets one of the keys that begin with the architecture's name.
    pub fn set(self, header: &mut Header, key: &str, value: impl Value) {
        header.set(&format!("{}.{key}", self.name), value);
    }

    pub fn describe(self, config: &Config, header: &mut Header) {
        header.set("general.architecture", self.name);
        let heads = config.heads();
        for (key, size) in [
            ("vocab_size", config.vocab),
            ("context_length", config.max_positions.unwrap_or(self.default_context)),
            ("block_count", config.layers.len()),
            ("embedding_length", config.hidden),
            ("feed_forward_length", config.intermediate()),
            ("attention.head_count", heads.query),
            ("attention.head_count_kv", heads.kv),
            ("attention.key_length", heads.dim),
            ("attention.value_length", heads.dim),
            ("rope.dimension_count", heads.rotary_dim),
        ] {
            self.set(header, key, size as u32);
        }
        self.set(header, "attention.layer_norm_rms_epsilon", config.norm_eps);
        if self.name == "qwen35" {
            // M-RoPE deals the pairs out in turn to three positions, which in text are equal, and to a fourth that is 0.
            let pairs = heads.rotary_dim as i32 / 2;
            self.set(header, "rope.dimension_sections", vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
        }
        if self.name == "granite" {
            self.set(header, "attention.scale", rotaries(config)[0].query_scale / (heads.dim as f32).sqrt());
            self.set(header, "embedding_scale", config.multipliers.embedding);
            self.set(header, "residual_scale", config.multipliers.residual);
            self.set(header, "logit_scale", config.multipliers.logits_divisor);
        }
    }
}

/// One for each attention layer. They differ only in whether they have RoPE.
pub fn rotaries(config: &Config) -> Vec<Rotary> {
    config.layers.iter().filter_map(LayerSpec::attention).map(|attention| attention.rotary).collect()
}

//! A model's shape and tensors under llama.cpp's names and conventions.

use std::borrow::Cow;

use super::header::{Header, Value};
use crate::model::{Config, Family, LayerSpec, Rotary, TensorKind, TensorSpec};

/// The code in llama.cpp that runs a family.
#[derive(Clone, Copy)]
pub struct Architecture {
    pub name: &'static str,
    /// Its RoPE pairs neighbouring channels, where transformers pairs a head's two halves.
    rotates_neighbours: bool,
    /// It divides RoPE's frequencies by the tensor `rope_freqs.weight`.
    pub reads_rope_divisors: bool,
    /// What transformers assumes where the config is silent.
    default_context: usize,
}

impl Architecture {
    pub fn of(family: Family) -> Self {
        let llama = Self { name: "llama", rotates_neighbours: true, reads_rope_divisors: true, default_context: 2048 };
        let qwen2 =
            Self { name: "qwen2", rotates_neighbours: false, reads_rope_divisors: false, default_context: 32768 };
        match family {
            Family::Qwen3 => Self { name: "qwen3", ..qwen2 },
            Family::Qwen35 => Self { name: "qwen35", ..qwen2 },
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
            ("rope.dimension_count", heads.dim),
        ] {
            self.set(header, key, size as u32);
        }
        self.set(header, "attention.layer_norm_rms_epsilon", config.norm_eps);
        if self.name == "granite" {
            self.set(header, "attention.scale", rotaries(config)[0].query_scale / (heads.dim as f32).sqrt());
            self.set(header, "embedding_scale", config.multipliers.embedding);
            self.set(header, "residual_scale", config.multipliers.residual);
            self.set(header, "logit_scale", config.multipliers.logits_divisor);
        }
    }

    fn moves_rows_of(self, spec: &TensorSpec) -> bool {
        self.rotates_neighbours && matches!(spec.kind, TensorKind::Query | TensorKind::Key)
    }

    /// The inverse of `order_rows`.
    pub fn restore_rows<'a>(self, config: &Config, spec: &TensorSpec, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        if !self.moves_rows_of(spec) {
            return bytes.into();
        }
        let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / spec.shape[0]).collect();
        let halves =
            rows.chunks(config.heads().dim).flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
        halves.copied().collect::<Vec<_>>().concat().into()
    }

    /// Brings the rows of a query or key matrix into the order that RoPE pairs them in. Only whole rows move.
    pub fn order_rows(self, config: &Config, spec: &TensorSpec, bytes: Vec<u8>) -> Vec<u8> {
        if !self.moves_rows_of(spec) {
            return bytes;
        }
        let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / spec.shape[0]).collect();
        let half = config.heads().dim / 2;
        let pairs = rows.chunks(2 * half).flat_map(|head| head[..half].iter().zip(&head[half..]));
        pairs.flat_map(|(&first, &second)| [first, second]).collect::<Vec<_>>().concat()
    }
}

/// One for each attention layer. They differ only in whether they have RoPE.
pub fn rotaries(config: &Config) -> Vec<Rotary> {
    config.layers.iter().filter_map(LayerSpec::attention).map(|attention| attention.rotary).collect()
}

//! Where each tensor stands in the flat arrays that hold weights, gradients and Adam's moments.

use std::ops::Range;

use super::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The embedding, or an untied head.
    Vocabulary,
    /// One of a layer's seven matrices.
    Projection,
    /// A norm's weight or a bias: it neither decays nor is quantized.
    Vector,
    /// One of LoRA's two factors.
    Adapter,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    /// As in a Hugging Face folder.
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub offset: usize,
}

impl TensorSpec {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.elements()
    }
}

/// Matrices come first, then vectors. A layer's q, k and v are adjacent, as are gate and up and the three biases, so
/// each set is also one wider tensor. A tied head is not listed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub tensors: Vec<TensorSpec>,
}

impl Layout {
    pub fn model(config: &Config) -> Self {
        let (hidden, inner, q, kv) = (config.hidden, config.intermediate, config.q_width(), config.kv_width());
        let mut layout = Self::default();
        layout.push("model.embed_tokens.weight".into(), &[config.vocab, hidden], Role::Vocabulary);
        if !config.tied {
            layout.push("lm_head.weight".into(), &[config.vocab, hidden], Role::Vocabulary);
        }
        for layer in 0..config.layers {
            for (name, shape) in [
                ("self_attn.q_proj", [q, hidden]),
                ("self_attn.k_proj", [kv, hidden]),
                ("self_attn.v_proj", [kv, hidden]),
                ("self_attn.o_proj", [hidden, q]),
                ("mlp.gate_proj", [inner, hidden]),
                ("mlp.up_proj", [inner, hidden]),
                ("mlp.down_proj", [hidden, inner]),
            ] {
                layout.push(format!("model.layers.{layer}.{name}.weight"), &shape, Role::Projection);
            }
        }
        for layer in 0..config.layers {
            for (name, length, present) in [
                ("input_layernorm.weight", hidden, true),
                ("post_attention_layernorm.weight", hidden, true),
                ("self_attn.q_norm.weight", config.head_dim, config.has_qk_norm()),
                ("self_attn.k_norm.weight", config.head_dim, config.has_qk_norm()),
                ("self_attn.q_proj.bias", q, config.has_qkv_bias()),
                ("self_attn.k_proj.bias", kv, config.has_qkv_bias()),
                ("self_attn.v_proj.bias", kv, config.has_qkv_bias()),
            ] {
                if present {
                    layout.push(format!("model.layers.{layer}.{name}"), &[length], Role::Vector);
                }
            }
        }
        layout.push("model.norm.weight".into(), &[hidden], Role::Vector);
        layout
    }

    /// For each projection `[rows, columns]`, in order: `lora_A` `[rank, columns]`, then `lora_B` `[rows, rank]`.
    pub fn adapter(config: &Config, rank: usize) -> Self {
        let mut layout = Self::default();
        for matrix in Self::model(config).tensors.iter().filter(|tensor| tensor.role == Role::Projection) {
            let stem = matrix.name.trim_end_matches(".weight");
            layout.push(format!("{stem}.lora_A.weight"), &[rank, matrix.shape[1]], Role::Adapter);
            layout.push(format!("{stem}.lora_B.weight"), &[matrix.shape[0], rank], Role::Adapter);
        }
        layout
    }

    fn push(&mut self, name: String, shape: &[usize], role: Role) {
        self.tensors.push(TensorSpec { name, shape: shape.to_vec(), role, offset: self.elements() });
    }

    pub fn elements(&self) -> usize {
        self.tensors.last().map_or(0, |tensor| tensor.range().end)
    }

    /// Where the vectors begin.
    pub fn matrix_elements(&self) -> usize {
        self.tensors.iter().find(|tensor| tensor.role == Role::Vector).map_or(self.elements(), |tensor| tensor.offset)
    }

    pub fn find(&self, name: &str) -> Option<&TensorSpec> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }
}

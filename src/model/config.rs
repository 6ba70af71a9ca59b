//! The shape of a model.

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

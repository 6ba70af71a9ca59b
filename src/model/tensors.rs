//! The one table of tensors: what each is called in a Hugging Face folder and in a GGUF, and what it is a part of.

/// A tensor as a checkpoint stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    Embedding,
    Head,
    FinalNorm,
    MixerNorm,
    Query,
    Key,
    Value,
    AttentionOut,
    QueryNorm,
    KeyNorm,
    QueryBias,
    KeyBias,
    ValueBias,
    MlpNorm,
    Gate,
    Up,
    Down,
}

/// What a back end computes with: one tensor, or several that it joins by rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Param {
    Embedding,
    Head,
    FinalNorm,
    MixerNorm,
    Qkv,
    AttentionOut,
    QkNorm,
    QkvBias,
    MlpNorm,
    GateUp,
    Down,
}

/// One parameter of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// `None` outside the layers.
    pub layer: Option<usize>,
    pub param: Param,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The embedding, or an untied head.
    Vocabulary,
    /// A layer's matrix. LoRA targets all of them.
    Projection,
    /// A norm's weight or a bias: it neither decays nor is quantized.
    Vector,
    /// One of LoRA's two factors.
    Adapter,
}

struct Entry {
    hub: &'static str,
    /// More than one where a GGUF cuts the tensor's rows into equal parts.
    gguf: &'static [&'static str],
    param: Param,
    role: Role,
}

impl TensorKind {
    #[rustfmt::skip]
    fn entry(self) -> Entry {
        use {Param as P, Role::*};
        let (hub, gguf, param, role): (_, &[_], _, _) = match self {
            Self::Embedding =>    ("model.embed_tokens.weight",       &["token_embd.weight"],  P::Embedding,    Vocabulary),
            Self::Head =>         ("lm_head.weight",                  &["output.weight"],      P::Head,         Vocabulary),
            Self::FinalNorm =>    ("model.norm.weight",               &["output_norm.weight"], P::FinalNorm,    Vector),
            Self::MixerNorm =>    ("input_layernorm.weight",          &["attn_norm.weight"],   P::MixerNorm,    Vector),
            Self::Query =>        ("self_attn.q_proj.weight",         &["attn_q.weight"],      P::Qkv,          Projection),
            Self::Key =>          ("self_attn.k_proj.weight",         &["attn_k.weight"],      P::Qkv,          Projection),
            Self::Value =>        ("self_attn.v_proj.weight",         &["attn_v.weight"],      P::Qkv,          Projection),
            Self::AttentionOut => ("self_attn.o_proj.weight",         &["attn_output.weight"], P::AttentionOut, Projection),
            Self::QueryNorm =>    ("self_attn.q_norm.weight",         &["attn_q_norm.weight"], P::QkNorm,       Vector),
            Self::KeyNorm =>      ("self_attn.k_norm.weight",         &["attn_k_norm.weight"], P::QkNorm,       Vector),
            Self::QueryBias =>    ("self_attn.q_proj.bias",           &["attn_q.bias"],        P::QkvBias,      Vector),
            Self::KeyBias =>      ("self_attn.k_proj.bias",           &["attn_k.bias"],        P::QkvBias,      Vector),
            Self::ValueBias =>    ("self_attn.v_proj.bias",           &["attn_v.bias"],        P::QkvBias,      Vector),
            Self::MlpNorm =>      ("post_attention_layernorm.weight", &["ffn_norm.weight"],    P::MlpNorm,      Vector),
            Self::Gate =>         ("mlp.gate_proj.weight",            &["ffn_gate.weight"],    P::GateUp,       Projection),
            Self::Up =>           ("mlp.up_proj.weight",              &["ffn_up.weight"],      P::GateUp,       Projection),
            Self::Down =>         ("mlp.down_proj.weight",            &["ffn_down.weight"],    P::Down,         Projection),
        };
        Entry { hub, gguf, param, role }
    }

    pub fn hub_name(self, layer: Option<usize>) -> String {
        let name = self.entry().hub;
        layer.map_or_else(|| name.to_owned(), |layer| format!("model.layers.{layer}.{name}"))
    }

    pub fn gguf_names(self, layer: Option<usize>) -> Vec<String> {
        let name = |name: &&str| layer.map_or_else(|| name.to_string(), |layer| format!("blk.{layer}.{name}"));
        self.entry().gguf.iter().map(name).collect()
    }

    /// The module's name, as `peft` lists it in `target_modules`.
    pub fn lora_target(self) -> Option<&'static str> {
        let Entry { hub, role, .. } = self.entry();
        if role == Role::Projection { hub.rsplit('.').nth(1) } else { None }
    }

    pub fn param(self) -> Param {
        self.entry().param
    }

    pub fn role(self) -> Role {
        self.entry().role
    }
}

impl Param {
    pub fn of_layer(self, layer: usize) -> Key {
        Key { layer: Some(layer), param: self }
    }
}

impl Key {
    pub const EMBEDDING: Self = Self { layer: None, param: Param::Embedding };
    pub const HEAD: Self = Self { layer: None, param: Param::Head };
    pub const FINAL_NORM: Self = Self { layer: None, param: Param::FinalNorm };
}

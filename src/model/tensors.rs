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
    DeltaQkv,
    DeltaZ,
    DeltaB,
    DeltaA,
    DeltaOut,
    DeltaConv,
    DeltaALog,
    DeltaDtBias,
    DeltaNorm,
    MlpNorm,
    Gate,
    Up,
    Down,
    FusedGateUp,
    FusedDown,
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
    DeltaIn,
    DeltaOut,
    DeltaConv,
    /// `A_log`, then `dt_bias`.
    DeltaDecay,
    DeltaNorm,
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
    /// A norm's weight, a bias, or what a DeltaNet has for each channel or head: it neither decays nor is quantized.
    Vector,
    /// One of LoRA's two factors.
    Adapter,
}

struct Entry {
    hub: &'static str,
    /// Without the `.weight` or `.bias` of `hub`. More than one where a GGUF cuts the tensor's rows into equal parts.
    gguf: &'static [&'static str],
    param: Param,
    role: Role,
}

impl TensorKind {
    fn entry(self) -> Entry {
        let entry = |role| move |hub, gguf, param| Entry { hub, gguf, param, role };
        let (vocabulary, projection, vector) = (entry(Role::Vocabulary), entry(Role::Projection), entry(Role::Vector));
        match self {
            Self::Embedding => vocabulary("model.embed_tokens.weight", &["token_embd"], Param::Embedding),
            Self::Head => vocabulary("lm_head.weight", &["output"], Param::Head),
            Self::FinalNorm => vector("model.norm.weight", &["output_norm"], Param::FinalNorm),
            Self::MixerNorm => vector("input_layernorm.weight", &["attn_norm"], Param::MixerNorm),
            Self::Query => projection("self_attn.q_proj.weight", &["attn_q"], Param::Qkv),
            Self::Key => projection("self_attn.k_proj.weight", &["attn_k"], Param::Qkv),
            Self::Value => projection("self_attn.v_proj.weight", &["attn_v"], Param::Qkv),
            Self::AttentionOut => projection("self_attn.o_proj.weight", &["attn_output"], Param::AttentionOut),
            Self::QueryNorm => vector("self_attn.q_norm.weight", &["attn_q_norm"], Param::QkNorm),
            Self::KeyNorm => vector("self_attn.k_norm.weight", &["attn_k_norm"], Param::QkNorm),
            Self::QueryBias => vector("self_attn.q_proj.bias", &["attn_q"], Param::QkvBias),
            Self::KeyBias => vector("self_attn.k_proj.bias", &["attn_k"], Param::QkvBias),
            Self::ValueBias => vector("self_attn.v_proj.bias", &["attn_v"], Param::QkvBias),
            Self::DeltaQkv => projection("linear_attn.in_proj_qkv.weight", &["attn_qkv"], Param::DeltaIn),
            Self::DeltaZ => projection("linear_attn.in_proj_z.weight", &["attn_gate"], Param::DeltaIn),
            Self::DeltaB => projection("linear_attn.in_proj_b.weight", &["ssm_beta"], Param::DeltaIn),
            Self::DeltaA => projection("linear_attn.in_proj_a.weight", &["ssm_alpha"], Param::DeltaIn),
            Self::DeltaOut => projection("linear_attn.out_proj.weight", &["ssm_out"], Param::DeltaOut),
            Self::DeltaConv => vector("linear_attn.conv1d.weight", &["ssm_conv1d"], Param::DeltaConv),
            Self::DeltaALog => vector("linear_attn.A_log", &["ssm_a"], Param::DeltaDecay),
            Self::DeltaDtBias => vector("linear_attn.dt_bias", &["ssm_dt"], Param::DeltaDecay),
            Self::DeltaNorm => vector("linear_attn.norm.weight", &["ssm_norm"], Param::DeltaNorm),
            Self::MlpNorm => vector("post_attention_layernorm.weight", &["ffn_norm"], Param::MlpNorm),
            Self::Gate => projection("mlp.gate_proj.weight", &["ffn_gate"], Param::GateUp),
            Self::Up => projection("mlp.up_proj.weight", &["ffn_up"], Param::GateUp),
            Self::Down => projection("mlp.down_proj.weight", &["ffn_down"], Param::Down),
            Self::FusedGateUp => projection("shared_mlp.input_linear.weight", &["ffn_gate", "ffn_up"], Param::GateUp),
            Self::FusedDown => projection("shared_mlp.output_linear.weight", &["ffn_down"], Param::Down),
        }
    }

    pub fn hub_name(self, layer: Option<usize>) -> String {
        let name = self.entry().hub;
        layer.map_or_else(|| name.to_owned(), |layer| format!("model.layers.{layer}.{name}"))
    }

    pub fn gguf_names(self, layer: Option<usize>) -> Vec<String> {
        let Entry { hub, gguf, .. } = self.entry();
        let block = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let ending = match self {
            Self::DeltaALog => "",
            _ if hub.ends_with("bias") => ".bias",
            _ => ".weight",
        };
        gguf.iter().map(|module| format!("{block}{module}{ending}")).collect()
    }

    /// The module's name, as `peft` lists it in `target_modules`.
    pub fn lora_target(self) -> Option<&'static str> {
        let Entry { hub, role, .. } = self.entry();
        if role == Role::Projection { hub.rsplit('.').nth(1) } else { None }
    }

    /// Even in a model of 16 bits.
    pub fn is_published_in_f32(self) -> bool {
        matches!(self, Self::DeltaALog | Self::DeltaNorm)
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

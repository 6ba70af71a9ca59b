//! What one layer computes: a mixer, which reads other positions, and then an MLP. Each is added to the residual
//! stream, and has an RMSNorm before it.

use super::{DeltaNetSpec, Rotary, TensorKind};

#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer: Mixer,
    pub mlp: MlpSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
}

/// Causal grouped-query attention over all earlier positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: Heads,
    pub rotary: Rotary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
    /// RoPE turns a head's first so many channels, and leaves the rest as they are.
    pub rotary_dim: usize,
    /// Attention's output is multiplied by the sigmoid of a gate, whose rows follow each head's queries in `q_proj`.
    pub gated: bool,
    /// Each head's queries and keys pass through an RMSNorm.
    pub qk_norm: bool,
    /// `Config::zero_centered_norms`, for those two.
    pub zero_centered_norms: bool,
    pub qkv_bias: bool,
}

/// `down(silu(gate x) * up x)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlpSpec {
    pub intermediate: usize,
    /// The checkpoint stores gate and up as one tensor, to which LoRA then gives one adapter.
    pub fused: bool,
}

pub(super) type Tensors = Vec<(TensorKind, Vec<usize>)>;

impl LayerSpec {
    /// With their shapes. The order is part of the checkpoint format: see `Layout`.
    pub(super) fn tensors(&self, hidden: usize) -> Tensors {
        let norms = vec![(TensorKind::MixerNorm, vec![hidden]), (TensorKind::MlpNorm, vec![hidden])];
        let mixer = match &self.mixer {
            Mixer::Attention(attention) => attention.heads.tensors(hidden),
            Mixer::DeltaNet(delta_net) => delta_net.tensors(hidden),
        };
        [norms, mixer, self.mlp.tensors(hidden)].concat()
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        }
    }

    pub fn delta_net(&self) -> Option<DeltaNetSpec> {
        match self.mixer {
            Mixer::DeltaNet(delta_net) => Some(delta_net),
            Mixer::Attention(_) => None,
        }
    }
}

impl Heads {
    /// The query heads that share one KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    pub fn q_width(self) -> usize {
        self.query * self.dim
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// The rows of `Param::Qkv`, with any gates.
    pub fn qkv_width(self) -> usize {
        self.q_width() + self.gate_width() + 2 * self.kv_width()
    }

    pub fn gate_width(self) -> usize {
        if self.gated { self.q_width() } else { 0 }
    }

    fn tensors(self, hidden: usize) -> Tensors {
        let (q, kv) = (self.q_width(), self.kv_width());
        let mut tensors = vec![
            (TensorKind::Query, vec![q + self.gate_width(), hidden]),
            (TensorKind::Key, vec![kv, hidden]),
            (TensorKind::Value, vec![kv, hidden]),
            (TensorKind::AttentionOut, vec![hidden, q]),
        ];
        if self.qk_norm {
            tensors.extend([(TensorKind::QueryNorm, vec![self.dim]), (TensorKind::KeyNorm, vec![self.dim])]);
        }
        if self.qkv_bias {
            tensors.push((TensorKind::QueryBias, vec![q]));
            tensors.extend([(TensorKind::KeyBias, vec![kv]), (TensorKind::ValueBias, vec![kv])]);
        }
        tensors
    }
}

impl MlpSpec {
    fn tensors(self, hidden: usize) -> Tensors {
        let inner = self.intermediate;
        if self.fused {
            return vec![
                (TensorKind::FusedGateUp, vec![2 * inner, hidden]),
                (TensorKind::FusedDown, vec![hidden, inner]),
            ];
        }
        vec![
            (TensorKind::Gate, vec![inner, hidden]),
            (TensorKind::Up, vec![inner, hidden]),
            (TensorKind::Down, vec![hidden, inner]),
        ]
    }
}

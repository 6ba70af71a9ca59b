//! Gated DeltaNet (Yang et al. 2024, "Gated Delta Networks"): a mixer with a state of fixed size, and no KV cache.

use super::TensorKind;
use super::layer::Tensors;

/// Queries, keys and values pass through a causal depthwise convolution and SiLU. Each head's queries and keys are
/// scaled to length 1, and its queries by `1 / sqrt(key_dim)`. Then, for each token and value head:
///
/// ```text
/// S *= exp(-exp(A_log) softplus(a + dt_bias))
/// S += k (sigmoid(b) (v - S'k))'
/// out = rms_norm(S'q) silu(z)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetSpec {
    /// Each serves `group()` adjacent value heads, with its queries and keys.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The convolution reads a token and the `conv_taps - 1` before it. Its last tap is the token's own.
    pub conv_taps: usize,
}

impl DeltaNetSpec {
    /// Under the root of the sum of squares that a query or a key is divided by.
    pub const L2_EPS: f32 = 1e-6;

    /// The value heads that share one key head.
    pub fn group(self) -> usize {
        self.value_heads / self.key_heads
    }

    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Queries, keys and values: the convolution's channels.
    pub fn conv_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The rows of `Param::DeltaIn`: queries, keys, values, `z`, `b` and `a`.
    pub fn projected_width(self) -> usize {
        self.conv_width() + self.value_width() + 2 * self.value_heads
    }

    /// `[value_heads, key_dim, value_dim]`
    pub fn state_elements(self) -> usize {
        self.key_dim * self.value_width()
    }

    /// `[conv_taps - 1, conv_width]`: the convolution's latest inputs.
    pub fn window_elements(self) -> usize {
        (self.conv_taps - 1) * self.conv_width()
    }

    pub(super) fn tensors(self, hidden: usize) -> Tensors {
        let (values, heads) = (self.value_width(), self.value_heads);
        vec![
            (TensorKind::DeltaQkv, vec![self.conv_width(), hidden]),
            (TensorKind::DeltaZ, vec![values, hidden]),
            (TensorKind::DeltaB, vec![heads, hidden]),
            (TensorKind::DeltaA, vec![heads, hidden]),
            (TensorKind::DeltaOut, vec![hidden, values]),
            (TensorKind::DeltaConv, vec![self.conv_width(), 1, self.conv_taps]),
            (TensorKind::DeltaALog, vec![heads]),
            (TensorKind::DeltaDtBias, vec![heads]),
            (TensorKind::DeltaNorm, vec![self.value_dim]),
        ]
    }
}

//! All that attention does to a query or a key before their product, as one table of scaled cosines and sines. The
//! back ends only read the table, so a new kind of position encoding needs no kernel.

use super::Rope;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotary {
    /// `None` in a layer that encodes no positions (NoPE).
    pub rope: Option<Rope>,
    /// For a model whose scores are not divided by `sqrt(head_dim)`: the back ends always do that, and this amends it.
    pub query_scale: f32,
    pub attention_temperature: Option<AttentionTemperature>,
}

/// Llama 4's: a query is multiplied by `1 + beta ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionTemperature {
    pub beta: f32,
    pub period: usize,
}

impl Rotary {
    pub fn new(rope: Rope) -> Self {
        Self { rope: Some(rope), query_scale: 1.0, attention_temperature: None }
    }

    /// The values that `cos_sin` has for one position.
    pub fn width(rotary_dim: usize) -> usize {
        2 * rotary_dim
    }

    /// `[positions, 2, 2, rotary_dim / 2]`: for the queries and then the keys, each pair's cosine and then its sine.
    /// Channel `c` is paired with `c + rotary_dim / 2`.
    pub fn cos_sin(&self, rotary_dim: usize, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let frequencies = self.rope.map_or_else(|| vec![0.0; rotary_dim / 2], |rope| rope.frequencies(rotary_dim));
        let magnitude = self.rope.map_or(1.0, |rope| rope.magnitude());
        let mut table = Vec::new();
        for position in positions {
            let angles = || frequencies.iter().map(|frequency| position as f32 * frequency);
            let row: Vec<f32> = angles().map(f32::cos).chain(angles().map(f32::sin)).collect();
            for scale in [magnitude * self.query_factor(position), magnitude] {
                table.extend(row.iter().map(|value| value * scale));
            }
        }
        table
    }

    fn query_factor(&self, position: usize) -> f32 {
        let growth = |AttentionTemperature { beta, period }| 1.0 + beta * ((position / period) as f32).ln_1p();
        self.query_scale * self.attention_temperature.map_or(1.0, growth)
    }
}

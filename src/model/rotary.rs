//! All that attention does to a query or a key because of its position, as one table of cosines and sines.

use super::Rope;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotary {
    pub rope: Rope,
}

impl Rotary {
    pub fn new(rope: Rope) -> Self {
        Self { rope }
    }

    /// The values that `cos_sin` has for one position.
    pub fn width(head_dim: usize) -> usize {
        2 * head_dim
    }

    /// `[positions, 2, 2, head_dim / 2]`: for the queries and then the keys, each pair's cosine and then its sine.
    /// Channel `c` is paired with `c + head_dim / 2`.
    pub fn cos_sin(&self, head_dim: usize, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let frequencies = self.rope.frequencies(head_dim);
        let mut table = Vec::new();
        for position in positions {
            let angles = || frequencies.iter().map(|frequency| position as f32 * frequency);
            let row: Vec<f32> = angles().map(f32::cos).chain(angles().map(f32::sin)).collect();
            table.extend(&row);
            table.extend(&row);
        }
        table
    }
}

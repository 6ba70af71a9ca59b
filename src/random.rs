//! Counter-based randomness: a value depends on its seed and index alone, so a resumed run has no state to restore.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// Value number `index` of the stream `seed` (SplitMix64). `kernels/sample.cu` computes the same function.
pub fn draw(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// The independent uses of a recipe's seed. Runs depend on their order.
#[derive(Clone, Copy)]
pub enum Stream {
    Order,
    Answers,
    Adapter,
    TracePrompts,
    Evaluation,
}

impl Stream {
    pub fn seed(self, recipe_seed: u64) -> u64 {
        draw(recipe_seed, self as u64)
    }
}

/// The top 24 bits as a number in [0, 1).
pub fn unit(bits: u64) -> f32 {
    (bits >> 40) as f32 / (1 << 24) as f32
}

/// Normal values for benchmarks and tests. No run depends on their bits.
pub fn normal(seed: u64, deviation: f32) -> impl Iterator<Item = f32> {
    SmallRng::seed_from_u64(seed).sample_iter(StandardNormal).map(move |value: f32| deviation * value)
}

//! How the engine's matrix product is cut into blocks: by rule and never by timing, since it fixes the order of sums.

use super::matrix::BAND_ROWS;
use super::{MatrixShape, SLAB_ROW_BYTES, UnitFormat};
use crate::backend::cuda::runtime::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// A block takes `ROWS` weight rows and this many tokens.
    pub tokens: usize,
    /// Blocks that split the columns between them.
    pub split_k: usize,
    /// Consumer warpgroups in a block, which take the pipeline's steps in turn.
    pub consumers: usize,
    /// Slabs of columns in one stage of the pipeline.
    pub slabs: usize,
    pub stages: usize,
}

/// A block's shared memory, in bytes; see matmul.cu.
pub struct SharedLayout {
    pub stage_bytes: usize,
    pub dsmem_at: usize,
    pub inv_rms_at: usize,
    pub barriers_at: usize,
    pub bytes: usize,
}

impl Tiling {
    pub const ROWS: usize = 64;
    pub const MAX_TOKENS: usize = 128;
    /// One token's f32 sums in a partial tile, padded against bank conflicts.
    pub const ACC_STRIDE: usize = Self::ROWS + 4;

    /// The thresholds come from timing every tiling inside a model's chain of products on an H100.
    pub fn choose(shape: MatrixShape, batch: usize, target: Target) -> Self {
        let multiprocessors = target.multiprocessors;
        let tiles_of = |tokens| shape.rows.div_ceil(Self::ROWS) * batch.div_ceil(tokens);
        let is_large = batch > 64 && tiles_of(64) > multiprocessors;
        let tokens = if is_large { Self::MAX_TOKENS } else { batch.next_power_of_two().clamp(8, 64) };
        let tiles = tiles_of(tokens);

        // Split-K costs an exchange, which only long rows or a nearly idle card repay. A cluster of four cannot be
        // placed on every multiprocessor.
        let pays = |&split_k: &usize| match shape.columns / split_k {
            1024.. if tokens <= 32 => tiles * split_k <= 2 * multiprocessors,
            1024.. if split_k == 2 => tiles * split_k <= multiprocessors,
            256.. => 4 * tiles * split_k <= 3 * multiprocessors,
            _ => false,
        };
        let split_k = [4, 2].into_iter().find(pays).unwrap_or(1);

        // Small blocks leave room for the next kernel's to start early, or for one another.
        let whole_multiprocessor = target.hopper && tokens >= 64 && tiles * split_k <= multiprocessors;
        let consumers = if whole_multiprocessor { 2 } else { 1 };
        let room = if whole_multiprocessor { 200 << 10 } else { target.shared_bytes.min(100 << 10) };

        // Slabs and stages, from the best on.
        let has_large_slabs = is_large || shape.format == UnitFormat::NATIVE && tokens >= 32;
        let pipelines = match (target.hopper, has_large_slabs) {
            (true, false) => [(4, 4), (4, 2), (2, 4), (2, 2), (1, 2)],
            (true, true) => [(2, 4), (2, 3), (2, 2), (1, 4), (1, 2)],
            (false, _) => [(2, 5), (2, 4), (1, 5), (1, 4), (1, 3)],
        };
        let candidates = pipelines.map(|(slabs, stages)| Self { tokens, split_k, consumers, slabs, stages });
        let fits = |tiling: &Self| tiling.suits(shape) && tiling.shared_layout(shape.format).bytes <= room;
        let smallest = Self { tokens, split_k, consumers: 1, slabs: 1, stages: 2 };
        candidates.into_iter().find(fits).unwrap_or(smallest)
    }

    /// Every consumer needs a step, and stages of its own.
    fn suits(self, shape: MatrixShape) -> bool {
        let steps = shape.slabs().div_ceil(self.slabs);
        steps >= self.split_k * self.consumers && self.stages.is_multiple_of(self.consumers)
    }

    /// The f32 values of one consumer's partial tile.
    pub fn partial_tile(self) -> usize {
        self.tokens * Self::ACC_STRIDE
    }

    pub fn shared_layout(self, format: UnitFormat) -> SharedLayout {
        const SWIZZLE_PERIOD: usize = 8 * SLAB_ROW_BYTES;
        const BARRIER_BYTES: usize = 256;
        let slab_bytes = self.tokens * SLAB_ROW_BYTES + Self::ROWS / BAND_ROWS * format.unit_bytes();
        let stage_bytes = (self.slabs * slab_bytes).next_multiple_of(SWIZZLE_PERIOD);
        // The partial tiles take the place of the stages.
        let dsmem_at = (self.stages * stage_bytes).max(self.consumers * self.partial_tile() * size_of::<f32>());
        let dsmem_bytes = if self.split_k > 1 { self.tokens * Self::ROWS * size_of::<f32>() } else { 0 };
        let inv_rms_at = dsmem_at + dsmem_bytes;
        let barriers_at = inv_rms_at + self.tokens * size_of::<f32>();
        SharedLayout { stage_bytes, dsmem_at, inv_rms_at, barriers_at, bytes: barriers_at + BARRIER_BYTES }
    }
}

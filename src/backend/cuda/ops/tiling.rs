//! How the engine's matrix product is cut into blocks: by rule and never by timing, since it fixes the order of sums.

use super::MatrixShape;
use crate::backend::cuda::runtime::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// A block's weight rows: 64 for each warpgroup.
    pub rows: usize,
    pub tokens: usize,
    /// Blocks that split the columns between them.
    pub shares: usize,
    /// Runs of 64 columns in one stage of the pipeline.
    pub slabs: usize,
    pub stages: usize,
}

thread_local! { pub static FORCED: std::cell::RefCell<std::collections::HashMap<MatrixShape, Tiling>> = Default::default(); }

impl Tiling {
    pub fn choose(shape: MatrixShape, tokens: usize, target: Target) -> Self {
        if let Some(forced) = FORCED.with_borrow(|forced| forced.get(&shape).copied()) {
            return forced;
        }
        let tiles = |rows, tile_tokens| shape.rows.div_ceil(rows) * tokens.div_ceil(tile_tokens);
        let fills = |rows, tile_tokens| 10 * tiles(rows, tile_tokens) >= 7 * target.multiprocessors;
        let narrow = tokens.next_power_of_two().clamp(8, 64);
        let (rows, tokens) = if tokens > 64 && fills(128, 128) {
            (128, 128)
        } else if tokens > 128 || fills(128, narrow) {
            (128, narrow)
        } else {
            (64, narrow)
        };
        let fits =
            |&shares: &usize| tiles(rows, tokens) * shares <= target.multiprocessors && shape.columns >= 128 * shares;
        let shares = [8, 4, 2].into_iter().find(fits).unwrap_or(1);
        let mut tiling = Self { rows, tokens, shares, slabs: 2, stages: 5 };
        while tiling.shared_bytes(shape) > target.shared_bytes.min(112 << 10) {
            tiling = if tiling.stages > 3 {
                Self { stages: tiling.stages - 1, ..tiling }
            } else {
                Self { slabs: 1, stages: 5, ..tiling }
            };
            if tiling.slabs == 1 && tiling.stages == 3 {
                break;
            }
        }
        tiling
    }

    /// The padded f32 sums of one block.
    pub fn sums(self) -> usize {
        self.tokens * (self.rows + 4)
    }

    pub fn shared_bytes(self, shape: MatrixShape) -> usize {
        let stage = self.slabs * (128 * self.tokens + self.rows / 16 * shape.unit_bytes());
        (self.stages * stage.next_multiple_of(1024)).max(4 * self.sums()) + 4 * self.tokens
    }
}

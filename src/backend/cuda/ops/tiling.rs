//! How the engine's matrix product is cut into blocks: by rule and never by timing, since it fixes the order of sums.

use super::MatrixShape;
use crate::backend::cuda::runtime::Target;
use crate::quant::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// A block takes `ROWS` weight rows and this many tokens.
    pub tokens: usize,
    /// Blocks that split the columns between them.
    pub shares: usize,
    /// Sets of warps in a block that take the steps in turn.
    pub teams: usize,
    /// Runs of 64 columns in one stage of the pipeline.
    pub slabs: usize,
    pub stages: usize,
}

impl Tiling {
    pub const ROWS: usize = 64;

    /// The thresholds come from timing every tiling inside a model's chain of products on an H100.
    pub fn choose(shape: MatrixShape, batch: usize, target: Target) -> Self {
        let multiprocessors = target.multiprocessors;
        let tiles_of = |tokens| shape.rows.div_ceil(Self::ROWS) * batch.div_ceil(tokens);
        let wide = batch > 64 && tiles_of(64) > multiprocessors;
        let tokens = if wide { 128 } else { batch.next_power_of_two().clamp(8, 64) };
        let tiles = tiles_of(tokens);

        // Sharing costs an exchange, which only long rows or a nearly idle card repay. A cluster of four cannot be
        // placed on every multiprocessor.
        let pays = |&shares: &usize| match shape.columns / shares {
            1024.. if tokens <= 32 => tiles * shares <= 2 * multiprocessors,
            1024.. if shares == 2 => tiles * shares <= multiprocessors,
            256.. => 4 * tiles * shares <= 3 * multiprocessors,
            _ => false,
        };
        let shares = [4, 2].into_iter().find(pays).unwrap_or(1);

        // Small blocks leave room for the next kernel's to start early, or for one another.
        let whole_multiprocessor = target.hopper && tokens >= 64 && tiles * shares <= multiprocessors;
        let (teams, room) = if whole_multiprocessor { (2, 200 << 10) } else { (1, target.shared_bytes.min(100 << 10)) };
        let depths = match (wide || shape.format == Format::Native && tokens >= 32, target.hopper) {
            (false, true) => [(4, 4), (4, 2), (2, 4), (2, 2), (1, 2)],
            (true, true) => [(2, 4), (2, 3), (2, 2), (1, 4), (1, 2)],
            (_, false) => [(2, 5), (2, 4), (1, 5), (1, 4), (1, 3)],
        };
        let tiling = |teams, (slabs, stages)| Self { tokens, shares, teams, slabs, stages };
        let fits = |tiling: &Self| tiling.suits(shape) && tiling.shared_bytes(shape) <= room;
        depths.into_iter().map(|depth| tiling(teams, depth)).find(fits).unwrap_or(tiling(1, (1, 2)))
    }

    /// Every team needs a step.
    fn suits(self, shape: MatrixShape) -> bool {
        (shape.columns / 64).div_ceil(self.slabs) >= self.shares * self.teams && self.stages.is_multiple_of(self.teams)
    }

    /// The padded f32 sums of one block.
    pub fn sums(self) -> usize {
        self.tokens * (Self::ROWS + 4)
    }

    pub fn shared_bytes(self, shape: MatrixShape) -> usize {
        let inbox = if self.shares > 1 { 4 * self.tokens * Self::ROWS } else { 0 };
        let stage = self.slabs * (128 * self.tokens + Self::ROWS / 16 * shape.unit_bytes());
        (self.stages * stage.next_multiple_of(1024)).max(4 * self.teams * self.sums()) + inbox + 4 * self.tokens + 256
    }
}

//! How the engine's matrix product is cut into blocks: by rule and never by timing, since it fixes the order of sums.

use super::matrix::BAND_ROWS;
use super::{MatrixShape, SLAB_ROW_BYTES, UnitFormat};
use crate::backend::cuda::runtime::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// A block takes this many weight rows, and tokens.
    pub rows: usize,
    pub tokens: usize,
    /// Blocks that split the columns between them.
    pub split_k: usize,
    /// Sets of warpgroups in a block, each for all its rows, which take the pipeline's steps in turn.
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

/// The part of a tiling that says which block computes what.
#[derive(Clone, Copy)]
struct Cut {
    rows: usize,
    tokens: usize,
    split_k: usize,
}

impl Cut {
    fn blocks(self, shape: MatrixShape, batch: usize) -> usize {
        shape.rows.div_ceil(self.rows) * batch.div_ceil(self.tokens) * self.split_k
    }

    /// The blocks of the busiest multiprocessor.
    fn waves(self, shape: MatrixShape, batch: usize, target: Target) -> usize {
        self.blocks(shape, batch).div_ceil(target.multiprocessors)
    }

    /// One warpgroup's rows, and as few tokens as hold the batch, up to 64.
    fn small_on_hopper(shape: MatrixShape, batch: usize, Target { multiprocessors, .. }: Target) -> Self {
        let tokens = batch.next_power_of_two().clamp(8, 64);
        let whole = Self { rows: Tiling::WARPGROUP_ROWS, tokens, split_k: 1 };
        let tiles = whole.blocks(shape, batch);

        // Split-K costs an exchange, which only long rows or a nearly idle card repay. A cluster of four cannot be
        // placed on every multiprocessor.
        let pays = |&split_k: &usize| match shape.columns / split_k {
            1024.. if tokens <= 32 => tiles * split_k <= 2 * multiprocessors,
            1024.. if split_k == 2 => tiles * split_k <= multiprocessors,
            256.. => 4 * tiles * split_k <= 3 * multiprocessors,
            _ => false,
        };
        Self { split_k: [4, 2].into_iter().find(pays).unwrap_or(1), ..whole }
    }

    /// Large tiles read less from L2, and small ones fill the card.
    fn large_on_hopper(shape: MatrixShape, batch: usize, target: Target) -> Self {
        // In the time that the tensor cores take for one row, token and slab.
        const START: usize = 64_000;
        const SLAB_ROW_LOAD: usize = 64;
        const OUTPUT: usize = 16;
        const TILES: [(usize, usize); 7] =
            [(64, 64), (64, 96), (64, 128), (128, 128), (128, 192), (192, 128), (128, Tiling::WIDEST_TOKENS)];
        let cuts = TILES.into_iter().flat_map(|(rows, tokens)| [1, 2, 4].map(|split_k| Self { rows, tokens, split_k }));
        let has_room = |cut: &Self| match cut.split_k {
            1 => true,
            _ if shape.columns / cut.split_k < 256 || cut.tokens == Tiling::WIDEST_TOKENS => false,
            2 => cut.waves(shape, batch, target) == 1,
            _ => 4 * cut.blocks(shape, batch) <= 3 * target.multiprocessors,
        };
        let time = |cut: &Self| {
            let (outputs, slabs) = (cut.rows * cut.tokens, shape.slabs().div_ceil(cut.split_k));
            let mainloop = slabs * (outputs + SLAB_ROW_LOAD * (cut.rows + cut.tokens));
            let epilogues = if cut.split_k > 1 { 2 } else { 1 };
            cut.waves(shape, batch, target) * (START + mainloop + epilogues * OUTPUT * outputs)
        };
        cuts.filter(has_room).min_by_key(time).expect("a cut without split-K always has room")
    }

    /// Four warps hide little of mma.sync's latency, so tiles are narrowed and split until every multiprocessor has
    /// one or two.
    fn on_baseline(shape: MatrixShape, batch: usize, target: Target) -> Self {
        // In the time that a block takes for one token and slab.
        const SLAB_WEIGHTS: usize = 32;
        const TOKEN_OUTPUTS: usize = 8;
        const EXCHANGE: usize = 800;
        let splits = |tokens| [1, 2, 4].map(|split_k| Self { rows: Tiling::WARPGROUP_ROWS, tokens, split_k });
        let has_room =
            |cut: &Self| cut.split_k == 1 || shape.columns / cut.split_k >= 256 && cut.waves(shape, batch, target) <= 2;
        let time = |cut: &Self| {
            let block = shape.slabs().div_ceil(cut.split_k) * (cut.tokens + SLAB_WEIGHTS) + TOKEN_OUTPUTS * cut.tokens;
            let exchange = if cut.split_k > 1 { EXCHANGE + 2 * cut.tokens * cut.split_k } else { 0 };
            // A block beside another runs faster than one alone.
            cut.waves(shape, batch, target) * block + block / 2 + exchange
        };
        let cuts = [8, 16, 32, 64, 96, 128].into_iter().flat_map(splits);
        cuts.filter(has_room).min_by_key(time).expect("a cut without split-K always has room")
    }

    /// The first of the pipelines that fits, and in which every consumer has a step and stages of its own.
    fn deepest(
        self,
        shape: MatrixShape,
        consumers: usize,
        pipelines: Pipelines,
        fits: impl Fn(&Tiling) -> bool,
    ) -> Tiling {
        let Self { rows, tokens, split_k } = self;
        let smallest = Tiling { rows, tokens, split_k, consumers: 1, slabs: 1, stages: 2 };
        let keeps_all_busy = |&&(slabs, stages): &&(usize, usize)| {
            shape.slabs().div_ceil(slabs) >= split_k * consumers && stages.is_multiple_of(consumers)
        };
        let tiling = |&(slabs, stages)| Tiling { consumers, slabs, stages, ..smallest };
        pipelines.iter().filter(keeps_all_busy).map(tiling).find(fits).unwrap_or(smallest)
    }
}

/// Slabs and stages, from the best on.
type Pipelines = &'static [(usize, usize)];

impl Tiling {
    /// The weight rows of one warpgroup.
    pub const WARPGROUP_ROWS: usize = 64;
    /// The accumulators of so wide a tile need more than an equal share of a block's registers.
    pub const WIDEST_TOKENS: usize = 256;
    /// Two such blocks fit on a multiprocessor of an H100.
    const SHARING_BYTES: usize = 100 << 10;

    /// The constants come from timing every tiling inside a model's chain of products on an H100.
    pub fn choose(shape: MatrixShape, batch: usize, target: Target) -> Self {
        if target.hopper { Self::on_hopper(shape, batch, target) } else { Self::on_baseline(shape, batch, target) }
    }

    fn on_hopper(shape: MatrixShape, batch: usize, target: Target) -> Self {
        let small = Cut::small_on_hopper(shape, batch, target);
        // Where most of the card is idle, only latency counts.
        let is_idle = 5 * Cut { split_k: 1, ..small }.blocks(shape, batch) <= target.multiprocessors;
        let cut = if batch <= small.tokens || is_idle { small } else { Cut::large_on_hopper(shape, batch, target) };
        // Small blocks leave room for the next kernel's to start early, or for one another.
        let is_tall = cut.rows > Self::WARPGROUP_ROWS;
        let is_alone = is_tall || cut.tokens >= 64 && cut.waves(shape, batch, target) == 1;
        let consumers = if is_alone && !is_tall { 2 } else { 1 };
        let room = if is_alone { target.shared_bytes } else { Self::SHARING_BYTES };
        let pipelines: Pipelines = if cut.tokens == Self::WIDEST_TOKENS {
            &[(1, 4)]
        } else if cut.tokens > 64 || shape.format == UnitFormat::NATIVE && cut.tokens >= 32 {
            &[(2, 4), (2, 3), (2, 2), (1, 4), (1, 2)]
        } else {
            &[(4, 4), (4, 2), (2, 4), (2, 2), (1, 2)]
        };
        cut.deepest(shape, consumers, pipelines, |tiling| tiling.shared_layout(shape.format, true).bytes <= room)
    }

    fn on_baseline(shape: MatrixShape, batch: usize, target: Target) -> Self {
        // Half of a consumer card's multiprocessor.
        const LEAST_ROOM: usize = 49 << 10;
        let cut = Cut::on_baseline(shape, batch, target);
        let waves = cut.waves(shape, batch, target);
        // Blocks that share a multiprocessor should run at once, up to three.
        let room = (target.shared_bytes / waves.min(3)).clamp(LEAST_ROOM, Self::SHARING_BYTES);
        let pipelines: Pipelines = &[(4, 3), (2, 5), (2, 4), (2, 3), (1, 4), (1, 3)];
        // Four slabs take the registers that a third block needs.
        let pipelines = if waves > 2 { &pipelines[1..] } else { pipelines };
        cut.deepest(shape, 1, pipelines, |tiling| tiling.shared_layout(shape.format, false).bytes <= room)
    }

    /// One token's f32 sums in a partial tile, padded against bank conflicts.
    pub fn acc_stride(self) -> usize {
        self.rows + 4
    }

    /// The f32 values of one consumer's partial tile.
    pub fn partial_tile(self) -> usize {
        self.tokens * self.acc_stride()
    }

    pub fn shared_layout(self, format: UnitFormat, hopper: bool) -> SharedLayout {
        const SWIZZLE_PERIOD: usize = 8 * SLAB_ROW_BYTES;
        const BARRIER_BYTES: usize = 256;
        let slab_bytes = self.tokens * SLAB_ROW_BYTES + self.rows / BAND_ROWS * format.unit_bytes();
        let stage_bytes = (self.slabs * slab_bytes).next_multiple_of(SWIZZLE_PERIOD);
        // The partial tiles take the place of the stages.
        let dsmem_at = (self.stages * stage_bytes).max(self.consumers * self.partial_tile() * size_of::<f32>());
        let dsmem_bytes = if hopper && self.split_k > 1 { self.tokens * self.rows * size_of::<f32>() } else { 0 };
        let inv_rms_at = dsmem_at + dsmem_bytes;
        let barriers_at = inv_rms_at + self.tokens * size_of::<f32>();
        SharedLayout { stage_bytes, dsmem_at, inv_rms_at, barriers_at, bytes: barriers_at + BARRIER_BYTES }
    }
}

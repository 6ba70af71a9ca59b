//! How decode attention is divided among blocks: by rule and never by timing, since it fixes the order of sums.

use super::decode_attention::MAX_SLOTS;
use super::{LANE_CHANNELS, are_wide};
use crate::backend::KvFormat;
use crate::model::Heads;

/// The splits that one round of loads merges.
const CHEAP_SPLITS: usize = 16;
const MAX_SPLITS: usize = 32;

/// One row with several warps, or several rows with one each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub rows: usize,
    pub warps: usize,
}

impl Block {
    /// Serves every model and batch.
    pub const USUAL: Self = Self { rows: 1, warps: 4 };
    const SMALL: Self = Self { rows: 1, warps: 2 };
    pub const SIDE_BY_SIDE: Self = Self { rows: 4, warps: 4 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Division {
    pub block: Block,
    /// Blocks that share each row's pages.
    pub splits: usize,
}

/// The blocks that suit a model on a card.
pub struct Blocks {
    pub kinds: Vec<Block>,
    /// On one multiprocessor.
    pub resident_warps: usize,
    multiprocessors: usize,
    /// The blocks that one row's heads take.
    pub head_blocks: usize,
}

impl Blocks {
    pub fn new(heads: Heads, kv: KvFormat, multiprocessors: usize) -> Self {
        // int8 pages take fewer registers, and go by so fast that smaller blocks pay, as their starts overlap better.
        // Such a block must prepare its queries, the new key and the new value all at once.
        let preparing_threads = (heads.group().min(MAX_SLOTS) + 2) * heads.dim / LANE_CHANNELS;
        let (resident_warps, mut kinds) = match kv {
            _ if are_wide(heads) => (8, vec![Block::USUAL]),
            KvFormat::Native => (12, vec![Block::USUAL, Block::SIDE_BY_SIDE]),
            KvFormat::Int8 => (16, vec![Block::USUAL, Block::SIDE_BY_SIDE, Block::SMALL]),
        };
        kinds.retain(|&block| block != Block::SMALL || 32 * block.warps >= preparing_threads);
        Self { kinds, resident_warps, multiprocessors, head_blocks: heads.kv * heads.group().div_ceil(MAX_SLOTS) }
    }

    /// The blocks that the card runs at once.
    fn wave(&self, block: Block) -> usize {
        self.resident_warps / block.warps * self.multiprocessors
    }

    /// With the splits that fill a wave. Only a small batch has more than one.
    pub fn split(&self, block: Block, rows: usize) -> Division {
        let blocks = rows * self.head_blocks;
        // More than the cheap ones pay only where they reach idle multiprocessors.
        let most = (self.multiprocessors / blocks).clamp(CHEAP_SPLITS, MAX_SPLITS);
        Division { block, splits: (self.wave(block) / blocks).clamp(1, most) }
    }

    /// With fewer blocks, the last wave would leave the card idle for too long.
    pub fn side_by_side(&self, rows: usize) -> Option<Division> {
        let block = Block::SIDE_BY_SIDE;
        let fills_card = rows.div_ceil(block.rows) * self.head_blocks >= 2 * self.wave(block);
        (fills_card && self.kinds.contains(&block)).then_some(Division { block, splits: 1 })
    }

    /// Of the blocks for one row, that whose waves are fullest.
    pub fn fullest(&self, rows: usize) -> Division {
        let percent_full = |division: &Division| {
            let blocks = rows * self.head_blocks * division.splits;
            100 * blocks / blocks.next_multiple_of(self.wave(division.block))
        };
        let divisions = self.kinds.iter().filter(|block| block.rows == 1).map(|&block| self.split(block, rows));
        divisions.max_by_key(percent_full).expect("the usual block serves every model")
    }
}

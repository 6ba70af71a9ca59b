//! The adapters of a matrix that is held unmerged; see lora.cuh.

use anyhow::Result;

use crate::backend::Lora;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};

/// The tensors of DeltaNet's first product.
pub(super) const MAX_ADAPTERS: usize = 4;
/// One mma's tile.
const TILE_RANKS: usize = 16;
const TILE_TOKENS: usize = 8;

kernels! {
    "lora_shrink.cu";
    lora_shrink(LoraShrinkParams {
        input: Buffer<Half>,
        factors: Buffer<Half>,
        shrunk: Buffer<Half>,
        adapter_ends: [u32; MAX_ADAPTERS],
        columns: usize,
        tokens: usize,
        scale: f32,
    });
}

/// What a product adds to its matrix's own. The default adds nothing.
#[derive(Clone, Copy, Default)]
pub struct LowRankTerm {
    pub(super) factors: Buffer<Half>,
    pub(super) adapter_ends: [u32; MAX_ADAPTERS],
    pub(super) shrunk: Buffer<Half>,
}

pub struct LoraShrink {
    kernel: Kernel<LoraShrinkParams>,
    lora: Lora,
}

impl LoraShrink {
    pub fn new(compiler: &Compiler, lora: Lora) -> Self {
        Self { kernel: compiler.kernel(&with_rank(Variant::new(512), lora.rank)), lora }
    }

    /// The halves that `run` writes for each token.
    pub fn width(rank: usize) -> usize {
        MAX_ADAPTERS * rank.next_multiple_of(TILE_RANKS)
    }

    /// `ends` has the row at which each adapter ends, and `input` is `[tokens, columns]`.
    pub fn run(
        &self,
        gpu: &Gpu,
        factors: Buffer<Half>,
        ends: &[usize],
        input: Buffer<Half>,
        columns: usize,
        room: Buffer<Half>,
    ) -> Result<LowRankTerm> {
        let (rank, tokens, mut adapter_ends) = (self.lora.rank, input.len() / columns, [0; MAX_ADAPTERS]);
        ends.iter().enumerate().for_each(|(adapter, &end)| adapter_ends[adapter] = end as u32);
        let factors = factors.first(rank * (ends.len() * columns + ends[ends.len() - 1]));
        let (shrunk, scale) = (room.first(tokens * Self::width(rank)), self.lora.scale());
        let grid = Grid::new([tokens.div_ceil(TILE_TOKENS), rank.div_ceil(TILE_RANKS), ends.len()]).dependent();
        let params = LoraShrinkParams { input, factors, shrunk, adapter_ends, columns, tokens, scale };
        self.kernel.launch(gpu, grid, params)?;
        Ok(LowRankTerm { factors, adapter_ends, shrunk })
    }
}

/// What lora.cuh needs to know.
pub(super) fn with_rank(variant: Variant, rank: usize) -> Variant {
    variant
        .define("RANK", rank)
        .define("PADDED_RANK", rank.next_multiple_of(TILE_RANKS))
        .define("MAX_ADAPTERS", MAX_ADAPTERS)
}

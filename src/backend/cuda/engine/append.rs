//! Adds given tokens to their sequences' caches. They all go through the layers at once.

use anyhow::Result;

use super::CudaEngine;
use super::layers::Attend;
use crate::backend::cuda::ops::{Attended, PagedLayer, PagedRows};
use crate::backend::cuda::tiles::Tiles;
use crate::backend::{Append, PAGE_TOKENS, Packed};

impl CudaEngine<'_> {
    /// With nothing cached, the tokens attend to each other, and need not read pages.
    pub(super) fn prefill(&self, appends: &[Append<'_>]) -> Result<()> {
        let (gpu, buffers) = (&self.context.gpu, &self.parts.buffers);
        let packed = Packed::of_prefixes(appends.iter().map(|append| append.tokens));
        let attended = Attended {
            rows: packed.rows(),
            query_tiles: gpu.upload(&Tiles::new(&packed.segments).queries, buffers.prefill.tiles)?,
            qkv: buffers.prefill.qkv,
            output: buffers.attended,
            lse: buffers.prefill.lse,
        };
        self.feed_given(appends, &|_| self.network.kernels.attention.forward(gpu, attended))
    }

    /// For at most a batch of sequences, whose page tables take the place of the decoding rows'.
    pub(super) fn paged_prefill(&self, appends: &[Append<'_>]) -> Result<()> {
        let (gpu, buffers) = (&self.context.gpu, &self.parts.buffers);
        let rows = PagedRows::upload(gpu, appends, buffers.prefill.paged_tiles, buffers.decode.tables)?;
        self.feed_given(appends, &|layer| {
            self.parts.paged_prefill.attend(gpu, buffers.prefill.qkv, rows, layer, buffers.attended)
        })
    }

    /// `attend` finds the rotated rows in `PrefillBuffers::qkv`, and their keys and values in the pages too.
    fn feed_given(&self, appends: &[Append<'_>], attend: Attend<'_>) -> Result<()> {
        let (mut tokens, mut positions, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        for &Append { cache, tokens: given } in appends {
            let slot =
                |own: usize| cache.own.pages[own / PAGE_TOKENS] * PAGE_TOKENS as u32 + (own % PAGE_TOKENS) as u32;
            tokens.extend_from_slice(given);
            positions.extend((cache.tokens() as u32..).take(given.len()));
            slots.extend((cache.own.tokens..).take(given.len()).map(slot));
        }
        let (gpu, buffers, room) = (&self.context.gpu, &self.parts.buffers, &self.parts.buffers.prefill);
        let (positions, slots) = (gpu.upload(&positions, room.positions)?, gpu.upload(&slots, room.slots)?);
        let attend = |layer: PagedLayer| {
            self.network.kernels.rope.forward(gpu, buffers.projected, positions, layer.rotation, room.qkv)?;
            self.parts.store_kv.run(gpu, room.qkv, slots, layer)?;
            attend(layer)
        };
        self.run_layers(gpu.upload(&tokens, room.tokens)?, &attend, &self.scan_given(appends)?)
    }
}

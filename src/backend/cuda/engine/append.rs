//! Adds given tokens to their sequences' caches.

use anyhow::Result;

use super::CudaEngine;
use crate::backend::cuda::ops::Attended;
use crate::backend::cuda::tiles::Tiles;
use crate::backend::{Append, PAGE_TOKENS, Packed, Row, Sampling};

impl CudaEngine<'_> {
    /// With nothing cached, all tokens go through the layers at once, and attend to each other by flash attention.
    pub(super) fn prefill(&self, appends: &[&Append<'_>]) -> Result<()> {
        if appends.is_empty() {
            return Ok(());
        }
        let (gpu, kernels, buffers) = (&self.context.gpu, &self.network.kernels, &self.parts.buffers);
        let packed = Packed::of_prefixes(appends.iter().map(|append| append.tokens));
        let slots = appends.iter().flat_map(|append| {
            let of_page = |page: &u32| page * PAGE_TOKENS as u32..(page + 1) * PAGE_TOKENS as u32;
            append.cache.own.pages.iter().flat_map(of_page).take(append.tokens.len())
        });
        let slots = gpu.upload(&slots.collect::<Vec<_>>(), buffers.prefill.slots)?;
        let positions = gpu.upload(&packed.positions, buffers.prefill.positions)?;
        let attended = Attended {
            rows: packed.rows(),
            query_tiles: gpu.upload(&Tiles::new(&packed.segments).queries, buffers.prefill.tiles)?,
            qkv: buffers.prefill.qkv,
            output: buffers.attended,
            lse: buffers.prefill.lse,
        };
        self.run_layers(gpu.upload(&packed.tokens, buffers.prefill.tokens)?, &|layer| {
            kernels.rope.forward(gpu, buffers.projected, positions, layer.rotation, attended.qkv)?;
            self.parts.paged.store_prefix(gpu, attended.qkv, slots, layer)?;
            kernels.attention.forward(gpu, attended)
        })
    }

    /// Only decode attention reads pages, so tokens that follow cached ones take a decode step each, with no head.
    pub(super) fn feed_one_by_one(&self, appends: &[&Append<'_>]) -> Result<()> {
        for appends in appends.chunks(self.parts.buffers.capacity.batch) {
            for step in 0..appends.iter().map(|append| append.tokens.len()).max().unwrap_or(0) {
                let rows = appends.iter().filter_map(|append| {
                    let token = *append.tokens.get(step)?;
                    Some(Row {
                        cache: append.cache.advanced(step),
                        token,
                        steps: 1,
                        sampling: Sampling::GREEDY,
                        seed: 0,
                        sampled: 0,
                    })
                });
                self.feed(self.upload_rows(&rows.collect::<Vec<_>>())?)?;
            }
        }
        Ok(())
    }
}

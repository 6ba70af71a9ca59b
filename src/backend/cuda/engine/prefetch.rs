//! Which KV pages each product fetches into L2, for the attention that follows it.

use super::CudaEngine;
use super::buffers::MixerCache;
use crate::backend::cuda::ops::Prefetch;
use crate::model::{Key, Param};

/// The products between one layer's attention and the next's, in order.
const PRODUCTS: [Param; 4] = [Param::AttentionOut, Param::GateUp, Param::Down, Param::Qkv];
/// With fewer, the products wait for their weights and attention for latency, so a prefetch only delays.
const LEAST_ROWS: usize = 16;

impl CudaEngine<'_> {
    /// Together they take the first pages of the batch's tables, whose rows attention starts with.
    pub(super) fn prefetch_during(&self, key: Key, rows: usize) -> Option<Prefetch> {
        if rows < LEAST_ROWS {
            return None;
        }
        let (buffers, l2_bytes) = (&self.parts.buffers, self.context.gpu.card.l2_bytes);
        let turn = PRODUCTS.iter().position(|&param| param == key.param)?;
        let layer = key.layer? + usize::from(key.param != Param::Qkv);
        let &MixerCache::Attention { pages, .. } = buffers.caches.get(layer)? else { return None };
        // Larger weights keep memory busy themselves, and would push the pages out again.
        let bytes = |param: Param| self.network.weights.matrix(param.of_layer(layer)).shape.bytes();
        if PRODUCTS.into_iter().map(bytes).sum::<usize>() > l2_bytes {
            return None;
        }
        let (page_bytes, tables) = (pages.len() / buffers.capacity.pages, buffers.decode.tables);
        let each = (l2_bytes / 3 / page_bytes).min(tables.len()) / PRODUCTS.len();
        Some(Prefetch { pages, page_bytes, numbers: tables.slice(turn * each, each) })
    }
}

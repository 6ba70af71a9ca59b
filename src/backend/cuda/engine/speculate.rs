//! Bursts with drafts. Each pass has a fixed number of slots, which the device deals out among the rows.

use anyhow::{Context, Result};

use super::CudaEngine;
use crate::backend::Row;
use crate::backend::cuda::network::Network;
use crate::backend::cuda::ops::{DecodeBatch, DraftBuffers, Drafter, Fed};
use crate::backend::draft::{Corpus, Counts, PassCost};

/// Fewer than a plain burst's, as each brings more tokens.
pub const DRAFT_PASSES: usize = 8;

/// Of a pass with nothing cached.
pub(super) fn products_cost(Network { config, weights, .. }: &Network) -> PassCost {
    let multiplied = weights.matrices.iter().filter(|(key, _)| key.layer.is_some() || **key == config.head());
    PassCost {
        layers: config.layers.len(),
        weights: multiplied.clone().map(|(_, matrix)| matrix.elements()).sum(),
        weight_bytes: multiplied.map(|(_, matrix)| matrix.shape.bytes()).sum(),
        kv_bytes: 0,
    }
}

impl CudaEngine<'_> {
    fn drafter(&self) -> Option<(&Drafter, DraftBuffers)> {
        self.parts.drafter.as_ref().zip(self.parts.buffers.decode.drafts)
    }

    /// The slots of this burst's passes, if drafts promise to pay. `batch` is on the device already.
    pub(super) fn plan_drafts(&mut self, rows: &[Row<'_>], batch: DecodeBatch) -> Result<Option<usize>> {
        if !self.budget.looks_for_drafts() {
            return Ok(None);
        }
        let gpu = &self.context.gpu;
        let Some((drafter, buffers)) = self.drafter() else { return Ok(None) };
        let Some(corpus) = Corpus::new(rows, buffers.corpus_capacity()) else { return Ok(None) };
        buffers.start_burst(gpu, &corpus)?;
        let mut recent = self.last_drafts;
        // After a plain burst, the drafts that the rows offer now must stand for those to come.
        if recent.row_passes == 0 {
            drafter.propose(gpu, batch.rows, buffers)?;
            for draft in drafter.read_drafts(gpu, rows.len(), buffers)?.iter().flatten() {
                recent.offered[draft.level] += 1;
            }
            recent.row_passes = rows.len();
        }
        self.budget.rest_if_hopeless(rows.len(), &recent);
        let cost = PassCost { kv_bytes: self.cached_bytes(rows), ..self.parts.products_cost };
        Ok(self.budget.slots(rows.len(), &recent, cost, buffers.slot_rows.len()))
    }

    /// What the mixers read in one pass.
    fn cached_bytes(&self, rows: &[Row<'_>]) -> usize {
        // A shared prompt comes from L2.
        const PREFIX_DISCOUNT: usize = 4;
        let buffers = &self.parts.buffers;
        let tokens: usize =
            rows.iter().map(|row| row.cache.own.tokens + row.cache.prefix.tokens / PREFIX_DISCOUNT).sum();
        let state_bytes = buffers.delta_net.as_ref().map_or(0, |buffers| buffers.pool.row_step_bytes());
        tokens * buffers.kv_token_bytes + rows.len() * state_bytes
    }

    pub(super) fn pass_with_drafts(&self, batch: DecodeBatch, slots: usize, truncates: bool) -> Result<()> {
        let (gpu, sample) = (&self.context.gpu, self.parts.buffers.decode.sample);
        let (drafter, buffers) = self.drafter().context("this engine does not draft")?;
        drafter.propose(gpu, batch.rows, buffers)?;
        drafter.allot(gpu, batch.rows, sample, buffers, slots)?;
        let batch_of_slots = DecodeBatch { fed: Fed::WithDrafts { spans: buffers.spans, slots }, ..batch };
        self.pass(batch_of_slots, buffers.slot_rows.first(slots), buffers.slots, truncates)?;
        drafter.accept(gpu, batch.rows, sample, buffers)
    }

    /// Returns the drafts that the burst accepted.
    pub(super) fn observe_drafts(&mut self, drafted: bool) -> Result<usize> {
        self.last_drafts = match self.parts.buffers.decode.drafts.filter(|_| drafted) {
            Some(buffers) => buffers.read_counts(&self.context.gpu)?,
            None => Counts::default(),
        };
        self.budget.observe(&self.last_drafts);
        Ok(self.last_drafts.accepted)
    }
}

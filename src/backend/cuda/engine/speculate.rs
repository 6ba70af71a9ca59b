//! Bursts with drafts. Each pass has a fixed number of slots, which the device deals out among the rows.

use anyhow::{Context, Result};

use super::CudaEngine;
use crate::backend::Row;
use crate::backend::cuda::ops::{DecodeBatch, DraftBuffers, Drafter, Fed};
use crate::backend::draft::{Corpus, Counts, PassCost};

/// Fewer than a plain burst's, as each brings more tokens.
pub const DRAFT_PASSES: usize = 8;

impl CudaEngine<'_> {
    fn drafter(&self) -> Result<(&Drafter, DraftBuffers)> {
        self.parts.drafter.as_ref().zip(self.parts.buffers.decode.drafts).context("this engine does not draft")
    }

    /// The slots of this burst's passes, if drafts promise to pay. `batch` is on the device already.
    pub(super) fn plan_drafts(&self, rows: &[Row<'_>], batch: DecodeBatch) -> Result<Option<usize>> {
        let gpu = &self.context.gpu;
        let Ok((drafter, buffers)) = self.drafter() else { return Ok(None) };
        let Some(corpus) = Corpus::new(rows, buffers.corpus_capacity()) else { return Ok(None) };
        buffers.start_burst(gpu, &corpus)?;
        let mut recent = self.last_drafts;
        // After a plain burst, the drafts that the rows offer now must stand for those to come.
        if recent.row_passes == 0 {
            drafter.propose(gpu, batch.rows, buffers)?;
            drafter
                .read_drafts(gpu, rows.len(), buffers)?
                .iter()
                .flatten()
                .for_each(|draft| recent.offered[draft.level] += 1);
            recent.row_passes = rows.len();
        }
        Ok(self.budget.slots(rows.len(), &recent, self.pass_cost(rows), buffers.slot_rows.len()))
    }

    fn pass_cost(&self, rows: &[Row<'_>]) -> PassCost {
        // A shared prompt comes from L2.
        const PREFIX_DISCOUNT: usize = 4;
        let config = &self.network.config;
        let matrices = self.network.weights.matrices.iter();
        let multiplied = matrices.filter(|(key, _)| key.layer.is_some() || **key == config.head());
        let tokens: usize =
            rows.iter().map(|row| row.cache.own.tokens + row.cache.prefix.tokens / PREFIX_DISCOUNT).sum();
        let state_bytes = self.parts.buffers.delta_net.as_ref().map_or(0, |buffers| buffers.pool.row_step_bytes());
        PassCost {
            layers: config.layers.len(),
            weights: multiplied.clone().map(|(_, matrix)| matrix.elements()).sum(),
            weight_bytes: multiplied.map(|(_, matrix)| matrix.shape.bytes()).sum(),
            kv_bytes: tokens * self.parts.buffers.kv_token_bytes + rows.len() * state_bytes,
        }
    }

    pub(super) fn pass_with_drafts(&self, batch: DecodeBatch, slots: usize, truncates: bool) -> Result<()> {
        let (gpu, sample, (drafter, buffers)) = (&self.context.gpu, self.parts.buffers.decode.sample, self.drafter()?);
        drafter.propose(gpu, batch.rows, buffers)?;
        drafter.allot(gpu, batch.rows, sample, buffers, slots)?;
        let batch_of_slots = DecodeBatch { fed: Fed::WithDrafts { spans: buffers.spans, slots }, ..batch };
        self.pass(batch_of_slots, buffers.slot_rows.first(slots), buffers.slots, truncates)?;
        drafter.accept(gpu, batch.rows, sample, buffers)
    }

    /// Returns the drafts that the burst accepted.
    pub(super) fn observe_drafts(&mut self, drafted: bool) -> Result<usize> {
        self.last_drafts = if drafted { self.drafter()?.1.read_counts(&self.context.gpu)? } else { Counts::default() };
        self.budget.observe(&self.last_drafts);
        Ok(self.last_drafts.accepted)
    }
}

//! A burst of decode steps. The sampler advances each row on the device, so a step needs nothing from the host.

use anyhow::Result;

use super::speculate::DRAFT_PASSES;
use super::{CudaEngine, GraphShape, bucket};
use crate::backend::cuda::ops::{DecodeBatch, DecodeRow, Fed, SampleBuffers};
use crate::backend::cuda::runtime::Buffer;
use crate::backend::{BURST_STEPS, Burst, Row};

impl CudaEngine<'_> {
    pub(super) fn burst(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
        let (gpu, sample) = (&self.context.gpu, self.parts.buffers.decode.sample);
        let batch = self.upload_rows(rows)?;
        self.name_slots(rows, batch)?;
        sample.start_burst(gpu, rows, stop_ids, self.network.config.multipliers.logits_divisor)?;
        let slots = self.plan_drafts(rows, batch)?;
        let shape = GraphShape {
            bucket: batch.rows.len(),
            // A pass with drafts forms no cascades.
            shares_prefixes: slots.is_none() && matches!(batch.fed, Fed::InCascades(_)),
            slots,
            truncates: rows.iter().any(|row| row.sampling.is_truncated()),
        };
        let most_steps = if shape.slots.is_some() { DRAFT_PASSES } else { BURST_STEPS };
        let steps = rows.iter().map(|row| row.steps.min(most_steps)).max().unwrap_or(0);
        let mut burst = Burst::default();
        if rows.len() <= self.parts.max_graph_batch {
            if !self.parts.graphs.contains_key(&shape) {
                let graph = gpu.capture(|| self.step(batch, shape))?;
                self.parts.graphs.insert(shape, graph);
            }
            (0..steps).try_for_each(|_| gpu.replay(&self.parts.graphs[&shape]))?;
            burst.graph_replays = steps;
        } else {
            (0..steps).try_for_each(|_| self.step(batch, shape))?;
            burst.eager_steps = steps;
        }
        burst.rows = sample.read_burst(gpu, rows.len())?;
        burst.accepted_drafts = self.observe_drafts(shape.slots.is_some())?;
        // Last, so that the card folds while the host plans the next burst.
        self.fold_states(rows.len(), batch)?;
        Ok(burst)
    }

    fn step(&self, batch: DecodeBatch, shape: GraphShape) -> Result<()> {
        match shape.slots {
            Some(slots) => self.pass_with_drafts(batch, slots, shape.truncates),
            None => self.pass(batch, batch.rows, self.parts.buffers.decode.sample, shape.truncates),
        }
    }

    /// Runs the model over `sample.tokens`, one for each of `samplers`, and samples the token after each.
    pub(super) fn pass(
        &self,
        batch: DecodeBatch,
        samplers: Buffer<DecodeRow>,
        sample: SampleBuffers,
        truncates: bool,
    ) -> Result<()> {
        let (gpu, parts, workspace) = (&self.context.gpu, &*self.parts, self.context.workspace);
        let attend = |layer| {
            parts.decode_attention.attend(gpu, parts.buffers.projected, batch, layer, parts.buffers.attended, workspace)
        };
        self.run_layers(sample.tokens.first(samplers.len()), &attend, &|layer| self.step_states(batch, layer))?;
        self.run_head(samplers.len())?;
        if truncates {
            parts.sample.truncate(gpu, parts.buffers.decode.logits, samplers, sample)?;
        }
        parts.sample.run(gpu, parts.buffers.decode.logits, samplers, sample)
    }

    /// Pads the batch to its bucket with rows that do not run.
    fn upload_rows(&self, rows: &[Row<'_>]) -> Result<DecodeBatch> {
        let (gpu, buffers, padded) = (&self.context.gpu, &self.parts.buffers.decode, bucket(rows.len()));
        let (mut states, mut tokens, mut tables) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            states.push(DecodeRow {
                prefix_tokens: row.cache.prefix.tokens as u32,
                own_tokens: row.cache.own.tokens as u32,
                steps_left: row.steps as u32,
                table: tables.len() as u32,
            });
            tokens.push(row.token);
            tables.extend_from_slice(row.cache.prefix.pages);
            tables.extend_from_slice(row.cache.own.pages);
        }
        states.resize(padded, DecodeRow::default());
        tokens.resize(padded, 0);
        gpu.upload(&tables, buffers.tables)?;
        gpu.upload(&tokens, buffers.sample.tokens)?;
        let cascades = match buffers.cascades.filter(|_| self.parts.decode_attention.suits_cascades(padded)) {
            Some(cascades) => {
                let prefixes: Vec<_> = rows.iter().map(|row| row.cache.prefix).collect();
                cascades.form(gpu, self.network.config.heads(), &prefixes, padded)?
            }
            None => None,
        };
        let fed = cascades.map_or(Fed::Alone, Fed::InCascades);
        Ok(DecodeBatch { rows: gpu.upload(&states, buffers.rows)?, tables: buffers.tables, fed })
    }
}

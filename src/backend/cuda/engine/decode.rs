//! A burst of decode steps. The sampler advances each row on the device, so a step needs nothing from the host.

use anyhow::Result;

use super::{CudaEngine, GraphShape, bucket};
use crate::backend::cuda::ops::{DecodeBatch, DecodeRow};
use crate::backend::{Burst, Row};

impl CudaEngine<'_> {
    pub(super) fn burst(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
        let (gpu, sample) = (&self.context.gpu, self.parts.buffers.decode.sample);
        let batch = self.upload_rows(rows)?;
        let logits_divisor = self.network.config.multipliers.logits_divisor;
        sample.start_burst(gpu, rows, stop_ids, logits_divisor)?;
        let steps = rows.iter().map(|row| row.steps).max().unwrap_or(0);
        let truncates = rows.iter().any(|row| row.sampling.is_truncated());
        let mut burst = Burst::default();
        if rows.len() <= self.parts.max_graph_batch {
            let shape = GraphShape { bucket: batch.rows.len(), shares_prefixes: batch.cascades.is_some(), truncates };
            if !self.parts.graphs.contains_key(&shape) {
                let graph = gpu.capture(|| self.step(batch, truncates))?;
                self.parts.graphs.insert(shape, graph);
            }
            (0..steps).try_for_each(|_| gpu.replay(&self.parts.graphs[&shape]))?;
            burst.graph_replays = steps;
        } else {
            (0..steps).try_for_each(|_| self.step(batch, truncates))?;
            burst.eager_steps = steps;
        }
        burst.rows = sample.read_burst(gpu, rows.len())?;
        Ok(burst)
    }

    fn step(&self, batch: DecodeBatch, truncates: bool) -> Result<()> {
        let (gpu, buffers) = (&self.context.gpu, &self.parts.buffers.decode);
        self.feed(batch)?;
        self.run_head(batch.rows.len())?;
        if truncates {
            self.parts.sample.truncate(gpu, buffers.logits, batch.rows, buffers.sample)?;
        }
        self.parts.sample.run(gpu, buffers.logits, batch.rows, buffers.sample)
    }

    /// Runs the layers over each row's newest token.
    fn feed(&self, batch: DecodeBatch) -> Result<()> {
        let (context, buffers) = (self.context, &self.parts.buffers);
        self.run_layers(buffers.decode.sample.tokens.first(batch.rows.len()), &|layer| {
            self.parts.decode_attention.attend(
                &context.gpu,
                buffers.projected,
                batch,
                layer,
                buffers.attended,
                context.workspace,
            )
        })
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
        gpu.upload(&tables, buffers.batch.tables)?;
        gpu.upload(&tokens, buffers.sample.tokens)?;
        let cascades = match buffers.batch.cascades.filter(|_| self.parts.decode_attention.suits_cascades(padded)) {
            Some(cascades) => {
                let prefixes: Vec<_> = rows.iter().map(|row| row.cache.prefix).collect();
                cascades.form(gpu, self.network.config.heads(), &prefixes, padded)?
            }
            None => None,
        };
        Ok(DecodeBatch { rows: gpu.upload(&states, buffers.batch.rows)?, cascades, ..buffers.batch })
    }
}

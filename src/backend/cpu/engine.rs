//! Prefill and decode.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::CpuBackend;
use super::graph::{Piece, with_values};
use super::network::{Layer, Rotary, sequence};
use super::plan::{DECODE_BATCH, PREFILL_TOKENS};
use super::softmax::Distribution;
use crate::backend::{Burst, Capacity, Engine, PAGE_TOKENS, Prefix, Row, Sampled, Sampling};
use crate::random;

impl Engine for CpuBackend {
    fn capacity(&self) -> Capacity {
        let prefill_tokens = self.setup.workload.longest_prompt.max(PREFILL_TOKENS);
        Capacity { pages: self.plan.kv_tokens / PAGE_TOKENS, batch: DECODE_BATCH, prefill_tokens }
    }

    fn prefill(&mut self, prefixes: &[Prefix<'_>]) -> Result<()> {
        let (mut tokens, mut pieces) = (Vec::new(), Vec::new());
        for prefix in prefixes {
            pieces.extend(sequence(0..0, tokens.len()..tokens.len() + prefix.tokens.len()));
            tokens.extend(prefix.tokens);
        }
        let pieces: Arc<[Piece]> = pieces.into();
        let places = || prefixes.iter().flat_map(|prefix| (0..prefix.tokens.len()).map(|index| (prefix.pages, index)));
        let rotary = Rotary::new(&self.setup.config, &places().map(|(_, index)| index).collect::<Vec<_>>())?;
        let mut stream = self.engine.embed(&tokens)?;
        for (number, layer) in self.engine.layers.iter().enumerate() {
            let qkv = layer.project(&stream, &rotary)?;
            for ((pages, index), row) in places().zip(self.encoded(layer, &qkv)?) {
                self.pages.store(number, pages, index, &row);
            }
            stream = layer.finish(&stream, &layer.attend(&qkv, &pieces)?)?.detach();
        }
        Ok(())
    }

    fn decode(&mut self, rows: &[Row<'_>], sampling: Sampling<'_>) -> Result<Burst> {
        let mut burst = Burst { rows: vec![Vec::new(); rows.len()], ..Burst::default() };
        // Each row that still runs, with its place in the burst. `token` and `generated` advance with every step.
        let mut live: Vec<_> = rows.iter().copied().enumerate().filter(|(_, row)| row.generated < row.limit).collect();
        while !live.is_empty() && burst.eager_steps < PAGE_TOKENS {
            let rows: Vec<Row<'_>> = live.iter().map(|&(_, row)| row).collect();
            let logits = self.next_logits(&rows)?;
            let sampled = with_values(&logits, |logits| {
                let each = logits.par_chunks(self.setup.config.vocab).zip(&rows);
                each.map(|(logits, row)| sample(logits, row, sampling.temperature)).collect::<Option<Vec<_>>>()
            })?;
            for ((place, row), sampled) in live.iter_mut().zip(sampled.context("the model's logits are not finite")?) {
                burst.rows[*place].push(sampled);
                (row.token, row.generated) = (sampled.token, row.generated + 1);
            }
            live.retain(|(_, row)| row.generated < row.limit && !sampling.stop_ids.contains(&row.token));
            burst.eager_steps += 1;
        }
        Ok(burst)
    }
}

impl CpuBackend {
    /// Feeds each row its token.
    fn next_logits(&mut self, rows: &[Row<'_>]) -> Result<Tensor> {
        let config = &self.setup.config;
        let positions: Vec<usize> = rows.iter().map(|row| row.prefix.tokens.len() + row.generated).collect();
        let rotary = Rotary::new(config, &positions)?;
        let mut stream = self.engine.embed(&rows.iter().map(|row| row.token).collect::<Vec<_>>())?;
        for (number, layer) in self.engine.layers.iter().enumerate() {
            let encoded = self.encoded(layer, &layer.project(&stream, &rotary)?)?;
            for (row, qkv) in rows.iter().zip(&encoded) {
                self.pages.store(number, row.pages, row.generated, qkv);
            }
            let mut attended = vec![0.0; rows.len() * config.q_width()];
            attended.par_chunks_mut(config.q_width()).zip(rows).zip(&encoded).for_each(|((output, row), qkv)| {
                self.pages.attend(number, row, row.generated + 1, qkv, output);
            });
            let attended = Tensor::from_vec(attended, (rows.len(), config.q_width()), &Device::Cpu)?;
            stream = layer.finish(&stream, &attended)?.detach();
        }
        Ok(self.engine.head.logits(&stream)?)
    }

    fn encoded(&self, layer: &Layer, qkv: &Tensor) -> Result<Vec<Vec<f32>>> {
        let qk_norm = layer.qk_norm.as_ref().map(|weights| weights.variable.to_vec1()).transpose()?;
        let mut rows = qkv.to_vec2()?;
        rows.iter_mut().for_each(|row| self.pages.encode(row, qk_norm.as_deref()));
        Ok(rows)
    }
}

fn sample(logits: &[f32], row: &Row<'_>, temperature: f32) -> Option<Sampled> {
    let greedy = temperature == 0.0;
    let distribution = Distribution::new(logits, if greedy { 1.0 } else { temperature });
    let unit = random::unit(random::draw(row.seed, row.generated as u64));
    let token = if greedy { distribution.likeliest() } else { distribution.sample(unit) }?;
    Some(Sampled { token, logprob: distribution.logprob(token) })
}

//! Appending and decoding, over paged keys and values, and slots of recurrent state.

use anyhow::{Context as _, Result};
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::attention::Attention;
use super::context::Context;
use super::graph::with_values;
use super::kv::Pages;
use super::network::{Mixer, Network};
use super::plan::{APPEND_TOKENS, DECODE_BATCH};
use super::slots::{Run, Slots};
use super::softmax::{Distribution, truncated};
use crate::backend::draft::{Corpus, LEVELS};
use crate::backend::{Append, Burst, Capacity, Engine, KvCache, MemoryPlan, PAGE_TOKENS, Packed, Row, Sampled, Setup};
use crate::random;

pub struct CpuEngine<'a> {
    network: &'a Network,
    capacity: Capacity,
    pages: Pages,
    slots: Slots,
    draft: usize,
}

impl<'a> CpuEngine<'a> {
    pub fn new(network: &'a Network, setup: &Setup, plan: MemoryPlan) -> Self {
        let append_tokens = setup.workload.longest_prompt.max(APPEND_TOKENS);
        let capacity = Capacity {
            pages: plan.kv_tokens / PAGE_TOKENS,
            slots: setup.config.delta_net().map(|_| plan.state_slots),
            batch: DECODE_BATCH,
            append_tokens,
            drafts: setup.draft > 0,
        };
        Self { network, capacity, pages: Pages::new(setup), slots: Slots::default(), draft: setup.draft }
    }

    /// Runs the layers over one token a row. Each row's keys and values go to the end of its cache, and `attend` gets
    /// the attention layer's number, its queries, keys and values, and those again as the cache encodes them.
    fn feed(
        &mut self,
        tokens: &[u32],
        runs: &[Run<'_>],
        attend: impl Fn(&Pages, usize, &Attention, &Tensor, &[Vec<f32>]) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let caches = caches_of_rows(runs);
        let positions: Vec<usize> = caches.iter().map(KvCache::tokens).collect();
        let mut stream = self.network.embed(tokens)?;
        let mut attention_layers = 0;
        for (index, layer) in self.network.layers.iter().enumerate() {
            let mixed = match &layer.mixer {
                Mixer::Attention(attention) => {
                    let (qkv, gate) = attention.project(&stream, &positions)?;
                    let qk_norm = attention.qk_norm.as_ref().map(|weights| weights.values()?.to_vec1()).transpose()?;
                    let mut encoded = qkv.to_vec2()?;
                    for (row, cache) in encoded.iter_mut().zip(&caches) {
                        self.pages.encode(row, qk_norm.as_deref());
                        self.pages.store(attention_layers, cache.own, row);
                    }
                    let attended = attend(&self.pages, attention_layers, attention, &qkv, &encoded)?;
                    attention_layers += 1;
                    attention.project_out(&attended, gate)?
                }
                Mixer::DeltaNet(delta_net) => {
                    let projected = delta_net.project(&stream)?;
                    delta_net.project_out(&self.slots.mix(index, &delta_net.recurrence()?, &projected, runs)?)?
                }
            };
            stream = layer.finish(&stream, &mixed)?.detach();
        }
        Ok(stream)
    }

    /// Each row attends to its cache, which by then holds the row itself.
    fn feed_paged(&mut self, tokens: &[u32], runs: &[Run<'_>]) -> Result<Tensor> {
        let caches = caches_of_rows(runs);
        self.feed(tokens, runs, |pages, layer, _, _, encoded| {
            let rows = caches.par_iter().zip(encoded);
            let attended: Vec<Vec<f32>> =
                rows.map(|(cache, qkv)| pages.attend(layer, cache.advanced(1), qkv)).collect();
            Tensor::new(attended, &Device::Cpu)
        })
    }

    /// The row, and then as it would be after each of its drafts.
    fn with_drafts<'r>(&self, row: Row<'r>, place: usize, corpus: Option<&Corpus>, batch: usize) -> Vec<Row<'r>> {
        // Only a few rows leave the cores waiting for memory. Beside more, a draft costs nearly what it could save.
        let least_level = if batch <= 8 { LEVELS / 4 } else { LEVELS * 3 / 4 };
        let drafts = corpus.map(|corpus| corpus.propose(place, self.draft.min(row.steps - 1))).unwrap_or_default();
        let mut fed = vec![row];
        for draft in drafts.iter().take_while(|draft| draft.level >= least_level) {
            fed.push(after(fed[fed.len() - 1], draft.token));
        }
        fed
    }

    /// Feeds the token of each row and of its drafts, and samples after each. `None` where the logits are not finite.
    fn pass(&mut self, fed: &[Vec<Row<'_>>]) -> Result<Vec<Option<Sampled>>> {
        let runs = fed.iter().map(|rows| Run { cache: rows[0].cache, rows: rows.len(), has_drafts: rows.len() > 1 });
        let rows = &fed.concat();
        let tokens: Vec<_> = rows.iter().map(|row| row.token).collect();
        let logits = self.network.head.logits(&self.feed_paged(&tokens, &runs.collect::<Vec<_>>())?)?;
        let vocab = logits.dim(1)?;
        Ok(with_values(&logits, |logits| {
            logits.par_chunks(vocab).zip(rows).map(|(logits, row)| sample(logits, row)).collect()
        })?)
    }
}

impl Engine for CpuEngine<'_> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn append(&mut self, appends: &[Append<'_>]) -> Result<()> {
        let packed = Packed::of_prefixes(appends.iter().map(|append| append.tokens));
        let runs = appends.iter().map(|&Append { cache, tokens }| Run { cache, rows: tokens.len(), has_drafts: false });
        let runs: Vec<_> = runs.collect();
        if appends.iter().any(|append| append.cache.tokens() > 0) {
            return self.feed_paged(&packed.tokens, &runs).map(drop);
        }
        // With nothing cached, the rows attend to each other by matrix products.
        let context = Context::new(&packed);
        self.feed(&packed.tokens, &runs, |_, _, attention, qkv, _| attention.attend(qkv, &context)).map(drop)
    }

    fn decode(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
        let mut burst = Burst { rows: vec![Vec::new(); rows.len()], ..Burst::default() };
        // Each row that still runs, as it is before the next step, with its place in the burst.
        let mut running: Vec<(usize, Row<'_>)> = rows.iter().copied().enumerate().collect();
        let mut corpus = Corpus::new(rows, usize::MAX);
        while !running.is_empty() {
            let fed: Vec<_> = running
                .iter()
                .map(|&(place, row)| self.with_drafts(row, place, corpus.as_ref(), running.len()))
                .collect();
            let mut samples = self.pass(&fed)?.into_iter();
            for ((place, row), fed) in running.iter_mut().zip(&fed) {
                let own: Vec<_> = samples.by_ref().take(fed.len()).collect();
                for (index, sampled) in own.into_iter().enumerate() {
                    let sampled = sampled.context("the model's logits are not finite")?;
                    burst.rows[*place].push(sampled);
                    if let Some(corpus) = &mut corpus {
                        corpus.add(*place, sampled.token);
                    }
                    *row = after(*row, sampled.token);
                    let next_draft_holds = fed.get(index + 1).is_some_and(|draft| draft.token == row.token);
                    if stop_ids.contains(&row.token) || !next_draft_holds {
                        break;
                    }
                    burst.accepted_drafts += 1;
                }
            }
            running.retain(|(_, row)| row.steps > 0 && !stop_ids.contains(&row.token));
            burst.eager_steps += 1;
        }
        Ok(burst)
    }
}

fn caches_of_rows<'a>(runs: &[Run<'a>]) -> Vec<KvCache<'a>> {
    runs.iter().flat_map(|run| (0..run.rows).map(|row| run.cache.advanced(row))).collect()
}

/// The row once it has sampled `token`.
fn after(row: Row<'_>, token: u32) -> Row<'_> {
    let forced = row.forced.get(1..).unwrap_or_default();
    Row { cache: row.cache.advanced(1), token, steps: row.steps - 1, sampled: row.sampled + 1, forced, ..row }
}

fn sample(logits: &[f32], row: &Row<'_>) -> Option<Sampled> {
    let sampling = row.sampling;
    let kept = sampling.is_truncated().then(|| truncated(logits, sampling));
    let distribution = Distribution::new(kept.as_deref().unwrap_or(logits), sampling.softmax_temperature());
    let unit = random::unit(random::draw(row.seed, row.sampled as u64));
    let token = if sampling.is_greedy() { distribution.likeliest() } else { distribution.sample(unit) }?;
    let token = row.forced.first().copied().unwrap_or(token);
    Some(Sampled { token, logprob: distribution.logprob(token) })
}

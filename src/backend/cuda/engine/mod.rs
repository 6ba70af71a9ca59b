//! The rollout engine: appending given tokens, and bursts of decode steps that stay on the device.

mod append;
mod buffers;
mod decode;
mod delta_net;
mod layers;
mod prefetch;
mod speculate;

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

pub use self::buffers::{EngineBuffers, bucket, capacity, pages_per_row};
use self::delta_net::DeltaNetKernels;
use super::Context;
use super::network::Network;
use super::ops::{DecodeAttention, Drafter, Embed, LoraShrink, Matmul, PagedPrefill, Sample, StoreKv};
use super::runtime::{Compiler, Graph};
use crate::backend::draft::{Budget, Counts, PassCost};
use crate::backend::{Append, Burst, Capacity, Engine, Row, Setup};
use crate::model::Key;

/// What the engine keeps from turn to turn.
pub struct EngineParts {
    buffers: EngineBuffers,
    embed: Embed,
    matmul: Matmul,
    /// For adapters that are not merged.
    lora_shrink: Option<LoraShrink>,
    store_kv: StoreKv,
    decode_attention: DecodeAttention,
    paged_prefill: PagedPrefill,
    delta_net: Option<DeltaNetKernels>,
    sample: Sample,
    drafter: Option<Drafter>,
    products_cost: PassCost,
    /// Larger batches decode eagerly.
    max_graph_batch: usize,
    /// One decode step for each shape met so far.
    graphs: HashMap<GraphShape, Graph>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GraphShape {
    bucket: usize,
    shares_prefixes: bool,
    /// With drafts.
    slots: Option<usize>,
    /// Some row has a top-k or a top-p.
    truncates: bool,
}

pub struct CudaEngine<'a> {
    context: &'a Context,
    network: &'a Network,
    parts: &'a mut EngineParts,
    /// These two start afresh each turn, so that a checkpoint need not hold them.
    budget: Budget,
    last_drafts: Counts,
}

impl EngineParts {
    pub fn new(compiler: &Rc<Compiler>, setup: &Setup, network: &Network, buffers: EngineBuffers) -> Self {
        let Network { config, weights, .. } = network;
        let longest_prefix = setup.workload.longest_prompt;
        let unmerged = setup.unmerged_lora();
        let parts = Self {
            embed: Embed::new(
                compiler,
                config.hidden,
                weights.matrix(Key::EMBEDDING).shape.format,
                config.multipliers.embedding,
                config.zero_centered_norms,
            ),
            store_kv: StoreKv::new(compiler, config.heads(), setup.kv),
            paged_prefill: PagedPrefill::new(compiler, config.heads(), setup.kv),
            decode_attention: DecodeAttention::new(
                compiler,
                config.heads(),
                config.norm_eps,
                setup.kv,
                longest_prefix,
                setup.draft,
            ),
            delta_net: DeltaNetKernels::new(compiler, setup),
            sample: Sample::new(compiler, config.vocab),
            matmul: Matmul::new(
                compiler,
                config.norm_eps,
                config.zero_centered_norms,
                config.multipliers.residual,
                unmerged.map_or(0, |lora| lora.rank),
            ),
            lora_shrink: unmerged.map(|lora| LoraShrink::new(compiler, lora)),
            drafter: (setup.draft > 0).then(|| Drafter::new(compiler, setup.draft)),
            products_cost: speculate::products_cost(network),
            max_graph_batch: setup.max_graph_batch,
            graphs: HashMap::new(),
            buffers,
        };
        // A rollout starts with its largest batches, so those compile first.
        let capacity = parts.buffers.capacity;
        for rows in (1..=capacity.append_tokens).rev().filter(|&rows| rows == bucket(rows)) {
            let is_run = |key: Key| key.layer.is_some() || key == config.head() && rows <= buffers::most_slots(setup);
            for (_, matrix) in weights.matrices.iter().filter(|(key, _)| is_run(**key)) {
                parts.matmul.prepare(matrix.shape, rows);
            }
        }
        parts
    }

    pub(super) fn take_turn<'a>(&'a mut self, context: &'a Context, network: &'a Network) -> CudaEngine<'a> {
        CudaEngine { context, network, parts: self, budget: Budget::default(), last_drafts: Counts::default() }
    }
}

impl Engine for CudaEngine<'_> {
    fn capacity(&self) -> Capacity {
        self.parts.buffers.capacity
    }

    fn append(&mut self, appends: &[Append<'_>]) -> Result<()> {
        let (fresh, continuing): (Vec<Append<'_>>, Vec<_>) =
            appends.iter().partition(|append| append.cache.tokens() == 0);
        if !fresh.is_empty() {
            self.prefill(&fresh)?;
        }
        continuing.chunks(self.capacity().batch).try_for_each(|appends| self.paged_prefill(appends))
    }

    fn decode(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
        self.burst(rows, stop_ids)
    }
}

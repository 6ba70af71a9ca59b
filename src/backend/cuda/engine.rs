//! The rollout engine: prefill, and bursts of decode steps that stay on the device.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::Resident;
use super::ops::{
    Attended, Attention, AttentionTile, DecodeAttention, DecodeBatch, DecodeRow, Embed, FoldedStream, Matmul, Output,
    PagedLayer, RmsNorm, Rope, Sample, SampleBuffers, Teams, layer_page_bytes, logits_stride,
};
use super::packing::Packed;
use super::places::Places;
use super::runtime::{Buffer, Carver, Compiler, Graph, Half, Operand, Product};
use crate::backend::{Burst, Capacity, PAGE_TOKENS, Prefix, Row, Sampling, Setup};
use crate::quant::Format;

/// Above this, cuBLASLt multiplies by a 16-bit head faster than our kernel does.
const LARGEST_OWN_HEAD_BATCH: usize = 128;

/// A batch is padded to one of these sizes, with graphs or without, so that both give the same bits.
pub fn bucket(rows: usize) -> usize {
    match rows {
        0..=16 => rows.next_power_of_two(),
        17..=64 => rows.next_multiple_of(8),
        65..=256 => rows.next_multiple_of(16),
        _ => rows.next_multiple_of(64),
    }
}

pub fn capacity(setup: &Setup, kv_tokens: usize) -> Capacity {
    let answers = setup.workload.prompts * setup.workload.answers_per_prompt;
    Capacity {
        pages: kv_tokens / PAGE_TOKENS,
        // Evaluation has more prompts than a small step, and past 1,024 rows a batch gains no speed.
        batch: bucket(answers.clamp(256, 1024)),
        prefill_tokens: setup.workload.longest_prompt.max(4096),
    }
}

/// The most pages that one answer reads.
pub fn pages_per_row(setup: &Setup) -> usize {
    setup.workload.longest_prompt.div_ceil(PAGE_TOKENS) + setup.workload.max_tokens.div_ceil(PAGE_TOKENS)
}

pub struct EngineBuffers {
    capacity: Capacity,
    /// Each layer's KV pages.
    pages: Vec<Buffer<u8>>,
    stream: FoldedStream,
    projected: Buffer<f32>,
    attended: Buffer<Half>,
    activated: Buffer<Half>,
    // Decode only.
    batch: DecodeBatch,
    logits: Buffer<f32>,
    sample: SampleBuffers,
    // Prefill only.
    tokens: Buffer<u32>,
    positions: Buffer<u32>,
    slots: Buffer<u32>,
    tiles: Buffer<AttentionTile>,
    prepared: Buffer<Half>,
    log_sums: Buffer<f32>,
}

impl EngineBuffers {
    pub fn carve(carver: &mut Carver, setup: &Setup, kv_tokens: usize) -> Self {
        let (config, capacity) = (&setup.config, capacity(setup, kv_tokens));
        let (batch, rows) = (capacity.batch, capacity.prefill_tokens.max(capacity.batch));
        Self {
            capacity,
            pages: (0..config.layers)
                .map(|_| carver.take(capacity.pages * layer_page_bytes(config, setup.kv)))
                .collect(),
            stream: FoldedStream::carve(carver, rows * config.hidden),
            projected: carver.take(rows * config.qkv_width()),
            attended: carver.take(rows * config.q_width()),
            activated: carver.take(rows * config.intermediate),
            batch: DecodeBatch {
                rows: carver.take(batch),
                tables: carver.take(batch * pages_per_row(setup)),
                teams: Teams::can_form(config, setup.workload.longest_prompt)
                    .then(|| Teams::carve(carver, config, batch)),
            },
            logits: carver.take(batch * logits_stride(config.vocab)),
            sample: SampleBuffers::carve(carver, batch, config.vocab),
            tokens: carver.take(rows),
            positions: carver.take(rows),
            slots: carver.take(rows),
            tiles: carver.take(rows),
            prepared: carver.take(rows * config.qkv_width()),
            log_sums: carver.take(rows * config.heads),
        }
    }
}

pub struct CudaEngine {
    buffers: EngineBuffers,
    embed: Embed,
    matmul: Matmul,
    norm: RmsNorm,
    rope: Rope,
    attention: Attention,
    paged: DecodeAttention,
    sample: Sample,
    /// One decode step for each bucket met so far, with teams or without.
    graphs: HashMap<(usize, bool), Graph>,
}

impl CudaEngine {
    pub fn new(compiler: &Rc<Compiler>, setup: &Setup, places: &Places, buffers: EngineBuffers) -> Self {
        let config = &setup.config;
        let engine = Self {
            embed: Embed::new(compiler, config.hidden, places.matrices[Places::EMBEDDING].shape.format),
            norm: RmsNorm::new(compiler, config),
            rope: Rope::new(compiler, config),
            attention: Attention::new(compiler, config),
            paged: DecodeAttention::new(compiler, config, setup.kv, setup.workload.longest_prompt),
            sample: Sample::new(compiler, config.vocab),
            matmul: Matmul::new(compiler, config.norm_eps),
            graphs: HashMap::new(),
            buffers,
        };
        let (layer, capacity) = (&places.layers[0], engine.buffers.capacity);
        for tokens in (1..=capacity.prefill_tokens).rev().filter(|&tokens| tokens == bucket(tokens)) {
            let head = (tokens <= capacity.batch).then_some(places.head);
            for matrix in [layer.qkv, layer.out, layer.gate_up, layer.down].into_iter().chain(head) {
                engine.matmul.prepare(places.matrices[matrix].shape, tokens);
            }
        }
        engine
    }

    pub fn capacity(&self) -> Capacity {
        self.buffers.capacity
    }

    /// Runs the model's layers. `attend` takes `projected` to `attended`.
    fn run_layers(
        &self,
        resident: &Resident,
        tokens: Buffer<u32>,
        attend: impl Fn(PagedLayer) -> Result<()>,
    ) -> Result<()> {
        let Resident { gpu, places, weights, spill, .. } = resident;
        let (buffers, view) = (&self.buffers, &weights.current);
        let multiply = |matrix: usize, output| {
            self.matmul.run(gpu, weights.engine[matrix], tokens.len(), buffers.stream, output, *spill)
        };
        let first_norm = view.vector(&places.layers[0].attention_norm);
        self.embed.run(gpu, weights.engine[Places::EMBEDDING], tokens, first_norm, buffers.stream)?;
        for (layer, &pages) in places.layers.iter().zip(&buffers.pages) {
            multiply(layer.qkv, Output::Accumulate(buffers.projected))?;
            attend(PagedLayer { pages, rotation: view.rotation(layer) })?;
            multiply(layer.out, Output::Residual { input: buffers.attended, next_norm: view.vector(&layer.mlp_norm) })?;
            multiply(layer.gate_up, Output::SwiGlu(buffers.activated))?;
            multiply(
                layer.down,
                Output::Residual { input: buffers.activated, next_norm: view.vector(&layer.next_norm) },
            )?;
        }
        Ok(())
    }

    pub fn prefill(&self, resident: &Resident, prefixes: &[Prefix<'_>]) -> Result<()> {
        let (gpu, buffers) = (&resident.gpu, &self.buffers);
        let packed = Packed::of_prefixes(prefixes.iter().map(|prefix| prefix.tokens));
        let slots = prefixes.iter().flat_map(|prefix| {
            (0..prefix.tokens.len())
                .map(|at| prefix.pages[at / PAGE_TOKENS] * PAGE_TOKENS as u32 + (at % PAGE_TOKENS) as u32)
        });
        let slots = gpu.upload(&slots.collect::<Vec<_>>(), buffers.slots)?;
        let positions = gpu.upload(&packed.positions, buffers.positions)?;
        let pass = Attended {
            rows: packed.tokens.len(),
            query_tiles: gpu.upload(&packed.query_tiles, buffers.tiles)?,
            qkv: buffers.prepared,
            output: buffers.attended,
            log_sums: buffers.log_sums,
        };
        self.run_layers(resident, gpu.upload(&packed.tokens, buffers.tokens)?, |layer| {
            self.rope.forward(gpu, buffers.projected, positions, layer.rotation, buffers.prepared)?;
            self.paged.store_prefix(gpu, buffers.prepared, slots, layer)?;
            self.attention.forward(gpu, pass)
        })
    }

    fn find_logits(&self, resident: &Resident, rows: usize) -> Result<()> {
        let Resident { gpu, places, weights, spill, blas, .. } = resident;
        let (EngineBuffers { stream, logits, .. }, head) = (&self.buffers, weights.engine[places.head]);
        if head.shape.format != Format::Native || rows <= LARGEST_OWN_HEAD_BATCH {
            return self.matmul.run(gpu, head, rows, *stream, Output::Accumulate(*logits), *spill);
        }
        let (vocab, hidden) = (head.shape.rows, head.shape.columns);
        self.norm.forward(
            gpu,
            stream.residual.first(rows * hidden),
            weights.current.vector(&places.final_norm),
            stream.weighted,
        )?;
        let head = Operand::new(head.bytes.cast(), vocab, hidden).transposed();
        let product = Product::of(Operand::new(stream.weighted, rows, hidden), head);
        blas.run(gpu, product, Operand::new(*logits, rows, logits_stride(vocab)).columns(0, vocab))
    }

    fn decode_step(&self, resident: &Resident, batch: DecodeBatch) -> Result<()> {
        let Resident { gpu, spill, .. } = resident;
        let (buffers, rows) = (&self.buffers, batch.rows.len());
        self.run_layers(resident, buffers.sample.tokens.first(rows), |layer| {
            self.paged.attend(gpu, buffers.projected, batch, layer, buffers.attended, *spill)
        })?;
        self.find_logits(resident, rows)?;
        self.sample.run(gpu, buffers.logits, batch.rows, buffers.sample)
    }

    fn upload_rows(&self, resident: &Resident, rows: &[Row<'_>], padded: usize) -> Result<DecodeBatch> {
        let (gpu, buffers) = (&resident.gpu, &self.buffers);
        let (mut states, mut tokens, mut seeds) =
            (vec![DecodeRow::default(); padded], vec![0; padded], vec![0; padded]);
        let mut tables = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            states[index] = DecodeRow {
                prefix_tokens: row.prefix.tokens.len() as u32,
                generated: row.generated as u32,
                limit: row.limit as u32,
                table: tables.len() as u32,
            };
            (tokens[index], seeds[index]) = (row.token, row.seed);
            tables.extend_from_slice(row.prefix.pages);
            tables.extend_from_slice(row.pages);
        }
        gpu.upload(&tables, buffers.batch.tables)?;
        gpu.upload(&tokens, buffers.sample.tokens)?;
        gpu.upload(&seeds, buffers.sample.seeds)?;
        let teams = match buffers.batch.teams.filter(|_| self.paged.suits_teams(padded)) {
            Some(teams) => {
                let prefixes: Vec<_> = rows.iter().map(|row| row.prefix).collect();
                teams.form(gpu, &resident.setup.config, &prefixes, padded)?
            }
            None => None,
        };
        Ok(DecodeBatch { rows: gpu.upload(&states, buffers.batch.rows)?, teams, ..buffers.batch })
    }

    pub fn decode(&mut self, resident: &Resident, rows: &[Row<'_>], sampling: Sampling<'_>) -> Result<Burst> {
        let (gpu, padded) = (&resident.gpu, bucket(rows.len()));
        let steps = rows.iter().map(|row| row.limit - row.generated).max().unwrap_or(0).min(PAGE_TOKENS);
        let batch = self.upload_rows(resident, rows, padded)?;
        self.buffers.sample.set(gpu, sampling)?;
        let (replayed, shape) = (rows.len() <= resident.setup.max_graph_batch, (padded, batch.teams.is_some()));
        if replayed && !self.graphs.contains_key(&shape) {
            self.graphs.insert(shape, gpu.capture(|| self.decode_step(resident, batch))?);
        }
        for _ in 0..steps {
            if replayed { gpu.replay(&self.graphs[&shape]) } else { self.decode_step(resident, batch) }?;
        }
        let states = gpu.download(self.buffers.batch.rows.first(rows.len()))?;
        let counts = states.iter().zip(rows).map(|(state, row)| state.generated as usize - row.generated);
        let (graph_replays, eager_steps) = if replayed { (steps, 0) } else { (0, steps) };
        Ok(Burst { rows: self.buffers.sample.read(gpu, counts)?, graph_replays, eager_steps })
    }
}

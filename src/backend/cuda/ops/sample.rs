use anyhow::{Result, ensure};

use super::{DecodeRow, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Carver, Compiler, Gpu, Grid, Kernel, Variant, device_struct, kernels};
use crate::backend::{MOST_ROW_STEPS, Row, Sampled};

kernels! {
    "sample.cu";
    softmax_chunks(SoftmaxChunksParams {
        logits: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        states: Buffer<SampleRow>,
        chunks: Buffer<ChunkSoftmax>,
    });
    pick_tokens(PickTokensParams {
        logits: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        stops: Buffer<StopIds>,
        chunks: Buffer<ChunkSoftmax>,
        forced: Buffer<u32>,
        states: Buffer<SampleRow>,
        tokens: Buffer<u32>,
        sampled: Buffer<SampledToken>,
    });
}

kernels! {
    "top_k_top_p.cu";
    top_k_top_p(TopKTopPParams { logits: Buffer<f32>, rows: Buffer<DecodeRow>, states: Buffer<SampleRow> });
}

const THREADS: usize = 256;
const PER_THREAD: usize = 16;
/// The logits that one block takes.
const CHUNK: usize = PER_THREAD * THREADS;
const MAX_STOP_IDS: usize = 64;

device_struct! {
    pub(super) struct StopIds {
        count: u32,
        ids: [u32; MAX_STOP_IDS],
    }
}

device_struct! {
    pub(super) struct SampleRow {
        seed: u64,
        first_draw: u32,
        produced: u32,
        temperature: f32,
        greedy: u32,
        top_k: u32,
        top_p: f32,
    }
}

device_struct! {
    pub(super) struct ChunkSoftmax {
        max_logit: f32,
        sum: f32,
    }
}

device_struct! {
    pub(super) struct SampledToken {
        token: u32,
        logprob: f32,
    }
}

#[derive(Clone, Copy)]
pub struct SampleBuffers {
    /// `[rows]`: the token that each feeds next.
    pub tokens: Buffer<u32>,
    /// `[rows]`
    pub(super) states: Buffer<SampleRow>,
    pub(super) stops: Buffer<StopIds>,
    /// `[rows, chunks]`
    pub(super) chunks: Buffer<ChunkSoftmax>,
    /// `[rows, MOST_ROW_STEPS]` each.
    pub(super) forced: Buffer<u32>,
    pub(super) sampled: Buffer<SampledToken>,
}

impl SampleBuffers {
    pub fn carve(carver: &mut Carver, rows: usize, vocab: usize) -> Self {
        Self {
            tokens: carver.take(rows),
            states: carver.take(rows),
            stops: carver.take(1),
            chunks: carver.take(rows * vocab.div_ceil(CHUNK)),
            forced: carver.take(rows * MOST_ROW_STEPS),
            sampled: carver.take(rows * MOST_ROW_STEPS),
        }
    }

    pub fn start_burst(&self, gpu: &Gpu, rows: &[Row<'_>], stop_ids: &[u32], logits_divisor: f32) -> Result<()> {
        let count = stop_ids.len();
        ensure!(count <= MAX_STOP_IDS, "the model has {count} stop tokens; the GPU engine takes {MAX_STOP_IDS}");
        let state = |&Row { seed, sampled, sampling, .. }: &Row<'_>| SampleRow {
            seed,
            first_draw: sampled as u32,
            produced: 0,
            temperature: sampling.softmax_temperature() * logits_divisor,
            greedy: sampling.is_greedy().into(),
            top_k: sampling.top_k.filter(|_| sampling.is_truncated()).map_or(0, |k| k.min(i32::MAX as usize) as u32),
            top_p: sampling.top_p.filter(|_| sampling.is_truncated()).unwrap_or(1.0),
        };
        gpu.upload(&rows.iter().map(state).collect::<Vec<_>>(), self.states)?;
        let mut forced = vec![u32::MAX; rows.len() * MOST_ROW_STEPS];
        for (row, to) in rows.iter().zip(forced.chunks_mut(MOST_ROW_STEPS)) {
            to.iter_mut().zip(row.forced).for_each(|(to, &token)| *to = token);
        }
        gpu.upload(&forced, self.forced)?;
        let mut stops = StopIds { count: count as u32, ids: [0; MAX_STOP_IDS] };
        stops.ids[..count].copy_from_slice(stop_ids);
        gpu.upload(&[stops], self.stops).map(drop)
    }

    /// What the first `rows` rows have sampled since `start_burst`. A row whose logits held a NaN has a NaN log-prob.
    pub fn read_burst(&self, gpu: &Gpu, rows: usize) -> Result<Vec<Vec<Sampled>>> {
        let states = gpu.download(self.states.first(rows))?;
        let bursts = gpu.download(self.sampled.first(rows * MOST_ROW_STEPS))?;
        let sampled = |&SampledToken { token, logprob }: &SampledToken| Sampled { token, logprob };
        let each_row =
            bursts.chunks(MOST_ROW_STEPS).zip(states).map(|(burst, state)| &burst[..state.produced as usize]);
        Ok(each_row.map(|burst| burst.iter().map(sampled).collect()).collect())
    }
}

pub struct Sample {
    top_k_top_p: Kernel<TopKTopPParams>,
    softmax_chunks: Kernel<SoftmaxChunksParams>,
    pick_tokens: Kernel<PickTokensParams>,
    vocab: usize,
}

impl Sample {
    pub fn new(compiler: &Compiler, vocab: usize) -> Self {
        let over_logits =
            |threads| Variant::new(threads).define("VOCAB", vocab).define("LOGITS_STRIDE", logits_stride(vocab));
        let variant = over_logits(THREADS)
            .define("PER_THREAD", PER_THREAD)
            .define("MAX_STOP_IDS", MAX_STOP_IDS)
            .define("BURST", MOST_ROW_STEPS);
        Self {
            softmax_chunks: compiler.kernel(&variant),
            pick_tokens: compiler.kernel(&variant),
            top_k_top_p: compiler.kernel(&over_logits(1024)),
            vocab,
        }
    }

    /// Masks the logits that a row's top-k and top-p leave out.
    pub fn truncate(
        &self,
        gpu: &Gpu,
        logits: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        buffers: SampleBuffers,
    ) -> Result<()> {
        let logits = logits.first(rows.len() * logits_stride(self.vocab));
        let params = TopKTopPParams { logits, rows, states: buffers.states };
        self.top_k_top_p.launch(gpu, Grid::line(rows.len()).dependent(), params)
    }

    /// Gives each running row its next token.
    pub fn run(&self, gpu: &Gpu, logits: Buffer<f32>, rows: Buffer<DecodeRow>, buffers: SampleBuffers) -> Result<()> {
        let (count, chunks_per_row) = (rows.len(), self.vocab.div_ceil(CHUNK));
        let logits = logits.first(count * logits_stride(self.vocab));
        let SampleBuffers { tokens, states, stops, chunks, forced, sampled } = buffers;
        let chunks = chunks.first(count * chunks_per_row);
        let params = SoftmaxChunksParams { logits, rows, states, chunks };
        self.softmax_chunks.launch(gpu, Grid::new([chunks_per_row, count, 1]).dependent(), params)?;
        let params = PickTokensParams { logits, rows, stops, chunks, forced, states, tokens, sampled };
        self.pick_tokens.launch(gpu, Grid::line(count).dependent(), params)
    }
}

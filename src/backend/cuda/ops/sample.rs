use anyhow::{Result, ensure};

use super::{DecodeRow, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Carver, Compiler, Gpu, Grid, Kernel, Variant, device_struct, kernels};
use crate::backend::{BURST_STEPS, Sampled, Sampling};

kernels! {
    "sample.cu";
    softmax_chunks(SoftmaxChunksParams {
        logits: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        settings: Buffer<SampleSettings>,
        chunks: Buffer<ChunkSoftmax>,
    });
    pick_tokens(PickTokensParams {
        logits: Buffer<f32>,
        rows: Buffer<DecodeRow>,
        settings: Buffer<SampleSettings>,
        chunks: Buffer<ChunkSoftmax>,
        states: Buffer<SampleRow>,
        tokens: Buffer<u32>,
        sampled: Buffer<SampledToken>,
    });
}

const THREADS: usize = 256;
const PER_THREAD: usize = 16;
/// The logits that one block takes.
const CHUNK: usize = PER_THREAD * THREADS;
const MAX_STOP_IDS: usize = 64;

device_struct! {
    struct SampleSettings {
        temperature: f32,
        greedy: u32,
        stop_count: u32,
        stop_ids: [u32; MAX_STOP_IDS],
    }
}

device_struct! {
    struct SampleRow {
        seed: u64,
        first_draw: u32,
        produced: u32,
    }
}

device_struct! {
    struct ChunkSoftmax {
        max_logit: f32,
        sum: f32,
    }
}

device_struct! {
    struct SampledToken {
        token: u32,
        logprob: f32,
    }
}

#[derive(Clone, Copy)]
pub struct SampleBuffers {
    /// `[rows]`: the token that each feeds next.
    pub tokens: Buffer<u32>,
    /// `[rows]`
    states: Buffer<SampleRow>,
    settings: Buffer<SampleSettings>,
    /// `[rows, chunks]`
    chunks: Buffer<ChunkSoftmax>,
    /// `[rows, BURST_STEPS]`
    sampled: Buffer<SampledToken>,
}

impl SampleBuffers {
    pub fn carve(carver: &mut Carver, rows: usize, vocab: usize) -> Self {
        Self {
            tokens: carver.take(rows),
            states: carver.take(rows),
            settings: carver.take(1),
            chunks: carver.take(rows * vocab.div_ceil(CHUNK)),
            sampled: carver.take(rows * BURST_STEPS),
        }
    }

    /// `rows` has each row's seed, and how many tokens it has sampled before.
    pub fn start_burst(
        &self,
        gpu: &Gpu,
        rows: impl Iterator<Item = (u64, usize)>,
        sampling: Sampling<'_>,
        logits_divisor: f32,
    ) -> Result<()> {
        let stops = sampling.stop_ids.len();
        ensure!(stops <= MAX_STOP_IDS, "the model has {stops} stop tokens; the GPU engine takes {MAX_STOP_IDS}");
        let states = rows.map(|(seed, sampled)| SampleRow { seed, first_draw: sampled as u32, produced: 0 });
        gpu.upload(&states.collect::<Vec<_>>(), self.states)?;
        let mut settings = SampleSettings {
            temperature: sampling.softmax_temperature() * logits_divisor,
            greedy: sampling.is_greedy().into(),
            stop_count: stops as u32,
            stop_ids: [0; MAX_STOP_IDS],
        };
        settings.stop_ids[..stops].copy_from_slice(sampling.stop_ids);
        gpu.upload(&[settings], self.settings).map(drop)
    }

    /// What the first `rows` rows have sampled since `start_burst`. A row whose logits held a NaN has a NaN log-prob.
    pub fn read_burst(&self, gpu: &Gpu, rows: usize) -> Result<Vec<Vec<Sampled>>> {
        let states = gpu.download(self.states.first(rows))?;
        let bursts = gpu.download(self.sampled.first(rows * BURST_STEPS))?;
        let sampled = |&SampledToken { token, logprob }: &SampledToken| Sampled { token, logprob };
        let each_row = bursts.chunks(BURST_STEPS).zip(states).map(|(burst, state)| &burst[..state.produced as usize]);
        Ok(each_row.map(|burst| burst.iter().map(sampled).collect()).collect())
    }
}

pub struct Sample {
    softmax_chunks: Kernel<SoftmaxChunksParams>,
    pick_tokens: Kernel<PickTokensParams>,
    vocab: usize,
}

impl Sample {
    pub fn new(compiler: &Compiler, vocab: usize) -> Self {
        let variant = Variant::new(THREADS)
            .define("PER_THREAD", PER_THREAD)
            .define("VOCAB", vocab)
            .define("LOGITS_STRIDE", logits_stride(vocab))
            .define("MAX_STOP_IDS", MAX_STOP_IDS)
            .define("BURST", BURST_STEPS);
        Self { softmax_chunks: compiler.kernel(&variant), pick_tokens: compiler.kernel(&variant), vocab }
    }

    /// Gives each running row its next token.
    pub fn run(&self, gpu: &Gpu, logits: Buffer<f32>, rows: Buffer<DecodeRow>, buffers: SampleBuffers) -> Result<()> {
        let (count, chunks_per_row) = (rows.len(), self.vocab.div_ceil(CHUNK));
        let logits = logits.first(count * logits_stride(self.vocab));
        let SampleBuffers { tokens, states, settings, chunks, sampled } = buffers;
        let chunks = chunks.first(count * chunks_per_row);
        let params = SoftmaxChunksParams { logits, rows, settings, chunks };
        self.softmax_chunks.launch(gpu, Grid::new([chunks_per_row, count, 1]).dependent(), params)?;
        let params = PickTokensParams { logits, rows, settings, chunks, states, tokens, sampled };
        self.pick_tokens.launch(gpu, Grid::line(count).dependent(), params)
    }
}

use anyhow::{Result, ensure};

use super::{DecodeRow, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Carver, Compiler, Gpu, Grid, Kernel, Source, arguments};
use crate::backend::{PAGE_TOKENS, Sampled, Sampling};

const THREADS: usize = 256;
/// Logits that one block weighs.
const CHUNK: usize = 16 * THREADS;
const MAX_STOP_IDS: usize = 62;

#[derive(Clone, Copy)]
pub struct SampleBuffers {
    /// The token that each row feeds next.
    pub tokens: Buffer<u32>,
    pub seeds: Buffer<u64>,
    /// Mirrors `Settings` in sample.cu.
    settings: Buffer<u32>,
    chunks: Buffer<[f32; 2]>,
    /// Each row's burst, as tokens with the bits of their log-probs.
    sampled: Buffer<[[u32; 2]; PAGE_TOKENS]>,
}

impl SampleBuffers {
    pub fn carve(carver: &mut Carver, rows: usize, vocab: usize) -> Self {
        Self {
            tokens: carver.take(rows),
            seeds: carver.take(rows),
            settings: carver.take(2 + MAX_STOP_IDS),
            chunks: carver.take(rows * vocab.div_ceil(CHUNK)),
            sampled: carver.take(rows),
        }
    }

    pub fn set(&self, gpu: &Gpu, sampling: Sampling<'_>) -> Result<()> {
        let stops = sampling.stop_ids;
        ensure!(
            stops.len() <= MAX_STOP_IDS,
            "the model has {} stop tokens; the GPU engine takes {MAX_STOP_IDS}",
            stops.len()
        );
        gpu.upload(&[&[sampling.temperature.to_bits(), stops.len() as u32], stops].concat(), self.settings).map(drop)
    }

    /// Each row's newest burst, given how many tokens that has.
    pub fn read(&self, gpu: &Gpu, counts: impl ExactSizeIterator<Item = usize>) -> Result<Vec<Vec<Sampled>>> {
        let bursts = gpu.download(self.sampled.first(counts.len()))?;
        let sampled = |&[token, logprob]: &[u32; 2]| Sampled { token, logprob: f32::from_bits(logprob) };
        Ok(bursts.iter().zip(counts).map(|(burst, count)| burst[..count].iter().map(sampled).collect()).collect())
    }
}

pub struct Sample {
    weigh: Kernel,
    pick: Kernel,
    vocab: usize,
}

impl Sample {
    pub fn new(compiler: &Compiler, vocab: usize) -> Self {
        let source = Source::new("sample.cu", THREADS).define("VOCAB", vocab);
        Self { weigh: compiler.kernel(&source, "weigh_chunks"), pick: compiler.kernel(&source, "pick_tokens"), vocab }
    }

    /// Gives each running row its next token.
    pub fn run(&self, gpu: &Gpu, logits: Buffer<f32>, rows: Buffer<DecodeRow>, buffers: SampleBuffers) -> Result<()> {
        let (count, chunks_per_row) = (rows.len(), self.vocab.div_ceil(CHUNK));
        let logits = logits.first(count * logits_stride(self.vocab));
        let SampleBuffers { tokens, seeds, settings, chunks, sampled } = buffers;
        let chunks = chunks.first(count * chunks_per_row);
        self.weigh.launch(
            gpu,
            Grid::new([chunks_per_row, count, 1]).early(),
            arguments![logits, rows, settings, chunks],
        )?;
        self.pick.launch(
            gpu,
            Grid::line(count).early(),
            arguments![logits, rows, settings, chunks, seeds, tokens, sampled],
        )
    }
}

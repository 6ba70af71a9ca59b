use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::{DecodeRow, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Carver, Compiler, Gpu, Grid, Kernel, Source, arguments};
use crate::backend::{BURST_STEPS, Sampled, Sampling};

const THREADS: usize = 256;
/// Logits that one block weighs.
const CHUNK: usize = 16 * THREADS;
const MAX_STOP_IDS: usize = 62;

/// Mirrors `SampleRow` in sample.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SampleRow {
    seed: u64,
    first_draw: u32,
    produced: u32,
}

#[derive(Clone, Copy)]
pub struct SampleBuffers {
    /// The token that each row feeds next.
    pub tokens: Buffer<u32>,
    states: Buffer<SampleRow>,
    /// Mirrors `Settings` in sample.cu.
    settings: Buffer<u32>,
    chunks: Buffer<[f32; 2]>,
    /// Each row's burst, as tokens with the bits of their log-probs.
    sampled: Buffer<[[u32; 2]; BURST_STEPS]>,
}

impl SampleBuffers {
    pub fn carve(carver: &mut Carver, rows: usize, vocab: usize) -> Self {
        Self {
            tokens: carver.take(rows),
            states: carver.take(rows),
            settings: carver.take(3 + MAX_STOP_IDS),
            chunks: carver.take(rows * vocab.div_ceil(CHUNK)),
            sampled: carver.take(rows),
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
        let stops = sampling.stop_ids;
        ensure!(
            stops.len() <= MAX_STOP_IDS,
            "the model has {} stop tokens; the GPU engine takes {MAX_STOP_IDS}",
            stops.len()
        );
        let states = rows.map(|(seed, sampled)| SampleRow { seed, first_draw: sampled as u32, produced: 0 });
        gpu.upload(&states.collect::<Vec<_>>(), self.states)?;
        let temperature = sampling.softmax_temperature() * logits_divisor;
        let settings = [temperature.to_bits(), sampling.is_greedy().into(), stops.len() as u32];
        gpu.upload(&[&settings, stops].concat(), self.settings).map(drop)
    }

    /// What the first `rows` rows have sampled since `start_burst`.
    pub fn read_burst(&self, gpu: &Gpu, rows: usize) -> Result<Vec<Vec<Sampled>>> {
        let (states, bursts) = (gpu.download(self.states.first(rows))?, gpu.download(self.sampled.first(rows))?);
        let sampled = |&[token, logprob]: &[u32; 2]| Sampled { token, logprob: f32::from_bits(logprob) };
        let each_row = bursts.iter().zip(states).map(|(burst, state)| &burst[..state.produced as usize]);
        Ok(each_row.map(|burst| burst.iter().map(sampled).collect()).collect())
    }
}

pub struct Sample {
    weigh: Kernel,
    pick: Kernel,
    vocab: usize,
}

impl Sample {
    pub fn new(compiler: &Compiler, vocab: usize) -> Self {
        let source = Source::new("sample.cu", THREADS).define("VOCAB", vocab).define("BURST", BURST_STEPS);
        Self { weigh: compiler.kernel(&source, "weigh_chunks"), pick: compiler.kernel(&source, "pick_tokens"), vocab }
    }

    /// Gives each running row its next token.
    pub fn run(&self, gpu: &Gpu, logits: Buffer<f32>, rows: Buffer<DecodeRow>, buffers: SampleBuffers) -> Result<()> {
        let (count, chunks_per_row) = (rows.len(), self.vocab.div_ceil(CHUNK));
        let logits = logits.first(count * logits_stride(self.vocab));
        let SampleBuffers { tokens, states, settings, chunks, sampled } = buffers;
        let chunks = chunks.first(count * chunks_per_row);
        self.weigh.launch(
            gpu,
            Grid::new([chunks_per_row, count, 1]).early(),
            arguments![logits, rows, settings, chunks],
        )?;
        self.pick.launch(
            gpu,
            Grid::line(count).early(),
            arguments![logits, rows, settings, chunks, states, tokens, sampled],
        )
    }
}

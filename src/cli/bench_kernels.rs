//! `grpo bench-kernels`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use crate::backend::cuda::{Cuda, KernelBench};
use crate::backend::{Device, KvFormat};
use crate::console;
use crate::model::{Config, DeltaNetSpec};
use crate::quant::Format;

/// Time the GPU's matrix products and mixers at a model's shapes
#[derive(Args)]
#[command(after_help = "Example:\n  grpo bench-kernels --config bench/qwen3-0.6b.json --batches 1,64,256")]
pub struct BenchKernels {
    /// A model's config.json
    #[arg(long)]
    config: PathBuf,
    /// Batch sizes, in tokens
    #[arg(long, value_delimiter = ',', default_value = "1,8,16,32,64,128,256", value_parser = clap::value_parser!(u16).range(1..=1024))]
    batches: Vec<u16>,
}

impl BenchKernels {
    pub fn run(self) -> Result<()> {
        let config = Config::read(&self.config)?;
        let cuda = Cuda::find(0)?.context("there is no NVIDIA GPU to time")?;
        let batches: Vec<usize> = self.batches.into_iter().map(usize::from).collect();
        let bench = KernelBench::new(&cuda, &config)?;
        console::result(cuda.name())?;
        time_products(&bench, &batches)?;
        time_attention(&bench, &batches)?;
        if let Some(spec) = config.delta_net() {
            time_delta_net(&bench, spec, &batches)?;
        }
        Ok(())
    }
}

fn time_products(bench: &KernelBench, batches: &[usize]) -> Result<()> {
    console::result("\nproducts weights  batch       ms     GB/s  cuBLASLt ms  speed-up")?;
    for format in [Format::Native].into_iter().chain(Format::QUANTIZED) {
        let weights = format.to_string();
        for timing in bench.products(format, batches)? {
            let (ms, library_ms) = (1e3 * timing.seconds, 1e3 * timing.library_seconds);
            let rate = timing.bytes as f64 / timing.seconds / 1e9;
            let speed_up = library_ms / ms;
            console::result(format!(
                "{:8} {weights:7} {:6} {ms:8.3} {rate:8.0} {library_ms:12.3} {speed_up:9.2}",
                timing.what, timing.batch
            ))?;
        }
    }
    Ok(())
}

fn time_attention(bench: &KernelBench, batches: &[usize]) -> Result<()> {
    console::result("\ndecode attention, one layer, 96 prompt and 512 answer tokens\nkv      batch       us     GB/s")?;
    for (name, kv) in [("native", KvFormat::Native), ("int8", KvFormat::Int8)] {
        for (batch, (seconds, bytes)) in batches.iter().zip(bench.decode_attention(kv, batches)?) {
            let rate = bytes as f64 / seconds / 1e9;
            console::result(format!("{name:6} {batch:6} {:8.1} {rate:8.0}", 1e6 * seconds))?;
        }
    }
    let [forward, backward] = bench.attention(32, 704)?.map(|seconds| 1e3 * seconds);
    console::result(format!("\ncausal attention, 32 x 704 tokens: forward {forward:.3} ms, backward {backward:.3} ms"))
}

fn time_delta_net(bench: &KernelBench, spec: DeltaNetSpec, batches: &[usize]) -> Result<()> {
    console::result("\nDeltaNet decoding, one layer\n batch  step us     GB/s  with 3 drafts us  fold us")?;
    for &batch in batches {
        let timing = bench.delta_decode(spec, batch)?;
        let rate = timing.bytes as f64 / timing.step / 1e9;
        let [step, with_drafts, fold] =
            [timing.step, timing.step_with_drafts, timing.fold].map(|seconds| 1e6 * seconds);
        console::result(format!("{batch:6} {step:8.1} {rate:8.0} {with_drafts:17.1} {fold:8.1}"))?;
    }
    let [forward, backward] = bench.delta_net(spec, 3, [96, 640])?.map(|seconds| 1e3 * seconds);
    console::result(format!(
        "\nDeltaNet, 3 prompts of 96 tokens with 8 answers of 640: forward {forward:.3} ms, backward {backward:.3} ms"
    ))
}

use anyhow::Result;

use super::logits_stride;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};
use crate::model::Config;

kernels! {
    "log_softmax.cu";
    log_softmax(LogSoftmaxParams {
        logits: Buffer<f32>,
        targets: Buffer<u32>,
        temperature: f32,
        logprobs: Buffer<f32>,
        entropies: Buffer<f32>,
        d_logits: Buffer<Half>,
    });
    scale_rows(ScaleRowsParams { matrix: Buffer<Half>, factors: Buffer<f32>, elements: u64 });
}

const PER_THREAD: usize = 8;

/// Each is `[rows]`.
#[derive(Clone, Copy)]
pub struct RowScores {
    pub targets: Buffer<u32>,
    pub logprobs: Buffer<f32>,
    pub entropies: Buffer<f32>,
}

impl RowScores {
    pub fn slice(self, start: usize, rows: usize) -> Self {
        Self {
            targets: self.targets.slice(start, rows),
            logprobs: self.logprobs.slice(start, rows),
            entropies: self.entropies.slice(start, rows),
        }
    }
}

pub struct LogSoftmax {
    score: Kernel<LogSoftmaxParams>,
    scale_rows: Kernel<ScaleRowsParams>,
    stride: usize,
    hidden: usize,
}

impl LogSoftmax {
    /// The logits' gradient is stored times this, which keeps small probabilities within fp16's range.
    pub const D_LOGITS_SCALE: f32 = 256.0;

    pub fn new(compiler: &Compiler, config: &Config) -> Self {
        let stride = logits_stride(config.vocab);
        let variant = Variant::new((config.vocab / PER_THREAD).clamp(32, 1024))
            .define("PER_THREAD", PER_THREAD)
            .define("VOCAB", config.vocab)
            .define("LOGITS_STRIDE", stride)
            .define("HIDDEN", config.hidden)
            .define_f32("D_LOGITS_SCALE", Self::D_LOGITS_SCALE);
        Self { score: compiler.kernel(&variant), scale_rows: compiler.kernel(&variant), stride, hidden: config.hidden }
    }

    /// `d_logits` gets each log-prob's gradient, times `temperature * D_LOGITS_SCALE`.
    pub fn score(
        &self,
        gpu: &Gpu,
        logits: Buffer<f32>,
        temperature: f32,
        scores: RowScores,
        d_logits: Option<Buffer<Half>>,
    ) -> Result<()> {
        let rows = scores.targets.len();
        let params = LogSoftmaxParams {
            logits: logits.first(rows * self.stride),
            targets: scores.targets,
            temperature,
            logprobs: scores.logprobs.first(rows),
            entropies: scores.entropies.first(rows),
            d_logits: d_logits.map(|d_logits| d_logits.first(rows * self.stride)).unwrap_or_default(),
        };
        self.score.launch(gpu, Grid::line(rows), params)
    }

    /// Multiplies each row of `[factors.len(), hidden]` by its factor.
    pub fn scale_rows(&self, gpu: &Gpu, matrix: Buffer<Half>, factors: Buffer<f32>) -> Result<()> {
        let len = factors.len() * self.hidden;
        let params = ScaleRowsParams { matrix: matrix.first(len), factors, elements: len as u64 };
        self.scale_rows.launch(gpu, self.scale_rows.covering(len / PER_THREAD), params)
    }
}

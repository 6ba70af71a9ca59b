use anyhow::Result;

use super::logits_stride;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};
use crate::model::Config;

/// One value a row in each.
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
    score: Kernel,
    scale_rows: Kernel,
    stride: usize,
    hidden: usize,
}

impl LogSoftmax {
    /// Slopes are stored times this, which keeps small probabilities within fp16's range.
    pub const SLOPE_SCALE: f32 = 256.0;

    pub fn new(compiler: &Compiler, config: &Config) -> Self {
        let source = Source::new("log_softmax.cu", (config.vocab / 8).clamp(32, 1024))
            .define("VOCAB", config.vocab)
            .define("HIDDEN", config.hidden)
            .define("SLOPE_SCALE", Self::SLOPE_SCALE);
        Self {
            score: compiler.kernel(&source, "log_softmax"),
            scale_rows: compiler.kernel(&source, "scale_rows"),
            stride: logits_stride(config.vocab),
            hidden: config.hidden,
        }
    }

    /// `slopes` gets each log-prob's derivative by the logits, times `temperature * SLOPE_SCALE`.
    pub fn score(
        &self,
        gpu: &Gpu,
        logits: Buffer<f32>,
        temperature: f32,
        scores: RowScores,
        slopes: Option<Buffer<Half>>,
    ) -> Result<()> {
        let rows = scores.targets.len();
        let arguments = arguments![
            logits.first(rows * self.stride),
            scores.targets,
            temperature,
            scores.logprobs.first(rows),
            scores.entropies.first(rows),
            slopes.map(|slopes| slopes.first(rows * self.stride)).unwrap_or_default(),
        ];
        self.score.launch(gpu, Grid::line(rows), arguments)
    }

    /// Multiplies each row of `[factors.len(), hidden]` by its factor.
    pub fn scale_rows(&self, gpu: &Gpu, matrix: Buffer<Half>, factors: Buffer<f32>) -> Result<()> {
        let len = factors.len() * self.hidden;
        self.scale_rows.launch(
            gpu,
            self.scale_rows.covering(len / 8),
            arguments![matrix.first(len), factors, len as u64],
        )
    }
}

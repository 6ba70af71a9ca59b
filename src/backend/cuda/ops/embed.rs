use anyhow::Result;

use super::{EngineMatrix, FoldedStream};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Kernel, Source, arguments};
use crate::quant::Format;

/// The engine's embedding.
pub struct Embed(Kernel);

impl Embed {
    pub fn new(compiler: &Compiler, hidden: usize, format: Format, multiplier: f32) -> Self {
        let source = Source::new("embed.cu", 256).define("HIDDEN", hidden).define("BITS", format.bits());
        Self(compiler.kernel(&source.define_f32("MULTIPLIER", multiplier), "embed"))
    }

    /// Waits for all earlier work, which lets the kernels after it read ahead what earlier steps wrote.
    pub fn run(
        &self,
        gpu: &Gpu,
        embedding: EngineMatrix,
        tokens: Buffer<u32>,
        first_norm: Buffer<f32>,
        stream: FoldedStream,
    ) -> Result<()> {
        let FoldedStream { residual, weighted, squares } = stream.first(tokens.len() * embedding.shape.columns);
        self.0.launch(
            gpu,
            Grid::line(tokens.len()),
            arguments![embedding.bytes, tokens, first_norm, residual, weighted, squares],
        )
    }
}

use anyhow::Result;

use super::folded_stream::with_folded_norm;
use super::matrix::with_units;
use super::{EngineMatrix, FoldedStream, UnitFormat};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};

kernels! {
    "embed.cu";
    embed(EmbedParams {
        weights: Buffer<u8>,
        tokens: Buffer<u32>,
        first_norm: Buffer<f32>,
        residual: Buffer<f32>,
        weighted: Buffer<Half>,
        squares: Buffer<f32>,
    });
}

/// The engine's embedding.
pub struct Embed(Kernel<EmbedParams>);

impl Embed {
    pub fn new(
        compiler: &Compiler,
        hidden: usize,
        format: UnitFormat,
        multiplier: f32,
        zero_centered_norms: bool,
    ) -> Self {
        let variant = Variant::new(256).define("HIDDEN", hidden).define_f32("MULTIPLIER", multiplier);
        Self(compiler.kernel(&with_folded_norm(with_units(variant, format), zero_centered_norms)))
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
        let hidden = embedding.shape.columns;
        let FoldedStream { residual, weighted, squares } = stream.first(tokens.len() * hidden);
        let first_norm = first_norm.first(hidden);
        let params = EmbedParams { weights: embedding.bytes, tokens, first_norm, residual, weighted, squares };
        self.0.launch(gpu, Grid::line(tokens.len()), params)
    }
}

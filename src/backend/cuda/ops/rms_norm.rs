use anyhow::Result;

use super::{SumRows, VectorGradient};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};
use crate::model::Config;

/// The residual stream's gradient, and its copy in 16 bits.
#[derive(Clone, Copy)]
pub struct ResidualGradient {
    pub wide: Buffer<f32>,
    pub narrow: Buffer<Half>,
}

/// Takes as many rows as `residual` has.
pub struct RmsNorm {
    forward: Kernel,
    backward: Kernel,
    sum_rows: SumRows,
    hidden: usize,
    eps: f32,
}

impl RmsNorm {
    pub fn new(compiler: &Compiler, config: &Config) -> Self {
        let source = Source::new("rms_norm.cu", config.hidden / 8).define("HIDDEN", config.hidden);
        Self {
            forward: compiler.kernel(&source, "rms_norm"),
            backward: compiler.kernel(&source, "rms_norm_backward"),
            sum_rows: SumRows::new(compiler),
            hidden: config.hidden,
            eps: config.norm_eps,
        }
    }

    pub fn forward(&self, gpu: &Gpu, residual: Buffer<f32>, weight: Buffer<f32>, normed: Buffer<Half>) -> Result<()> {
        let arguments = arguments![residual, weight.first(self.hidden), normed.first(residual.len()), self.eps];
        self.forward.launch(gpu, Grid::line(residual.len() / self.hidden), arguments)
    }

    /// Adds to `gradient` and to the weight's.
    pub fn backward(
        &self,
        gpu: &Gpu,
        residual: Buffer<f32>,
        weight: Buffer<f32>,
        normed_gradient: Buffer<Half>,
        gradient: ResidualGradient,
        weight_gradient: VectorGradient,
    ) -> Result<()> {
        let (len, rows) = (residual.len(), residual.len() / self.hidden);
        let blocks = rows.min(SumRows::MAX_ROWS);
        let arguments = arguments![
            residual,
            weight.first(self.hidden),
            normed_gradient.first(len),
            gradient.wide.first(len),
            gradient.narrow.first(len),
            self.eps,
            rows,
            weight_gradient.partials.first(blocks * self.hidden),
        ];
        self.backward.launch(gpu, Grid::line(blocks), arguments)?;
        self.sum_rows.run(gpu, blocks, weight_gradient)
    }
}

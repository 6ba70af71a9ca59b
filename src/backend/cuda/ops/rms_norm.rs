use anyhow::Result;

use super::{SumRows, VectorGradient};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};
use crate::model::Config;

kernels! {
    "rms_norm.cu";
    rms_norm(RmsNormParams { residual: Buffer<f32>, weight: Buffer<f32>, out: Buffer<Half>, eps: f32 });
    rms_norm_backward(RmsNormBackwardParams {
        residual: Buffer<f32>,
        weight: Buffer<f32>,
        d_out: Buffer<Half>,
        d_residual: Buffer<f32>,
        d_residual_half: Buffer<Half>,
        eps: f32,
        rows: usize,
        d_weight_partials: Buffer<f32>,
    });
}

const PER_THREAD: usize = 8;

/// The residual stream's gradient, `[rows, hidden]`, and its copy in 16 bits.
#[derive(Clone, Copy)]
pub struct ResidualGradient {
    pub f32: Buffer<f32>,
    pub half: Buffer<Half>,
}

/// Takes as many rows as `residual` has.
pub struct RmsNorm {
    forward: Kernel<RmsNormParams>,
    backward: Kernel<RmsNormBackwardParams>,
    sum_rows: SumRows,
    hidden: usize,
    eps: f32,
}

impl RmsNorm {
    pub fn new(compiler: &Compiler, config: &Config) -> Self {
        let variant = Variant::new(config.hidden / PER_THREAD)
            .define("PER_THREAD", PER_THREAD)
            .define("HIDDEN", config.hidden)
            .flag("ZERO_CENTERED_NORMS", config.zero_centered_norms);
        Self {
            forward: compiler.kernel(&variant),
            backward: compiler.kernel(&variant),
            sum_rows: SumRows::new(compiler),
            hidden: config.hidden,
            eps: config.norm_eps,
        }
    }

    pub fn forward(&self, gpu: &Gpu, residual: Buffer<f32>, weight: Buffer<f32>, out: Buffer<Half>) -> Result<()> {
        let len = residual.len();
        let params = RmsNormParams { residual, weight: weight.first(self.hidden), out: out.first(len), eps: self.eps };
        self.forward.launch(gpu, Grid::line(len / self.hidden), params)
    }

    /// Adds to `d_residual` and `d_weight`.
    pub fn backward(
        &self,
        gpu: &Gpu,
        residual: Buffer<f32>,
        weight: Buffer<f32>,
        d_out: Buffer<Half>,
        d_residual: ResidualGradient,
        d_weight: VectorGradient,
    ) -> Result<()> {
        let len = residual.len();
        let rows = len / self.hidden;
        let blocks = rows.min(SumRows::MAX_ROWS);
        let params = RmsNormBackwardParams {
            residual,
            weight: weight.first(self.hidden),
            d_out: d_out.first(len),
            d_residual: d_residual.f32.first(len),
            d_residual_half: d_residual.half.first(len),
            eps: self.eps,
            rows,
            d_weight_partials: d_weight.partials.first(blocks * self.hidden),
        };
        self.backward.launch(gpu, Grid::line(blocks), params)?;
        self.sum_rows.run(gpu, blocks, d_weight)
    }
}

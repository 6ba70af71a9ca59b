use anyhow::Result;

use crate::backend::AdamStep;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Kernel, Variant, kernels};

kernels! {
    "adamw.cu";
    sum_squares(SumSquaresParams { gradient: Buffer<f32>, elements: u64, partials: Buffer<f32> });
    adamw(AdamWParams {
        weights: Buffer<f32>,
        gradient: Buffer<f32>,
        first_moment: Buffer<f32>,
        second_moment: Buffer<f32>,
        elements: u64,
        decayed: u64,
        gradient_scale: f32,
        one_minus_beta1: f32,
        one_minus_beta2: f32,
        step_size: f32,
        bias_correction2_sqrt: f32,
        eps: f32,
        decay: f32,
    });
}

const PER_THREAD: usize = 4;
/// These two fix the order in which the norm is summed.
const MAX_NORM_BLOCKS: usize = 2048;
const MIN_NORM_BLOCK_ELEMENTS: usize = 4096;

#[derive(Clone, Copy)]
pub struct AdamState {
    pub weights: Buffer<f32>,
    pub first_moment: Buffer<f32>,
    pub second_moment: Buffer<f32>,
    /// The weights before this index decay.
    pub decayed: usize,
}

pub struct AdamW {
    sum_squares: Kernel<SumSquaresParams>,
    update: Kernel<AdamWParams>,
}

impl AdamW {
    pub fn new(compiler: &Compiler) -> Self {
        let variant = Variant::new(256).define("PER_THREAD", PER_THREAD);
        Self { sum_squares: compiler.kernel(&variant), update: compiler.kernel(&variant) }
    }

    pub fn norm(&self, gpu: &Gpu, gradient: Buffer<f32>, partials: Buffer<f32>) -> Result<f64> {
        assert!(gradient.len().is_multiple_of(PER_THREAD));
        let blocks = gradient.len().div_ceil(MIN_NORM_BLOCK_ELEMENTS).min(MAX_NORM_BLOCKS);
        let partials = partials.first(blocks);
        let params = SumSquaresParams { gradient, elements: gradient.len() as u64, partials };
        self.sum_squares.launch(gpu, Grid::line(blocks), params)?;
        Ok(gpu.download(partials)?.into_iter().map(f64::from).sum::<f64>().sqrt())
    }

    pub fn update(&self, gpu: &Gpu, state: AdamState, gradient: Buffer<f32>, step: AdamStep) -> Result<()> {
        let len = gradient.len();
        assert!(len.is_multiple_of(PER_THREAD) && state.decayed.is_multiple_of(PER_THREAD));
        let [bias_correction1, bias_correction2] = step.betas.map(|beta| 1.0 - beta.powf(step.count as f64));
        let params = AdamWParams {
            weights: state.weights.first(len),
            gradient,
            first_moment: state.first_moment.first(len),
            second_moment: state.second_moment.first(len),
            elements: len as u64,
            decayed: state.decayed as u64,
            gradient_scale: step.gradient_scale as f32,
            one_minus_beta1: (1.0 - step.betas[0]) as f32,
            one_minus_beta2: (1.0 - step.betas[1]) as f32,
            step_size: (step.lr / bias_correction1) as f32,
            bias_correction2_sqrt: bias_correction2.sqrt() as f32,
            eps: step.eps as f32,
            decay: (1.0 - step.lr * step.weight_decay) as f32,
        };
        self.update.launch(gpu, self.update.covering(len / PER_THREAD), params)
    }
}

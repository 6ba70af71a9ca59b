use anyhow::Result;

use crate::backend::AdamStep;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Kernel, Source, arguments};

#[derive(Clone, Copy)]
pub struct AdamState {
    pub weights: Buffer<f32>,
    pub first_moment: Buffer<f32>,
    pub second_moment: Buffer<f32>,
    /// The weights before this index decay.
    pub decayed: usize,
}

pub struct AdamW {
    sum_squares: Kernel,
    update: Kernel,
}

impl AdamW {
    const NORM_BLOCKS: usize = 2048;

    pub fn new(compiler: &Compiler) -> Self {
        let source = Source::new("adamw.cu", 256);
        Self { sum_squares: compiler.kernel(&source, "sum_squares"), update: compiler.kernel(&source, "adamw") }
    }

    pub fn norm(&self, gpu: &Gpu, gradient: Buffer<f32>, partials: Buffer<f32>) -> Result<f64> {
        assert!(gradient.len().is_multiple_of(4));
        let partials = partials.first(Self::NORM_BLOCKS.min(gradient.len().div_ceil(4096)));
        self.sum_squares.launch(
            gpu,
            Grid::line(partials.len()),
            arguments![gradient, gradient.len() as u64, partials],
        )?;
        Ok(gpu.download(partials)?.into_iter().map(f64::from).sum::<f64>().sqrt())
    }

    pub fn update(&self, gpu: &Gpu, state: AdamState, gradient: Buffer<f32>, step: AdamStep) -> Result<()> {
        let len = gradient.len();
        assert!(len.is_multiple_of(4) && state.decayed.is_multiple_of(4));
        let [first_correction, second_correction] = step.betas.map(|beta| 1.0 - beta.powf(step.count as f64));
        let arguments = arguments![
            state.weights.first(len),
            gradient,
            state.first_moment.first(len),
            state.second_moment.first(len),
            len as u64,
            state.decayed as u64,
            step.gradient_scale as f32,
            (1.0 - step.betas[0]) as f32,
            (1.0 - step.betas[1]) as f32,
            (step.lr / first_correction) as f32,
            second_correction.sqrt() as f32,
            step.eps as f32,
            (1.0 - step.lr * step.weight_decay) as f32,
        ];
        self.update.launch(gpu, self.update.covering(len / 4), arguments)
    }
}

use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Kernel, Source, arguments};

/// Where the gradient of a norm's weight or a bias goes.
#[derive(Clone, Copy)]
pub struct VectorGradient {
    /// Scratch for `SumRows::MAX_ROWS` partial sums.
    pub partials: Buffer<f32>,
    /// `None` for a frozen vector.
    pub total: Option<Buffer<f32>>,
}

/// Adds up the partial gradients that a backward kernel's blocks leave.
pub struct SumRows(Kernel);

impl SumRows {
    pub const MAX_ROWS: usize = 1024;

    pub fn new(compiler: &Compiler) -> Self {
        Self(compiler.kernel(&Source::new("sum_rows.cu", 1024), "sum_rows"))
    }

    pub fn run(&self, gpu: &Gpu, rows: usize, gradient: VectorGradient) -> Result<()> {
        let Some(total) = gradient.total else { return Ok(()) };
        let width = total.len();
        assert!(width.is_multiple_of(32));
        self.0.launch(
            gpu,
            Grid::line(width / 32),
            arguments![gradient.partials.first(rows * width), total, rows, width],
        )
    }
}

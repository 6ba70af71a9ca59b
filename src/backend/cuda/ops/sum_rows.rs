use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Kernel, Variant, kernels};

kernels! {
    "sum_rows.cu";
    sum_rows(SumRowsParams { partials: Buffer<f32>, total: Buffer<f32>, rows: usize, width: usize });
}

/// A block takes one column for each lane of a warp.
const BLOCK_COLUMNS: usize = 32;

/// Where the gradient of a norm's weight or a bias goes.
#[derive(Clone, Copy)]
pub struct VectorGradient {
    /// `[SumRows::MAX_ROWS, width]` of scratch.
    pub partials: Buffer<f32>,
    /// `[width]`, or `None` for a frozen vector.
    pub total: Option<Buffer<f32>>,
}

/// Adds up the partial gradients that a backward kernel's blocks leave.
pub struct SumRows(Kernel<SumRowsParams>);

impl SumRows {
    pub const MAX_ROWS: usize = 1024;

    pub fn new(compiler: &Compiler) -> Self {
        Self(compiler.kernel(&Variant::new(1024)))
    }

    pub fn run(&self, gpu: &Gpu, rows: usize, gradient: VectorGradient) -> Result<()> {
        let Some(total) = gradient.total else { return Ok(()) };
        let width = total.len();
        let params = SumRowsParams { partials: gradient.partials.first(rows * width), total, rows, width };
        self.0.launch(gpu, Grid::line(width.div_ceil(BLOCK_COLUMNS)), params)
    }
}

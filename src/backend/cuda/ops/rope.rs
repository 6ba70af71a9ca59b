use anyhow::Result;

use super::{SumRows, VectorGradient, with_heads};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};
use crate::model::Heads;

/// What turns one layer's projections into attention's inputs.
#[derive(Clone, Copy)]
pub struct Rotation {
    /// From `Rotary::cos_sin`.
    pub cos_sin: Buffer<f32>,
    /// The q and k norms' weights, or the qkv bias, or nothing.
    pub vectors: Buffer<f32>,
}

/// Bias, q/k norm and RoPE, over as many rows as there are positions.
pub struct Rope {
    from_narrow: Kernel,
    from_wide: Kernel,
    backward: Kernel,
    sum_rows: SumRows,
    width: usize,
    eps: f32,
}

impl Rope {
    pub fn new(compiler: &Compiler, heads: Heads, norm_eps: f32) -> Self {
        let source = with_heads(Source::new("rope.cu", heads.qkv_width() / 16), heads);
        Self {
            from_narrow: compiler.kernel(&source, "rope_narrow"),
            from_wide: compiler.kernel(&source, "rope_wide"),
            backward: compiler.kernel(&source, "rope_backward"),
            sum_rows: SumRows::new(compiler),
            width: heads.qkv_width(),
            eps: norm_eps,
        }
    }

    /// `T` is `Half` or `f32`.
    pub fn forward<T>(
        &self,
        gpu: &Gpu,
        projected: Buffer<T>,
        positions: Buffer<u32>,
        rotation: Rotation,
        prepared: Buffer<Half>,
    ) -> Result<()> {
        let kernel = if size_of::<T>() == size_of::<Half>() { &self.from_narrow } else { &self.from_wide };
        let len = positions.len() * self.width;
        let arguments = arguments![
            projected.first(len),
            prepared.first(len),
            positions,
            rotation.cos_sin,
            rotation.vectors,
            self.eps
        ];
        kernel.launch(gpu, Grid::line(positions.len()), arguments)
    }

    /// Turns `gradient` from that of the prepared heads into that of `projected`.
    pub fn backward(
        &self,
        gpu: &Gpu,
        projected: Buffer<Half>,
        positions: Buffer<u32>,
        rotation: Rotation,
        gradient: Buffer<Half>,
        vector_gradient: VectorGradient,
    ) -> Result<()> {
        let rows = positions.len();
        let blocks = rows.min(SumRows::MAX_ROWS);
        let arguments = arguments![
            projected.first(rows * self.width),
            gradient.first(rows * self.width),
            positions,
            rotation.cos_sin,
            rotation.vectors,
            self.eps,
            rows,
            vector_gradient.partials.first(blocks * rotation.vectors.len()),
        ];
        self.backward.launch(gpu, Grid::line(blocks), arguments)?;
        self.sum_rows.run(gpu, blocks, vector_gradient)
    }
}

use anyhow::Result;

use super::{LANE_CHANNELS, SumRows, VectorGradient, with_heads};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};
use crate::model::Heads;

kernels! {
    "rope.cu";
    rope_half(RopeHalfParams {
        projected: Buffer<Half>,
        out: Buffer<Half>,
        positions: Buffer<u32>,
        cos_sin: Buffer<f32>,
        norms_or_bias: Buffer<f32>,
        eps: f32,
    });
    rope_f32(RopeF32Params {
        projected: Buffer<f32>,
        out: Buffer<Half>,
        positions: Buffer<u32>,
        cos_sin: Buffer<f32>,
        norms_or_bias: Buffer<f32>,
        eps: f32,
    });
    rope_backward(RopeBackwardParams {
        projected: Buffer<Half>,
        d_qkv: Buffer<Half>,
        positions: Buffer<u32>,
        cos_sin: Buffer<f32>,
        norms_or_bias: Buffer<f32>,
        eps: f32,
        rows: usize,
        d_weight_partials: Buffer<f32>,
    });
}

/// What takes one layer's projections to attention's inputs; see head_vector.cuh.
#[derive(Clone, Copy)]
pub struct Rotation {
    /// From `Rotary::cos_sin`.
    pub cos_sin: Buffer<f32>,
    /// The q and k norms' weights, or the qkv bias, or nothing.
    pub norms_or_bias: Buffer<f32>,
}

/// Bias, q/k norm and RoPE, over as many rows of `qkv_width` as there are positions.
pub struct Rope {
    from_half: Kernel<RopeHalfParams>,
    from_f32: Kernel<RopeF32Params>,
    backward: Kernel<RopeBackwardParams>,
    sum_rows: SumRows,
    width: usize,
    eps: f32,
}

impl Rope {
    pub fn new(compiler: &Compiler, heads: Heads, norm_eps: f32) -> Self {
        let threads = (heads.q_width() + 2 * heads.kv_width()) / LANE_CHANNELS;
        let variant = with_heads(Variant::new(threads), heads);
        Self {
            from_half: compiler.kernel(&variant),
            from_f32: compiler.kernel(&variant),
            backward: compiler.kernel(&variant),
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
        Rotation { cos_sin, norms_or_bias }: Rotation,
        out: Buffer<Half>,
    ) -> Result<()> {
        let len = positions.len() * self.width;
        let (projected, out) = (projected.first(len), out.first(len));
        let (grid, eps) = (Grid::line(positions.len()), self.eps);
        if size_of::<T>() == size_of::<Half>() {
            let params = RopeHalfParams { projected: projected.cast(), out, positions, cos_sin, norms_or_bias, eps };
            self.from_half.launch(gpu, grid, params)
        } else {
            let params = RopeF32Params { projected: projected.cast(), out, positions, cos_sin, norms_or_bias, eps };
            self.from_f32.launch(gpu, grid, params)
        }
    }

    /// Overwrites `d_qkv`, the gradient of the output, with that of `projected`. Adds to `d_norms_or_bias`.
    pub fn backward(
        &self,
        gpu: &Gpu,
        projected: Buffer<Half>,
        positions: Buffer<u32>,
        rotation: Rotation,
        d_qkv: Buffer<Half>,
        d_norms_or_bias: VectorGradient,
    ) -> Result<()> {
        let rows = positions.len();
        let blocks = rows.min(SumRows::MAX_ROWS);
        let params = RopeBackwardParams {
            projected: projected.first(rows * self.width),
            d_qkv: d_qkv.first(rows * self.width),
            positions,
            cos_sin: rotation.cos_sin,
            norms_or_bias: rotation.norms_or_bias,
            eps: self.eps,
            rows,
            d_weight_partials: d_norms_or_bias.partials.first(blocks * rotation.norms_or_bias.len()),
        };
        self.backward.launch(gpu, Grid::line(blocks), params)?;
        self.sum_rows.run(gpu, blocks, d_norms_or_bias)
    }
}

use anyhow::Result;

use crate::backend::Lora;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Variant, kernels};

kernels! {
    "lora_merge.cu";
    lora_merge(LoraMergeParams {
        base: Buffer<Half>,
        a: Buffer<f32>,
        b: Buffer<f32>,
        merged: Buffer<f32>,
        rows: usize,
        columns: usize,
        rank: usize,
        scale: f32,
    });
}

/// A thread takes this many rows, by as many columns.
const TILE: usize = 4;

pub struct LoraMerge {
    kernel: Kernel<LoraMergeParams>,
    lora: Lora,
}

impl LoraMerge {
    pub fn new(compiler: &Compiler, lora: Lora) -> Self {
        let variant = Variant::new(256).define("TILE", TILE).without_fused_multiply_add();
        Self { kernel: compiler.kernel(&variant), lora }
    }

    pub fn run(
        &self,
        gpu: &Gpu,
        base: Buffer<Half>,
        a: Buffer<f32>,
        b: Buffer<f32>,
        merged: Buffer<f32>,
    ) -> Result<()> {
        let (rank, scale) = (self.lora.rank, self.lora.scale());
        let (rows, columns) = (b.len() / rank, a.len() / rank);
        let len = rows * columns;
        let params =
            LoraMergeParams { base: base.first(len), a, b, merged: merged.first(len), rows, columns, rank, scale };
        self.kernel.launch(gpu, self.kernel.covering(len / (TILE * TILE)), params)
    }
}

use anyhow::Result;

use crate::backend::Lora;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Source, arguments};

pub struct LoraMerge {
    kernel: Kernel,
    lora: Lora,
}

impl LoraMerge {
    pub fn new(compiler: &Compiler, lora: Lora) -> Self {
        Self {
            kernel: compiler.kernel(&Source::new("lora_merge.cu", 256).without_fused_multiply_add(), "lora_merge"),
            lora,
        }
    }

    pub fn run(
        &self,
        gpu: &Gpu,
        base: Buffer<Half>,
        a: Buffer<f32>,
        b: Buffer<f32>,
        merged: Buffer<f32>,
    ) -> Result<()> {
        let Lora { rank, alpha } = self.lora;
        let (rows, columns) = (b.len() / rank, a.len() / rank);
        let len = rows * columns;
        let arguments = arguments![base.first(len), a, b, merged.first(len), rows, columns, rank, alpha / rank as f32];
        self.kernel.launch(gpu, self.kernel.covering(len / 16), arguments)
    }
}

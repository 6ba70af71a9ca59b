use anyhow::Result;

use crate::backend::Precision;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Source, arguments};

pub struct Convert {
    narrow: Kernel,
    widen: Kernel,
}

impl Convert {
    pub fn new(compiler: &Compiler) -> Self {
        let source = Source::new("convert.cu", 256);
        Self { narrow: compiler.kernel(&source, "narrow"), widen: compiler.kernel(&source, "widen") }
    }

    /// `first` is the place of `from` in its layout, which decides how each value is rounded.
    pub fn narrow(&self, gpu: &Gpu, from: Buffer<f32>, first: usize, to: Buffer<Half>) -> Result<()> {
        let len = from.len();
        assert!(len.is_multiple_of(8));
        self.narrow.launch(
            gpu,
            self.narrow.covering(len / 8),
            arguments![from, to.first(len), len as u64, first as u64],
        )
    }

    pub fn widen(&self, gpu: &Gpu, from: Buffer<Half>, stored: Precision, to: Buffer<f32>) -> Result<()> {
        let len = from.len();
        assert!(len.is_multiple_of(8));
        let arguments = arguments![from, to.first(len), len as u64, stored == Precision::Fp16];
        self.widen.launch(gpu, self.widen.covering(len / 8), arguments)
    }
}

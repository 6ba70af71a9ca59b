use anyhow::Result;

use crate::backend::Precision;
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Variant, kernels};

kernels! {
    "convert.cu";
    to_half(ToHalfParams { input: Buffer<f32>, output: Buffer<Half>, elements: u64, first_place: u64 });
    to_nearest_half(ToNearestHalfParams { input: Buffer<f32>, output: Buffer<Half>, elements: u64 });
    to_f32(ToF32Params { input: Buffer<Half>, output: Buffer<f32>, elements: u64, input_is_fp16: bool });
}

const PER_THREAD: usize = 8;

pub struct Convert {
    to_half: Kernel<ToHalfParams>,
    to_nearest_half: Kernel<ToNearestHalfParams>,
    to_f32: Kernel<ToF32Params>,
}

impl Convert {
    pub fn new(compiler: &Compiler) -> Self {
        let variant = Variant::new(256).define("PER_THREAD", PER_THREAD);
        Self {
            to_half: compiler.kernel(&variant),
            to_nearest_half: compiler.kernel(&variant),
            to_f32: compiler.kernel(&variant),
        }
    }

    /// `first_place` is that of `input` in its layout, which decides how each value is rounded.
    pub fn to_half(&self, gpu: &Gpu, input: Buffer<f32>, first_place: usize, output: Buffer<Half>) -> Result<()> {
        let len = input.len();
        assert!(len.is_multiple_of(PER_THREAD));
        let params =
            ToHalfParams { input, output: output.first(len), elements: len as u64, first_place: first_place as u64 };
        self.to_half.launch(gpu, self.to_half.covering(len / PER_THREAD), params)
    }

    /// For activations, whose place must not matter.
    pub fn to_nearest_half(&self, gpu: &Gpu, input: Buffer<f32>, output: Buffer<Half>) -> Result<()> {
        let len = input.len();
        assert!(len.is_multiple_of(PER_THREAD));
        let params = ToNearestHalfParams { input, output: output.first(len), elements: len as u64 };
        self.to_nearest_half.launch(gpu, self.to_nearest_half.covering(len / PER_THREAD), params)
    }

    pub fn to_f32(&self, gpu: &Gpu, input: Buffer<Half>, stored: Precision, output: Buffer<f32>) -> Result<()> {
        let len = input.len();
        assert!(len.is_multiple_of(PER_THREAD));
        let input_is_fp16 = stored == Precision::Fp16;
        let params = ToF32Params { input, output: output.first(len), elements: len as u64, input_is_fp16 };
        self.to_f32.launch(gpu, self.to_f32.covering(len / PER_THREAD), params)
    }
}

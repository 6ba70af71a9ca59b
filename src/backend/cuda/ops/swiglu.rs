use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Source, arguments};

pub struct SwiGlu {
    forward: Kernel,
    backward: Kernel,
}

impl SwiGlu {
    pub fn new(compiler: &Compiler, intermediate: usize) -> Self {
        let source = Source::new("swiglu.cu", 256).define("INTERMEDIATE", intermediate);
        Self { forward: compiler.kernel(&source, "swiglu"), backward: compiler.kernel(&source, "swiglu_backward") }
    }

    pub fn forward(&self, gpu: &Gpu, gate_up: Buffer<Half>, activated: Buffer<Half>) -> Result<()> {
        Self::launch(&self.forward, gpu, gate_up, activated)
    }

    /// Overwrites `gate_up` with its gradient.
    pub fn backward(&self, gpu: &Gpu, gate_up: Buffer<Half>, activated_gradient: Buffer<Half>) -> Result<()> {
        Self::launch(&self.backward, gpu, gate_up, activated_gradient)
    }

    fn launch(kernel: &Kernel, gpu: &Gpu, gate_up: Buffer<Half>, half_as_wide: Buffer<Half>) -> Result<()> {
        let len = gate_up.len() / 2;
        kernel.launch(gpu, kernel.covering(len / 8), arguments![gate_up, half_as_wide.first(len), len as u64])
    }
}

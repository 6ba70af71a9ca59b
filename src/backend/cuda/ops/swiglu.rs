use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Variant, kernels};

kernels! {
    "swiglu.cu";
    swiglu(SwiGluParams { gate_up: Buffer<Half>, out: Buffer<Half>, elements: u64 });
    swiglu_backward(SwiGluBackwardParams { gate_up: Buffer<Half>, d_out: Buffer<Half>, elements: u64 });
}

const PER_THREAD: usize = 8;

/// Takes as many rows as `gate_up` has.
pub struct SwiGlu {
    forward: Kernel<SwiGluParams>,
    backward: Kernel<SwiGluBackwardParams>,
}

impl SwiGlu {
    pub fn new(compiler: &Compiler, intermediate: usize) -> Self {
        let variant = Variant::new(256).define("PER_THREAD", PER_THREAD).define("INTERMEDIATE", intermediate);
        Self { forward: compiler.kernel(&variant), backward: compiler.kernel(&variant) }
    }

    pub fn forward(&self, gpu: &Gpu, gate_up: Buffer<Half>, out: Buffer<Half>) -> Result<()> {
        let len = gate_up.len() / 2;
        let params = SwiGluParams { gate_up, out: out.first(len), elements: len as u64 };
        self.forward.launch(gpu, self.forward.covering(len / PER_THREAD), params)
    }

    /// Overwrites `gate_up` with its gradient.
    pub fn backward(&self, gpu: &Gpu, gate_up: Buffer<Half>, d_out: Buffer<Half>) -> Result<()> {
        let len = gate_up.len() / 2;
        let params = SwiGluBackwardParams { gate_up, d_out: d_out.first(len), elements: len as u64 };
        self.backward.launch(gpu, self.backward.covering(len / PER_THREAD), params)
    }
}

//! Launches a compiled kernel.

use std::ffi::{CString, c_void};
use std::ptr;

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::compiler::Cubin;
use super::{Buffer, Gpu, TensorMap};

/// A kernel parameter, in the low bytes of a word. A `usize` is an `int`.
pub trait Argument {
    fn word(self) -> u64;
}

impl<T> Argument for Buffer<T> {
    fn word(self) -> u64 {
        self.address()
    }
}

impl Argument for usize {
    fn word(self) -> u64 {
        i32::try_from(self).expect("sizes passed as int fit one") as u64
    }
}

impl Argument for u64 {
    fn word(self) -> u64 {
        self
    }
}

impl Argument for bool {
    fn word(self) -> u64 {
        self.into()
    }
}

impl Argument for f32 {
    fn word(self) -> u64 {
        self.to_bits().into()
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { [$($crate::backend::cuda::runtime::Kernel::word($argument)),*] };
}
pub(crate) use arguments;

#[derive(Clone, Copy)]
pub struct Grid {
    blocks: [usize; 3],
    early: bool,
    clustered: bool,
}

impl Grid {
    pub fn new(blocks: [usize; 3]) -> Self {
        Self { blocks, early: false, clustered: false }
    }

    pub fn line(blocks: usize) -> Self {
        Self::new([blocks, 1, 1])
    }

    /// On Hopper, may start before the previous kernel ends. The kernel must call `await_previous_kernel`.
    pub fn early(self) -> Self {
        Self { early: true, ..self }
    }

    /// On Hopper, the blocks along x form a cluster.
    pub fn clustered(self) -> Self {
        Self { clustered: self.blocks[0] > 1, ..self }
    }
}

pub struct Kernel {
    cubin: Cubin,
    name: &'static str,
    threads: usize,
    shared_bytes: usize,
    hopper: bool,
}

impl Kernel {
    pub(super) fn new(cubin: Cubin, name: &'static str, threads: usize, shared_bytes: usize, hopper: bool) -> Self {
        Self { cubin, name, threads, shared_bytes, hopper }
    }

    pub fn word(argument: impl Argument) -> u64 {
        argument.word()
    }

    /// Enough blocks for this many threads.
    pub fn covering(&self, threads: usize) -> Grid {
        Grid::line(threads.div_ceil(self.threads))
    }

    fn function(&self, gpu: &Gpu) -> Result<sys::CUfunction> {
        use sys::CUfunction_attribute::*;
        let module = gpu.module(&self.cubin)?;
        let mut function = ptr::null_mut();
        // SAFETY: the module lives as long as `gpu`, and the name is a C string.
        unsafe {
            sys::cuModuleGetFunction(&mut function, module, CString::new(self.name)?.as_ptr()).result()?;
            sys::cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                self.shared_bytes as i32,
            )
            .result()?;
        }
        Ok(function)
    }

    /// `arguments` must be those of the kernel's signature, with buffers as long as it reads and writes.
    pub fn launch<const N: usize>(&self, gpu: &Gpu, grid: Grid, arguments: [u64; N]) -> Result<()> {
        self.launch_with_maps(gpu, grid, &mut [], arguments)
    }

    /// The maps are the first parameters.
    pub fn launch_with_maps<const N: usize>(
        &self,
        gpu: &Gpu,
        grid: Grid,
        maps: &mut [TensorMap],
        mut arguments: [u64; N],
    ) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        let [x, y, z] = grid.blocks.map(|blocks| blocks as u32);
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let function = self.function(gpu).with_context(|| format!("loading the kernel {}", self.name))?;
        let mut attributes = Vec::new();
        let mut attribute = |id, words: [u32; 3]| {
            let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
            value.clusterDim =
                sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: words[0], y: words[1], z: words[2] };
            attributes.push(sys::CUlaunchAttribute { id, pad: [0; 4], value });
        };
        if self.hopper && grid.early {
            attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]);
        }
        if self.hopper && grid.clustered {
            attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [x, 1, 1]);
        }
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: gpu.stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let words = arguments.iter_mut().map(|word| ptr::from_mut(word).cast());
        let mut pointers: Vec<*mut c_void> =
            maps.iter_mut().map(|map| ptr::from_mut(map).cast()).chain(words).collect();
        // SAFETY: the driver copies each argument, none wider than its word, before it returns. A kernel reaches only
        // device memory, which no Rust reference points into.
        unsafe { sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), ptr::null_mut()) }
            .result()
            .with_context(|| format!("launching the kernel {}", self.name))
    }
}

//! Launches a compiled kernel.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::compiler::Cubin;
use super::params::{CudaType, Params};
use super::{Gpu, TensorMap};

#[derive(Clone, Copy)]
pub struct Grid {
    blocks: [usize; 3],
    dependent: bool,
    clustered: bool,
}

impl Grid {
    pub fn new(blocks: [usize; 3]) -> Self {
        Self { blocks, dependent: false, clustered: false }
    }

    pub fn line(blocks: usize) -> Self {
        Self::new([blocks, 1, 1])
    }

    /// On Hopper, a programmatic dependent launch: the kernel may start before the previous one ends, and must call
    /// `await_previous_kernel`.
    pub fn dependent(self) -> Self {
        Self { dependent: true, ..self }
    }

    /// On Hopper, the blocks along x form a cluster.
    pub fn clustered(self) -> Self {
        Self { clustered: self.blocks[0] > 1, ..self }
    }

    fn hopper_attributes(self, driver: (u32, u32)) -> Vec<sys::CUlaunchAttribute> {
        use sys::CUlaunchAttributeID::*;
        let mut attributes = Vec::new();
        // Older drivers may refuse to capture a dependent launch.
        if self.dependent && driver >= (12, 3) {
            let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
            value.programmaticStreamSerializationAllowed = 1;
            let id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes.push(sys::CUlaunchAttribute { id, pad: [0; 4], value });
        }
        if self.clustered {
            let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
            value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: self.blocks[0] as u32, y: 1, z: 1 };
            attributes.push(sys::CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, pad: [0; 4], value });
        }
        attributes
    }
}

/// All that loading a kernel takes.
#[derive(Clone)]
pub(super) struct Entry {
    pub cubin: Cubin,
    pub name: &'static str,
    pub shared_bytes: usize,
}

/// The kernel that takes the parameters `P`.
pub struct Kernel<P> {
    entry: Entry,
    threads: usize,
    hopper: bool,
    params: PhantomData<P>,
}

impl<P: Params> Kernel<P> {
    pub(super) fn new(cubin: Cubin, threads: usize, shared_bytes: usize, hopper: bool) -> Self {
        Self { entry: Entry { cubin, name: P::KERNEL, shared_bytes }, threads, hopper, params: PhantomData }
    }

    /// Enough blocks for this many threads.
    pub fn covering(&self, threads: usize) -> Grid {
        Grid::line(threads.div_ceil(self.threads))
    }

    /// Each buffer must be as long as the kernel reads and writes it.
    pub fn launch(&self, gpu: &Gpu, grid: Grid, params: P) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let function = gpu.function(&self.entry).with_context(|| format!("loading the kernel {}", P::KERNEL))?;
        let Some(function) = function else { return Ok(()) };
        let mut attributes = if self.hopper { grid.hopper_attributes(gpu.card.driver) } else { Vec::new() };
        let [x, y, z] = grid.blocks.map(|blocks| blocks as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.entry.shared_bytes as u32,
            hStream: gpu.stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut bytes = Vec::with_capacity(4 * TensorMap::SIZE);
        params.write(&mut bytes);
        // No field has a larger alignment, so this covers the padding at the struct's end.
        bytes.resize(bytes.len().next_multiple_of(TensorMap::ALIGNMENT), 0);
        let mut arguments = [bytes.as_mut_ptr().cast::<c_void>()];
        // SAFETY: the compilation checked that the kernel takes this one struct, which the driver copies before it
        // returns. A kernel reaches only device memory, which no Rust reference points into.
        unsafe { sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), ptr::null_mut()) }
            .result()
            .with_context(|| format!("launching the kernel {}", P::KERNEL))
    }
}

#[test]
fn old_drivers_get_clusters_but_no_dependent_launch() {
    let ids = |driver| {
        Vec::from_iter(
            Grid::line(2).dependent().clustered().hopper_attributes(driver).iter().map(|attribute| attribute.id),
        )
    };
    assert_eq!(ids((12, 2)), [sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION]);
    assert_eq!([ids((12, 3)).len(), ids((13, 0)).len()], [2, 2]);
}

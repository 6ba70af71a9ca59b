//! Describes a tensor to TMA, Hopper's Tensor Memory Accelerator.

use std::{iter, ptr};

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::Buffer;
use super::params::{CudaType, Param};

#[derive(Clone, Copy)]
pub struct Axis {
    pub size: usize,
    /// In bytes.
    pub stride: usize,
    /// How much of it one copy takes. What lies outside the tensor becomes zero.
    pub box_size: usize,
}

/// The default is for cards without TMA, and describes nothing.
#[derive(Default)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl CudaType for TensorMap {
    const SIZE: usize = size_of::<Self>();
    const ALIGNMENT: usize = 64;

    fn cuda_name() -> String {
        "TensorMap".into()
    }
}

impl Param for TensorMap {
    fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(bytemuck::cast_slice(&self.0));
    }
}

impl TensorMap {
    /// A tensor of runs of bytes, with its axes from the innermost on. Runs of 128 bytes land swizzled, as slabs are.
    pub fn new(bytes: Buffer<u8>, run_bytes: usize, axes: &[Axis]) -> Result<Self> {
        use sys::CUtensorMapSwizzle::*;
        let bytes = bytes.first(run_bytes + axes.iter().map(|axis| (axis.size - 1) * axis.stride).sum::<usize>());
        let words = run_bytes / size_of::<u64>();
        let sizes: Vec<u64> =
            iter::once(words).chain(axes.iter().map(|axis| axis.size)).map(|size| size as u64).collect();
        let box_sizes: Vec<u32> =
            iter::once(words).chain(axes.iter().map(|axis| axis.box_size)).map(|size| size as u32).collect();
        let strides: Vec<u64> = axes.iter().map(|axis| axis.stride as u64).collect();
        let element_strides = vec![1; sizes.len()];
        let mut map = Self::default();
        // SAFETY: the map has the size and alignment of a `CUtensorMap`, and each list the length for the rank.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                ptr::from_mut(&mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
                sizes.len() as u32,
                bytes.address() as _,
                sizes.as_ptr(),
                strides.as_ptr(),
                box_sizes.as_ptr(),
                element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                if run_bytes == 128 { CU_TENSOR_MAP_SWIZZLE_128B } else { CU_TENSOR_MAP_SWIZZLE_NONE },
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .context("describing a tensor to TMA")?;
        Ok(map)
    }
}

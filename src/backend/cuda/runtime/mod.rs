//! The CUDA driver, NVRTC and cuBLASLt behind safe calls. All of the back end's `unsafe` is here.

mod blas;
mod buffer;
mod compiler;
mod gpu;
mod kernel;
mod libraries;
pub mod params;
mod sources;
mod tensor_map;

pub use blas::{Blas, Operand, Product};
pub use buffer::{Buffer, Carver, Half};
pub use compiler::{Compiler, Target, Variant};
pub use gpu::{Card, Gpu, Graph};
pub use kernel::{Grid, Kernel};
#[cfg(test)]
pub use libraries::NVRTC;
pub use libraries::load_libraries;
pub(crate) use params::{device_struct, kernels};
#[cfg(test)]
pub use sources::FILES;
pub use tensor_map::{Axis, TensorMap};

//! The CUDA driver, NVRTC and cuBLASLt behind safe calls. All of the back end's `unsafe` is here.

mod blas;
mod buffer;
mod compiler;
mod gpu;
mod kernel;
mod libraries;
mod sources;
mod tensor_map;

pub use blas::{Blas, Operand, Product};
pub use buffer::{Buffer, Carver, Half};
pub use compiler::{Compiler, Source, Target};
pub use gpu::{Card, Gpu, Graph};
pub(crate) use kernel::arguments;
pub use kernel::{Grid, Kernel};
#[cfg(test)]
pub use libraries::NVRTC;
pub use libraries::load_libraries;
#[cfg(test)]
pub use sources::FILES;
pub use tensor_map::{Axis, TensorMap};

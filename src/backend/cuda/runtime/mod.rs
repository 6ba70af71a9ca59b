//! The CUDA driver, NVRTC and cuBLASLt behind safe calls. All of the back end's `unsafe` is here.

mod blas;
mod buffer;
mod card;
mod compiler;
mod cublas_lt;
mod gpu;
mod kernel;
mod libraries;
mod nvrtc;
pub mod params;
mod places;
mod sources;
mod tensor_map;

pub use blas::{Blas, Operand, Product};
pub use buffer::{Buffer, Carver, Half};
pub use compiler::{Compiler, Target, Variant};
pub use card::Card;
pub use gpu::{Gpu, Graph};
pub use kernel::{Grid, Kernel};
#[cfg(test)]
pub use nvrtc::Nvrtc;
pub use libraries::load_libraries;
pub(crate) use params::{device_struct, kernels};
#[cfg(test)]
pub use sources::FILES;
pub use tensor_map::{Axis, TensorMap};

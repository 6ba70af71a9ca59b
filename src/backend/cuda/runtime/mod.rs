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
mod pinned;
mod places;
mod sources;
mod tensor_map;

pub use blas::{Blas, Operand, Product};
pub use buffer::{Buffer, Carver, Half};
pub use card::Card;
pub use compiler::{Compiler, Target, Variant};
pub use gpu::{Gpu, Graph};
pub use kernel::{Grid, Kernel};
pub use libraries::load_libraries;
#[cfg(test)]
pub use nvrtc::Nvrtc;
pub(crate) use params::{device_struct, kernels};
pub use pinned::HostBuffer;
#[cfg(test)]
pub use sources::FILES;
pub use tensor_map::{Axis, TensorMap};

//! K-quant formats, in ggml's block layouts.

mod format;

pub use format::Format;

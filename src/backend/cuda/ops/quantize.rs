use anyhow::Result;

use super::{EngineMatrix, Epilogue, MatrixShape};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};
use crate::quant::Format;

/// From f32 weights to ggml's blocks, to the engine's units, and back to 16 bits.
pub struct Quantize {
    quantize: Kernel,
    pack: Kernel,
    unpack: Kernel,
}

impl Quantize {
    pub fn new(compiler: &Compiler, format: Format) -> Self {
        let source = |file| Source::new(file, 128).define("BITS", format.bits());
        Self {
            quantize: compiler.kernel(&source("quantize.cu").without_fused_multiply_add(), "quantize"),
            pack: compiler.kernel(&source("repack.cu"), "pack_units"),
            unpack: compiler.kernel(&source("repack.cu"), "unpack_units"),
        }
    }

    fn blocks(shape: MatrixShape) -> usize {
        shape.rows * shape.columns.div_ceil(Format::BLOCK)
    }

    pub fn block_bytes(shape: MatrixShape) -> usize {
        Self::blocks(shape) * shape.format.block_bytes()
    }

    /// Leaves ggml's blocks in `blocks`.
    pub fn run(&self, gpu: &Gpu, weights: Buffer<f32>, blocks: Buffer<u8>, to: EngineMatrix) -> Result<()> {
        let MatrixShape { rows, columns, .. } = to.shape;
        let blocks = blocks.first(Self::block_bytes(to.shape));
        let arguments = arguments![weights.first(rows * columns), rows, columns, blocks];
        self.quantize.launch(gpu, Grid::line(Self::blocks(to.shape).div_ceil(8)), arguments)?;
        Self::over_units(&self.pack, gpu, to.shape, blocks, to.bytes.first(to.shape.bytes()))
    }

    pub fn dequantize(&self, gpu: &Gpu, from: EngineMatrix, to: Buffer<Half>) -> Result<()> {
        Self::over_units(
            &self.unpack,
            gpu,
            from.shape,
            from.bytes,
            to.first(from.shape.rows * from.shape.columns).cast(),
        )
    }

    fn over_units(kernel: &Kernel, gpu: &Gpu, shape: MatrixShape, from: Buffer<u8>, to: Buffer<u8>) -> Result<()> {
        let arguments = arguments![from, to, shape.rows, shape.columns, shape.epilogue == Epilogue::SwiGlu];
        kernel.launch(gpu, kernel.covering(32 * shape.units()), arguments)
    }
}

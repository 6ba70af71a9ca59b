use anyhow::Result;

use super::matrix::with_format;
use super::{EngineMatrix, Epilogue, MatrixShape};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Variant, kernels};
use crate::quant::Format;

kernels! {
    "quantize.cu";
    quantize(QuantizeParams { weights: Buffer<f32>, rows: usize, columns: usize, blocks: Buffer<u8> });
}

kernels! {
    "repack.cu";
    pack_units(PackUnitsParams { blocks: Buffer<u8>, units: Buffer<u8>, rows: usize, columns: usize, gated: bool });
    unpack_units(UnpackUnitsParams {
        units: Buffer<u8>,
        matrix: Buffer<Half>,
        rows: usize,
        columns: usize,
        gated: bool,
    });
}

/// The threads that make one of ggml's blocks, and those that move one unit.
const BLOCK_LANES: usize = 16;
const UNIT_LANES: usize = 32;

/// From f32 weights to ggml's blocks, to the engine's units, and back to 16 bits.
pub struct Quantize {
    quantize: Kernel<QuantizeParams>,
    pack: Kernel<PackUnitsParams>,
    unpack: Kernel<UnpackUnitsParams>,
}

impl Quantize {
    pub fn new(compiler: &Compiler, format: Format) -> Self {
        let variant = with_format(Variant::new(128), format);
        let searching = variant.clone().define("BLOCK_LANES", BLOCK_LANES).without_fused_multiply_add();
        Self {
            quantize: compiler.kernel(&searching),
            pack: compiler.kernel(&variant),
            unpack: compiler.kernel(&variant),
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
        let shape @ MatrixShape { rows, columns, epilogue, .. } = to.shape;
        let blocks = blocks.first(Self::block_bytes(shape));
        let params = QuantizeParams { weights: weights.first(rows * columns), rows, columns, blocks };
        self.quantize.launch(gpu, self.quantize.covering(BLOCK_LANES * Self::blocks(shape)), params)?;
        let units = to.bytes.first(shape.bytes());
        let params = PackUnitsParams { blocks, units, rows, columns, gated: epilogue == Epilogue::SwiGlu };
        self.pack.launch(gpu, self.pack.covering(UNIT_LANES * shape.units()), params)
    }

    pub fn dequantize(&self, gpu: &Gpu, from: EngineMatrix, to: Buffer<Half>) -> Result<()> {
        let shape @ MatrixShape { rows, columns, epilogue, .. } = from.shape;
        let params = UnpackUnitsParams {
            units: from.bytes.first(shape.bytes()),
            matrix: to.first(rows * columns),
            rows,
            columns,
            gated: epilogue == Epilogue::SwiGlu,
        };
        self.unpack.launch(gpu, self.unpack.covering(UNIT_LANES * shape.units()), params)
    }
}

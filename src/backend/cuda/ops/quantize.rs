use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::matrix::with_units;
use super::{EngineMatrix, Epilogue, MatrixShape, UnitFormat};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Half, Kernel, Variant, kernels};
use crate::quant::Format;

kernels! {
    "quantize.cu";
    quantize(QuantizeParams { weights: Buffer<f32>, rows: usize, columns: usize, blocks: Buffer<u8> });
}

kernels! {
    "repack.cu";
    pack_units(PackUnitsParams {
        blocks: Buffer<u8>,
        units: Buffer<u8>,
        first_row: usize,
        given_rows: usize,
        rows: usize,
        columns: usize,
        gated: bool,
    });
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

/// Rows of a matrix that share a format. They start at a whole or a half band, and are stored in ascending order.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    pub range: Range<usize>,
    pub format: Format,
}

impl Rows {
    pub fn block_bytes(&self, columns: usize) -> usize {
        self.range.len() * self.format.row_bytes(columns)
    }
}

/// From f32 weights to ggml's blocks, to the engine's units, and back to 16 bits.
#[derive(Default)]
pub struct Quantize {
    quantize: HashMap<Format, Kernel<QuantizeParams>>,
    pack: HashMap<(Format, UnitFormat), Kernel<PackUnitsParams>>,
    unpack: HashMap<UnitFormat, Kernel<UnpackUnitsParams>>,
}

impl Quantize {
    /// For rows of each format, in a matrix of the units beside it.
    pub fn new(compiler: &Compiler, formats: impl IntoIterator<Item = (Format, UnitFormat)>) -> Self {
        let mut kernels = Self::default();
        for (format, units) in formats.into_iter().filter(|&(_, units)| units != UnitFormat::NATIVE) {
            let blocks = with_blocks(Variant::new(128), format);
            if format.is_k_quant() {
                let searching = blocks.clone().define("BLOCK_LANES", BLOCK_LANES).without_fused_multiply_add();
                kernels.quantize.entry(format).or_insert_with(|| compiler.kernel(&searching));
            }
            let repacking = with_units(blocks, units);
            kernels.pack.entry((format, units)).or_insert_with(|| compiler.kernel(&repacking));
            kernels.unpack.entry(units).or_insert_with(|| compiler.kernel(&repacking));
        }
        kernels
    }

    /// `weights` has only these rows, whose format is a K-quant. Leaves ggml's blocks in `blocks`.
    pub fn run(
        &self,
        gpu: &Gpu,
        weights: Buffer<f32>,
        rows: &Rows,
        blocks: Buffer<u8>,
        to: EngineMatrix,
    ) -> Result<()> {
        let (kernel, count, columns) = (&self.quantize[&rows.format], rows.range.len(), to.shape.columns);
        let blocks = blocks.first(rows.block_bytes(columns));
        let params = QuantizeParams { weights: weights.first(count * columns), rows: count, columns, blocks };
        kernel.launch(gpu, kernel.covering(BLOCK_LANES * count * columns.div_ceil(Format::BLOCK)), params)?;
        self.pack(gpu, rows, blocks, to)
    }

    /// Every code and scale stays as it is.
    pub fn pack(&self, gpu: &Gpu, given: &Rows, blocks: Buffer<u8>, to: EngineMatrix) -> Result<()> {
        let shape @ MatrixShape { format, rows, columns, epilogue } = to.shape;
        let params = PackUnitsParams {
            blocks: blocks.first(given.block_bytes(columns)),
            units: to.bytes.first(shape.bytes()),
            first_row: given.range.start,
            given_rows: given.range.len(),
            rows,
            columns,
            gated: epilogue == Epilogue::SwiGlu,
        };
        let kernel = &self.pack[&(given.format, format)];
        kernel.launch(gpu, kernel.covering(UNIT_LANES * shape.units()), params)
    }

    pub fn dequantize(&self, gpu: &Gpu, from: EngineMatrix, to: Buffer<Half>) -> Result<()> {
        let shape @ MatrixShape { format, rows, columns, epilogue } = from.shape;
        let params = UnpackUnitsParams {
            units: from.bytes.first(shape.bytes()),
            matrix: to.first(rows * columns),
            rows,
            columns,
            gated: epilogue == Epilogue::SwiGlu,
        };
        let kernel = &self.unpack[&format];
        kernel.launch(gpu, kernel.covering(UNIT_LANES * shape.units()), params)
    }
}

/// What ggml_blocks.cuh needs to know.
fn with_blocks(variant: Variant, format: Format) -> Variant {
    variant
        .define("BITS", format.bits())
        .define("BLOCK_WEIGHTS", format.block_weights())
        .define("BLOCK_BYTES", format.block_bytes())
        .define("GROUP", format.group())
        .flag("HAS_MIN", format.has_min())
}

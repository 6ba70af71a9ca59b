//! A weight matrix as the engine holds it.

use super::SLAB_WIDTH;
use crate::backend::cuda::runtime::{Buffer, Half, Variant};
use crate::quant::Format;

/// The rows of one warp's tensor-core operand. A unit is one slab of a band; see weight_tiles.cuh.
pub(super) const BAND_ROWS: usize = 16;

/// What the product with a matrix does with its result; see `Output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    Store,
    Residual,
    SwiGlu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    pub format: Format,
    /// With `SwiGlu`, the gate's rows are followed by as many of the up projection.
    pub epilogue: Epilogue,
    pub rows: usize,
    pub columns: usize,
}

impl MatrixShape {
    pub fn bands(self) -> usize {
        self.rows.div_ceil(BAND_ROWS)
    }

    pub fn slabs(self) -> usize {
        self.columns / SLAB_WIDTH
    }

    pub fn units(self) -> usize {
        self.bands() * self.slabs()
    }

    pub fn bytes(self) -> usize {
        match self.format {
            Format::Native => self.rows * self.columns * size_of::<Half>(),
            _ => self.units() * unit_bytes(self.format),
        }
    }
}

/// Row-major halves if native, else units.
#[derive(Clone, Copy)]
pub struct EngineMatrix {
    pub shape: MatrixShape,
    pub bytes: Buffer<u8>,
}

/// A unit's codes, and for each group in each of its rows a 16-bit scale, with an offset if the format has mins.
pub(super) fn unit_bytes(format: Format) -> usize {
    let groups = if format == Format::Native { 0 } else { BAND_ROWS * SLAB_WIDTH.div_ceil(format.group()) };
    let group_bytes = size_of::<Half>() * if format.has_min() { 2 } else { 1 };
    BAND_ROWS * SLAB_WIDTH * format.bits() / 8 + groups * group_bytes
}

/// What ggml_blocks.cuh and weight_tiles.cuh need to know.
pub(super) fn with_format(variant: Variant, format: Format) -> Variant {
    variant
        .define("BITS", format.bits())
        .define("BLOCK_BYTES", format.block_bytes())
        .define("GROUP", format.group())
        .flag("HAS_MIN", format.has_min())
        .define("UNIT_BYTES", unit_bytes(format))
}

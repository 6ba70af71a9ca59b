//! A weight matrix as the engine holds it.

use super::{LowRankTerm, Prefetch, SLAB_WIDTH};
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

/// How a unit holds its weights. Any of ggml's formats fits, unchanged, in one that is at least as fine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnitFormat {
    bits: usize,
    /// Columns that share a scale.
    group: usize,
    has_min: bool,
}

impl UnitFormat {
    pub const NATIVE: Self = Self { bits: 16, group: SLAB_WIDTH, has_min: false };

    /// The smallest that holds them all.
    pub fn holding(formats: impl IntoIterator<Item = Format>) -> Self {
        let widen = |units: Self, format: Format| Self {
            bits: units.bits.max(format.bits()),
            group: units.group.min(format.group()),
            has_min: units.has_min || format.has_min(),
        };
        let units = formats.into_iter().fold(Self { bits: 0, ..Self::NATIVE }, widen);
        if units.bits == Self::NATIVE.bits { Self::NATIVE } else { units }
    }

    /// A unit's codes, and for each group in each of its rows a 16-bit scale, with an offset if there are mins.
    pub(super) fn unit_bytes(self) -> usize {
        let groups = if self == Self::NATIVE { 0 } else { BAND_ROWS * SLAB_WIDTH / self.group };
        let group_bytes = size_of::<Half>() * if self.has_min { 2 } else { 1 };
        BAND_ROWS * SLAB_WIDTH * self.bits / 8 + groups * group_bytes
    }
}

impl From<Format> for UnitFormat {
    fn from(format: Format) -> Self {
        Self::holding([format])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    pub format: UnitFormat,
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
            UnitFormat::NATIVE => self.rows * self.columns * size_of::<Half>(),
            _ => self.units() * self.format.unit_bytes(),
        }
    }
}

/// Row-major halves if native, else units.
#[derive(Clone, Copy)]
pub struct EngineMatrix {
    pub shape: MatrixShape,
    pub bytes: Buffer<u8>,
    /// Only a product reads it.
    pub low_rank: LowRankTerm,
    pub prefetch: Prefetch,
}

impl EngineMatrix {
    pub fn new(shape: MatrixShape, bytes: Buffer<u8>) -> Self {
        Self { shape, bytes, low_rank: LowRankTerm::default(), prefetch: Prefetch::default() }
    }

    /// So many of its rows, from the start of a band on.
    pub fn rows(self, first: usize, rows: usize) -> Self {
        assert!(first.is_multiple_of(BAND_ROWS) && self.shape.epilogue != Epilogue::SwiGlu);
        Self::new(
            MatrixShape { rows, ..self.shape },
            self.bytes.skip(MatrixShape { rows: first, ..self.shape }.bytes()),
        )
    }
}

/// What weight_tiles.cuh needs to know.
pub(super) fn with_units(variant: Variant, format: UnitFormat) -> Variant {
    variant
        .define("UNIT_BITS", format.bits)
        .define("UNIT_GROUP", format.group)
        .flag("UNIT_HAS_MIN", format.has_min)
        .define("UNIT_BYTES", format.unit_bytes())
}

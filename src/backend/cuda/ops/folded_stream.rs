use crate::backend::cuda::runtime::{Buffer, Carver, Half, Variant};

/// The engine's residual stream, with the next RMSNorm folded in; see folded_norm.cuh.
#[derive(Clone, Copy)]
pub struct FoldedStream {
    /// `[tokens, hidden]`
    pub residual: Buffer<f32>,
    /// `[tokens, hidden]`: the residual times the norm's weight and `SCALE`.
    pub weighted: Buffer<Half>,
    /// `[tokens, hidden / SQUARES_WIDTH]`: the residual's sums of squares.
    pub squares: Buffer<f32>,
}

impl FoldedStream {
    /// Keeps a stream that is not yet normalised within fp16's range.
    pub const SCALE: f32 = 1.0 / 16.0;
    pub const SQUARES_WIDTH: usize = 64;

    pub fn carve(carver: &mut Carver, elements: usize) -> Self {
        Self {
            residual: carver.take(elements),
            weighted: carver.take(elements),
            squares: carver.take(elements / Self::SQUARES_WIDTH),
        }
    }

    pub(super) fn first(self, elements: usize) -> Self {
        Self {
            residual: self.residual.first(elements),
            weighted: self.weighted.first(elements),
            squares: self.squares.first(elements / Self::SQUARES_WIDTH),
        }
    }
}

pub(super) fn with_folded_norm(variant: Variant, zero_centered_norms: bool) -> Variant {
    variant
        .flag("ZERO_CENTERED_NORMS", zero_centered_norms)
        .define_f32("FOLDED_SCALE", FoldedStream::SCALE)
        .define("SQUARES_WIDTH", FoldedStream::SQUARES_WIDTH)
}

use crate::backend::cuda::runtime::{Buffer, Carver, Target};

/// Where the blocks of a split-K product, or of split-KV attention, leave their partial results.
#[derive(Clone, Copy)]
pub struct Workspace {
    pub partials: Buffer<f32>,
    /// One counter for each result, which finds the last of its blocks. Zero between kernels.
    pub arrivals: Buffer<u32>,
}

impl Workspace {
    /// Work is only split until it fills the card, so the card's size bounds these. They have room to spare, and
    /// the launchers check their lengths.
    pub fn carve(carver: &mut Carver, target: Target) -> Self {
        const PARTIALS_PER_SM: usize = 34 << 10;
        const RESULTS_PER_SM: usize = 32;
        Self {
            partials: carver.take(target.multiprocessors * PARTIALS_PER_SM),
            arrivals: carver.take(target.multiprocessors * RESULTS_PER_SM),
        }
    }
}

//! An NVIDIA card with the libraries that it needs.

use anyhow::Result;

use super::room::Room;
use super::runtime::{Card, load_libraries};
use super::{CudaBackend, plan};
use crate::backend::{Backend, Device, MemoryPlan, Planned, Setup};
use crate::model::WeightSource;

pub struct Cuda {
    pub(super) card: Card,
    nvrtc: String,
    cublas_lt: String,
}

impl Cuda {
    /// `None` with no driver or no card. A card without its libraries is an error, never a silent fall to the CPU.
    pub fn find(ordinal: usize) -> Result<Option<Self>> {
        let Some(card) = Card::find(ordinal)? else { return Ok(None) };
        let [nvrtc, cublas_lt] = load_libraries(card.driver.0, card.target)?;
        Ok(Some(Self { card, nvrtc, cublas_lt }))
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        self.card.name.clone()
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn details(&self) -> Vec<String> {
        let Card { driver: (major, minor), target, .. } = self.card;
        let kernels = if target.hopper { "Hopper" } else { "baseline" };
        vec![
            format!("sm_{} with the {kernels} kernels, on a driver for CUDA {major}.{minor}", target.architecture),
            format!("{} SMs, with {} KiB of shared memory a block", target.multiprocessors, target.shared_bytes >> 10),
            format!("NVRTC: {}", self.nvrtc),
            format!("cuBLASLt: {}", self.cublas_lt),
        ]
    }

    fn plan(&self, setup: &Setup) -> Result<Planned> {
        plan::plan(setup, Room::on(&self.card, setup)?)
    }

    fn load(&self, setup: &Setup, plan: MemoryPlan, weights: &dyn WeightSource) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CudaBackend::load(&self.card, setup, plan, weights)?))
    }
}

//! The memory that a plan may use, on the card and on the host.

use anyhow::Result;

use super::runtime::Card;
use crate::backend::{Setup, host};

pub const GIB: usize = 1 << 30;
/// For the CUDA context, the kernels, graphs and cuBLASLt. About half is taken before free memory can be read.
pub const OVERHEAD_BYTES: usize = GIB;
/// Left for windows that open during a run.
const DESKTOP_BYTES: usize = GIB;
/// For the rest of this process, and for the system.
pub const HOST_OVERHEAD_BYTES: usize = 2 * GIB;

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The most that the run may take, with `OVERHEAD_BYTES`.
    pub gpu_bytes: usize,
    pub has_display: bool,
    /// What the host has available, where that is known.
    pub host_bytes: Option<usize>,
    /// The card's memory is the host's, so nothing is gained by moving state there.
    pub is_integrated: bool,
}

impl Room {
    /// A card that nothing else uses, in a host that is large enough.
    pub const fn of_size(gpu_bytes: usize) -> Self {
        Self { gpu_bytes, has_display: false, host_bytes: None, is_integrated: false }
    }

    pub fn on(card: &Card, setup: &Setup) -> Result<Self> {
        let host_bytes = host::available_memory().map(|bytes| bytes as usize);
        let gpu_bytes = match host_bytes {
            // The driver would count the page cache as used.
            Some(available) if card.is_integrated => beside_the_host(setup, available, host::total_memory()),
            _ => card.memory()?.0 + OVERHEAD_BYTES / 2,
        };
        Ok(Self { gpu_bytes, has_display: card.has_display, host_bytes, is_integrated: card.is_integrated })
    }

    /// The most that the run can have.
    pub fn limit(self, setup: &Setup) -> usize {
        setup.memory.gib.map_or(self.gpu_bytes, |gib| self.gpu_bytes.min((gib * GIB as f64) as usize))
    }

    /// What a new plan fills. Whoever sets `memory.gib` has decided what to leave for the desktop.
    pub fn budget(self, setup: &Setup) -> usize {
        let spares_desktop = self.has_display && setup.memory.gib.is_none();
        self.limit(setup).saturating_sub(if spares_desktop { DESKTOP_BYTES } else { 0 })
    }
}

/// What is left for an integrated GPU, as saves draw on the same pool.
fn beside_the_host(setup: &Setup, available: usize, total: Option<u64>) -> usize {
    let saved = setup.training.map_or(0, |_| setup.trained_layout().elements());
    let saves = host::arrays_held_by_a_save(saved, total) * saved * size_of::<f32>();
    available.saturating_sub(saves + HOST_OVERHEAD_BYTES)
}

#[test]
fn an_integrated_gpu_leaves_room_for_saves() {
    let config = crate::model::Config::read("bench/qwen3-0.6b.json".as_ref()).unwrap();
    let setup = crate::recipe::Recipe::default().setup(&config, 100);
    let (array, left) = (4 * setup.trained_layout().elements(), 12 * GIB - HOST_OVERHEAD_BYTES);
    assert_eq!(beside_the_host(&setup, 12 * GIB, Some(128 << 30)), left - 3 * array);
    assert_eq!(beside_the_host(&setup, 12 * GIB, Some(12 << 30)), left - array);
    assert_eq!(beside_the_host(&Setup { training: None, ..setup }, 12 * GIB, None), left);
}

//! Finds a card, and asks the driver about it.

use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, result, sys};

use super::Target;
use crate::error::bad_input;

const CARD_LIMITS: &str = "GRPO_CARD_LIMITS";

#[derive(Clone)]
pub struct Card {
    pub(super) context: Arc<CudaContext>,
    pub name: String,
    /// The newest CUDA version that the driver runs, as major and minor.
    pub driver: (u32, u32),
    pub target: Target,
    pub l2_bytes: usize,
    /// A desktop draws on it, and takes more or less of its memory as windows come and go.
    pub has_display: bool,
    /// It has no memory of its own, and uses the host's.
    pub is_integrated: bool,
}

impl Card {
    /// `None` without a driver or without any card.
    pub fn find(ordinal: usize) -> Result<Option<Self>> {
        use sys::CUdevice_attribute::*;
        use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
        // SAFETY: only loads the driver's library, whose initialiser has no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Ok(None);
        }
        match result::init() {
            Err(error) if matches!(error.0, CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY) => return Ok(None),
            started => started.context("the NVIDIA driver did not start; `--set device=cpu` trains without it")?,
        }
        let cards = CudaContext::device_count()? as usize;
        if ordinal >= cards {
            return Err(bad_input!("device = \"cuda:{ordinal}\", but this machine has {cards} cards, numbered from 0"));
        }
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        let driver = (version as u32 / 1000, version as u32 % 1000 / 10);
        ensure!(
            driver.0 >= 12,
            "the NVIDIA driver runs CUDA {}.{}; update it to one for CUDA 12 or later",
            driver.0,
            driver.1
        );

        let context = CudaContext::new(ordinal).context("opening the GPU")?;
        // Tracking would make each new stream wait for the whole card, which breaks a capture on another thread.
        // SAFETY: it only orders the uses of cudarc's own buffers, and we make none.
        unsafe { context.disable_event_tracking() };
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        ensure!(major >= 8, "{name} has compute capability {major}.{minor}; grpo needs 8.0 (Ampere) or later");
        let mut target = Target {
            architecture: (10 * major + minor) as u32,
            hopper: major == 9 && env::var_os("GRPO_BASELINE_KERNELS").is_none(),
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        };
        if let Some(limits) = env::var_os(CARD_LIMITS) {
            target = impose(target, &limits.to_string_lossy())?;
        }
        // The driver limits a kernel's time only where it would freeze a screen. Under WSL the desktop is Windows'.
        let is_wsl = fs::read_to_string("/proc/sys/kernel/osrelease").is_ok_and(|kernel| kernel.contains("microsoft"));
        let has_display = is_wsl || context.attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0;
        let is_integrated = context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let l2_bytes = context.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize;
        Ok(Some(Self { context, name, driver, target, l2_bytes, has_display, is_integrated }))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context.bind_to_thread()?;
        Ok(result::mem_get_info()?)
    }
}

/// Another card's count of SMs and KiB of shared memory, as in `128,99`. Such a card takes the baseline kernels.
fn impose(target: Target, limits: &str) -> Result<Target> {
    let most_kib = target.shared_bytes >> 10;
    let numbers: Result<Vec<usize>, _> = limits.split(',').map(|number| number.trim().parse()).collect();
    match numbers.as_deref() {
        Ok(&[multiprocessors @ 1..=1024, kib]) if (99..=most_kib).contains(&kib) => {
            Ok(Target { multiprocessors, shared_bytes: kib << 10, hopper: false, ..target })
        }
        _ => Err(bad_input!(
            "{CARD_LIMITS} is {limits:?}, but must be a count of SMs and from 99 to {most_kib} KiB of shared memory, \
             as in 128,99 for an RTX 4090"
        )),
    }
}

#[test]
fn a_smaller_cards_limits_can_be_imposed() {
    let h100 = Target { architecture: 90, hopper: true, multiprocessors: 132, shared_bytes: 227 << 10 };
    let Target { architecture, hopper, multiprocessors, shared_bytes } = impose(h100, "170, 99").unwrap();
    assert_eq!((architecture, hopper, multiprocessors, shared_bytes), (90, false, 170, 99 << 10));
    for limits in ["4090", "0,99", "128,228", "128,99,1", "128,99k"] {
        assert!(impose(h100, limits).unwrap_err().to_string().contains("from 99 to 227 KiB"), "{limits}");
    }
}

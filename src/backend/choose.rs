//! Opens the device that a recipe asks for.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Device;
use super::cpu::Cpu;
use super::cuda::Cuda;
use crate::error::bad_input;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceChoice {
    /// The first card, or the CPU where there is none.
    Auto,
    Cpu,
    Cuda(usize),
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| format!("unknown device `{name}`, expected auto, cpu, cuda or cuda:N")),
        }
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        match choice {
            DeviceChoice::Auto => "auto".into(),
            DeviceChoice::Cpu => "cpu".into(),
            DeviceChoice::Cuda(0) => "cuda".into(),
            DeviceChoice::Cuda(ordinal) => format!("cuda:{ordinal}"),
        }
    }
}

pub fn open(choice: DeviceChoice) -> Result<Box<dyn Device>> {
    match choice {
        DeviceChoice::Cpu => Ok(Box::new(Cpu)),
        DeviceChoice::Auto => Ok(find_card(0)?.unwrap_or_else(|| Box::new(Cpu))),
        DeviceChoice::Cuda(ordinal) => find_card(ordinal)?.ok_or_else(|| {
            bad_input!("`device` asks for CUDA card {ordinal}, but there is no NVIDIA driver or no such card")
        }),
    }
}

fn find_card(ordinal: usize) -> Result<Option<Box<dyn Device>>> {
    Ok(Cuda::find(ordinal)?.map(|card| Box::new(card) as Box<dyn Device>))
}

/// Starting CUDA takes about a second, so `work` runs meanwhile. A device that is `ready` is used as it is.
pub fn open_beside<T: Send>(
    choice: DeviceChoice,
    ready: Option<Box<dyn Device>>,
    work: impl FnOnce() -> T + Send,
) -> (Result<Box<dyn Device>>, T) {
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        let device = ready.map_or_else(|| open(choice), Ok);
        (device, worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

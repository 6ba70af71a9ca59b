//! The host's memory, and what a run takes of it.

use std::fs;

use super::{MemoryPlan, Setup};

/// The machine's memory in bytes, or its container's limit where that is lower.
pub fn total_memory() -> Option<u64> {
    within_container(proc_bytes("/proc/meminfo", "MemTotal:"))
}

/// What can be had without swapping. Unlike free memory, it includes the page cache.
pub fn available_memory() -> Option<u64> {
    within_container(proc_bytes("/proc/meminfo", "MemAvailable:"))
}

fn within_container(bytes: Option<u64>) -> Option<u64> {
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    bytes.into_iter().chain(limit).min()
}

/// A figure in kB from one of Linux's status files.
pub(super) fn proc_bytes(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let figure = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(figure.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
}

/// How many of a checkpoint's three f32 arrays a save holds at once: all, if they fit in half of `memory`.
pub fn arrays_held_by_a_save(elements: usize, memory: Option<u64>) -> usize {
    if memory.is_none_or(|bytes| (3 * size_of::<f32>() * elements) as u64 <= bytes / 2) { 3 } else { 1 }
}

/// What saves may draw on, once the run is loaded. Pinned memory is not theirs.
pub fn memory_for_saves(plan: MemoryPlan, setup: &Setup) -> Option<u64> {
    if !plan.host_optimizer {
        return total_memory();
    }
    // A container's limit does not tell what is in use.
    let state = (3 * size_of::<f32>() * setup.trained_layout().elements()) as u64;
    Some(available_memory()?.min(total_memory()?.saturating_sub(state)))
}

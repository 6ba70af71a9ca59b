//! Page-locked host memory, which the card copies from and to while the host goes on.

use std::{ptr, slice};

use anyhow::{Context, Result};
use cudarc::driver::{result, sys};
use rayon::prelude::*;

use super::{Buffer, Gpu};

/// Values that one thread fills or copies at a time.
const PIECE: usize = 1 << 18;

/// Owns nothing: the memory lasts as long as the `Gpu` that pinned it.
#[derive(Clone, Copy)]
pub struct HostBuffer {
    start: *mut f32,
    len: usize,
}

impl Default for HostBuffer {
    fn default() -> Self {
        Self { start: ptr::dangling_mut(), len: 0 }
    }
}

impl HostBuffer {
    pub fn len(self) -> usize {
        self.len
    }

    #[track_caller]
    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len, "elements {start}..{} of a host buffer of {}", start + len, self.len);
        Self { start: self.start.wrapping_add(start), len }
    }
}

impl Gpu {
    /// Zeroed memory that lasts as long as `self`.
    pub fn pin(&self, len: usize) -> Result<HostBuffer> {
        if len == 0 {
            return Ok(HostBuffer::default());
        }
        let bytes = len * size_of::<f32>();
        // SAFETY: the memory is filled below, and freed on drop.
        let start = unsafe { result::malloc_host(bytes, 0) }.with_context(|| format!("pinning {} MiB", bytes >> 20))?;
        self.pinned.borrow_mut().push(start);
        // SAFETY: the allocation holds this many values, and nothing else refers to it yet.
        let values = unsafe { slice::from_raw_parts_mut(start.cast::<std::mem::MaybeUninit<f32>>(), len) };
        values.par_chunks_mut(PIECE).for_each(|piece| piece.fill(std::mem::MaybeUninit::zeroed()));
        Ok(HostBuffer { start: start.cast(), len })
    }

    /// Fills the start of `to`.
    pub fn copy_from_host(&self, from: HostBuffer, to: Buffer<f32>) -> Result<()> {
        let to = to.first(from.len);
        // SAFETY: both hold this many bytes, and the host touches pinned memory only after it has synchronized.
        Ok(unsafe { sys::cuMemcpyHtoDAsync_v2(to.address(), from.start.cast(), to.bytes(), self.stream()) }.result()?)
    }

    /// Takes the start of `from`.
    pub fn copy_to_host(&self, from: Buffer<f32>, to: HostBuffer) -> Result<()> {
        let from = from.first(to.len);
        // SAFETY: as in `copy_from_host`.
        Ok(unsafe { sys::cuMemcpyDtoHAsync_v2(to.start.cast(), from.address(), from.bytes(), self.stream()) }
            .result()?)
    }

    /// Waits for all earlier work.
    pub fn read_host(&self, from: HostBuffer, into: &mut [f32]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the values are initialised, no copy is under way, and the slice does not outlive this call.
        copy_on_all_cores(unsafe { slice::from_raw_parts(from.start, from.len) }, into);
        Ok(())
    }

    /// Waits for all earlier work.
    pub fn write_host(&self, values: &[f32], to: HostBuffer) -> Result<()> {
        self.synchronize()?;
        // SAFETY: as in `read_host`.
        copy_on_all_cores(values, unsafe { slice::from_raw_parts_mut(to.start, to.len) });
        Ok(())
    }
}

fn copy_on_all_cores(from: &[f32], to: &mut [f32]) {
    assert_eq!(from.len(), to.len());
    to.par_chunks_mut(PIECE).zip(from.par_chunks(PIECE)).for_each(|(to, from)| to.copy_from_slice(from));
}

//! Typed ranges of device memory.

use std::marker::PhantomData;

/// bf16 or fp16, as the run's precision says.
pub type Half = u16;

/// Owns nothing: the memory lasts as long as the `Gpu` that allocated it.
#[derive(Debug, PartialEq)]
pub struct Buffer<T> {
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Buffer<T> {}

/// Empty, and a null pointer to a kernel.
impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self::at(0, 0)
    }
}

impl<T> Buffer<T> {
    pub(super) fn at(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    pub(super) fn address(self) -> u64 {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn bytes(self) -> usize {
        self.len * size_of::<T>()
    }

    #[track_caller]
    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len, "elements {start}..{} of a device buffer of {}", start + len, self.len);
        Self::at(self.address + (start * size_of::<T>()) as u64, len)
    }

    /// Launchers pass every buffer through this, with the length that their kernel touches.
    #[track_caller]
    pub fn first(self, len: usize) -> Self {
        self.slice(0, len)
    }

    #[track_caller]
    pub fn skip(self, start: usize) -> Self {
        self.slice(start, self.len.saturating_sub(start))
    }

    pub fn cast<U>(self) -> Buffer<U> {
        Buffer::at(self.address, self.bytes() / size_of::<U>())
    }
}

/// Cuts one allocation into buffers. Over no memory it only counts, so the plan and the layout are the same code.
pub struct Carver {
    memory: Buffer<u8>,
    used: usize,
}

impl Carver {
    const ALIGNMENT: usize = 256;

    pub fn new(memory: Buffer<u8>) -> Self {
        Self { memory, used: 0 }
    }

    /// The bytes that `carve` takes.
    pub fn measure<T>(carve: impl FnOnce(&mut Self) -> T) -> usize {
        Self::dry_run(carve).1
    }

    /// Also returns what `carve` made, whose buffers have lengths but no memory.
    pub fn dry_run<T>(carve: impl FnOnce(&mut Self) -> T) -> (T, usize) {
        let mut carver = Self::new(Buffer::at(0, usize::MAX));
        (carve(&mut carver), carver.used)
    }

    pub fn take<T>(&mut self, len: usize) -> Buffer<T> {
        let start = self.used.next_multiple_of(Self::ALIGNMENT);
        self.used = start + len * size_of::<T>();
        self.memory.slice(start, len * size_of::<T>()).cast()
    }
}

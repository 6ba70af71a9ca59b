//! One stream of work on a card, with the memory and modules that the work uses.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use cudarc::driver::{CudaStream, result, sys};
use rayon::prelude::*;

use super::compiler::Cubin;
use super::kernel::Entry;
use super::{Buffer, Card, Carver};

/// Large downloads pass through two pinned buffers of this size, which is several times faster than a direct copy.
const STAGING_BYTES: usize = 32 << 20;

/// Read while a graph is captured, and written around calls that wait for the whole card, which would break a capture
/// on another thread.
static CAPTURES: RwLock<()> = RwLock::new(());

pub(super) fn between_captures() -> impl Sized {
    CAPTURES.write()
}

/// Stays on the thread that made it.
pub struct Gpu {
    pub card: Card,
    stream: Arc<CudaStream>,
    /// The stream that takes new work: `stream`, or during `overlap` one of its side streams.
    current: Cell<sys::CUstream>,
    staging: *mut u8,
    pub(super) pinned: RefCell<Vec<*mut c_void>>,
    allocations: RefCell<Vec<sys::CUdeviceptr>>,
    modules: RefCell<HashMap<usize, (Cubin, sys::CUmodule)>>,
    /// By their cubin's identity and their name.
    functions: RefCell<HashMap<(usize, &'static str), sys::CUfunction>>,
    /// During a capture, the kernels that it has left out because they are not loaded.
    left_out: RefCell<Option<Vec<Entry>>>,
}

impl Gpu {
    /// Enough for a copy each way, a kernel, and one that waits its turn.
    pub const SIDE_STREAMS: usize = 4;

    pub fn new(card: &Card) -> Result<Self> {
        let stream = card.context.new_stream()?;
        // SAFETY: the memory is read only after a copy has filled it, and is freed on drop.
        let staging = unsafe { result::malloc_host(2 * STAGING_BYTES, 0) }?;
        Ok(Self {
            card: card.clone(),
            current: Cell::new(stream.cu_stream()),
            stream,
            staging: staging.cast(),
            pinned: RefCell::new(vec![staging]),
            allocations: RefCell::default(),
            modules: RefCell::default(),
            functions: RefCell::default(),
            left_out: RefCell::default(),
        })
    }

    pub(super) fn stream(&self) -> sys::CUstream {
        self.current.get()
    }

    /// Runs `work` on each item with the index of a side stream, and waits for all of it. A stream's items run in
    /// order, while those of different streams overlap. `work` may only launch and copy.
    pub fn overlap<T>(&self, items: impl Iterator<Item = T>, work: impl Fn(T, usize) -> Result<()>) -> Result<()> {
        self.synchronize()?;
        let streams = (0..Self::SIDE_STREAMS).map(|_| self.card.context.new_stream()).collect::<Result<Vec<_>, _>>()?;
        let queued = items.zip((0..Self::SIDE_STREAMS).cycle()).try_for_each(|(item, index)| {
            self.current.set(streams[index].cu_stream());
            work(item, index)
        });
        self.current.set(self.stream.cu_stream());
        let finished: Vec<_> = streams.iter().map(|stream| stream.synchronize()).collect();
        queued?;
        finished.into_iter().try_for_each(|result| result.context("the GPU reported an error"))
    }

    /// Loads the kernel at its first use. `None` if that is during a capture, which then starts again.
    pub(super) fn function(&self, entry: &Entry) -> Result<Option<sys::CUfunction>> {
        use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as MAX_SHARED_BYTES;
        let Entry { cubin, name, shared_bytes } = entry;
        if let Some(&function) = self.functions.borrow().get(&(cubin.identity(), *name)) {
            return Ok(Some(function));
        }
        if let Some(left_out) = self.left_out.borrow_mut().as_mut() {
            left_out.push(entry.clone());
            return Ok(None);
        }
        let most = self.card.target.shared_bytes;
        ensure!(*shared_bytes <= most, "{name} takes {shared_bytes} bytes of shared memory, and the card has {most}");
        let (module, mut function) = (self.module(cubin)?, ptr::null_mut());
        // SAFETY: the module lives as long as `self`, and the name is a C string.
        unsafe {
            sys::cuModuleGetFunction(&mut function, module, CString::new(*name)?.as_ptr()).result()?;
            sys::cuFuncSetAttribute(function, MAX_SHARED_BYTES, *shared_bytes as i32).result()?;
        }
        self.functions.borrow_mut().insert((cubin.identity(), name), function);
        Ok(Some(function))
    }

    fn module(&self, cubin: &Cubin) -> Result<sys::CUmodule> {
        let mut modules = self.modules.borrow_mut();
        if let Some(&(_, module)) = modules.get(&cubin.identity()) {
            return Ok(module);
        }
        // SAFETY: the bytes are a whole cubin from NVRTC.
        let module = unsafe { result::module::load_data(cubin.wait()?.as_ptr().cast()) }?;
        modules.insert(cubin.identity(), (cubin.clone(), module));
        Ok(module)
    }

    /// Zeroed memory that lasts as long as `self`.
    pub fn allocate<T>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = (len * size_of::<T>()).max(1);
        // SAFETY: the address is only ever handed back to the driver.
        let address = unsafe { result::malloc_sync(bytes) }
            .with_context(|| format!("allocating {} MiB on the GPU; is another program using it?", bytes >> 20))?;
        self.allocations.borrow_mut().push(address);
        let buffer = Buffer::at(address, len);
        self.clear(buffer)?;
        Ok(buffer)
    }

    /// Allocates what `carve` takes.
    pub fn carve<T>(&self, carve: impl Fn(&mut Carver) -> T) -> Result<T> {
        Ok(carve(&mut Carver::new(self.allocate(Carver::measure(&carve))?)))
    }

    pub fn clear<T>(&self, buffer: Buffer<T>) -> Result<()> {
        // SAFETY: a buffer lies within one allocation.
        Ok(unsafe { result::memset_d8_async(buffer.address(), 0, buffer.bytes(), self.stream()) }?)
    }

    pub fn copy<T>(&self, from: Buffer<T>, to: Buffer<T>) -> Result<()> {
        // SAFETY: both buffers hold this many bytes.
        Ok(unsafe {
            result::memcpy_dtod_async(to.first(from.len()).address(), from.address(), from.bytes(), self.stream())
        }?)
    }

    /// Fills the start of `to`, and returns that part.
    pub fn upload<T: Pod>(&self, from: &[T], to: Buffer<T>) -> Result<Buffer<T>> {
        let to = to.first(from.len());
        // SAFETY: the lengths agree, and the driver has read pageable memory by the time it returns.
        unsafe { result::memcpy_htod_async(to.address(), from, self.stream()) }?;
        Ok(to)
    }

    /// Waits for all earlier work.
    pub fn download<T: Pod>(&self, from: Buffer<T>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); from.len()];
        self.download_into(from, &mut values)?;
        Ok(values)
    }

    pub fn download_into<T: Pod>(&self, from: Buffer<T>, into: &mut [T]) -> Result<()> {
        const PIECE: usize = 1 << 20;
        let from = from.first(into.len()).cast::<u8>();
        let half = |chunk: usize| self.staging.wrapping_add(chunk % 2 * STAGING_BYTES);
        let start_copy = |chunk: usize| {
            let rest = from.skip(chunk * STAGING_BYTES);
            // SAFETY: the copy fits one half of the staging memory, to which no reference is alive.
            unsafe {
                sys::cuMemcpyDtoHAsync_v2(
                    half(chunk).cast(),
                    rest.address(),
                    rest.len().min(STAGING_BYTES),
                    self.stream(),
                )
            }
            .result()
        };
        start_copy(0)?;
        for (chunk, to) in bytemuck::cast_slice_mut::<T, u8>(into).chunks_mut(STAGING_BYTES).enumerate() {
            self.synchronize()?;
            if (chunk + 1) * STAGING_BYTES < from.len() {
                start_copy(chunk + 1)?;
            }
            // SAFETY: this half's copy has finished, and the one under way fills the other.
            let staged = unsafe { std::slice::from_raw_parts(half(chunk), to.len()) };
            to.par_chunks_mut(PIECE).zip(staged.par_chunks(PIECE)).for_each(|(to, from)| to.copy_from_slice(from));
        }
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().context("the GPU reported an error")
    }

    /// Records what `launches` would run, without running it.
    ///
    /// Drivers before CUDA 12.3 may refuse to load a kernel during a capture. So a capture that meets new kernels only
    /// notes them, and is made again once they are loaded.
    pub fn capture(&self, launches: impl Fn() -> Result<()>) -> Result<Graph> {
        loop {
            self.left_out.replace(Some(Vec::new()));
            let recording = self.record(&launches);
            let left_out = self.left_out.take().unwrap_or_default();
            let recording = recording?;
            if left_out.is_empty() {
                let mut executable = ptr::null_mut();
                // SAFETY: the recording is live, and the executable does not depend on it.
                let made = unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, recording.0, 0) }.result();
                return made.map(|()| Graph(executable)).context("building a CUDA graph");
            }
            for entry in left_out {
                self.function(&entry).with_context(|| format!("loading the kernel {}", entry.name))?;
            }
        }
    }

    fn record(&self, launches: impl FnOnce() -> Result<()>) -> Result<Recording> {
        let _capturing = CAPTURES.read();
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let launched = launches();
        // SAFETY: the stream is capturing.
        let recording = unsafe { result::stream::end_capture(self.stream()) }.map(Recording);
        launched?;
        Ok(recording?)
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: a `Graph` holds a live executable.
        Ok(unsafe { result::graph::launch(graph.0, self.stream()) }?)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.synchronize().ok();
        let _alone = between_captures();
        // SAFETY: no work is under way, and each handle is released once. After a fault these calls fail, harmlessly.
        unsafe {
            for address in self.allocations.take() {
                result::free_sync(address).ok();
            }
            for (_, module) in self.modules.take().into_values() {
                result::module::unload(module).ok();
            }
            for start in self.pinned.take() {
                result::free_host(start).ok();
            }
        }
    }
}

/// A graph that cannot be launched yet.
struct Recording(sys::CUgraph);

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: the handle is released once.
        unsafe { result::graph::destroy(self.0) }.ok();
    }
}

pub struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is released once; the driver lets replays under way finish.
        unsafe { result::graph::exec_destroy(self.0) }.ok();
    }
}

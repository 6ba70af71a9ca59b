//! A card, and one stream of work on it with the memory and modules that the work uses.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, result, sys};
use rayon::prelude::*;

use super::compiler::Cubin;
use super::{Buffer, Carver, Target};
use crate::error::bad_input;

/// Large downloads pass through two pinned buffers of this size, which is several times faster than a direct copy.
const STAGING_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub struct Card {
    context: Arc<CudaContext>,
    pub name: String,
    /// The newest CUDA version that the driver runs, as major and minor.
    pub driver: (u32, u32),
    pub target: Target,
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
        let target = Target {
            architecture: (10 * major + minor) as u32,
            hopper: major == 9 && std::env::var_os("GRPO_BASELINE_KERNELS").is_none(),
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        };
        Ok(Some(Self { context, name, driver, target }))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context.bind_to_thread()?;
        Ok(result::mem_get_info()?)
    }
}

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
    staging: *mut u8,
    allocations: RefCell<Vec<sys::CUdeviceptr>>,
    modules: RefCell<HashMap<usize, (Cubin, sys::CUmodule)>>,
}

impl Gpu {
    pub fn new(card: &Card) -> Result<Self> {
        let stream = card.context.new_stream()?;
        // SAFETY: the memory is read only after a copy has filled it, and is freed on drop.
        let staging = unsafe { result::malloc_host(2 * STAGING_BYTES, 0) }?.cast();
        Ok(Self { card: card.clone(), stream, staging, allocations: RefCell::default(), modules: RefCell::default() })
    }

    pub(super) fn stream(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    pub(super) fn module(&self, cubin: &Cubin) -> Result<sys::CUmodule> {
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
    pub fn capture(&self, launches: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _capturing = CAPTURES.read();
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let launched = launches();
        // SAFETY: the stream is capturing, and the graph is destroyed only once its executable form exists.
        unsafe {
            let graph = result::stream::end_capture(self.stream());
            launched?;
            let (graph, mut executable) = (graph?, ptr::null_mut());
            let made = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result();
            result::graph::destroy(graph)?;
            made.context("building a CUDA graph")?;
            Ok(Graph(executable))
        }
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
            result::free_host(self.staging.cast()).ok();
        }
    }
}

pub struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is released once; the driver lets replays under way finish.
        unsafe { result::graph::exec_destroy(self.0) }.ok();
    }
}

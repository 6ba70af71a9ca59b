//! Compiles kernels with NVRTC, specialised by macros, in the background and through a cache on disk.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use xxhash_rust::xxh3::xxh3_128;

use super::kernel::Kernel;
use super::nvrtc::{Nvrtc, Output};
use super::params::Params;
use super::sources::FILES;
use crate::backend::Precision;

/// What kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// Compute capability times ten.
    pub architecture: u32,
    /// wgmma, clusters and dependent launch. Off, a Hopper card runs the sm_80 path.
    pub hopper: bool,
    pub multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
}

/// What specialises a file of `kernels/`: the size of its blocks, and macros.
#[derive(Clone)]
pub struct Variant {
    threads: usize,
    shared_bytes: usize,
    options: Vec<String>,
}

impl Variant {
    /// A block has whole warps, and at least this many threads.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.next_multiple_of(32), shared_bytes: 0, options: Vec::new() }
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.options.push(format!("-D{name}={value}"));
        self
    }

    pub fn define_f32(self, name: &str, value: f32) -> Self {
        self.define(name, format_args!("{value:e}f"))
    }

    pub fn flag(self, name: &str, value: bool) -> Self {
        self.define(name, u8::from(value))
    }

    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Rounds every product, as the host does.
    pub fn without_fused_multiply_add(mut self) -> Self {
        self.options.push("--fmad=false".into());
        self
    }
}

/// One call of NVRTC.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    file: &'static str,
    /// Includes the file, and checks its structs.
    program: String,
    options: Vec<String>,
}

/// A cubin that may still be compiling.
#[derive(Clone, Default)]
pub(super) struct Cubin(Arc<OnceLock<Result<Vec<u8>, String>>>);

impl Cubin {
    /// The same for all clones, and for no other while one of them lives.
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn wait(&self) -> Result<&[u8]> {
        self.0.wait().as_deref().map_err(|log| anyhow!("{log}"))
    }
}

pub struct Compiler {
    pub target: Target,
    precision: Precision,
    /// Its name covers the sources and NVRTC's version.
    cache: Option<PathBuf>,
    threads: rayon::ThreadPool,
    requested: RefCell<HashMap<Job, Cubin>>,
    is_dropped: Arc<AtomicBool>,
}

/// A short run can end before its last kernels compile, and NVRTC crashes if the process exits under it.
impl Drop for Compiler {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
        self.requested.get_mut().values().for_each(|cubin| drop(cubin.wait()));
    }
}

impl Compiler {
    /// NVRTC must have been loaded.
    pub fn new(target: Target, precision: Precision) -> Result<Self> {
        let version = &Nvrtc::loaded()?.version;
        let sources = xxh3_128(FILES.iter().map(|(_, text)| *text).collect::<String>().as_bytes());
        let cache = dirs::cache_dir().map(|root| root.join(format!("grpo/kernels/{version}-{sources:032x}")));
        let threads = rayon::ThreadPoolBuilder::new().stack_size(16 << 20).build()?;
        Ok(Self { target, precision, cache, threads, requested: RefCell::default(), is_dropped: Arc::default() })
    }

    /// Returns at once. The kernel's first launch waits for its compilation.
    pub fn kernel<P: Params>(&self, variant: &Variant) -> Kernel<P> {
        let Target { architecture, hopper, .. } = self.target;
        let mut options = variant
            .clone()
            .define("THREADS", variant.threads)
            .define("SHARED_BYTES", variant.shared_bytes)
            .flag("FP16", self.precision == Precision::Fp16)
            .flag("HOPPER", hopper)
            .options;
        options.push(format!("-arch=sm_{architecture}{}", if hopper { "a" } else { "" }));
        options.push("-std=c++17".into());
        let job = Job { file: P::FILE, program: P::checks().program(P::FILE), options };
        let cubin = self.requested.borrow_mut().entry(job).or_insert_with_key(|job| self.start(job.clone())).clone();
        Kernel::new(cubin, variant.threads, variant.shared_bytes, hopper)
    }

    fn start(&self, job: Job) -> Cubin {
        let cubin = Cubin::default();
        let (slot, cache, is_dropped) = (cubin.clone(), self.cache.clone(), self.is_dropped.clone());
        self.threads.spawn_fifo(move || {
            slot.0.get_or_init(|| {
                if is_dropped.load(Ordering::Relaxed) {
                    return Err(format!("{} was not compiled, as its compiler is gone", job.file));
                }
                cached(cache.as_deref(), &job).map_err(|error| format!("{error:#}"))
            });
        });
        cubin
    }

    /// Waits for every kernel asked for so far, and returns their files.
    #[cfg(test)]
    pub fn finish(&self) -> Result<Vec<&'static str>> {
        self.requested.borrow().iter().map(|(job, cubin)| cubin.wait().map(|_| job.file)).collect()
    }
}

/// An entry ends with its own hash, so that one cut short by a crash is compiled again.
fn cached(cache: Option<&Path>, job: &Job) -> Result<Vec<u8>> {
    let Some(cache) = cache else { return compile(job) };
    let key = xxh3_128([job.program.clone(), job.options.join(" ")].concat().as_bytes());
    let path = cache.join(format!("{}-{key:032x}", job.file));
    if let Some((cubin, hash)) = fs::read(&path).unwrap_or_default().split_last_chunk()
        && xxh3_128(cubin).to_le_bytes() == *hash
    {
        return Ok(cubin.to_vec());
    }
    let cubin = compile(job)?;
    let store = || -> Result<()> {
        fs::create_dir_all(cache)?;
        let mut entry = tempfile::NamedTempFile::new_in(cache)?;
        entry.write_all(&cubin)?;
        entry.write_all(&xxh3_128(&cubin).to_le_bytes())?;
        entry.persist(&path)?;
        Ok(())
    };
    // A cache that cannot be written only costs the next start some seconds.
    store().ok();
    Ok(cubin)
}

fn compile(job: &Job) -> Result<Vec<u8>> {
    let cubin = Nvrtc::loaded()?.compile(&job.program, FILES, &job.options, Output::Cubin);
    cubin.with_context(|| format!("NVRTC could not compile {} with {}", job.file, job.options.join(" ")))
}

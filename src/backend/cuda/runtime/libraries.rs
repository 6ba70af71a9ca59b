//! Opens one of NVIDIA's libraries, from the first place that has a version which serves the card.
//!
//! Every function is taken from the handle that was opened here. cudarc would look for the library again by its
//! unversioned name, and find any toolkit on the loader's path instead.

use std::ffi::{CStr, OsStr, c_void};
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::Target;
use super::cublas_lt::CublasLt;
use super::nvrtc::Nvrtc;
use super::places::{Place, places};

/// Declares a struct of a library's functions, under their C names.
macro_rules! functions {
    ($api:ident { $($name:ident($($argument:ty),* $(,)?) -> $output:ty;)* }) => {
        #[expect(non_snake_case)]
        pub struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl $crate::backend::cuda::runtime::libraries::Functions for $api {
            fn find(library: &libloading::Library) -> anyhow::Result<Self> {
                // SAFETY: each signature is the one in NVIDIA's header, in CUDA 12 and 13 alike.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }?,)* })
            }
        }
    };
}
pub(super) use functions;

pub trait Functions: Sized {
    /// They may be called for as long as `library` stays open.
    fn find(library: &libloading::Library) -> Result<Self>;
}

pub trait Library: Functions {
    const STEM: &str;
    const WHEEL: &str;

    /// The address of any of its functions.
    fn address(&self) -> *const c_void;

    /// Its version, or why it cannot serve `target`. `file` is the library's own.
    fn try_on(&self, target: Target, file: &Path) -> Result<String>;
}

pub struct Loaded<T> {
    functions: T,
    pub version: String,
    /// The file that the functions are in, as the loader tells it.
    pub file: PathBuf,
    _handle: libloading::Library,
}

impl<T> Deref for Loaded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.functions
    }
}

impl<T> fmt::Display for Loaded<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, from {}", self.version, self.file.display())
    }
}

/// A search that found nothing.
#[derive(Debug)]
pub struct Missing {
    names: Vec<String>,
    wheel: String,
    searched: Vec<String>,
    /// Each file that was there, with what was wrong with it.
    passed_over: Vec<String>,
}

/// Loads NVRTC and cuBLASLt for good, and describes each. `driver_major` is the newest CUDA that the driver runs.
pub fn load_libraries(driver_major: u32, target: Target) -> Result<[String; 2]> {
    let newest = driver_major.clamp(12, 13);
    let found = std::thread::scope(|scope| {
        let nvrtc = scope.spawn(|| Nvrtc::load(newest, target).map(ToString::to_string));
        let cublas_lt = CublasLt::load(newest, target).map(ToString::to_string);
        [nvrtc.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), cublas_lt]
    });
    match found {
        [Ok(nvrtc), Ok(cublas_lt)] => Ok([nvrtc, cublas_lt]),
        found => Err(explain(&found.into_iter().filter_map(Result::err).collect::<Vec<_>>())),
    }
}

pub(super) fn search<T: Library>(newest: u32, target: Target) -> Result<Loaded<T>, Missing> {
    search_in(places(), newest, target)
}

fn search_in<T: Library>(
    places: impl Iterator<Item = Place>,
    newest: u32,
    target: Target,
) -> Result<Loaded<T>, Missing> {
    let mut missing = Missing {
        names: (12..=newest).rev().map(|major| format!("{}.so.{major}", T::STEM)).collect(),
        wheel: format!("{}{}", T::WHEEL, if newest == 12 { "-cu12" } else { "" }),
        searched: Vec::new(),
        passed_over: Vec::new(),
    };
    for place in places {
        for path in missing.names.iter().flat_map(|name| place.candidates(name)) {
            // SAFETY: these are NVIDIA's libraries, whose initialisers have no preconditions.
            match unsafe { libloading::Library::new(&path) }.map(|handle| adopt(handle, target)) {
                Ok(Ok(loaded)) => return Ok(loaded),
                Err(_) if place == Place::LoaderPath => {}
                Err(error) => missing.passed_over.push(format!("{:#}", anyhow!(error))),
                Ok(Err(error)) => missing.passed_over.push(format!("{}: {error:#}", path.display())),
            }
        }
        missing.searched.push(place.to_string());
    }
    Err(missing)
}

fn adopt<T: Library>(handle: libloading::Library, target: Target) -> Result<Loaded<T>> {
    let functions = T::find(&handle)?;
    let file = file_of(functions.address())?;
    Ok(Loaded { version: functions.try_on(target, &file)?, functions, file, _handle: handle })
}

fn file_of(function: *const c_void) -> Result<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and on success its name is a C string that lasts while the library is open.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        ensure!(libc::dladdr(function, &mut info) != 0, "the loader does not know its file");
        Ok(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

fn explain(missing: &[Missing]) -> anyhow::Error {
    let names: Vec<_> = missing.iter().map(|library| library.names.join(" or ")).collect();
    let wheels: Vec<_> = missing.iter().map(|library| library.wheel.as_str()).collect();
    let passed_over = missing.iter().flat_map(|library| &library.passed_over);
    anyhow!(
        "found an NVIDIA driver, but no {} that serves this card. Run `pip install --upgrade {}` in an active Python \
         environment (one with a recent PyTorch has all that is needed), or install the CUDA toolkit and set \
         CUDA_HOME. To train without the GPU, pass `--set device=cpu`\n{}Searched:\n  {}",
        names.join(", and no "),
        wheels.join(" "),
        passed_over.map(|reason| format!("Passed over {reason}\n")).collect::<String>(),
        missing[0].searched.join("\n  "),
    )
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const AMPERE: Target = Target { architecture: 80, hopper: false, multiprocessors: 108, shared_bytes: 163 << 10 };

    /// A library that answers as NVRTC 12.`minor`.`patch` does, and knows sm_80, sm_90 and `newest`.
    fn fake_nvrtc(folder: &Path, minor: u32, patch: u32, newest: u32) -> Place {
        let source = format!(
            r#"#include <string.h>
            static const char ptx[] = "// Cuda compilation tools, release 12.{minor}, V12.{minor}.{patch}\n";
            int nvrtcVersion(int* major, int* minor) {{ *major = 12; *minor = {minor}; return 0; }}
            int nvrtcGetNumSupportedArchs(int* count) {{ *count = 3; return 0; }}
            int nvrtcGetSupportedArchs(int* all) {{ all[0] = 80; all[1] = 90; all[2] = {newest}; return 0; }}
            int nvrtcGetPTXSize(void* program, size_t* size) {{ *size = sizeof ptx; return 0; }}
            int nvrtcGetPTX(void* program, char* to) {{ strcpy(to, ptx); return 0; }}
            #define SUCCEEDS(name) int nvrtc##name() {{ return 0; }}
            SUCCEEDS(CreateProgram) SUCCEEDS(CompileProgram) SUCCEEDS(DestroyProgram) SUCCEEDS(GetCUBINSize)
            SUCCEEDS(GetCUBIN) SUCCEEDS(GetProgramLogSize) SUCCEEDS(GetProgramLog)"#
        );
        let folder = folder.join(format!("12.{minor}"));
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("fake.c"), source).unwrap();
        let arguments = ["-shared", "-fPIC", "fake.c", "-o", "libnvrtc.so.12"];
        assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());
        Place::Folders { root: folder.clone(), folders: vec![folder] }
    }

    #[test]
    fn the_first_nvrtc_that_serves_the_card_is_taken_and_reported() {
        let root = tempfile::tempdir().unwrap();
        let places = [(0, 76, 90), (4, 127, 90), (8, 93, 120)]
            .map(|(minor, patch, newest)| fake_nvrtc(root.path(), minor, patch, newest));
        let search = |target| search_in::<Nvrtc>(places.iter().cloned(), 13, target);
        let (hopper, blackwell) =
            (Target { architecture: 90, hopper: true, ..AMPERE }, Target { architecture: 120, ..AMPERE });
        // All three stay open, as a toolkit's may beside a wheel's.
        let found = [AMPERE, hopper, blackwell].map(|target| search(target).unwrap());
        for (nvrtc, (release, patch)) in found.iter().zip([("12.0", 76), ("12.4", 127), ("12.8", 93)]) {
            let file = root.path().join(release).join("libnvrtc.so.12");
            assert_eq!(nvrtc.to_string(), format!("{release}.{patch}, from {}", file.display()));
        }

        let message = explain(&[search(Target { architecture: 121, ..AMPERE }).err().unwrap()]).to_string();
        assert!(message.contains("12.8/libnvrtc.so.12: NVRTC 12.8 cannot compile for sm_121"), "{message}");
        assert!(message.ends_with(&format!("\n  {}/12.8", root.path().display())), "{message}");
    }

    #[test]
    fn one_command_installs_all_that_is_missing() {
        let nvrtc = search_in::<Nvrtc>([].into_iter(), 12, AMPERE).err().unwrap();
        let cublas_lt = search_in::<CublasLt>([].into_iter(), 12, AMPERE).err().unwrap();
        let message = explain(&[nvrtc, cublas_lt]).to_string();
        assert!(message.contains("no libnvrtc.so.12, and no libcublasLt.so.12 that"), "{message}");
        assert!(message.contains("`pip install --upgrade nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12`"), "{message}");
    }

    /// With other versions on the loader's path, it shows that they do not replace the environment's.
    #[test]
    #[ignore = "needs NVRTC and cuBLASLt in VIRTUAL_ENV"]
    fn the_active_environment_comes_first() {
        let environment = std::env::var("VIRTUAL_ENV").unwrap();
        for description in load_libraries(13, AMPERE).unwrap() {
            println!("{description}");
            let (version, file) = description.split_once(", from ").unwrap();
            assert!(file.starts_with(&environment) && file.ends_with(&version[..2]) && version.split('.').count() == 3);
        }
    }
}

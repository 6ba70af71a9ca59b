//! NVIDIA's run-time compiler.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::Target;
use super::libraries::{Library, Loaded, Missing, functions, search};

type Strings = *const *const c_char;

functions! {
    Nvrtc {
        nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
        nvrtcGetNumSupportedArchs(*mut c_int) -> nvrtcResult;
        nvrtcGetSupportedArchs(*mut c_int) -> nvrtcResult;
        nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> nvrtcResult;
        nvrtcCompileProgram(nvrtcProgram, c_int, Strings) -> nvrtcResult;
        nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> nvrtcResult;
        nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> nvrtcResult;
        nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> nvrtcResult;
        nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> nvrtcResult;
        nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> nvrtcResult;
        nvrtcGetPTX(nvrtcProgram, *mut c_char) -> nvrtcResult;
        nvrtcDestroyProgram(*mut nvrtcProgram) -> nvrtcResult;
    }
}

static LOADED: OnceLock<Loaded<Nvrtc>> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Output {
    Cubin,
    Ptx,
    Log,
}

impl Library for Nvrtc {
    const STEM: &str = "libnvrtc";
    const WHEEL: &str = "nvidia-cuda-nvrtc";

    fn address(&self) -> *const c_void {
        self.nvrtcVersion as *const c_void
    }

    fn try_on(&self, target: Target, file: &Path) -> Result<String> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { (self.nvrtcVersion)(&mut major, &mut minor) }.result()?;
        let architecture = target.architecture;
        let is_supported = self.architectures()?.contains(&architecture.cast_signed());
        ensure!(is_supported, "NVRTC {major}.{minor} cannot compile for sm_{architecture}");
        ensure!(!target.hopper || (major, minor) >= (12, 1), "the Hopper kernels need NVRTC 12.1 or later");

        // NVRTC opens its built-ins by name, which finds them beside a wheel's library only if they are open already.
        let built_ins = file.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: its initialiser has no preconditions, and it is never closed.
        std::mem::forget(unsafe { libloading::Library::new(built_ins) });

        // No function gives the patch level, but the first lines of any PTX do.
        let ptx = self.compile("", &[], &[format!("-arch=compute_{architecture}")], Output::Ptx)?;
        let (ptx, release) = (String::from_utf8_lossy(&ptx), format!("{major}.{minor}."));
        let mut words = ptx.split_whitespace().filter_map(|word| word.strip_prefix('V'));
        Ok(words.find(|word| word.starts_with(&release)).context("its PTX names no version")?.into())
    }
}

impl Nvrtc {
    /// The first call that succeeds decides for the whole process.
    pub fn load(newest: u32, target: Target) -> Result<&'static Loaded<Self>, Missing> {
        LOADED.get().map_or_else(|| search(newest, target).map(|found| LOADED.get_or_init(|| found)), Ok)
    }

    pub fn loaded() -> Result<&'static Loaded<Self>> {
        LOADED.get().context("NVRTC has not been loaded")
    }

    fn architectures(&self) -> Result<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: the list has as many entries as NVRTC reports.
        unsafe {
            (self.nvrtcGetNumSupportedArchs)(&mut count).result()?;
            let mut architectures = vec![0; count as usize];
            (self.nvrtcGetSupportedArchs)(architectures.as_mut_ptr()).result()?;
            Ok(architectures)
        }
    }

    /// `headers` are the names and texts that `source` may include.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
        output: Output,
    ) -> Result<Vec<u8>> {
        let names = headers.iter().map(|(name, _)| CString::new(*name)).collect::<Result<Vec<_>, _>>()?;
        let texts = headers.iter().map(|(_, text)| CString::new(*text)).collect::<Result<Vec<_>, _>>()?;
        let options = options.iter().map(|option| CString::new(option.as_str())).collect::<Result<Vec<_>, _>>()?;
        let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>();
        let [name_list, text_list, option_list] = [&names, &texts, &options].map(|strings| pointers(strings));
        let (source, mut program) = (CString::new(source)?, ptr::null_mut());
        // SAFETY: every string outlives the program, which is destroyed once, and each list has the length given.
        unsafe {
            let (count, texts, names) = (headers.len() as c_int, text_list.as_ptr(), name_list.as_ptr());
            (self.nvrtcCreateProgram)(&mut program, source.as_ptr(), ptr::null(), count, texts, names).result()?;
            let compiled = (self.nvrtcCompileProgram)(program, options.len() as c_int, option_list.as_ptr()).result();
            let bytes = self.read(program, if compiled.is_ok() { output } else { Output::Log });
            (self.nvrtcDestroyProgram)(&mut program).result()?;
            if let Err(error) = compiled {
                bail!("{error}\n{}", String::from_utf8_lossy(&bytes?).trim_end_matches('\0'));
            }
            bytes
        }
    }

    /// # Safety
    /// `program` must be live.
    unsafe fn read(&self, program: nvrtcProgram, output: Output) -> Result<Vec<u8>> {
        let (get_size, get) = match output {
            Output::Cubin => (self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
            Output::Ptx => (self.nvrtcGetPTXSize, self.nvrtcGetPTX),
            Output::Log => (self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog),
        };
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC reports.
        unsafe {
            get_size(program, &mut size).result()?;
            let mut bytes = vec![0_u8; size];
            get(program, bytes.as_mut_ptr().cast()).result()?;
            Ok(bytes)
        }
    }
}

//! Finds NVRTC and cuBLASLt: on the loader's path, under `CUDA_HOME`, or among a Python environment's NVIDIA wheels.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

pub struct Library {
    stem: &'static str,
    wheel: &'static str,
}

pub const NVRTC: Library = Library { stem: "libnvrtc", wheel: "nvidia-cuda-nvrtc" };
const CUBLAS_LT: Library = Library { stem: "libcublasLt", wheel: "nvidia-cublas" };

/// Loads NVRTC and cuBLASLt for good, so that cudarc then finds them by name, and says where each was. `driver_major`
/// is the newest CUDA that the driver runs.
pub fn load_libraries(driver_major: u32) -> Result<[String; 2]> {
    let newest = driver_major.clamp(12, 13);
    match [NVRTC.load(newest), CUBLAS_LT.load(newest)] {
        [Some(nvrtc), Some(cublas_lt)] => Ok([nvrtc, cublas_lt]),
        [None, Some(_)] => Err(missing(&[NVRTC], newest)),
        [Some(_), None] => Err(missing(&[CUBLAS_LT], newest)),
        [None, None] => Err(missing(&[NVRTC, CUBLAS_LT], newest)),
    }
}

fn missing(libraries: &[Library], newest: u32) -> anyhow::Error {
    let names: Vec<String> = libraries.iter().map(|library| library.names(newest).join(" or ")).collect();
    let suffix = if newest == 12 { "-cu12" } else { "" };
    let wheels: Vec<String> = libraries.iter().map(|library| format!("{}{suffix}", library.wheel)).collect();
    anyhow!(
        "found an NVIDIA driver, but not {}. Run `pip install {}` in an active Python environment (one with PyTorch \
         has all that is needed), or install the CUDA toolkit and set CUDA_HOME. To train without the GPU, pass \
         `--set device=cpu`",
        names.join(", nor "),
        wheels.join(" "),
    )
}

impl Library {
    fn names(&self, newest: u32) -> Vec<String> {
        (12..=newest).rev().map(|major| format!("{}.so.{major}", self.stem)).collect()
    }

    pub fn load(&self, newest: u32) -> Option<String> {
        let names = self.names(newest);
        if let Some(name) = names.iter().find(|name| keep_loaded(Path::new(name))) {
            return Some(format!("{name}, on the loader's path"));
        }
        folders().into_iter().find_map(|folder| {
            let path = names.iter().map(|name| folder.join(name)).find(|path| keep_loaded(path))?;
            // NVRTC opens its built-ins by name, later.
            let built_ins = |path: &PathBuf| path.to_string_lossy().contains("libnvrtc-builtins.so");
            for path in children(&folder).filter(built_ins) {
                keep_loaded(&path);
            }
            Some(path.display().to_string())
        })
    }
}

fn keep_loaded(path: &Path) -> bool {
    // SAFETY: these are NVIDIA's libraries, whose initialisers have no preconditions, and they are never unloaded.
    unsafe { libloading::Library::new(path) }.map(std::mem::forget).is_ok()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths: Vec<PathBuf> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter()
}

fn folders() -> Vec<PathBuf> {
    let variables = |names: [&str; 2]| names.map(env::var_os).into_iter().flatten().map(PathBuf::from);
    let toolkit = |root: PathBuf| [root.join("lib64"), root.join("lib")];
    let python_on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find(|bin| bin.join("python3").exists())
        .and_then(|bin| bin.parent().map(Path::to_owned));
    let environments = variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).chain(python_on_path);
    variables(["CUDA_HOME", "CUDA_PATH"])
        .flat_map(toolkit)
        .chain(environments.flat_map(|root| python_folders(&root)))
        .chain(toolkit("/usr/local/cuda".into()))
        .collect()
}

/// Each NVIDIA wheel's `lib`, then the environment's own, where conda puts CUDA.
fn python_folders(environment: &Path) -> Vec<PathBuf> {
    let lib = environment.join("lib");
    let pythons = children(&lib).filter(|path| path.is_dir());
    let wheels =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site).join("nvidia")));
    wheels.flat_map(|nvidia| children(&nvidia)).map(|wheel| wheel.join("lib")).chain([lib]).collect()
}

#[test]
fn wheels_of_both_cuda_versions_are_searched() {
    let environment = tempfile::tempdir().unwrap();
    let wheels = ["cu13", "cuda_nvrtc"]
        .map(|wheel| environment.path().join(format!("lib/python3.12/site-packages/nvidia/{wheel}/lib")));
    wheels.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    assert_eq!(python_folders(environment.path()), [&wheels[..], &[environment.path().join("lib")]].concat());
}

#[test]
fn one_command_installs_all_that_is_missing() {
    let message = missing(&[NVRTC, CUBLAS_LT], 12).to_string();
    assert!(message.contains("not libnvrtc.so.12, nor libcublasLt.so.12."), "{message}");
    assert!(message.contains("`pip install nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12`"), "{message}");
}

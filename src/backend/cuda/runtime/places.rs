//! Where NVIDIA's libraries may be.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, iter};

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    LoaderPath,
    /// A toolkit, an environment or a folder of Python packages, with its folders of libraries.
    Folders {
        root: PathBuf,
        folders: Vec<PathBuf>,
    },
}

/// In order. Python is started only if the search gets that far.
pub fn places() -> impl Iterator<Item = Place> {
    let variables = |names: [&str; 2]| {
        names.map(env::var_os).into_iter().flatten().filter(|value| !value.is_empty()).map(PathBuf::from)
    };
    (variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).map(Place::environment))
        .chain([Place::LoaderPath])
        .chain(variables(["CUDA_HOME", "CUDA_PATH"]).map(Place::toolkit))
        .chain(iter::once(Path::new("python3")).flat_map(places_of_interpreter))
        .chain(std::path::absolute(".venv").map(Place::environment))
        .chain([Place::toolkit("/usr/local/cuda".into())])
}

/// Only the interpreter knows where pyenv, `pip --user` or a distribution puts its packages.
fn places_of_interpreter(python: &Path) -> Vec<Place> {
    const SCRIPT: &str = "import sys; print(sys.prefix, *sys.path, sep='\\n')";
    let output = Command::new(python).args(["-c", SCRIPT]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let mut paths = text.lines().map(PathBuf::from).filter(|path| path.is_absolute() && path.is_dir());
    let prefix = paths.next().map(Place::toolkit);
    paths.map(|root| Place::Folders { folders: wheel_folders(&root), root }).chain(prefix).collect()
}

impl Place {
    fn toolkit(root: PathBuf) -> Self {
        Self::Folders { folders: vec![root.join("lib64"), root.join("lib")], root }
    }

    /// Its wheels, then its own `lib`, where conda puts CUDA.
    fn environment(root: PathBuf) -> Self {
        let lib = root.join("lib");
        let wheels = children(&lib).into_iter().flat_map(|python| wheel_folders(&python.join("site-packages")));
        Self::Folders { folders: wheels.chain([lib]).collect(), root }
    }

    /// What to ask the loader for, to open the library of this name.
    pub fn candidates(&self, name: &str) -> Vec<PathBuf> {
        match self {
            Self::LoaderPath => vec![name.into()],
            Self::Folders { folders, .. } => {
                folders.iter().map(|folder| folder.join(name)).filter(|path| path.exists()).collect()
            }
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LoaderPath => formatter.write_str("the loader's path"),
            Self::Folders { root, .. } => root.display().fmt(formatter),
        }
    }
}

fn wheel_folders(packages: &Path) -> Vec<PathBuf> {
    children(&packages.join("nvidia")).into_iter().map(|wheel| wheel.join("lib")).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn install(packages: &Path, wheel: &str, name: &str) -> PathBuf {
        let folder = packages.join("nvidia").join(wheel).join("lib");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(name), "").unwrap();
        folder.join(name)
    }

    #[test]
    fn wheels_of_both_cuda_versions_are_searched() {
        let root = tempfile::tempdir().unwrap();
        for (wheel, name) in [("cu13", "libnvrtc.so.13"), ("cuda_nvrtc", "libnvrtc.so.12")] {
            let file = install(&root.path().join("lib/python3.12/site-packages"), wheel, name);
            assert_eq!(Place::environment(root.path().into()).candidates(name), [file]);
        }
    }

    #[test]
    fn the_interpreter_names_its_own_folders() {
        let root = tempfile::tempdir().unwrap();
        let (python, packages) = (root.path().join("python3"), root.path().join("elsewhere/dist-packages"));
        let file = install(&packages, "cuda_nvrtc", "libnvrtc.so.12");
        // Another process writes the script: a child forked by another test could inherit our handle, and keep it busy.
        let script = format!("#!/bin/sh\necho /usr; echo; echo {}", packages.display());
        let write = r#"printf '%s\n' "$1" > "$2" && chmod +x "$2""#;
        assert!(Command::new("sh").args(["-c", write, "sh", &script]).arg(&python).status().unwrap().success());
        assert_eq!(places_of_interpreter(&python)[0].candidates("libnvrtc.so.12"), [file]);
        assert_eq!(places_of_interpreter(&root.path().join("absent")), []);
    }
}
